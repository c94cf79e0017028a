"""Gives each tool call pyplot figures of its own, starting from those that its run's earlier calls left open.

Pyplot keeps one list of open figures for the process, and draws on the last. So calls that overlap would draw on
each other's figures, as would a call on the one that an earlier call returned, in whatever session.
"""

import sys
import threading
from collections import OrderedDict
from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

HOME = "matplotlib._pylab_helpers"  # of `Gcf.figs`, which is that list. It holds each figure's manager, by number.
MAX_RUNS = 256
"""Unfinished runs whose open pyplot figures are kept."""

_of_call: ContextVar["OwnFigures"] = ContextVar("figures")
# The managers left open, by run and by agent within it. They are not kept on the run, so that they outlast a pause.
_left: dict[str, dict[str, list[Any]]] = {}
_lock = threading.RLock()


class OwnFigures:
    """The figures of one call, which are pyplot's inside this block."""

    def __init__(self, run: str, agent: str) -> None:
        self._run = run
        self._agent = agent
        self._open: OrderedDict[int, Any] | None = None
        self._taken: list[Any] = []
        self._finished: list[Any] | None = None
        self.returned: list[Any] = []
        self.begin()

    def begin(self) -> None:
        """What is left open after now was drawn by a call that overlaps this one."""
        self._earlier = [*self._left_open()]

    def open(self) -> OrderedDict[int, Any]:
        """The earlier figures are taken on first use, so a call that does not draw keeps none from its neighbours."""
        with _lock:
            if self._open is None:
                self._open = OrderedDict()
                left = self._left_open()
                self._taken = [manager for manager in left if manager in self._earlier]
                for manager in self._taken:
                    left.remove(manager)
                    if manager.num in self._open:  # calls that overlapped numbered theirs alike
                        manager.num = max(self._open) + 1
                    self._open[manager.num] = manager
            return self._open

    def succeed(self, has_image: bool) -> None:
        """An image that is no figure stands for the current one, which the tool has saved to bytes."""
        managers = [*self._open.values()] if self._open else []
        if has_image and not self.returned:
            managers = managers[:-1]
        self._finished = [manager for manager in managers if manager.canvas.figure not in self.returned]

    def __enter__(self) -> None:
        _install()
        self._token = _of_call.set(self)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is GeneratorExit:  # an abandoned task is finalized in another context
            return
        _of_call.reset(self._token)
        with _lock:
            self._earlier = []  # its thread may outlive it
            # A call that failed leaves no figure of its own, or a second try would draw on it.
            managers = self._taken if self._finished is None else self._finished
            if managers:
                _left.setdefault(self._run, {}).setdefault(self._agent, []).extend(managers)
            if len(_left) > MAX_RUNS:
                del _left[next(iter(_left))]

    def _left_open(self) -> list[Any]:
        return _left.get(self._run, {}).get(self._agent, [])


def note_returned(figure: Any) -> None:
    """A figure in the current call's result is finished, so no later call starts with it."""
    if call := _of_call.get(None):
        call.open()
        call.returned.append(figure)


def forget_figures(run: str) -> None:
    with _lock:
        _left.pop(run, None)


class _Figures:
    """Stands in for `Gcf.figs`. Outside a call it is the list that was there."""

    def __init__(self, shared: Any) -> None:
        self._shared = shared

    def __get__(self, instance: object, owner: type) -> Any:
        call = _of_call.get(None)
        return call.open() if call else self._shared


class _OnImport:
    """A tool may be the first to import pyplot, while another call is doing the same."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == HOME else None
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                _separate(module)

            loader.exec_module = exec_module
        return spec


def _separate(module: Any) -> None:
    if hasattr(getattr(module, "Gcf", None), "figs"):
        module.Gcf.figs = _Figures(module.Gcf.figs)


@cache
def _install() -> None:
    if HOME in sys.modules:
        _separate(sys.modules[HOME])
    else:
        sys.meta_path.insert(0, _OnImport())
