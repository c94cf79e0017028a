"""What the PostgreSQL store knows of locks, outages and failovers."""

import math
import time
from collections import OrderedDict
from typing import NamedTuple

from openagents import LeaseLost, StoreError

SPELL_GAP_S = 2
REMEMBERED_SESSIONS = 10_000
"""Sessions whose latest write a process remembers, to notice a failover that has lost it."""


class Locked(StoreError):
    """Another transaction's lock was in the way, and nothing was changed."""


class Spell:
    """A time in which one obstacle is met again and again."""

    def __init__(self) -> None:
        self._began = self._last_met = -math.inf

    @property
    def is_over(self) -> bool:
        return time.monotonic() - self._last_met > SPELL_GAP_S

    def meet(self) -> float:
        """Returns the seconds that it has lasted."""
        now = time.monotonic()
        if self.is_over:
            self._began = now
        self._last_met = now
        return now - self._began


class LogPlace(NamedTuple):
    """Places in the server's write-ahead log. Both are None if it does not show them."""

    recovered_to: int | None  # where its last recovery ended, as when it was promoted
    written_to: int | None


class Receipts:
    """Tells which sessions' latest writes the server had confirmed to this process, and no longer has in its log."""

    def __init__(self) -> None:
        self._latest: OrderedDict[str, tuple[int, int]] = OrderedDict()
        self._recovered_to: int | None = None
        self.missing: dict[str, int] = {}  # the next position that each should have

    def keep(self, session_id: str, next_position: int, place: LogPlace) -> None:
        if place.written_to is None:
            return
        self._latest[session_id] = next_position, place.written_to
        self._latest.move_to_end(session_id)
        if len(self._latest) > REMEMBERED_SESSIONS:
            self._latest.popitem(last=False)

    def check(self, place: LogPlace) -> None:
        if place.recovered_to is None or place.recovered_to == self._recovered_to:
            return
        for session_id, (next_position, written_to) in self._latest.items():
            if written_to >= place.recovered_to:
                self.missing[session_id] = next_position
        self._latest.clear()
        self._recovered_to = place.recovered_to


def locked_too_long(what: str, seconds: float) -> Locked:
    return Locked(
        f"Another transaction has kept {what} locked in PostgreSQL for {seconds:g} s. Find it in pg_stat_activity, "
        "and end it. An interrupted run continues if it is sent again with the same run_id."
    )


def lease_lost(session_id: str) -> LeaseLost:
    return LeaseLost(
        f"Another owner has taken session {session_id!r:.200}, so nothing was written. Was this process stalled "
        "or cut off for longer than lease_ms? To get the run's outcome, send it again with the same run_id."
    )


def records_lost(session_id: str) -> StoreError:
    return StoreError(
        f"PostgreSQL has lost records of session {session_id!r:.200} that it had confirmed, as in a failover to a "
        "replica that lagged. A tool may have acted with no record left, so nothing more is written to the session. "
        "Check what its tools did. Then delete it, or set its is_fenced to false in openagents_sessions."
    )
