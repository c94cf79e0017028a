"""A caller's view of a run on a worker: its events and its result, read from the shared journal."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import count
from typing import Any

import anyio
from anyio.to_thread import run_sync

from openagents import Event, Job, Message, RunResult, SessionStore, StoreError, Usage
from openagents.builtins.runners.temporal import wire
from openagents.journal.reader import RunLog
from openagents.journal.records import End, Pending

POLL_S = 0.1
ENDINGS = ("run.completed", "run.paused", "run.failed", "run.cancelled")
_sequence = count()


class RunJournal:
    """`is_temporary` marks the session that was made for a job that had none."""

    def __init__(self, store: SessionStore, job: Job, is_temporary: bool) -> None:
        self.session_id, self.is_temporary = job.session_id or "", is_temporary
        self._store, self._job, self._run_id = store, job, job.run_id
        self._log: RunLog | None = None
        self._told = -1  # the position up to which the listener has been told
        self._started = False

    @asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        """Give the job's listener an event for each record that is written meanwhile."""
        # Even with no listener: a store that cannot be read should fail before the run, and not after it.
        if last := await run_sync(self._store.last, self.session_id, abandon_on_cancel=True):
            self._told = last.position
            if self._run_id is None and last.kind != End.kind:
                self._run_id = last.run_id
        try:
            async with anyio.create_task_group() as tasks:
                if self._job.listener and self._run_id is not None:
                    tasks.start_soon(self._poll)
                yield
                tasks.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            raise group.exceptions[0] from group.exceptions[0].__cause__

    async def _poll(self) -> None:
        seen = self._told
        while True:
            await anyio.sleep(POLL_S)
            with suppress(StoreError):  # the run may yet succeed, and `finish` catches up
                last = await run_sync(self._store.last, self.session_id, abandon_on_cancel=True)
                if last and last.position != seen:
                    await self._catch_up()
                    seen = last.position

    async def _catch_up(self) -> None:
        read = partial(self._store.read, self.session_id, run_id=self._run_id)
        if not (records := await run_sync(read, abandon_on_cancel=True)):
            return
        self._log = log = RunLog(records)
        told, self._told = self._told, max(self._told, records[-1].position)
        for position, event in log.events(None if self.is_temporary else self.session_id) if self._job.listener else ():
            is_ending = event.parent_span_id is None and event.name in ENDINGS  # told once the outcome has come
            if position > told and not is_ending:
                self._started |= event.name == "run.started"
                self._tell(event)

    async def finish(self, outcome: dict[str, Any]) -> RunResult[Any]:
        """The result, with its output as JSON. Raises the run's error."""
        self._run_id = outcome.get("run_id", self._run_id)
        if "error" in outcome:
            error = wire.as_error(outcome["error"])
            with suppress(StoreError):
                if self._job.listener and self._run_id is not None:
                    await self._catch_up()
                await self._forget(outcome)
            if self._started:
                self._end("run.failed", {"error": str(error), "error_type": type(error).__name__})
            raise error
        await self._catch_up()
        if (log := self._log) is None:
            raise StoreError(
                f"A worker finished run {self._run_id!r}, but it is not in this process's session store. "
                "Callers and workers must share one store, and each config needs its own task_queue."
            )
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
        if not self._started and (text := result.messages[-1].text):  # it had ended before, so nothing was told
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
            event.sequence, event.metadata = next(_sequence), {**event.metadata, **self._job.metadata}
            self._job.listener(event)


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
