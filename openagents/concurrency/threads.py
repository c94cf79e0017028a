"""Crosses between threads: takes blocking code off an event loop, and wakes a loop from elsewhere."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from itertools import pairwise
from traceback import walk_tb
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import anyio
from anyio.lowlevel import RunVar

from openagents.concurrency.forks import PerProcess
from openagents.errors import LimitExceeded, OpenAgentsError, PluginError, describe, sole

T = TypeVar("T")

# Each function has threads of its own, as do the stores, so that a busy or stuck one holds up no other.
PLUGIN_THREADS = 256
"""Threads of one synchronous function, on one event loop. Further calls wait."""
STORE_THREADS = 16
MAX_ABANDONED = 128
"""Abandoned calls of one function that are still running. Further calls fail until some end."""
_limiters = RunVar[WeakValueDictionary[object, anyio.CapacityLimiter]]("thread_limiters")

THREAD_STARTERS = (("asyncio", "to_thread"), ("anyio.to_thread", "run_sync"), ("trio.to_thread", "run_sync"))

# Names what the threads that `call` starts are doing, for `is_on_a_thread`.
work_name: ContextVar[str] = ContextVar("work_name", default="")


def _limiter(owner: object, size: int) -> anyio.CapacityLimiter:
    if (limiters := _limiters.get(None)) is None:
        limiters = WeakValueDictionary()
        _limiters.set(limiters)
    if (limiter := limiters.get(owner)) is None:
        limiter = anyio.CapacityLimiter(size)
        limiters[owner] = limiter
    return limiter


class _Workers(PerProcess):
    """A thread cannot be stopped, so a function that has left too many behind gets no more."""

    def _start_afresh(self) -> None:
        self._busy: dict[threading.Event, tuple[object, str]] = {}
        self.untracked: set[str] = set()  # the names of work that left a thread of its own behind

    def names(self) -> list[str]:
        return [name for _, name in self._busy.copy().values()]

    def check(self, owner: object) -> None:
        if sum(other == owner and left.is_set() for left, (other, _) in self._busy.copy().items()) >= MAX_ABANDONED:
            raise LimitExceeded(
                f"This call did not run: {MAX_ABANDONED} earlier calls of the same function timed out or were "
                "cancelled, and are still running. Give what it waits for a timeout, or make it async.",
                limit="abandoned_threads",
            )

    def run(self, function: Callable[[], T], owner: object, abandoned: threading.Event) -> list[T]:
        self.check(owner)  # again, since the call may have waited for its thread
        busy = self._busy  # a fork replaces the attribute
        busy[abandoned] = owner, work_name.get()
        try:
            if abandoned.is_set():  # its caller may have been told by now that it is not running
                return []
            return [function()]  # boxed, since trio refuses a coroutine from a thread, and a wrapper may return one
        finally:
            del busy[abandoned]


_workers = _Workers()


def is_on_a_thread(name: str) -> bool:
    """Whether a function that was called under this `work_name` may still be running, as after its timeout."""
    return name in _workers.untracked or name in _workers.names()


def note_threads_left(error: BaseException) -> None:
    """Async code that is cut off while it awaits a thread leaves that running, and nothing tells when it ends."""
    starters = {
        getattr(sys.modules[module], name).__code__ for module, name in THREAD_STARTERS if module in sys.modules
    }
    seen = set()
    cause: BaseException | None = error
    while cause and id(cause) not in seen:
        seen.add(id(cause))
        codes = [frame.f_code for frame, _ in walk_tb(cause.__traceback__)]
        is_cancellation = isinstance(cause, anyio.get_cancelled_exc_class())
        for caller, callee in pairwise(codes) if is_cancellation else ():
            if callee in starters and caller is not call.__code__:  # `call` keeps track of its own
                _workers.untracked.add(work_name.get())
            if callee in starters:
                break
        cause = cause.__cause__ or cause.__context__


async def call(function: Callable[..., Any], *args: Any) -> Any:
    """Call a plugin. A synchronous one runs in a thread, which a cancellation abandons."""
    inner = function.func if type(function) is partial else function
    code = getattr(inner, "__code__", None)
    if code and code.co_flags & inspect.CO_COROUTINE:
        return await function(*args)
    owner = inner if inspect.isroutine(inner) else id(inner)  # a callable object need not be hashable
    _workers.check(owner)
    abandoned = threading.Event()
    work = partial(_workers.run, partial(function, *args), owner, abandoned)
    try:
        [result] = await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=_limiter(owner, PLUGIN_THREADS))
    finally:
        abandoned.set()
    return await result if inspect.isawaitable(result) else result


@contextmanager
def blame(plugin: str) -> Iterator[None]:
    """Turn what a plugin raises into one plain exception under `OpenAgentsError`."""
    try:
        yield
    except (Exception, BaseExceptionGroup) as caught:
        error = sole(caught)
        if isinstance(error, Exception) and not isinstance(error, OpenAgentsError):
            blamed = PluginError(f"The {plugin} raised {describe(error)}")
            blamed.summary = f"The {plugin} raised {type(error).__name__}."
            raise blamed from error
        if error is caught:
            raise
        raise error from error.__cause__


async def call_store(store: object, function: Callable[[], T]) -> T:
    """Call a store, even in a run that is being cancelled."""
    if not getattr(store, "blocking", True):
        return function()
    with anyio.CancelScope(shield=True):
        result = await anyio.to_thread.run_sync(function, limiter=_limiter("stores", STORE_THREADS))
    return result


def loop_caller() -> Callable[[Callable[[], object]], bool]:
    """A way for any thread to schedule a call on the current loop. It returns false if the loop has ended."""
    token: Any = anyio.lowlevel.current_token().native_token
    return partial(_schedule, getattr(token, "call_soon_threadsafe", None) or token.run_sync_soon)


class HomeLoop:
    """The loop on which it is made, for any thread to call into."""

    def __init__(self) -> None:
        self._call_soon = loop_caller()
        self._thread = threading.get_ident()

    def call(self, function: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """At once on the loop's own thread, and soon from another."""
        if threading.get_ident() == self._thread:
            function(*args, **kwargs)
        else:
            self._call_soon(partial(function, *args, **kwargs))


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
