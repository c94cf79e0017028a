"""Gives the requests of a stored run. It needs no config, and runs no plugin."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from openagents.attachments import all_inline
from openagents.engine.requests.matching import keys_of
from openagents.engine.requests.sources import DAMAGE, Assembler, checksum, flattened, kept_by, numbers_in
from openagents.errors import OpenAgentsError
from openagents.journal import upgrade
from openagents.journal.files import FileReader, Read
from openagents.journal.reader import RunLog, as_history, parse
from openagents.journal.records import (
    FIRST,
    Ask,
    Begin,
    Delivery,
    End,
    Entry,
    Handoff,
    Memo,
    Outline,
    Requested,
    Result,
    Spent,
    Steer,
    SubAgent,
    TurnsRead,
    Unanswered,
    parent_keys,
)
from openagents.journal.records.places import named_files
from openagents.journal.store import SessionStore
from openagents.messages import Message, Usage, well_formed
from openagents.records import Record, RunRecords, SentRequest

GAPS = {
    "hook": "A hook changed it. Its messages are as they were before that, apart from the system message.",
    "withheld": "Some messages were not stored, since they may quote what a hook withholds.",
    "options": "Its headers, query and body were not stored, since they may hold a key.",
    "rough": "Earlier turns were cut or reworded for this model, and are given as they were before that.",
    "unstorable": "It held something that cannot be stored.",
}
NO_TURNS = "What it had of earlier turns could not be read from the store."
ALTERED = "It may differ from what was sent: a plugin seems to have changed a message in place, after that was stored."
NO_OUTLINE = "It was not stored: an earlier release made it, or on_input did. This is only what other records show."


def in_session(records: Sequence[Record], store: SessionStore, session_id: str) -> RunRecords:
    own = RunRecords(records)
    own.read = partial(store.read, session_id)
    return own


def of_result(records: Sequence[Record]) -> list[SentRequest]:
    if not records:  # a runner may give the outcome without the journal
        return []
    log = RunLog(records)
    read = records.read if isinstance(records, RunRecords) and log.turn else None
    with suppress(OpenAgentsError):  # a result outlives its store, and its session
        if read and read(run_id=log.run_id, kind=Begin.kind) == records[:1]:
            return rebuilt(log, read)
    return rebuilt(log, None)


def rebuilt(log: RunLog, read: Read | None) -> list[SentRequest]:
    return _Rebuilder(log, read).requests()


class _StoredTurns:
    """Reads only what is asked for, and that once."""

    def __init__(self, log: RunLog, read: Read | None) -> None:
        self._log = log
        self._read: Read = read or (lambda **_: [])
        self._turns: dict[int, tuple[list[Message], str]] = {}
        self._memos: dict[str, Memo] = {}
        self._files = FileReader(read) if read else None
        self.find_files([message for memo in log.of(Memo) for message in memo.messages()])

    def find_files(self, messages: list[Message]) -> None:
        if self._files:
            self._files.fill_in(messages)
        for file, _ in named_files(messages):  # the session is gone, which the request's checksum will show
            file.data = ""

    def briefing(self, briefing_id: str) -> Any:
        """Most are spelled out in the first turn."""
        for turns in (range(min(self._log.turn, 1)), range(1, self._log.turn)):
            for kind in (Ask.kind, Spent.kind, Unanswered.kind) if turns else ():
                for record in self._read(turns=turns, kind=kind):
                    spelled = parse(record, Requested).spelled_out if briefing_id in record.data else {}
                    if briefing_id in spelled:
                        return spelled[briefing_id]
        return None

    def messages(self, turns: TurnsRead) -> list[Message] | None:
        try:
            kept = kept_by({name: self._memo(name) for name in turns.memos}, turns)
            for start, stop in turns.ranges:
                self._load([number for number in range(start, stop) if not (number in kept or number in self._turns)])
            return flattened([kept.get(x) or self._turns[x] for x in numbers_in(turns)], turns.has_notes)
        except KeyError:
            return None

    def _load(self, numbers: list[int]) -> None:
        by_stored = dict(zip(self._log.begin.stored_turns(numbers), numbers, strict=True))
        for record in self._read(turns=range(min(by_stored), max(by_stored) + 1), kind=End.kind) if numbers else ():
            if record.turn in by_stored:
                end = parse(record, End)
                self.find_files(end.messages)
                self._turns[by_stored[record.turn]] = as_history(record.run_id, end).messages, end.note

    def _memo(self, name: str) -> Memo:
        if name not in self._memos:
            turn = (self._log.begin.memo_turns or {})[name]
            for kind in (upgrade.TRIM, Memo.kind):
                for record in self._read(turns=range(turn, turn + 1), kind=kind):
                    if (memo := parse(record, Memo)).hook == name and not memo.owner:
                        self._memos[name] = memo
            self.find_files(self._memos[name].messages())
        return self._memos[name]


class _Rebuilder:
    def __init__(self, log: RunLog, read: Read | None) -> None:
        self._log = log
        self._assembler = Assembler(log.entries, _StoredTurns(log, read))
        self._agents = {"": log.begin.agent_id}  # by key
        self._threads: dict[str, list[Entry]] = {"": []}  # the same, with the records of each one's conversation
        self._said: dict[int, list[Message]] = {}
        self._faults: dict[int, str] = {}  # by position
        self._outlines: dict[int, Outline] = {}
        at_end = log.end.messages if log.end and log.end.status == "completed" else []
        of_calls = all_inline([message for message in at_end if message.call_id or message.tool_calls])
        self._at_end = dict(zip(keys_of(of_calls), of_calls, strict=True))
        self._input_was_changed = bool(at_end) and at_end[0] != log.begin.message

    def requests(self) -> list[SentRequest]:
        numbered = []
        latest = 0
        for entry in self._log.entries:
            if isinstance(entry, Requested) and (outline := entry.full_outline):
                latest = max(latest, outline.number)
                numbered.append((outline.number, self._from_outline(entry, outline)))
            elif isinstance(entry, Spent) or (isinstance(entry, Ask) and entry.paid.model_calls):
                numbered.append((latest, self._from_other_records(entry)))
            self._follow(entry)
        return [request for _, request in sorted(numbered, key=lambda pair: pair[0])]

    def _follow(self, entry: Entry) -> None:
        if isinstance(entry, SubAgent | Handoff):
            self._agents[entry.span] = entry.agent_id
        if isinstance(entry, SubAgent):
            self._threads[entry.key] = [entry]
        elif isinstance(entry, Begin | Steer | Delivery):
            self._threads[""].append(entry)
        elif isinstance(entry, Result) or (isinstance(entry, Ask) and entry.kept):
            self._threads.get(entry.key.rpartition("/")[0], []).append(entry)

    def _owner_of(self, entry: Entry) -> str:
        return next((key for key in parent_keys(entry.span) if key in self._agents), "")

    def _described(self, entry: Requested, messages: list[Message], taken_out: int = 0) -> SentRequest:
        count = len(messages) - taken_out
        stand_ins = self._assembler.stand_ins
        has_drafts = stand_ins and not stand_ins.keys().isdisjoint(map(id, messages))
        usage = entry.paid if isinstance(entry, Ask) else getattr(entry, "usage", Usage())
        return SentRequest(
            messages[:count],
            [*(self._assembler.briefing(entry.tools_id) or ())],
            span_id=self._log.begin.nonce + entry.span,
            agent_id=self._agents[self._owner_of(entry)],
            model=entry.model or entry.provider,
            usage=usage,
            taken_out=messages[count:],
            _screened=[*map(stand_ins.get, map(id, messages), messages)] if has_drafts else None,
        )

    def _from_outline(self, entry: Requested, outline: Outline) -> SentRequest:
        if outline.sources and (base := self._outlines.get(outline.sources[0])):
            schema_at = base.schema_at or outline.sources[0]
            outline = replace(outline, schema_at=schema_at, unread_turns=base.unread_turns, taken_out=base.taken_out)
            if base.sources:
                outline.known = outline.known or base.known
        self._outlines[entry.position] = outline
        assembler = self._assembler
        try:
            messages = assembler.grown(entry, outline.sources) if outline.sources else assembler.assemble(entry)
            schema = self._outlines[outline.schema_at or entry.position].output_schema
        except DAMAGE:
            messages = []
            schema = None
        request = self._described(entry, messages, outline.taken_out)
        request.output_schema = schema
        request.options = outline.options or {}
        request.turns_left_out = outline.unread_turns
        request.time = outline.at
        request.duration_ms = outline.ms
        request.error = outline.error
        request.status = outline.status
        request.changed_by_hook = "hook" in outline.gaps
        request.gaps = [GAPS.get(gap, gap) for gap in outline.gaps]
        if fault := self._fault(entry, outline, request):
            request.gaps.append(fault)
        return request

    def _fault(self, entry: Requested, outline: Outline, request: SentRequest) -> str:
        """Why it may not pass for exact, although it was stored whole."""
        if "unstorable" in outline.gaps:
            return ""
        if outline.sources:
            fault = self._fault_of_ordinary(outline.sources[0], request.messages, was_watched=outline.known > 0)
        elif checksum(request.messages[outline.known :]) != outline.checksum:
            fault = NO_TURNS if self._assembler.lacks_turns else ALTERED
        else:
            fault = self._faults.get(outline.pieces[0][1], "") if outline.known else ""
        self._faults[entry.position] = fault
        return NO_TURNS if entry.tools_id and not request.tools else fault

    def _fault_of_ordinary(self, base: int, messages: list[Message], *, was_watched: bool) -> str:
        """It has no checksum. But if a provider changed a message in place, the run's last record shows that."""
        if not messages or (base == FIRST and self._assembler.lacks_turns):
            return NO_TURNS
        if (fault := self._faults.get(base, "")) or was_watched:
            return fault
        if self._input_was_changed:
            return ALTERED
        news = messages
        if base != FIRST and ((before := self._outlines[base]).sources or before.taken_out):  # checked, or cut
            news = messages[len(self._assembler.sent[base]) - before.taken_out :]
        return "" if [*map(self._at_end.get, keys_of(news), news)] == news else ALTERED

    def _from_other_records(self, entry: Spent | Ask) -> SentRequest:
        messages = []
        if isinstance(entry, Ask):
            for each in [*self._threads[self._owner_of(entry)], entry]:
                if each.position not in self._said:
                    self._said[each.position] = self._assembler.said_in(each)
                messages += self._said[each.position]
            messages = well_formed(messages[:-1])  # the last is its own reply
            if instructions := self._assembler.briefing(entry.instructions_id):
                messages.insert(0, Message("system", instructions))
                if entry.private:  # a hook may have put the notes in them
                    self._said[-entry.position] = messages[:1]
                    self._assembler.withhold(messages[0])
        request = self._described(entry, messages)
        request.time = entry.at - entry.ms / 1000
        request.duration_ms = entry.ms
        request.gaps = [NO_OUTLINE]
        return request
