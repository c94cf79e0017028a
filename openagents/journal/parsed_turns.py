"""Keeps the turns that a session's last run read, so that the next one reads and parses only what is new.

No record is ever rewritten, and a rewind only adds one. So if the store still has the newest of the kept turns, the
others are right too, whatever any process has done since.
"""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from openagents.concurrency.forks import PerProcess
from openagents.errors import StoreError
from openagents.journal.files import FileReader, Read
from openagents.journal.reader import as_history, parse
from openagents.journal.records import End
from openagents.journal.records.places import named_files
from openagents.journal.turn_template import TurnTemplate
from openagents.messages import Turn
from openagents.records import Record

MAX_KEPT_CHARS = 32_000_000
"""Characters of stored turns that a process keeps parsed, over all sessions. Those used longest ago go first."""
MAX_IDLE_S = 1800  # so that a session which another process has erased does not stay for good
MIN_TURNS = 8  # a shorter session costs little to parse, and would only take the room of others


class ParsedTurn(NamedTuple):
    template: TurnTemplate
    note: str
    chars: int


class Shelf(NamedTuple):
    """One session's turns, by their `Record.turn`. None of them is after the record `newest`."""

    store_id: int
    newest: Record
    turns: dict[int, ParsedTurn]
    chars: int
    used_at: float


class Shelves(PerProcess):
    """By session id, the least recently used first."""

    def _start_afresh(self) -> None:
        self._shelves: dict[str, Shelf] = {}
        self._chars = 0
        self._lock = threading.Lock()

    def get(self, session_id: str, store: object) -> Shelf | None:
        """Another wrapper of the same store may give its records in another form."""
        shelf = self._shelves.get(session_id)
        return shelf if shelf and shelf.store_id == id(store) else None

    def put(self, session_id: str, shelf: Shelf) -> None:
        with self._lock:
            self._remove(session_id)
            if shelf.chars <= MAX_KEPT_CHARS:
                self._shelves[session_id] = shelf
                self._chars += shelf.chars
            while self._shelves:
                oldest = next(iter(self._shelves))
                if self._chars <= MAX_KEPT_CHARS and shelf.used_at - self._shelves[oldest].used_at < MAX_IDLE_S:
                    return
                self._remove(oldest)

    def forget(self, session_id: str) -> None:
        with self._lock:
            self._remove(session_id)

    def _remove(self, session_id: str) -> None:
        if shelf := self._shelves.pop(session_id, None):
            self._chars -= shelf.chars


SHELVES = Shelves()


class TurnReader:
    """Reads ended turns for one attempt at a run. `keep` leaves those that it has used for the next."""

    def __init__(self, store: object, session_id: str, read: Read, files: FileReader) -> None:
        self._store = store
        self._session_id = session_id
        self._read = read
        self._files = files
        self._unchecked = SHELVES.get(session_id, store)
        self._known: dict[int, ParsedTurn] = {}
        self._used: dict[int, ParsedTurn] = {}
        self._newest: Record | None = None
        self._lock = threading.Lock()

    def turns(self, wanted: Sequence[int], is_keeping: bool) -> Iterator[tuple[Turn, str]]:
        """Each with its note. They are given by their `Record.turn`, in rising order."""
        with self._lock:
            fresh = self._fresh_records(wanted)
        for number in wanted:
            parsed = self._known.get(number) or self._parsed(fresh.pop(number))
            if is_keeping:
                self._used[number] = parsed
            turn = parsed.template.copy()
            if parsed.template.has_files:
                self._files.adopt(turn.messages)
            yield turn, parsed.note

    def _fresh_records(self, wanted: Sequence[int]) -> dict[int, Record]:
        """Those of the turns that are not kept. The first read also shows whether the kept ones still hold."""
        shelf = self._unchecked
        known = shelf.turns if shelf else self._known
        numbers = {number for number in wanted if number not in known}
        if shelf:
            numbers.add(shelf.newest.turn)
        records = {record.turn: record for record in ends_in(self._read, sorted(numbers))}
        if shelf:
            self._unchecked = None
            if records.get(shelf.newest.turn) != shelf.newest:
                SHELVES.forget(self._session_id)
                return self._fresh_records(wanted)
            self._known = shelf.turns
            self._newest = shelf.newest
        if not records.keys() >= numbers:
            raise lacks_turns(self._session_id)
        if records and (self._newest is None or self._newest.turn < max(records)):
            self._newest = records[max(records)]
        return records

    def _parsed(self, record: Record) -> ParsedTurn:
        end = parse(record, End)
        turn = as_history(record.run_id, end)
        texts = [stored for file, stored in named_files(turn.messages) if file.is_text]
        if texts:
            self._files.fetch(texts)
        chars = len(record.data) + sum(len(stored()) for stored in texts)
        return ParsedTurn(TurnTemplate(turn), end.note, chars)

    def keep(self) -> None:
        """Call it under the lease, so that it cannot follow the session's deletion."""
        if (turns := self._used.copy()) and self._newest:
            chars = len(self._newest.data) + sum(map(attrgetter("chars"), turns.values()))
            SHELVES.put(self._session_id, Shelf(id(self._store), self._newest, turns, chars, time.monotonic()))


def ends_in(read: Read, turns: Iterable[int]) -> Iterator[Record]:
    """One read for each stretch of these turns, which are in rising order."""
    for _, pairs in groupby(enumerate(turns), lambda pair: pair[1] - pair[0]):
        adjacent = [turn for _, turn in pairs]
        yield from read(turns=range(adjacent[0], adjacent[-1] + 1), kind=End.kind)


def lacks_turns(session_id: str | None) -> StoreError:
    return StoreError(f"Session {session_id!r} lacks some of its turns. Restore a backup.")
