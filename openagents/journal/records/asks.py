"""The records of what a model was shown, and of what it replied."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from openagents.journal.records.base import Announcement, Entry, Finish
from openagents.journal.records.turns import Sample
from openagents.messages import Attachment, Message, Reply, ToolSpec, Usage

UNFINISHED = ("failed", "cancelled")
FIRST = -1


@dataclass(kw_only=True, repr=False, eq=False)
class Inject(Finish):
    """What the memories chose.

    In `history`, stored turns are ranges, so that a journal grows linearly.
    """

    kind = "inject"
    view: dict[str, Any]
    history: list[Any] | None = None
    note: str = ""


@dataclass(kw_only=True, repr=False, eq=False)
class Sent(Entry):
    """In a run of `evaluate`, a request of the ask `ask_key`, and the `sample` by which its tokens were estimated."""

    kind = "sent"
    ask_key: str
    digest: str
    sample: Sample | None = None


@dataclass(kw_only=True, repr=False, eq=False)
class Partial(Entry):
    """Text that was streamed before the ask `ask_key` was interrupted. Records before format 3 name no ask."""

    kind = "partial"
    text: str
    ask_key: str = "/interrupted"

    @property
    def span(self) -> str:
        return self.ask_key


@dataclass
class TurnsRead:
    """Earlier turns, by their indexes in the transcript. The hooks' `memos` have some of them in a shorter form."""

    ranges: list[list[int]]
    memos: Sequence[str] = ()
    has_notes: bool = True


@dataclass(kw_only=True)
class Outline:
    """A request, by where its messages are stored already. `at` is when it was sent, and `number` gives the order.

    Attributes:
        sources: Of an ordinary request, which has no `pieces`. Either the positions of an ask and of results: it has
            that ask's request, settings and `taken_out`, its reply and those results. Or `[FIRST, start, stop]`: it has
            the instructions, that range of earlier turns, and the run's input.
        pieces: Each is `[source, position, start, stop]`, for a range of the "instructions", of the `turns`, or of what
            the record at that position has "said" or "sent". Position -1 is its own record. `["new"]` is the next of
            `written`. So is `["edit", source, position, index, head, tail, has_files]`, with that many characters from
            each end of another message, and perhaps its attachments.
        known: How many messages it has in common with the request of its first piece. `checksum` covers the others.
            In an ordinary request, it says that this one and those that extend it were watched for changes in place.
        taken_out: How many messages at the end were not sent, but are those that compaction dropped or cut.
        schema_at: The position of the record whose `output_schema` it has.
        is_apart: Whether it had messages of its own, and not the conversation.
        is_folded: Whether some tools were deferred, so that calls of them were shown in another form.
        is_private: As `Ask.private`.
        gaps: The reasons why it is not all that the provider got.
        error: Why it has no reply.
    """

    number: int
    at: float
    ms: float = 0
    sources: Sequence[int] = ()
    pieces: Sequence[list[Any]] = ()
    written: Sequence[dict[str, Any]] = ()
    turns: TurnsRead | None = None
    known: int = 0
    checksum: int = 0
    taken_out: int = 0
    unread_turns: int = 0
    output_schema: dict[str, Any] | None = None
    schema_at: int = 0
    options: dict[str, Any] | None = None
    is_apart: bool = False
    is_folded: bool = False
    is_private: bool = False
    gaps: Sequence[str] = ()
    error: str = ""
    status: int | None = None

    @classmethod
    def of_ordinary(cls, ordinary: list[int], at: float, ms: float = 0) -> "Outline":
        return cls(number=ordinary[0], at=round(at, 4), ms=ms, sources=ordinary[1:])

    @property
    def can_be_extended(self) -> bool:
        """Whether an ordinary request may name this one."""
        return not (self.gaps or self.options or self.is_apart or self.is_folded)


@dataclass(kw_only=True, repr=False, eq=False)
class Requested(Entry):
    """What a record keeps of its request.

    `instructions_id` and `tools_id` name what that had. Only the first record with an id spells it out.
    `ordinary` stands for an outline that needs only its `number` and `sources`, since the record has its times.
    """

    provider: str
    model: str | None
    vendor: str = ""
    ms: float
    outline: Outline | None = None
    ordinary: list[int] | None = None
    instructions_id: str = ""
    tools_id: str = ""
    instructions: str = ""
    tools: list[ToolSpec] = field(default_factory=list)

    @property
    def full_outline(self) -> Outline | None:
        return Outline.of_ordinary(self.ordinary, self.at - self.ms / 1000, self.ms) if self.ordinary else self.outline

    @property
    def spelled_out(self) -> dict[str, Any]:
        spelled: dict[str, Any] = {self.instructions_id: self.instructions} if self.instructions else {}
        if self.tools:
            spelled[self.tools_id] = self.tools
        return spelled


@dataclass(kw_only=True, repr=False, eq=False)
class Unanswered(Requested):
    """A request of the ask `ask_key` that failed or was cancelled, and was not billed."""

    kind = "unanswered"
    ask_key: str

    @property
    def span(self) -> str:
        return self.ask_key


@dataclass(kw_only=True, repr=False, eq=False)
class Spent(Requested):
    """A reply that was paid for, but is not the outcome of the ask `ask_key`: an invalid answer, say.

    With a `finish_reason` in `UNFINISHED`, it is a request that was billed and gave no reply.
    """

    kind = "spent"
    ask_key: str
    usage: Usage
    finish_reason: str

    @property
    def span(self) -> str:
        return self.ask_key

    def as_spent(self) -> "Spent":
        """Its cost, without its request."""
        return replace(self, outline=None, ordinary=None, instructions_id="", tools_id="", instructions="", tools=[])

    def event(self) -> Announcement | None:
        if self.finish_reason in UNFINISHED:
            return None
        return _completed(self, Reply(), self.usage, self.finish_reason)


@dataclass(kw_only=True, repr=False, eq=False)
class Ask(Finish, Requested):
    """A model's reply, whose usage includes that of the ask's `Spent` replies; `own_usage` then does not.

    `offered` names the request's tools, if the model called another. `private` keeps the text from
    observers, since a hook has yet to see it. `spoken` says that it was streamed as the answer.
    `folded` names the tools that hooks left in the request, if the model was offered others in their place.
    `edited` has the deferred ones among them that hooks changed.
    """

    kind = "ask"
    reply: Reply
    kept: bool = False
    prompt: Sequence[Message] = ()
    schemas: dict[str, Any] | None = None  # of the tools that it calls, if they are the pattern's own
    own_usage: Usage | None = None
    offered: list[str] | None = None
    folded: list[str] | None = None
    edited: Sequence[ToolSpec] = ()
    private: bool = False
    spoken: bool = False
    asks_of_hooks: int = 0  # a replay skips the hooks, but these still count towards `max_model_calls`
    sample: Sample | None = None

    @property
    def paid(self) -> Usage:
        """What this record adds to the run's usage."""
        return self.own_usage or self.reply.usage

    def files(self) -> Sequence[Attachment]:
        return self.reply.attachments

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

    def event(self) -> Announcement:
        shown = Reply(tool_calls=self.reply.tool_calls) if self.private else self.reply
        name, data = _completed(self, shown, self.paid, self.reply.finish_reason)
        if self.spoken and shown.reasoning:
            data["reasoning"] = shown.reasoning
        return name, data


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
