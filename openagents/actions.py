"""What a pattern may tell the engine to do, and how it is asked."""

import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from openagents.errors import InvalidAction, suggest
from openagents.messages import ToolCall
from openagents.signatures import unwrap

KEYS = {"final": {"content"}, "continue": set(), "tool_call": {"tool", "params", "id"}}


@dataclass(slots=True)
class Final:
    """End the run with this answer."""

    content: Any


@dataclass(slots=True)
class Continue:
    """Take another step."""


Action = Final | Continue | ToolCall | list[ToolCall]


class Steps:
    """A pattern of either form, as one action after another. `call` runs a `react` that is no generator."""

    def __init__(self, name: str, react: Any, context: object, call: Callable[..., Awaitable[Any]]) -> None:
        async def repeated() -> AsyncGenerator[Any, Any]:
            while True:
                yield await call(react, context)

        self._name = name
        self._generator: AsyncGenerator[Any, Any] = react(context) if _is_generator(react) else repeated()

    async def next(self, reply: Any, check: Callable[[], None] = lambda: None) -> Action:
        """Send or throw in the reply to the last action. `check` raises what the pattern may have swallowed."""
        advance: Callable[[Any], Any] = (
            self._generator.athrow if isinstance(reply, BaseException) else self._generator.asend
        )
        try:
            given = await advance(reply)
        except StopAsyncIteration:
            check()
            raise InvalidAction(f'The pattern "{self._name}" ended without an answer. Yield Final(...) last.') from None
        check()
        try:
            if isinstance(given, (GeneratorType, AsyncGeneratorType)):
                raise ValueError("to yield actions, the pattern itself must be an `async def` generator")
            return _parse(given)
        except ValueError as fault:
            raise InvalidAction(f'The pattern "{self._name}" gave an invalid action: {fault}.') from None

    async def aclose(self) -> None:
        try:
            await self._generator.aclose()
        except* GeneratorExit:  # as a task group of the pattern's own wraps it
            pass


def _is_generator(react: Any) -> bool:
    is_one = inspect.isasyncgenfunction
    return is_one(react) or is_one(unwrap(react)) or is_one(type(react).__call__)


def _parse(value: object) -> Action:
    """Return the typed twin of an action, or raise `ValueError` with its fault."""
    if isinstance(value, (list, tuple)):
        actions = [_parse(item) for item in value]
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
