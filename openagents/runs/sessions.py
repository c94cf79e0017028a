"""What a runtime does with stored sessions, other than run in them."""

import sys
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from openagents.concurrency.queueing import Admission
from openagents.concurrency.threads import blame, call, call_store
from openagents.config.build import BuiltAgent
from openagents.engine import rewinding, session
from openagents.engine.approval import new_decisions
from openagents.engine.shaping import checked_metadata
from openagents.errors import ConfigError, NoSuchSession, SessionError, suggest
from openagents.journal import access
from openagents.journal.reader import RunLog, as_turn, parse
from openagents.journal.records import Begin, Decision, End, Rewind
from openagents.journal.summary import Query
from openagents.journal.writer import Journal
from openagents.messages import ToolCall, Turn
from openagents.protocols import Job, SessionStore
from openagents.records import SessionInfo

STATUSES = ("completed", "closed", "paused", "unfinished")


def query_for(
    unfinished: bool, status: str | Collection[str] | None, where: Mapping[str, str] | None, limit: int | None,
    before: SessionInfo | None,
) -> Query:  # fmt: skip
    is_several = isinstance(status, Collection) and not isinstance(status, str)
    wanted: Any = STATUSES if status is None else status if is_several else [status]
    for each in wanted:
        if each not in STATUSES:
            raise ConfigError(f"A session has no status {each!r:.50}. {suggest(str(each), STATUSES)}")
    if not (limit is None or (type(limit) is int and 0 <= limit < 2**31)):
        raise ConfigError("limit must be a whole number, zero or more.")
    if not isinstance(before, SessionInfo | None):
        raise ConfigError("before must be the last SessionInfo of the page before.")
    wanted = [each for each in wanted if each in STATUSES[2:] or not unfinished]
    statuses = None if status is None and not unfinished else wanted
    return Query(None, statuses, checked_metadata(where) if where else None, limit, before)


class Sessions:
    """With an `owner`, a session whose metadata lacks any of it does not exist, and its id cannot be taken."""

    owner: Mapping[str, str] | None = None
    is_user = False

    def __init__(
        self, store: SessionStore, admission: Admission, agents: Mapping[str, BuiltAgent], plugins: Sequence[Any]
    ) -> None:
        self._store, self._admission, self._agents, self._plugins = store, admission, agents, plugins

    @asynccontextmanager
    async def _held(self, session_id: str) -> AsyncIterator[Journal]:
        """It waits its turn like a run."""
        queue_size = next(iter(self._agents.values())).config.runtime.session_queue_size
        await self.check_owner(session_id)
        async with self._admission.admit(_checked(session_id), queue_size), Journal(self._store, session_id) as journal:
            if not await journal.belongs_to(self.owner):
                raise NoSuchSession(session_id)
            yield journal

    async def check_owner(self, session_id: str) -> None:
        """Before waiting for a session, so that another's is not even seen to be busy. The lease checks again."""
        if self.owner and (await self._for_reading(session_id)).session_id is None:
            raise NoSuchSession(session_id)

    async def _for_reading(self, session_id: str) -> Journal:
        journal = Journal(self._store, _checked(session_id))
        journal.last = await call_store(self._store, partial(self._store.last, session_id))
        return journal if await journal.belongs_to(self.owner) else Journal(self._store, None)

    async def infos(self, query: Query) -> list[SessionInfo]:
        if self.owner:
            if any(self.owner.get(key, value) != value for key, value in (query.where or {}).items()):
                return []
            query = replace(query, where={**(query.where or {}), **self.owner})
        return await call_store(self._store, partial(access.summaries, self._store, query))

    async def log(self, session_id: str, run_id: str | None) -> RunLog | None:
        journal = await self._for_reading(session_id)
        if run_id is None or journal.last is None:
            return await session.last_run(journal)
        return RunLog(records) if (records := await journal.read(run_id=run_id)) else None

    async def run_id(self, session_id: str, wanted: str | None) -> str:
        """That of the last run, or the wanted one if the session has it."""
        if not isinstance(wanted, str | None):
            raise ConfigError(f"run_id must be a string, not {type(wanted).__name__}.")
        journal = await self._for_reading(session_id)
        if wanted is not None and journal.last and await journal.read(run_id=wanted, kind=Begin.kind):
            return wanted
        if wanted is None and journal.last and journal.last.kind != Rewind.kind:
            return journal.last.run_id
        if wanted is None and (log := await session.last_run(journal)):
            return log.run_id
        named = "run" if wanted is None else f"run {wanted!r}"
        raise SessionError(f"Session {session_id!r} has no {named} to attach to. Check the id and the store.")

    async def repeated_run(self, job: Job) -> str | None:
        """The id of a run that some process is executing now, if the job would add nothing to it."""
        if not await call_store(self._store, partial(access.is_held, self._store, job.session_id or "")):
            return None
        log = await self.log(job.session_id or "", job.run_id)
        if not (log and log.status == "unfinished" and (job.input_text is None or session.is_retry(job, log))):
            return None
        is_decided = log.decisions.keys() >= (job.decisions or {}).keys() and not new_decisions(job, log)
        return log.run_id if is_decided else None

    async def transcript(self, session_id: str) -> list[Turn]:
        return await self._page(session_id, range(sys.maxsize))

    async def _page(self, session_id: str, wanted: range) -> list[Turn]:
        """The turns of the transcript that have these indexes. No other ended turn is read."""
        journal = await self._for_reading(session_id)
        if (log := await session.last_run(journal)) is None:
            return []
        journal.stored_turns, last = log.begin.stored_turns, log.begin.turns_before(log.turn)
        ends = await call_store(self._store, lambda: [*journal.ends_now(range(last)[wanted.start : wanted.stop])])
        return [as_turn(run_id, end) for _, run_id, end in ends] + ([log.as_turn()] if last in wanted else [])

    async def _edits(self, session_id: str, run_ids: set[str]) -> dict[str, dict[str, dict[str, Any]]]:
        """The arguments that approvers put in place of the model's in these runs, by run id and then call id."""
        edits: dict[str, dict[str, dict[str, Any]]] = {}
        journal = await self._for_reading(session_id)
        for record in await journal.read(kind=Decision.kind):
            if record.run_id in run_ids and (decision := parse(record, Decision)).params is not None:
                edits.setdefault(record.run_id, {})[decision.call_id] = decision.params
        return edits

    async def close(self, session_id: str, run_id: str | None) -> bool:
        async with self._held(session_id) as journal:
            return await session.abandon(journal, run_id)

    async def delete(self, session_id: str) -> None:
        async with self._held(session_id) as journal:
            # First, so that a failure can be put right by deleting again.
            await self._forget(session_id, [record.run_id for record in await journal.read(kind=Begin.kind)])
            await journal.delete()

    async def rewind(self, session_id: str, turn: int) -> list[ToolCall]:
        async with self._held(session_id) as journal:
            _, turns = await rewinding.turns_of(journal)
            rewinding.check_turn(turn, len(turns))
            await session.abandon(journal)
            if turn == len(turns):
                return []
            parted = await rewinding.cut(journal, turn, self._read_only_tools())
            await self._forget(session_id, parted.run_ids)
            await rewinding.record(journal, parted)
            return parted.calls

    async def _rewind_dry_run(self, session_id: str, turn: int) -> list[ToolCall]:
        """What `rewind` would return now. It neither waits nor writes."""
        journal = await self._for_reading(session_id)
        _, turns = await rewinding.turns_of(journal)
        if rewinding.check_turn(turn, len(turns)) == len(turns):
            return []
        return (await rewinding.cut(journal, turn, self._read_only_tools())).calls

    async def fork(self, session_id: str, new_session_id: str, turn: int | None) -> list[ToolCall]:
        source, taken = await self._for_reading(session_id), f"Session {new_session_id!r} exists. Fork to a new id."
        if source.last is None:
            raise NoSuchSession(session_id)
        _, turns = await rewinding.turns_of(source)
        ended = len(turns) - (source.last is not None and source.last.kind not in (End.kind, Rewind.kind))
        turn = ended if turn is None else rewinding.check_turn(turn, ended)
        if (await self._for_reading(new_session_id)).last:  # so as not to wait for its runs
            raise SessionError(taken)
        parted = await rewinding.cut(source, turn, self._read_only_tools())
        records = await source.read(turns=range(parted.last_kept + 1))
        async with self._held(new_session_id) as target:
            if target.last:
                raise SessionError(taken)
            target.copy(records)
            await rewinding.record(target, parted)
        return parted.calls

    def _read_only_tools(self) -> set[str]:
        tools = [tool for agent in self._agents.values() for tool in agent.tools.values()]
        return {tool.name for tool in tools} - {tool.name for tool in tools if not tool.read_only}

    async def _forget(self, session_id: str, run_ids: list[str]) -> None:
        for plugin in self._plugins:
            if isinstance(getattr(plugin, "_built", None), BuiltAgent):  # an `Agent`, with memories of its own
                await plugin.runtime._sessions._forget(session_id, run_ids)
            elif callable(forget := getattr(plugin, "forget_turns", None)):
                with blame("memory, in forget_turns,"):
                    await call(forget, session_id, run_ids)


def _checked(session_id: object) -> str:
    if not isinstance(session_id, str):
        raise ConfigError(f"session_id must be a string, not {type(session_id).__name__}.")
    return session_id
