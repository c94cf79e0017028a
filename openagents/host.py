"""What a runtime lends to the plugins that it builds."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from anyio.from_thread import BlockingPortal

from openagents.config import RuntimeConfig
from openagents.config.source import import_path
from openagents.protocols import SessionStore
from openagents.signatures import Injected


class Host(Injected):
    """A constructor parameter of this type is given its runtime's host.

    `folder` is what relative paths start from, and `env` the environment with the `.env` file.
    `private_paths` are files that tools must keep from the model; a plugin adds its own as it is built.
    """

    store: SessionStore  # built before the other plugins

    def __init__(self, config: RuntimeConfig) -> None:
        self.config = config
        self.folder = config.folder
        self.env: Mapping[str, str] = config._env
        self.private_paths: set[Path] = {config._file} if config._file else set()
        self._lock = threading.Lock()
        self._background: tuple[threading.Thread, BlockingPortal] | None = None

    def import_object(self, path: str) -> Any:
        """The object at "module:name", looking in the config's folder first."""
        return import_path(path, self.folder)

    @property
    def portal(self) -> BlockingPortal:
        """The background asyncio loop, for tasks that outlive a run. It starts on first use."""
        with self._lock:
            if self._background is None:
                started: Future[BlockingPortal] = Future()
                thread = threading.Thread(target=anyio.run, args=(_serve, started), name="openagents", daemon=True)
                thread.start()
                self._background = thread, started.result()
            return self._background[1]

    async def in_background(self, function: Callable[..., Any], *args: Any) -> Any:
        """Await `function(*args)` on the background loop, from any loop. Cancelling cancels it there."""
        if self._is_background():
            return await function(*args)
        done = Signal()
        future = self.portal.start_task_soon(function, *args)
        future.add_done_callback(lambda _: done.set())
        try:
            await done.wait()
        finally:
            future.cancel()
        return future.result()

    def _is_background(self) -> bool:
        return self._background is not None and self._background[0] is threading.current_thread()

    def _stop(self) -> None:
        with self._lock:
            background, self._background = self._background, None
        if background:
            thread, portal = background
            if thread is threading.current_thread():  # a garbage collection can happen on any thread
                threading.Thread(target=portal.call, args=(portal.stop, True), daemon=True).start()
            else:
                portal.call(portal.stop, True)
                thread.join()


async def _serve(started: Future[BlockingPortal]) -> None:
    async with BlockingPortal() as portal:
        started.set_result(portal)
        await portal.sleep_until_stopped()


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
