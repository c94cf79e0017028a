"""What a plugin's code says of it: the words that it may branch on, and what a tool returns and leaves behind."""

import dis
import inspect
import re
import typing
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from openagents.signatures import adapter, unwrap
from openagents.testing.values import Schema

MAX_WORD_CHARS = 40


def words_in(plugin: Any) -> list[str]:
    """The short strings in a function or an object, and in what it uses from its own module."""
    found = (part for part in _reached_from(plugin) if isinstance(part, str))
    return [*dict.fromkeys(word for word in found if word.strip() and len(word) <= MAX_WORD_CHARS)]


def code_in(plugin: Any) -> list[CodeType]:
    """Its functions, and those of its own module that it uses."""
    return [part for part in _reached_from(plugin) if isinstance(part, CodeType)]


def expressions_in(plugin: Any) -> list[re.Pattern[str]]:
    """The regular expressions that it holds compiled, or gives to a function of `re` as a constant."""
    found = []
    for part in _reached_from(plugin):
        if isinstance(part, re.Pattern) and isinstance(part.pattern, str):
            found.append(part)
        elif inspect.isroutine(part) and inspect.isfunction(function := unwrap(getattr(part, "__func__", part))):
            for text in _given_to_re(function):
                with suppress(re.error):  # the pattern will raise it itself
                    found.append(re.compile(text))
    return [*dict.fromkeys(found)]


def _given_to_re(function: FunctionType) -> Iterator[str]:
    names = function.__globals__
    for code in _nested(function.__code__):
        is_next = False
        for step in dis.get_instructions(code):
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "PUSH_NULL", "EXTENDED_ARG"):
                continue
            value = names.get(step.argval) if step.opname == "LOAD_GLOBAL" else None
            value = step.argval if step.opcode in dis.hasconst else value
            if is_next and isinstance(value, str):
                yield value
            is_next = value is re or (inspect.isfunction(value) and value.__module__ == "re")


def _reached_from(plugin: Any) -> Iterator[Any]:
    return _walk(plugin, getattr(unwrap(plugin), "__module__", None), {})


def _walk(value: Any, module: str | None, seen: dict[int, Any]) -> Iterator[Any]:
    if id(value) in seen:
        return
    seen[id(value)] = value  # held, so that its id is not used again
    yield value
    parts: list[Any] = []
    if isinstance(value, re.Pattern):
        parts = re.findall(r"(?<!\\)\b\w[\w ]+:?", str(value.pattern))
    elif isinstance(value, set | frozenset):
        parts = sorted(part for part in value if isinstance(part, str))[:50]
    elif isinstance(value, list | tuple | dict):
        parts = [*value, *(value.values() if isinstance(value, dict) else ())][:50]
    elif isinstance(value, CodeType):
        parts = [step.argval for step in dis.get_instructions(value) if step.opcode in dis.hasconst]
    elif isinstance(value, partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif inspect.isroutine(value) and inspect.isfunction(function := unwrap(getattr(value, "__func__", value))):
        if function.__module__ == module:
            used = [function.__globals__.get(name) for code in _nested(function.__code__) for name in code.co_names]
            enclosed = inspect.getclosurevars(function).nonlocals.values()
            parts = [function.__code__, *(function.__defaults__ or ()), *enclosed, *used]
    elif getattr(type(value), "__module__", None) == module:
        owners = [value, *(kind for kind in type(value).__mro__ if kind.__module__ == module)]
        parts = [part for x in owners for name, part in getattr(x, "__dict__", {}).items() if name[:2] != "__"]
    for part in parts:
        yield from _walk(part, module, seen)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def body_of(tool: Any) -> Any:
    return unwrap(getattr(tool, "invoke", tool))


def result_schema(tool: Any, wanted: list[str]) -> Schema | None:
    """From the return annotation. An open dict gets the keys that both the tool and `wanted` name."""
    try:
        schema = adapter(typing.get_type_hints(body_of(tool))["return"]).json_schema(mode="serialization")
    except Exception:  # no annotation, or one with no JSON form
        return None
    if schema.get("type") == "object" and "properties" not in schema:
        schema["required"] = [word for word in words_in(body_of(tool)) if word in wanted]
    return schema


def scratch_keys(tool: Any) -> list[str]:
    """The keys that a tool sets with `context.scratch["key"] = ...`."""
    code = getattr(body_of(tool), "__code__", None)
    steps = [*dis.get_instructions(code)] if code else []
    return [
        key.argval
        for owner, key, store in zip(steps, steps[1:], steps[2:], strict=False)
        if (owner.argval, key.opname, store.opname) == ("scratch", "LOAD_CONST", "STORE_SUBSCR")
    ]
