"""Imports a library without the heavy modules that it imports for features which we do not use."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any


class StandIn(ModuleType):
    """Holds a module's place, and imports it once anything asks for one of its attributes."""

    def __getattr__(self, name: str) -> Any:
        _withdraw(self)
        return getattr(import_module(self.__name__), name)


def import_lightly(library: str, postponed: str) -> None:
    """The library loses nothing, since it gets the module `postponed` when it first uses that."""
    if library not in sys.modules and postponed not in sys.modules and (spec := find_spec(postponed)):
        stand_in = StandIn(postponed)
        stand_in.__spec__ = spec
        _import_beside(library, stand_in)


def import_httpx() -> None:
    """Without its command line, which would bring click, pygments and much of rich."""

    def main(*arguments: Any, **options: Any) -> Any:
        return import_module("httpx._main").main(*arguments, **options)

    stand_in = StandIn("httpx._main")
    vars(stand_in).update(main=main, __path__=[])  # `from ... import` asks for both
    _import_beside("httpx", stand_in)


@contextmanager
def hidden(modules: Iterable[str]) -> Iterator[None]:
    """Meanwhile, any of these that is not yet imported seems to be missing."""
    absent = [name for name in modules if name not in sys.modules]
    sys.modules.update(dict.fromkeys(absent))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in absent:
            sys.modules.pop(name, None)


def _import_beside(library: str, stand_in: StandIn) -> None:
    sys.modules.setdefault(stand_in.__name__, stand_in)
    try:
        import_module(library)
    finally:
        _withdraw(stand_in)


def _withdraw(stand_in: StandIn) -> None:
    if sys.modules.get(stand_in.__name__) is stand_in:
        sys.modules.pop(stand_in.__name__, None)
