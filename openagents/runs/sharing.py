"""Decides who closes a plugin that several runtimes use."""

import gc
import threading
import weakref
from typing import Any

from openagents.concurrency.forks import PerProcess
from openagents.concurrency.queueing import Admission


class Sharers:
    """An agent and its copies that are still open, with their plugins. One that has been dropped holds nothing open."""

    def __init__(self, runtime: object, plugins: list[Any]) -> None:
        self._lock = threading.Lock()
        self._plugin_ids: weakref.WeakKeyDictionary[object, set[int]] = weakref.WeakKeyDictionary()
        self._original = weakref.ref(runtime)
        self.join(runtime, plugins)

    def join(self, runtime: object, plugins: list[Any]) -> None:
        with self._lock:
            self._plugin_ids[runtime] = {*map(id, plugins)}

    def leave(self, runtime: object) -> set[int]:
        """The ids of the plugins that others still use."""
        if runtime is self._original() and len(self._plugin_ids) > 1:
            gc.collect()  # a dropped copy lingers in cycles. Not as a copy closes, since each request may make one
        with self._lock:
            self._plugin_ids.pop(runtime, None)
            return set().union(*self._plugin_ids.values())


class PluginUsers(PerProcess):
    """Every runtime's plugins, since unrelated ones may have been given the same object, such as a store."""

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._plugin_ids: weakref.WeakKeyDictionary[Admission, set[int]] = weakref.WeakKeyDictionary()

    def join(self, admission: Admission, plugins: list[Any]) -> None:
        with self._lock:
            self._plugin_ids[admission] = {*map(id, plugins)}

    def at_work(self, apart_from: Admission) -> set[int]:
        """The ids of those that other runtimes with runs under way use. Each of those closes them in its turn."""
        with self._lock:
            users = [*self._plugin_ids.items()]
        return set().union(*[ids for admission, ids in users if admission.is_busy and admission is not apart_from])


PLUGIN_USERS = PluginUsers()
