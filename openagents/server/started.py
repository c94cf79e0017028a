"""Runs that outlive their requests: starting one, following it, and taking over those that a process left."""

import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio
from starlette.applications import Starlette
from starlette.requests import Request

from openagents import Event, Run, Runtime
from openagents.server.attempts import begin_attempt

RECOVER_EVERY_S = 15
"""Seconds between two searches for detached runs to take over."""
LAST_EVENTS = ("run.completed", "run.paused", "run.failed")


class RecoveryWatch:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._one_at_a_time = anyio.Lock()  # or a second follower would find the run neither held nor free to take
        self.is_wanted = True

    async def run_once(self) -> None:
        async with self._one_at_a_time:
            try:
                if self.is_wanted and not self._runtime.closed:
                    await self._runtime.recover()
            except Exception as error:
                logging.getLogger("openagents").error("Looking for runs to recover failed: %s", error)

    @asynccontextmanager
    async def lifespan(self, app: Starlette) -> AsyncIterator[None]:
        async def repeat() -> None:
            while True:
                await self.run_once()
                await anyio.sleep(RECOVER_EVERY_S)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(repeat)
            yield
            tasks.cancel_scope.cancel()


async def start(request: Request, options: dict[str, Any]) -> Run[Any]:
    """`Runtime.start` for the request's caller."""
    attempt = await begin_attempt(request, options)
    with anyio.CancelScope(shield=True):  # a run that is queued keeps its slot, even if its client has gone
        run = await attempt.start()
    return run


class Following:
    """A run's events and result, across the death of the process that held it."""

    def __init__(self, runtime: Runtime, request: Request, run: Run[Any]) -> None:
        self._runtime = runtime
        self.run = run
        self._recovery: RecoveryWatch = request.app.state.recovery

    async def events(self, after: str | None = None) -> AsyncGenerator[Event]:
        """When they end, `self.run.result()` says how the run did. Close the generator if you leave early."""
        await self._revive()
        is_last_pass = False
        while True:
            last = None
            async with self.run.events(after) as events:
                async for last in events:
                    after = last.cursor
                    yield last
            has_ended = last is not None and last.name in LAST_EVENTS and last.parent_span_id is None
            if has_ended or self._runtime.closed or (is_last_pass and last is None):
                return
            # Even if nobody holds it now, another process may have taken it over and finished it meanwhile.
            is_last_pass = not await self._revive()

    async def _revive(self) -> bool:
        """Recover the run if it waits for that. Returns whether some process holds it."""
        if await self._detail() in ("crashed", "shutdown"):
            await self._recovery.run_once()
            self.run = await self._runtime.attach(self.run.session_id, self.run.run_id)
        return await self._detail() == "running"

    async def _detail(self) -> str | None:
        info = await self._runtime.session(self.run.session_id)
        return info.detail if info and info.run_id == self.run.run_id else None
