"""What a pattern may tell the engine to do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from openagents.errors import suggest
from openagents.messages import ToolCall

KEYS = {"final": {"content"}, "continue": set(), "tool_call": {"tool", "params", "id"}}


@dataclass(slots=True)
class Final:
    """End the run with this answer."""

    content: Any


@dataclass(slots=True)
class Continue:
    """Take another step."""


def parse_action(value: object) -> Final | Continue | ToolCall | list[ToolCall]:
    """Return the typed twin of an action, or raise `ValueError` with its fault."""
    if isinstance(value, (list, tuple)):
        actions = [parse_action(item) for item in value]
        calls = [action for action in actions if isinstance(action, ToolCall)]
        if len(calls) != len(actions):
            raise ValueError("a list may hold only tool calls")
        return calls
    if type(value) is not ToolCall and isinstance(value, Mapping):
        value = _from_mapping(value)
    if not isinstance(value, (Final, Continue, ToolCall)):
        raise ValueError(f"{value!r:.200} is not a Final, Continue, ToolCall or one of their dicts")
    if isinstance(value, ToolCall):
        if not isinstance(value.tool, str) or not value.tool:
            raise ValueError('a tool_call needs "tool", the id of a tool')
        if not isinstance(value.params, dict):
            raise ValueError(f'the "params" of a tool_call must be a dict, not {value.params!r:.200}')
    return value


def _from_mapping(action: Mapping[str, Any]) -> Final | Continue | ToolCall:
    kind = action.get("type")
    if not isinstance(kind, str) or kind not in KEYS:
        raise ValueError(f'its "type" is {kind!r:.200}. {suggest(kind, KEYS)[:-1]}')
    if kind == "final" and "content" not in action:
        raise ValueError('a final action needs "content"')
    if unknown := action.keys() - KEYS[kind] - {"type"}:
        raise ValueError(f"a {kind} action has no key {unknown.pop()!r}")
    if kind == "tool_call":
        return ToolCall(action.get("tool", ""), action.get("params", {}), action.get("id", ""))
    return Final(action["content"]) if kind == "final" else Continue()
