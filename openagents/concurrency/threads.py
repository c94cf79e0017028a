"""Crosses between threads: takes blocking code off an event loop, and wakes a loop from elsewhere."""

import inspect
from collections.abc import Callable
from contextlib import suppress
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


def loop_caller() -> Callable[[Callable[[], object]], bool]:
    """A way for any thread to schedule a call on the current loop. It returns false if the loop has ended."""
    token: Any = anyio.lowlevel.current_token().native_token
    return partial(_schedule, getattr(token, "call_soon_threadsafe", None) or token.run_sync_soon)


def _schedule(call_soon: Callable[..., object], function: Callable[[], object]) -> bool:
    with suppress(RuntimeError):
        call_soon(function)
        return True
    return False


class Signal:
    """An event that one loop waits for and any thread may set."""

    def __init__(self) -> None:
        event = anyio.Event()
        self.wait = event.wait
        self.set = partial(loop_caller(), event.set)
