"""One session's journal: read at any time, and written under the session's lease."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from openagents.concurrency.bus import EventBus
from openagents.concurrency.threads import call_store
from openagents.errors import StoreError
from openagents.journal import upgrade
from openagents.journal.announcer import NO_SUBSCRIBERS
from openagents.journal.doubts import Doubts
from openagents.journal.encoding import as_json
from openagents.journal.files import FileReader, Read
from openagents.journal.leased import LeasedJournal
from openagents.journal.ownership import admits_user
from openagents.journal.parsed_turns import MIN_TURNS, SHELVES, TurnReader, ends_in, lacks_turns
from openagents.journal.reader import RunLog, parse
from openagents.journal.records import (
    FORMAT,
    MAX_BRIEFINGS,
    Amendment,
    Ask,
    Begin,
    Boundary,
    Decision,
    Delay,
    Delivery,
    Doubt,
    End,
    Entry,
    Handoff,
    Inject,
    Launch,
    Memo,
    Metadata,
    Oversized,
    Requested,
    Result,
    Rewind,
    Snapshot,
    Start,
    Steer,
    Stop,
)
from openagents.journal.records.places import FilePlace, mark_of, stored_data, with_places
from openagents.journal.store import SessionStore
from openagents.journal.summary import Summary
from openagents.messages import Attachment, Message, Turn, Usage
from openagents.records import Record

MIN_DELAY_MS = 20
"""Milliseconds that a hook, a memory or a queue must take to be shown in a timeline."""
MIN_NAMED_CHARS = 256  # a smaller file is not worth another read
OF_A_CALL = frozenset((Start, Result))  # most records, and none that a turn hands on
REPEATING = frozenset((End, Memo, Inject))  # the kinds that repeat messages


class Journal(LeasedJournal):
    """`async with` holds the lease. Without a session id, records stay in `records` alone.

    `add` fixes a record's place at once and `flush` stores it, so no cancellation can split the two.
    `events` then announces it.
    `records` are those of the run being written, `last` is the session's newest, and `loaded` its turns read so far.
    """

    def __init__(
        self, store: SessionStore, session_id: str | None, bus: EventBus = NO_SUBSCRIBERS, *, waits: bool = True
    ) -> None:
        super().__init__(store, session_id, bus, waits=waits)
        self.records: list[Record] = []
        self.loaded: dict[int, Turn] = {}
        self.shortened: dict[int, Turn] = {}  # what the run was given in place of turns that a compaction cut
        self.notes: dict[int, str] = {}
        self.stored_turns: Callable[[Iterable[int]], list[int]] = list  # of the transcript's, which rewinds shift
        self.delays: list[Delay] | None = None  # until a record takes them
        self.turn = 0
        self.run_id = ""
        self._boundary: Boundary | None = None  # `last`, once that has been read as one
        self._resumed = False
        self._places: dict[str, FilePlace] = {}  # of the run's own files, by their data
        self._files: FileReader | None = None
        self._turn_reader: TurnReader | None = None

    @property
    def next_turn(self) -> int:
        return self.last.turn + 1 if self.last else 0

    def begin_turn(self, run_id: str) -> None:
        self.turn = self.next_turn
        self.run_id = run_id
        self.records = []
        self.entries = []
        self._places = {}
        self.events.turn_to(self.session_id, run_id, self.entries, holds=True)

    async def begin_run(self, begin: Begin, run_id: str, before: Boundary) -> list[Doubt]:
        """Add a run's first record, and return the calls in doubt that it inherits."""
        doubts = await self.doubts_at(before)
        if doubts and begin.doubts_turn is None:  # they were found in the records of an older format
            begin.doubts = doubts
        begin.format = FORMAT
        self.begin_turn(run_id)
        self.add(begin)
        return doubts

    def continue_turn(self, log: RunLog, *, resumed: bool) -> None:
        self.turn = log.turn
        self.run_id = log.run_id
        self.records = log.records[:]
        self._resumed = resumed
        self.entries = log.entries[:]
        self._places = {}
        for entry in self.entries:
            self._note_places(entry)
        self.events.turn_to(self.session_id, log.run_id, self.entries, holds=resumed)

    def add(self, entry: Entry) -> None:
        if self.records and self.records[-1].kind == End.kind:
            return  # from a task that outlived its pattern
        entry.at = round(time.time(), 4)
        entry.marks = self.events.marks
        self.events.marks = None
        entry.delays = self.delays
        self.delays = None
        if self._resumed and (not isinstance(entry, Amendment) or entry.is_by_run):
            entry.resumed = True
            self._resumed = False
        position = self.last.position + 1 if self.last else 0
        stored = entry
        if (self._places or self._files) and type(entry) in REPEATING:
            stored = with_places(entry, self._own_place if isinstance(entry, End) else self.place_of)
        self.last = Record(position, self.turn, self.run_id, entry.kind, as_json(stored))
        entry.position = position
        if entry.files():
            self._note_places(entry)
        self.records.append(self.last)
        self.entries.append(entry)
        self._unstored.append(self.last)

    def _note_places(self, entry: Entry) -> None:
        for number, file in enumerate(entry.files()):
            if isinstance(file, Attachment) and len(file.data) >= MIN_NAMED_CHARS and not file.url:
                self._places[file.data] = FilePlace(self.turn, entry.kind, entry.position, number, mark_of(file))

    def _own_place(self, file: Attachment) -> FilePlace | None:
        """A run's records are enough to read its end."""
        return None if file.url else self._places.get(file.data)

    def place_of(self, file: Attachment) -> FilePlace | None:
        stored = stored_data(file)
        return stored.place if stored and stored.fetch == self.files.fetch else self._own_place(file)

    def note_delay(self, kind: Literal["hook", "memory", "queue"], name: str, agent_id: str, began: float) -> None:
        """Of something that has just ended, if it took long enough to explain a slow run."""
        if (ms := (time.time() - began) * 1000) >= MIN_DELAY_MS:
            self.delays = [*(self.delays or ()), Delay(kind, name, agent_id, round(began, 4), round(ms, 1))]

    def end_turn(
        self,
        begin: Begin,
        status: Literal["completed", "closed"],
        output: Any,
        messages: list[Message],
        usage: Usage,
        snapshot: dict[str, Any] | None,
        doubts: Doubts,
        is_off_type: bool = False,
    ) -> None:
        """Add the turn's last records. The next flush stores them."""
        if snapshot is not None:
            self.add(Snapshot(snapshot=snapshot))
        end = End(
            status=status,
            agent_id=begin.agent_id,
            input=begin.message.text,
            output=output,
            messages=messages,
            usage=usage,
            brings_outcomes=begin.brings_outcomes,
            is_off_type=is_off_type,
            **begin.handed_on(),
        )
        end.format = FORMAT
        end.state_turn = begin.state_turn if snapshot is None else self.turn
        was_told = False
        for entry in self.entries:
            if type(entry) in OF_A_CALL:
                continue
            if isinstance(entry, Requested) and (new := entry.spelled_out):
                end.briefings = [*end.briefings, *new][-MAX_BRIEFINGS:]
            match entry:
                case _ if not entry.is_outermost:
                    pass
                case Handoff():
                    end.hand_to(entry)
                    end.agent_id = entry.agent_id
                case Memo():
                    end.memo_turns = {**(end.memo_turns or {}), entry.hook: self.turn}
                case Ask():
                    end.sample = entry.sample
                    end.input_fault = ""
                case Decision() | Steer() | Launch() | Delivery():
                    entry.hand_on(end)
                case Oversized() if status == "closed":
                    end.input_fault = "size"
                case Inject():
                    end.note = entry.note
                    end.standing = end.undone = end.half_undone = ()
                    was_told = bool(messages)
                case Metadata():
                    end.metadata = entry.metadata or None
                case Stop() if status == "closed" and entry.input_fault:
                    end.input_fault = entry.input_fault
        left = doubts.left(was_told=was_told)
        if left != [*doubts.opening] or (left and begin.doubts_turn is None):
            end.keep_doubts(left, self.turn)
        self.add(end)

    async def boundary(self) -> Boundary:
        """The latest one of a session that has records."""
        assert self.last
        if self.last.kind in (End.kind, Rewind.kind):
            if self._boundary is None or self._boundary.position != self.last.position:
                self._boundary = parse(self.last, Boundary)
            return self._boundary
        begin = parse([*await self.read(self.last.turn, kind=Begin.kind), self.last][0], Begin)
        for record in await self.read(self.last.turn, kind=Metadata.kind):
            begin.metadata = parse(record, Metadata).metadata or None
        return begin

    async def boundary_now(self) -> Boundary:
        """With all that an unfinished run has changed."""
        boundary = await self.boundary()
        assert self.last
        return RunLog(await self.read(self.last.turn)).boundary() if isinstance(boundary, Begin) else boundary

    async def doubts_at(self, boundary: Boundary) -> list[Doubt]:
        """The session's calls of unknown outcome at one of its records."""
        if boundary.doubts is not None:
            return boundary.doubts
        if not upgrade.lists_doubts(boundary):
            return Summary().fold((await self.read())[: boundary.position + 1]).in_doubt()
        if (turn := boundary.doubts_turn) is None:
            return []
        for record in await self.read(turn, kind=End.kind) or await self.read(turn, kind=Rewind.kind):
            if (doubts := parse(record, Boundary).doubts) is not None:
                return doubts
        raise StoreError(f"Session {self.session_id!r} lacks the record of its calls in doubt. Restore a backup.")

    async def is_intact(self) -> bool:
        """For a reader without the lease: whether the session that it began to read has not been deleted since."""
        if (last := self.last) is None:
            return True
        newest = await call_store(self.store, lambda: self.store.last(self.session_id or ""))
        return newest == last or last in await self.read(last.turn, kind=last.kind)

    async def belongs_to(self, owner: Mapping[str, str] | None, is_user: bool) -> bool:
        """Whether the session's metadata has all of the owner's. One with no records yet is anybody's."""
        if not (owner and self.last):
            return True
        boundary = await self.boundary()
        if is_user and not admits_user(boundary, owner):
            return False
        return owner.items() <= (boundary.metadata or {}).items()

    async def delete(self) -> None:
        SHELVES.forget(self.session_id or "")
        await call_store(self.store, lambda: self.store.delete(self.session_id or "", self._owner))
        self.last = None

    async def read(self, turn: int | None = None, **filters: Any) -> list[Record]:
        filters |= {} if turn is None else {"turns": range(turn, turn + 1)}
        return await call_store(self.store, lambda: self.store.read(self.session_id or "", **filters))

    async def of_run(self, run_id: str, kind: str) -> list[Record]:
        if run_id == self.run_id:  # it may not be stored yet, or ever
            return [record for record in self.records if record.kind == kind]
        return await self.read(run_id=run_id, kind=kind) if self.session_id is not None else []

    def ends_now(self, indexes: Iterable[int]) -> Iterator[tuple[int, str, End]]:
        """The index, run id and `end` record of each of these turns, which are in rising order. Files come whole."""
        by_stored = dict(zip(self.stored_turns(indexes := [*indexes]), indexes, strict=True))
        records = [*ends_in(self._read_now, by_stored)]
        if [record.turn for record in records] != [*by_stored]:
            raise lacks_turns(self.session_id)
        for record in records:
            end = parse(record, End)
            self.files.fill_in(end.messages)
            yield by_stored[record.turn], record.run_id, end

    def turns_now(self, wanted: range) -> list[Turn]:
        """Ended turns, as history. Each is read once."""
        if indexes := sorted(turn for turn in wanted if turn not in self.loaded):
            reader = self._turn_reader or TurnReader(self.store, self.session_id or "", self._read_now, self.files)
            self._turn_reader = reader
            turns = reader.turns(self.stored_turns(indexes), is_keeping=self.next_turn > MIN_TURNS)
            for index, (turn, note) in zip(indexes, turns, strict=True):
                self.loaded.setdefault(index, turn)
                self.notes[index] = note
        return [self.loaded[turn] for turn in wanted]

    async def turns(self, wanted: range) -> list[Turn]:
        return await call_store(self.store, lambda: self.turns_now(wanted)) if wanted else []

    def release_turns(self) -> None:
        """Hand those that were read on to the session's next run in this process."""
        if self._turn_reader:
            self._turn_reader.keep()
            self._turn_reader = None
        self.loaded.clear()
        self.shortened.clear()

    @property
    def _read_now(self) -> Read:
        """It does not refer to the journal, since a file that has it may outlive the run."""
        return partial(self.store.read, self.session_id or "")

    @property
    def files(self) -> FileReader:
        self._files = self._files or FileReader(self._read_now)
        return self._files

    async def adopt_files(self, messages: Sequence[Message]) -> None:
        """Of stored messages that came from elsewhere than `turns`."""
        if any(message.attachments for message in messages):
            await call_store(self.store, partial(self.files.adopt, messages))

    async def read_files(self, messages: Sequence[Message]) -> None:
        """Now, so that whoever uses their data does not hold up the loop."""
        if unread := self.files.unread(messages):
            await call_store(self.store, partial(self.files.fetch, unread))

    @property
    def has_named_files(self) -> bool:
        return self._files is not None and self._files.is_used
