"""A file's data is stored once, in the record that brought it. Any later record has its `FilePlace` instead."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from zlib import crc32

from openagents.errors import StoreError
from openagents.journal.records.asks import Inject
from openagents.journal.records.base import Entry
from openagents.journal.records.turns import End, Memo
from openagents.media import source_of, with_source
from openagents.messages import Attachment, Message, Turn

SAMPLED_CHARS = 1024


class FilePlace(NamedTuple):
    """`number` counts among the `files` of the record. `mark` tells it from a file of a session with the same id."""

    turn: int
    kind: str
    position: int
    number: int
    mark: int


class StoredData:
    """The source of a file that a record has only named. `fetch` sets `data`."""

    __slots__ = ("data", "fetch", "place")

    def __init__(self, place: FilePlace, fetch: "Fetch | None" = None, data: str | None = None) -> None:
        self.place = place
        self.fetch = fetch
        self.data = data

    def __call__(self) -> str:
        if self.data is None and self.fetch:
            self.fetch([self])
        if self.data is None:
            raise StoreError(f"This file's data is in record {self.place.position}. Read the whole run, with RunLog.")
        return self.data

    def take_from(self, holder: Entry) -> None:
        for file in holder.files()[self.place.number :][:1]:
            if mark_of(file) == self.place.mark:
                self.data = file.data


Fetch = Callable[[Sequence[StoredData]], None]


def stored_data(file: Attachment) -> StoredData | None:
    source = source_of(file)
    return source if isinstance(source, StoredData) else None


def mark_of(file: Attachment) -> int:
    """A checksum of a sample of its data, which is known without reading that."""
    if stored := stored_data(file):
        return stored.place.mark
    data = file.data
    return crc32(f"{len(data)} {data[:: len(data) // SAMPLED_CHARS + 1]!a}".encode())


def attachment(place: Sequence[Any] | None = None, **stored: Any) -> Attachment:
    """From its fields in a record."""
    if place is None:
        return Attachment(**stored)
    turn, kind, position, number, mark = place
    source = StoredData(FilePlace(int(turn), str(kind), int(position), int(number), int(mark)))
    return with_source(stored["media_type"], stored.get("name", ""), source)


def named_files(messages: Iterable[Message]) -> Iterator[tuple[Attachment, StoredData]]:
    for message in messages:
        for file in message.attachments:
            if stored := stored_data(file):
                yield file, stored


def fill_in(messages: Iterable[Message], entries: Iterable[Entry]) -> None:
    """Give their files the data that these entries hold."""
    if named := [*named_files(messages)]:
        holders = {entry.position: entry for entry in entries}
        for file, stored in named:
            stored.take_from(holders.get(stored.place.position) or Entry())
            if stored.data is not None:
                file.data = stored.data


PlaceOf = Callable[[Attachment], FilePlace | None]


def with_places(entry: Entry, place_of: PlaceOf) -> Entry:
    """The entry as it is stored. It has JSON in place of each file that has a place."""
    match entry:
        case End() if any(message.attachments for message in entry.messages):
            return replace(entry, messages=[placed(message, place_of) for message in entry.messages])
        case Memo() if entry.turns:
            return replace(entry, turns=[replace(kept, turn=placed(kept.turn, place_of)) for kept in entry.turns])
        case Inject() if entry.history:
            parts = [[part[0], placed(part[1], place_of)] if len(part) == 2 else part for part in entry.history]
            return replace(entry, history=parts)
    return entry


def placed(item: Any, place_of: PlaceOf) -> Any:
    """The same of a turn or a message. Anything else is left as it is."""
    if isinstance(item, Turn):
        return replace(item, messages=[placed(message, place_of) for message in item.messages])
    if not (isinstance(item, Message) and item.attachments):
        return item
    files: list[Any] = []
    for file in item.attachments:
        place = place_of(file) if isinstance(file, Attachment) else None
        files.append({"media_type": file.media_type, "name": file.name, "place": [*place]} if place else file)
    return replace(item, attachments=files)
