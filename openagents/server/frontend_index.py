"""Finds a front end's messages in a session, reading only the turns that are new since the request before.

A store finds a run by its whole id, of which a message's id is only the start. So a process keeps the ids of the
sessions that it has served lately, and checks them against the journal at each request.
"""

import re
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from openagents import Runtime, SessionInfo, Turn, journal
from openagents.journal import Begin, Steer
from openagents.server.reading import records_in

GENERATION = re.compile(r"~[0-9a-f]{16}$")
MAX_INDEXED_TURNS = 200_000
"""Turns whose ids a process keeps for front ends. A session that has dropped out is read whole once more."""


class Joining(NamedTuple):
    """A message that was `sent_as` one run id joined the waiting run `run_id`."""

    sent_as: str
    run_id: str


class Found(NamedTuple):
    """What a transcript has of some messages, by their ids: the runs that they began, and those that they joined.

    `before` has, by the id of a run that one began, that of the run before it.
    """

    began: dict[str, str]
    joined: dict[str, Joining]
    before: dict[str, str]
    last_turn: Turn | None


def message_id_of(run_id: str) -> str:
    """A message's own id comes back as it is, so a history rebuilt from a transcript may use either."""
    return GENERATION.sub("", run_id)


class SessionIndex:
    """Its dicts are by message id, and have the index of the first turn with that message. They are in that order."""

    def __init__(self) -> None:
        self.run_ids: list[str] = []
        self._began: dict[str, int] = {}
        self._joined: dict[str, int] = {}
        self._sent_as: dict[str, str] = {}
        self._mark: tuple[str, str] | None = None  # a run's id and nonce, which no later session of this id will have

    async def find(self, runtime: Runtime, info: SessionInfo, message_ids: Sequence[str]) -> Found:
        turns = await self._catch_up(runtime, info)
        began = {each: self.run_ids[self._began[each]] for each in message_ids if each in self._began}
        joined = {
            each: Joining(self._sent_as[each], self.run_ids[self._joined[each]])
            for each in message_ids
            if each in self._joined
        }
        indexes = (self._began[each] for each in began)
        before = {self.run_ids[index]: self.run_ids[index - 1] for index in indexes if index}
        return Found(began, joined, before, turns[-1] if turns else None)

    async def _catch_up(self, runtime: Runtime, info: SessionInfo) -> list[Turn]:
        """Returns the turns that it read. The last known one is among them, since a message may have joined it."""
        session_id = info.session_id
        # The new mark is read before the turns and the old one after, so that a deletion in between is noticed.
        mark = await _mark_of(runtime, session_id, info.run_id)
        start, turns = await self._since_last_shared(runtime, info)
        if start and not (self._mark and self._mark == await _mark_of(runtime, session_id, self._mark[0])):
            start, turns = 0, await runtime.transcript(session_id)
        steers = await records_in(runtime, session_id, {turn.run_id for turn in turns}, Steer.kind)

        self._mark = mark
        self._forget_from(start)
        indexes = {turn.run_id: index for index, turn in enumerate(turns, start)}
        self.run_ids += [turn.run_id for turn in turns]
        for run_id, index in indexes.items():
            self._began.setdefault(message_id_of(run_id), index)
        for record in steers:
            steer = journal.parse(record, Steer)
            message_id = message_id_of(steer.id)
            if steer.ends_waits and message_id not in self._joined:
                self._joined[message_id] = indexes[record.run_id]
                self._sent_as[message_id] = steer.id
        return turns

    async def _since_last_shared(self, runtime: Runtime, info: SessionInfo) -> tuple[int, list[Turn]]:
        """The transcript from a turn that no rewind has dropped, and its index. Those before it are then unchanged."""
        step = 1
        while True:
            start = max(min(len(self.run_ids), info.turns) - step, 0)
            turns = await runtime.transcript(info.session_id, start)
            if not start or (turns and turns[0].run_id == self.run_ids[start]):
                return start, turns
            step *= 2

    def _forget_from(self, start: int) -> None:
        del self.run_ids[start:]
        for known in (self._began, self._joined):
            while known and next(reversed(known.values())) >= start:
                message_id, _ = known.popitem()
                if known is self._joined:
                    del self._sent_as[message_id]


class MessageIndex:
    """An app's indexes, by session, with the one that was used last at the end."""

    def __init__(self) -> None:
        self._sessions: OrderedDict[str, SessionIndex] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    async def find(self, runtime: Runtime, info: SessionInfo | None, message_ids: Sequence[str]) -> Found:
        if info is None:
            return Found({}, {}, {}, None)
        with self._lock:  # it is taken out while in use, so that no two requests change it at once
            index = self._take(info.session_id)
        found = await index.find(runtime, info, message_ids)
        with self._lock:
            self._take(info.session_id)
            while self._sessions and self._size + _size_of(index) > MAX_INDEXED_TURNS:
                self._take(next(iter(self._sessions)))
            self._sessions[info.session_id] = index
            self._size += _size_of(index)
        return found

    def _take(self, session_id: str) -> SessionIndex:
        if index := self._sessions.pop(session_id, None):
            self._size -= _size_of(index)
        return index or SessionIndex()


def _size_of(index: SessionIndex) -> int:
    return len(index.run_ids) + 4  # an empty one takes as much memory as a few turns


async def _mark_of(runtime: Runtime, session_id: str, run_id: str) -> tuple[str, str] | None:
    records = await runtime.records(session_id, run_id)
    return (run_id, journal.parse(records[0], Begin).nonce) if records else None
