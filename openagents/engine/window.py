"""Keeps a conversation inside the model's window: measures it, and chooses what to cut.

A `Trim` names each cut by a message's key. So it means the same in every later request, and the messages
themselves are never changed. Sizes are in bytes of UTF-8, which the server's own counts turn into tokens.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import dropwhile, takewhile
from typing import Any, NamedTuple
from zlib import crc32

from openagents.engine.memory import Shown, with_note
from openagents.journal.records import Kept, Sample, Trim
from openagents.journal.values import as_text
from openagents.messages import Message, Request, ToolSpec

MESSAGE_BYTES, ATTACHMENT_BYTES, BYTES_PER_TOKEN = 16, 6000, 4
PRIOR_BYTES = 4000  # so that the fixed overhead of a small request is not taken for dense text
MIN_CHARS, NAMING_CHARS = 200, 60  # a cut leaves the characters that name a message
STUB, GONE = 0, -1
NO_ATTACHMENTS, NO_REASONING = "attachments:", "reasoning:"


class Line(NamedTuple):
    """A message of the turn named `turn`. `note` goes with it unless it is cut."""

    key: str
    turn: str
    message: Message
    note: str = ""


def lines_of(turns: Sequence[Shown], cuts: Mapping[str, int]) -> list[Line]:
    """The messages that are not gone."""
    lines = []
    for turn in turns:
        for index, message in enumerate(turn.messages if cuts.get(turn.name) != GONE else ()):
            if cuts.get(key := f"{turn.name}.{_name(index, message)}") != GONE:
                lines.append(Line(key, turn.name, message, "" if index else turn.note))
    return lines


def _name(index: int, message: Message) -> str:
    """A pattern may move a turn's messages, and a cut must not then fall on another."""
    if message.tool_calls and message.tool_calls[0].id:
        return f"calls.{message.tool_calls[0].id}"
    start = message.text[:NAMING_CHARS].encode(errors="replace")
    return message.call_id or (f"{index}.{crc32(start):x}" if index else "0")


def shown(line: Line, cut: int | None, repairs: Collection[str] = ()) -> Message:
    """The message as the model gets it."""
    message = with_note(line.message, line.note) if cut is None else shortened(line.message, cut)
    if message.attachments and NO_ATTACHMENTS + line.key in repairs:
        message = without_attachments(message, "the model's server refused it, so it cannot be shown")
    if (message.native or message.reasoning) and NO_REASONING + line.key in repairs:
        message = replace(message, native=None, reasoning="")
    return message


def shortened(message: Message, chars: int) -> Message:
    """At most about `chars` of each text, or with `STUB` none. Shortening it again changes nothing."""
    named = f" Its id is {message.call_id}." if message.call_id else ""
    if chars == STUB:
        stub = f"[This {'result' if message.role == 'tool' else 'message'} was cleared to save room.{named}]"
        if message.text == stub and not (message.attachments or message.native):  # as it is in a kept turn
            return message
        return replace(message, text=stub, attachments=(), native=None)
    calls = [replace(call, params=_cut(call.params, chars, "")) for call in message.tool_calls]
    cut = replace(message, text=_cut(message.text, chars, named), tool_calls=calls)
    if (cut.text, calls) != (message.text, [*message.tool_calls]):
        cut.native = None  # it holds the whole
    return without_attachments(cut, "it was cleared to save room") if cut.attachments else cut


def _cut(value: Any, chars: int, named: str) -> Any:
    if isinstance(value, dict):
        return {key: _cut(item, chars, named) for key, item in value.items()}
    if len(text := as_text(value)) <= chars + MIN_CHARS:
        return value
    note = f"[Cut to fit: characters {chars // 2} to {len(text) - chars // 2} are not shown.{named}]"
    return f"{text[: chars // 2]}\n{note}\n{text[-chars // 2 :]}"


def clipped(text: str, chars: int) -> str:
    return text if len(text) <= chars else f"{text[:chars]}\n[The rest is cut to fit.]"


def without_attachments(message: Message, why: str) -> Message:
    kinds = ", ".join(attachment.media_type for attachment in message.attachments)
    return replace(message, text=f"{message.text}\n[An attachment ({kinds}) is left out: {why}.]", attachments=())


def bytes_in(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def size_of(message: Message) -> int:
    size = MESSAGE_BYTES + bytes_in(message.text) + len(message.reasoning) + ATTACHMENT_BYTES * len(message.attachments)
    for call in message.tool_calls:
        size += MESSAGE_BYTES + len(call.tool) + bytes_in(str(call.params))
    return size


def size_of_tools(tools: Sequence[ToolSpec]) -> int:
    return sum(len(tool.name) + bytes_in(tool.description) + bytes_in(str(tool.parameters)) for tool in tools)


def size_of_request(request: Request) -> int:
    return sum(map(size_of, request.messages)) + size_of_tools(request.tools)


def tokens_in(size: float, sample: Sample | None) -> float:
    known = sample or Sample(0, 0)
    rate = (known.tokens + PRIOR_BYTES / BYTES_PER_TOKEN) / (known.size + PRIOR_BYTES)
    return known.tokens + (size - known.size) * rate


def size_for(tokens: float, sample: Sample | None) -> float:
    overhead = tokens_in(0, sample)
    return (tokens - overhead) / (tokens_in(1, sample) - overhead)


class Plan:
    """One compaction. The last turn is the run's own, and it ends in `corrections` messages about a bad reply.

    Attributes:
        asked: The run's input and the latest prompt, which are never cut.
        unseen: What the model has yet to see, which is cut only if it is too large by itself.
    """

    def __init__(self, lines: list[Line], trim: Trim, corrections: int) -> None:
        self.cuts = trim.cuts.copy()
        self.sizes = {line.key: size_of(shown(line, self.cuts.get(line.key))) for line in lines}
        self.own = lines[-1].turn if lines else ""
        first = next((index for index, line in enumerate(lines) if line.turn == self.own), 0)
        replies = [index for index in range(first + 1, len(lines)) if lines[index].message.role == "assistant"]
        latest = replies[-1] if replies else first + 1
        asked = {first, *_latest_prompt(lines, first, len(lines) - corrections)}
        self.asked = [line for index, line in enumerate(lines) if index in asked]
        self.unseen = [line for index, line in enumerate(lines) if index >= latest and index not in asked]
        self.older = [line for index, line in enumerate(lines[:latest]) if index not in asked]
        self.dropped: list[Line] = []

    def total(self, lines: Sequence[Line]) -> int:
        return sum(self.sizes[line.key] for line in lines)

    def fit(self, room: float, keep: float, *, clear: bool) -> None:
        """Leave the older messages `keep` of the room that the others do not need."""
        room -= self.total(self.asked)
        if self.total(self.unseen) > room:
            self._share(room * 0.6)
        spare = max(room - self.total(self.unseen), 0)
        before = self.total(self.older)
        for line in self.older:  # one huge message must not take every turn before it along
            if self.sizes[line.key] > max(spare * (keep if clear else 1), 10 * MIN_CHARS):
                is_stub = clear and line.message.role == "tool"
                self._shorten(line, STUB if is_stub else max(int(spare * keep / 8), 5 * MIN_CHARS))
        if clear:
            self._clear(spare * keep)
        # Clearing that comes near enough spares the turns themselves.
        if self.total(self.older) > spare * (keep if self.total(self.older) == before else keep + 0.2):
            self._drop(spare * keep)

    def _shorten(self, line: Line, chars: int) -> int:
        """Returns the bytes that it saves."""
        saved = self.sizes[line.key] - size_of(shown(line, chars))
        if saved > 0:
            self.cuts[line.key] = chars
            self.sizes[line.key] -= saved
        return max(saved, 0)

    def _share(self, room: float) -> None:
        """Cut the largest of the unseen messages to one size."""
        for index, line in enumerate(sorted(self.unseen, key=lambda line: self.sizes[line.key])):
            share = room / (len(self.unseen) - index)
            if self.sizes[line.key] > share:
                text = line.message.text
                self._shorten(line, max(int(share * (len(text) + 1) / (bytes_in(text) + 1)) - MIN_CHARS, MIN_CHARS))
            room -= self.sizes[line.key]

    def _clear(self, budget: float) -> None:
        """Oldest first, though the latest keep half of the budget whatever the stubs take."""
        total = untouched = self.total(self.older)
        for line in self.older:
            if total <= budget or untouched <= budget / 2:
                return
            untouched -= self.sizes[line.key]
            if line.message.role == "tool":
                total -= self._shorten(line, STUB)
            elif line.message.tool_calls:
                total -= self._shorten(line, 2 * MIN_CHARS)
            elif line.message.attachments:
                total -= self._shorten(line, max(len(line.message.text), MIN_CHARS))

    def _drop(self, budget: float) -> None:
        total = self.total(self.older)
        for unit in self._units():
            if total <= budget:
                return
            total -= self.total(unit)
            self.dropped += unit
            self.cuts |= dict.fromkeys([x.key for x in unit] if unit[0].turn == self.own else [unit[0].turn], GONE)

    def _units(self) -> Iterator[list[Line]]:
        """What goes together: an earlier turn, or in the run's own a message with the results of its calls."""
        unit: list[Line] = []
        for line in self.older:
            if unit and (line.turn != unit[0].turn or (line.turn == self.own and line.message.role != "tool")):
                yield unit
                unit = []
            unit.append(line)
        if unit:
            yield unit


def _latest_prompt(lines: list[Line], start: int, stop: int) -> Iterator[int]:
    """The indexes of the last user messages in this range that stand together."""
    backwards = range(stop - 1, start, -1)

    def is_users(index: int) -> bool:
        return lines[index].message.role == "user"

    return takewhile(is_users, dropwhile(lambda index: not is_users(index), backwards))


def pruned(trim: Trim, turns: Sequence[Shown]) -> Trim:
    """Without what is no longer in the conversation, and with what later turns need to read little."""
    space = turns[-1].name.rpartition("/")[0] + "/"
    kept = [turn for turn in turns if trim.cuts.get(turn.name) != GONE]
    keys = {turn.name for turn in turns} | {line.key for line in lines_of(kept, {})}

    def is_live(key: str) -> bool:
        return key in keys or not key.startswith(space)

    cuts = {key: cut for key, cut in trim.cuts.items() if is_live(key)}
    repairs = {origin: [x for x in made if is_live(x.partition(":")[2])] for origin, made in trim.repairs.items()}
    trim = replace(trim, cuts=cuts, repairs=repairs)
    if stored := [turn for turn in turns if turn.stored]:
        trim.first_turn = min((turn.number for turn in kept if turn.stored), default=stored[-1].number + 1)
        trim.turns = [each for turn in kept if (each := _as_kept(turn, cuts))]
    return trim


def _as_kept(turn: Shown, cuts: Mapping[str, int]) -> Kept | None:
    """A stored turn that has been cut, so that its bulk is never read again."""
    lines = lines_of([turn], {})
    if turn.stored is None or not any(line.key in cuts for line in lines):
        return None
    messages = [
        line.message
        if (cut := cuts.get(line.key)) is None
        else shortened(line.message, MIN_CHARS if cut == GONE else cut)
        for line in lines
    ]
    short = replace(turn.stored, messages=messages, input=messages[0].text)
    return Kept(turn.number, short, "" if lines[0].key in cuts else turn.note)
