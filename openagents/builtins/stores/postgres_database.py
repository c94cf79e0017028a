"""The tables of the PostgreSQL store, and connections to them that outlast a restart of the server."""

import os
import threading
import time
from collections.abc import Callable, Generator
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict

from openagents import ConfigError, StoreError
from openagents.builtins.forks import reset_after_fork

T = TypeVar("T")

VERSION = 1  # the oldest format whose programs can use the tables: format 2 only adds to them
# Sent as one query, so it is one transaction and a client that stalls cannot keep the lock.
# Ids may be of any length and hold any character, so they are stored as bytes and indexed by their hashes.
SCHEMA = f"""
    SELECT pg_advisory_xact_lock(hashtext('openagents'));
    CREATE TABLE openagents_schema AS SELECT {VERSION} AS version;
    CREATE TABLE openagents_sessions (
        session bytea PRIMARY KEY, session_id bytea NOT NULL, next_position bigint NOT NULL DEFAULT 0,
        owner text, process bigint, lease interval, renewed timestamptz
    ) WITH (fillfactor = 80);
    CREATE TABLE openagents_records (
        session bytea, turn bigint, position bigint, run bytea NOT NULL, run_id bytea NOT NULL,
        kind text NOT NULL, data text NOT NULL, PRIMARY KEY (session, turn, position)
    );
    CREATE INDEX openagents_records_run ON openagents_records (session, run);
"""
# A summary lags when `summarized` is not `next_position`, as after this upgrade or a write by a program of format 1.
# The lock is not waited for long, since every run would queue behind the wait.
FORMAT_2 = """
    SET LOCAL lock_timeout = '1s';
    CREATE TABLE openagents_signals (
        id bigint GENERATED ALWAYS AS IDENTITY, token bytea PRIMARY KEY,
        session bytea NOT NULL, session_id bytea NOT NULL, run bytea NOT NULL, data bytea NOT NULL
    );
    CREATE INDEX openagents_signals_run ON openagents_signals (session, run);
    ALTER TABLE openagents_sessions ADD summarized bigint NOT NULL DEFAULT 0, ADD summary text;
    CREATE INDEX openagents_sessions_lagging ON openagents_sessions (session) WHERE summarized <> next_position;
    CREATE TABLE openagents_listing (
        session bytea REFERENCES openagents_sessions ON DELETE CASCADE, tag bytea,
        state text NOT NULL, updated float8 NOT NULL, prefix bytea NOT NULL, PRIMARY KEY (session, tag)
    );
    CREATE INDEX openagents_listing_time ON openagents_listing (state, tag, updated, prefix);
"""
MAY_USE_FORMAT_2 = """
    SELECT bool_and(has_table_privilege(to_regclass(name), privilege))
    FROM unnest('{openagents_listing,openagents_signals}'::text[]) name,
        unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) privilege
"""
# Even a record that need not be durable is flushed: its writer outlives a crash of the server, and would leave a gap.
# Every query has an index, and a plan that was prepared while the tables were small must use it too.
SETTINGS = """
    SET enable_seqscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off; SET jit = off;
    SET default_transaction_isolation = 'read committed';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off';
"""
# Another process was first, or this one may not upgrade, or not now. Each new connection looks again.
NO_UPGRADE = (
    psycopg.errors.DuplicateTable, psycopg.errors.InsufficientPrivilege, psycopg.errors.ReadOnlySqlTransaction,
    psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected,
)  # fmt: skip
# Without these, a server that vanishes would hold a call for as long as the kernel likes.
DEFAULTS = {
    "application_name": "openagents", "tcp_user_timeout": 15_000,
    "keepalives_idle": 5, "keepalives_interval": 2, "keepalives_count": 5,
}  # fmt: skip
# A healthy server may be silent for the first of these, whatever `reconnect_ms` is.
SHORT_WAIT_S, CONNECT_WAIT_S, URGENT_WAIT_S = 2, 5, 5


class Silent(psycopg.OperationalError):
    """The server keeps the socket open and says nothing, which TCP's own timeouts take for health."""


class Connection(psycopg.Connection[tuple[Any, ...]]):
    """Gives up after `patience_s` without traffic, so a large record may take as long as it needs."""

    patience_s: float = SHORT_WAIT_S
    has_format_2 = False

    def wait(self, gen: Generator[Any, Any, T], *args: Any, **kwargs: Any) -> T:
        return super().wait(self._until_silent(gen), *args, **kwargs)

    def _until_silent(self, exchange: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
        """psycopg resumes an exchange whenever its socket is ready, and ten times a second when it is not."""
        try:
            awaited, last_traffic = next(exchange), time.monotonic()
            while True:
                if ready := (yield awaited):
                    last_traffic = time.monotonic()
                elif time.monotonic() - last_traffic > self.patience_s:
                    raise Silent(f"it has not answered for {self.patience_s:g} s")
                awaited = exchange.send(ready)
        except StopIteration as end:
            result: T = end.value
            return result


class Database:
    """A pool that grows to `size` connections.

    Each holds a shared advisory lock on `process`, so the server can tell whether this process is alive.
    """

    def __init__(self, dsn: str, size: int, reconnect_s: float) -> None:
        self._parameters = {**DEFAULTS, **_parse(dsn), "client_encoding": "utf8"}
        self._size, self._reconnect_s = size, reconnect_s
        self._was_reached = False
        self.lacks_format_2 = False  # known once a connection is open
        self._down_since: float | None = None
        self._last_failure = -1.0, ""
        self._reset()
        reset_after_fork(self, Database._reset)  # a child must not talk on its parent's sockets

    def _reset(self) -> None:
        self.process = int.from_bytes(os.urandom(8), signed=True)
        self._slots = threading.Semaphore(self._size)
        self._idle: list[Connection] = []

    def run(self, work: Callable[[Connection], T], *, urgent: bool = False) -> T:
        """Do `work`, and again whenever its connection breaks. `urgent` work takes an extra connection, and one try."""
        while True:
            queued = time.monotonic()
            with nullcontext() if urgent else self._slots:
                failed_at, fault = self._last_failure
                if failed_at > queued and self._wait_left() < 0:  # or each call in the queue would wait in its turn
                    raise _unreachable(fault)
                started = time.monotonic()
                patience_s = max(min(self._wait_left(), URGENT_WAIT_S) if urgent else self._wait_left(), SHORT_WAIT_S)
                try:
                    return self._attempt(work, patience_s)
                except ConnectionError as error:
                    self._down_since = self._down_since or started
                    self._last_failure = time.monotonic(), str(error)
                    # A server that was never reached is more likely misnamed than restarting.
                    if urgent or not self._was_reached or self._wait_left() < 0:
                        raise _unreachable(str(error)) from None
                except psycopg.Error as error:
                    raise StoreError(f"PostgreSQL refused the session store's request: {error}") from error
            time.sleep(0.1)

    def _wait_left(self) -> float:
        down_since = self._down_since
        return self._reconnect_s - (0 if down_since is None else time.monotonic() - down_since)

    def _attempt(self, work: Callable[[Connection], T], patience_s: float) -> T:
        try:
            connection, is_new = self._idle.pop(), False
        except IndexError:
            connection, is_new = self._connect(patience_s), True
        connection.patience_s = patience_s
        try:
            if is_new:
                self._prepare(connection)
            result = work(connection)
        except BaseException as error:
            broken = connection.broken or isinstance(error, Silent)
            connection.close()
            if broken and isinstance(error, psycopg.Error):
                self._close_idle()  # they have most likely broken too
                raise ConnectionError(str(error)) from None
            raise
        self._idle.append(connection)
        self._was_reached, self._down_since = True, None
        return result

    def _connect(self, patience_s: float) -> Connection:
        parameters = {"connect_timeout": int(min(patience_s, CONNECT_WAIT_S)), **self._parameters}
        try:
            return Connection.connect(autocommit=True, **parameters)
        except psycopg.Error as error:  # its `pgconn` holds the password, so only its message is kept
            message = str(error)
        raise ConnectionError(message)

    def _prepare(self, connection: Connection) -> None:
        connection.execute(SETTINGS)
        connection.execute("SELECT pg_advisory_lock_shared(%s)", [self.process])
        if connection.execute("SELECT WHERE to_regclass('openagents_schema') IS NULL").rowcount:
            with suppress(psycopg.errors.DuplicateTable):  # another process was first
                connection.execute(SCHEMA)
        [(version,)] = connection.execute("SELECT max(version) FROM openagents_schema")
        if version != VERSION:
            raise StoreError(
                f"This database has version {version} of the session tables, and this release reads version "
                f"{VERSION}. Upgrade openagents, or use another database."
            )
        if connection.execute(MAY_USE_FORMAT_2).fetchone() == (None,):
            with suppress(*NO_UPGRADE):
                connection.execute(f"SELECT pg_advisory_xact_lock(hashtext('openagents')); {FORMAT_2}")
        connection.has_format_2 = connection.execute(MAY_USE_FORMAT_2).fetchone() == (True,)
        self.lacks_format_2 = not connection.has_format_2

    def _close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def close(self) -> None:
        self._close_idle()


def _unreachable(fault: str) -> StoreError:
    return StoreError(
        f"PostgreSQL cannot be reached: {fault}\nCheck the server and the dsn. "
        "An interrupted run continues if it is sent again with the same run_id."
    )


def _parse(dsn: str) -> dict[str, Any]:
    """libpq quotes what it cannot parse or resolve, which may be part of a password, so its errors are not shown."""
    with suppress(psycopg.Error, UnicodeError):
        parameters = conninfo_to_dict(dsn)
        # Where a URL's password has a bare "@" or "/", the rest of it is read as the host or the database.
        spilled = "://" in dsn and any("@" in str(parameters.get(key)) for key in ("host", "port", "dbname"))
        if not spilled:
            return parameters
    raise ConfigError(
        'dsn is not a connection string. Write "postgresql://user:password@host:5432/database", with any '
        '"@", "/" or "%" in the password percent-encoded, or "host=... dbname=... user=... password=\'...\'".'
    )
