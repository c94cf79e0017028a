"""What is changed in a conversation before the model gets it. The messages themselves are never changed.

A `Trim` names each message by a key, so it means the same in every later request. Stored memos hold those keys.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple
from zlib import crc32

from openagents import Message, NamedTurn, RequestParts, ToolSpec
from openagents.builtins.shortening import NOTE_CHARS, cleared, shortened, without_attachments
from openagents.toolkit import estimate_tokens

STUB = 0
GONE = -1
NO_ATTACHMENTS = "attachments:"
NO_REASONING = "reasoning:"
LEFT_OUT = "[Earlier messages of this conversation are left out.]"
NAMING_CHARS = 60  # every cut leaves these, so that it keeps the message's key
SIZE_OF_TOKEN = 4
MIN_STRETCH = 32


@dataclass(frozen=True)
class Trim:
    """None of its fields is changed in place.

    Attributes:
        cuts: By a message's key or a turn's name, how many characters are left, or `STUB` or `GONE`.
        gone: The stored turns that are left out and not named in `cuts`, as ranges of their numbers.
        stretches: Calls and results in a row that are gone too. By the first's key, the last's and their count.
        added: The messages that a compaction function wrote, as JSON, by the key of the one that they follow.
        has_gap: Whether messages are gone that the summary does not cover.
        windows: By model, the token limit that this conversation has met.
        repairs: By model, its fixes of form, and the keys of the messages that go without attachments or reasoning.
    """

    cuts: dict[str, int] = field(default_factory=dict)
    gone: list[list[int]] = field(default_factory=list)
    stretches: dict[str, list[Any]] = field(default_factory=dict)
    added: dict[str, list[Any]] = field(default_factory=dict)
    summary: str = ""
    has_gap: bool = False
    windows: dict[str, int] = field(default_factory=dict)
    repairs: dict[str, list[str]] = field(default_factory=dict)

    def drops(self, turn: NamedTurn) -> bool:
        return self.cuts.get(turn.name) == GONE or self._is_in_gone(turn)

    def _is_in_gone(self, turn: NamedTurn) -> bool:
        return turn.number is not None and any(start <= turn.number < stop for start, stop in self.gone)

    def accounts_for(self, parts: RequestParts) -> bool:
        """Whether it drops the turns that were not read. If not, its summary has nothing of them."""
        if not parts.unread:
            return True
        count = sum(stop - start for start, stop in self.gone)
        return count - sum(map(self._is_in_gone, parts.turns)) >= parts.unread


class KeyedMessage(NamedTuple):
    """A message of the turn named `turn`. One that a compaction function wrote `follows` a key."""

    key: str
    turn: str
    message: Message
    follows: str | None = None


def size_of(messages: Sequence[Message], tools: Sequence[ToolSpec] = ()) -> int:
    """In quarters of an estimated token. Those are about a character each, so a size says how much text to cut."""
    return int(estimate_tokens(messages, tools) * SIZE_OF_TOKEN)


def start_key(turns: Sequence[NamedTurn]) -> str:
    """Stands for the place before the first message. Every key of these turns begins with it."""
    return turns[-1].name.rpartition("/")[0] + "/"


def remaining(turns: Sequence[NamedTurn], trim: Trim) -> list[KeyedMessage]:
    """The messages that are not gone, with those that were added."""
    found: list[KeyedMessage] = []
    start = start_key(turns)
    if start in trim.added and trim.cuts.get(start) != GONE:
        found += _added_after(start, start, trim)
    for turn in turns:
        found += remaining_in(turn, trim)
    return found


def remaining_in(turn: NamedTurn, trim: Trim, start: int = 0) -> list[KeyedMessage]:
    """The same for one turn, from its message `start` on."""
    found: list[KeyedMessage] = []
    for _, key, message in () if trim.drops(turn) else _outside_stretches(turn, trim, start):
        if trim.cuts.get(key) != GONE:
            found.append(KeyedMessage(key, turn.name, message))
        if key in trim.added:
            found += _added_after(key, turn.name, trim)
    return found


def _outside_stretches(turn: NamedTurn, trim: Trim, start: int = 0) -> Iterator[tuple[int, str, Message]]:
    """Each with its index and key. A stretch that a pattern has made shorter or longer no longer holds."""
    messages = turn.messages
    index = start
    while index < len(messages):
        key = _key(turn, index, messages[index])
        if key in trim.stretches:
            last_key, count = trim.stretches[key]
            last = index + count - 1
            if index < last < len(messages) and _key(turn, last, messages[last]) == last_key:
                index = last + 1
                continue
        yield index, key, messages[index]
        index += 1


def _key(turn: NamedTurn, index: int, message: Message) -> str:
    """A pattern may move a turn's messages, and a cut must not then fall on another."""
    if message.tool_calls and message.tool_calls[0].id:
        return f"{turn.name}.calls.{message.tool_calls[0].id}"
    if message.call_id:
        return f"{turn.name}.{message.call_id}"
    if index == 0:
        return f"{turn.name}.0"
    start = message.text[:NAMING_CHARS].encode(errors="replace")
    return f"{turn.name}.{index}.{crc32(start):x}"


def _added_after(key: str, turn: str, trim: Trim) -> Iterator[KeyedMessage]:
    for index, stored in enumerate(trim.added[key]):
        own_key = f"{key}+{index}"
        if trim.cuts.get(own_key) != GONE:
            yield KeyedMessage(own_key, turn, Message.parse(stored), key)


def shown(keyed: KeyedMessage, cut: int | None, repairs: Collection[str] = ()) -> Message:
    """The message as the model gets it."""
    message = keyed.message
    if cut is not None:
        message = _cut_to(message, cut)
    if message.attachments and NO_ATTACHMENTS + keyed.key in repairs:
        message = without_attachments(message, "the model's server refused it, so it cannot be shown")
    if (message.native or message.reasoning) and NO_REASONING + keyed.key in repairs:
        message = replace(message, native=None, reasoning="")
    return message


def _cut_to(message: Message, chars: int) -> Message:
    return cleared(message) if chars == STUB else shortened(message, chars)


def pruned(trim: Trim, turns: Sequence[NamedTurn], origin: str) -> Trim:
    """Without what is about messages that this model is no longer sent."""
    start = start_key(turns)
    kept = [turn for turn in turns if not trim.drops(turn)]
    keys = {start, *(turn.name for turn in turns)}
    keys.update(keyed.key for keyed in remaining(kept, Trim(added=trim.added, stretches=trim.stretches)))

    def is_live(key: str) -> bool:
        return key in keys or not key.startswith(start)

    cuts = {key: cut for key, cut in trim.cuts.items() if is_live(key)}
    added = {key: messages for key, messages in trim.added.items() if is_live(key)}
    of_kept = tuple(f"{turn.name}." for turn in kept)
    stretches = {key: end for key, end in trim.stretches.items() if key.startswith(of_kept) or is_live(key)}
    repairs = trim.repairs
    if origin in repairs:
        repairs = repairs | {origin: [repair for repair in repairs[origin] if is_live(repair.partition(":")[2])]}
    return replace(trim, cuts=cuts, stretches=stretches, added=added, repairs=repairs)


def with_stretches(trim: Trim, turn: NamedTurn) -> Trim:
    """With the turn's dropped steps in `stretches`, so that a long run's requests need not go through them again."""
    messages = turn.messages
    breaks = []
    for index, key, message in _outside_stretches(turn, trim):
        has_id = message.call_id or (message.tool_calls and message.tool_calls[0].id)
        if not has_id or trim.cuts.get(key) != GONE or key in trim.added:
            breaks.append(index)

    stretches = {key: end for key, end in trim.stretches.items() if not key.startswith(f"{turn.name}.")}
    for before, after in pairwise([-1, *breaks, len(messages)]):
        if (count := after - before - 1) >= MIN_STRETCH:
            first, last = (_key(turn, index, messages[index]) for index in (before + 1, after - 1))
            stretches[first] = [last, count]
    return replace(trim, stretches=stretches)


def with_ranges(trim: Trim, turns: Sequence[NamedTurn]) -> Trim:
    """With the stored turns that it drops moved from `cuts` to `gone`, which does not grow with the session."""
    numbers = {turn.name: turn.number for turn in turns if turn.number is not None and trim.cuts.get(turn.name) == GONE}
    gone: list[list[int]] = []
    for start, stop in sorted([*trim.gone, *([number, number + 1] for number in numbers.values())]):
        if gone and start <= gone[-1][1]:
            gone[-1][1] = max(gone[-1][1], stop)
        else:
            gone.append([start, stop])
    return replace(trim, gone=gone, cuts={key: cut for key, cut in trim.cuts.items() if key not in numbers})


def needed_later(turns: Sequence[NamedTurn], trim: Trim) -> list[NamedTurn]:
    """The least of the stored turns from which the trim makes the same request."""
    needed = []
    for turn in turns:
        if turn.number is None or trim.drops(turn):
            continue
        messages = []
        cuts = {index: trim.cuts.get(key) for index, key, _ in _outside_stretches(turn, trim)}
        for index, message in enumerate(turn.messages):
            cut = cuts.get(index, GONE)
            if cut == GONE:  # it holds the place, and so the key, of those after it
                cut = NOTE_CHARS
            messages.append(message if cut is None else _cut_to(message, cut))
        needed.append(turn._replace(messages=messages))
    return needed
