"""Rewrites a request for a server that is strict about its form. Nothing that it says is lost."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from openagents.journal.values import as_text, digest
from openagents.messages import Message, Request, ToolSpec

PLAIN_KEY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
# A schema means much the same without these, and arguments are validated here in any case.
DISPENSABLE = {
    "$schema",
    "$id",
    "additionalProperties",
    "const",
    "default",
    "examples",
    "exclusiveMaximum",
    "exclusiveMinimum",
    "format",
    "pattern",
    "patternProperties",
    "propertyNames",
    "title",
    "uniqueItems",
}
NAMED_SCHEMAS = ("properties", "$defs", "definitions")
VALUES = ("const", "default", "enum", "examples")


def reshaped(request: Request, repairs: Collection[str]) -> Request:
    messages, tools = request.messages, request.tools
    names = plain_names(request) if "keys" in repairs else {}
    if names or "keywords" in repairs:
        dropped = DISPENSABLE if "keywords" in repairs else ()
        tools = [ToolSpec(tool.name, tool.description, _schema(tool.parameters, names, dropped)) for tool in tools]
    if names:
        messages = [
            replace(message, tool_calls=[replace(x, params=renamed(x.params, names)) for x in message.tool_calls])
            for message in messages
        ]
    if "tool roles" in repairs:
        messages = [*map(_as_prose, messages)]
    if not {"roles", "system role", "tool roles"}.isdisjoint(repairs):
        messages = _alternating(messages, keep_system="system role" not in repairs)
    return replace(request, messages=messages, tools=tools)


def plain_names(request: Request) -> dict[str, str]:
    """A name that any server takes, for each key of the tools' arguments that needs one."""
    keys = {key for tool in request.tools for key in _keys(tool.parameters) if not PLAIN_KEY.fullmatch(key)}
    return {key: f"{re.sub(r'[^a-zA-Z0-9_.-]', '_', key)[:58]}_{digest(key, 4)}" for key in keys}


def renamed(value: Any, names: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {names.get(key, key): renamed(item, names) for key, item in value.items()}
    return [renamed(item, names) for item in value] if isinstance(value, list) else value


def _keys(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict) and isinstance(schema.get("properties"), dict):
        yield from schema["properties"]
    for part in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from _keys(part)


def _schema(schema: Any, names: dict[str, str], dropped: Collection[str]) -> Any:
    if not isinstance(schema, dict):
        return [_schema(part, names, dropped) for part in schema] if isinstance(schema, list) else schema
    result: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in NAMED_SCHEMAS and isinstance(value, dict):
            own_names = names if keyword == "properties" else {}
            result[keyword] = {own_names.get(key, key): _schema(part, names, dropped) for key, part in value.items()}
        elif keyword == "required" and isinstance(value, list):
            result[keyword] = [names.get(key, key) for key in value]
        elif keyword not in dropped:
            result[keyword] = value if keyword in VALUES else _schema(value, names, dropped)
    return result


def _as_prose(message: Message) -> Message:
    if message.role == "tool":
        return Message("user", f"[The tool's result]\n{message.text}", attachments=message.attachments)
    calls = [f"[I called {call.tool} with {as_text(call.params)}]" for call in message.tool_calls]
    return Message("assistant", "\n".join(filter(None, [message.text, *calls]))) if calls else message


def _alternating(messages: list[Message], *, keep_system: bool) -> list[Message]:
    """User and assistant take turns, the user first. Neighbours of one role are joined."""
    result: list[Message] = []
    for message in messages:
        if message.role == "system" and (result or not keep_system):
            message = replace(message, role="user")
        before = result[-1].role if result else "system"
        if before == message.role and before in ("user", "assistant"):
            first = result.pop()
            text = "\n\n".join(filter(None, [first.text, message.text]))
            message = replace(message, text=text, attachments=[*first.attachments, *message.attachments], native=None)
        elif (before, message.role) == ("tool", "user"):
            result.append(Message("assistant", "I have the results."))
        elif (before, message.role) == ("system", "assistant"):
            result.append(Message("user", "Continue."))
        result.append(message)
    return result
