"""Connections to PostgreSQL that outlast a restart of the server."""

import os
import threading
import time
from collections.abc import Callable, Generator
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict

from openagents import ConfigError, StoreError
from openagents.builtins.stores.database_store import ReadOnly, quoting
from openagents.builtins.stores.postgres_schema import upgrade
from openagents.toolkit import reset_after_fork

T = TypeVar("T")

# Even a record that need not be durable is flushed: its writer outlives a crash of the server, and would leave a gap.
# Every query has an index, and a plan that was prepared while the tables were small must use it too.
SETTINGS = """
    SET enable_seqscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off; SET jit = off;
    SET default_transaction_isolation = 'read committed';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off';
"""
# Without these, a server that vanishes would hold a call for as long as the kernel likes.
DEFAULTS = {
    "application_name": "openagents",
    "tcp_user_timeout": 15_000,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 5,
}
# A healthy server may be silent for the first of these, whatever `reconnect_ms` is.
SHORT_WAIT_S, CONNECT_WAIT_S, URGENT_WAIT_S = 2, 5, 5
UPGRADE_WAIT_S = 5  # at least, since a dead process seems to be alive for a few seconds


class Silent(psycopg.OperationalError):
    """The server keeps the socket open and says nothing, which TCP's own timeouts take for health."""


class Connection(psycopg.Connection[tuple[Any, ...]]):
    """Gives up after `patience_s` without traffic, so a large record may take as long as it needs."""

    patience_s: float = SHORT_WAIT_S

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
        self._down_since: float | None = None
        self._last_failure = -1.0, ""
        self._reset()
        reset_after_fork(self, Database._reset)  # a child must not talk on its parent's sockets

    def _reset(self) -> None:
        self.process = int.from_bytes(os.urandom(8), signed=True)
        self._slots = threading.Semaphore(self._size)
        self._idle: list[Connection] = []
        self._idle_urgent: list[Connection] = []

    def run(self, work: Callable[[Connection], T], *, urgent: bool = False) -> T:
        """Do `work`, and again whenever its connection breaks.

        `urgent` work has a connection of its own, which hardly waits for a lock, and one try.
        """
        while True:
            queued = time.monotonic()
            with nullcontext() if urgent else self._slots:
                failed_at, fault = self._last_failure
                if failed_at > queued and self._wait_left() < 0:  # or each call in the queue would wait in its turn
                    raise _unreachable(fault)
                started = time.monotonic()
                patience_s = max(min(self._wait_left(), URGENT_WAIT_S) if urgent else self._wait_left(), SHORT_WAIT_S)
                try:
                    return self._attempt(work, patience_s, urgent)
                except ConnectionError as error:
                    self._down_since = self._down_since or started
                    self._last_failure = time.monotonic(), str(error)
                    # A server that was never reached is more likely misnamed than restarting.
                    if urgent or not self._was_reached or self._wait_left() < 0:
                        raise _unreachable(str(error)) from None
                except psycopg.Error as error:
                    kind = ReadOnly if isinstance(error, psycopg.errors.ReadOnlySqlTransaction) else StoreError
                    what = "PostgreSQL refused the session store's request"
                    raise quoting(kind, what, error, "Check the server's log.") from error
            time.sleep(0.1)

    def _wait_left(self) -> float:
        down_since = self._down_since
        return self._reconnect_s - (0 if down_since is None else time.monotonic() - down_since)

    def _attempt(self, work: Callable[[Connection], T], patience_s: float, urgent: bool) -> T:
        idle = self._idle_urgent if urgent else self._idle
        try:
            connection, is_new = idle.pop(), False
        except IndexError:
            connection, is_new = self._connect(patience_s), True
        connection.patience_s = patience_s
        try:
            if is_new:
                self._prepare(connection, urgent)
            result = work(connection)
        except BaseException as error:
            broken = connection.broken or isinstance(error, Silent)
            connection.close()
            if broken and isinstance(error, psycopg.Error):
                self._close_idle()  # they have most likely broken too
                raise ConnectionError(str(error)) from None
            raise
        idle.append(connection)
        self._was_reached, self._down_since = True, None
        return result

    def _connect(self, patience_s: float) -> Connection:
        parameters = {"connect_timeout": int(min(patience_s, CONNECT_WAIT_S)), **self._parameters}
        try:
            return Connection.connect(autocommit=True, **parameters)
        except psycopg.Error as error:  # its `pgconn` holds the password, so only its message is kept
            message = str(error)
        raise ConnectionError(message)

    def _prepare(self, connection: Connection, urgent: bool) -> None:
        connection.execute(SETTINGS)
        connection.execute("SELECT pg_advisory_lock_shared(%s)", [self.process])
        if urgent:
            connection.execute("SET lock_timeout = '100ms'")
        else:
            upgrade(connection, max(self._reconnect_s, UPGRADE_WAIT_S))

    def _close_idle(self) -> None:
        for idle in (self._idle, self._idle_urgent):
            with suppress(IndexError):
                while True:
                    idle.pop().close()

    def close(self) -> None:
        self._close_idle()


def _unreachable(fault: str) -> StoreError:
    advice = "Check the server and the dsn. An interrupted run continues if it is sent again with the same run_id."
    return quoting(StoreError, "PostgreSQL cannot be reached", fault, advice)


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
