"""Starts and stops the runs of background calls, passes decisions to them, and has their sessions told how they end."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import anyio

from openagents.concurrency.threads import call_store
from openagents.engine.decisions import new_decisions, not_pending
from openagents.errors import OpenAgentsError, RunClosed, RuntimeClosed, SessionError
from openagents.journal import background
from openagents.journal.query import Query
from openagents.journal.reader import RunLog, parse
from openagents.journal.records import Begin, Delivery, Pending
from openagents.journal.writer import Journal
from openagents.protocols import Job
from openagents.records import RunResult
from openagents.runs import amending
from openagents.runs.handle import Reach, Run
from openagents.runs.recovery import NothingToDo, is_overtaken

TURN_INPUT = "[A background call has ended, and its outcome follows. This is no message from the user.]"
CATCH_UP_S = 30  # for the `reconcile` of a call that a crash cut off
log = logging.getLogger("openagents")


class BackgroundCalls:
    """Whatever is left undone here stays due in the store, where a worker finds it."""

    reach: Reach

    def __init__(self, any_agent: str) -> None:
        self._any_agent = any_agent

    async def start(self, job: Job) -> None:
        """Returns once the call is running or pending, so that its session lists it, or else soon."""
        try:
            wake = replace(self._sendable(job), is_wake=True)
            await self.reach.detach(wake, is_callers=False, signs=["tool.started"])
        except OpenAgentsError as error:
            _log_left(job, error)

    async def catch_up(self, job: Job) -> None:
        """Do for a call what a worker would have, if it is due or has crashed."""
        session_id = job.session_id or ""
        info = await self.reach.sessions.own_info(session_id)
        try:
            if info and (info.detail in ("crashed", "shutdown") or (info.wakes_at or math.inf) <= time.time()):
                wake = replace(self._sendable(job), is_wake=True)
                own = (await self.reach.detach(wake, is_callers=False, signs=["tool.started"]))._own
                with anyio.move_on_after(CATCH_UP_S):
                    while own and not (own.has_begun or own.is_over):
                        await anyio.sleep(0.01)
        except OpenAgentsError as error:
            _log_left(job, error)

    def _sendable(self, job: Job) -> Job:
        return replace(job, deps=None, llm=None) if self.reach.is_remote else job

    async def stop(self, session_id: str) -> None:
        try:
            run_id, nonce = await self.reach.sessions.identify(session_id, None)
        except SessionError:  # it never began
            return
        await Run(self.reach, session_id, run_id, nonce, None, self.reach.feeds.get(session_id)).stop()

    async def report_at_once(self, job: Job) -> Run[Any] | None:
        """In the process that ran the call, which has its `deps`."""
        try:
            return await self.report(job)
        except Exception as error:
            _log_left(job, error)
            return None

    async def report(self, job: Job) -> Run[Any] | None:
        """For the job's session, whose call has ended. Gives the turn that this began."""
        sessions = self.reach.sessions
        session_id = job.session_id or ""
        if (info := await sessions.own_info(session_id)) is None:
            return None
        turn = await self.begin_turn(replace(job, session_id=info.parent_id))
        await amending.mark_reported(sessions, session_id)
        return turn

    async def begin_turn(self, job: Job) -> Run[Any] | None:
        """Tell the job's session of its calls that have ended, unless a run of its own does."""
        turn = Job(self._any_agent, job.session_id, TURN_INPUT, deps=job.deps, llm=job.llm, brings_outcomes=True)
        try:
            return await self.reach.detach(turn, is_callers=False)
        except NothingToDo:
            return None

    async def pass_on_decisions(self, job: Job, callers: Reach) -> tuple[list[Run[Any]], dict[str, Any]]:
        """The runs that have taken some, and the decisions that are left for the session's own run."""
        given = dict(job.decisions or {})
        journal = Journal(self.reach.store, job.session_id)
        last = await call_store(journal.store, lambda: journal.store.last(job.session_id or ""))
        pending = await _turns_of_pending(journal, last.turn) if last else {}
        if not last or given.keys() <= pending.keys():
            return [], given
        info = await self.reach.sessions.own_info(job.session_id or "")
        theirs = await _take_theirs(journal, info.launches if info else (), job, given, pending)
        if given.keys() - pending.keys():  # only a late repeat or a wrong id needs the whole session
            if not (launches := [launch.id for launch in await background.launches_in(journal)]):
                return [], given
            pending = await _turns_of_pending(journal, None)
            theirs += await _take_theirs(journal, launches, job, given, pending)
        if others := given.keys() - pending.keys():
            infos = await self.reach.sessions.infos(Query(job.session_id))
            raise not_pending(min(others), [call for info in infos for call in info.calls])
        if theirs and given:
            new_decisions(replace(job, decisions=given), RunLog(await journal.read(pending[next(iter(given))])))
        return [await callers.detach(each) for each in theirs], given

    async def resume_failed(self, job: Job, callers: Reach) -> list[Run[Any]]:
        """For a resume of a session whose own run has ended. Like any run, one that has failed waits for that."""
        info = await self.reach.sessions.own_info(job.session_id or "")
        if not (info and info.launches and info.status in ("completed", "closed")):
            return []
        [listed] = await self.reach.sessions.infos(Query(job.session_id))
        failed = [each for each in listed.background if each.detail in ("failed", "cancelled")]
        return [await callers.detach(Job(session_id=each.session_id, deps=job.deps, llm=job.llm)) for each in failed]

    async def result_of(self, runs: list[Run[Any]], job: Job) -> RunResult[Any]:
        """For a resume that has decided only on background calls: the turn that tells of them, if one follows."""
        results: list[RunResult[Any]] = [await run._result_of_attempt() for run in runs]
        is_blocking_its_turn = self.reach.admission.is_inside_run_of(job.session_id)
        turns = [] if is_blocking_its_turn else [turn for run in runs if (turn := await self._turn_after(run))]
        if not turns or any(result.status == "paused" for result in results):
            calls = [call for result in results for call in result.calls]
            last: RunResult[Any] = max(reversed(results), key=lambda result: result.status == "paused")
            return replace(last, session_id=job.session_id, calls=calls)
        if job.listener:
            async with turns[-1].events() as events:
                async for event in events:
                    job.listener(event)
        return await turns[-1].result(max_wait_s=job.max_wait_s)

    async def _turn_after(self, run: Run[Any]) -> Run[Any] | None:
        """The turn that was begun to tell of a background call, by this process or by a worker that was first."""
        turn: Run[Any] | None = await run._own.sequel() if run._own else None
        if turn or not (parent := (await run._log()).begin.parent):
            return turn
        journal = Journal(self.reach.store, parent.session_id)
        told = [
            record for record in await journal.read(kind=Delivery.kind) if parse(record, Delivery).id == parent.launch
        ]
        for record in await journal.read(told[-1].turn, kind=Begin.kind) if told else ():
            if (begin := parse(record, Begin)).brings_outcomes:
                return Run(self.reach, parent.session_id, record.run_id, begin.nonce)
        return None


async def _turns_of_pending(journal: Journal, turn: int | None) -> dict[str, int]:
    """By the id of each call that was put up for a decision, in that turn or in any."""
    return {parse(record, Pending).call.id: record.turn for record in await journal.read(turn, kind=Pending.kind)}


async def _take_theirs(
    journal: Journal, launches: Sequence[str], job: Job, given: dict[str, Any], own: Mapping[str, int]
) -> list[Job]:
    """Move decisions out of `given`, and into jobs for the runs of these background calls."""
    jobs = []
    for launch in reversed(launches):
        if not (others := given.keys() - own.keys()):
            break
        for run in (await background.runs_of(journal, [launch])).values():
            if decisions := {call_id: given.pop(call_id) for call_id in run.gated if call_id in others}:
                session_id = background.session_of(job.session_id or "", launch)
                theirs = Job(None, session_id, None, run.run_id, decisions, job.deps, llm=job.llm)
                theirs.is_user = job.is_user
                new_decisions(theirs, run)  # so that none is stored unless all are sound
                jobs.append(theirs)
    return jobs


def _log_left(job: Job, error: Exception) -> None:
    if not (is_overtaken(error) or isinstance(error, RuntimeClosed | RunClosed)):
        log.warning("The background call in session %r is left to a worker: %s", job.session_id, error)
