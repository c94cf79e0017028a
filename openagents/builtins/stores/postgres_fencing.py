"""Notices that a failover has lost records which the server had confirmed, and bars their sessions."""

import logging
from collections import OrderedDict
from typing import Any, NamedTuple

from openagents import StoreError
from openagents.builtins.stores import postgres_statements as sql
from openagents.builtins.stores.postgres_changes import key_of
from openagents.builtins.stores.rows import to_bytes, to_session_ids

REMEMBERED_SESSIONS = 10_000
"""Sessions whose latest write a process remembers, to notice a failover that has lost it."""


class LogPlace(NamedTuple):
    """Places in the server's write-ahead log. All are None if it does not show them."""

    cluster: int | None  # a primary and its replicas have the same. No other's log can be compared with theirs
    recovered_to: int | None  # where its last recovery ended, as when it was promoted
    written_to: int | None


class Receipts:
    """Tells which sessions' latest writes the server had confirmed to this process, and no longer has in its log."""

    def __init__(self) -> None:
        self._latest: OrderedDict[str, tuple[int, int]] = OrderedDict()
        self._cluster: int | None = None
        self._recovered_to: int | None = None
        self.missing: dict[str, int] = {}  # the next position that each should have

    def keep(self, session_id: str, next_position: int, place: LogPlace) -> None:
        if place.written_to is None:
            return
        self._latest[session_id] = next_position, place.written_to
        self._latest.move_to_end(session_id)
        if len(self._latest) > REMEMBERED_SESSIONS:
            self._latest.popitem(last=False)

    def forget(self, session_id: str) -> None:
        """Any thread may call it."""
        self._latest.pop(session_id, None)

    def check(self, place: LogPlace) -> None:
        if place.cluster != self._cluster:  # as after an upgrade, or a move by pg_dump
            self._latest.clear()
            self._cluster = place.cluster
        if place.recovered_to is None or place.recovered_to == self._recovered_to:
            return
        latest = self._latest
        self._latest = OrderedDict()
        self._recovered_to = place.recovered_to
        for session_id, (next_position, written_to) in [*latest.items()]:
            if written_to >= place.recovered_to:
                self.missing[session_id] = next_position

    def fence(self, connection: Any) -> None:
        """Keep every process from writing to the sessions that are `missing` records."""
        missing = self.missing
        fenced = connection.ask(sql.FENCE, ([*map(key_of, missing)], [*map(to_bytes, missing)], [*missing.values()]))
        missing.clear()
        for session_id in to_session_ids(fenced, "PostgreSQL"):
            logging.getLogger("openagents").error("%s", records_lost(session_id))


def records_lost(session_id: str) -> StoreError:
    return StoreError(
        f"PostgreSQL has lost records of session {session_id!r:.200} that it had confirmed, as in a failover to a "
        "replica that lagged, or a return to a backup. A tool may have acted with no record left, so nothing more is "
        "written to the session. Check what its tools did. Then delete it, or set its is_fenced to false in "
        "openagents_sessions."
    )
