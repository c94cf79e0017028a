"""Holds a caller's cancellation back while something that should not be cut off is under way."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import anyio

T = TypeVar("T")

POLL_S = 0.01  # no event will do, since a tool may begin a run on another loop
_holds: ContextVar[set[object]] = ContextVar("holds")


@contextmanager
def holding_cancellation() -> Iterator[None]:
    """It has an effect only inside `deferring_cancellation`."""
    holds = _holds.get(set())
    hold = object()
    holds.add(hold)
    try:
        yield
    finally:
        holds.discard(hold)


async def deferring_cancellation(work: Callable[[], Awaitable[T]]) -> T:
    """A cancellation from outside reaches `work` once it holds none back. Its own scopes work as ever."""
    holds: set[object] = set()
    shielded = anyio.CancelScope(shield=True)
    is_over = False

    async def pass_cancellation_on() -> None:
        try:
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                while holds and not is_over:
                    await anyio.sleep(POLL_S)
            shielded.shield = False

    await anyio.lowlevel.checkpoint_if_cancelled()
    token = _holds.set(holds)
    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(pass_cancellation_on)
            try:
                with shielded:
                    result = await work()
            finally:
                is_over = True
            tasks.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        error = group.exceptions[0]
    else:
        return result
    finally:
        _holds.reset(token)
    raise error  # outside the handler, so that it keeps its own context
