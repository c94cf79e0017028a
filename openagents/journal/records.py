"""A type for each kind of record. A record's JSON has the fields that differ from their defaults.

Records are never rewritten. A reader ignores fields that it does not know, and refuses a newer `format`.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, TypeVar

from openagents.errors import Outcome
from openagents.events import EventData, EventName
from openagents.journal.values import as_text
from openagents.messages import Approver, Attachment, Message, Reply, StandingCalls, ToolCall, ToolSpec, Turn, Usage

FORMAT = 3
CIPHERTEXT = "encrypted"  # the first field of what an encrypting store keeps
ENCRYPTED_PREFIX = f'{{"{CIPHERTEXT}": "'
MAX_BRIEFINGS = 16
MAX_TOLD = 50
"""Calls of rewound turns that the model is told of."""
# Stored keys hash an effect's label, so these must never change.
LABELS = {
    "model": "a model call",
    "memory": "the memory",
    "tool": 'the tool "{}"',
    "agent": 'the agent "{}"',
    "once": 'once("{}")',
    "handoff": 'the handoff to "{}"',
    "undo": "the undoing",
}

CLOSING_KEY = "/undo"  # that of the undoing which closes a run

Announcement = tuple[EventName, EventData]


@dataclass
class Sample:
    """What a conversation's answers have shown of its servers.

    Attributes:
        size: The bytes of the latest request that was sized and counted, and `tokens` its server's count.
        largest: By a digest of the model, the tokens of the largest request that it has answered.
    """

    size: int
    tokens: int
    largest: dict[str, int] = field(default_factory=dict)


@dataclass
class Kept:
    """A stored turn as a compaction left it."""

    number: int
    turn: Turn
    note: str = ""


@dataclass
class Doubt:
    """A call that started and whose outcome was not learned.

    It is in one of three states: open, which is to be in doubt; settled, with an `answer`; or idempotent, with a
    `key_seed`.

    Attributes:
        asked_as: Stands for its tool and arguments before a hook or an approver changed them.
        key_seed: What an idempotent call's key is made of. Such a call is not in doubt, but lends that to an equal one.
        answer: The `result` or `error` that it was settled with. It is then kept until the model has been told.
        is_screened: Whether hooks have seen that answer already.
        can_reconcile: Whether its tool had a `reconcile` when it was made.
        undoes: The id of the call that it was to take back.
        asked: As in `Start`.
    """

    call: ToolCall
    asked_as: str = ""
    key_seed: str = ""
    answer: dict[str, Any] | None = None
    is_screened: bool = False
    can_reconcile: bool = False
    undoes: str = ""
    asked: dict[str, Any] | None = None

    @property
    def is_open(self) -> bool:
        return not (self.key_seed or self.answer)


def parent_keys(key: str) -> Iterator[str]:
    """The keys above this one, nearest first."""
    while key := key.rpartition("/")[0]:
        yield key


def asked_as(key: str) -> str:
    """The part of an effect's key that hashes its label and arguments."""
    return key.rpartition("/")[2].rpartition(".")[0]


@dataclass(kw_only=True)
class Entry:
    """What a `Record` holds. `resumed` marks the first one of each attempt after the first."""

    kind: ClassVar[str]
    durable: ClassVar[bool] = False  # something follows that cannot be taken back, so it must survive a power cut
    opens_span: ClassVar[bool] = False  # the events of the effects below its key nest under its own
    at: float = 0
    position: int = 0
    resumed: bool = False

    @property
    def is_outermost(self) -> bool:
        """False for what happens inside a tool, a memory or a sub-agent."""
        return not getattr(self, "owner", "") and getattr(self, "key", "").count("/") < 2

    @property
    def is_closing(self) -> bool:
        """Whether it shows that the run will not go on."""
        return False

    @property
    def span(self) -> str:
        """The key of the effect or the agent that its event belongs to. The run's own is empty."""
        return getattr(self, "key", "")

    def event(self) -> Announcement | None:
        """What observers are told once it is stored, whether they watch the run or read its journal."""
        return None


@dataclass(kw_only=True)
class Boundary(Entry):
    """Hands on from turn to turn what the session needs. `state_turn` and `memo_turns` say where the latest are.

    `doubts` is written only where they have changed, and `doubts_turn` is the turn whose last record has them.
    `user_keys` are the keys of `metadata` that a server's `authenticate` gave for the session's user.
    A run that is addressed to an agent in `handed_on_by` goes to `holder`. `dropped` has the ranges of
    `Record.turn` that rewinds took out, in order. Their calls are in `standing` or `undone` until the model has been
    told of them.
    """

    format: int
    state_turn: int | None
    memo_turns: dict[str, int] | None = None  # by hook
    sample: Sample | None = None
    metadata: dict[str, str] | None = None
    holder: str = ""
    handed_on_by: Sequence[str] = ()
    dropped: Sequence[Sequence[int]] = ()
    standing: Sequence[ToolCall] = ()
    undone: Sequence[ToolCall] = ()
    briefings: Sequence[str] = ()  # the ids of the latest instructions and tools that an ask's record spells out
    session_nonce: str = ""  # tells the session from any other that has had its id
    user_keys: Sequence[str] = ()
    by_operator: bool = False  # a server's operator began the session, which is then no user's
    doubts_turn: int | None = None
    doubts: list[Doubt] | None = None

    def turns_before(self, stored_turn: int) -> int:
        return stored_turn - sum(stop - start for start, stop in self.dropped)

    def stored_turns(self, indexes: Iterable[int]) -> list[int]:
        """The `Record.turn` of each of these turns of the transcript."""
        turns = [*indexes]
        for start, stop in self.dropped:
            turns = [turn if turn < start else turn + stop - start for turn in turns]
        return turns

    def hand_to(self, handoff: "Handoff") -> None:
        self.holder = handoff.agent_id
        self.handed_on_by = sorted({*self.handed_on_by, handoff.from_agent})

    def handed_on(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Boundary.__annotations__ if name != "doubts"}

    def keep_doubts(self, doubts: list[Doubt], turn: int) -> None:
        self.doubts = doubts
        self.doubts_turn = turn if doubts else None


@dataclass(kw_only=True)
class Begin(Boundary):
    """A run's start, with its message.

    `nonce` makes call ids and idempotency keys unique, even if a run id is used again elsewhere.

    `addressed` is the agent that the caller named, if the session had been handed to another.
    `input_hash` stands for the message and history that the caller gave, if `on_input` changed them.
    """

    kind = "begin"
    agent_id: str
    pattern: str
    nonce: str
    message: Message
    result_chars: int
    sessionless: bool = False
    history: Sequence[Message] = ()
    output_schema: dict[str, Any] | None = None
    addressed: str = ""
    limits: dict[str, Any] | None = None
    tools: Sequence[ToolSpec] = ()
    with_deps: bool = False
    with_llm: bool = False
    started: bool = False
    atomic: bool = False
    input_hash: str = ""


@dataclass(kw_only=True)
class End(Boundary):
    """All that later turns need, so they never read the rest of the run.

    `note` went with the input to the model, and `input_fault` says why a server would not take the input.
    """

    kind = "end"
    durable = True
    status: Literal["completed", "closed"]
    agent_id: str
    input: str
    output: Any
    messages: list[Message]
    usage: Usage
    note: str = ""
    input_fault: str = ""

    @property
    def is_closing(self) -> bool:
        return self.status == "closed"


@dataclass(kw_only=True)
class Memo(Entry):
    """A hook's own state, which replaces its memo before.

    Attributes:
        owner: The key of the sub-agent whose conversation it is.
        first_turn: The hook needs no stored turn before this one but those in `turns`, and those only in that form.
        spared_for: Stands for the hook's code and the model that this is true of. Earlier formats name none.
    """

    kind = "memo"
    format: int
    hook: str
    owner: str = ""
    value: dict[str, Any] = field(default_factory=dict)
    first_turn: int = 0
    turns: Sequence[Kept] = ()
    spared_for: str = ""


@dataclass(kw_only=True)
class Oversized(Entry):
    """The run's input is too large to send. Unless a reply follows, later turns show a note in its place."""

    kind = "oversized"


@dataclass(kw_only=True)
class Rewind(Boundary):
    """Drops the latest turns. It has a `Record.turn` of its own, and says what the session is now.

    `is_fork` says that the turns before it are copies of another session's.
    """

    kind = "rewind"
    durable = True
    is_fork: bool = False
    turns: int
    status: Literal["completed", "closed"]
    run_id: str
    agent_id: str


@dataclass(kw_only=True)
class Amendment(Entry):
    """What is said of a session or of an earlier call. It leaves the run's status as it was."""

    durable = True
    format: int

    @property
    def is_by_run(self) -> bool:
        """Whether the run itself wrote it, so that its event is among the run's."""
        return False


@dataclass(kw_only=True)
class Settlement(Amendment):
    """What really happened to a call in doubt. `answer` has its `result` or its `error`.

    What a `reconcile` found is stored as hooks left it, and `is_screened`. `unscreened` is as in `Result`,
    and `asked` as in `Start`.
    """

    kind = "settle"
    call: ToolCall
    answer: dict[str, Any]
    by: str = ""
    asked: dict[str, Any] | None = None
    is_screened: bool = False
    unscreened: dict[str, Any] | None = None

    @property
    def is_by_run(self) -> bool:
        return self.is_screened

    def event(self) -> Announcement:
        data: EventData = {"call_id": self.call.id, "tool": self.call.tool, "params": self.call.params, "by": self.by}
        return "doubt.settled", data | {"outcome": "failed" if "error" in self.answer else "succeeded"}


@dataclass(kw_only=True)
class Reconciled(Amendment):
    """A tool's `reconcile` was asked about a call. If it could tell, a `Result` or a `Settlement` follows."""

    kind = "reconcile"
    durable = False
    call: ToolCall
    outcome: Outcome
    error: str = ""  # why it could not tell
    ms: float = 0

    @property
    def is_by_run(self) -> bool:
        return True

    def event(self) -> Announcement:
        data: EventData = {"call_id": self.call.id, "tool": self.call.tool, "params": self.call.params}
        data |= {"outcome": self.outcome, "duration_ms": self.ms}
        if self.error:
            data["error"] = self.error
        return "tool.reconciled", data


@dataclass(kw_only=True)
class Saved(Entry):
    """What the call with the key `call_key` put by for its `reconcile` and its `undo`, before it acted."""

    kind = "saved"
    durable = True
    call_key: str
    value: Any
    no_undo: str = ""  # why this call cannot be undone, although its tool has an undo


@dataclass(kw_only=True)
class Closing(Entry):
    """The run is being closed, which needs its tools. Whoever opens it next finishes that, and runs no pattern.

    Attributes:
        undo: Whether its calls are to be undone. Those of an atomic run are in any case.
        by_user: Whether a server's user asked for that, who may undo only what they may approve.
        by: Who asked, if that is known.
        rewind_to: The index of the first turn to drop afterwards. `undo` then covers all of those turns.
    """

    kind = "closing"
    durable = True
    format: int
    undo: bool = False
    by_user: bool = False
    by: str = ""
    rewind_to: int | None = None

    @property
    def is_closing(self) -> bool:
        return True


@dataclass(kw_only=True)
class Metadata(Amendment):
    """All of the session's metadata from here on."""

    kind = "metadata"
    metadata: dict[str, str]


@dataclass(kw_only=True)
class Snapshot(Entry):
    """The whole state, if the run changed it."""

    kind = "state"
    snapshot: dict[str, Any]


@dataclass(kw_only=True)
class Steer(Entry):
    """A user's message that joined the run before the ask `ask_key`."""

    kind = "steer"
    durable = True
    format: int
    id: str
    text: str
    ask_key: str = ""

    def event(self) -> Announcement:
        return "run.steered", {"text": self.text}


@dataclass(kw_only=True)
class Recovery(Entry):
    """`recover` took the run over. These are counted, so that a run that kills its process is given up."""

    kind = "recovery"
    durable = True
    format: int


@dataclass(kw_only=True)
class Sent(Entry):
    """In a run of `evaluate`, a request of the ask `ask_key`, and the `sample` by which its tokens were estimated."""

    kind = "sent"
    ask_key: str
    digest: str
    sample: Sample | None = None


@dataclass(kw_only=True)
class Partial(Entry):
    """Text that was streamed before its ask was interrupted."""

    kind = "partial"
    text: str


@dataclass(kw_only=True)
class Void(Entry):
    """Takes back an effect's failure or cut reply, or a start that did not happen, so that a resume tries again."""

    kind = "void"
    key: str
    start: bool = False


@dataclass(kw_only=True)
class Decision(Entry):
    """The decision on a pending call.

    `params` replace the model's. `answer` has the `result` or the `error` that the call ends with, unrun.

    `ends` has the ids of the calls in doubt that it lets be repeated. It is `implied` if their settlement made it.
    """

    kind = "decision"
    durable = True
    call_id: str
    tool: str
    approved: bool
    reason: str
    by: str = ""
    params: dict[str, Any] | None = None
    answer: dict[str, Any] | None = None
    ends: Sequence[str] = ()
    implied: bool = False

    @property
    def is_denial(self) -> bool:
        return not (self.approved or self.answer)

    @property
    def is_yes(self) -> bool:
        """Whether it approves the call just as it was shown."""
        return self.approved and self.params is None and not self.answer

    @property
    def verdict(self) -> str:
        if self.answer:
            return "answered"
        if not self.approved:
            return "denied"
        return "approved" if self.params is None else "approved with changes"

    def event(self) -> Announcement:
        data: EventData = {"call_id": self.call_id, "tool": self.tool, "approved": self.approved, "reason": self.reason}
        if self.by:
            data["by"] = self.by
        if self.params is not None:
            data["params"] = self.params
        return "approval.decided", data


@dataclass(kw_only=True)
class Spent(Entry):
    """A reply that was paid for, but is not the outcome of the ask `ask_key`: an invalid answer, say."""

    kind = "spent"
    ask_key: str
    provider: str
    model: str | None
    usage: Usage
    finish_reason: str
    ms: float
    vendor: str = ""

    @property
    def span(self) -> str:
        return self.ask_key

    def event(self) -> Announcement:
        return _completed(self, Reply(), self.usage, self.finish_reason)


@dataclass(kw_only=True)
class Part(Entry):
    """A record of an effect. `key` is a path below its parent's; `forked` says that another task asked for it."""

    key: str = ""
    label: str = ""
    forked: bool = False

    @property
    def subject(self) -> tuple[str, str]:
        """The kind of effect, as a key of `LABELS`, and its name."""
        for kind, form in LABELS.items():
            before, _, after = form.partition("{}")
            if self.label.startswith(before):
                return kind, self.label.removeprefix(before).removesuffix(after)
        return "effect", self.label


@dataclass(kw_only=True)
class Pending(Part):
    """A call that needs a decision.

    `call` is what the approver sees, and `given` its arguments before validation.

    `repeats` has the ids of the calls in doubt that it may repeat, and `equals` those with the same arguments.
    `only_repeats` says that it would need no decision otherwise. Records before format 3 name no `approver`.
    """

    kind = "pending"
    durable = True
    call: ToolCall
    given: dict[str, Any]
    order: int
    agent_id: str = ""
    external: bool = False
    approver: Approver | None = None
    reason: str | None = None
    repeats: Sequence[str] = ()
    equals: Sequence[str] = ()
    only_repeats: bool = False

    def shown(self) -> ToolCall:
        approver = self.approver or ("user" if self.external else "operator")
        return replace(
            self.call,
            agent_id=self.agent_id,
            external=self.external,
            approver=approver,
            reason=self.reason,
            repeats=tuple(self.repeats),
        )

    def event(self) -> Announcement:
        data: EventData = {"call_id": self.call.id, "tool": self.call.tool, "params": self.call.params}
        data["approver"] = self.shown().approver
        if self.external:
            data["external"] = True
        if self.reason:
            data["reason"] = self.reason
        return "approval.requested", data


@dataclass(kw_only=True)
class Start(Part):
    """A tool is about to run."""

    kind = "start"
    durable = True
    opens_span = True
    call: ToolCall
    idempotent: bool | None = None  # as the tool was then. Older records may not say
    read_only: bool = False
    reruns: bool = False  # the pattern's own code answers it, and runs again in every replay
    lent_seed: str = ""  # what its idempotency key is made of, if it has that of an earlier call
    can_reconcile: bool = False
    undoes: str = ""  # the id of the call that it takes back
    asked: dict[str, Any] | None = None  # its arguments before a hook changed them, perhaps by adding a secret
    defaults: dict[str, Any] | None = None  # those that it ran with, for its reconcile and its undo

    def event(self) -> Announcement:
        names: EventData = {"call_id": self.call.id, "tool": self.call.tool}
        if self.undoes:
            names["undoes"] = self.undoes
        return "tool.started", {**names, "params": self.call.params, "idempotent": bool(self.idempotent)}


@dataclass(kw_only=True)
class SubAgent(Part):
    """A sub-agent's start."""

    kind = "agent"
    opens_span = True
    agent_id: str
    input: str
    is_peer: bool | None = None  # named by its id in the config, and not given as an object. Older records do not say

    def event(self) -> Announcement:
        return "run.started", {"input": self.input, "resumed": False}


@dataclass(kw_only=True)
class SubAgentStop(Entry):
    """The sub-agent `key` ended an attempt without an answer. It is kept for events, and a replay ignores it."""

    kind = "agent_stop"
    key: str
    cause: Literal["paused", "failed", "cancelled"]
    error: str = ""
    error_type: str = ""


@dataclass(kw_only=True)
class Undoing(Part):
    """The calls below the key `below` that came before this record are to be undone. Their undos nest under it."""

    kind = "undoing"
    opens_span = True
    durable = True
    below: str = ""
    by: str = ""

    def event(self) -> Announcement:
        data: EventData = {"by": self.by} if self.by else {}
        return "undo.started", data


@dataclass(kw_only=True)
class Cancelled(Part):
    """The pattern cancelled the effect after `ms`, and went on."""

    kind = "cancelled"
    ms: float


@dataclass(kw_only=True)
class Finish(Part):
    """The outcome of an effect, which a replay serves. `state` has the keys that were set and removed."""

    ms: float = 0
    state: dict[str, Any] | None = None


@dataclass(kw_only=True)
class Inject(Finish):
    """What the memories chose.

    In `history`, stored turns are ranges, so that a journal grows linearly.
    """

    kind = "inject"
    view: dict[str, Any]
    history: list[Any] | None = None
    note: str = ""


@dataclass(kw_only=True)
class Ask(Finish):
    """A model's reply, whose usage includes that of the ask's `Spent` replies; `own_usage` then does not.

    `offered` names the request's tools, if the model called another. `private` keeps the text from
    observers, since a hook has yet to see it. `spoken` says that it was streamed as the answer.
    `folded` names the tools that hooks left in the request, if the model was offered others in their place.
    `instructions_id` and `tools_id` name what the request had. Only the first ask with an id spells it out.
    """

    kind = "ask"
    reply: Reply
    provider: str
    model: str | None
    vendor: str = ""
    kept: bool = False
    prompt: Sequence[Message] = ()
    schemas: dict[str, Any] | None = None  # of the tools that it calls, if they are the pattern's own
    own_usage: Usage | None = None
    offered: list[str] | None = None
    folded: list[str] | None = None
    private: bool = False
    spoken: bool = False
    asks_of_hooks: int = 0  # a replay skips the hooks, but these still count towards `max_model_calls`
    sample: Sample | None = None
    instructions_id: str = ""
    tools_id: str = ""
    instructions: str = ""
    tools: list[ToolSpec] = field(default_factory=list)

    @property
    def paid(self) -> Usage:
        """What this record adds to the run's usage."""
        return self.own_usage or self.reply.usage

    def as_spent(self) -> Spent:
        """Its cost, without its words."""
        return Spent(
            ask_key=self.key,
            provider=self.provider,
            model=self.model,
            vendor=self.vendor,
            usage=self.paid,
            finish_reason=self.reply.finish_reason,
            ms=self.ms,
        )

    @property
    def spelled_out(self) -> list[str]:
        return [self.instructions_id] * bool(self.instructions) + [self.tools_id] * bool(self.tools)

    def event(self) -> Announcement:
        shown = Reply(tool_calls=self.reply.tool_calls) if self.private else self.reply
        return _completed(self, shown, self.paid, self.reply.finish_reason)


def _completed(entry: Ask | Spent, shown: Reply, usage: Usage, finish_reason: str) -> Announcement:
    return "model.completed", {
        "provider": entry.provider,
        "model": entry.model or "",
        "vendor": entry.vendor,
        "text": shown.text,
        "tool_calls": shown.tool_calls,
        "usage": usage,
        "finish_reason": finish_reason,
        "duration_ms": entry.ms,
    }


@dataclass(kw_only=True)
class Result(Finish):
    """How a call ended. `finished` says that the tool itself returned or raised.

    `shown` is what the model reads, if that is not `result`. `repeats` is how many times in a row the call
    has ended so, once that is often enough to tell the model. `view` is what it changed in `memory_view`.
    `unscreened` has the `result` as the tool gave it, only if hooks changed that and the tool's undo takes it.
    """

    kind = "result"
    call: ToolCall
    result: Any
    error: str | None
    outcome: Outcome = "succeeded"
    error_type: str = "ToolError"
    attachments: Sequence[Attachment] = ()
    finished: bool = False
    shown: str | None = None
    repeats: int = 0
    edited: bool = False
    view: dict[str, Any] | None = None
    unscreened: dict[str, Any] | None = None

    @property
    def text(self) -> str:
        return self.error if self.error is not None else self.shown or as_text(self.result)

    def message(self, max_chars: int) -> Message:
        text = self.text
        if len(text) > max_chars:
            text = f"{text[:max_chars]}\n[truncated: {len(text) - max_chars} of {len(text)} characters are not shown]"
        if self.edited:
            text = f"[The approver changed the arguments to {as_text(self.call.params)}.]\n{text}"
        if self.repeats:
            text += f"\n[You have made this same call {self.repeats} times in a row, with the same result each time.]"
        return Message("tool", text, (), [*self.attachments], self.call.id, self.error is not None)

    def event(self) -> Announcement:
        data: EventData = {"call_id": self.call.id, "tool": self.call.tool, "duration_ms": self.ms}
        if self.error is None:
            return "tool.completed", data | {"result": self.result}
        return "tool.failed", data | {"error": self.error, "error_type": self.error_type, "outcome": self.outcome}


@dataclass(kw_only=True)
class Handoff(Finish):
    """Another agent took the run.

    `owner` is the key of the sub-agent that was handed on, if it was not the run itself.
    """

    kind = "handoff"
    format: int
    from_agent: str
    agent_id: str
    owner: str = ""

    @property
    def span(self) -> str:
        return self.owner

    def event(self) -> Announcement:
        return "run.handed_off", {"from_agent": self.from_agent, "to_agent": self.agent_id}


@dataclass(kw_only=True)
class UndoReport(Finish):
    """How an `Undoing` ended. `note` is for the model, and the rest is as in `StandingCalls`."""

    kind = "undone"
    standing: Sequence[ToolCall] = ()
    undone: Sequence[ToolCall] = ()
    reasons: dict[str, str] = field(default_factory=dict)
    note: str = ""

    def calls(self) -> StandingCalls:
        return StandingCalls(self.standing, self.undone, self.reasons)

    def event(self) -> Announcement:
        data: EventData = {"undone": [*self.undone], "calls": [*self.standing], "reasons": {**self.reasons}}
        return "undo.completed", data | {"duration_ms": self.ms}


def as_told(call: ToolCall, asked: dict[str, Any] | None) -> ToolCall:
    """The call as the model may be told of it: without what a hook put in its arguments."""
    return call if asked is None else replace(call, params=asked)


def sentence_on(lead: str, calls: Sequence[ToolCall]) -> str:
    """With a space before it, or empty if there are no calls."""
    listing = ", ".join(f"{call.tool}({as_text(call.params):.300})" for call in calls)
    return listing and f" {lead}: {listing}."


@dataclass(kw_only=True)
class Once(Finish):
    """A value from `context.once`."""

    kind = "once"
    value: Any


@dataclass(kw_only=True)
class Answer(Finish):
    """A sub-agent's output. `private` is as in `Ask`."""

    kind = "answer"
    output: Any
    private: bool = False


@dataclass(kw_only=True)
class Failure(Finish):
    """An exception that the pattern survived: its classes from the nearest up, its arguments and its attributes.

    `typed_fields` has those that JSON would change, such as a set or a date, each with the name of its type.
    """

    kind = "failure"
    types: list[str]
    args: list[Any]
    fields: dict[str, Any]
    message: str
    typed_fields: dict[str, Any] | None = None


@dataclass(kw_only=True)
class Stop(Entry):
    """Why an attempt ended early. A crash leaves none. `failure` lets another process raise the error."""

    kind = "stop"
    error: str
    error_type: str
    cancelled: bool = False
    input_fault: str = ""  # before format 3, which has `Oversized`
    shutdown: bool = False
    to_close: bool = False  # it was cancelled by a stop, so its closing comes next
    failure: Failure | None = None


P = TypeVar("P", bound=Part)


@dataclass(slots=True)
class Effect:
    """An ask, a tool call, a sub-agent, a `once` or the memory's choice, with its records so far."""

    key: str
    label: str
    forked: bool
    order: int = 0
    parts: dict[type[Part], Any] = field(default_factory=dict)
    outcome: Finish | None = None
    arguments: Any = None  # what its key hashes, kept only if a replay did not expect it

    def get(self, kind: type[P]) -> P | None:
        return self.parts.get(kind)

    def add(self, part: Part) -> None:
        self.parts[type(part)] = part
        if isinstance(part, Finish):
            self.outcome = part

    @property
    def position(self) -> int:
        return int(next(iter(self.parts.values())).position)
