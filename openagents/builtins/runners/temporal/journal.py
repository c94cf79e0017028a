"""A caller's view of a run on a worker: its events and its result, read from the shared journal."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import anyio
from anyio.to_thread import run_sync

from openagents import Event, Job, Message, RunClosed, RunResult, SessionError, SessionStore, StoreError, Usage
from openagents.builtins.runners.temporal import wire
from openagents.journal import Cursor, End, Entry, Feed, Follower, Pending, Rewind, RunLog, Tail, no_such_run
from openagents.toolkit import public_text

ALL_EVENTS = 10**9  # of one record, in a cursor
ENDINGS = ("run.completed", "run.paused", "run.failed", "run.cancelled")
_sequence = count()


class UntilOutcome(Tail):
    """No process holds a run before a worker takes it, or between two attempts. So only its outcome settles it."""

    async def read(self) -> list[Entry]:
        while True:
            is_last = bool(self.feed and self.feed.is_over)
            try:
                entries = await super().read()
            except (SessionError, StoreError):  # it may yet begin, and the store may come back
                if is_last:
                    raise
                await self.wait()
            else:
                self.is_settled = is_last
                return entries


class RunJournal:
    """`is_temporary` marks the session that was made for a job that had none."""

    def __init__(self, store: SessionStore, job: Job, is_temporary: bool) -> None:
        self.session_id, self.is_temporary = job.session_id or "", is_temporary
        self._store, self._job, self._run_id = store, job, job.run_id
        self._log: RunLog | None = None
        self._told: set[str] = set()

    @asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        """Give the job's listener the events of what is written meanwhile."""
        # Even with no listener: a store that cannot be read should fail before the run, and not after it.
        last = await run_sync(self._store.last, self.session_id, abandon_on_cancel=True)
        if last and self._run_id is None and last.kind not in (End.kind, Rewind.kind):
            self._run_id = last.run_id
        feed = Feed()
        try:
            async with anyio.create_task_group() as tasks:
                if self._job.listener and self._run_id is not None:
                    tail = UntilOutcome(self._store, self.session_id, self._run_id, feed)
                    after = Cursor.parse(None, self.session_id)
                    if last:
                        after.position, after.count = last.position, ALL_EVENTS
                    tasks.start_soon(self._follow, Follower(tail, str(after)))
                yield
                feed.end()
        except BaseExceptionGroup as group:
            raise group.exceptions[0] from group.exceptions[0].__cause__

    async def _follow(self, follower: Follower) -> None:
        owner, text = (self._job.owner or {}).items(), None
        with suppress(SessionError, StoreError), follower:  # `finish` says what went wrong
            async for event in follower:
                if event.name == "model.delta" and event.parent_span_id:
                    text = event  # a reply that was not streamed follows its `model.completed`
                    continue
                is_ending = event.parent_span_id is None and event.name in ENDINGS  # told once the outcome has come
                # The session may have become another's since the job was sent.
                if not is_ending and owner <= event.metadata.items():
                    for each in filter(None, (event, text)):
                        self._tell(replace(each, session_id=None if self.is_temporary else self.session_id))
                text = None

    async def _read(self) -> RunLog | None:
        read = partial(self._store.read, self.session_id, run_id=self._run_id)
        records = await run_sync(read, abandon_on_cancel=True)
        self._log = RunLog(records) if records else None
        return self._log

    async def finish(self, outcome: dict[str, Any]) -> RunResult[Any]:
        """The result, with its output as JSON. Raises the run's error."""
        self._run_id = outcome.get("run_id", self._run_id)
        if "error" in outcome:
            error = wire.as_error(outcome["error"])
            with suppress(StoreError):
                if "run.started" in self._told:
                    await self._read()
                await self._forget(outcome)
            ending = "run.cancelled" if isinstance(error, RunClosed) else "run.failed"
            self._end(ending, {"error": public_text(error), "error_type": type(error).__name__})
            raise error
        if (log := await self._read()) is None:
            raise StoreError(
                f"A worker finished run {self._run_id!r}, but it is not in this process's session store. "
                "Callers and workers must share one store, and each config needs its own task_queue."
            )
        if outcome.get("nonce", log.begin.nonce) != log.begin.nonce:  # the ids have been taken again, maybe by another
            raise no_such_run(self.session_id, log.run_id)
        if paused := outcome.get("paused"):
            calls = [log.gated[call_id].shown() for call_id in paused["calls"]]
            usage, messages = Usage(**paused["usage"]), [*map(Message.parse, paused["messages"])]
            ids: tuple[str, str | None] = log.run_id, self.session_id
            return RunResult(None, "paused", usage, messages, *ids, calls, log.records, log.agent_id)
        await self._forget(outcome)
        turn, session_id = log.as_turn(), None if self.is_temporary else self.session_id
        ids = log.run_id, session_id
        return RunResult(turn.output, "completed", log.usage(), turn.messages, *ids, [], log.records, log.agent_id)

    async def _forget(self, outcome: dict[str, Any]) -> None:
        if self.is_temporary and outcome["attempt"] == 1:  # or an earlier one may yet wake up, and need the journal
            with suppress(StoreError):  # its workflow tries again before it ends
                await run_sync(forget, self._store, self.session_id)

    def announce(self, result: RunResult[Any]) -> None:
        """The last events of a run that completed or paused."""
        if result.status == "paused":
            self._end("run.paused", {"calls": result.calls})
            return
        if "model.delta" not in self._told and (text := result.messages[-1].text):  # an earlier attempt gave it
            self._end("model.delta", {"text": text})
        self._end("run.completed", {"output": result.output})

    def _end(self, name: Any, data: Any) -> None:
        if log := self._log:
            began, now = log.begin.at, log.entries[-1].at
            data |= {} if name == "model.delta" else {"usage": log.usage(), "duration_ms": (now - began) * 1000}
            session_id = None if self.is_temporary and name != "run.paused" else self.session_id
            metadata = log.begin.metadata or {}
            self._tell(Event(name, session_id, log.run_id, data, 0, now, log.agent_id, log.begin.nonce, None, metadata))

    def _tell(self, event: Event) -> None:
        if self._job.listener:
            self._told.add(event.name)
            metadata = {**event.metadata, **self._job.metadata}
            self._job.listener(replace(event, sequence=next(_sequence), metadata=metadata, cursor=""))


def forget(store: SessionStore, session_id: str) -> bool:
    """Delete a temporary session, unless it paused and so was named to the caller. False if it is in use."""
    if store.last(session_id) is None or store.read(session_id, kind=Pending.kind):
        return True
    owner = os.urandom(12).hex()
    if not store.acquire(session_id, owner):
        return False
    try:
        store.delete(session_id, owner)
    finally:
        store.release(session_id, owner)
    return True
