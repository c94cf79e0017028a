"""Sessions in a PostgreSQL database that many hosts may share."""

import json
import os
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt

from openagents import Record, StoreError, session_store
from openagents.builtins.stores import postgres_statements as sql
from openagents.builtins.stores.database_store import PREFIX_BYTES, Behind, DatabaseStore, Page, ReadOnly
from openagents.builtins.stores.group_commit import AGAIN, Change
from openagents.builtins.stores.leases import Lease
from openagents.builtins.stores.postgres_changes import caught_up, described, key_of, store_caught_up, to_ascii
from openagents.builtins.stores.postgres_faults import LockedOut, Spell, lease_lost, locked_too_long
from openagents.builtins.stores.postgres_fencing import LogPlace, Receipts, records_lost
from openagents.builtins.stores.rows import to_bytes, to_last, to_records, to_session_ids, to_text
from openagents.builtins.stores.watchers import Mark
from openagents.journal import Said, Summary
from openagents.toolkit import require_extra

PLACE = "PostgreSQL"
SEARCH_WAIT_S = 300
"""Seconds that PostgreSQL may take over a search, before it is taken to be unreachable."""
ACQUIRE_WAIT_S = 0.25  # for a locked row. Whoever is then refused asks again, and can be cancelled meanwhile
CATCH_UP_WAIT_S = 1  # for a locked row, before a listing reads the records instead


@dataclass(slots=True)
class Prepared:
    """What is kept of a change from one try to the next."""

    key: bytes
    summary: Summary | None
    described: dict[str, Any]
    may_be_stored: bool = False  # by a try that got no answer


@session_store(name="postgres")
class PostgresStore(DatabaseStore[Summary]):
    """Keep sessions in PostgreSQL, which any number of hosts may share. Its tables are made on first use.

    Args:
        dsn: A URL or a libpq connection string, such as "postgresql://user:password@host/database".
        lease_ms: How long a stalled process keeps its sessions. A dead one loses them in 3 seconds, unless it
            connected through a pooler.
        pool_size: The most connections for reads and writes; one more renews leases. A session holds none.
        reconnect_ms: How long a run waits for a lock, or a server that is gone, silent or read-only, and then fails.
    """

    def __init__(
        self,
        dsn: Annotated[str, Field(min_length=1)],
        lease_ms: Annotated[int, Field(gt=0, le=86_400_000)] = 10_000,
        pool_size: PositiveInt = 8,
        reconnect_ms: NonNegativeInt = 30_000,
    ) -> None:
        """Percent-encode any `@`, `/` or `%` in a URL's password. The tables go in the first schema of the
        `search_path`. Every write is flushed, even with `synchronous_commit = off`.

        Cancelling a run that waits for the server takes effect when that wait ends. After a restart or a failover,
        a process has 3 seconds to reconnect before another may take its sessions. Its runs then get `LeaseLost`.

        The tables are `openagents_sessions`, `openagents_records`, `openagents_listing`, `openagents_said`,
        `openagents_signals`, `openagents_renewals` and `openagents_schema`. Once they exist, the role needs no right to
        create.
        """
        require_extra("psycopg", "postgres")
        from openagents.builtins.stores.postgres_database import Database

        self._database = Database(dsn, pool_size, reconnect_ms / 1000)
        self._lease = timedelta(milliseconds=lease_ms)
        self._receipts = Receipts()
        self._locked: dict[str, Spell] = {}  # by session, for those that are being acquired
        super().__init__(min(lease_ms, sql.RECONNECT_GRACE_MS))

    def _commit(self, batch: list[Change]) -> list[Any]:
        try:
            rows = self._database.run(partial(self._send, batch), waits_for_locks=False)
        except LockedOut:  # a table is, or a row of another table. Only a try of each change shows which must wait
            if [change.method for change in batch] == ["acquire"]:
                self._database.hindered_at = time.monotonic()
            for change in batch:
                change.is_alone = True
            return [*map(self._put_off, batch)]

        place = LogPlace(*rows[-1][:3])
        self._receipts.check(place)
        if self._receipts.missing:
            with suppress(StoreError):  # the next write sees to it first
                self._database.reach(self._receipts.fence)
        answers = {key: (verdict, row) for _, _, _, verdict, key, *row in rows}
        outcomes = []
        for change in batch:
            try:
                outcomes.append(self._outcome(change, place, *answers.get(change.kept.key, ("refused", []))))
            except StoreError as error:
                outcomes.append(error)
        return outcomes

    def _send(self, batch: list[Change], connection: Any) -> list[Any]:
        if self._receipts.missing:
            self._receipts.fence(connection)
        if batch[0].is_alone:
            connection.lock_wait_ms = 1  # every other session's writes wait meanwhile
        for change in batch:
            change.kept = change.kept or self._prepare(connection, change)
        unhindered_s = time.monotonic() - self._database.hindered_at
        values = {
            "changes": json.dumps([change.kept.described for change in batch]),
            "process": connection.process,
            "lease": self._lease,
            "unhindered_for": timedelta(seconds=unhindered_s) if unhindered_s * 1000 < sql.RECONNECT_GRACE_MS else None,
        }
        statement = sql.COMMIT if connection.shows_log else sql.COMMIT_WITHOUT_LOG
        try:
            return list(connection.ask(statement, values, prepare=True))
        except Exception as error:
            for change in batch:
                change.kept.may_be_stored |= connection.is_cut_off_by(error)
            raise

    def _prepare(self, connection: Any, change: Change) -> Prepared:
        key = key_of(change.session_id)
        if not change.records:
            return Prepared(key, None, described(change, key, None, None))
        said = Said()
        summary = self._summary_before(connection, change, key).fold(change.records, said)
        return Prepared(key, summary, described(change, key, summary, said))

    def _outcome(self, change: Change, place: LogPlace, verdict: str, row: list[Any]) -> object:
        session_id = change.session_id
        lease = session_id, change.owner
        if verdict == "blocked":
            return self._put_off(change)
        self._locked.pop(session_id, None)
        if change.method == "release":
            return None
        if change.method == "acquire":
            if verdict == "refused":
                return False, None
            return True, self._take(lease, *row)

        if verdict == "moved":
            self._receipts.keep(session_id, change.records[-1].position + 1, place)
        elif not (change.kept.may_be_stored and self._is_stored(change)):
            is_fenced = session_id in self._receipts.missing or self._query(sql.IS_FENCED, [change.kept.key])
            return records_lost(session_id) if is_fenced else lease_lost(session_id)
        if lease in self._leases:
            self._summaries[lease] = change.kept.summary
        return None

    def _put_off(self, change: Change) -> object:
        """The outcome of a change that has met a lock."""
        now = time.monotonic()
        waited_s = locked_s = now - change.queued
        if is_acquire := change.method == "acquire":
            if change.session_id not in self._locked:
                self._locked = {name: spell for name, spell in self._locked.items() if not spell.is_over}
            locked_s = self._locked.setdefault(change.session_id, Spell()).meet()
        if locked_s >= self._database.lock_wait_s:
            return locked_too_long(f"session {change.session_id!r:.200}", self._database.lock_wait_s)
        if is_acquire and waited_s > ACQUIRE_WAIT_S:
            return False, None
        change.not_before = now + min(max(waited_s, locked_s) / 4, ACQUIRE_WAIT_S if is_acquire else 1)
        return AGAIN

    def _take(self, lease: Lease, next_position: int, summary: str | None, *last: Any) -> Record | StoreError | None:
        self._leases.add(*lease)
        self._summaries[lease] = Summary.from_json(summary if next_position else None)
        if next_position and last[0] != next_position - 1:  # written while the statement waited for its locks
            try:
                return self.last(lease[0])
            except StoreError as error:
                return error
        return to_last(last if next_position else None, lease[0], PLACE)

    def _summary_before(self, connection: Any, change: Change, key: bytes) -> Summary:
        summary = self._summaries.pop((change.session_id, change.owner), None) or Summary()
        if summary.position != change.records[0].position:
            # In a statement of its own. A rewind would not see words that another process stored while it waited.
            _catch_up_with("=", key, connection)
        return caught_up(connection, key, summary, change.records[0].position)

    def _is_stored(self, change: Change) -> bool:
        first, last = change.records[0], change.records[-1]
        stored = self.read(change.session_id, turns=range(first.turn, last.turn + 1))
        return [record for record in stored if first.position <= record.position <= last.position] == change.records

    def _renew(self, leases: list[Lease]) -> None:
        sessions, owners = [key_of(session_id) for session_id, _ in leases], [owner for _, owner in leases]

        def renew(connection: Any) -> list[Any]:
            return list(connection.ask(sql.RENEW, (sessions, owners)))

        def renew_elsewhere(connection: Any) -> None:
            connection.ask(sql.RENEW_ELSEWHERE, (self._lease, *map(list, zip(*locked_out, strict=True))))

        try:
            locked_out = self._database.reach(renew, urgent=True)
        except LockedOut:  # the whole table is
            self._database.hindered_at = time.monotonic()
            locked_out = [*zip(sessions, owners, strict=True)]
        if locked_out:
            self._database.reach(renew_elsewhere, urgent=True)

    def read(
        self, session_id: str, *, turns: range | None = None, kind: str | None = None, run_id: str | None = None
    ) -> list[Record]:
        filters: dict[str, Any] = {} if turns is None else {"turn >= %s": turns.start, "turn < %s": turns.stop}
        filters |= {} if kind is None else {"kind = %s": kind}
        filters |= {} if run_id is None else {"run = %s": key_of(run_id)}
        return sorted(self._records(" AND ".join([sql.RECORDS, *filters]), session_id, *filters.values()))

    def last(self, session_id: str) -> Record | None:
        newest = self._records(f"{sql.RECORDS} {sql.NEWEST}", session_id)
        return newest[0] if newest else None

    def _records(self, query: str, session_id: str, *values: Any) -> list[Record]:
        rows = self._query(query, (key_of(session_id), *values))
        return to_records(rows, session_id, PLACE)

    def sessions(self) -> list[str]:
        query = "SELECT session_id FROM openagents_sessions WHERE next_position > 0"
        return to_session_ids(self._query(query), PLACE)

    def delete(self, session_id: str, owner: str) -> None:
        self._summaries.pop((session_id, owner), None)
        key = key_of(session_id)
        # Or another process might catch up, and store its words while they are being deleted.
        self._database.run(partial(_catch_up_with, "=", key))
        if not self._query(sql.DELETE, (key, owner)):
            raise lease_lost(session_id)
        self._receipts.forget(session_id)

    def read_after(self, session_id: str, position: int) -> list[Record]:
        rows = self._query(sql.READ_AFTER, {"session": key_of(session_id), "position": position + 1})
        return to_records(rows, session_id, PLACE)

    def send_signal(self, session_id: str, run_id: str, data: str) -> None:
        run = {"session": key_of(session_id), "session_id": to_bytes(session_id), "run": key_of(run_id)}
        self._query(sql.SEND, {"token": os.urandom(16), "data": to_bytes(data), **run})

    def signals(self, session_id: str, run_id: str) -> list[str]:
        return [to_text(data) for (data,) in self._query(sql.SIGNALS, (key_of(session_id), key_of(run_id)))]

    def _query(self, query: str, values: Any = None, *, patience_s: float = 0) -> list[Any]:
        def ask(connection: Any) -> list[Any]:
            connection.patience_s = max(connection.patience_s, patience_s)
            return list(connection.ask(query, values))

        return self._database.run(ask)

    def _catch_up(self, session_id: str | None) -> None:
        comparison, key = (">", b"") if session_id is None else ("=", key_of(session_id))
        locked = Spell()
        while True:
            try:
                lagging = self._database.reach(partial(_catch_up_with, comparison, key))
            except (LockedOut, ReadOnly) as error:
                if isinstance(error, ReadOnly) or locked.meet() > CATCH_UP_WAIT_S:
                    names = self._query(sql.LAGGING_NAMES.format(comparison), [key])
                    raise Behind(to_session_ids(names, PLACE)) from None
                time.sleep(0.05)
                continue
            if session_id is not None or not lagging:
                return
            key = lagging[-1][0]
            locked = Spell()

    def _listed(self, wanted: list[Page] | str, scan_for: str) -> list[tuple[str, str, bool]]:
        if isinstance(wanted, str):
            rows = self._query(sql.ONE, [key_of(wanted)])
        else:
            is_search = bool(scan_for or wanted[0].terms)
            rows = self._query(*_reading(wanted, scan_for), patience_s=SEARCH_WAIT_S if is_search else 0)
        return [
            (session_id, summary, is_held)
            for name, summary, is_held in rows
            for session_id in to_session_ids([[name]], PLACE)
        ]

    def _time_after(self, pages: list[Page], count: int) -> float | None:
        query = " UNION ALL ".join(sql.TIME_AFTER.format(sql.HAS_TAG * (len(page.tags) - 1)) for page in pages)
        values = [value for page in pages for value in (page.state, *page.tags, page.before[0], count)]
        return max((time for (time,) in self._query(query, values)), default=None)

    def _frequency(self, term: str) -> int:
        [(count,)] = self._query(sql.FREQUENCY, [to_ascii(term)])
        return int(count)

    def _clock(self) -> object:
        return self._query("SELECT txid_current_snapshot()::text")

    def _sent_signals(self) -> Mapping[str, object]:
        rows = self._query(sql.SENT)
        return {session_id: sent for name, *sent in rows for session_id in to_session_ids([[name]], PLACE)}

    def _marks(self, session_ids: Collection[str]) -> Mapping[str, Mark]:
        by_key = {key_of(session_id): session_id for session_id in session_ids}
        return {by_key[key]: Mark(version, is_held) for key, *version, is_held in self._query(sql.MARKS, [[*by_key]])}

    def aclose(self) -> None:
        super().aclose()
        self._database.close()


def _catch_up_with(comparison: str, key: bytes, connection: Any) -> list[Any]:
    """Returns the sessions that lagged."""
    lagging: list[Any] = connection.ask(sql.LAGGING.format(comparison), [key])
    store_caught_up(connection, lagging)
    return lagging


def _reading(pages: list[Page], scan_for: str) -> tuple[str, list[Any]]:
    """One statement reads all pages, so that no session is on two."""
    start, is_found = (sql.FOUND, sql.IS_FOUND) if scan_for else ("", "")
    values: list[Any] = [to_ascii(scan_for)] if scan_for else []
    parts = []
    for state, tags, limit, (updated, name), since, terms in pages:
        parts.append(sql.PAGE.format(is_found + sql.HAS_TAG * (len(tags) - 1) + sql.HAS_TERM * len(terms)))
        values += [state, *tags, *map(to_ascii, terms), updated, name[:PREFIX_BYTES], updated, name, since, limit]
    return start + " UNION ALL ".join(parts), values
