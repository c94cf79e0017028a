"""A name for what an agent is made of: the same in every process, until its config, code or data changes.

It stands for what no request shows, such as what a tool would return today.
"""

import hashlib
import inspect
import marshal
import re
import sys
import sysconfig
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from datetime import date, timedelta
from decimal import Decimal
from enum import Enum
from functools import cache, partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from pydantic import BaseModel

import openagents
from openagents import Agent
from openagents.config import LLMConfig, Reference, RuntimeConfig
from openagents.journal import canonical

CONSTANTS = (str, bytes, int, float, complex, type(None), type(...), PurePath, Enum, Decimal, date, timedelta)
LIBRARIES = (*openagents.__path__, *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
CONFIG = ""  # the place of all that has no name
MAX_DEPTH, MAX_KNOWN = 60, 256
MANY = 1000  # items, from which on a list or a dict is read in bulk


def digest(*values: Any) -> str:
    return hashlib.sha256(canonical(values).encode()).hexdigest()[:24]


class Fingerprint:
    """What a run changes is state, such as a counter, and no longer counts in this process."""

    def __init__(self, parts: dict[str, str]) -> None:
        self.name = digest(parts)
        self._parts = parts
        self._state = set[str]()

    def matches(self, parts: dict[str, str]) -> bool:
        return _differences(self._parts, parts) <= self._state

    @contextmanager
    def running(self, config: RuntimeConfig) -> Iterator[None]:
        before = _parts_of(config)
        try:
            yield
        finally:
            self._state |= _differences(before, _parts_of(config)) - {CONFIG}


_known = deque[Fingerprint](maxlen=MAX_KNOWN)


def fingerprint(config: RuntimeConfig) -> Fingerprint:
    parts = _parts_of(config)
    for known in _known.copy():
        if known.matches(parts):
            return known
    _known.append(new := Fingerprint(parts))
    return new


def _parts_of(config: RuntimeConfig) -> dict[str, str]:
    return {place: digest(found) for place, found in Walk(config).found.items()}


def _differences(one: dict[str, str], other: dict[str, str]) -> set[str]:
    return {place for place, _ in one.items() ^ other.items()}


@cache
def _is_library(module_name: str | None) -> bool:
    if module_name in sys.builtin_module_names:
        return True
    file = getattr(sys.modules.get(module_name or ""), "__file__", None)
    return bool(file and module_name != "__main__" and any(map(Path(file).is_relative_to, LIBRARIES)))


class Walk:
    """Functions count by their compiled code, which a notebook's have too, and a library's only by name.

    `found` has what is at each place, which is the path of names that leads there.
    """

    def __init__(self, config: RuntimeConfig) -> None:
        self.found = defaultdict[str, list[str]](list)
        self._place = CONFIG
        self._seen: dict[int, Any] = {}
        self._depth = 0
        self._setting([config.agents, config.prepare])

    def _add(self, part: str) -> None:
        self.found[self._place].append(part)

    def _setting(self, value: Any) -> None:
        if isinstance(value, LLMConfig):
            self._provider(value.entry.target)
            self._setting({name: x for name, x in value if name not in ("provider", "api_key")})
        elif isinstance(value, BaseModel):
            if isinstance(value, Reference) and getattr(value, "enabled", True):
                entry = value.entry
                self._setting([entry.name, entry.description, entry.parameters, entry.options])
                self._value(entry.target)
            # Without the defaults, so that a release which adds a key restarts no experiment.
            defaults = {name: field.default for name, field in type(value).model_fields.items()}
            self._setting({name: x for name, x in value if name != "impl" and x is not defaults.get(name)})
        elif isinstance(value, Mapping):
            self._setting(sorted(value.items(), key=lambda item: str(item[0])))
        elif isinstance(value, list | tuple | set):
            self._add(f"[{len(value)}")
            for item in sorted(value, key=repr) if isinstance(value, set) else value:
                self._setting(item)
        else:
            self._value(value)

    def _provider(self, target: Any) -> None:
        """Its own code alone. What it holds is connections, keys and counts."""
        function = inspect.unwrap(getattr(target, "complete", target))
        self._add(getattr(function, "__qualname__", type(function).__qualname__))
        if hasattr(function, "__code__") and not _is_library(function.__module__):
            self._code(function.__code__)

    def _value(self, value: Any) -> None:
        if isinstance(value, CONSTANTS):
            self._add(repr(value))
        elif isinstance(value, re.Pattern):
            self._add(repr((value.pattern, value.flags)))
        elif isinstance(value, tuple | frozenset):
            for item in value if isinstance(value, tuple) else sorted(value, key=repr):
                self._value(item)
        elif id(value) not in self._seen and self._depth < MAX_DEPTH:
            self._seen[id(value)] = value
            self._depth += 1
            self._object(value)
            self._depth -= 1

    def _object(self, value: Any) -> None:
        if isinstance(value, Agent):
            self._setting(value.runtime.config.agents)
        elif isinstance(value, CodeType):
            self._code(value)
        elif isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, MethodType):
            self._value((value.__func__, value.__self__))
        elif isinstance(value, partial):
            self._value((value.func, value.args, *sorted(value.keywords.items())))
        elif isinstance(value, staticmethod | classmethod | property):
            self._value(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, dict) and len(value) >= MANY:
            self._named([("keys", [*value]), ("values", [*value.values()])])
        elif isinstance(value, list) and len(value) >= MANY:
            self._many([*value])
        elif isinstance(value, dict):
            self._named((repr(key), item) for key, item in value.copy().items() if isinstance(key, CONSTANTS))
            self._named([("[]", tuple(pair for pair in value.copy().items() if not isinstance(pair[0], CONSTANTS)))])
        elif isinstance(value, list | set):  # at a place of its own, so that no code becomes state along with it
            self._named([("[]", tuple(value) if isinstance(value, list) else frozenset(value))])
        elif isinstance(value, type):
            for kind in value.__mro__:
                self._add(kind.__qualname__)
                if not _is_library(kind.__module__):
                    self._named(x for x in vars(kind).items() if not x[0].startswith("__") or callable(x[1]))
        elif not isinstance(value, ModuleType):
            self._instance(value)

    def _many(self, items: list[Any]) -> None:
        """Rows are read by column, so that a column which runs change takes no other along as state."""
        keys = items[0].keys() if type(items[0]) is dict else None
        if keys and all(type(row) is dict and row.keys() == keys for row in items):
            self._named((repr(key), [row[key] for row in items]) for key in keys)
            return
        try:
            # Later versions of the format depend on which of the items are one object.
            whole: Any = hashlib.sha256(marshal.dumps(items, 2)).digest()
        except ValueError:  # it is more than plain data
            whole = tuple(items)
        self._named([("[]", whole)])

    def _instance(self, value: Any) -> None:
        self._value(type(value))
        held = dict(getattr(value, "__dict__", {}))
        if is_dataclass(value):
            held |= {each.name: getattr(value, each.name, None) for each in fields(value)}
        elif _is_library(type(value).__module__):  # it may wrap the user's code, as a toolset does
            held = {name: x for name, x in held.items() if _may_hold_code(x)}
        self._named(held.items())

    def _function(self, function: FunctionType) -> None:
        if _is_library(function.__globals__.get("__name__")):
            self._add(function.__qualname__)
            self._named((name, x) for name, x in _enclosed(function) if _may_hold_code(x))
            return
        names = self._code(function.__code__)
        self._value((function.__defaults__, *sorted((function.__kwdefaults__ or {}).items())))
        self._named(_enclosed(function))
        used = {name: function.__globals__[name] for name in names if name in function.__globals__}
        self._named(used.items())
        for module in used.values():
            if isinstance(module, ModuleType) and not _is_library(module.__name__):
                self._named((name, x) for name, x in vars(module).items() if name in names)

    def _code(self, code: CodeType) -> set[str]:
        """Returns the names that it uses."""
        self._add(repr((code.co_code, code.co_names, code.co_varnames)))
        names = set(code.co_names)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                names |= self._code(constant)
            else:
                self._value(constant)
        return names

    def _named(self, pairs: Iterable[tuple[str, Any]]) -> None:
        holder = self._place
        for name, value in sorted(pairs, key=lambda pair: pair[0]):
            self._place = f"{holder}.{name}"
            self._value(value)
        self._place = holder


def _may_hold_code(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(inspect.isroutine, value))
    function = getattr(value, "__func__", value) if inspect.isroutine(value) else type(value)
    return not _is_library(getattr(function, "__module__", "builtins"))


def _enclosed(function: FunctionType) -> Iterable[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # the enclosing function has yet to set it
            continue
