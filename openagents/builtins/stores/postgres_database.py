"""Connections to PostgreSQL that outlast a restart of the server, a failover and another's lock."""

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.pq import PGconn, Ping

from openagents import ConfigError, StoreError
from openagents.builtins.stores.database_store import ReadOnly, quoting
from openagents.builtins.stores.postgres_connection import LOCK_WAIT_MS, SHORT_WAIT_S, Connection, Silent
from openagents.builtins.stores.postgres_faults import LockedOut, Spell, locked_too_long
from openagents.builtins.stores.postgres_schema import shows_log, upgrade
from openagents.toolkit import reset_after_fork

T = TypeVar("T")

# Without these, a server that vanishes would hold a call for as long as the kernel likes.
DEFAULTS = {
    "application_name": "openagents",
    "tcp_user_timeout": 15_000,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 5,
}
CONNECT_WAIT_S = URGENT_WAIT_S = 5
UPGRADE_WAIT_S = 5  # at least, since a dead process seems to be alive for a few seconds
RETRY_S = 0.1
CONFLICTS = (errors.LockNotAvailable, errors.DeadlockDetected, errors.SerializationFailure)


class Database:
    """A pool that grows to `size` connections."""

    def __init__(self, dsn: str, size: int, reconnect_s: float) -> None:
        self._parameters = {**DEFAULTS, **_parse(dsn), "client_encoding": "utf8"}
        self._size, self._reconnect_s = size, reconnect_s
        self.lock_wait_s = max(reconnect_s, SHORT_WAIT_S)
        self.hindered_at = -math.inf  # when it last met something that would keep any owner from renewing a lease
        self._was_reached = False
        self._down_since: float | None = None
        self._last_failure = -1.0, ""
        self._read_only = Spell()
        self._stale_before = -math.inf
        self._reset()
        reset_after_fork(self, Database._reset)  # a child must not talk on its parent's sockets

    def _reset(self) -> None:
        self._process = int.from_bytes(os.urandom(8), signed=True)
        self._slots = threading.Semaphore(self._size)
        self._idle: list[Connection] = []
        self._idle_urgent: list[Connection] = []

    def run(self, work: Callable[[Connection], T], *, waits_for_locks: bool = True) -> T:
        """Do `work`, and again while its connection breaks, the server is read-only, or a lock is in the way."""
        began = time.monotonic()
        while True:
            try:
                return self.reach(work)
            except ReadOnly:
                if self._read_only.meet() >= self._reconnect_s:
                    raise
                time.sleep(RETRY_S)
            except LockedOut:
                if not waits_for_locks:
                    raise
                if (waited := time.monotonic() - began) >= self.lock_wait_s:
                    raise locked_too_long("the sessions' rows or tables", self.lock_wait_s) from None
                time.sleep(min(waited, 5 * RETRY_S))

    def reach(self, work: Callable[[Connection], T], *, urgent: bool = False) -> T:
        """Do `work`, and again whenever its connection breaks. `urgent` work has its own connection, and one try."""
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
                except CONFLICTS as error:
                    raise quoting(LockedOut, "A lock in PostgreSQL is in the way", error, "Try again.") from None
                except errors.ReadOnlySqlTransaction as error:
                    self._look_for_the_primary()
                    advice = "Check that the dsn names the primary server."
                    raise quoting(ReadOnly, "PostgreSQL is read-only", error, advice) from None
                except psycopg.Error as error:
                    what = "PostgreSQL refused the session store's request"
                    raise quoting(StoreError, what, error, "Check the server's log.") from error
            time.sleep(RETRY_S)

    def _wait_left(self) -> float:
        down_since = self._down_since
        return self._reconnect_s - (0 if down_since is None else time.monotonic() - down_since)

    def _look_for_the_primary(self) -> None:
        """The server may have been demoted. Its name may lead to another by now, or the dsn may name several."""
        self.hindered_at = time.monotonic()
        self._drop_connections()
        if any("," in str(self._parameters.get(key)) for key in ("host", "hostaddr")):
            self._parameters = {"target_session_attrs": "read-write", **self._parameters}

    def _attempt(self, work: Callable[[Connection], T], patience_s: float, urgent: bool) -> T:
        idle = self._idle_urgent if urgent else self._idle
        try:
            connection, is_new = idle.pop(), False
        except IndexError:
            connection, is_new = self._connect(patience_s), True
        connection.patience_s = patience_s
        connection.lock_wait_ms = LOCK_WAIT_MS
        is_ready = not is_new
        is_sound = False
        try:
            if is_new:
                self._prepare(connection, urgent)
                is_ready = True
            result = work(connection)
            is_sound = True
            return result
        except (*CONFLICTS, LockedOut):
            is_sound = True
            raise
        except psycopg.Error as error:
            if not connection.is_cut_off_by(error):
                raise
            if is_new or isinstance(error, Silent):  # an old connection may only have been idle for too long
                self.hindered_at = time.monotonic()
            self._drop_connections()  # they have most likely broken too
            raise ConnectionError(str(error)) from None
        finally:
            if is_sound:
                self._down_since = None
            if is_sound and is_ready and connection.opened > self._stale_before:
                idle.append(connection)
            else:
                connection.close()

    def _connect(self, patience_s: float) -> Connection:
        parameters = {"connect_timeout": int(min(patience_s, CONNECT_WAIT_S)), **self._parameters}
        try:
            connection = Connection.connect(autocommit=True, **parameters)
        except psycopg.Error as error:  # its `pgconn` holds the password, so only its message is kept
            message = str(error)
            if not self._was_reached and not isinstance(error, errors.ConnectionTimeout):
                # Only a server that is starting or stopping rejects a ping. A wrong password or database does not.
                self._was_reached = PGconn.ping(make_conninfo(**parameters).encode()) == Ping.REJECT
        else:
            self._was_reached = True  # a pooler lets a client in even while its server is away
            connection.opened = time.monotonic()
            return connection
        self.hindered_at = time.monotonic()
        raise ConnectionError(message)

    def _prepare(self, connection: Connection, urgent: bool) -> None:
        connection.set_up(self._process)
        if urgent:
            return
        upgrade(connection, max(self._reconnect_s, UPGRADE_WAIT_S))
        connection.shows_log = shows_log(connection)

    def _drop_connections(self) -> None:
        """Those that are in use are closed when their work is done."""
        self._stale_before = time.monotonic()
        for idle in (self._idle, self._idle_urgent):
            with suppress(IndexError):
                while True:
                    idle.pop().close()

    def close(self) -> None:
        self._drop_connections()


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
