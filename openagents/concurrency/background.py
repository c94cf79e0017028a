"""An event loop on a thread of its own."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import anyio
from anyio.from_thread import BlockingPortal

from openagents.concurrency.forks import PerProcess

Boxed = tuple[Any, BaseException | None]


class Background(PerProcess):
    """Starts on first use, and again if its thread is gone."""

    def __init__(self, backend: str = "asyncio") -> None:
        super().__init__()
        self.backend = backend

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[threading.Thread, BlockingPortal] | None = None

    @property
    def portal(self) -> BlockingPortal:
        with self._lock:
            if self._running is None or not self._running[0].is_alive():
                started: Future[BlockingPortal] = Future()
                serve = partial(anyio.run, _serve, started, backend=self.backend)
                thread = threading.Thread(target=serve, name="openagents", daemon=True)
                thread.start()
                self._running = thread, started.result()
            return self._running[1]

    @property
    def is_running(self) -> bool:
        return self._running is not None

    @property
    def is_current(self) -> bool:
        return self._running is not None and self._running[0] is threading.current_thread()

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Boxed]:
        return self.portal.start_task_soon(_boxed, function, *args)

    def stop(self) -> None:
        with self._lock:
            is_current = self.is_current
            running = self._running
            self._running = None
        if running and running[0].is_alive():
            thread, portal = running
            if is_current:  # a garbage collection can happen on any thread
                threading.Thread(target=portal.call, args=(portal.stop, True), daemon=True).start()
            else:
                portal.call(portal.stop, True)
                thread.join()


async def _serve(started: Future[BlockingPortal]) -> None:
    async with BlockingPortal() as portal:
        started.set_result(portal)
        await portal.sleep_until_stopped()


async def _boxed(function: Callable[..., Any], *args: Any) -> Boxed:
    """A `SystemExit` or the like is the caller's to handle, and must not end the loop."""
    try:
        return await function(*args), None
    except anyio.get_cancelled_exc_class():
        raise
    except BaseException as error:
        return None, error


def unboxed(future: Future[Boxed]) -> Any:
    result, error = future.result()
    if error:
        raise error
    return result
