"""Tells those who wait on a session that it has changed."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from openagents import StoreError
from openagents.toolkit import reset_after_fork

POLL_S = 0.05
IDLE_SHARE = 0.02  # of a core, to see whether owners have died


class Mark(NamedTuple):
    """How a session stands. `version` changes when it gets records, and when its lease is released or taken over."""

    version: object = None
    is_held: bool = False


@dataclass(eq=False, slots=True)
class Watcher:
    session_id: str
    callback: Callable[[], None]
    signals_only: bool
    is_new: bool = True
    mark: Mark | None = None
    signals: object = None

    def wake(self) -> None:
        try:
            self.callback()
        except Exception:  # it must not fail a write, or keep others from waking
            logging.getLogger("openagents").exception("A watcher of session %.200r failed.", self.session_id)


class Poller:
    """One thread that looks at a database for all watchers, and runs only while there are any.

    `clock` gives a value that changes with every commit, so that an idle database costs followers one small query.
    `signals` gives a value for each session that has any, and `marks` one for each of the sessions asked for.
    """

    def __init__(
        self,
        clock: Callable[[], object],
        signals: Callable[[], Mapping[str, object]],
        marks: Callable[[Collection[str]], Mapping[str, Mark]],
    ) -> None:
        self._clock, self._signals, self._marks = clock, signals, marks
        self._reset()
        reset_after_fork(self, Poller._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._watchers: set[Watcher] = set()
        self._running: tuple[threading.Thread, threading.Event] | None = None

    def add(self, watcher: Watcher) -> Callable[[], None]:
        with self._lock:
            if self._running is None:
                stop = threading.Event()
                thread = threading.Thread(target=self._poll, args=(stop,), name="openagents-watch", daemon=True)
                thread.start()
                self._running = thread, stop
            self._watchers.add(watcher)
        return lambda: self._discard(watcher)

    def _discard(self, watcher: Watcher) -> None:
        with self._lock:
            self._watchers.discard(watcher)

    def close(self) -> None:
        """Forget every watcher and wait for the thread to end."""
        with self._lock:
            running, self._running = self._running, None
            self._watchers.clear()
        if running:
            thread, stop = running
            stop.set()
            thread.join()

    def _poll(self, stop: threading.Event) -> None:
        seen: object = None
        owners_due = 0.0
        while not stop.wait(POLL_S):
            with self._lock:
                if stop.is_set():
                    return
                if not (watchers := list(self._watchers)):
                    self._running = None
                    return
            with suppress(StoreError):  # what changes during an outage is seen after it
                if all(watcher.signals_only for watcher in watchers):  # so one query tells all
                    signals = self._signals()
                    self._look(watchers if signals != seen else [x for x in watchers if x.is_new], signals)
                    seen = signals
                    continue
                is_due = time.monotonic() >= owners_due
                cpu = time.thread_time()
                if (now := self._clock()) == seen:  # an owner dies without a commit
                    watchers = [x for x in watchers if x.is_new or (is_due and x.mark and x.mark.is_held)]
                self._look(watchers, self._signals() if watchers else {})
                if is_due:
                    owners_due = time.monotonic() + (time.thread_time() - cpu) / IDLE_SHARE
                seen = now

    def _look(self, watchers: list[Watcher], signals: Mapping[str, object]) -> None:
        followed = {watcher.session_id for watcher in watchers if not watcher.signals_only}
        marks = self._marks(followed) if followed else {}
        for watcher in watchers:
            # The first look wakes a follower, since what it missed until then cannot be known.
            mark = None if watcher.signals_only else marks.get(watcher.session_id, Mark())
            sent = signals.get(watcher.session_id)
            has_changed = mark != watcher.mark or sent not in (None, watcher.signals)
            watcher.is_new, watcher.mark, watcher.signals = False, mark, sent
            if has_changed and watcher in self._watchers:
                watcher.wake()
