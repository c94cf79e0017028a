"""Keeps a store's leases alive, whatever the event loop is doing."""

import logging
import os
import threading
import weakref
from collections.abc import Callable

from openagents import StoreError

Lease = tuple[str, str]  # a session id and its owner


class Leases:
    """The leases that a store holds. A thread gives them all to `renew` three times in each `lease_ms`.

    The thread runs only while there are leases. A forked child starts with none.
    """

    def __init__(self, renew: Callable[[list[Lease]], None], lease_ms: int) -> None:
        self._renew, self._interval = renew, min(lease_ms / 3000, threading.TIMEOUT_MAX)
        self._reset()
        _instances.add(self)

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
                logging.getLogger("openagents").warning("Leases were not renewed: %s", error)


_instances: weakref.WeakSet[Leases] = weakref.WeakSet()


def _forget_the_parents() -> None:
    for leases in _instances:
        leases._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents)
