"""What a pattern, memory, tool or hook sees of its run."""

from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, cast, overload

import anyio
import sniffio
from typing_extensions import TypeForm, TypeVar

from openagents.errors import ConfigError, Outcome
from openagents.messages import Message, Reply, StandingCalls, ToolCall, ToolSpec, Turn, UserQuestion
from openagents.outputs import Form
from openagents.records import Record
from openagents.signatures import Injected

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Deps = TypeVar("Deps", covariant=True, default=Any)
Duration = float | timedelta | datetime

# An outer scope and an inner one. Effects that are asked for inside `once` or an ask are keyed under the inner.
redirected: ContextVar[tuple[Any, Any] | None] = ContextVar("redirected", default=None)


def as_messages(values: Iterable[Message | Mapping[str, Any]]) -> list[Message]:
    try:
        return [value if isinstance(value, Message) else Message.parse(value) for value in values]
    except ValueError as fault:
        raise ConfigError(str(fault)) from None


def _check_awaitable(method: str) -> None:
    """A synchronous tool would go on at once, as if its wait had ended."""
    try:
        sniffio.current_async_library()
    except sniffio.AsyncLibraryNotFoundError:
        raise ConfigError(f"context.{method} must be awaited, so make the function that waits an async def.") from None


class ToolResult(dict[str, Any]):
    """How a call ended, under the keys `tool_id`, `params`, `result` and `error`.

    A pandas, polars or Arrow table is a dict for each row, and a pandas Series with labels is a dict by label. An index
    of integers counts as labels only if it has a name. Times are ISO 8601 text. What has no JSON form becomes its
    `str`.
    """

    call_id: str
    shown: str | None  # what the model reads, if that is not `result`
    outcome: Outcome
    """"succeeded", or "failed" if the tool raised or the call was invalid. "denied" if an approver or `before_tool`
    refused it. "withheld" if it ran, but `after_tool` kept its result back or that was not JSON. "unknown" if it may
    have had its effect. "expired" if nobody decided on it in time.
    """


class TurnSource(Protocol):
    def turns_now(self, wanted: range) -> list[Turn]: ...
    async def turns(self, wanted: range) -> list[Turn]: ...
    async def of_run(self, run_id: str, kind: str) -> list[Record]: ...


class TypedAgent(Protocol[T_co]):
    @property
    def output_type(self) -> type[T_co] | None: ...


class History(Sequence[Turn]):
    """The session's earlier turns, oldest first. Only the turns that you index are read.

    Indexing reads the store on the spot. `await read()` does the same without holding up the loop.
    """

    def __init__(self, source: TurnSource, length: int) -> None:
        self._source = source
        self._all = range(length)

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

    async def records(self, run_id: str, kind: str) -> list[Record]:
        """The journal's records of one kind, for an earlier turn or for this run so far."""
        return await self._source.of_run(run_id, kind)


class Engine(NamedTuple):
    """What a context can ask for. Each function takes the context first. `engine/nested.py` fills it in."""

    ask: Callable[..., Awaitable[Reply]]
    call_tool: Callable[..., Awaitable[Any]]
    once: Callable[..., Awaitable[Any]]
    patched: Callable[..., Awaitable[bool]]
    run_agent: Callable[..., Awaitable[Any]]
    answer_with: Callable[..., ToolCall]
    undo: Callable[..., Awaitable[StandingCalls]]
    finish_undoings: Callable[..., Awaitable[None]]
    save: Callable[..., Any]
    sleep: Callable[..., Coroutine[Any, Any, None]]
    wait_for: Callable[..., Coroutine[Any, Any, Any]]


class Shared(Generic[T]):
    """A list or dict that all of a run's contexts share, so that assigning to it in a tool is not lost."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, context: "Context", owner: type) -> T:
        value: T = self if context is None else context._shared[self._name].value
        return value

    def __set__(self, context: "Context", value: T) -> None:
        holder = context._shared[self._name]
        if value is not holder.value:
            holder.value = type(holder.value)(value)


class SharedMessages(Shared[T]):
    """A tool that reaches messages may change one in place, which the run must then look out for."""

    def __get__(self, context: "Context", owner: type) -> T:
        if context is None:
            return self
        if context._scope.role == "tool":
            context._run.reuse.is_exposed = True
        value: T = context._shared[self._name].value
        return value

    def __set__(self, context: "Context", value: T) -> None:
        if context._scope.role == "tool":
            context._run.reuse.is_exposed = True
        super().__set__(context, value)


class HistoryField:
    """The same for `history`, which a context has to itself."""

    def __get__(self, context: "Context", owner: type) -> History:
        if context is None:
            return self
        if context._scope.role == "tool":
            context._run.reuse.is_exposed = True
        return context._history

    def __set__(self, context: "Context", value: History) -> None:
        context._history = value


class Context(Injected, Generic[Deps]):
    """What a pattern, memory, tool or hook sees of its run.

    A tool is given it for a parameter of this type, or for one named `context` that has no type.
    `Context[Deps]` tells a type checker what `deps` is.
    """

    agent_id: str
    session_id: str | None
    """None in a run without a session."""
    session_nonce: str
    """Tells the session from any other that has had its id. Add it to the key of what you store elsewhere."""
    run_id: str
    input_text: str
    deps: Deps
    """The caller's objects. They are never stored."""
    metadata: Mapping[str, str]
    """The session's, read-only."""
    user: Mapping[str, str] | None = None
    """What a server's `authenticate` returned for the session's user."""
    state = Shared[dict[str, Any]]()
    """A JSON dict that is stored with the session. It is encoded around each tool call, so keep it small. An idempotent
    tool that runs again may find changes from its first attempt.
    """
    scratch = Shared[dict[str, Any]]()
    """A dict for this run. What `inject` or a tool puts there is gone after a resume."""
    history: History = cast(History, HistoryField())
    """The earlier turns."""
    memory_view = SharedMessages[dict[str, Any]]()
    """What the memories chose. Its "history" holds turns, messages or `{"input", "output"}` mappings. "with_input" and
    "recalled" go with the user's message, and other keys join the system message.
    """
    messages = SharedMessages[list[Message]]()
    """This run's messages. A pattern may append its own."""
    tools: Mapping[str, ToolSpec]
    """The agent's enabled tools, by id."""
    tool_results = Shared[list[ToolResult]]()
    """A `ToolResult` for each of the pattern's calls so far."""
    output: Any = None
    """The run's answer, in a memory's `writeback`."""
    idempotency_key: str | None = None
    """In a tool or `writeback`, a key that is the same on each attempt."""
    answered: Sequence[UserQuestion] = ()
    """In a tool or `tools()` that raised `InputRequired` earlier in this run, its questions with their answers."""
    brings_outcomes: bool = False
    """True in a turn that no user began. Its `messages` end with the outcomes of background calls."""
    original_key: str | None = None  # in an undo, the `idempotency_key` of the call that it takes back
    _tool_name: str = ""
    _history: History
    _shared: dict[str, Any]
    _engine: Engine
    _run: Any
    _scope: Any
    _progress: Callable[[Any], None] | None = None

    def __init__(self, fields: dict[str, Any]) -> None:
        self.__dict__ = fields

    def _current_scope(self) -> Any:
        redirection = redirected.get()
        return redirection[1] if redirection and redirection[0] is self._scope else self._scope

    @property
    def plugin_state(self) -> dict[str, Any]:
        """Stored as `state` is, but apart from the application's data. Begin your plugin's keys with its name."""
        return cast(dict[str, Any], self._shared["state"].of_plugins)

    @property
    def max_result_chars(self) -> int:
        """Where a tool's result is cut for the model: the `max_tool_result_chars` that holds in this run."""
        return cast(int, self._run.setup.limits.max_tool_result_chars)

    @property
    def screens_results(self) -> bool:
        """Whether an `after_tool` hook decides what is stored of results. It never sees what a tool saves."""
        return "after_tool" in self._run.hooks

    def progress(self, data: Any) -> None:
        """In a tool, tell observers how far it has come, as the event `tool.progress`. Any thread may call it."""
        if self._progress:
            self._progress(data)

    def refresh_tools(self) -> None:
        """In a tool, have its toolset asked for its tools again after this call. If it has none, all are asked."""
        if self._tool_name:
            self._run.setup.refreshing.add(self._tool_name)

    async def ask(
        self,
        messages: str | Sequence[Message | Mapping[str, Any]] | None = None,
        *,
        tools: Sequence[str | ToolSpec] | Callable[[Sequence[ToolSpec]], Sequence[ToolSpec]] | None = None,
        output_type: Any = None,
        keep: bool | None = None,
        stream: bool | None = None,
        tool_choice: str | None = None,
        headers: Mapping[str, str] | None = None,
        query: Mapping[str, str] | None = None,
        body: Mapping[str, Any] | None = None,
        llm: Any = None,
        temperature: float | None = None,
        max_tokens: int | None = None,
        of_history: bool = False,
    ) -> Reply:
        """Ask the model, showing it the instructions, the memory's view and this run's messages.

        A string for `messages` is one more user message; a list replaces all but the instructions.
        Either, or an `output_type`, makes this a side question, which is not kept in `self.messages`
        nor streamed as the answer unless `keep` or `stream` says so.

        A function for `tools` is given the agent's tools as hooks left them, and returns those to offer instead.
        Steps that answer a call of these, through `answer_with`, may yield calls only of the tools that it was given.

        Args:
            messages: A prompt, or a list. A system message at the start of a list replaces the instructions.
            tools: The ids to offer, or `[]` for none. The model cannot call the others.
            output_type: The type of `reply.output`. Give `str` for plain text in a typed run.
            tool_choice: As the provider's option, but it always holds.
            headers: With `query` and `body`, added to the provider's. They go only to the first model's server.
            llm: Another model, for this ask. `temperature` and `max_tokens` likewise.
            of_history: Put the prompt to the earlier turns alone, with the agent's tools on offer, so that the server's
                cache covers them. None is cut: if they do not fit, `ProviderError` is raised.
        """
        given = {
            "messages": messages,
            "tools": tools,
            "output_type": output_type,
            "keep": keep,
            "stream": stream,
            "tool_choice": tool_choice,
            "headers": headers,
            "query": query,
            "body": body,
            "llm": llm,
            "temperature": temperature,
            "max_tokens": max_tokens,
            "of_history": of_history or None,
        }
        return await self._engine.ask(self, {key: value for key, value in given.items() if value is not None})

    async def call_tool(self, tool_id: str, params: Mapping[str, Any] | None = None) -> Any:
        """Call a tool and return its result. Raises `ToolError` if it fails or is denied.

        A tool may call one that needs approval only if it is idempotent itself, since a resume runs it again.
        """
        return await self._engine.call_tool(self, tool_id, dict(params or {}))

    async def once(self, name: str, function: Callable[[], Any | Awaitable[Any]]) -> Any:
        """Call `function` and journal its JSON result, so that a resumed run sees the same value."""
        return await self._engine.once(self, name, function)

    async def patched(self, name: str) -> bool:
        """Guards a change to a pattern. False only in a resumed run that passed this point before the change."""
        return await self._engine.patched(self, name)

    @overload
    async def run_agent(self, agent: TypedAgent[T], input_text: str, *, output_type: None = None) -> T: ...
    @overload
    async def run_agent(self, agent: Any, input_text: str, *, output_type: None = None) -> Any: ...
    @overload
    async def run_agent(self, agent: Any, input_text: str, *, output_type: type[T]) -> T: ...
    @overload
    async def run_agent(self, agent: Any, input_text: str, *, output_type: TypeForm[Form]) -> Form: ...
    @overload
    async def run_agent(
        self, agent: Any, input_text: str, *, output_type: object = None, with_sources: bool = False
    ) -> Any: ...
    async def run_agent(
        self, agent: Any, input_text: str, *, output_type: Any = None, with_sources: bool = False
    ) -> Any:
        """Run an `Agent`, or one of this runtime's by id, as part of this run, and return its output.

        `output_type` is as for `run`, and replaces that agent's own. `with_sources` is for an answer that goes to a
        model: one that has citations is then a text that ends with their titles and URLs, and one that has
        images is a list that ends with those.
        """
        return await self._engine.run_agent(self, agent, input_text, output_type, with_sources)

    def sleep(self, duration: Duration, *, interruptible: bool = False) -> Coroutine[Any, Any, None]:
        """Wait for seconds or a `timedelta`, or until an aware `datetime`. The run holds nothing meanwhile.

        A tool may wait only if it is idempotent, since it runs again from its start when the run wakes.
        If the wait is `interruptible`, a new message joins the run, and this raises `InterruptedError`.
        """
        _check_awaitable("sleep")
        return self._engine.sleep(self, duration, interruptible)

    def wait_for(
        self, name: str, timeout: Duration | None = None, *, interruptible: bool = False
    ) -> Coroutine[Any, Any, Any]:
        """Wait as `sleep` does for an event that is sent to the session, and return its data. Raises `TimeoutError`.

        It takes the oldest of that name that no other wait has had, if that was sent before the timeout.
        """
        _check_awaitable("wait_for")
        return self._engine.wait_for(self, name, timeout, interruptible)

    async def undo(self) -> StandingCalls:
        """Undo this run's calls, newest first, and tell the model. Returns those that still stand.

        In a sub-agent, it undoes only that agent's calls.
        """
        return await self._engine.undo(self)

    def save(self, value: Any, *, no_undo: str = "", undo_on_failure: bool = False) -> Any:
        """In a tool, store JSON that its `undo` and `reconcile` take as `saved`, such as what it will overwrite.

        No model or event gets it. A call keeps the first value, and `saved` is None if there was none.
        `no_undo` says why this one call cannot be undone. It then stands, with that reason.
        `undo_on_failure` says that the call may leave changes behind even if it fails, so it is undone then too.
        Await it in an async tool. In a synchronous one, just call it.
        """
        saving = partial(self._engine.save, self, value, no_undo, undo_on_failure)
        try:
            sniffio.current_async_library()
        except sniffio.AsyncLibraryNotFoundError:
            return anyio.from_thread.run(saving)
        return saving()

    def answer_with(
        self, call: ToolCall, steps: Callable[["Context"], Any], *, max_results_mb: float | None = None
    ) -> ToolCall:
        """An action that answers the model's call with `steps`, a pattern whose `Final` is the call's result.

        What it does nests under the call, and stays out of `messages`. Every resume runs it again, with its
        effects served from the journal. If it had finished, that result stands and nothing new starts.

        Once the calls that it yields have brought over `max_results_mb`, further long results are withheld, and are
        not stored unless an undo takes them.
        """
        return self._engine.answer_with(call, steps, max_results_mb)
