"""The methods of a `Runtime` that read and change stored sessions."""

from collections.abc import Collection, Mapping
from datetime import timedelta
from typing import Any, Generic

from openagents.journal.query import Query
from openagents.journal.retelling import TurnEvents
from openagents.messages import Message, StandingCalls, ToolCall, Turn
from openagents.records import Record, SentRequest, SessionInfo
from openagents.runs import abandoning, amending, deleting, reading, rewinds
from openagents.runs.listing import query_for, terms_for
from openagents.runs.run_methods import Deps
from openagents.runs.sessions import Sessions


class SessionMethods(Generic[Deps]):
    _sessions: Sessions

    async def abandon(
        self, session_id: str, *, run_id: str | None = None, undo: bool = False, deps: Deps | None = None, by: str = ""
    ) -> bool:
        """Close the session's unfinished run. False if it has none, or if that is not the one named.

        What its finished tools did stands, unless `undo` is set or the run is atomic. `deps` are for those undos,
        and `by` says who asked for them.
        """
        return await abandoning.close(self._sessions, session_id, run_id, undo, deps, by)

    async def delete_session(self, session_id: str) -> None:
        """Remove a session and what memories keep of it, once the runs ahead in its queue are done."""
        await deleting.delete(self._sessions, session_id)

    async def erase(self, *, where: Mapping[str, str] | None = None, older_than: timedelta | None = None) -> int:
        """Delete the sessions that have this metadata and have been idle that long, and return how many.

        With `where` alone, memories also forget the users that it matches. A SQLite file is then rebuilt, so
        that it holds no piece of any session that has been deleted.
        """
        return await deleting.erase(self._sessions, where, older_than)

    async def settle(self, session_id: str, outcomes: Mapping[str, Mapping[str, Any]], *, by: str = "") -> None:
        """Record what really happened to calls in doubt: by id, `{"result": ...}` or `{"error": "..."}`.

        It waits for the session's running run. The outcome passes `after_tool` or `on_tool_error`. Settling again in
        the same way is safe. A doubt outlasts a rewind, and a fork has a copy that is settled separately.
        """
        await amending.settle(self._sessions, session_id, outcomes, by)

    async def set_metadata(self, session_id: str, values: Mapping[str, str | None]) -> None:
        """Change these keys of a session's metadata, once its running run is done. None removes a key."""
        await amending.set_metadata(self._sessions, session_id, values)

    async def rewind(
        self,
        session_id: str,
        turn: int,
        *,
        undo: bool = False,
        dry_run: bool = False,
        deps: Deps | None = None,
        by: str = "",
        last_run_id: str | None = None,
    ) -> StandingCalls:
        """Drop the turns from this index of the transcript on. Returns their calls that still stand.

        With `undo` their calls are undone first. `deps` are for those undos, and `by` says who asked for them.
        A `dry_run` returns the same as if every undo worked, and neither waits nor writes.
        `last_run_id` is as in `run`: it keeps a turn that you have not seen from being dropped.
        """
        if dry_run:
            return await rewinds.rewind_dry_run(self._sessions, session_id, turn, undo, last_run_id)
        return await rewinds.rewind(self._sessions, session_id, turn, undo, deps, by, last_run_id)

    async def fork(
        self, session_id: str, new_session_id: str, turn: int | None = None, *, last_run_id: str | None = None
    ) -> list[ToolCall]:
        """Copy the turns before this index, by default all the ended ones. Returns what `rewind` would.

        The new id must not exist. The turns' usage counts in both sessions. What `vector` and `mem0` hold is not
        copied. `last_run_id` is as in `run`.
        """
        return await rewinds.fork(self._sessions, session_id, new_session_id, turn, last_run_id)

    async def sessions(
        self,
        *,
        unfinished: bool = False,
        status: str | Collection[str] | None = None,
        where: Mapping[str, str] | None = None,
        limit: int | None = None,
        before: SessionInfo | None = None,
        in_doubt: bool = False,
        background: bool = False,
        search: str | None = None,
    ) -> list[SessionInfo]:
        """The stored sessions, latest first. `where` filters by metadata, and `before` is the last of a page.

        `unfinished` keeps those whose last run has not ended, and `in_doubt` those with a call in doubt. The statuses
        "paused", "waiting" and "unfinished" also keep those with a background call of that status. `background` keeps
        only those with such a call.

        `search` keeps those in which the user or the agent said all of its words, of which it may have 64. Each
        matches the start of a word, whatever its case or accents.
        """
        query = query_for(unfinished, status, where, limit, before, in_doubt, background)
        return await self._sessions.infos(query, terms_for(search), only_by_calls=background)

    async def session(self, session_id: str) -> SessionInfo | None:
        """One session, with the calls that await a decision; None if there is no such session."""
        return next(iter(await self._sessions.infos(Query(session_id))), None)

    async def transcript(self, session_id: str, start: int | None = None, stop: int | None = None) -> list[Turn]:
        """The turns that have not been rewound, an unfinished one included, or that slice of them."""
        return await reading.transcript(self._sessions, session_id, start, stop)

    async def turn_events(self, session_id: str, start: int | None = None, stop: int | None = None) -> list[TurnEvents]:
        """The same turns, each with its events so far, so that one function can draw a turn live and read back."""
        return await reading.turn_events(self._sessions, session_id, start, stop)

    async def records(self, session_id: str, run_id: str | None = None, *, settlements: bool = False) -> list[Record]:
        """The journal of one run, by default the session's last.

        For a trace, `settlements` adds the later records that settled or undid its calls.
        """
        run = await self._sessions.log(session_id, run_id)
        if run is None:
            return []
        return await reading.with_settlements(self._sessions, session_id, run.records) if settlements else run.records

    async def requests(self, session_id: str, run_id: str | None = None) -> list[SentRequest]:
        """What the models of one run were sent, in order: by default of the session's last. It runs no plugin.

        Failed and cancelled ones are among them, but not one that is under way or that a crash cut off.
        Like `records`, they may hold drafts that a hook withholds.
        """
        return await reading.requests(self._sessions, session_id, run_id)

    async def session_records(self, session_id: str, kind: str | None = None) -> list[Record]:
        """The journal of a whole session, rewound turns included, or its records of one kind."""
        return await self._sessions.records(session_id, kind)

    async def began_with(self, session_id: str, run_id: str, message: Message) -> bool:
        """Whether that is the run's message, either as it was sent or as `on_input` let it through.

        `run_id` may also be the one that a message was sent with, which then joined a waiting run.
        """
        return await reading.began_with(self._sessions, session_id, run_id, message)
