"""What the PostgreSQL store knows of locks and outages."""

import math
import time

from openagents import LeaseLost, StoreError

SPELL_GAP_S = 2


class LockedOut(StoreError):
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


def locked_too_long(what: str, seconds: float) -> LockedOut:
    return LockedOut(
        f"Another transaction has kept {what} locked in PostgreSQL for {seconds:g} s. Find it in pg_stat_activity, "
        "and end it. An interrupted run continues if it is sent again with the same run_id."
    )


def lease_lost(session_id: str) -> LeaseLost:
    return LeaseLost(
        f"Another owner has taken session {session_id!r:.200}, so nothing was written. Was this process stalled "
        "or cut off for longer than lease_ms? To get the run's outcome, send it again with the same run_id."
    )
