"""The messages that a journal holds, and how the pieces of an outline lead to them."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, Protocol
from zlib import crc32

from pydantic import ConfigDict, TypeAdapter

from openagents.attachments import all_inline
from openagents.config.folding import as_folded
from openagents.journal.reader import decoder
from openagents.journal.records import (
    FIRST,
    Ask,
    Begin,
    Delivery,
    Entry,
    Memo,
    Requested,
    Result,
    Steer,
    SubAgent,
    TurnsRead,
)
from openagents.journal.records.places import fill_in, mark_of
from openagents.journal.values import plain
from openagents.messages import Attachment, Message, ToolSpec

END_OF_NOTES = "\n[End of notes]\n\n"
DAMAGE = (LookupError, ValueError, TypeError, AttributeError, StopIteration)
MISSING = Message("user", "[This message could not be read.]")
WITHHELD = "[Not shown, since a hook reviews it.]"

SAID_IN: dict[type[Entry], Callable[[Any, Begin], list[Message]]] = {
    Begin: lambda entry, begin: [*entry.history, entry.message],
    Ask: lambda entry, begin: [*entry.prompt, entry.reply.as_message()],
    Result: lambda entry, begin: [entry.message(begin.result_chars)],
    SubAgent: lambda entry, begin: [Message("user", entry.input)],
    Steer: lambda entry, begin: entry.messages(),
    Delivery: lambda entry, begin: entry.messages(),
    Memo: lambda entry, begin: entry.messages(),
}


def with_note(messages: list[Message], note: str) -> list[Message]:
    if not (note and messages):
        return messages
    first, *rest = messages
    return [replace(first, text=f"{note}{END_OF_NOTES}{first.text}"), *rest]


def flattened(turns: Iterable[tuple[list[Message], str]], has_notes: bool) -> list[Message]:
    """Each turn is given as its messages and its note."""
    flat = []
    for messages, note in turns:
        flat += with_note(messages, note) if note and has_notes else messages
    return flat


def in_sent_form(messages: list[Message], offered: Sequence[ToolSpec] | None) -> list[Message]:
    """`offered` are the request's tools, if others are deferred."""
    inline = all_inline(messages)
    return inline if offered is None else as_folded(inline, {tool.name for tool in offered})


@cache
def _to_json() -> Callable[..., bytes]:
    kind: Any = list[Message] | None  # only a union takes a config
    return TypeAdapter(kind, config=ConfigDict(ser_json_inf_nan="constants")).serializer.to_json


def checksum(messages: list[Message]) -> int:
    """It leaves out defaults, so that a new field changes no stored one. No file is read for it."""
    messages = [_with_marks(message) if message.attachments else message for message in messages]
    try:
        data = _to_json()(messages, exclude_defaults=True, warnings=False)
    except ValueError:  # pydantic refuses a lone surrogate
        return crc32(json.dumps(messages, default=plain).encode())
    return crc32(data.replace(b',"attachments":[]', b"").replace(b',"tool_calls":[]', b""))


def _with_marks(message: Message) -> Message:
    files = [Attachment(file.media_type, f"#{mark_of(file)}", file.url, file.name) for file in message.attachments]
    return replace(message, attachments=files)


class EarlierTurns(Protocol):
    """What a run's outlines need from outside its own records. Each gives None if that cannot be had."""

    def briefing(self, briefing_id: str) -> Any:
        """The instructions, or the tools, that have this id."""

    def messages(self, turns: TurnsRead) -> list[Message] | None: ...

    def find_files(self, messages: list[Message]) -> None:
        """See to the data of those that are only named."""


class Assembler:
    """Reads a run's entries in order. Its lists share their messages, so a long run takes little memory.

    Attributes:
        sent: By its record's position, each request's messages, followed by those that compaction took out.
        stand_ins: By their `id`, what an observer is shown for the messages that may quote a draft.
        lacks_turns: Whether something that it needed of earlier turns could not be had.
    """

    def __init__(self, entries: Sequence[Entry], earlier: EarlierTurns) -> None:
        assert isinstance(entries[0], Begin)
        self.sent: dict[int, list[Message]] = {}
        self.stand_ins: dict[int, Message] = {}
        self.lacks_turns = False
        self._begin = entries[0]
        self._taken_out: dict[int, int] = {}
        self._entries = {entry.position: entry for entry in entries}
        self._earlier = earlier
        self._sources: dict[object, list[Message]] = {}
        self._briefings: dict[str, Any] = {}
        for entry in entries:
            if isinstance(entry, Requested):
                self._briefings |= entry.spelled_out

    def briefing(self, briefing_id: str) -> Any:
        if briefing_id and briefing_id not in self._briefings:
            self._briefings[briefing_id] = self._earlier.briefing(briefing_id)
            self.lacks_turns |= self._briefings[briefing_id] is None
        return self._briefings.get(briefing_id)

    def assemble(self, entry: Requested) -> list[Message]:
        assert entry.outline
        messages = self.sent[entry.position] = []
        self._taken_out[entry.position] = entry.outline.taken_out
        written = iter(entry.outline.written)
        for piece in entry.outline.pieces:
            match piece:
                case ["new"]:
                    messages.append(self._written(next(written)))
                    if entry.outline.is_private and messages[-1].role != "tool":
                        self.withhold(messages[-1])
                case ["edit", kind, position, index, head, tail, has_files]:
                    [source] = self._slice(entry, kind, position, index, index + 1)
                    messages.append(self._edited(entry, source, next(written), head, tail, has_files))
                case [kind, position, start, stop]:
                    messages += self._slice(entry, kind, entry.position if position < 0 else position, start, stop)
        return messages

    def grown(self, entry: Requested, sources: Sequence[int]) -> list[Message]:
        """The messages of an ordinary request."""
        gone = []
        if sources[0] == FIRST:
            _, start, stop = sources
            earlier = self._earlier.messages(TurnsRead([[start, stop]]))
            self.lacks_turns |= earlier is None
            messages = self._instructions(entry) if entry.instructions_id else []
            messages += all_inline([MISSING] if earlier is None else earlier)
            sources = [self._begin.position]
        else:
            before = self.sent[sources[0]]
            count = len(before) - self._taken_out[sources[0]]
            messages = before[:count]
            gone = before[count:]
        for position in sources:
            messages += self._source(entry, "said", position)
        messages += gone
        self._taken_out[entry.position] = len(gone)
        self.sent[entry.position] = messages
        return messages

    def said_in(self, entry: Entry, offered: Sequence[ToolSpec] | None = None) -> list[Message]:
        messages = in_sent_form(SAID_IN[type(entry)](entry, self._begin), offered)
        if isinstance(entry, Ask) and (entry.private or self._begin.format < 2):  # format 1 did not mark drafts
            for message in messages:
                self.withhold(message)
        return messages

    def withhold(self, message: Message, shown: str = WITHHELD) -> None:
        text = shown if message.text else ""
        self.stand_ins[id(message)] = Message(message.role, text, message.tool_calls, call_id=message.call_id)

    def _written(self, stored: dict[str, Any]) -> Message:
        message: Message = decoder(Message)(stored)
        if message.attachments:
            fill_in([message], self._entries.values())
            self._earlier.find_files([message])
        return message

    def _edited(
        self, entry: Requested, source: Message, stored: dict[str, Any], head: int, tail: int, has_files: bool
    ) -> Message:
        assert entry.outline
        message = self._written(stored)
        start = source.text[:head]
        end = source.text[len(source.text) - tail :]
        message.text = start + message.text + end
        if has_files:
            message.attachments = source.attachments
        if id(source) in self.stand_ins:
            self.withhold(message)
        elif entry.outline.is_private and message.role != "tool":
            self.withhold(message, "\n".join(filter(None, [start, WITHHELD, end])))
        return message

    def _slice(self, entry: Requested, kind: str, position: int, start: int, stop: int) -> list[Message]:
        found = (self.sent[position] if kind == "sent" else self._source(entry, kind, position))[start:stop]
        return found + [MISSING] * (stop - start - len(found))

    def _source(self, entry: Requested, kind: str, position: int) -> list[Message]:
        outline = entry.full_outline
        assert outline
        which = {"said": position, "instructions": entry.instructions_id, "turns": repr(outline.turns)}[kind]
        key = kind, which, outline.is_folded and entry.tools_id
        if key not in self._sources:
            offered = self.briefing(entry.tools_id) if outline.is_folded else None
            if outline.is_folded and offered is None and kind != "instructions":  # so their form is unknown
                self._sources[key] = []
            elif kind == "said":
                self._sources[key] = self.said_in(self._entries[position], offered)
            elif kind == "instructions":
                self._sources[key] = self._instructions(entry)
            else:
                messages = self._earlier.messages(outline.turns) if outline.turns else None
                self.lacks_turns |= messages is None
                self._sources[key] = in_sent_form(messages or [], offered)
        return self._sources[key]

    def _instructions(self, entry: Requested) -> list[Message]:
        message = Message("system", self.briefing(entry.instructions_id) or MISSING.text)
        if entry.outline and entry.outline.is_private and "hook" in entry.outline.gaps:  # it has the notes too
            self.withhold(message)
        return [message]


def numbers_in(turns: TurnsRead) -> list[int]:
    return [number for start, stop in turns.ranges for number in range(start, stop)]


def kept_by(memos: Mapping[str, Memo], turns: TurnsRead) -> dict[int, tuple[list[Message], str]]:
    """By their numbers, the turns that were read as a compaction had left them."""
    return {kept.number: (kept.turn.messages, kept.note) for name in turns.memos for kept in memos[name].turns}
