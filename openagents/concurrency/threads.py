"""Keeps blocking code off the event loop."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import anyio
from anyio.lowlevel import RunVar

T = TypeVar("T")

# Two pools, so that busy tools cannot hold up the journal.
PLUGIN_THREADS, STORE_THREADS = 256, 16
_limiters = {size: RunVar[anyio.CapacityLimiter](f"threads_{size}") for size in (PLUGIN_THREADS, STORE_THREADS)}


def _limiter(size: int) -> anyio.CapacityLimiter:
    limiter = _limiters[size].get(None)
    if limiter is None:
        _limiters[size].set(limiter := anyio.CapacityLimiter(size))
    return limiter


async def call(function: Callable[..., Any], *args: Any) -> Any:
    """Call a plugin. A synchronous one runs in a thread, which a cancellation abandons."""
    code = getattr(function.func if type(function) is partial else function, "__code__", None)
    if code and code.co_flags & inspect.CO_COROUTINE:
        return await function(*args)
    limiter = _limiter(PLUGIN_THREADS)
    # Boxed, since trio refuses a coroutine from a thread, and a lambda or a wrapper may return one.
    [result] = await anyio.to_thread.run_sync(lambda: [function(*args)], abandon_on_cancel=True, limiter=limiter)
    return await result if inspect.isawaitable(result) else result


async def call_store(store: object, function: Callable[[], T]) -> T:
    """Call a store, even in a run that is being cancelled."""
    if not getattr(store, "blocking", True):
        return function()
    with anyio.CancelScope(shield=True):
        result = await anyio.to_thread.run_sync(function, limiter=_limiter(STORE_THREADS))
    return result
