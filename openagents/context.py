"""What a pattern, memory, tool or hook sees of its run."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypedDict, overload

from openagents.messages import Message, Reply, ToolSpec, Turn
from openagents.signatures import Injected

SHARED = ("state", "scratch", "memory_view", "messages", "tool_results")


class ToolResult(TypedDict):
    """The outcome of a call. `error` is None if it succeeded."""

    tool_id: str
    params: dict[str, Any]
    result: Any
    error: str | None


class TurnSource(Protocol):
    def turns_now(self, wanted: range) -> list[Turn]: ...
    async def turns(self, wanted: range) -> list[Turn]: ...


class History(Sequence[Turn]):
    """The session's earlier turns, oldest first. Only the turns that you index are read.

    Indexing reads the store on the spot. `await read()` does the same without holding up the loop.
    """

    def __init__(self, source: TurnSource, length: int) -> None:
        self._source, self._all = source, range(length)

    def __len__(self) -> int:
        return len(self._all)

    @overload
    def __getitem__(self, index: int) -> Turn: ...
    @overload
    def __getitem__(self, index: slice) -> list[Turn]: ...
    def __getitem__(self, index: int | slice) -> Turn | list[Turn]:
        if isinstance(index, slice):
            return self._source.turns_now(self._all[index])
        return self._source.turns_now(range(self._all[index], self._all[index] + 1))[0]

    def __iter__(self) -> Iterator[Turn]:
        return iter(self[:])

    async def read(self, start: int | None = None, stop: int | None = None) -> list[Turn]:
        """The turns `[start:stop]`."""
        return await self._source.turns(self._all[start:stop])


class Engine(Protocol):
    async def ask(self, context: "Context", arguments: dict[str, Any]) -> Reply: ...
    async def call_tool(self, context: "Context", tool: str, params: dict[str, Any]) -> Any: ...
    async def once(self, context: "Context", name: str, function: Callable[[], Any]) -> Any: ...
    async def run_agent(self, context: "Context", agent: Any, input_text: str) -> Any: ...


class Context(Injected):
    """`state` is the session's and is stored; `scratch` and `deps` last for the run.

    `session_id` is None in a run without a session. `output` is set in `writeback`, and
    `idempotency_key` there and in a tool.
    """

    agent_id: str
    session_id: str | None
    run_id: str
    input_text: str
    deps: Any
    state: dict[str, Any]
    scratch: dict[str, Any]
    history: History
    memory_view: dict[str, Any]
    messages: list[Message]
    tools: Mapping[str, ToolSpec]
    tool_results: list[ToolResult]
    output: Any = None
    idempotency_key: str | None = None
    _engine: Engine
    _scope: Any

    def __init__(self, fields: dict[str, Any]) -> None:
        object.__setattr__(self, "__dict__", fields)

    def __setattr__(self, name: str, value: Any) -> None:
        # Each tool has a context of its own, so rebinding a shared container would lose the change.
        if name not in SHARED:
            self.__dict__[name] = value
        elif isinstance(shared := self.__dict__[name], list):
            shared[:] = value
        elif shared is not value:
            shared.clear()
            shared.update(value)

    async def ask(
        self,
        messages: str | Sequence[Message | Mapping[str, Any]] | None = None,
        *,
        tools: Sequence[str | ToolSpec] | None = None,
        output_type: Any = None,
        keep: bool | None = None,
        stream: bool | None = None,
        tool_choice: str | None = None,
        headers: Mapping[str, str] | None = None,
        query: Mapping[str, str] | None = None,
        body: Mapping[str, Any] | None = None,
    ) -> Reply:
        """Ask the model, showing it the instructions, the memory's view and this run's messages.

        A string for `messages` is one more user message; a list replaces all but the instructions.
        Either, or an `output_type`, makes this a side question, which is not kept in `self.messages`
        nor streamed as the answer unless `keep` or `stream` says so.
        """
        given = {
            "messages": messages, "tools": tools, "output_type": output_type, "keep": keep, "stream": stream,
            "tool_choice": tool_choice, "headers": headers, "query": query, "body": body,
        }  # fmt: skip
        return await self._engine.ask(self, {key: value for key, value in given.items() if value is not None})

    async def call_tool(self, tool_id: str, params: Mapping[str, Any] | None = None) -> Any:
        """Call a tool and return its result. Raises `ToolError` if it fails or is denied."""
        return await self._engine.call_tool(self, tool_id, dict(params or {}))

    async def once(self, name: str, function: Callable[[], Any | Awaitable[Any]]) -> Any:
        """Call `function` and journal its JSON result, so that a resumed run sees the same value."""
        return await self._engine.once(self, name, function)

    async def run_agent(self, agent: Any, input_text: str) -> Any:
        """Run an `Agent`, or one of this runtime's by id, as part of this run, and return its output."""
        return await self._engine.run_agent(self, agent, input_text)
