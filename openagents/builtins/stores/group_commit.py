"""One thread that commits all waiting changes together."""

import copy
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from openagents import Record, StoreError
from openagents.toolkit import reset_after_fork

MAX_CHANGES = 256
"""Writes that share one transaction."""
MAX_CHARS = 16_000_000  # of one transaction, though a single change may be larger
IDLE_S = 1.0
AGAIN = object()  # the outcome of a change that is to wait for the next transaction

Callback = Callable[[], object]
Wake = tuple[Callable[[Callback], object], Callback]  # a way to schedule a call on an event loop, and the call


@dataclass(eq=False, slots=True)
class Change:
    """A call of the store's `acquire`, `release` or `append`."""

    method: str
    session_id: str
    owner: str
    records: Sequence[Record] = ()
    durable: bool = False
    wake: Wake | None = None
    future: Future[Any] = field(default_factory=Future)
    queued: float = field(default_factory=time.monotonic)
    # What `commit` may set before it answers `AGAIN`.
    not_before: float = 0
    is_alone: bool = False  # it gets a transaction of its own
    kept: Any = None  # for the next try


class Writer:
    """Gives `commit` the waiting changes, one for each session at most, in the order in which they came.

    `commit` returns each one's result or exception, or `AGAIN`. If it raises, it has written nothing.
    The thread runs only while there is work. A forked child starts with none.
    """

    def __init__(self, commit: Callable[[list[Change]], list[Any]]) -> None:
        self._commit = commit
        self._reset()
        reset_after_fork(self, Writer._reset)

    def _reset(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._waiting: list[Change] = []
        self._thread: threading.Thread | None = None
        self._idle_s = IDLE_S
        self.is_idle = True

    def submit(self, change: Change) -> None:
        change.future.set_running_or_notify_cancel()  # a cancelled future would refuse its outcome
        with self._changed:
            if self._thread is None:
                thread = threading.Thread(target=self._work, name="openagents-writer", daemon=True)
                thread.start()
                self._thread, self._idle_s = thread, IDLE_S
            self._waiting.append(change)
            self.is_idle = False
            self._changed.notify()

    def close(self) -> None:
        """Wait for what was submitted, and for the thread to end."""
        with self._changed:
            thread, self._idle_s = self._thread, 0
            self._changed.notify()
        if thread:
            thread.join()

    def _work(self) -> None:
        while batch := self._next_batch():
            alone = [[change] for change in batch if change.is_alone]
            if together := [change for change in batch if not change.is_alone]:
                self._write(together)
            for each in alone:
                self._write(each)

    def _write(self, batch: list[Change]) -> None:
        outcomes = [*zip(batch, self._outcomes(batch), strict=True)]
        with self._changed:
            self._waiting[:0] = [change for change, outcome in outcomes if outcome is AGAIN]
            self.is_idle = not self._waiting
        settle([(change, outcome) for change, outcome in outcomes if outcome is not AGAIN])

    def _next_batch(self) -> list[Change]:
        with self._changed:
            if not self._waiting:
                self._changed.wait(self._idle_s)
            while not (batch := self._take_due()) and self._waiting:
                first = {change.session_id: change.not_before for change in reversed(self._waiting)}
                self._changed.wait(min(first.values()) - time.monotonic())
            if not batch:
                self._thread = None
            return batch

    def _take_due(self) -> list[Change]:
        batch: list[Change] = []
        later = []
        sessions = set()
        chars = 0
        now = time.monotonic()
        for change in self._waiting:
            is_full = len(batch) == MAX_CHANGES or chars > MAX_CHARS
            if is_full or change.session_id in sessions or change.not_before > now:
                later.append(change)
            else:
                batch.append(change)
                for record in change.records:
                    chars += len(str(record.data))
            sessions.add(change.session_id)
        self._waiting = later
        return batch

    def _outcomes(self, batch: list[Change]) -> list[Any]:
        try:
            return self._commit(batch)
        except Exception as error:
            if len(batch) == 1:
                return [error]
            if isinstance(error, StoreError) and error.__cause__ is None:  # no statement was refused: none got through
                return [copy.copy(error) for _ in batch]
        return [outcome for change in batch for outcome in self._outcomes([change])]  # so that only the culprit fails


def settle(outcomes: list[tuple[Change, Any]]) -> None:
    """Hand each change its outcome, and wake each event loop once."""
    by_loop: dict[Callable[[Callback], object], list[Callback]] = {}
    for change, outcome in outcomes:
        if isinstance(outcome, Exception):
            change.future.set_exception(outcome)
        else:
            change.future.set_result(outcome)
        if change.wake:
            call_soon, callback = change.wake
            by_loop.setdefault(call_soon, []).append(callback)
    for call_soon, callbacks in by_loop.items():
        try:
            call_soon(partial(_call_each, callbacks))
        except Exception:  # it must not end the writer, or keep other loops from waking
            logging.getLogger("openagents").exception("A caller of the session store could not be woken.")


def _call_each(callbacks: list[Callback]) -> None:
    for callback in callbacks:
        callback()
