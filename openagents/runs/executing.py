"""Takes a job from its session's queue, through the runner, to the end of one attempt."""

import logging
import sys
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import anyio

from openagents.attachments import screened_files
from openagents.concurrency.bus import EventBus
from openagents.concurrency.deferring import deferring_cancellation
from openagents.concurrency.queueing import Admission
from openagents.config.build import BuiltAgent, handed_to
from openagents.engine import shaping
from openagents.engine.answer_types import ended_output
from openagents.engine.closing import Closer
from openagents.engine.control import Control
from openagents.engine.loop import live
from openagents.engine.requests.rebuilding import in_session
from openagents.engine.run import AgentRun
from openagents.engine.session import begin_resuming, check_deps, open_run
from openagents.errors import ConfigError, LimitExceeded, OpenAgentsError, Pause
from openagents.host import Host
from openagents.journal.acts import closed_error
from openagents.journal.reader import RunLog
from openagents.journal.records import Steer
from openagents.journal.writer import Journal
from openagents.protocols import Job
from openagents.records import RunResult
from openagents.runs.joining import Overdue, joined, outcomes_job
from openagents.runs.recovery import count_recovery, is_overtaken, run_to_wake
from openagents.runs.steering import screen_steering

OnRecovery = Callable[[str], None]  # is given the run's nonce, once the lease is held


class Executor:
    """`controls` are those of the runs in this process, by session."""

    def __init__(
        self,
        host: Host,
        agents: dict[str, BuiltAgent],
        bus: EventBus,
        admission: Admission,
        closer: Closer,
        runner: Callable[..., Awaitable[RunResult[Any]]],
    ) -> None:
        self.controls: dict[str, Control] = {}
        self._host = host
        self._agents = agents
        self._bus = bus
        self._admission = admission
        self._closer = closer
        self._runner = runner
        has_types = any(agent.config.output_type for agent in handed_to(agents.values()))
        self._restores_types = has_types and host.config.runner.type != "local"

    async def submit(self, job: Job, on_recovery: OnRecovery | None = None) -> RunResult[Any]:
        """A job that `is_wake` waits for nobody."""
        if job.finish_undos:
            return await deferring_cancellation(partial(self._submit, job, on_recovery))
        return await self._submit(job, on_recovery)

    async def hand_over(self, job: Job) -> RunResult[Any]:
        """For a job that this runtime begins by itself, and that its runner executes elsewhere.

        It takes no place in its session's queue, since "elsewhere" may be this process. Nor does closing wait for it:
        if it was never sent, it is still due.
        """
        async with self._admission.admit(None, 0, gets_grace=False):
            return self._typed(job, await self._runner(job, partial(self._execute, on_recovery=None)))

    async def _submit(self, job: Job, on_recovery: OnRecovery | None) -> RunResult[Any]:
        agent = self._agents[job.agent_id].config if job.agent_id else self._host.config.agents[0]
        try:
            async with self._admission.admit(job.session_id, 0 if job.is_wake else agent.runtime.session_queue_size):
                await anyio.lowlevel.checkpoint()  # runs that never wait would starve the loop, and pile up its timers
                return self._typed(job, await self._runner(job, partial(self._execute, on_recovery=on_recovery)))
        finally:
            if self._bus.subscriptions and isinstance(sys.exception(), Exception | None):
                await self._bus.catch_up()

    def _typed(self, job: Job, result: RunResult[Any]) -> RunResult[Any]:
        """From another process an output comes as JSON, and its runner knows only of the job's own type."""
        if isinstance(result, RunResult) and result.session_id is not None:
            result.records = in_session(result.records, self._host.store, result.session_id)
        if self._restores_types and job.output_type is None and result.status == "completed" and result.records:
            log = RunLog(result.records)
            if log.end and result.output == log.end.output:  # or it is typed already, or the runner has changed it
                result.output = ended_output(self._agents, None, log.begin, log.end)
        return result

    async def _execute(self, job: Job, on_recovery: OnRecovery | None) -> RunResult[Any]:
        try:
            return await self._execute_once(job, on_recovery, may_wake=True)
        except Overdue as overdue:
            wake = overdue.wake
        try:
            await self._execute_once(wake, None)
        except OpenAgentsError as error:  # which is not this job's
            if not is_overtaken(error):
                logging.getLogger("openagents").warning("The run of session %.200r failed: %s", job.session_id, error)
        return await self._execute_once(job, on_recovery)

    async def _execute_once(self, job: Job, on_recovery: OnRecovery | None, may_wake: bool = False) -> RunResult[Any]:
        journal = Journal(self._host.store, job.session_id, self._bus, waits=not job.is_wake)
        # The control outlasts the lease, so that a run that is ending here is not taken for another process's.
        with Control(journal, self.controls) if job.session_id is not None else nullcontext() as control:
            async with journal:
                steer = None
                if job.is_wake and self._host.config._is_store_only:  # its stand-in agent would answer with the mock
                    raise ConfigError("This runtime was loaded without its agents, so it wakes no run.")
                if job.is_wake:
                    await _take_over(journal, job, on_recovery)
                elif job.brings_outcomes:
                    job = await outcomes_job(journal, job, has_prepare=bool(self._host.config.prepare))
                    if job.agent_id not in self._agents:
                        raise ConfigError(f'This config has no agent "{job.agent_id}" to tell of a background call.')
                elif job.input_text is not None and journal.last and await journal.belongs_to(job.owner, job.is_user):
                    job, steer = await joined(journal, job, may_wake=may_wake)
                run = await open_run(journal, job, self._host, self._agents, self._closer)
                if isinstance(run, RunResult):
                    if job.on_open:
                        await job.on_open(run.run_id)
                    return run

                try:
                    result = await self._attempt(run, control, steer)
                except BaseException as error:
                    is_to_be_undone = run.begin.atomic and journal.session_id is None and not self._admission.closed
                    is_own_limit = isinstance(error, LimitExceeded) and not error.is_shared
                    if is_to_be_undone or (run.begin.parent and is_own_limit):  # which is that call's outcome
                        await self._close_for_good(run, error)
                    raise
                if result:
                    run.untie()
                    return result

                assert control
                if control.closing:
                    await self._closer.ask_for(journal, RunLog(journal.records), control.closing)
                raise closed_error(await self._closer.close(journal, RunLog(journal.records), run.job, run))

    async def _attempt(self, run: AgentRun, control: Control | None, steer: Steer | None) -> RunResult[Any] | None:
        """None if the run was stopped. `steer` is a new message that joins it."""
        job = run.job
        try:
            if steer:
                await self._join(run, steer)
            if job.on_open:
                await job.on_open(run.journal.run_id)
            if run.replay.log and not steer:
                begin_resuming(run, run.replay.log)
            if control:
                await control.attach(run, lambda: self._admission.closed or job.detached)
            if job.is_wake and not (control and control.is_stopping):
                await count_recovery(run.journal)
            with control.scope if control else nullcontext():
                return run.result("completed", await live(run))
        except Pause:
            if not (control and control.is_stopping):
                return run.result("paused", None)
        finally:
            if run.sample:
                run.release_history()
            if run.setup.given_models:
                await shaping.release(run.setup.given_models)
        return None

    async def _join(self, run: AgentRun, steer: Steer) -> None:
        journal = run.journal
        assert run.replay.log
        check_deps(run)
        ids = journal.session_id or "", journal.run_id
        screen = partial(screen_steering, self._host, self._agents, self.controls, *ids, prepared=run.job)
        steer.text = await screen(steer.text)
        steer.attachments = await screened_files(steer.attachments, screen)
        begin_resuming(run, run.replay.log)
        journal.add(steer)
        run.interjections.append(steer)
        await journal.flush()

    async def _close_for_good(self, run: AgentRun, error: BaseException) -> None:
        """For a run that will not be resumed, such as one with no session."""
        with anyio.CancelScope(shield=True):
            closed = await self._closer.close(run.journal, RunLog(run.journal.records), run.job, run)
        error.add_note(str(closed_error(closed)))


async def _take_over(journal: Journal, job: Job, on_recovery: OnRecovery | None) -> None:
    log = await run_to_wake(journal, job)
    if on_recovery:
        on_recovery(log.begin.nonce)
    if log.closing:
        journal.continue_turn(log, resumed=False)
        await count_recovery(journal)
