"""A SQLite file of sessions: its format, its connections, and which of its users are alive."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import closing
from itertools import count
from pathlib import Path
from queue import Empty, LifoQueue
from sqlite3 import Connection
from typing import TypeVar

from openagents import StoreError
from openagents.builtins.private_files import create_file, create_folder

T = TypeVar("T")

APPLICATION_ID = int.from_bytes(b"OAgt")
VERSION = 1  # the oldest format whose programs can use the file: format 2 only adds to it
SCHEMA = (
    "CREATE TABLE sessions (id INTEGER PRIMARY KEY, name BLOB NOT NULL UNIQUE)",
    "CREATE TABLE records (session INTEGER NOT NULL, position INTEGER NOT NULL, turn INTEGER NOT NULL,"
    " run_id BLOB NOT NULL, kind TEXT NOT NULL, data TEXT NOT NULL)",
    "CREATE INDEX records_by_turn ON records (session, turn, position, kind)",
    "CREATE INDEX records_by_run ON records (session, run_id)",
    "CREATE TABLE leases (name BLOB PRIMARY KEY, owner TEXT NOT NULL, seat INTEGER NOT NULL, expires REAL NOT NULL)"
    " WITHOUT ROWID",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)
FORGET = """
    DELETE FROM summaries WHERE session = OLD.{0}; DELETE FROM listing WHERE session = OLD.{0};
"""
# The triggers keep these tables true when a program of format 1, or someone by hand, changes the others.
FORMAT_2 = (
    "CREATE TABLE summaries (session INTEGER PRIMARY KEY, position INTEGER NOT NULL, summary TEXT NOT NULL,"
    " releases INTEGER NOT NULL DEFAULT 0)",
    "CREATE TABLE listing (session INTEGER, tag BLOB, state TEXT NOT NULL, updated REAL NOT NULL,"
    " prefix BLOB NOT NULL, PRIMARY KEY (session, tag)) WITHOUT ROWID",
    "CREATE INDEX listing_by_time ON listing (state, tag, updated, prefix)",
    "CREATE TABLE lagging (session INTEGER PRIMARY KEY)",
    "INSERT INTO lagging SELECT id FROM sessions",
    "CREATE TABLE signals (id INTEGER PRIMARY KEY AUTOINCREMENT, name BLOB NOT NULL, run_id BLOB NOT NULL,"
    " data BLOB NOT NULL)",
    "CREATE INDEX signals_by_run ON signals (name, run_id)",
    """CREATE TRIGGER record_added AFTER INSERT ON records
        WHEN NOT EXISTS (SELECT 1 FROM summaries WHERE session = NEW.session AND position > NEW.position)
        BEGIN INSERT OR IGNORE INTO lagging VALUES (NEW.session); END""",
    """CREATE TRIGGER run_ended AFTER INSERT ON records WHEN NEW.kind = 'end' BEGIN
        DELETE FROM signals WHERE name = (SELECT name FROM sessions WHERE id = NEW.session) AND run_id = NEW.run_id;
        END""",
    *(
        f"""CREATE TRIGGER record_{event.lower()}d AFTER {event} ON records
        BEGIN {FORGET.format("session")} INSERT OR IGNORE INTO lagging VALUES (OLD.session); END"""
        for event in ("UPDATE", "DELETE")
    ),
    f"""CREATE TRIGGER session_deleted AFTER DELETE ON sessions BEGIN {FORGET.format("id")}
        DELETE FROM lagging WHERE session = OLD.id; DELETE FROM signals WHERE name = OLD.name; END""",
    """CREATE TRIGGER lease_released AFTER DELETE ON leases BEGIN
        UPDATE summaries SET releases = releases + 1 WHERE session = (SELECT id FROM sessions WHERE name = OLD.name);
        END""",
)
READERS = 8
# A lock is waited for in short tries, so that a caller can give up between them.
TRY_S, PATIENCE_S = 0.1, 30.0
ADVICE = {
    "SQLITE_BUSY": f"Another process has kept it locked for {PATIENCE_S:.0f} s: end or continue that process.",
    "SQLITE_CORRUPT": "It is corrupt: restore a backup, or choose another path.",
    "SQLITE_NOTADB": "It is corrupt or some other kind of file: restore a backup, or choose another path.",
    "SQLITE_FULL": "Free some space, then resume the run.",
    "SQLITE_IOERR": "Check that the disk works and is not full, then resume the run.",
}


class Locked(StoreError):
    """Another connection kept the lock for as long as the caller would wait."""


class SessionFile:
    """One connection writes and several read, so that no read queues behind a write that waits.

    A process that takes leases sits in a *seat*: an empty numbered file that it keeps locked. The
    system unlocks it when the process dies, which no reused process id can disguise.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.seats = path, Path(f"{path}-seats")
        self._seat: tuple[int, Connection] | None = None
        self._durable = False
        self.lacks_format_2 = False  # known once a connection is open
        self._open_pools()
        with _pausing:
            _files.add(self)

    def read(self, query: Callable[[Connection], list[T]]) -> list[T]:
        return self._use(self._readers, query, PATIENCE_S, create=False) or []

    def clock(self) -> list[object]:
        """A value that changes with every commit. SQLite counts for each connection, so this has one of its own."""
        return self._use(self._clock, _data_version, PATIENCE_S, create=False) or []

    def write(self, change: Callable[[Connection], T], *, durable: bool = False, wait: bool = True) -> T:
        """Apply `change`, and commit a transaction that it began. It is called again if the file is locked."""

        def commit(connection: Connection) -> T:
            if durable != self._durable:
                connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
                self._durable = durable
            with connection:
                return change(connection)

        return self._use(self._writer, commit, PATIENCE_S if wait else 0, create=True)  # type: ignore[return-value]

    def _use(
        self, pool: LifoQueue[Connection | None], work: Callable[[Connection], T], patience: float, create: bool
    ) -> T | None:
        deadline = time.monotonic() + patience
        while True:
            with _pausing:  # a fork waits for every connection, and a busy caller would keep taking one first
                pass
            try:
                connection = pool.get(timeout=TRY_S)
                try:
                    if connection is None and not create and not self.path.exists():
                        return None
                    connection = connection or self._connect(writer=create)
                    return work(connection)
                finally:
                    pool.put(connection)
            except (Empty, sqlite3.Error, OSError, UnicodeDecodeError, OverflowError) as error:
                if not (isinstance(error, Empty) or _code(error) == "SQLITE_BUSY"):
                    advice = ADVICE.get(_code(error), "Check that the path is a file in a folder that you may write.")
                    raise StoreError(f"The session store {self.path} failed: {error}. {advice}") from error
                if time.monotonic() >= deadline:
                    raise Locked(f"The session store {self.path} is locked. {ADVICE['SQLITE_BUSY']}") from error
            time.sleep(0.002)  # SQLite refuses some locks without waiting, such as the one that switches to WAL

    def _connect(self, writer: bool) -> Connection:
        connection = _open(self.path, TRY_S)
        try:
            if self._is_blank(connection):
                connection.execute("PRAGMA journal_mode = WAL")
            self._upgrade(connection)
            if writer:  # a backup that is put back may not be in WAL mode
                for setting in ("journal_mode = WAL", "synchronous = NORMAL", "fullfsync = ON", "secure_delete = ON"):
                    connection.execute(f"PRAGMA {setting}")
                self._durable = False
        except BaseException:
            connection.close()
            raise
        return connection

    def _upgrade(self, connection: Connection) -> None:
        """Add what the file lacks, in one transaction. Summaries are left to catch up, so it takes a moment."""
        is_current = "SELECT 1 FROM sqlite_master WHERE name = 'summaries'"
        try:
            if not connection.execute(is_current).fetchall():
                with connection:
                    connection.execute("BEGIN IMMEDIATE")
                    for statement in SCHEMA if self._is_blank(connection) else ():
                        connection.execute(statement)
                    for statement in () if connection.execute(is_current).fetchall() else FORMAT_2:
                        connection.execute(statement)
        except sqlite3.Error as error:
            if not is_read_only(error):
                raise
            self.lacks_format_2 = True
        else:
            self.lacks_format_2 = False

    def _is_blank(self, connection: Connection) -> bool:
        """False for a file of this format. Any other is refused before anything is written to it."""
        application, version, tables = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if application == APPLICATION_ID and version > VERSION:
            raise StoreError(
                f"The session store {self.path} has the newer format version {version}, and this release reads "
                f"version {VERSION}. Upgrade openagents to open it."
            )
        if (application, version) != (APPLICATION_ID, VERSION) and (application or version or tables):
            raise StoreError(f"{self.path} is another program's database. Give the session store a path of its own.")
        return not tables

    def seat(self, connection: Connection) -> int:
        """This process's seat, taken on first use. Call it within `write`."""
        if self._seat is None:
            create_folder(self.seats)
            number, lock = next((n, lock) for n in count() if (lock := self._lock_seat(n)))
            try:
                connection.execute("DELETE FROM leases WHERE seat = ?", (number,))  # those of whoever died in it
            except BaseException:
                lock.close()
                raise
            self._seat = number, lock
        return self._seat[0]

    @property
    def own_seat(self) -> int | None:
        return seat[0] if (seat := self._seat) else None

    def is_vacant(self, seat: int) -> bool:
        """Call it within `read` or `write`. It only reads, lest two who ask take each other for the sitter."""
        if not (path := self.seats / str(seat)).exists():
            return True
        with closing(_open(path, 0)) as probe:
            try:
                probe.execute("PRAGMA schema_version")
            except sqlite3.Error as error:
                if _code(error) != "SQLITE_BUSY":
                    raise
                return False
        return True

    def _lock_seat(self, number: int) -> Connection | None:
        # SQLite's own lock is portable, tells two stores of one process apart, and is not inherited by a child.
        lock = _open(self.seats / str(number), 0)
        try:
            lock.execute("PRAGMA journal_mode = OFF")
            lock.execute("BEGIN EXCLUSIVE")
        except sqlite3.Error as error:
            lock.close()
            if _code(error) != "SQLITE_BUSY":
                raise
            return None
        return lock

    def close(self) -> None:
        """Close every connection and leave the seat. Using the file again opens it again."""
        with _pausing:
            self._pause()
            self._leave_seat()
            self._resume()

    def _open_pools(self) -> None:
        self._writer: LifoQueue[Connection | None] = LifoQueue(1)
        self._readers: LifoQueue[Connection | None] = LifoQueue(READERS)
        self._clock: LifoQueue[Connection | None] = LifoQueue(1)
        self._resume()

    def _pause(self) -> None:
        for pool in (self._clock, self._readers, self._writer):
            for _ in range(pool.maxsize):
                if connection := pool.get():
                    connection.close()

    def _resume(self) -> None:
        for pool in (self._clock, self._readers, self._writer):
            for _ in range(pool.maxsize):
                pool.put(None)

    def _leave_seat(self) -> None:
        if self._seat:
            self._seat[1].close()
            self._seat = None


def _open(path: Path, timeout: float) -> Connection:
    create_file(path)  # SQLite gives the -wal and -shm files the same permissions
    return sqlite3.connect(path, timeout=timeout, isolation_level=None, check_same_thread=False)


def _data_version(connection: Connection) -> list[object]:
    return [connection, *connection.execute("PRAGMA data_version")]


def is_read_only(error: BaseException | None) -> bool:
    return isinstance(error, sqlite3.Error) and _code(error) == "SQLITE_READONLY"


def _code(error: Exception) -> str:
    """The primary result code's name: SQLITE_IOERR for SQLITE_IOERR_WRITE."""
    # Errors without a code come from Python, on stored text or numbers that it cannot convert.
    name = "" if isinstance(error, OSError) else getattr(error, "sqlite_errorname", "SQLITE_CORRUPT")
    return "_".join(name.split("_")[:2])


# A child that inherits an open connection believes that it holds the parent's locks, and can corrupt the file.
_files: weakref.WeakSet[SessionFile] = weakref.WeakSet()
_pausing = threading.Lock()


def _before_fork() -> None:
    _pausing.acquire()
    for file in _files:
        file._pause()


def _in_parent() -> None:
    for file in _files:
        file._resume()
    _pausing.release()


def _in_child() -> None:
    for file in _files:
        file._leave_seat()
        file._open_pools()
    _pausing.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
