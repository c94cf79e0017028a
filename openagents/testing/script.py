"""A model that follows a script, for example tests."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from openagents import ProviderError, Reply, Request, ToolCall, Usage

Line: TypeAlias = "str | ToolCall | Sequence[ToolCall] | Reply | BaseException | Callable[[Request], Line]"


def call(tool: str, /, **params: Any) -> ToolCall:
    """A tool call for a script."""
    return ToolCall(tool, params)


class ScriptedModel:
    """A provider that keeps the `requests` that it got."""

    name = "scripted"

    def __init__(self, lines: Sequence[Line]) -> None:
        self.requests: list[Request] = []
        self._lines = deque(lines)

    async def complete(self, request: Request) -> Reply:
        reply = self._next_reply(request)
        if reply.usage == Usage():  # it really used no tokens, so none are to be estimated
            return replace(reply, usage=Usage(model_calls=1))
        return reply

    def _next_reply(self, request: Request) -> Reply:
        self.requests.append(request)
        if not self._lines:
            raise ProviderError(f"The script has no reply for request {len(self.requests)}. Add a line.")
        line = self._lines.popleft()
        while callable(line):
            line = line(request)
        if isinstance(line, BaseException):
            raise line
        if isinstance(line, Reply):
            return line
        if isinstance(line, str):
            return Reply(line)
        return Reply(tool_calls=[line] if isinstance(line, ToolCall) else list(line), finish_reason="tool_calls")


def scripted(*lines: Line) -> ScriptedModel:
    """A model that gives these replies in order.

    Each is a text, a `call`, a list of calls, a `Reply`, an exception to raise, or a function from
    the request to one of those.
    """
    return ScriptedModel(lines)
