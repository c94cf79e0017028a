"""A worker process: each run is one heartbeating activity, which continues from the journal if it is retried."""

import inspect
import logging
import signal
import sys
from dataclasses import fields
from datetime import timedelta
from functools import partial
from typing import Any

import anyio
from anyio.to_thread import run_sync
from temporalio import activity
from temporalio.exceptions import ApplicationError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from openagents import Job, LeaseLost, OpenAgentsError, PluginError, Runtime, StoreError
from openagents.builtins.runners.temporal import TemporalRunner, known_type, received, wire
from openagents.builtins.runners.temporal.client import connect
from openagents.builtins.runners.temporal.journal import forget
from openagents.builtins.runners.temporal.workflow import SessionWorkflow

DRAIN_S = 30
STORE_ATTEMPTS = 5
NO_ARGUMENTS = ("listener", "owner", "detached")
log = logging.getLogger("openagents")


class Activities:
    def __init__(self, runtime: Runtime, runner: TemporalRunner) -> None:
        self._runtime, self._runner = runtime, runner
        # A cancellation reaches an activity as the answer to a heartbeat.
        self.heartbeat_s = min(runner.heartbeat_timeout_ms / 5000, 1)

    @activity.defn(name="openagents.run")
    async def run(self, request: bytes) -> bytes:
        # A worker that wakes from a stall finds tasks that were since cancelled or given to others. This fails those.
        await activity.client().get_async_activity_handle(task_token=activity.info().task_token).heartbeat()
        outcomes: list[dict[str, Any] | ApplicationError] = []

        async def execute() -> None:
            outcomes.append(await self._outcome(request))
            tasks.cancel_scope.cancel()

        # Temporal cancels this task asyncio's way, which passes through shields; the run's task is spared that.
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(execute)
            while True:
                await anyio.sleep(self.heartbeat_s)
                activity.heartbeat()
        if isinstance(outcomes[0], ApplicationError):
            raise outcomes[0]
        return wire.pack_outcome(outcomes[0] | {"attempt": activity.info().attempt})

    async def _outcome(self, request: bytes) -> dict[str, Any] | ApplicationError:
        """A run's own failure is an outcome, so Temporal retries only what another attempt may mend."""
        try:
            job = await self._job(request)
            options = {field.name: getattr(job, field.name) for field in fields(job) if field.name not in NO_ARGUMENTS}
            received.set(job)
            result = await self._runtime.run_detailed(**options)
        except OpenAgentsError as error:
            is_early = activity.info().attempt < STORE_ATTEMPTS
            if isinstance(error, LeaseLost) or (isinstance(error, StoreError) and is_early):
                return ApplicationError(str(error), type=type(error).__name__)
            if isinstance(error, PluginError):  # its cause stays in this process
                log.warning("A run failed: %s", error, exc_info=True)
            return {"error": wire.from_error(error)}
        except Exception as error:
            log.exception("A run failed")
            return {"error": wire.from_error(OpenAgentsError(f"The worker raised {error!r}. See its log."))}
        if result.status == "completed":
            return {"run_id": result.run_id}
        paused = {"calls": [call.id for call in result.calls], "usage": result.usage, "messages": result.messages}
        return {"run_id": result.run_id, "paused": paused}

    async def _job(self, request: bytes) -> Job:
        job, namesake = wire.unpack_job(request)
        job.output_type = known_type(self._runner.host, job.output_type, namesake)
        if factory := self._runner.deps:
            try:
                make = partial(factory, job) if inspect.signature(factory).parameters else factory
                deps: Any = await run_sync(make, abandon_on_cancel=True)
                job.deps = await deps if inspect.isawaitable(deps) else deps
            except OpenAgentsError:
                raise
            except Exception as error:
                raise PluginError(f"The runner's deps factory raised {error!r}") from error
        return job

    @activity.defn(name="openagents.forget")
    async def forget(self, session_id: str) -> None:
        if not await run_sync(forget, self._runner.host.store, session_id):
            raise ApplicationError("The session is still in use.")


async def serve(runtime: Runtime, runner: TemporalRunner) -> None:
    activities = Activities(runtime, runner)
    async with runtime:
        await runtime.session("")  # a worker that cannot reach the store must not take runs
        client = await connect(runner)
        sessions = Worker(
            client,
            task_queue=runner.task_queue,
            workflows=[SessionWorkflow],
            workflow_runner=UnsandboxedWorkflowRunner(),  # the sandbox would import this package for each session
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),  # how long a session waits for a dead worker
        )
        runs = Worker(
            client,
            task_queue=runner.task_queue,
            activities=[activities.run, activities.forget],
            max_concurrent_activities=runner.max_concurrent_runs,
            max_heartbeat_throttle_interval=timedelta(seconds=activities.heartbeat_s),
            graceful_shutdown_timeout=timedelta(seconds=DRAIN_S),
        )
        # Results reach callers through their workflows, so those go on until the last run has drained.
        with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            async with sessions:
                async with runs:
                    print(f'Working on the task queue "{runner.task_queue}" at {runner.address}.', file=sys.stderr)
                    await anext(signals)
                await anyio.sleep(1)
