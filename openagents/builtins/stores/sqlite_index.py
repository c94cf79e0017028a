"""The summaries in a SQLite file, and the listing that orders them."""

from collections.abc import Sequence
from operator import attrgetter
from sqlite3 import Connection
from typing import Any, NamedTuple

from openagents import Record
from openagents.builtins.stores import sqlite_said
from openagents.builtins.stores.database_store import (
    DUE,
    DUE_STATE,
    PREFIX_BYTES,
    Page,
    fold_rows,
    state_of,
    tags_of,
)
from openagents.journal import READ_KINDS, Said, Summary

NEWEST = "ORDER BY turn DESC, position DESC LIMIT 1"
# The casts make a damaged lease one that has lapsed, where it would otherwise bar its session for good.
LEASE = "owner, CAST(seat AS INTEGER), CAST(expires AS REAL), CAST(seconds AS REAL)"
# A name that has turned into text may not be UTF-8, and reading it would fail the whole list.
NAME = "iif(typeof(name) = 'text', hex(name), name)"
# The turn of the record before :position, which lets the index by turn find what follows it.
FROM_POSITION = """
    session = :session AND position >= :position AND turn >= coalesce((
        SELECT turn FROM records WHERE session = :session AND position < :position
        ORDER BY turn DESC, position DESC LIMIT 1
    ), 0) ORDER BY turn, position
"""
# Text is read as bytes, so that text that is not UTF-8 spoils one summary and not the whole query.
UNSEEN = f"""
    SELECT position, turn, run_id, CAST(kind AS BLOB), CASE
        WHEN typeof(data) <> 'text' THEN NULL
        WHEN kind IN {tuple(sorted(READ_KINDS))} OR position = :last THEN CAST(data AS BLOB) ELSE x''
    END FROM records WHERE {FROM_POSITION}
"""
SAVE = """
    INSERT INTO summaries (session, position, folded) VALUES (?, ?, ?)
    ON CONFLICT (session) DO UPDATE SET position = excluded.position, folded = excluded.folded
"""
LIST = f"""
    REPLACE INTO listing (session, tag, state, updated, prefix)
    SELECT id, ?, ?, ?, coalesce(substr(name, 1, {PREFIX_BYTES}), x'') FROM sessions WHERE id = ?
"""
HAS_TAG = "AND EXISTS (SELECT 1 FROM listing other WHERE other.session = listing.session AND other.tag = ?)"
BY_TIME = "listing INDEXED BY listing_by_time"
PAGE = f"""
    SELECT * FROM (
        SELECT session FROM {BY_TIME} CROSS JOIN sessions ON id = session
        WHERE state = ? AND tag = ? {{}} AND (updated, prefix) <= (?, ?) AND (updated, name) < (?, ?) AND updated >= ?
        ORDER BY updated DESC, prefix DESC, name DESC LIMIT ?
    )
"""
TIME_AFTER = f"""
    SELECT updated FROM {BY_TIME} WHERE state = ? AND tag = ? {{}} AND updated <= ?
    ORDER BY updated DESC LIMIT 1 OFFSET ?
"""
LISTED = f"""
    SELECT {NAME}, CAST(folded AS BLOB), {LEASE} FROM ({{}})
    CROSS JOIN summaries USING (session) CROSS JOIN sessions ON id = session LEFT JOIN leases USING (name)
"""
# These change nothing that a worker looks for, in a run that is under way. Whoever lists sessions folds them in first.
QUIET_KINDS = frozenset(("inject", "ask", "start", "result"))
MAX_BACKLOG = 64
_kind_of = attrgetter("kind")


class Backlog(NamedTuple):
    """A session's summary as its writer last stored it, and the records that it has written since."""

    summary: Summary
    records: Sequence[Record] = ()


def take_in(
    connection: Connection, session: int, backlog: Backlog | None, records: Sequence[Record], may_catch_up: bool
) -> Backlog:
    """For records that are about to be inserted. Storing the summary at every step would double a step's cost."""
    position = records[0].position
    if backlog and backlog.summary.position + len(backlog.records) != position:
        backlog = None
    if backlog and _can_wait(backlog, records):
        return Backlog(backlog.summary, [*backlog.records, *records])

    if position:
        [(stored,)] = connection.execute("SELECT max(position) FROM summaries WHERE session = ?", [session])
        if backlog is None or stored != backlog.summary.position:  # a listing may have caught it up
            if stored != position and not may_catch_up:
                raise BlockingIOError
            backlog = Backlog(catch_up(connection, session))
        elif backlog.records:
            connection.execute("DELETE FROM lagging WHERE session = ?", [session])
    else:
        backlog = Backlog(Summary())
    _advance(connection, session, backlog.summary, [*backlog.records, *records])
    return Backlog(backlog.summary)


def _can_wait(backlog: Backlog, records: Sequence[Record]) -> bool:
    summary = backlog.summary
    is_under_way = not (summary.ended or summary.stopped or summary.is_suspended or summary.pending)
    is_quiet = QUIET_KINDS.issuperset(map(_kind_of, records))
    return is_under_way and is_quiet and len(backlog.records) < MAX_BACKLOG


def catch_up(connection: Connection, session: int) -> Summary:
    """Store and return a summary of all the session's records. Call it within a transaction."""
    stored = connection.execute("SELECT CAST(folded AS BLOB) FROM summaries WHERE session = ?", [session]).fetchone()
    summary = Summary.from_json(stored and stored[0])
    newest = f"SELECT CAST(position AS INTEGER) FROM records WHERE session = ? {NEWEST}"
    if (last := connection.execute(newest, [session]).fetchone()) and last[0] >= summary.position:
        rows = connection.execute(UNSEEN, {"session": session, "position": summary.position, "last": last[0]})
        said = Said()
        fold_rows(summary, ((*row[:3], _text(row[3]), _text(row[4])) for row in rows), last[0] + 1, said)
        rows.close()
        sqlite_said.save(connection, session, said)
        connection.execute(SAVE, (session, summary.position, summary.to_json()))
        _relist(connection, session, summary)
    connection.execute("DELETE FROM lagging WHERE session = ?", [session])
    return summary


def _text(value: bytes | None) -> str | None:
    return value if value is None else value.decode(errors="replace")


def _advance(connection: Connection, session: int, summary: Summary, records: Sequence[Record]) -> None:
    """Fold in records that are about to be inserted. Coming first keeps them from marking the session as lagging."""
    metadata = dict(summary.metadata)
    was_doubtful = summary.is_doubtful
    was_due = summary.due is not None
    said = Said()
    summary.fold(records, said)
    sqlite_said.save(connection, session, said)
    connection.execute(SAVE, (session, summary.position, summary.to_json()))

    place = state_of(summary), summary.updated, session
    is_listed = connection.execute("UPDATE listing SET state = ?, updated = ? WHERE session = ?", place).rowcount
    has_same_tags = summary.metadata == metadata and summary.is_doubtful == was_doubtful and not summary.role
    if not (is_listed and has_same_tags) or was_due or summary.due is not None:
        _relist(connection, session, summary)


def _relist(connection: Connection, session: int, summary: Summary) -> None:
    place = state_of(summary), summary.updated, session
    connection.execute("DELETE FROM listing WHERE session = ?", [session])
    connection.executemany(LIST, [(tag, *place) for tag in tags_of(summary)])
    if (due := summary.due) is not None:
        connection.execute(LIST, (DUE, DUE_STATE, -due, session))


def listed(connection: Connection, wanted: list[Page] | bytes, scan_for: str) -> list[Any]:
    """Rows of a name, a summary and a lease. One statement reads all pages, so that no session is on two."""
    if isinstance(wanted, bytes):
        return connection.execute(
            LISTED.format("SELECT id AS session FROM sessions WHERE name = ?"), [wanted]
        ).fetchall()
    start, is_found = (sqlite_said.FOUND, sqlite_said.IS_FOUND) if scan_for else ("", "")
    values: list[Any] = sqlite_said.matching(scan_for) if scan_for else []
    pages = []
    for state, tags, limit, (updated, name), since, terms in wanted:
        pages.append(PAGE.format(is_found + HAS_TAG * (len(tags) - 1) + sqlite_said.HAS_TERM * len(terms)))
        values += [state, *tags, *(value for term in terms for value in sqlite_said.matching(term))]
        values += [updated, name[:PREFIX_BYTES], updated, name, since, -1 if limit is None else limit]
    return connection.execute(start + LISTED.format(" UNION ALL ".join(pages)), values).fetchall()


def times_after(connection: Connection, pages: list[Page], count: int) -> list[float]:
    times = []
    for page in pages:
        query = TIME_AFTER.format(HAS_TAG * (len(page.tags) - 1))
        times += [time for (time,) in connection.execute(query, (page.state, *page.tags, page.before[0], count))]
    return times
