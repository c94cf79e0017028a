"""One connection to PostgreSQL, direct or through a pooler."""

import time
from collections.abc import Generator, Mapping, Sequence
from typing import Any, TypeVar

import psycopg
from psycopg import abc, generators
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult

T = TypeVar("T")
Values = Sequence[Any] | Mapping[str, Any] | None

SHORT_WAIT_S = 2  # a healthy server may be silent for this long, whatever `reconnect_ms` is
LOCK_WAIT_MS = 50  # a statement that waits keeps its own locks, and its connection, from all other sessions
# Even a record that need not be durable is flushed: its writer outlives a crash of the server, and would leave a gap.
# Every query has an index, and a plan that was prepared while the tables were small must use it too.
SETTINGS = """
    SELECT set_config(name, value, {is_local}) FROM (VALUES
        ('enable_seqscan', 'off'), ('enable_hashjoin', 'off'), ('enable_mergejoin', 'off'), ('jit', 'off'),
        ('default_transaction_isolation', 'read committed'), ('lock_timeout', '{lock_wait_ms}ms'),
        ('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'))
    ) AS settings (name, value)
"""


class Silent(psycopg.OperationalError):
    """The server keeps the socket open and says nothing, which TCP's own timeouts take for health."""


class Connection(psycopg.Connection[tuple[Any, ...]]):
    """Gives up after `patience_s` without traffic, so a large record may take as long as it needs.

    A pooler may lend the server's end to another program after any transaction, and does not say whether it will.
    So through a pooler nothing outlasts a transaction: no setting, prepared statement or lock.
    """

    patience_s: float = SHORT_WAIT_S
    lock_wait_ms = LOCK_WAIT_MS
    process: int | None = None  # its advisory lock, by which the server can tell that this process is alive
    opened = 0.0
    shows_log = False  # whether the server tells its place in the write-ahead log
    _has_settings = False

    def set_up(self, process: int) -> None:
        self.prepare_threshold = None
        [(server_pid,)] = self.execute("SELECT pg_backend_pid()")
        if server_pid != self.info.backend_pid:  # a pooler greets each client with a number of its own making
            return
        self.execute(SETTINGS.format(is_local=False, lock_wait_ms=LOCK_WAIT_MS))
        self.execute("SELECT pg_advisory_lock_shared(%s)", [process])
        self.prepare_threshold = 5
        self.process = process
        self._has_settings = True

    def ask(self, query: str, values: Values = None, *, prepare: bool | None = None) -> list[Any]:
        """The rows of one statement, which is a transaction, in one round trip."""
        if self._has_settings and self.lock_wait_ms == LOCK_WAIT_MS:
            cursor = self.execute(query, values, prepare=prepare)
            return [] if cursor.rownumber is None else cursor.fetchall()

        transformer = Transformer(self)
        results = self.wait(self._with_own_settings(*_numbered(query, values), transformer))
        for result in results:
            if result.status == ExecStatus.FATAL_ERROR:
                if self.info.transaction_status == TransactionStatus.INERROR:
                    self.execute("ROLLBACK")
                raise psycopg.errors.error_from_result(result)
        _begin, _settings, answer, _commit = results
        transformer.set_pgresult(answer)
        return transformer.load_rows(0, answer.ntuples, tuple)

    def _with_own_settings(
        self, query: str, values: list[Any], transformer: abc.Transformer
    ) -> Generator[Any, Any, list[PGresult]]:
        """Sends a whole transaction at once, so that a client that stalls holds no lock.

        psycopg's own pipeline sends each statement by itself. Values are bound, which keeps them out of error logs.
        """
        dumped = transformer.dump_sequence(values, [PyFormat.AUTO] * len(values))
        libpq = self.pgconn
        libpq.enter_pipeline_mode()
        libpq.send_query_params(b"BEGIN ISOLATION LEVEL READ COMMITTED", None)
        libpq.send_query_params(SETTINGS.format(is_local=True, lock_wait_ms=self.lock_wait_ms).encode(), None)
        libpq.send_query_params(query.encode(), dumped, transformer.types, transformer.formats)
        libpq.send_query_params(b"COMMIT", None)
        libpq.pipeline_sync()
        yield from generators.send(libpq)

        results: list[PGresult] = []
        while not results or results[-1].status != ExecStatus.PIPELINE_SYNC:
            if not (more := (yield from generators.fetch_many(libpq))) and self.broken:
                raise psycopg.OperationalError("the connection was closed")
            results += more
        libpq.exit_pipeline_mode()
        return results[:-1]

    def is_cut_off_by(self, error: Exception) -> bool:
        """Then nothing tells whether the server has done what it was sent."""
        return self.broken or isinstance(error, Silent)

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


def _numbered(query: str, values: Values) -> tuple[str, list[Any]]:
    """With the server's placeholders in place of psycopg's."""
    if values is None:
        return query, []
    numbers = [f"${number + 1}" for number in range(len(values))]
    query = query.replace("%b", "%s")
    if isinstance(values, Mapping):
        return query % dict(zip(values, numbers, strict=True)), [*values.values()]
    return query % tuple(numbers), [*values]
