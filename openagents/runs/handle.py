"""The handle on a run, which works the same in every process on its store."""

import json
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, TypeVar

import anyio

from openagents.concurrency.queueing import Admission
from openagents.concurrency.threads import call_store
from openagents.config.build import BuiltAgent
from openagents.engine.answer_types import ended_output
from openagents.engine.control import Control
from openagents.engine.requests.rebuilding import in_session
from openagents.errors import ConfigError, OpenAgentsError, OutputError, RuntimeClosed, SessionError, StoreError
from openagents.events import Event
from openagents.journal.acts import closed_error
from openagents.journal.failures import as_error
from openagents.journal.following import Follower
from openagents.journal.narrator import Narrator
from openagents.journal.reader import RunLog
from openagents.journal.records import Begin, End, Steer, Stop
from openagents.journal.relay import EventRelay
from openagents.journal.run_copy import no_such_run
from openagents.journal.store import SessionStore
from openagents.journal.tail import Tail
from openagents.messages import StandingCalls
from openagents.outputs import output_type
from openagents.protocols import Job
from openagents.records import RunResult
from openagents.runs import abandoning
from openagents.runs.detached import Detached
from openagents.runs.recovery import is_overtaken
from openagents.runs.sessions import Sessions, checked_name
from openagents.runs.waiting import Waiter, Wake, checked_wait

T = TypeVar("T")
OTHERS_S = 5  # that a handle which cannot wake its run leaves to other processes, which may


@dataclass
class Reach:
    """What a runtime lends its handles and its worker.

    `feeds`, `controls` and `waiters` are of the runs in this process, by session. It `is_remote` if the runner executes
    runs elsewhere, and recovers them by itself. `report` is given the job of a background call that has completed.
    """

    store: SessionStore
    agents: Mapping[str, BuiltAgent]
    feeds: dict[str, Detached]
    controls: Mapping[str, Control]
    sessions: Sessions
    screen: Callable[[str, str, str], Awaitable[str]]  # of a session, a run and a message that steers it
    next_sequence: Callable[[], int]
    admission: Admission
    submit: Callable[..., Awaitable[RunResult[Any]]]
    hand_over: Callable[[Job], Awaitable[RunResult[Any]]]
    report: Callable[[Job], Awaitable[object]]
    runtime: Callable[[], object]  # a weak reference, since the runtime closes all this when it is dropped
    is_remote: bool
    waiters: dict[str, set[Waiter]] = field(default_factory=dict)
    under_way: set[Detached] = field(default_factory=set)  # with those that have yet to begin, or to report

    @property
    def all_waiters(self) -> list[Waiter]:
        return [waiter for waiters in [*self.waiters.values()] for waiter in waiters.copy()]

    async def detach(self, job: Job, *, is_callers: bool = True, signs: Collection[str] = ()) -> "Run[Any]":
        """Begin the job in a task of its own. Unless it `is_callers`, the runtime has begun it by itself."""
        if job.decisions and await self._has_new_decisions(job):
            signs = ["approval.decided"]  # until then the run may refuse them, even if its other calls have started
        is_handed_over = self.is_remote and not is_callers
        # Whoever follows or stops the run must not wait for a wake that is queued behind it.
        feeds = {} if is_handed_over else self.feeds
        own = Detached(job, feeds, self.under_way, self.report, self.runtime())
        own.signs = signs or own.signs
        if is_handed_over and job.is_wake:  # there may be no worker with room for it
            _, own.nonce = await self.sessions.identify(own.session_id, job.run_id)
            own.hurry()
        submit = self.hand_over if is_handed_over else partial(self.submit, on_recovery=own.take_over)
        await own.begin(submit, is_callers=is_callers)
        return Run(self, own.session_id, own.run_id or "", own.nonce, job.output_type, own)

    async def _has_new_decisions(self, job: Job) -> bool:
        log = await self.sessions.log(job.session_id or "", job.run_id)
        return not (log and log.decisions.keys() >= (job.decisions or {}).keys())


def as_wake(job: Job, session_id: str, run_id: str) -> Job:
    """The job that wakes a run with all that its caller gave, and is not stored."""
    wake = Job(session_id=session_id, run_id=run_id, is_wake=True, finish_undos=job.finish_undos)
    return replace(wake, deps=job.deps, llm=job.llm, limits=job.limits, output_type=job.output_type)


class Run(Generic[T]):
    """A run that is going on, or is over, with its `session_id` and `run_id`. Dropping the handle does nothing to it.

    Both ids may be taken again once the session has been deleted. The handle then raises `SessionError`, since it knows
    its run by a nonce.
    """

    def __init__(
        self,
        reach: Reach,
        session_id: str,
        run_id: str,
        nonce: str,
        output_type: Any = None,
        own: Detached | None = None,
    ) -> None:
        self.session_id = session_id
        self.run_id = run_id
        self._nonce = nonce
        self._reach = reach
        self._store = reach.store
        self._output_type = output_type
        self._own = own

    def __repr__(self) -> str:
        return f"Run(session_id={self.session_id!r}, run_id={self.run_id!r})"

    def tail(self) -> Tail:
        """Its journal's entries, from the first, as they are written."""
        return self._tail(skips_past=False)

    def _tail(self, *, skips_past: bool = True) -> Tail:
        feed = self._reach.feeds.get(self.session_id)
        if feed is None or feed.nonce != self._nonce:
            feed = self._own
        return Tail(self._store, self.session_id, self.run_id, feed, skips_past=skips_past, nonce=self._nonce)

    async def _log(self) -> RunLog:
        records = await call_store(self._store, partial(self._store.read, self.session_id, run_id=self.run_id))
        if records and (log := RunLog(records)).begin.nonce == self._nonce:
            return log
        raise no_such_run(self.session_id, self.run_id)

    @asynccontextmanager
    async def events(self, after: str | None = None) -> AsyncIterator[AsyncIterator[Event]]:
        """Its events from the start, or past the event whose `cursor` is given.

        They end when the run ends, pauses, waits, or is held by no process; `result` then says which.
        Leaving early does not cancel the run.
        """
        tail = self.tail()
        is_own = tail.feed is self._own
        with Follower(tail, after, self._reach.next_sequence, self._output_of, has_feeds_type=is_own) as follower:
            yield follower

    def _output_of(self, begin: Begin, end: End) -> Any:
        with suppress(OutputError):  # which `result` raises
            return ended_output(self._reach.agents, self._output_type, begin, end)
        return end.output

    async def result(self, *, max_wait_s: float | None = None) -> RunResult[T]:
        """Wait until the run completes or pauses. Raises its error, or `RunClosed` if it was stopped.

        It waits through the run's own waits, and wakes it. With `max_wait_s`, a longer wait gives the status "waiting".

        Another process raises the nearest class that it has loaded. A run that no process holds is a `SessionError`.
        """
        longest = checked_wait(max_wait_s)
        result = await self._result_of_attempt()
        if result.status != "waiting":
            return result
        return await self._wait_through(self._settled_log, self._wake, longest)

    async def _wait_through(self, read: Callable[[], Awaitable[RunLog]], wake: Wake, longest: float) -> RunResult[T]:
        reach = self._reach
        with Waiter(self._store, reach.admission, reach.waiters, self.session_id) as waiter:
            ending = await waiter.wait_through(read, wake, longest)
        return self._result_in(ending) if isinstance(ending, RunLog) else ending

    async def _wake(self) -> RunResult[T] | None:
        """In a task of its own, which goes on if whoever waits for the result leaves."""
        job = self._own.job if self._own else Job(output_type=None if self._output_type is Any else self._output_type)
        position = (await self._log()).records[-1].position
        try:
            woken = await self._reach.detach(as_wake(job, self.session_id, self.run_id))
        except OpenAgentsError as error:
            if is_overtaken(error) or isinstance(error, RuntimeClosed):
                raise
            await self._leave_to_others(position, error)
            return None
        assert woken._own
        self._own = woken._own
        await self._own.wait()
        if self._own.was_overtaken:
            return None
        return await self._result_of_attempt()

    async def _leave_to_others(self, position: int, error: OpenAgentsError) -> None:
        """This runtime may lack the run's agent or its `deps`. If no other wakes it either, that is the error."""
        with self._tail() as tail, anyio.move_on_after(OTHERS_S):
            while not any(entry.position > position for entry in await tail.read()):
                await tail.wait()
            return
        raise error

    async def _continue_for(self, job: Job, waiting: RunResult[Any]) -> RunResult[T]:
        """For the caller of `run`, in whose own task the run wakes, unless another process is first."""
        if self._reach.is_remote:
            return await self._continue_elsewhere(job, waiting)
        heard = waiting.records[-1].position

        async def read() -> RunLog:
            nonlocal heard
            log = await self._settled_log()
            if job.listener and log.records[-1].position > heard:
                self._retell(log, heard, job.listener)
            heard = log.records[-1].position
            return log

        async def wake() -> RunResult[Any]:
            nonlocal heard
            woken = replace(as_wake(job, self.session_id, self.run_id), listener=job.listener)
            result = await self._reach.submit(woken)
            heard = result.records[-1].position
            return result

        return await self._wait_through(read, wake, checked_wait(job.max_wait_s))

    async def _continue_elsewhere(self, job: Job, waiting: RunResult[Any]) -> RunResult[T]:
        """The journal does not say whose wake an attempt is, so one relay follows them all."""
        wake = as_wake(job, self.session_id, self.run_id)
        output = output_type(job.output_type)
        relay = EventRelay(self._store, replace(wake, listener=job.listener), output.parse if output else None)
        async with relay.following(after=waiting.records[-1].position):
            submit = partial(self._reach.submit, wake)
            result = await self._wait_through(self._settled_log, submit, checked_wait(job.max_wait_s))
            relay.end_at(result.records[-1].position)
        if result.status == "paused":
            relay.result(result)
        return result

    def _retell(self, log: RunLog, heard: int, listener: Callable[[Event], None]) -> None:
        narrator = Narrator(log.begin, self.session_id, self.run_id)
        narrator.output_of = partial(self._output_of, log.begin)
        events = []
        for entry in log.entries:
            narrated = narrator.read(entry)
            if entry.position > heard:
                events += narrated
        for _, event in [*events, *narrator.pause()]:
            event.sequence = self._reach.next_sequence()
            listener(event)

    async def _result_of_attempt(self) -> RunResult[T]:
        own = self._own
        if own and not own.is_over:
            await own.wait()
        if own and isinstance(own.outcome, RuntimeClosed):
            raise own.outcome
        if own and isinstance(own.outcome, RunResult) and own.outcome.status == "completed":
            return own.outcome
        try:
            log = await self._settled_log()
        except SessionError:
            if own and isinstance(own.failure, StoreError):  # which says why the store lacks the run
                raise own.failure from None
            raise
        if own and own.failure and not log.end and not log.undecided:
            raise own.failure  # the error itself, with its cause
        return self._result_in(log)

    async def _settled_log(self) -> RunLog:
        """A run that this process is closing has no holder for a moment, and yet is not at rest."""
        being_closed = self._reach.sessions.being_closed
        while True:
            with self._tail() as tail:
                await tail.settle()
            was_being_closed = self.session_id in being_closed
            log = await self._log()
            if log.end or not (log.closing and (was_being_closed or self.session_id in being_closed)):
                return log
            await anyio.sleep(0.01)

    def _result_in(self, log: RunLog) -> RunResult[T]:
        last = log.latest
        output: Any = None
        if log.status == "closed":
            raise closed_error(log)
        if isinstance(last, Stop) and last.failure:
            error = as_error(last.failure)
            if isinstance(error, OpenAgentsError):
                error.usage = log.usage()
            raise error
        if log.status == "unfinished":
            raise SessionError(
                f"Run {self.run_id!r} is unfinished, and no process holds it. Continue it with recover() or resume()."
            )
        if log.end:
            output = ended_output(self._reach.agents, self._output_type, log.begin, log.end)
        messages = log.end.messages if log.end else log.messages_so_far()[:-1]
        status: Any = log.status
        return RunResult(
            output,
            status,
            log.usage(),
            messages,
            self.run_id,
            self.session_id,
            log.undecided,
            in_session(log.records, self._store, self.session_id),
            log.agent_id,
            log.wakes_at,
            [*log.waits.events] if log.waits else [],
        )

    async def steer(self, text: str, *, key: str | None = None) -> bool:
        """Add a user's message before the next ask. True once it is journaled; False if the run ends, pauses or waits.

        It never goes to a sub-agent. `on_input` hooks see it in the process that sends it. With a `key`, sending it
        again is safe: the run reads it once, and the answer is True if it has.
        """
        if not (isinstance(text, str) and text.strip()):
            raise ConfigError("steer takes the text of a message.")
        if not (key is None or (isinstance(key, str) and key)):
            raise ConfigError("The key of a steering message must be a string that is not empty.")
        with self._tail(skips_past=key is None) as tail:
            if any(isinstance(entry, Steer) and entry.id == key for entry in await tail.read()):
                return True
            if not tail.is_settled:
                text = await self._reach.screen(self.session_id, self.run_id, text)
            name = key or os.urandom(12).hex()
            is_due = True
            while not tail.is_settled:
                if is_due:
                    await self._signal(tail, {"steer_id": name, "text": text})
                else:
                    await tail.wait()
                entries = await tail.read()
                if any(isinstance(entry, Steer) and entry.id == name for entry in entries):
                    return True
                is_due = any(entry.resumed for entry in entries)  # an attempt ignores what was sent before it
        if isinstance(tail.last, End) or (isinstance(tail.last, Stop) and not tail.last.cancelled):
            return False
        if (await self._log()).status == "unfinished":
            raise SessionError(f"No process holds run {self.run_id!r}, so it cannot be steered. Recover or resume it.")
        return False

    async def stop(self, grace_s: float = 5, *, undo: bool = False, by: str = "") -> bool:
        """Give started tools `grace_s` to finish, and close the run. False if it had ended, or ends otherwise first.

        With `undo`, its calls are undone before this returns. `result` then raises `RunClosed`, with those that stand.
        `by` says who asked for that.

        It also closes a paused, waiting, failed or crashed run. If its process dies first, the next one closes it.
        """
        if isinstance(grace_s, bool) or not (isinstance(grace_s, int | float) and 0 <= grace_s < math.inf):
            raise ConfigError("grace_s must be a number of seconds, zero or more.")
        sessions = self._reach.sessions
        deps = self._own.job.deps if self._own else None
        signal: dict[str, Any] = {"grace_s": grace_s, "by": checked_name(by)}
        with self._tail() as tail:
            await tail.read()
            if isinstance(tail.last, End):
                return False
            # A signal stands once it is sent, so what would refuse the undo is found first.
            if undo and (sessions.is_user or tail.is_settled):
                await abandoning.foresee_undo(
                    sessions, self.session_id, self.run_id, Job(deps=deps) if tail.is_settled else None
                )
            if undo:
                signal |= {"undo": True, "by_user": sessions.is_user}
            await self._signal(tail, signal)  # even if nobody holds it, since somebody may be about to
            await tail.settle()
            if not isinstance(tail.last, End):
                await abandoning.close(sessions, self.session_id, self.run_id, undo, deps, by)
                await tail.read()
        if not (isinstance(tail.last, End) and tail.last.status == "closed"):
            return False
        return not undo or _was_undone(await self._log())

    async def foresee_undo(self) -> StandingCalls:
        """What a stop with `undo` would leave now, if every undo worked. It changes nothing."""
        return await abandoning.foresee_undo(self._reach.sessions, self.session_id, self.run_id, None)

    async def _signal(self, tail: Tail, content: dict[str, Any]) -> None:
        signal = {"id": os.urandom(12).hex(), "run_id": self.run_id, **content}
        send = partial(tail.store.send_signal, self.session_id, self.run_id, json.dumps(signal))
        try:
            await call_store(self._store, send)
            is_stored = True
        except NotImplementedError:
            is_stored = False
        control = self._reach.controls.get(self.session_id)
        if (control and control.send(signal)) or is_stored or tail.is_settled:
            return
        await tail.read()  # it may have ended just now
        if not tail.is_settled:
            raise SessionError(
                f"Run {self.run_id!r} is in another process, and this session store carries no signals. "
                "Signal it from that process, or use a store that has send_signal."
            )


def _was_undone(log: RunLog) -> bool:
    """A plain closing has a report too, if it finished a `context.undo` that was cut off."""
    return bool(log.closing_report and log.closing and (log.closing.undo or log.begin.atomic))
