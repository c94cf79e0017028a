"""The provider-neutral conversation: what a model is sent and what it replies."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, Literal

from openagents.media import Attachment as Attachment

NO_RESULT = "This call was interrupted before it ran."

Approver = Literal["operator", "user"]


@dataclass(slots=True)
class Citation:
    """A source of a reply. `text` is the passage that is cited, and `url` is empty for a document of your own.

    Where it is known what the source backs, that is `reply.text[start:end]`.
    """

    url: str = ""
    title: str = ""
    text: str = ""
    start: int | None = None
    end: int | None = None


@dataclass(slots=True)
class ToolCall:
    """A call of a tool: part of a reply, and an action.

    The engine mints `id`; `provider_id` is what the model's server called it. `malformed` holds
    arguments that were not a JSON object: such a call never runs, and the model is told why.
    A call that awaits a decision says whose it is, whether it is `external` (one that needs a result), and who
    its `approver` is. If it would repeat calls that are in doubt, `repeats` has their ids and `reason` says so.
    It was put up at `requested_at`, and can be decided until `expires_at` if that is set. Both are in Unix seconds.
    """

    tool: str
    params: dict[str, Any] = field(default_factory=dict)
    id: str = ""
    provider_id: str = field(default="", repr=False)
    malformed: str | None = field(default=None, repr=False)
    agent_id: str = field(default="", repr=False, metadata={"exclude": True})
    external: bool = field(default=False, repr=False, metadata={"exclude": True})
    approver: Approver = field(default="operator", repr=False, metadata={"exclude": True})
    reason: str | None = field(default=None, repr=False, metadata={"exclude": True})
    repeats: Sequence[str] = field(default=(), repr=False, metadata={"exclude": True})
    requested_at: float | None = field(default=None, repr=False, compare=False, metadata={"exclude": True})
    expires_at: float | None = field(default=None, repr=False, compare=False, metadata={"exclude": True})


@dataclass(slots=True)
class UserQuestion:
    """What a tool asks by raising `InputRequired`. The user sees a pending external call of `tool`, with `reason`.

    Attributes:
        state: JSON that the asker needs with the answer. It is journaled, and not shown.
        topic: Questions with the same topic are asked once at a time, and all the run's tools are given the answer.
        is_secret: Its result is never stored, so it is None in every attempt but the one that is given it.
        expires_s: Its deadline. By default that of its tool or toolset.
        answer: The decision's `result` or `error`, under that key. None if it was denied or has expired.
    """

    tool: str
    params: dict[str, Any]
    reason: str = ""
    state: Any = None
    topic: str = ""
    is_secret: bool = False
    expires_s: float | None = None
    answer: dict[str, Any] | None = field(default=None, repr=False)


@dataclass(slots=True)
class UndoNote:
    """What an undo may return, for whoever asked for it. It is journaled, and no model or hook sees it."""

    text: str


class StandingCalls(list[ToolCall]):
    """The calls whose effects stand, or may, oldest first.

    Attributes:
        undone: The calls that were taken back, in the order of their undoing.
        reasons: By id, why each call stands although an undo was asked for.
        notes: By id, the text of the `UndoNote` that a call's undo returned.
    """

    def __init__(
        self,
        calls: Iterable[ToolCall] = (),
        undone: Iterable[ToolCall] = (),
        reasons: Mapping[str, str] | None = None,
        notes: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(calls)
        self.undone = list(undone)
        self.reasons = dict(reasons or {})
        self.notes = dict(notes or {})


_single_values = attrgetter("role", "text", "call_id", "is_error", "reasoning", "origin", "native")


@dataclass(slots=True)
class Message:
    """One message. A `tool` message answers the call `call_id`.

    `native` is JSON that only the provider named by `origin` understands, such as signed reasoning.
    """

    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    tool_calls: Sequence[ToolCall] = ()
    attachments: Sequence[Attachment] = ()
    call_id: str = ""
    is_error: bool = False
    reasoning: str = ""
    origin: str = field(default="", repr=False)
    native: Any = field(default=None, repr=False)
    citations: Sequence[Citation] = ()

    def __eq__(self, other: object) -> bool:
        """A list counts as equal to a tuple, so a message still equals itself once it has been stored."""
        if not isinstance(other, Message):
            return NotImplemented
        return (
            _single_values(self) == _single_values(other)
            and tuple(self.tool_calls or ()) == tuple(other.tool_calls or ())
            and tuple(self.attachments or ()) == tuple(other.attachments or ())
            and tuple(self.citations or ()) == tuple(other.citations or ())
        )

    @classmethod
    def parse(cls, value: "Message | Mapping[str, Any]") -> "Message":
        """Accept a message, or a mapping of its fields in which `content` may stand for `text`."""
        if isinstance(value, Message):
            return value
        try:
            fields = {**value}
            if "content" in fields:
                fields["text"] = fields.pop("content") or ""
            for name, kind in (("tool_calls", ToolCall), ("attachments", Attachment), ("citations", Citation)):
                if name in fields:
                    fields[name] = [x if isinstance(x, kind) else kind(**x) for x in fields[name]]
            fields["citations"] = fields.get("citations") or ()
            message = cls(**fields)
            if message.role in ("system", "user", "assistant", "tool") and isinstance(message.text, str):
                return message
        except TypeError:
            pass
        raise ValueError(f'{value!r:.200} is not a message. Give {{"role": "user", "content": "text"}}.')


@dataclass(slots=True)
class Usage:
    """What was spent. It is counted in the same way for every vendor."""

    input_tokens: int = 0
    """All that the model read, `cached_tokens` and `cache_write_tokens` included."""
    output_tokens: int = 0
    """All that it wrote, `reasoning_tokens` included."""
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    total_tokens: int = 0
    """Input and output together. Two `Usage` values add up with `+`."""
    model_calls: int = 0
    tool_calls: int = 0
    cost: float = 0.0

    def __post_init__(self) -> None:
        self.total_tokens = self.total_tokens or self.input_tokens + self.output_tokens

    def add(self, other: "Usage") -> None:
        self.input_tokens += other.input_tokens
        self.output_tokens += other.output_tokens
        self.cached_tokens += other.cached_tokens
        self.cache_write_tokens += other.cache_write_tokens
        self.reasoning_tokens += other.reasoning_tokens
        self.total_tokens += other.total_tokens
        self.model_calls += other.model_calls
        self.tool_calls += other.tool_calls
        self.cost += other.cost

    def __add__(self, other: "Usage") -> "Usage":
        total = Usage()
        total.add(self)
        total.add(other)
        return total

    def __radd__(self, other: int) -> "Usage":
        return Usage() + self if other == 0 else NotImplemented  # `sum` starts from 0


def all_counted(usage: Usage) -> Usage:
    """The usage, with any cached or reasoning tokens that it lists apart from its input and output put into them."""
    cache = usage.cached_tokens + usage.cache_write_tokens
    apart = usage.total_tokens - usage.input_tokens - usage.output_tokens
    if not apart and cache <= usage.input_tokens:
        return usage
    read = usage.input_tokens
    written = usage.output_tokens
    if cache > read or 0 < apart == cache:
        read += cache
    unplaced = max(usage.total_tokens - read - written, 0)
    thought = min(unplaced, usage.reasoning_tokens)
    read += unplaced - thought
    written += thought
    return replace(usage, input_tokens=read, output_tokens=written, total_tokens=read + written)


@dataclass(slots=True)
class Charge:
    """What a server bills for one pass of a model. A reply may take several, and a request that fails may have one.

    Attributes:
        model: The one that served it, as the server names it. `vendor` and `origin` are as in `Reply`.
        counts: What is priced apart, by the names of genai-prices: "web_searches", "cache_write_1h_tokens" and so on.
        terms: Those that are not the standard ones, such as {"service_tier": "priority"}.
        raw: The usage as the server gave it.
        is_priced: Whether the server has stated `usage.cost`, even if that is 0.
        by_tool: Whether one of the server's tools used another model, to which `llm.prices` do not apply.
        unfinished: For a reply that broke off, the characters that had come. `usage` may not cover them.
    """

    usage: Usage
    model: str = ""
    vendor: str = ""
    origin: str = ""
    counts: dict[str, int] = field(default_factory=dict)
    terms: dict[str, str] = field(default_factory=dict)
    raw: Any = field(default=None, repr=False)
    is_priced: bool = False
    by_tool: bool = False
    unfinished: int | None = None


@dataclass(slots=True)
class Reply:
    """A model's reply. `output` is `text` as the ask's output type, if it had one and this is an answer.

    A provider may name the `model` and `vendor` that it asked. They decide the cost, even through a wrapper.
    Under `max_total_tokens` or `max_cost`, a `usage` with no tokens is estimated, unless it has `model_calls=1`.
    `fixes` names the changes of form, such as joined roles, that a builtin provider made to get it.
    `attachments` are the images that the model made, and `citations` the sources that it named.
    """

    text: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: Literal["stop", "tool_calls", "length", "refusal"] = "stop"
    usage: Usage = field(default_factory=Usage)
    reasoning: str = ""
    origin: str = field(default="", repr=False)
    native: Any = field(default=None, repr=False)
    output: Any = None
    model: str = field(default="", repr=False)
    vendor: str = field(default="", repr=False)
    fixes: Sequence[str] = field(default=(), repr=False)
    attachments: Sequence[Attachment] = ()
    citations: Sequence[Citation] = ()

    @property
    def complete(self) -> bool:
        """False if it was cut short or refused. Its calls then never run."""
        return self.finish_reason not in ("length", "refusal")

    def as_message(self) -> Message:
        calls = tuple(self.tool_calls)
        message = Message("assistant", self.text, calls, (), "", False, self.reasoning, self.origin, self.native)
        if self.attachments or self.citations:
            message.attachments = [*self.attachments] or ()
            message.citations = [*self.citations] or ()
        return message


@dataclass(slots=True)
class ToolSpec:
    """What a model is told of a tool. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any]

    def __eq__(self, other: object) -> bool:
        """It also equals the `Tool` that it describes."""
        if not isinstance(other, ToolSpec):
            return NotImplemented
        return (self.name, self.description, self.parameters) == (other.name, other.description, other.parameters)


@dataclass(slots=True)
class Request:
    """What a provider is asked.

    `on_delta` is set when someone is listening: call it with "text", "reasoning" or "tool_call" and
    each piece as it arrives. `options` holds one ask's `tool_choice`, `headers`, `query`, `body`,
    `temperature` and `max_tokens`. For a builtin provider it may hold the `fixes` of an earlier reply.

    Call `on_charge`, if it is set, to bill what a reply's `usage` cannot say, or a request that breaks off.
    If requests have the same `series`, other than None, no message has been changed in place between them.
    So what was worked out for one can be kept, under that as a weak key.
    """

    messages: list[Message]
    tools: Sequence[ToolSpec] = ()
    output_schema: dict[str, Any] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    on_delta: Callable[[Literal["text", "reasoning", "tool_call"], str], None] | None = field(
        default=None, repr=False, compare=False
    )
    on_charge: Callable[[Charge], None] | None = field(default=None, repr=False, compare=False)
    series: object = field(default=None, repr=False, compare=False)


@dataclass(slots=True)
class Turn:
    """One run as history. `status` is "completed" or "closed", or for the last run as in `SessionInfo`.

    One that `brings_outcomes` was begun by the end of a background call, so its `input` is a note and no user's words.
    """

    input: str
    output: Any
    messages: list[Message]
    run_id: str = ""
    agent_id: str = ""
    status: str = "completed"
    brings_outcomes: bool = field(default=False, metadata={"exclude": True})

    def __getitem__(self, key: str) -> Any:
        # Memories may treat stored turns like the {"input", "output"} ones that they write themselves.
        return getattr(self, key)

    def get(self, key: str, default: Any = None) -> Any:
        return getattr(self, key, default)


def well_formed(messages: Iterable[Message]) -> list[Message]:
    """Put each call's result right after its message, in call order; fill gaps and drop orphans."""
    repaired: list[Message] = []
    open_slots: dict[str, int] = {}
    gaps: list[tuple[int, str]] = []
    for message in messages:
        if message.role == "tool":
            if slot := open_slots.pop(message.call_id, None):
                repaired[slot] = message
            continue
        repaired.append(message)
        for call in message.tool_calls:
            if call.id in open_slots:
                gaps.append((open_slots[call.id], call.id))
            open_slots[call.id] = len(repaired)
            repaired.append(message)  # holds the place until the result is found
    for call_id, slot in open_slots.items():
        gaps.append((slot, call_id))
    for slot, call_id in gaps:
        repaired[slot] = Message("tool", NO_RESULT, call_id=call_id, is_error=True)
    return repaired


def unsaid(answer: str, streamed: str) -> str:
    """What a listener still needs, in order to end with the answer."""
    if not answer or answer.strip() == streamed.strip():
        return ""
    return answer.removeprefix(streamed) if answer.startswith(streamed) else f"\n\n{answer}"
