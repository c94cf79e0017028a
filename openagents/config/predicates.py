"""Approval predicates. A "no" counts only if the predicate could see what it asked about."""

import inspect
import logging
from collections.abc import Awaitable, Callable, Collection, Iterator, KeysView, Mapping
from difflib import get_close_matches
from functools import partial
from types import CodeType
from typing import Any, Literal

from openagents.concurrency.threads import call
from openagents.config.arguments import is_untyped, misfits, spells_endless
from openagents.errors import ConfigError, suggest
from openagents.protocols import Tool
from openagents.signatures import Injected, injected, is_dict, resolve, unwrap

Predicate = Callable[..., Any]
# "dict" says by its name or type that it takes all the arguments. "guess" gets them too, but may be a misspelt one.
Role = Literal["argument", "context", "keywords", "dict", "guess", "setting"]
DICT_NAMES = {
    "", "params", "parameters", "args", "arguments", "kwargs", "kw", "values", "input", "inputs", "data", "call",
}  # fmt: skip


def roles(predicate: Predicate, names: Collection[str]) -> dict[inspect.Parameter, Role]:
    """What each parameter stands for, given the names of the tool's arguments. Raises if one stands for nothing."""
    fixed = predicate.keywords if isinstance(predicate, partial) else {}
    parameters = [*inspect.signature(predicate).parameters.values()]
    takes_keywords = any(each.kind is each.VAR_KEYWORD for each in parameters)
    unnamed = {*names} - {each.name for each in parameters}
    found: dict[inspect.Parameter, Role] = {}
    for index, each in enumerate(parameters):
        name, has_default = each.name, each.default is not each.empty
        annotation, _ = resolve(each, predicate, {})
        if name in fixed or (each.kind is each.VAR_POSITIONAL and takes_keywords):
            continue
        if each.kind is each.VAR_POSITIONAL:
            raise _stray(f"*{name}", names)
        if each.kind is each.VAR_KEYWORD:
            # Python hands it a plain dict, which cannot be watched, so its keys are looked for in the code.
            words = {*_texts(getattr(unwrap(predicate), "__code__", None))}
            for word in words.difference(names):
                if get_close_matches(word, unnamed - words, cutoff=0.8):
                    raise _stray(word, names)
            found[each] = "keywords"
        elif injected(annotation) or (name == "context" and name not in names):
            found[each] = "context"
        elif name in names:
            found[each] = "argument"
        elif name == "params" or (index == 0 and not (has_default and takes_keywords)):
            found[each] = "dict" if name.lstrip("_").lower() in DICT_NAMES or is_dict(annotation) else "guess"
        elif has_default and not get_close_matches(name, unnamed):
            found[each] = "setting"
        else:
            raise _stray(name, names)
    return found


def check_predicate(predicate: Predicate, names: Collection[str]) -> None:
    """Refuse at load what could only ever pause. An initial, as in `lambda p:`, is judged by how it is read."""
    for each, role in roles(predicate, names).items():
        if role == "guess" and len(each.name.lstrip("_")) > 1 and each.default is each.empty:
            raise _stray(each.name, names)


def gate(
    tool: Tool, predicates: list[Predicate], names: Collection[str], sibling_keys: Collection[str]
) -> Callable[..., Awaitable[bool]]:
    """Whether a call needs approval: if any predicate says so, fails, or could not see.

    `names` are arguments beyond the schema's. `sibling_keys` are those of the other tools that a predicate serves.
    """

    async def needs_approval(context: Injected, /, **arguments: Any) -> bool:
        try:
            for predicate in predicates:
                if await _ask(predicate, Arguments(arguments, tool, names, sibling_keys), context):
                    return True
        except (Exception, SystemExit):
            logging.getLogger("openagents").exception("The approval predicate of %r failed, so it pauses", tool.name)
            return True
        return False

    is_a_gate_already = len(predicates) == 1 and getattr(predicates[0], "__code__", None) is needs_approval.__code__
    return predicates[0] if is_a_gate_already else needs_approval


async def _ask(predicate: Predicate, arguments: "Arguments", context: Injected) -> bool:
    found = roles(predicate, arguments.names_for(predicate))
    fixed = predicate.keywords if isinstance(predicate, partial) else {}
    positional: list[Any] = []
    keywords: dict[str, Any] = {}
    for each, role in found.items():
        if role == "keywords":
            taken = {*fixed, *(other.name for other in found if other.kind is not other.POSITIONAL_ONLY)} - {each.name}
            keywords |= {name: value for name, value in arguments.seen.items() if name not in taken}
            continue
        if role == "argument":
            value = arguments.named(each, is_first=each is next(iter(found)))
        else:
            value = {"context": context, "setting": each.default}.get(role, arguments)
        if each.kind is each.POSITIONAL_ONLY:
            positional.append(value)
        else:
            keywords[each.name] = value
    if await call(partial(predicate, *positional, **keywords)):
        return True
    if {*found.values()} - {"context", "setting"}:
        arguments.check_types()
    arguments.check_keys()
    for each, role in found.items():
        if role == "guess" and not arguments.was_read_as_dict(each.name, "context" in found.values()):
            raise _stray(each.name, arguments.declared)
    return False


class Arguments(dict[str, Any]):
    """A call's arguments, which note how they are read."""

    def __init__(self, given: dict[str, Any], tool: Tool, names: Collection[str], sibling_keys: Collection[str]):
        super().__init__(given)
        self.given, self.tool, self.sibling_keys = given, tool, sibling_keys
        self.properties = {
            k: v if isinstance(v, dict) else {} for k, v in tool.parameters.get("properties", {}).items()
        }
        self.is_open = bool(tool.parameters.get("additionalProperties", not self.properties))
        self.declared = {*self.properties, *names, *(given if tool.validate and not self.is_open else ())}
        # What the tool will use: a server fills in the defaults of its schema.
        self.seen = {name: part["default"] for name, part in self.properties.items() if "default" in part} | given
        self.asked: list[Any] = []
        self.used_dict_method = self.touched = False

    def names_for(self, predicate: Predicate) -> set[str]:
        """Where a model may send any key, it must not be able to stand in for the context or the whole dict."""
        first = next(iter(inspect.signature(predicate).parameters), "")
        reserved = {"context", "params", *([first] if isinstance(self.given.get(first), Mapping) else [])}
        return self.declared | (self.given.keys() - reserved if self.is_open else set())

    def named(self, parameter: inspect.Parameter, is_first: bool) -> Any:
        name = parameter.name
        if name not in self.seen:
            raise ValueError(f'the call has no "{name}", and the schema gives it no default')
        if not (is_first or name in self.declared or parameter.default is parameter.empty):
            raise ValueError(f'the call sets "{name}", which may be a setting of the predicate')
        return self.seen[name]

    def check_types(self) -> None:
        """Raise if the tool might convert a value, as from "true" or "NaN", after the predicate has judged it."""
        if not self.tool.validate and misfits(self.given, self.tool.parameters):
            raise ValueError("the arguments do not fit the tool's schema")
        for name, value in self.given.items():
            if is_untyped(self.properties.get(name)) and spells_endless(value):
                raise ValueError(f'"{name}" has no type, and may be read as a number that is not finite')

    def check_keys(self) -> None:
        """Raise if a key that was asked for is none of the tool's."""
        for key in {*self.asked} - self.declared - {*self.sibling_keys} - {*(self.given if self.is_open else ())}:
            # An open tool may have any key, unless it is a slip for another, or was meant for inside a value.
            unread = {*self.declared, *self.given} - {*self.asked}
            if not self.is_open or get_close_matches(key, unread) or key in str([*self.given.values()]):
                raise _stray(key, self.declared or self.given)

    def was_read_as_dict(self, name: str, has_context: bool) -> bool:
        if self.used_dict_method:
            return True
        if self.asked:  # `in` also works on text and lists, so it proves little unless the key is the tool's
            return len(name) == 1 or not {*self.declared, *self.given, *self.sibling_keys}.isdisjoint(self.asked)
        return has_context and not self.touched  # it went by the context alone

    def __getitem__(self, key: str) -> Any:
        self.asked.append(key)
        return self.seen[key]

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.append(key)
        self.used_dict_method = True
        return self.seen.get(key, default)

    pop = get

    def __contains__(self, key: object) -> bool:
        self.asked.append(key)
        return key in self.given

    def keys(self) -> Any:
        self.used_dict_method = True
        return KeysView(self)

    def items(self) -> Any:
        self.used_dict_method = True
        return self.given.items()

    def values(self) -> Any:
        return dict(self.items()).values()

    def __iter__(self) -> Iterator[str]:
        self.touched = True
        return iter(self.given)

    def __len__(self) -> int:
        self.touched = True
        return len(self.given)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            raise TypeError("all the arguments are compared with one value")
        return dict(self.items()) == other

    def __ne__(self, other: object) -> bool:
        return not self == other


def _texts(code: object) -> Iterator[str]:
    for constant in code.co_consts if isinstance(code, CodeType) else ():
        yield from [constant] if isinstance(constant, str) else _texts(constant)


def _stray(name: str, names: Collection[str]) -> ConfigError:
    hint = f'{suggest(name, names)} Name it "params" to take them all.'
    return ConfigError(f'its approval predicate takes "{name}", which is no argument. {hint}')
