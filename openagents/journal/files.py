"""Reads the data of the files that records only name, once something needs it."""

from collections.abc import Callable, Iterable, Sequence

from openagents.errors import StoreError
from openagents.journal.reader import parse
from openagents.journal.records import Entry
from openagents.journal.records.places import StoredData, named_files
from openagents.messages import Message
from openagents.records import Record

Read = Callable[..., list[Record]]  # a store's `read`, for one session


class FileReader:
    """For one session. Its methods block, apart from `unread`."""

    def __init__(self, read: Read) -> None:
        self.is_used = False
        self._read = read

    def adopt(self, messages: Iterable[Message]) -> None:
        """Have their files read when they are used. Text files are read now, since their size decides what fits."""
        texts = []
        for file, stored in named_files(messages):
            self.is_used = True
            stored.fetch = self.fetch
            if stored.data is None and file.is_text:
                texts.append(stored)
        if texts:
            self.fetch(texts)

    def fill_in(self, messages: Iterable[Message]) -> None:
        """For messages that may outlive the store."""
        named = [*named_files(messages)]
        self.fetch([stored for _, stored in named if stored.data is None])
        for file, stored in named:
            file.data = stored()

    def unread(self, messages: Iterable[Message]) -> list[StoredData]:
        return [stored for _, stored in named_files(messages) if stored.data is None and stored.fetch == self.fetch]

    def fetch(self, wanted: Sequence[StoredData]) -> None:
        by_position: dict[int, list[StoredData]] = {}
        for stored in wanted:
            by_position.setdefault(stored.place.position, []).append(stored)
        # A turn at a time, so that the records of many large files are never in memory beside their data.
        for turn, kind in sorted({(stored.place.turn, stored.place.kind) for stored in wanted}):
            for record in self._read(turns=range(turn, turn + 1), kind=kind):
                if record.position in by_position:
                    holder = parse(record, Entry)
                    for stored in by_position[record.position]:
                        stored.take_from(holder)
        if lost := [stored.place.position for stored in wanted if stored.data is None]:
            raise StoreError(
                f"Record {lost[0]} of this session no longer holds its file. Unless the session was deleted, restore a "
                "backup."
            )
