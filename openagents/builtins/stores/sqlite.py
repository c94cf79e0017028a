"""Sessions in a SQLite file that several processes may share."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from pydantic import PositiveInt

from openagents import ConfigError, Host, LeaseLost, Record, session_store
from openagents.builtins.stores import sqlite_index, sqlite_said
from openagents.builtins.stores.database_store import CATCH_UP_SESSIONS, Behind, DatabaseStore, Page, ReadOnly
from openagents.builtins.stores.group_commit import AGAIN, Change
from openagents.builtins.stores.leases import Lease
from openagents.builtins.stores.rows import to_bytes, to_last, to_records, to_session_ids, to_text
from openagents.builtins.stores.sqlite_file import PATIENCE_S, Locked, SessionFile
from openagents.builtins.stores.sqlite_index import FROM_POSITION, LEASE, NAME, NEWEST, Backlog
from openagents.builtins.stores.watchers import Mark

COLUMNS = "position, turn, run_id, kind, data"
OF_SESSION = "session = (SELECT id FROM sessions WHERE name = ?)"
OWNED = f"""
    SELECT id, (SELECT position + 1 FROM records WHERE session = id {NEWEST})
    FROM leases LEFT JOIN sessions USING (name) WHERE leases.name = ? AND owner = ?
"""
SEND = f"""
    INSERT INTO signals (name, run_id, data) SELECT ?, ?, ?
    WHERE NOT EXISTS (
        SELECT 1 FROM records INDEXED BY records_by_run WHERE {OF_SESSION} AND run_id = ? AND kind = 'end'
    )
"""
MARKS = f"""
    WITH wanted (name) AS (VALUES {{}})
    SELECT name, (SELECT position FROM records WHERE session = id {NEWEST}), releases, {LEASE} FROM wanted
    LEFT JOIN sessions USING (name) LEFT JOIN summaries ON session = id LEFT JOIN leases USING (name)
"""
INSERT = f"INSERT INTO records (session, {COLUMNS}) VALUES (?, ?, ?, ?, ?, ?)"
LAGGING_NAMES = f"SELECT {NAME} FROM lagging CROSS JOIN sessions WHERE id = session"
MAX_VARIABLES = 500
AT_ONCE_CHARS = 64_000  # a larger write would hold up the event loop that makes it

Call = tuple[str, Lease, Sequence[Record]]  # a method, and its arguments


@session_store(name="sqlite")
class SQLiteStore(DatabaseStore[Backlog]):
    """Keep sessions in a SQLite file, which the processes of one machine may share.

    Args:
        path: The file. It and its folders are made on first use.
        lease_ms: How long a stalled process keeps its sessions. A dead one loses them at once.
    """

    def __init__(
        self, path: Path = Path(".openagents/sessions.db"), lease_ms: PositiveInt = 10_000, host: Host | None = None
    ) -> None:
        """Recent turns may be only in `sessions.db-wal`, and `sessions.db-seats/` tells which processes are alive. New
        files have the mode 0600, or 0660 in a folder that its group may write. A record holds up to 1 GB. A process
        may fork, even during a run, and the child should then use `run_sync` or a new thread.

        Deleting a session overwrites its rows. `erase` also rebuilds the file, since SQLite may have left a copy of a
        row that it moved. That goes through a file in `SQLITE_TMPDIR` or the system's temporary folder.

        The file has the `application_id` "OAgt", and its format in `user_version`. The journals are in the tables
        `sessions` and `records`. A read-only file can still be read, even in an older format.
        """
        if Path(path).name == ":memory:":
            raise ConfigError('path must name a file. For sessions in memory, use the store "in_memory".')
        self._file = file = SessionFile(Path(path).resolve())  # every name of the file must lead to the same seats
        self._lease_s = lease_ms / 1000
        super().__init__(lease_ms)
        self._locked_from = self._locked_until = 0.0
        self.private_paths = {Path(f"{file.path}{end}") for end in ("", "-wal", "-shm", "-journal", "-seats")}
        if host:  # it may be inside a store that does not pass them on
            host.private_paths |= self.private_paths

    def at_once(self, method: str, session_id: str, owner: str, records: Sequence[Record] = ()) -> Any:
        """Handing a small write to a thread costs more than making it. `SessionStore` has the rules."""
        lease = session_id, owner
        seat = self._file.seats.own
        is_small = sum(len(record.data) for record in records) <= AT_ONCE_CHARS
        may_write = method == "acquire" or lease in self._leases
        if seat is None or not (is_small and may_write and self._writer.is_idle):
            raise BlockingIOError
        calls = [(method, lease, records)]
        [outcome] = self._file.write_at_once(lambda db: self._transact(db, calls, seat, may_catch_up=False))
        if isinstance(outcome, LeaseLost):
            raise outcome
        return outcome

    def _commit(self, batch: list[Change]) -> list[Any]:
        def apply(connection: Connection) -> list[Any]:
            seat = self._file.seats.take(connection) if any(change.method == "acquire" for change in batch) else -1
            calls = [(change.method, (change.session_id, change.owner), change.records) for change in batch]
            return self._transact(connection, calls, seat, may_catch_up=True)

        started = time.monotonic()
        try:
            outcomes = self._file.write(apply, durable=any(change.durable for change in batch), wait=False)
        except Locked as error:
            if started > self._locked_until + 1:
                self._locked_from = started
            self._locked_until = time.monotonic()
            return [self._while_locked(change, error) for change in batch]
        self._locked_until = 0.0
        return outcomes

    def _transact(self, connection: Connection, calls: Sequence[Call], seat: int, may_catch_up: bool) -> list[Any]:
        """A lease is remembered before another thread gets the connection, or that one would take it for stale."""
        backlogs: dict[Lease, Backlog] = {}
        connection.execute("BEGIN IMMEDIATE")
        outcomes = [self._apply(connection, call, seat, backlogs, may_catch_up) for call in calls]
        connection.commit()
        for (method, lease, _), outcome in zip(calls, outcomes, strict=True):
            self._remember(method, lease, outcome, backlogs)
        return outcomes

    def _remember(self, method: str, lease: Lease, outcome: Any, backlogs: dict[Lease, Backlog]) -> None:
        """What a change has done, once it is committed."""
        if method == "acquire" and outcome[0]:
            self._leases.add(*lease)
        elif method == "release":
            self._leases.discard(*lease)
        elif lease in backlogs:
            self._summaries[lease] = backlogs[lease]
        if lease not in self._leases:
            self._summaries.pop(lease, None)

    def _while_locked(self, change: Change, error: Locked) -> object:
        """Whoever is refused a lease asks again, and can be cancelled meanwhile. Nobody waits for ever."""
        is_acquire = change.method == "acquire"
        is_overdue = self._locked_until > (self._locked_from if is_acquire else change.queued) + PATIENCE_S
        if is_overdue and not self._file.is_worth_waiting():
            return Locked(str(error))
        return (False, None) if is_acquire else AGAIN

    def _apply(
        self, connection: Connection, call: Call, seat: int, backlogs: dict[Lease, Backlog], may_catch_up: bool
    ) -> object:
        """A failed condition is found before anything is written, and returned, so that the others go on."""
        method, lease, records = call
        if method == "append":
            return self._insert(connection, lease, records, backlogs, may_catch_up)
        session_id, owner = lease
        name = to_bytes(session_id)
        if method == "release":
            connection.execute("DELETE FROM leases WHERE name = ? AND owner = ?", (name, owner))
            return None
        theirs = connection.execute(f"SELECT {LEASE} FROM leases WHERE name = ?", [name]).fetchone()
        if theirs and theirs[0] != owner and self._is_live(session_id, theirs, self._file.seats.is_vacant):
            return False, None
        row = name, owner, seat, time.time() + self._lease_s, self._lease_s
        connection.execute("REPLACE INTO leases (name, owner, seat, expires, seconds) VALUES (?, ?, ?, ?, ?)", row)
        last = connection.execute(f"SELECT {COLUMNS} FROM records WHERE {OF_SESSION} {NEWEST}", [name]).fetchone()
        return True, to_last(last, session_id, str(self._file.path))

    def _is_live(self, session_id: str, lease: Any, is_vacant: Callable[[int], bool]) -> bool:
        owner, seat, expires, seconds = lease
        if owner is None:
            return False
        if seat == self._file.seats.own:
            return (session_id, owner) in self._leases  # if not, a failing disk did not let us release it
        now = time.time()
        has_lapsed = expires <= now and self._file.seats.last_waited(seat) + seconds <= now
        return not has_lapsed and not is_vacant(seat)

    def _insert(
        self,
        connection: Connection,
        lease: Lease,
        records: Sequence[Record],
        backlogs: dict[Lease, Backlog],
        may_catch_up: bool,
    ) -> LeaseLost | None:
        session_id, owner = lease
        name = bytearray(to_bytes(session_id))  # for bytes, sqlite3 would first look for an adapter
        if (owned := connection.execute(OWNED, (name, owner)).fetchone()) is None:
            return _lost(session_id)
        session = owned[0]
        if records[0].position != (owned[1] or 0):
            return LeaseLost(f"Session {session_id!r} was written by someone else. Resume it again.")
        backlog = self._summaries.pop(lease, None)  # it comes back if the transaction commits
        if session is None:
            session = connection.execute("INSERT INTO sessions (name) VALUES (?)", [name]).lastrowid
        backlogs[lease] = sqlite_index.take_in(connection, session, backlog, records, may_catch_up)
        rows = [(session, r.position, r.turn, bytearray(to_bytes(r.run_id)), r.kind, r.data) for r in records]
        connection.executemany(INSERT, rows)
        return None

    def _renew(self, leases: list[Lease]) -> None:
        def extend(connection: Connection) -> None:
            connection.execute("BEGIN IMMEDIATE")
            rows = [(time.time() + self._lease_s, to_bytes(session_id), owner) for session_id, owner in leases]
            connection.executemany("UPDATE leases SET expires = ? WHERE name = ? AND owner = ?", rows)

        self._file.write(extend)

    def read(
        self, session_id: str, *, turns: range | None = None, kind: str | None = None, run_id: str | None = None
    ) -> list[Record]:
        filters: dict[str, Any] = {"turn >= ?": turns.start, "turn < ?": turns.stop} if turns is not None else {}
        filters |= {"kind = ?": kind} if kind is not None else {}
        filters |= {"run_id = ?": to_bytes(run_id)} if run_id is not None else {}
        # Each order is that of the index to use, so that the planner has no reason to choose the other.
        order = "ORDER BY turn, position" if run_id is None else "ORDER BY rowid"
        return self._records(f"{' AND '.join([OF_SESSION, *filters])} {order}", session_id, *filters.values())

    def last(self, session_id: str) -> Record | None:
        return next(iter(self._records(f"{OF_SESSION} {NEWEST}", session_id)), None)

    def _records(self, where: str, session_id: str, *values: Any) -> list[Record]:
        query = f"SELECT {COLUMNS} FROM records WHERE {where}"
        rows = self._file.read(lambda db: db.execute(query, (to_bytes(session_id), *values)).fetchall())
        return to_records(rows, session_id, str(self._file.path))

    def sessions(self) -> list[str]:
        query = f"SELECT {NAME} FROM sessions ORDER BY id"
        return to_session_ids(self._file.read(lambda db: db.execute(query).fetchall()), str(self._file.path))

    def delete(self, session_id: str, owner: str) -> None:
        name = to_bytes(session_id)

        def remove(connection: Connection) -> None:
            connection.execute("BEGIN IMMEDIATE")
            if (owned := connection.execute(OWNED, (name, owner)).fetchone()) is None:
                raise _lost(session_id)
            connection.execute("DELETE FROM records WHERE session = ?", owned[:1])
            connection.execute("DELETE FROM sessions WHERE id = ?", owned[:1])
            connection.execute("DELETE FROM signals WHERE name = ?", [name])

        self._file.write(remove, durable=True)
        self._file.empty_log()

    def scrub(self) -> None:
        self._file.rebuild()

    def read_after(self, session_id: str, position: int) -> list[Record]:
        query = f"SELECT {COLUMNS} FROM records WHERE {FROM_POSITION}"
        query = query.replace(":session", "(SELECT id FROM sessions WHERE name = :name)")
        rows = self._query(query, {"name": to_bytes(session_id), "position": position + 1})
        return to_records(rows, session_id, str(self._file.path))

    def send_signal(self, session_id: str, run_id: str, data: str) -> None:
        run = to_bytes(session_id), to_bytes(run_id)
        self._file.write(lambda db: db.execute(SEND, (*run, to_bytes(data), *run)), durable=True)

    def signals(self, session_id: str, run_id: str) -> list[str]:
        query = "SELECT data FROM signals WHERE name = ? AND run_id = ? ORDER BY id"
        return [to_text(data) for (data,) in self._query(query, (to_bytes(session_id), to_bytes(run_id)))]

    def _query(self, query: str, values: Any = ()) -> list[Any]:
        return self._file.read(lambda connection: connection.execute(query, values).fetchall())

    def _catch_up(self, session_id: str | None) -> None:
        condition, values = ("", []) if session_id is None else (f"AND {OF_SESSION}", [to_bytes(session_id)])
        query = f"SELECT session FROM lagging WHERE session > ? {condition} ORDER BY session LIMIT {CATCH_UP_SESSIONS}"

        def fold(connection: Connection) -> None:
            connection.execute("BEGIN IMMEDIATE")
            for (session,) in lagging:
                sqlite_index.catch_up(connection, session)

        done = 0
        while lagging := self._query(query, [done, *values]):
            if done:
                time.sleep(0.02)  # SQLite's lock has no queue, so other processes need a gap to get it
            is_last = len(lagging) < CATCH_UP_SESSIONS
            is_little = is_last and not done  # as when runs are under way
            try:
                self._file.write(fold, wait=not is_little)
            except (Locked, ReadOnly) as error:
                if isinstance(error, Locked) and not is_little:
                    raise
                names = self._query(f"{LAGGING_NAMES} {condition}", values)
                raise Behind(to_session_ids(names, str(self._file.path))) from error
            if is_last:  # those that have begun since are not waited for, or a busy store would never be listed
                return
            [done] = lagging[-1]

    def _listed(self, wanted: list[Page] | str, scan_for: str) -> list[tuple[str, bytes, bool]]:
        def read(connection: Connection) -> list[tuple[str, bytes, bool]]:
            is_vacant = cache(self._file.seats.is_vacant)
            rows = sqlite_index.listed(connection, to_bytes(wanted) if isinstance(wanted, str) else wanted, scan_for)
            return [
                (session_id, summary, self._is_live(session_id, lease, is_vacant))
                for name, summary, *lease in rows
                for session_id in to_session_ids([[name]], "SQLite")
            ]

        return self._file.read(read)

    def _time_after(self, pages: list[Page], count: int) -> float | None:
        return max(self._file.read(lambda db: sqlite_index.times_after(db, pages, count)), default=None)

    def _frequency(self, term: str) -> int:
        return sum(count for (count,) in self._query(sqlite_said.FREQUENCY, sqlite_said.matching(term)))

    def _clock(self) -> object:
        return self._file.clock()

    def _sent_signals(self) -> Mapping[str, object]:
        rows = self._query(f"SELECT {NAME}, max(id) FROM signals GROUP BY name")
        return {session_id: newest for name, newest in rows for session_id in to_session_ids([[name]], "SQLite")}

    def _marks(self, session_ids: Collection[str]) -> Mapping[str, Mark]:
        def read(connection: Connection) -> Iterator[tuple[str, Mark]]:
            names, is_vacant = [*map(to_bytes, session_ids)], cache(self._file.seats.is_vacant)
            for start in range(0, len(names), MAX_VARIABLES):
                some = names[start : start + MAX_VARIABLES]
                rows = connection.execute(MARKS.format(", ".join(["(?)"] * len(some))), some).fetchall()
                for name, position, releases, *lease in rows:
                    session_id = to_text(name)
                    yield session_id, Mark((position, releases, lease[0]), self._is_live(session_id, lease, is_vacant))

        return dict(self._file.read(lambda connection: [*read(connection)]))

    def aclose(self) -> None:
        super().aclose()
        self._file.close()


def _lost(session_id: str) -> LeaseLost:
    return LeaseLost(
        f"The lease on session {session_id!r} was lost to another owner, as happens to a process that "
        "stalls for longer than lease_ms. Send the run again with the same run_id to get its outcome."
    )
