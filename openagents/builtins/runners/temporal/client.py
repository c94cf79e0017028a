"""Talks to the Temporal server. Everything here needs an asyncio loop."""

import asyncio
import logging
import re
import time
from contextlib import suppress
from datetime import timedelta
from hashlib import blake2b
from typing import Any

import anyio
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import (
    Client,
    WithStartWorkflowOperation,
    WorkflowUpdateFailedError,
    WorkflowUpdateRPCTimeoutOrCancelledError,
    WorkflowUpdateStage,
)
from temporalio.common import WorkflowIDConflictPolicy, WorkflowIDReusePolicy
from temporalio.exceptions import ApplicationError, WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from openagents import ConfigError, OpenAgentsError
from openagents.builtins.runners.temporal import TemporalRunner
from openagents.builtins.runners.temporal.workflow import FULL, SessionWorkflow

OUTAGE_S = 60
"""Seconds for which a caller keeps trying to reach Temporal's server."""
NO_WORKER_WARNING_S = 10
"""Seconds that a run waits for a worker before a warning is logged."""
CANCEL_S = 5
AGAIN = "The run may be unfinished: resume its session, or send it again with the same run_id."
# Other errors may pass. Even FAILED_PRECONDITION does: it is the answer while a dead worker's workflow task is retried.
REFUSALS = {
    RPCStatusCode.INVALID_ARGUMENT,
    RPCStatusCode.PERMISSION_DENIED,
    RPCStatusCode.UNAUTHENTICATED,
    RPCStatusCode.UNIMPLEMENTED,
}
log = logging.getLogger("openagents")


async def connect(runner: TemporalRunner) -> Client:
    api_key = runner.host.env.get(runner.api_key_env) if runner.api_key_env else None
    if runner.api_key_env and not api_key:
        raise ConfigError(f"The variable {runner.api_key_env}, Temporal's api_key_env, is not set. Set it.")
    try:
        client = await Client.connect(
            runner.address,
            namespace=runner.namespace,
            api_key=api_key,
            tls=runner.tls,
            connect_timeout=timedelta(seconds=10),
        )
        await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=runner.namespace))
    except (RuntimeError, ValueError, RPCError) as error:
        raise OpenAgentsError(
            f'Temporal at {runner.address}, namespace "{runner.namespace}", cannot be used: {error}. '
            "Check the runner's config, or start a server with `temporal server start-dev`."
        ) from error
    return client


class WorkflowClient:
    """Sends runs to their sessions' workflows."""

    def __init__(self, runner: TemporalRunner) -> None:
        self._runner = runner
        self._client: Client | None = None
        self._connecting = anyio.Lock(fast_acquire=True)
        self._warned = -float("inf")

    def _workflow(self, session_id: str, is_temporary: bool) -> dict[str, Any]:
        """How to start the session's workflow. Its id is readable, short and distinct, whatever the session's is."""
        digest = blake2b(session_id.encode(errors="surrogatepass"), digest_size=16).hexdigest()
        queue = self._runner.task_queue
        readable = re.sub("[^A-Za-z0-9_.:@-]", "_", session_id[:64])
        # Once a temporary session is deleted, sending its run again would do it again.
        reuse = WorkflowIDReusePolicy.REJECT_DUPLICATE if is_temporary else WorkflowIDReusePolicy.ALLOW_DUPLICATE
        return {
            "arg": session_id if is_temporary else None,
            "id": f"{queue}/{readable}/{digest}",
            "task_queue": queue,
            "id_reuse_policy": reuse,
            "task_timeout": timedelta(seconds=5),  # what a worker's death can cost a session between runs
        }

    async def submit(self, session_id: str, is_temporary: bool, name: str, request: bytes) -> bytes:
        """The run's outcome. Sending it twice is safe: Temporal knows its name, and the journal its run id."""
        async with self._connecting:
            self._client = client = self._client or await connect(self._runner)
        failing_since = failed_at = -float("inf")
        while True:
            try:
                return await self._update(client, self._workflow(session_id, is_temporary), name, request)
            except WorkflowUpdateFailedError as error:
                if not (isinstance(error.cause, ApplicationError) and error.cause.type == FULL):
                    reason = error.cause.__cause__ or error.cause
                    raise OpenAgentsError(f"Temporal gave up on the run: {reason}. {AGAIN}") from error
            except WorkflowAlreadyStartedError as error:
                raise OpenAgentsError("The run ended long ago, and had no session to keep its outcome.") from error
            except WorkflowUpdateRPCTimeoutOrCancelledError:
                pass  # if it stands for our own cancellation, the sleep raises that again
            except RPCError as error:
                now = time.monotonic()
                # An exhausted resource is a server at work, or a session with many callers: wait for it.
                if now - failed_at > OUTAGE_S or error.status == RPCStatusCode.RESOURCE_EXHAUSTED:
                    failing_since = now
                failed_at = now
                if error.status in REFUSALS or now - failing_since > OUTAGE_S:
                    raise OpenAgentsError(f"Temporal at {self._runner.address} failed: {error}. {AGAIN}") from error
            await anyio.sleep(0.2)

    async def _update(self, client: Client, start: dict[str, Any], name: str, request: bytes) -> bytes:
        operation: Any = WithStartWorkflowOperation(
            SessionWorkflow.run, id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING, **start
        )
        warning = asyncio.get_running_loop().call_later(NO_WORKER_WARNING_S, self._warn)
        try:
            update = await client.start_update_with_start_workflow(
                SessionWorkflow.submit,
                args=[name, request, self._runner.heartbeat_timeout_ms],
                id=name,
                start_workflow_operation=operation,
                wait_for_stage=WorkflowUpdateStage.ACCEPTED,
            )
        except (RPCError, WorkflowAlreadyStartedError, WorkflowUpdateRPCTimeoutOrCancelledError):
            with suppress(Exception):  # it holds the same error, which asyncio would log as never retrieved
                await operation.workflow_handle()
            raise
        finally:
            warning.cancel()
        outcome: bytes = await update.result()
        return outcome

    def _warn(self) -> None:
        if time.monotonic() - self._warned > 60:
            self._warned = time.monotonic()
            log.warning(
                'Runs are waiting for a worker on the task queue "%s". Start one with `openagents worker CONFIG`.',
                self._runner.task_queue,
            )

    async def cancel(self, session_id: str, is_temporary: bool, name: str) -> None:
        """The signal starts the workflow if need be, since the run that it cancels may still be on its way."""
        if self._client:
            start = self._workflow(session_id, is_temporary)
            try:
                with anyio.fail_after(CANCEL_S), suppress(WorkflowAlreadyStartedError):
                    await self._client.start_workflow(
                        SessionWorkflow.run, start_signal="cancel", start_signal_args=[name], **start
                    )
            except (TimeoutError, RPCError) as error:
                log.warning("Temporal was not told of a cancellation, so the run may go on: %r", error)
