"""The tables of the PostgreSQL store, and the upgrade of older ones."""

import time

from psycopg import errors

from openagents import StoreError
from openagents.builtins.stores.database_store import in_use_by_older_release, quoting
from openagents.builtins.stores.postgres_connection import Connection
from openagents.builtins.stores.postgres_statements import IS_LIVE, LOG_PLACE

OLD_VERSION = 1  # formats 1 and 2 both have it
VERSION = 3
RETRY_S = 0.25
NOT_SHOWN = (
    errors.ProgrammingError,
    errors.NotSupportedError,
    errors.ObjectNotInPrerequisiteState,
    errors.InternalError_,
)
NOT_UPGRADED = "The session tables in PostgreSQL could not be made or upgraded"

# Ids may be of any length and hold any character, so they are stored as bytes and indexed by their hashes.
FORMAT_1 = f"""
    CREATE TABLE openagents_schema AS SELECT {OLD_VERSION} AS version;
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
FORMAT_2 = """
    ALTER TABLE openagents_sessions ADD summarized bigint NOT NULL DEFAULT 0, ADD summary text;
    CREATE TABLE openagents_signals (
        id bigint GENERATED ALWAYS AS IDENTITY, token bytea PRIMARY KEY,
        session bytea NOT NULL, session_id bytea NOT NULL, run bytea NOT NULL, data bytea NOT NULL
    );
    CREATE INDEX openagents_signals_run ON openagents_signals (session, run);
    CREATE TABLE openagents_listing (
        session bytea REFERENCES openagents_sessions ON DELETE CASCADE, tag bytea,
        state text NOT NULL, updated float8 NOT NULL, prefix bytea NOT NULL, PRIMARY KEY (session, tag)
    );
    CREATE INDEX openagents_listing_time ON openagents_listing (state, tag, updated, prefix);
"""
# A summary lags when `summarized` is not `next_position`, so all are folded again. No row is rewritten for that.
# An older release checks the version only as it connects. One that is connected already fails on the new names.
# Words are not compressed while they fit a page, since a search may read them all.
FORMAT_3 = f"""
    ALTER TABLE openagents_sessions RENAME process TO process_lock;
    ALTER TABLE openagents_sessions DROP summarized, DROP summary;
    ALTER TABLE openagents_sessions ADD summarized bigint NOT NULL DEFAULT 0, ADD folded text;
    ALTER TABLE openagents_sessions ADD is_fenced boolean NOT NULL DEFAULT false;
    CREATE INDEX openagents_sessions_lagging ON openagents_sessions (session) WHERE summarized <> next_position;
    CREATE TABLE openagents_said (session bytea NOT NULL, turn bigint NOT NULL, words text NOT NULL)
        WITH (toast_tuple_target = 8160);
    CREATE INDEX openagents_said_session ON openagents_said (session);
    CREATE TABLE openagents_renewals (session bytea, owner text, until timestamptz, PRIMARY KEY (session, until));
    UPDATE openagents_schema SET version = {VERSION};
"""
# Whoever may use the records may use the new tables, or an upgrade by one role would shut the others out.
SAME_RIGHTS = """
    DECLARE granting text; BEGIN
        FOR granting IN
            SELECT format(
                'GRANT %s ON openagents_said, openagents_renewals TO %s',
                privilege_type, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
            )
            FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
            WHERE oid = 'openagents_records'::regclass
        LOOP EXECUTE granting; END LOOP;
    END;
"""
# A planner's statistics are samples of rows, which would outlast a deletion. No plan needs those of text.
# Setting a type again rewrites nothing, and drops the samples so far. It is refused if a user's view has the column.
NO_SAMPLES = """
    ALTER TABLE openagents_said ALTER words SET STATISTICS 0;
    ALTER TABLE openagents_sessions ALTER folded SET STATISTICS 0;
    BEGIN
        ALTER TABLE openagents_records ALTER data TYPE text, ALTER data SET STATISTICS 0;
        ALTER TABLE openagents_signals ALTER data TYPE bytea, ALTER data SET STATISTICS 0;
    EXCEPTION WHEN feature_not_supported THEN NULL;
    END;
"""
# One statement, so it is one transaction, and a client that stalls cannot keep the locks.
# A table's lock is not waited for long, since every run would queue behind the wait.
UPGRADE = f"""
    DO $$ BEGIN
        PERFORM pg_advisory_xact_lock(hashtext('openagents'));
        SET LOCAL lock_timeout = '1s';
        IF to_regclass('openagents_schema') IS NULL THEN {FORMAT_1} END IF;
        IF (SELECT max(version) FROM openagents_schema) = {OLD_VERSION} THEN
            IF to_regclass('openagents_listing') IS NULL THEN {FORMAT_2} END IF;
            {FORMAT_3}
            {SAME_RIGHTS}
            {NO_SAMPLES}
            IF EXISTS (SELECT FROM openagents_sessions held WHERE {IS_LIVE}) THEN RAISE object_in_use; END IF;
        END IF;
    END $$
"""


def upgrade(connection: Connection, patience_s: float) -> None:
    """Make the tables, or bring them up to date. It waits while an older release or a lock is in the way."""
    deadline = time.monotonic() + patience_s
    while _is_outdated(connection):
        try:
            connection.ask(UPGRADE)
            continue
        except (errors.InsufficientPrivilege, errors.ReadOnlySqlTransaction) as error:
            advice = "Run `openagents sessions CONFIG` once on the primary server, as the role that owns the tables."
            raise quoting(StoreError, NOT_UPGRADED, error.diag.message_primary, advice) from None
        except errors.ObjectInUse:
            obstacle = StoreError(in_use_by_older_release("PostgreSQL"))
        except (errors.LockNotAvailable, errors.DeadlockDetected, errors.DuplicateTable) as error:
            advice = "Try again once no other program, such as pg_dump, is using them."
            obstacle = quoting(StoreError, NOT_UPGRADED, error.diag.message_primary, advice)
        if time.monotonic() >= deadline:
            raise obstacle
        time.sleep(RETRY_S)


def shows_log(connection: Connection) -> bool:
    """Some hosted servers keep no log of the usual kind, or keep it from their users."""
    try:
        connection.ask(f"SELECT pg_last_xact_replay_timestamp(), {LOG_PLACE}")
    except NOT_SHOWN:
        return False
    return True


def _is_outdated(connection: Connection) -> bool:
    if connection.ask("SELECT WHERE to_regclass('openagents_schema') IS NULL"):
        return True
    [(version,)] = connection.ask("SELECT max(version) FROM openagents_schema")
    if version not in (OLD_VERSION, VERSION):
        raise StoreError(
            f"This database has version {version} of the session tables, and this release reads version "
            f"{VERSION}. Upgrade openagents, or use another database."
        )
    return bool(version == OLD_VERSION)
