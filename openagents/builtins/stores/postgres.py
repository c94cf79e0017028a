"""Sessions in a PostgreSQL database that many hosts may share."""

from collections.abc import Sequence
from datetime import timedelta
from hashlib import blake2b
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt

from openagents import LeaseLost, Record, session_store
from openagents.builtins.extras import require
from openagents.builtins.stores.leases import Lease, Leases
from openagents.builtins.stores.rows import to_bytes, to_records, to_session_ids

# A process with no connection left is dead, or reconnecting: this long without a renewal tells which.
RECONNECT_GRACE_MS = 3000

# Every call is one statement, so a client that stalls holds no row lock. Time is the server's, and a lease's
# age is counted from its start at most, since no owner could renew while it was down.
AGE = "clock_timestamp() - greatest(held.renewed, pg_postmaster_start_time())"
ACQUIRE = f"""
    INSERT INTO openagents_sessions AS held (session, session_id, owner, process, lease, renewed)
    VALUES (%s, %s, %s, %s, %s, clock_timestamp())
    ON CONFLICT (session) DO UPDATE
    SET (owner, process, lease, renewed) = (excluded.owner, excluded.process, excluded.lease, excluded.renewed)
    WHERE CASE
        WHEN held.owner IS NULL OR held.owner = excluded.owner OR {AGE} > held.lease THEN true
        WHEN {AGE} > '{RECONNECT_GRACE_MS} ms' AND held.process <> excluded.process
            THEN pg_try_advisory_xact_lock(held.process)
    END
"""
OWNED = "session = %(session)s AND owner = %(owner)s"
RELEASE = f"""
    WITH emptied AS (DELETE FROM openagents_sessions WHERE {OWNED} AND next_position = 0)
    UPDATE openagents_sessions SET (owner, process, lease, renewed) = (NULL, NULL, NULL, NULL)
    WHERE {OWNED} AND next_position > 0
"""
RENEW = """
    UPDATE openagents_sessions SET renewed = clock_timestamp() WHERE session IN (
        SELECT session FROM openagents_sessions WHERE session = ANY(%b) AND owner = ANY(%b) FOR UPDATE SKIP LOCKED
    )
"""
APPEND = f"""
    WITH moved AS (
        UPDATE openagents_sessions SET next_position = %(next)s, renewed = clock_timestamp()
        WHERE {OWNED} AND next_position = %(first)s RETURNING session
    )
    INSERT INTO openagents_records (session, position, turn, run, run_id, kind, data)
    SELECT * FROM moved, unnest(
        %(positions)b::bigint[], %(turns)b::bigint[], %(runs)b::bytea[], %(run_ids)b::bytea[],
        %(kinds)b::text[], %(data)b::text[]
    )
"""
DELETE = f"""
    WITH emptied AS (UPDATE openagents_sessions SET next_position = 0 WHERE {OWNED} RETURNING session),
        deleted AS (DELETE FROM openagents_records WHERE session = (SELECT session FROM emptied))
    SELECT FROM emptied
"""
RECORDS = "SELECT position, turn, run_id, kind, data FROM openagents_records WHERE session = %s"


@session_store(name="postgres")
class PostgresStore:
    """Keep sessions in PostgreSQL, which any number of hosts may share. Its tables are made on first use.

    Args:
        dsn: A URL or a libpq connection string, such as "postgresql://user:password@host/database".
        lease_ms: How long a stalled process keeps its sessions. A dead one loses them in 3 seconds.
        pool_size: The most connections for reads and writes; one more renews leases. A session holds none.
        reconnect_ms: How long runs wait for a server that has gone away or is silent, before they fail.
    """

    def __init__(
        self,
        dsn: Annotated[str, Field(min_length=1)],
        lease_ms: Annotated[int, Field(gt=0, le=86_400_000)] = 10_000,
        pool_size: PositiveInt = 8,
        reconnect_ms: NonNegativeInt = 30_000,
    ) -> None:
        require("psycopg", "postgres")
        from openagents.builtins.stores.postgres_database import Database

        self._database = Database(dsn, pool_size, reconnect_ms / 1000)
        self._lease = timedelta(milliseconds=lease_ms)
        self._leases = Leases(self._renew, min(lease_ms, RECONNECT_GRACE_MS))

    def acquire(self, session_id: str, owner: str) -> bool:
        database, lease = self._database, (_key(session_id), to_bytes(session_id), owner)
        taken = database.run(lambda db: db.execute(ACQUIRE, (*lease, database.process, self._lease)).rowcount)
        if taken:
            self._leases.add(session_id, owner)
        return bool(taken)

    def release(self, session_id: str, owner: str) -> None:
        if (session_id, owner) in self._leases:
            self._leases.discard(session_id, owner)
            self._database.run(lambda db: db.execute(RELEASE, {"session": _key(session_id), "owner": owner}))

    def _renew(self, leases: list[Lease]) -> None:
        sessions, owners = [_key(session_id) for session_id, _ in leases], [owner for _, owner in leases]
        self._database.run(lambda db: db.execute(RENEW, (sessions, owners)), urgent=True)

    def append(self, session_id: str, owner: str, records: Sequence[Record], durable: bool) -> None:
        positions, turns, run_ids, kinds, data = map(list, zip(*records, strict=True))
        first, last = records[0], records[-1]
        values = {
            "session": _key(session_id), "owner": owner, "first": first.position, "next": last.position + 1,
            "positions": positions, "turns": turns, "kinds": kinds, "data": data,
            "runs": [*map(_key, run_ids)], "run_ids": [*map(to_bytes, run_ids)],
        }  # fmt: skip
        attempts = 0

        def insert(connection: Any) -> int:
            nonlocal attempts
            attempts += 1
            return int(connection.execute(APPEND, values).rowcount)

        if self._database.run(insert):
            return
        if attempts > 1:  # an attempt whose connection broke may have committed all the same
            stored = self.read(session_id, turns=range(first.turn, last.turn + 1))
            if [record for record in stored if first.position <= record.position <= last.position] == [*records]:
                return
        raise _lost(session_id)

    def read(
        self, session_id: str, *, turns: range | None = None, kind: str | None = None, run_id: str | None = None
    ) -> list[Record]:
        filters: dict[str, Any] = {} if turns is None else {"turn >= %s": turns.start, "turn < %s": turns.stop}
        filters |= {} if kind is None else {"kind = %s": kind}
        filters |= {} if run_id is None else {"run = %s": _key(run_id)}
        return sorted(self._records(" AND ".join([RECORDS, *filters]), session_id, *filters.values()))

    def last(self, session_id: str) -> Record | None:
        newest = self._records(f"{RECORDS} ORDER BY turn DESC, position DESC LIMIT 1", session_id)
        return newest[0] if newest else None

    def _records(self, query: str, session_id: str, *values: Any) -> list[Record]:
        rows = self._database.run(lambda db: db.execute(query, (_key(session_id), *values)).fetchall())
        return to_records(rows, session_id, "PostgreSQL")

    def sessions(self) -> list[str]:
        query = "SELECT session_id FROM openagents_sessions WHERE next_position > 0"
        return to_session_ids(self._database.run(lambda db: db.execute(query).fetchall()), "PostgreSQL")

    def delete(self, session_id: str, owner: str) -> None:
        lease = {"session": _key(session_id), "owner": owner}
        if not self._database.run(lambda db: db.execute(DELETE, lease).rowcount):
            raise _lost(session_id)

    def aclose(self) -> None:
        self._leases.close()
        self._database.close()


def _key(name: str) -> bytes:
    return blake2b(to_bytes(name), digest_size=20).digest()


def _lost(session_id: str) -> LeaseLost:
    return LeaseLost(
        f"Another owner has taken session {session_id!r:.200}, so nothing was written. Was this process stalled "
        "or cut off for longer than lease_ms? To get the run's outcome, send it again with the same run_id."
    )
