"""Keeps a store's leases alive, whatever the event loop is doing."""

import logging
import threading
from collections.abc import Callable

from openagents import StoreError
from openagents.toolkit import reset_after_fork

Lease = tuple[str, str]  # a session id and its owner


class Leases:
    """The leases that a store holds. A thread gives them all to `renew` three times in each `lease_ms`.

    The thread runs only while there are leases. A forked child starts with none.
    """

    def __init__(self, renew: Callable[[list[Lease]], None], lease_ms: int) -> None:
        self._renew, self._interval = renew, min(lease_ms / 3000, threading.TIMEOUT_MAX)
        self._reset()
        reset_after_fork(self, Leases._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._held: set[Lease] = set()
        self._renewer: tuple[threading.Thread, threading.Event] | None = None

    def __contains__(self, lease: Lease) -> bool:
        return lease in self._held

    def add(self, session_id: str, owner: str) -> None:
        with self._lock:
            self._held.add((session_id, owner))
            if self._renewer is None:
                stop = threading.Event()
                thread = threading.Thread(target=self._keep_alive, args=(stop,), name="openagents-leases", daemon=True)
                thread.start()
                self._renewer = thread, stop

    def discard(self, session_id: str, owner: str) -> None:
        with self._lock:
            self._held.discard((session_id, owner))

    def close(self) -> None:
        """Forget every lease and wait for the thread to end."""
        with self._lock:
            renewer, self._renewer = self._renewer, None
            self._held.clear()
        if renewer:
            thread, stop = renewer
            stop.set()
            thread.join()

    def _keep_alive(self, stop: threading.Event) -> None:
        is_failing = False
        while not stop.wait(self._interval):
            with self._lock:
                if stop.is_set():
                    return
                if not (held := list(self._held)):
                    self._renewer = None
                    return
            try:
                self._renew(held)
            except StoreError as error:  # there are two more tries, and an owner whose lease lapses is fenced
                level = logging.DEBUG if is_failing else logging.WARNING  # one warning for each outage
                logging.getLogger("openagents").log(level, "Leases were not renewed: %s", error)
                is_failing = True
            else:
                is_failing = False
