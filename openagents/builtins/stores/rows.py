"""Ids as bytes, and a database's rows as records. A row may have been damaged, so nothing in it is taken on trust."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

from openagents import Record, StoreError

COLUMN_TYPES = (int, int, bytes, str, str)


def to_bytes(name: str) -> bytes:
    """A database's text cannot hold a NUL or a lone surrogate, and an id may."""
    return name.encode(errors="surrogatepass")


def to_records(rows: Iterable[Sequence[Any]], session_id: str, place: str) -> list[Record]:
    records = []
    for row in rows:
        position, turn, run, kind, data = row
        if tuple(map(type, row)) != COLUMN_TYPES or (run_id := _to_id(run)) is None or min(position, turn) < 0:
            raise StoreError(
                f"Record {position!r:.20} of session {session_id!r:.200} in {place} is damaged. Restore a backup."
            )
        records.append(Record(position, turn, run_id, kind, data))
    return records


def to_last(row: Sequence[Any] | None, session_id: str, place: str) -> Record | StoreError | None:
    """The newest record, for whoever has just taken the lease. Damage is returned, since the lease stands."""
    try:
        return to_records([row], session_id, place)[0] if row else None
    except StoreError as error:
        return error


def to_text(value: bytes) -> str:
    return value.decode(errors="surrogatepass")


def to_session_ids(rows: Iterable[Sequence[Any]], place: str) -> list[str]:
    """A damaged id is skipped, so that it hides no other session."""
    session_ids = []
    for (name,) in rows:
        if (session_id := _to_id(name)) is None:
            logging.getLogger("openagents").warning("Skipping a session in %s with the damaged id %.200r.", place, name)
        else:
            session_ids.append(session_id)
    return session_ids


def _to_id(value: object) -> str | None:
    try:
        return to_text(value) if isinstance(value, bytes) else None
    except UnicodeDecodeError:
        return None
