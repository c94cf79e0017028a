"""Tools as Python functions: their names, the signatures that the model reads, and the binding of arguments."""

import builtins
import json
import keyword
import re
from collections.abc import Container, Iterable, Sequence
from textwrap import indent
from typing import Any, TypedDict

from openagents import ToolCall, ToolSpec
from openagents.builtins.patterns.code_act.interpreter import ScriptLimits

RUN_CODE = "run_code"
PARAMETERS = {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]}
GUIDE = """\
Run a Python script. Its result is its last expression and what it printed. Variables last between scripts.
Await the functions below at the top level; asyncio.gather runs calls side by side. They return JSON values, and \
raise RuntimeError if they fail. Do loops and sums in the script, and give back only what you need.
You may import asyncio, collections, csv, datetime, decimal, itertools, json, math, random, re, statistics and time. \
There is no yield, del, enum, numpy or pandas, and no files or network. \
A script may compute for {seconds:g} s and make {calls} calls."""
TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None", "object": "dict"}
# What a type says by itself. Any other keyword of a schema goes beside it as a note.
STRUCTURE = {
    "type",
    "enum",
    "const",
    "anyOf",
    "oneOf",
    "items",
    "properties",
    "required",
    "additionalProperties",
    "$ref",
    "title",
    "default",
    "description",
}


class Function(TypedDict):
    """`parameters` has the tool's name for each of the function's, in their order."""

    tool: str
    parameters: dict[str, str]


def functions_of(tools: Iterable[ToolSpec]) -> dict[str, Function]:
    by_name = {tool.name: tool for tool in tools}
    functions: dict[str, Function] = {}
    for name, tool in _python_names([*by_name], reserved=vars(builtins)).items():
        schema = by_name[tool].parameters
        in_order = sorted(schema.get("properties", ()), key=lambda each: each not in schema.get("required", ()))
        functions[name] = {"tool": tool, "parameters": _python_names(in_order)}
    return functions


def _python_names(names: Sequence[str], reserved: Container[str] = ()) -> dict[str, str]:
    """Each name by an identifier of its own, which is the name itself wherever Python allows that."""
    given: dict[str, str] = {}
    for name in names:
        usable = name if name.isidentifier() else re.sub(r"\W|^(?=\d)", "_", name)
        while (
            keyword.iskeyword(usable) or usable in reserved or usable in given or (usable != name and usable in names)
        ):
            usable += "_"
        given[usable] = name
    return given


def bind(name: str, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> ToolCall:
    """Raises `TypeError` as Python would. The tool's own validation does the rest."""
    parameters = function["parameters"]
    if len(args) > len(parameters):
        raise TypeError(f"{name}() takes {len(parameters)} positional arguments but {len(args)} were given")
    params = dict(zip(parameters.values(), args, strict=False))
    for key, value in kwargs.items():
        if parameters.get(key, key) in params:
            raise TypeError(f"{name}() got multiple values for argument {key!r}")
        params[parameters.get(key, key)] = value
    return ToolCall(function["tool"], params)


def as_run_code(functions: dict[str, Function], limits: ScriptLimits, tools: Iterable[ToolSpec]) -> list[ToolSpec]:
    specs = {tool.name: tool for tool in tools}
    stubs = [_stub(name, each, specs[each["tool"]]) for name, each in functions.items() if each["tool"] in specs]
    guide = GUIDE.format(seconds=limits.seconds, calls=limits.calls)
    return [ToolSpec(RUN_CODE, "\n\n".join([guide, *stubs]), PARAMETERS)]


def _stub(name: str, function: Function, tool: ToolSpec) -> str:
    schema, parameters, has_gap = tool.parameters, list[str](), False
    for usable, own in function["parameters"].items():
        if (part := schema.get("properties", {}).get(own)) is None:  # a hook hid it, and it still has its position
            has_gap = True
            continue
        if has_gap and "*" not in parameters:
            parameters.append("*")
        default = repr(part["default"]) if isinstance(part, dict) and "default" in part else "..."
        parameters.append(f"{usable}: {_type(part)}" + ("" if own in schema.get("required", ()) else f" = {default}"))
    if schema.get("additionalProperties"):
        parameters.append("**more")
    named = schema.get("$defs") or schema.get("definitions") or {}
    text = "\n".join(filter(None, [tool.description, *(f"{key} = {_type(part)}" for key, part in named.items())]))
    body = f'"""{text}"""' if text else "..."
    return f"async def {name}({', '.join(parameters)}):\n{indent(body, '    ')}"


def _type(schema: Any) -> str:
    if not isinstance(schema, dict):
        return "Any"
    rules = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in schema.items() if key not in STRUCTURE)
    note = "; ".join(filter(None, [schema.get("description"), *rules]))
    return f"Annotated[{_bare_type(schema)}, {note!r}]" if note else _bare_type(schema)


def _bare_type(schema: dict[str, Any]) -> str:
    if "$ref" in schema:
        return str(schema["$ref"]).rpartition("/")[2]
    if "enum" in schema or "const" in schema:
        return f"Literal{schema.get('enum', [schema.get('const')])!r}"
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(map(_type, options))
    if isinstance(kind := schema.get("type", ""), list):
        return " | ".join(_bare_type(schema | {"type": each}) for each in kind)
    if kind == "array":
        return f"list[{_type(schema.get('items'))}]"
    if kind in ("object", "") and schema.get("properties"):
        keys = (
            f"{key!r}: " + (_type(part) if key in schema.get("required", ()) else f"NotRequired[{_type(part)}]")
            for key, part in schema["properties"].items()
        )
        return f"TypedDict[{{{', '.join(keys)}}}]"
    if kind == "object" and isinstance(values := schema.get("additionalProperties"), dict):
        return f"dict[str, {_type(values)}]"
    return TYPES.get(kind, "Any")
