"""The default session store."""

import threading
from bisect import bisect_left
from collections.abc import Sequence
from operator import attrgetter

from openagents import LeaseLost, Record, session_store
from openagents.builtins.forks import reset_after_fork

TURN = attrgetter("turn")


@session_store(name="in_memory")
class InMemoryStore:
    """Keep sessions in this process, until it ends or they are deleted."""

    blocking = False

    def __init__(self) -> None:
        self._journals: dict[str, list[Record]] = {}
        self._turn_of_run: dict[tuple[str, str], int] = {}
        self._start_without_owners()
        reset_after_fork(self, InMemoryStore._start_without_owners)

    def _start_without_owners(self) -> None:
        self._lock = threading.Lock()
        self._owners: dict[str, str] = {}

    def acquire(self, session_id: str, owner: str) -> bool:
        with self._lock:
            return self._owners.setdefault(session_id, owner) == owner

    def release(self, session_id: str, owner: str) -> None:
        with self._lock:
            if self._owners.get(session_id) == owner:
                del self._owners[session_id]

    def append(self, session_id: str, owner: str, records: Sequence[Record], durable: bool) -> None:
        with self._lock:
            self._check_owner(session_id, owner)
            if records[0].position != len(self._journals.get(session_id, ())):
                raise LeaseLost(f"Session {session_id!r} was written by someone else. Resume it again.")
            self._journals.setdefault(session_id, []).extend(records)
            for record in records:
                self._turn_of_run[session_id, record.run_id] = record.turn

    def read(
        self, session_id: str, *, turns: range | None = None, kind: str | None = None, run_id: str | None = None
    ) -> list[Record]:
        with self._lock:
            records = self._journals.get(session_id, [])
            if run_id is not None:
                turn = self._turn_of_run.get((session_id, run_id), -1)
                records = _within(records, range(turn, turn + 1))
            if turns is not None:
                records = _within(records, turns)
            return [record for record in records if kind in (None, record.kind)]

    def last(self, session_id: str) -> Record | None:
        with self._lock:
            return self._journals[session_id][-1] if session_id in self._journals else None

    def sessions(self) -> list[str]:
        with self._lock:
            return list(self._journals)

    def delete(self, session_id: str, owner: str) -> None:
        with self._lock:
            self._check_owner(session_id, owner)
            for record in self._journals.pop(session_id, ()):
                self._turn_of_run.pop((session_id, record.run_id), None)

    def _check_owner(self, session_id: str, owner: str) -> None:
        if self._owners.get(session_id) != owner:
            raise LeaseLost(f"Session {session_id!r} has another owner. Resume it again.")


def _within(records: list[Record], turns: range) -> list[Record]:
    return records[bisect_left(records, turns.start, key=TURN) : bisect_left(records, turns.stop, key=TURN)]
