"""The default runner."""

from collections.abc import Awaitable, Callable
from typing import Any

from openagents import Job, RunResult, runner


@runner
async def local(job: Job, execute: Callable[[Job], Awaitable[RunResult[Any]]]) -> RunResult[Any]:
    """Execute runs in the caller's own task."""
    return await execute(job)
