"""A SQLite file of sessions: its connections, its locks and its log."""

import os
import shutil
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from queue import Empty, LifoQueue, SimpleQueue
from sqlite3 import Connection
from typing import TypeVar

from openagents import StoreError
from openagents.builtins.stores import sqlite_schema as schema
from openagents.builtins.stores.database_store import ReadOnly, in_use_by_older_release, quoting
from openagents.builtins.stores.sqlite_seats import Seats, code_of, open_file

T = TypeVar("T")
Pool = LifoQueue[Connection | None] | SimpleQueue[Connection | None]

READERS = 8
LOG_BYTES = 4_000_000  # a write-ahead log that is longer is copied into the file
WRITER_SETTINGS = (
    "journal_mode = WAL",  # a backup that is put back may not have it
    "synchronous = NORMAL",
    "fullfsync = ON",
    "secure_delete = ON",
    f"journal_size_limit = {LOG_BYTES}",
    "busy_timeout = 0",  # `_use` does the waiting, since an event loop may use this connection too
)
# A lock is waited for in short tries, so that a caller can give up between them.
TRY_S = 0.1
MAX_PAUSE_S = 0.02
PATIENCE_S = 30.0
"""Seconds that a write or an upgrade waits for SQLite's lock, before it raises `StoreError`."""
FAULTS = (sqlite3.Error, OSError, UnicodeDecodeError, OverflowError)
CHECK_THE_PATH = "Check that the path is a file in a folder that you may write."
ADVICE = {
    "SQLITE_BUSY": f"Another process has kept it locked for {PATIENCE_S:.0f} s: end or continue that process.",
    "SQLITE_CORRUPT": "It is corrupt: restore a backup, or choose another path.",
    "SQLITE_NOTADB": "It is corrupt or some other kind of file: restore a backup, or choose another path.",
    "SQLITE_FULL": "Free some space, then resume the run.",
    "SQLITE_IOERR": "Check that the disk works and is not full, then resume the run.",
}


class Locked(StoreError):
    """Another process kept the file to itself for as long as the caller would wait."""


class SessionFile:
    """One connection writes and several read, so that no read queues behind a write that waits.

    Use `seats` only within `read` or `write`, since a fork waits for those.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.seats = Seats(Path(f"{path}-seats"))
        self._log = f"{path}-wal"
        self._durable: bool | None = False  # how the writer's connection is set
        self.open_pools()
        with _pausing:
            _files.add(self)

    def read(self, query: Callable[[Connection], list[T]]) -> list[T]:
        return self._use(self._readers, query, PATIENCE_S, writes=False) or []

    def clock(self) -> list[object]:
        """A value that changes with every commit. SQLite counts for each connection, so this has one of its own."""
        return self._use(self._clock, _data_version, PATIENCE_S, writes=False) or []

    def write(self, change: Callable[[Connection], T], *, durable: bool = False, wait: bool = True) -> T:
        """Apply `change`, and commit a transaction that it began. It is called again if the file is locked."""

        def commit(connection: Connection) -> T:
            if self._log_size() > LOG_BYTES:
                self._checkpoint(connection)
            return self._commit(connection, change, durable)

        return self._use(self._writer, commit, PATIENCE_S if wait else 0, writes=True)  # type: ignore[return-value]

    def write_at_once(self, change: Callable[[Connection], T]) -> T:
        """As `write`, with no sync. Raises `BlockingIOError` where that would open, wait, checkpoint or fail."""
        if _pausing.locked():
            raise BlockingIOError
        try:
            connection = self._writer.get_nowait()
        except Empty:
            raise BlockingIOError from None
        try:
            if connection is None or self._log_size() > LOG_BYTES:
                raise BlockingIOError
            return self._commit(connection, change, durable=False)
        except FAULTS:  # nothing was written, and `write` knows which are worth another try
            raise BlockingIOError from None
        finally:
            self._writer.put(connection)

    def _commit(self, connection: Connection, change: Callable[[Connection], T], durable: bool) -> T:
        if durable != self._durable:
            self._durable = None  # in case of an interrupt
            connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._durable = durable
        with connection:
            return change(connection)

    def empty_log(self) -> bool:
        """Leave no copy of deleted text in the log. False if it is in use: then a later checkpoint sees to it."""

        def restart(connection: Connection) -> bool:
            [(page_size,)] = connection.execute("PRAGMA page_size")
            self._checkpoint(connection)
            connection.execute("PRAGMA journal_size_limit = 0")
            try:
                connection.execute(f"PRAGMA user_version = {schema.VERSION}")  # any write restarts and cuts the log
                return bool(self._log_size() < 3 * page_size)  # that write's page, and perhaps padding
            finally:
                connection.execute(f"PRAGMA journal_size_limit = {LOG_BYTES}")

        with suppress(StoreError):
            return self.write(restart, durable=True, wait=False)
        return False

    def rebuild(self) -> None:
        """Remove what `secure_delete` misses: when SQLite moves a row, it may leave a copy in the page's free space.

        `VACUUM` is one transaction in the log, so a kill or a failure changes nothing, and it makes no checkpoint.
        It keeps the order of rowids, which is all that we use of them.
        """

        def vacuum(connection: Connection) -> None:
            needed = 2 * (self.path.stat().st_size + self._log_size())  # for a temporary copy, and for the log
            if shutil.disk_usage(self.path.parent).free < needed:
                raise StoreError(f"Rebuilding {self.path} needs {needed // 1_000_000 + 1:,} MB free. Free some space.")
            with self.seats.working():
                connection.execute("VACUUM")

        if not self.path.exists():
            return
        try:
            self.write(vacuum, durable=True)
        except StoreError:
            self.empty_log()  # which gives back the room that it took
            raise
        deadline = time.monotonic() + PATIENCE_S
        while not self.empty_log():
            if time.monotonic() >= deadline:
                raise StoreError(f"Another program, such as a backup, is still reading {self.path}. Let it finish.")
            time.sleep(TRY_S)

    def is_worth_waiting(self) -> bool:
        """Whether the lock was lately held for work that grows with the file, and not by a stalled process."""
        return time.time() < self.seats.last_worked() + PATIENCE_S

    def _log_size(self) -> int:
        try:
            return os.stat(self._log).st_size
        except FileNotFoundError:
            return 0

    def _checkpoint(self, writer: Connection) -> None:
        """Copy the log into the file, while holding the write lock.

        Before SQLite 3.51.3, a checkpoint that overlaps another connection's restart of the log corrupts the file.
        Only a writer restarts it. A connection in a transaction cannot checkpoint, so this takes a second one.
        """
        writer.execute("BEGIN IMMEDIATE")
        try:
            # After a failure the log is still whole, and the next write tries again.
            with suppress(sqlite3.Error), self.seats.working(), closing(open_file(self.path, 0)) as copier:
                copier.execute("PRAGMA fullfsync = ON")
                copier.execute("PRAGMA wal_checkpoint(PASSIVE)")
        finally:
            writer.rollback()

    def _use(self, pool: Pool, work: Callable[[Connection], T], patience: float, writes: bool) -> T | None:
        noted = time.monotonic()
        deadline = noted + max(patience, TRY_S)
        pause = 0.001
        while True:
            with _pausing:  # a fork waits for every connection, and a busy caller would keep taking one first
                pass
            try:
                return self._try(pool, work, writes)
            except Locked:
                time.sleep(TRY_S)  # so that the older release gets the lock, and finishes its runs
                if time.monotonic() >= deadline:
                    raise
            except (Empty, *FAULTS) as error:
                if not (isinstance(error, Empty) or code_of(error) == "SQLITE_BUSY"):
                    kind = ReadOnly if code_of(error) == "SQLITE_READONLY" else StoreError
                    advice = ADVICE.get(code_of(error), CHECK_THE_PATH)
                    raise quoting(kind, f"The session store {self.path} failed", error, advice) from error
                now = time.monotonic()
                if writes and now >= noted + TRY_S:
                    self.seats.note_waiting()
                    noted = now
                if now >= deadline and not (patience and self.is_worth_waiting()):
                    raise Locked(f"The session store {self.path} is locked. {ADVICE['SQLITE_BUSY']}") from error
            time.sleep(pause)
            pause = min(2 * pause, MAX_PAUSE_S)

    def _try(self, pool: Pool, work: Callable[[Connection], T], writes: bool) -> T | None:
        connection = pool.get(timeout=TRY_S)
        try:
            if connection is None:
                if not writes and not self.path.exists():
                    return None
                if self._is_sealed():
                    return self._use_sealed(work, writes)
                connection = self._connect(writes)
            return work(connection)
        finally:
            pool.put(connection)

    def _is_sealed(self) -> bool:
        """Whether the file is read-only and nobody has it open. SQLite would make a log for it, or fail to."""
        if not self.path.is_file():  # asked first: a missing file is not writable, and another process may be making it
            return False
        is_writable = os.access(self.path, os.W_OK) and os.access(self.path.parent, os.W_OK)
        return not is_writable and not os.path.exists(self._log)

    def _use_sealed(self, work: Callable[[Connection], T], writes: bool) -> T:
        """Such a connection would miss another user's later writes, so it is not kept."""
        if writes:
            raise ReadOnly(f"The session store {self.path} is read-only. {CHECK_THE_PATH}")
        with closing(sqlite3.connect(f"{self.path.as_uri()}?immutable=1", uri=True)) as connection:
            if schema.version_of(connection, self.path) != schema.VERSION:
                schema.upgrade_in_memory(connection)
            return work(connection)

    def _connect(self, writes: bool) -> Connection:
        connection = open_file(self.path, TRY_S)
        try:
            connection.execute("PRAGMA wal_autocheckpoint = 0")  # see `_checkpoint`
            self._upgrade(connection, writes)
            if writes:
                for setting in WRITER_SETTINGS:
                    connection.execute(f"PRAGMA {setting}")
                self._durable = False
        except BaseException:
            connection.close()
            raise
        return connection

    def _upgrade(self, connection: Connection, writes: bool) -> None:
        def is_live(seat: int, expires: float) -> bool:
            return expires > time.time() and not self.seats.is_vacant(seat)

        version = schema.version_of(connection, self.path)
        if version == schema.BLANK:
            connection.execute("PRAGMA journal_mode = WAL")
        try:
            if version != schema.VERSION and not schema.upgrade(connection, self.path, is_live):
                raise Locked(in_use_by_older_release(self.path))
        except sqlite3.Error as error:
            if writes or code_of(error) != "SQLITE_READONLY":
                raise
            schema.upgrade_in_memory(connection)

    def close(self) -> None:
        """Close every connection and leave the seat. Using the file again opens it again."""
        with _pausing:
            self.pause()
            self.seats.leave()
            self.resume()

    def open_pools(self) -> None:
        self._writer: Pool = SimpleQueue()
        self._readers: Pool = LifoQueue()  # so that a connection is opened only when the others are busy
        self._clock: Pool = SimpleQueue()
        self._places: list[Pool] = [self._clock, *[self._readers] * READERS, self._writer]
        self.resume()

    def pause(self) -> None:
        for pool in self._places:
            if connection := pool.get():
                connection.close()

    def resume(self) -> None:
        for pool in self._places:
            pool.put(None)


def _data_version(connection: Connection) -> list[object]:
    return [connection, *connection.execute("PRAGMA data_version")]


# A child that inherits an open connection believes that it holds the parent's locks, and can corrupt the file.
_files: weakref.WeakSet[SessionFile] = weakref.WeakSet()
_pausing = threading.Lock()


def _before_fork() -> None:
    _pausing.acquire()
    for file in _files:
        file.pause()


def _in_parent() -> None:
    for file in _files:
        file.resume()
    _pausing.release()


def _in_child() -> None:
    for file in _files:
        file.seats.leave()
        file.open_pools()
    _pausing.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
