"""The records that begin, steer and end a turn, and what one turn hands on to the next."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, Literal

from openagents.events import EventData
from openagents.journal.records.base import Amendment, Announcement, Entry, Failure, Finish
from openagents.messages import Attachment, Message, ToolCall, ToolSpec, Turn, Usage


def _joined_mark(run_id: str) -> int:
    """Its bits in a Bloom filter of 512."""
    hashed = int.from_bytes(blake2b(run_id.encode(errors="surrogatepass"), digest_size=4).digest())
    return sum({1 << (hashed >> shift) % 512 for shift in (0, 9, 18)})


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
        launch: The id of the `Launch` whose run made it, if it was made in the background.
    """

    call: ToolCall
    asked_as: str = ""
    key_seed: str = ""
    answer: dict[str, Any] | None = None
    is_screened: bool = False
    can_reconcile: bool = False
    undoes: str = ""
    asked: dict[str, Any] | None = None
    launch: str = ""

    @property
    def is_open(self) -> bool:
        return not (self.key_seed or self.answer)


@dataclass
class Parent:
    """The session for which a run makes a call in the background. `launch` is the id of its `Launch` there."""

    session_id: str
    launch: str


@dataclass(kw_only=True, repr=False, eq=False)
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
    half_undone: Sequence[str] = ()  # the ids of those `standing` whose undos were tried
    briefings: Sequence[str] = ()  # the ids of the latest instructions and tools that an ask's record spells out
    session_nonce: str = ""  # tells the session from any other that has had its id
    user_keys: Sequence[str] = ()
    by_operator: bool = False  # a server's operator began the session, which is then no user's
    parent: Parent | None = None  # if the session is a background call's
    always: Sequence[str] = ()  # the tools that need no more approval, as `Pending.grant` names them
    launches: Sequence[str] = ()  # the ids of the background calls whose outcomes the model has yet to be told
    joined_marks: int = 0  # the `_joined_mark` of each message that joined a waiting run, so few others need a search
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

    def inbox_of(self, session_id: str) -> str:
        """The session whose events its runs take, given its own id."""
        return self.parent.session_id if self.parent else session_id

    def may_have_joined(self, run_id: str) -> bool:
        """If so, only the session's `Steer` records can tell whether a message that was sent with this id has."""
        return bool(self.joined_marks) and not _joined_mark(run_id) & ~self.joined_marks

    def hand_to(self, handoff: "Handoff") -> None:
        self.holder = handoff.agent_id
        self.handed_on_by = sorted({*self.handed_on_by, handoff.from_agent})

    def handed_on(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Boundary.__annotations__ if name != "doubts"}

    def keep_doubts(self, doubts: list[Doubt], turn: int) -> None:
        self.doubts = doubts
        self.doubts_turn = turn if doubts else None


@dataclass(kw_only=True, repr=False, eq=False)
class Begin(Boundary):
    """A run's start, with its message.

    `nonce` makes call ids and idempotency keys unique, even if a run id is used again elsewhere.

    `addressed` is the agent that the caller named, if the session had been handed to another.
    `input_hash` stands for the message and history that the caller gave, if `on_input` changed them.
    `message_hash` stands for that message alone, if the history was changed.
    A background call's run has no pattern or memory, and only makes its `call`.
    One that `brings_outcomes` was begun by no user, to tell the model of background calls.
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
    has_agents_type: bool = False  # that schema is of the agent's `output_type`, which a deploy may change
    wants_text: bool = False  # its caller asked for `str`
    addressed: str = ""
    limits: dict[str, Any] | None = None
    tools: Sequence[ToolSpec] = ()
    with_deps: bool = False
    with_llm: bool = False
    started: bool = False
    atomic: bool = False
    input_hash: str = ""
    message_hash: str = ""
    call: ToolCall | None = None
    is_approved: bool = False  # its call was approved already, as a repeat
    brings_outcomes: bool = False

    def files(self) -> Sequence[Attachment]:
        return [file for message in [self.message, *self.history] for file in message.attachments]


@dataclass(kw_only=True, repr=False, eq=False)
class End(Boundary):
    """All that later turns need, so they never read the rest of the run, unless for the data of a file.

    `note` went with the input to the model, and `input_fault` says why a server would not take the input.
    `is_off_type` says that `on_output` replaced a typed answer with something of another type.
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
    brings_outcomes: bool = False
    is_off_type: bool = False

    @property
    def is_closing(self) -> bool:
        return self.status == "closed"


@dataclass(kw_only=True, repr=False, eq=False)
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


@dataclass(kw_only=True, repr=False, eq=False)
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

    def messages(self) -> list[Message]:
        return [message for kept in self.turns for message in kept.turn.messages]


@dataclass(kw_only=True, repr=False, eq=False)
class Oversized(Entry):
    """The run's input is too large to send. Unless a reply follows, later turns show a note in its place."""

    kind = "oversized"


@dataclass(kw_only=True, repr=False, eq=False)
class Metadata(Amendment):
    """All of the session's metadata from here on."""

    kind = "metadata"
    metadata: dict[str, str]


@dataclass(kw_only=True, repr=False, eq=False)
class Snapshot(Entry):
    """The whole state, if the run changed it."""

    kind = "state"
    snapshot: dict[str, Any]


@dataclass(kw_only=True, repr=False, eq=False)
class Steer(Entry):
    """A user's message that joined the run before the ask `ask_key`.

    One that `ends_waits` was sent as a new message while the run waited, and comes before the next ask. Its `id` is
    the run id that it was sent with, and `input_hash` stands for it as it was sent.
    """

    kind = "steer"
    durable = True
    format: int
    id: str
    text: str
    ask_key: str = ""
    attachments: Sequence[Attachment] = ()
    ends_waits: bool = False
    input_hash: str = ""

    def files(self) -> Sequence[Attachment]:
        return self.attachments

    def messages(self) -> list[Message]:
        return [Message("user", self.text, attachments=self.attachments or ())]

    def hand_on(self, boundary: Boundary) -> None:
        if self.ends_waits:
            boundary.joined_marks |= _joined_mark(self.id)

    def event(self) -> Announcement:
        data: EventData = {"text": self.text}
        if self.attachments:
            data["attachments"] = [*self.attachments]
        return "run.steered", data


@dataclass(kw_only=True, repr=False, eq=False)
class Recovery(Entry):
    """The run was woken or taken over. These are counted, so that a run that kills its process is given up."""

    kind = "recovery"
    durable = True
    format: int


@dataclass(kw_only=True, repr=False, eq=False)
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


@dataclass(kw_only=True, repr=False, eq=False)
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


@dataclass(kw_only=True, repr=False, eq=False)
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
