"""Finds a request's messages among those that the journal holds already."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator
from dataclasses import fields, replace
from itertools import compress, count
from operator import attrgetter, ne
from typing import Any

from openagents.journal.records.places import PlaceOf, placed
from openagents.journal.values import through_json
from openagents.messages import Message

NOT_STORED = "[This message was not stored.]"
MIN_SHARED = 32  # characters: below that, to name a source saves nothing

Shape = tuple[Any, ...]
# Tuples are compared with no call of Python code, and keep what a message was even if it is changed later.
shape_of: Callable[[Message], Shape] = attrgetter(*(each.name for each in fields(Message)))


def keys_of(messages: list[Message]) -> list[Hashable]:
    """A call and its result keep their keys when they are cut."""
    return [x.call_id or (x.tool_calls and (x.tool_calls[0].id,)) or (x.role, x.text) for x in messages]


def shared_start(these: list[Shape], those: list[Shape]) -> int:
    if these[: len(those)] == those:
        return len(those)
    return next(compress(count(), map(ne, these, those)), len(these))


class Stock:
    """Messages that a piece can name, by `kind` and `position`."""

    __slots__ = ("_places", "kind", "position", "shapes")

    def __init__(self, kind: str, position: int, shapes: list[Shape]) -> None:
        self.kind = kind
        self.position = position
        self.shapes = shapes
        self._places: dict[Hashable, int] | None = None

    def find(self, key: Hashable) -> int | None:
        if self._places is None:
            keys = [x[4] or (x[2] and (x[2][0].id,)) or x[:2] for x in self.shapes]  # as `keys_of`
            self._places = dict(zip(reversed(keys), range(len(keys) - 1, -1, -1), strict=True))
        return self._places.get(key)


Place = tuple[Stock, int]
Finder = Callable[[Hashable, int], Iterator[Place]]  # of a message's key and index: where it may be, likeliest first


class Layout:
    """The pieces of one request. If it `is_sealed`, a message that no record holds gives way to a stand-in."""

    __slots__ = ("has_holes", "is_sealed", "messages", "pieces", "place_of", "shapes", "shared", "written")

    def __init__(self, messages: list[Message], like: list[Shape], is_sealed: bool, place_of: PlaceOf) -> None:
        """`like` are the shapes that it may begin with. To make those anew would keep the garbage collector busy."""
        differing = compress(count(), map(ne, map(shape_of, messages), like))
        self.shared = next(differing, min(len(messages), len(like)))
        self.place_of = place_of
        self.messages = messages
        self.shapes = [*like[: self.shared], *map(shape_of, messages[self.shared :])]
        self.is_sealed = is_sealed
        self.pieces: list[list[Any]] = []
        self.written: list[dict[str, Any]] = []
        self.has_holes = False

    def fill(self, start: int, find: Finder, following: Place | None) -> None:
        """Add the pieces from that index on. `following` is the place after the piece before."""
        shapes = self.shapes
        at = start
        end = len(shapes)
        while at < end:
            similar = [following] if following and following[0].shapes[following[1] : following[1] + 1] else []
            match = similar[0] if similar and similar[0][0].shapes[similar[0][1]] == shapes[at] else None
            for place in () if match else find(keys_of([self.messages[at]])[0], at):
                if place[0].shapes[place[1]] == shapes[at]:
                    match = place
                    break
                similar.append(place)

            if match:
                stock, index = match
                length = shared_start(shapes[at:], stock.shapes[index:])
                self.pieces.append([stock.kind, stock.position, index, index + length])
                following = stock, index + length
                at += length
            else:
                source = self._write(at, similar)
                following = (source[0], source[1] + 1) if source else None
                at += 1

    def _write(self, at: int, similar: list[Place]) -> Place | None:
        """Spell out a message, less what it shares with another. Gives the place that it is likely to replace."""
        message = self.messages[at]
        if self.is_sealed:
            self.has_holes = True
            message = self.messages[at] = Message(message.role, NOT_STORED, call_id=message.call_id)
            self.shapes[at] = shape_of(message)

        most = 0
        edit = None
        for stock, index in () if self.is_sealed else similar:
            _, text, _, attachments, *_ = stock.shapes[index]
            head, tail = _shared_ends(message.text, text)
            has_files = bool(attachments) and attachments == message.attachments
            if (saved := head + tail + has_files * MIN_SHARED) > most:
                most = saved
                edit = stock, index, head, tail, has_files
        if edit is None:
            self.pieces.append(["new"])
            self.written.append(through_json(placed(message, self.place_of)))
            return similar[0] if similar else None

        stock, index, head, tail, has_files = edit
        rest = replace(message, text=message.text[head : len(message.text) - tail])
        if has_files:
            rest.attachments = ()
        self.pieces.append(["edit", stock.kind, stock.position, index, head, tail, has_files])
        self.written.append(through_json(placed(rest, self.place_of)))
        return stock, index


def _shared_ends(text: str, source: str) -> tuple[int, int]:
    """How many characters the two have in common at the start, and at the end."""
    if text.startswith(source):
        return len(source), 0
    if text.endswith(source):
        return 0, len(source)
    head = tail = 0
    most = min(len(text), len(source))
    if text[:MIN_SHARED] == source[:MIN_SHARED]:
        head = bisect_left(range(1, most + 1), True, key=lambda size: text[:size] != source[:size])
    if text[-MIN_SHARED:] == source[-MIN_SHARED:]:
        tail = bisect_left(range(1, most - head + 1), True, key=lambda size: text[-size:] != source[-size:])
    return head, tail


def not_in(sent: list[Message], conversation: list[Message]) -> list[Message]:
    """The conversation's messages that were left out or changed. Of equal ones, the earliest are."""
    left: dict[Hashable, list[Shape]] = {}
    for key, shape in zip(keys_of(sent), map(shape_of, sent), strict=True):
        left.setdefault(key, []).append(shape)
    keys = keys_of(conversation)
    is_gone = [*map("system".__ne__, map(attrgetter("role"), conversation))]
    for index in reversed([*compress(count(), map(left.__contains__, keys))]):  # of a long run, only a few are left
        if left[keys[index]][-1:] == [shape_of(conversation[index])]:
            del left[keys[index]][-1]
            is_gone[index] = False
    return [*compress(conversation, is_gone)]
