"""Sessions in a SQLite file that several processes may share."""

import time
from collections.abc import Sequence
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from pydantic import PositiveInt

from openagents import ConfigError, Host, LeaseLost, Record, session_store
from openagents.builtins.stores.leases import Lease, Leases
from openagents.builtins.stores.rows import to_bytes, to_records, to_session_ids
from openagents.builtins.stores.sqlite_file import PATIENCE_S, Locked, SessionFile

COLUMNS = "position, turn, run_id, kind, data"
OF_SESSION = "session = (SELECT id FROM sessions WHERE name = ?)"
NEWEST = "ORDER BY turn DESC, position DESC LIMIT 1"
# The casts make a damaged lease one that has lapsed, where it would otherwise bar its session for good.
LEASE = "SELECT owner, CAST(seat AS INTEGER), CAST(expires AS REAL) FROM leases WHERE name = ?"
TAKE_OVER = """
    UPDATE leases SET (owner, seat, expires) = (?, ?, ?) WHERE (name, owner, CAST(expires AS REAL)) = (?, ?, ?)
"""
OWNED = f"""
    SELECT id, (SELECT position + 1 FROM records WHERE session = id {NEWEST})
    FROM leases LEFT JOIN sessions USING (name) WHERE leases.name = ? AND owner = ?
"""


@session_store(name="sqlite")
class SQLiteStore:
    """Keep sessions in a SQLite file, which the processes of one machine may share.

    Args:
        path: The file. It and its folders are made on first use.
        lease_ms: How long a stalled process keeps its sessions. A dead one loses them at once.
    """

    def __init__(
        self, path: Path = Path(".openagents/sessions.db"), lease_ms: PositiveInt = 10_000, host: Host | None = None
    ) -> None:
        if Path(path).name == ":memory:":
            raise ConfigError('path must name a file. For sessions in memory, use the store "in_memory".')
        self._file = file = SessionFile(Path(path).resolve())  # every name of the file must lead to the same seats
        self._lease_s = lease_ms / 1000
        self._leases = Leases(self._renew, lease_ms)
        self._locked_from = self._locked_until = 0.0
        if host:
            host.private_paths |= {Path(f"{file.path}{end}") for end in ("", "-wal", "-shm", "-journal")} | {file.seats}

    def acquire(self, session_id: str, owner: str) -> bool:
        name = to_bytes(session_id)

        def take(connection: Connection) -> bool:
            seat, now = self._file.seat(connection), time.time()
            mine = owner, seat, now + self._lease_s, name
            insert = "INSERT OR IGNORE INTO leases (owner, seat, expires, name) VALUES (?, ?, ?, ?)"
            if not connection.execute(insert, mine).rowcount:
                theirs = connection.execute(LEASE, [name]).fetchone()
                if theirs is None:  # released just now
                    return take(connection)
                holder, its_seat, expires = theirs
                # One in our own seat that we do not hold is one that a failing disk did not let us release.
                gone = (session_id, holder) not in self._leases if its_seat == seat else self._file.is_vacant(its_seat)
                if not (gone or expires <= now or holder == owner):
                    return False
                if not connection.execute(TAKE_OVER, (*mine, holder, expires)).rowcount:
                    return False
            self._leases.add(session_id, owner)
            return True

        started = time.monotonic()
        try:
            taken = self._file.write(take, wait=False)
        except Locked:  # the engine asks again, and can be cancelled meanwhile; but not for ever
            if started > self._locked_until + 1:
                self._locked_from = started
            self._locked_until = time.monotonic()
            if self._locked_until > self._locked_from + PATIENCE_S:
                raise
            return False
        self._locked_until = 0.0
        return taken

    def release(self, session_id: str, owner: str) -> None:
        if (session_id, owner) in self._leases:
            self._leases.discard(session_id, owner)
            lease = to_bytes(session_id), owner
            self._file.write(lambda db: db.execute("DELETE FROM leases WHERE name = ? AND owner = ?", lease).rowcount)

    def _renew(self, leases: list[Lease]) -> None:
        def extend(connection: Connection) -> None:
            connection.execute("BEGIN IMMEDIATE")
            rows = [(time.time() + self._lease_s, to_bytes(session_id), owner) for session_id, owner in leases]
            connection.executemany("UPDATE leases SET expires = ? WHERE name = ? AND owner = ?", rows)

        self._file.write(extend)

    def append(self, session_id: str, owner: str, records: Sequence[Record], durable: bool) -> None:
        def insert(connection: Connection) -> None:
            session, position = _begin_as_owner(connection, session_id, owner)
            if records[0].position != position:
                raise LeaseLost(f"Session {session_id!r} was written by someone else. Resume it again.")
            if session is None:
                session = connection.execute("INSERT INTO sessions (name) VALUES (?)", [to_bytes(session_id)]).lastrowid
            rows = [(session, r.position, r.turn, to_bytes(r.run_id), r.kind, r.data) for r in records]
            connection.executemany(f"INSERT INTO records (session, {COLUMNS}) VALUES (?, ?, ?, ?, ?, ?)", rows)

        self._file.write(insert, durable=durable)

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
        # A name that has turned into text may not be UTF-8, and reading it would fail the whole list.
        query = "SELECT iif(typeof(name) = 'text', hex(name), name) FROM sessions ORDER BY id"
        return to_session_ids(self._file.read(lambda db: db.execute(query).fetchall()), str(self._file.path))

    def delete(self, session_id: str, owner: str) -> None:
        def remove(connection: Connection) -> None:
            session, _ = _begin_as_owner(connection, session_id, owner)
            connection.execute("DELETE FROM records WHERE session = ?", [session])
            connection.execute("DELETE FROM sessions WHERE id = ?", [session])

        self._file.write(remove, durable=True)

    def aclose(self) -> None:
        self._leases.close()
        self._file.close()


def _begin_as_owner(connection: Connection, session_id: str, owner: str) -> tuple[int | None, int]:
    """The session's row, if it has records, and its next position."""
    connection.execute("BEGIN IMMEDIATE")
    row = connection.execute(OWNED, (to_bytes(session_id), owner)).fetchone()
    if row is None:
        raise LeaseLost(
            f"The lease on session {session_id!r} was lost to another owner, as happens to a process that "
            "stalls for longer than lease_ms. Send the run again with the same run_id to get its outcome."
        )
    return row[0], row[1] or 0
