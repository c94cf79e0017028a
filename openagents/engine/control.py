"""Brings a run the signals that any process may send it: a message that steers it, or a stop."""

import json
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import anyio

from openagents.concurrency.threads import call_store, loop_caller
from openagents.engine.run import AgentRun
from openagents.errors import StoreError
from openagents.journal.records import FORMAT, Closing, Steer
from openagents.journal.store import StoreWrapper
from openagents.journal.writer import Journal


class Control:
    """Listens from before its run is opened, so that no signal falls between the two. `scope` encloses the run."""

    def __init__(self, journal: Journal, by_session: dict[str, "Control"]) -> None:
        self.store = StoreWrapper(journal.store)
        self.session_id = journal.session_id or ""
        self.run: AgentRun | None = None
        self.closing: Closing | None = None  # what a stop has asked to be undone
        self.scope = anyio.CancelScope()
        self.is_stopping = self._was_woken = False
        self._by_session = by_session
        self._seen: set[str] = set()  # the ids of signals, and of steering messages
        self._call_soon = loop_caller()
        self._clock = anyio.lowlevel.current_token().backend_class.current_time  # a callback has no task to tell by

    def __enter__(self) -> "Control":
        self._unwatch = self.store.watch_signals(self.session_id, self._wake)
        return self

    def __exit__(self, *_: object) -> None:
        if self._by_session.get(self.session_id) is self:
            del self._by_session[self.session_id]
        self.run = None
        self._unwatch()
        del self._unwatch  # which leads back here, so only the garbage collector could free the two

    async def attach(self, run: AgentRun, is_shutdown: Callable[[], bool]) -> None:
        """`is_shutdown` says whether a cancellation is the process's going away, and not a caller's choice."""
        earlier = await call_store(self.store, partial(self._read, run.journal.run_id)) if run.is_resumed else []
        self.run = run
        self._by_session[self.session_id] = self
        run.is_shutting_down = lambda: not self.is_stopping and is_shutdown()
        self._seen.update(steer.id for steer in run.interjections)
        for signal in earlier:
            # Whoever steered an earlier attempt has given up, or will send it again. A stop still stands.
            self._seen.update([signal["id"]] if "text" in signal else ())
            self._deliver(signal)
        if self._was_woken:
            self._wake()

    def send(self, signal: dict[str, Any]) -> bool:
        """From any thread of this process. False if the run's loop has ended."""
        return self._call_soon(partial(self._deliver, signal))

    def _wake(self) -> None:
        self._was_woken = True
        if run := self.run:  # the store may be calling from inside a lock of its own
            threading.Thread(target=self._fetch, args=[run], name="openagents-signals", daemon=True).start()

    def _fetch(self, run: AgentRun) -> None:
        try:
            for signal in self._read(run.journal.run_id):
                self.send(signal)
        except StoreError as error:
            logging.getLogger("openagents").warning("The signals of session %r: %s", self.session_id, error)

    def _read(self, run_id: str) -> list[dict[str, Any]]:
        signals = []
        for text in self.store.signals(self.session_id, run_id):
            with suppress(ValueError):  # one that this release cannot read must not keep the run from going on
                match json.loads(text):
                    case {"id": str(), "run_id": _, "steer_id": str(), "text": str()} as signal:
                        signals.append(signal)
                    case {"id": str(), "run_id": _, "grace_s": int() | float()} as signal:
                        signals.append(signal)
        return signals

    def _deliver(self, signal: dict[str, Any]) -> None:
        if (run := self.run) is None or signal["id"] in self._seen or signal["run_id"] != run.journal.run_id:
            return
        self._seen.add(signal["id"])
        if "text" in signal:
            if signal["steer_id"] not in self._seen:
                self._seen.add(signal["steer_id"])
                run.interjections.append(Steer(format=FORMAT, id=signal["steer_id"], text=signal["text"]))
            return
        self.is_stopping = True
        run.is_being_stopped = True
        by = str(signal.get("by", ""))
        asks_for_more = self.closing is None or self.closing.by_user or not self.closing.undo
        if signal.get("undo") and asks_for_more:
            self.closing = Closing(format=FORMAT, undo=True, by_user=bool(signal.get("by_user")), by=by)
        elif run.begin.atomic and self.closing is None:
            self.closing = Closing(format=FORMAT, by=by)
        self.scope.deadline = min(self.scope.deadline, self._clock() + signal["grace_s"])
        run.replay.stop_when_idle(self.scope.cancel, self.scope.deadline)
