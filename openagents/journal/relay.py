"""For a runner: the events of a job that another process executes."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

import anyio

from openagents.concurrency.threads import call_store
from openagents.errors import SessionError, StoreError
from openagents.journal.announcer import Announcer
from openagents.journal.reader import RunLog
from openagents.journal.records import Begin, End, Entry, Rewind
from openagents.journal.store import SessionStore
from openagents.journal.tail import Tail, no_such_run
from openagents.protocols import Job
from openagents.records import RunResult


class EventRelay:
    """Gives a job's listener the events of what another process writes to the same store.

    Wait for the job inside `following`, and then call `result` or `fail`. The job needs a `session_id`, and if it is
    new a `run_id`. `parse_output` makes the typed output of an answer's text. With `is_sessionless`, events name the
    session only once the run has paused.
    """

    def __init__(
        self,
        store: SessionStore,
        job: Job,
        parse_output: Callable[[str], Any] | None = None,
        *,
        is_sessionless: bool = False,
    ) -> None:
        self._store = store
        self._job = job
        self._parse_output = parse_output
        self._session_id = job.session_id or ""
        self._shown_session_id = None if is_sessionless else job.session_id
        self._announcer = Announcer()
        self._entries: list[Entry] = []
        self._has_begun = False
        self._is_over = False
        self._last_position: int | None = None

    @asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        # Even with no listener: a store that cannot be read should fail before the run, and not after it.
        last = await anyio.to_thread.run_sync(self._store.last, self._session_id, abandon_on_cancel=True)
        run_id = self._job.run_id
        if run_id is None and last and last.kind not in (End.kind, Rewind.kind):
            run_id = last.run_id
        if run_id is None or self._job.listener is None:
            yield
            return

        try:
            async with anyio.create_task_group() as tasks:
                tail = Tail(self._store, self._session_id, run_id)
                tasks.start_soon(self._follow, tail, last.position if last else -1)
                yield
                self._is_over = True
                tail.wake()
        except BaseExceptionGroup as group:
            raise group.exceptions[0] from group.exceptions[0].__cause__

    def end_at(self, position: int | None) -> None:
        """Inside `following`: records after this one are of a later job."""
        self._last_position = position

    async def log(self, run_id: str, nonce: str | None = None) -> RunLog | None:
        """The run's records, or None if the store has none. With a `nonce`, it raises for another run of that id."""
        records = await call_store(self._store, lambda: self._store.read(self._session_id, run_id=run_id))
        if not records:
            return None
        log = RunLog(records)
        if nonce not in (None, log.begin.nonce):
            raise no_such_run(self._session_id, run_id)
        return log

    def result(self, result: RunResult[Any]) -> None:
        """Tell the listener what only the job's result shows: that it paused, or had completed already."""
        if self._job.listener is None:
            return
        if result.status == "paused":
            if not self._has_begun and self._entries:  # it wrote nothing
                self._announcer.begin_attempt(self._job)
                self._has_begun = True
            self._announcer.name_session(self._session_id)
            self._announcer.pause()
        elif not self._has_begun:
            job = replace(self._job, session_id=self._shown_session_id)
            self._announcer.repeat_answer(job, RunLog(result.records), result.output)

    def fail(self, error: BaseException) -> None:
        self._announcer.finish(error)

    async def _follow(self, tail: Tail, earlier: int) -> None:
        """No process holds a run before it is taken, or between two attempts. So only its outcome ends this."""
        with tail:
            while True:
                is_last = self._is_over
                with suppress(SessionError, StoreError):  # it may yet begin, and the store may come back
                    entries = await tail.read()
                    if entries and isinstance(entries[0], Begin) and not self._is_callers(entries[0]):
                        return
                    self._take(entries, tail.run_id, earlier)
                if is_last:
                    return
                await tail.wait()

    def _is_callers(self, begin: Begin) -> bool:
        """The session may have become another's since the job was sent."""
        return (self._job.owner or {}).items() <= (begin.metadata or {}).items()

    def _take(self, entries: list[Entry], run_id: str, earlier: int) -> None:
        if not self._entries:
            self._entries += [entry for entry in entries if entry.position <= earlier]
            self._announcer.turn_to(self._shown_session_id, run_id, self._entries, holds=False)
        for entry in entries:
            is_later_jobs = self._last_position is not None and entry.position > self._last_position
            if entry.position <= earlier or is_later_jobs:
                continue
            if not self._has_begun:
                self._announcer.join_attempt(self._job)
                self._has_begun = True
            if isinstance(entry, End) and entry.status == "completed" and entry.messages:
                self._announcer.answer(entry.messages[-1].text, self._output_of(entry))
            self._entries.append(entry)
            self._announcer.announce(len(self._entries))

    def _output_of(self, end: End) -> Any:
        if self._parse_output:
            with suppress(ValueError):  # the runner raises that for the result
                return self._parse_output(end.messages[-1].text)
        return end.output
