"""Imports the libraries of a model call without the heavy modules that they import for features which we do not use.

Whatever imported one of those meanwhile would keep a stand-in. So this is only for a process of our own, before it has
plugins or threads.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

LIBRARIES = ("httpx", "httpcore", "genai_prices")
# Each module, with the functions and classes that a library takes from it only to export them.
POSTPONED: dict[str, tuple[str, ...]] = {
    "httpx._main": ("main",),  # a command line, which brings click, pygments and much of rich
    "httpcore._sync.http2": ("HTTP2Connection",),
    "httpcore._async.http2": ("AsyncHTTP2Connection",),
    "trio": (),
    "httpx2": (),  # for the updater of genai-prices
}


class StandIn(ModuleType):
    """Holds a module's place, and imports it once anything asks for an attribute, or calls one of `exported`."""

    def __init__(self, name: str, exported: tuple[str, ...]) -> None:
        super().__init__(name)
        for each in exported:
            setattr(self, each, self._caller_of(each))
        if exported:
            self.__path__ = []  # `from ... import` asks for it

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real(), name)

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]

    def _real(self) -> ModuleType:
        self.withdraw()
        return import_module(self.__name__)

    def _caller_of(self, name: str) -> Any:
        return lambda *arguments, **options: getattr(self._real(), name)(*arguments, **options)


def import_libraries() -> None:
    stand_ins = [StandIn(name, exported) for name, exported in POSTPONED.items() if _is_installed(name)]
    for stand_in in stand_ins:
        sys.modules.setdefault(stand_in.__name__, stand_in)
    try:
        for library in filter(_is_installed, LIBRARIES):
            import_module(library)
    finally:
        for stand_in in stand_ins:
            stand_in.withdraw()


def _is_installed(module: str) -> bool:
    return find_spec(module.partition(".")[0]) is not None
