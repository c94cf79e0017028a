"""What the runtime expects of providers, hooks, subscribers, runners and toolsets."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from openagents.events import Event
from openagents.messages import Approver, Attachment, Message, Reply, Request, ToolCall, ToolSpec
from openagents.records import RunResult

T = TypeVar("T")


class Provider(Protocol):
    """Asks a model once. Hooks retry and fall back, by the `ProviderError` raised.

    Any exception becomes a `ProviderError`. A class may set `required_settings`, a dict from a key of `llm` to its
    description, to require what an inherited constructor leaves optional.
    """

    async def complete(self, request: Request) -> Reply:
        """Make one attempt. It may also be synchronous, or return a string."""


class Hook(Protocol):
    """Define any of these, with only the parameters that you need.

    Return a replacement, or None to change nothing; raise `Refused` to refuse.
    `around_model` always returns the reply, and is given a `Send`.

    An agent's hooks run outside those of the agents that it reaches, and one that both have runs once. A method that is
    named like one of these, and is none, is a `ConfigError`. The text of a `Refused` is shown, so quote no secret in
    it. A refused run leaves no text in the history, unless its tools ran.

    What `after_model`, `after_tool`, `on_tool_error` or `on_output` asks a model or an agent may quote what it
    withholds, so events and traces show neither the question nor the answer.
    """

    async def on_input(self, text: str, context: Any) -> str | None:
        """Sees each user's message once, before anything stores it.

        Each of its text files comes in a call of its own, as the model would read it: `<file name="a.csv">`, the text,
        and `</file>`. Images and PDFs are not shown.

        It also sees steering messages and the user's messages in `history`, but not a sub-agent's task. It may call
        `context.ask`, and only `read_only` tools run here. The journal keeps only a salted hash of the original.
        """

    async def around_model(self, request: Request, send: Any, context: Any) -> Reply | str:
        """Gets the reply to one ask. A resume skips it for an ask that had finished.

        If its class has `innermost = True`, it runs inside `fallback`, `window` and `retry`, and after `before_model`.
        It then sees every attempt, fallback and summary. A `LimitExceeded` that it raises ends its agent's run.

        Here and in the next two, `context.ask` is a side question that skips the hooks that are running.
        """

    async def before_model(self, request: Request, context: Any) -> Request | None:
        """Sees what is about to be sent. What it adds counts towards the window, and a tool that it removes cannot be
        called.
        """

    async def after_model(self, reply: Reply, context: Any) -> Reply | None:
        """Sees each reply before anything streams or stores it. Only this hook can hide the arguments of the model's
        calls.

        If it changes the text and not the reasoning, the reasoning is dropped. `reply.output` is a valid typed answer,
        or else None. To change that answer, change either it or the text.

        `Retry` sends the reply back, up to `output_retries` times in one ask, and none of its calls runs. Its text is
        shown, as that of a `Refused` is. A summary that it rejects is not made again: the conversation is cleared.

        If its class or function has `withholds = False`, text streams before it is seen here. A reply that it sends
        back or changes then starts again.
        """

    async def before_tool(self, call: ToolCall, context: Any) -> ToolCall | None:
        """Sees a call before its approver does. Arguments are journaled, so pass keys through `deps`."""

    async def after_tool(self, result: Any, call: ToolCall, context: Any) -> Any:
        """Sees the value that a tool returned, such as a dict. It sees no error, progress or change to `state`.

        If the run is cancelled meanwhile, the result is withheld and the outcome is unknown.
        """

    async def on_tool_error(self, error: str, exception: BaseException, call: ToolCall, context: Any) -> str | None:
        """Sees the text that the model would read of a failed call, denials apart. Only what it returns is kept."""

    async def on_pending(self, call: ToolCall, context: Any) -> None:
        """Is told of each call that awaits a decision, at least once and even across a crash, so it can notify staff.

        `context.idempotency_key` is the same each time. If it raises, the call stays pending, and `recover` calls it
        again later. It cannot decide the call, whose run it holds up.
        """

    async def on_output(self, output: Any, context: Any) -> Any:
        """Sees the answer, and not the text that the model sends along with a tool call.

        Events and traces then hide the model's own text, which stays in the journal. It sees a sub-agent's answer only
        if it is that sub-agent's own hook.
        """


class Subscriber(Protocol):
    """Observes events in order, on a thread of its own.

    Optional attributes: `events`, a list of globs in which a leading "!" excludes, and `lossless`,
    true for a queue that grows instead of dropping.

    A run waits up to 50 ms for subscribers before it returns. Their exceptions are logged. Events that are still queued
    when the process is killed are lost.

    An optional `around(event)` returns a context manager, which the run enters around each tool call and model request.
    It is in the run's own task, so it can set a context variable, and must not block.

    An optional `is_listening()` is asked before each run, until it is true. Until then the subscriber gets no events.

    An optional `mark_attempt(event, earlier)` is called in the run's task as it starts or goes on. It returns a short
    string, such as a span's id, which is journaled and is `earlier` the next time, in any process.
    """

    def handle(self, event: Event) -> Awaitable[None] | None:
        """If it is async, it runs on an event loop of its own."""


@dataclass(slots=True)
class Job:
    """A caller's request: a new run, or a resumption if `input_text` is None.

    `output_type` is a type or a JSON Schema. `listener` is given each event on the caller's loop.
    """

    agent_id: str | None = None
    session_id: str | None = None
    input_text: str | None = None
    run_id: str | None = None
    decisions: Mapping[str, bool | str | Mapping[str, Any]] | None = None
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
    last_run_id: str | None = None  # the session's, as its caller last saw it, or "" for none
    finish_undos: bool = False  # a cancellation of the caller waits for the undoing that is under way
    max_wait_s: float | None = None  # how long its caller waits through the run's waits, if not to the end
    is_wake: bool = False  # it goes on with a run that is due or has crashed, and is refused if that is no longer so
    brings_outcomes: bool = False  # it begins a turn to tell of background calls, and is refused if none has ended
    is_sessionless: bool = False  # its caller named no session, so `session_id` is one that a runner made up
    # Awaited with the run's id once the journal has the run, and before this attempt does anything in it.
    on_open: Callable[[str], Awaitable[None]] | None = field(default=None, repr=False)


class Runner(Protocol):
    """Decides where a job executes. `execute` does it in this process."""

    async def run(self, job: Job, execute: Callable[[Job], Awaitable[RunResult[Any]]]) -> RunResult[Any]:
        """Return the job's result, wherever it was executed."""


def only_delegates(invoke: T) -> T:
    """Marks an `invoke` that does nothing but run a sub-agent, so that a rewind lists the calls inside it instead."""
    vars(invoke)["only_delegates"] = True
    return invoke


def only_relays(react: T) -> T:
    """Marks a pattern that yields each reply's calls or answer at once, so that one commit can store both."""
    vars(react)["only_relays"] = True
    return react


@dataclass(slots=True)
class Tool(ToolSpec):
    """A tool ready to call. A `@tool` class offers several by returning these from `tools()`.

    `invoke(params, context)` is given what `validate(params)` returns, if there is a validator.

    Before validation fails, a plain slip is repaired: JSON that was sent as text, null for what has a default, or a
    whole number for a string. NaN and infinity are never valid.

    Figures, PIL images, objects with `_repr_png_`, and PNG or JPEG bytes reach the model as images, from any depth of a
    result.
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
    expires_s: float | None = None
    background: bool = False
    deferred: bool | None = None
    keep_result: bool | Callable[[dict[str, Any]], bool] = False
    group: str = ""
    """What the model is told of its toolset, if it is deferred. By default that toolset's id and description."""
    instructions: str = ""
    """Follows the agent's own instructions while the tool is enabled. A text that several tools have is told once."""

    def __post_init__(self) -> None:
        self.idempotent = self.idempotent or self.read_only
