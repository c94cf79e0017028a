"""What the runtime expects of providers, hooks, subscribers, runners and toolsets."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from openagents.events import Event
from openagents.messages import Approver, Attachment, Message, Reply, Request, ToolCall, ToolSpec
from openagents.records import RunResult

T = TypeVar("T")
Decisions = Mapping[str, bool | str | Mapping[str, Any]]


class Provider(Protocol):
    """Asks a model once. Hooks retry and fall back, by the `ProviderError` raised."""

    async def complete(self, request: Request) -> Reply: ...


class Hook(Protocol):
    """Define any of these, with only the parameters that you need.

    Return a replacement, or None to change nothing; raise `Refused` to refuse.
    `around_model` always returns the reply, and is given a `Send`.
    """

    async def on_input(self, text: str, context: Any) -> str | None: ...
    async def around_model(self, request: Request, send: Any, context: Any) -> Reply | str: ...
    async def before_model(self, request: Request, context: Any) -> Request | None: ...
    async def after_model(self, reply: Reply, context: Any) -> Reply | None: ...
    async def before_tool(self, call: ToolCall, context: Any) -> ToolCall | None: ...
    async def after_tool(self, result: Any, call: ToolCall, context: Any) -> Any: ...
    async def on_tool_error(self, error: str, exception: BaseException, call: ToolCall, context: Any) -> str | None: ...
    async def on_output(self, output: Any, context: Any) -> Any: ...


class Subscriber(Protocol):
    """Observes events in order, on a thread of its own.

    Optional attributes: `events`, a list of globs in which a leading "!" excludes, and `lossless`,
    true for a queue that grows instead of dropping.
    """

    def handle(self, event: Event) -> Awaitable[None] | None: ...


@dataclass(slots=True)
class Job:
    """A caller's request: a new run, or a resumption if `input_text` is None.

    `output_type` is a type or a JSON Schema. `listener` is given each event on the caller's loop.
    """

    agent_id: str | None = None
    session_id: str | None = None
    input_text: str | None = None
    run_id: str | None = None
    decisions: Decisions | None = None
    deps: Any = None
    output_type: Any = None
    attachments: Sequence[Attachment] = ()
    history: Sequence[Message] = ()
    listener: Callable[[Event], None] | None = None
    llm: Any = field(default=None, repr=False)  # it may hold a key
    limits: Mapping[str, Any] | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    tools: Sequence[ToolSpec] = ()
    owner: Mapping[str, str] | None = None  # metadata that the session must have
    detached: bool = False  # begun with `start`, so no caller's going away cancels it
    is_user: bool = False  # `owner` is a server's user, who has no operator's powers
    replacing: str | None = None  # the run to rewind to before, as this one begins
    finish_undos: bool = False  # a cancellation of the caller waits for the undoing that is under way
    # Awaited with the run's id once the journal has the run, and before this attempt does anything in it.
    on_open: Callable[[str], Awaitable[None]] | None = field(default=None, repr=False)


class Runner(Protocol):
    """Decides where a job executes. `execute` does it in this process."""

    async def run(self, job: Job, execute: Callable[[Job], Awaitable[RunResult[Any]]]) -> RunResult[Any]: ...


def only_delegates(invoke: T) -> T:
    """Marks an `invoke` that does nothing but run a sub-agent, so that a rewind lists the calls inside it instead."""
    vars(invoke)["only_delegates"] = True
    return invoke


@dataclass(slots=True)
class Tool(ToolSpec):
    """A tool ready to call. A `@tool` class offers several by returning these from `tools()`.

    `invoke(params, context)` is given what `validate(params)` returns, if there is a validator.
    """

    invoke: Callable[[dict[str, Any], Any], Awaitable[Any]]
    validate: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    approval: bool | Callable[..., bool | Awaitable[bool]] = False
    idempotent: bool = False
    timeout_ms: int | None = 600_000
    retries: int | None = None
    read_only: bool = False
    sequential: bool = False
    enabled: bool | Callable[[Any], bool | Awaitable[bool]] = True
    external: bool = False
    approver: Approver = "operator"
    reconcile: Callable[..., Any] | None = None
    undo: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        self.idempotent = self.idempotent or self.read_only
