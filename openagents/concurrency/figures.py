"""Gives each tool call pyplot figures of its own.

Pyplot keeps one list of open figures for the process, and draws on the last. So calls that overlap would draw on
each other's figures, as would a call on the one that an earlier call left open, in whatever session.
"""

import sys
from collections import OrderedDict
from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

HOME = "matplotlib._pylab_helpers"  # of `Gcf.figs`, which is that list

_of_call: ContextVar[OrderedDict[int, Any]] = ContextVar("figures")


class OwnFigures:
    """Inside this block pyplot starts with no figure. Those left open are forgotten, and can still be saved."""

    def __enter__(self) -> None:
        _install()
        self._token = _of_call.set(OrderedDict())

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not GeneratorExit:  # an abandoned task is finalized in another context
            _of_call.reset(self._token)


class _Figures:
    """Stands in for `Gcf.figs`. Outside a call it is the list that was there."""

    def __init__(self, shared: Any) -> None:
        self._shared = shared

    def __get__(self, instance: object, owner: type) -> Any:
        return _of_call.get(self._shared)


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
