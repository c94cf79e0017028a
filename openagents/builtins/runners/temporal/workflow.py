"""One workflow a session, which takes its runs in order.

Live workflows replay this code, so a change to the commands that it issues needs `workflow.patched`.
"""

import asyncio  # a workflow runs on Temporal's own deterministic loop, which anyio does not support
from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

IDLE = timedelta(seconds=60)
# A temporary session's journal is all that keeps a worker that wakes from a stall from doing its run again.
TEMPORARY_IDLE = timedelta(hours=1)
MAX_HISTORY_EVENTS = 500
MAX_ATTEMPTS = 20
"""Attempts at a run whose workers die. It then fails, and stays resumable."""
RETRIES = RetryPolicy(timedelta(seconds=0.5), maximum_interval=timedelta(seconds=5), maximum_attempts=MAX_ATTEMPTS)
FULL = "HistoryFull"


@workflow.defn(name="openagents.session")
class SessionWorkflow:
    """It keeps nothing between runs, so it ends when idle or when its history is long. The next run starts another."""

    @workflow.init
    def __init__(self, temporary_session: str | None) -> None:
        self._turn = asyncio.Lock()
        self._messages = 0
        self._is_full = False
        self._cancelled: set[str] = set()
        self._running: dict[str, workflow.ActivityHandle[bytes]] = {}

    @workflow.run
    async def run(self, temporary_session: str | None) -> None:
        with suppress(TimeoutError):
            while not self._is_full:
                idle = IDLE
                if temporary_session:
                    idle = timedelta(seconds=1) if self._cancelled else TEMPORARY_IDLE
                await self._next_runs(idle)
        await workflow.wait_condition(workflow.all_handlers_finished)
        if temporary_session:  # its caller has usually deleted it already
            await workflow.execute_activity(
                "openagents.forget", temporary_session, start_to_close_timeout=IDLE, retry_policy=RETRIES
            )
            await workflow.wait_condition(workflow.all_handlers_finished)

    async def _next_runs(self, idle: timedelta) -> None:
        if workflow.all_handlers_finished():
            before = self._messages
            await workflow.wait_condition(lambda: self._messages > before, timeout=idle)
        await workflow.wait_condition(workflow.all_handlers_finished)

    def _count_message(self) -> None:
        info = workflow.info()
        self._messages += 1
        is_long = info.get_current_history_length() > MAX_HISTORY_EVENTS or info.is_continue_as_new_suggested()
        # A first message never ends the workflow: a temporary session would be deleted before its caller had read it.
        self._is_full |= is_long and self._messages > 1

    @workflow.update
    async def submit(self, name: str, request: bytes, heartbeat_timeout_ms: int) -> bytes:
        self._count_message()
        async with self._turn:
            if name in self._cancelled:
                raise ApplicationError("The caller cancelled this run before it started.")
            self._running[name] = workflow.start_activity(
                "openagents.run",
                request,
                result_type=bytes,
                start_to_close_timeout=timedelta(days=365),  # the agent's own limits bound a run
                heartbeat_timeout=timedelta(milliseconds=heartbeat_timeout_ms),
                cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
                retry_policy=RETRIES,
            )
            try:
                return await self._running[name]
            finally:
                del self._running[name]

    @submit.validator
    def _has_room(self, name: str, request: bytes, heartbeat_timeout_ms: int) -> None:
        # Or a session that is never idle would never end its workflow.
        if self._is_full:
            raise ApplicationError("This workflow is ending. Submit the run again.", type=FULL)

    @workflow.signal
    def cancel(self, name: str) -> None:
        self._count_message()
        self._cancelled.add(name)
        if name in self._running:
            self._running[name].cancel()
