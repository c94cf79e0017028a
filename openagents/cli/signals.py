"""Draining: after SIGTERM or Ctrl-C the run under way may finish, and after a second signal it may not."""

import asyncio
import os
import signal
import threading
import time
from argparse import Namespace
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import anyio
from anyio import from_thread

from openagents import Runtime
from openagents.cli.common import command_line, note

GRACE_S = 30
# After a second signal, the time in which to record the run's state and stop child processes.
CLEANUP_S = 1
WAKE_S = 0.2


class Drain:
    """`scope` is cancelled when the time is up. `status` is the exit status for the first signal, or else 0."""

    def __init__(self) -> None:
        self.scope = anyio.CancelScope()
        self.status = 0
        self._token = anyio.lowlevel.current_token()
        self._prompting = False
        self._timers: list[threading.Timer] = []

    @contextmanager
    def listening(self) -> Iterator[None]:
        # Plain handlers and timers, because a plugin that blocks the event loop must not block the exit.
        earlier = {number: signal.signal(number, self._on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
        self._keep_awake()
        try:
            yield
        finally:
            self._waker.cancel()
            for number, handler in earlier.items():
                signal.signal(number, handler)
            for timer in self._timers:
                timer.cancel()

    def _keep_awake(self) -> None:
        """A signal that lands on another thread is handled only when this one next wakes."""
        self._waker = asyncio.get_running_loop().call_later(WAKE_S, self._keep_awake)

    def prompt(self, text: str) -> str | None:
        """A line from the user, or None after the end of input or a signal. No run is under way meanwhile."""
        try:
            self._prompting = True
            return None if self.status else input(text)
        except EOFError:
            return None
        finally:
            self._prompting = False

    def _on_signal(self, number: int, _frame: object) -> None:
        is_first, self.status = not self.status, self.status or 128 + number
        if self._prompting:
            self._prompting = False
            raise EOFError
        if is_first:
            self._after(0, partial(note, f"\nFinishing the run, for {GRACE_S} s at most. Ctrl-C again leaves at once."))
        self._after(GRACE_S if is_first else 0, self._cancel)

    def _cancel(self) -> None:
        _start_timer(CLEANUP_S, partial(os._exit, self.status))
        with suppress(anyio.RunFinishedError):
            from_thread.run_sync(self.scope.cancel, token=self._token)

    def _after(self, seconds: float, function: Callable[[], object]) -> None:
        self._timers.append(_start_timer(seconds, function))


def draining(runtime: Runtime, args: Namespace, work: Callable[[Drain], Awaitable[int]]) -> int:
    async def main() -> int:
        drain = Drain()
        with drain.listening():
            async with runtime:
                with drain.scope:
                    return await work(drain)
                resume = "" if args.session is None else command_line("resume", args.config, args.session)
                note("The run was interrupted." + (resume and f" Continue it with: {resume}"))
        return drain.status

    return anyio.run(main)


def _start_timer(seconds: float, function: Callable[[], object]) -> threading.Timer:
    timer = threading.Timer(seconds, function)
    timer.daemon = True
    timer.start()
    return timer


def outrun_abandoned_tools(status: int) -> None:
    """Python waits for every thread as it exits: for ever, if that of a timed-out tool is stuck."""

    def leave() -> None:
        workers = []
        for thread in threading.enumerate():
            if thread.name == "AnyIO worker thread":
                workers.append(thread)
            elif not thread.daemon:
                thread.join()
        time.sleep(CLEANUP_S)
        if any(worker.is_alive() for worker in workers):
            os._exit(status)

    _start_timer(0, leave)
