"""The PostgreSQL store's SQL. Every call is one statement, so a client that stalls holds no row lock."""

from openagents.builtins.stores.database_store import CATCH_UP_SESSIONS, DUE, DUE_STATE, PREFIX_BYTES, SAMPLE_ROWS
from openagents.journal import READ_KINDS

# A process with no connection left is dead, or reconnecting: this long without a renewal tells which.
RECONNECT_GRACE_MS = 3000

# Time is the server's, and a lease's age is counted from its start at most: no owner could renew before that.
AGE = "clock_timestamp() - greatest(held.renewed, pg_postmaster_start_time())"
# A renewal that finds its session's row locked goes in a table of its own, where no lock on a row can stop it.
# Through a pooler a process has no lock, so only the lapse of its lease shows that it is dead.
IS_LIVE = f"""CASE
    WHEN held.owner IS NULL THEN false
    WHEN {AGE} > held.lease THEN EXISTS (
        SELECT FROM openagents_renewals late
        WHERE late.session = held.session AND late.owner = held.owner AND late.until > clock_timestamp() OFFSET 0
    )
    WHEN {AGE} <= '{RECONNECT_GRACE_MS} ms' OR held.process_lock IS NULL THEN true
    ELSE held.process_lock IN (
        SELECT classid::bigint << 32 | objid::bigint FROM pg_locks
        WHERE locktype = 'advisory' AND objsubid = 1 AND mode = 'ShareLock'
    )
END"""
COLUMNS = "position, turn, run_id, kind, data"
NEWEST = "ORDER BY turn DESC, position DESC LIMIT 1"
RECORDS = f"SELECT {COLUMNS} FROM openagents_records WHERE session = %s"

GIVEN = """
    given AS (
        SELECT * FROM json_to_recordset(%(changes)s::json) AS given (
            method text, session bytea, session_id bytea, owner text, first bigint, next bigint, records json,
            summary text, state text, updated float8, due float8, tags bytea[], ended bytea[],
            turns_kept bigint, turns bigint[], words text[]
        )
    )
"""
# No session's row is waited for, so one that is locked holds up no other, and two batches cannot deadlock.
LOCK_WANTED = """
    locked AS MATERIALIZED (
        SELECT session FROM openagents_sessions WHERE session = ANY(ARRAY(SELECT session FROM wanted WHERE is_stored))
        FOR UPDATE SKIP LOCKED
    ),
    blocked AS (SELECT session FROM wanted WHERE is_stored AND session NOT IN (TABLE locked)),
    changes AS MATERIALIZED (SELECT * FROM wanted WHERE NOT is_stored OR session IN (TABLE locked) ORDER BY session)
"""
RELIST = f"""
    listed AS (
        INSERT INTO openagents_listing (session, tag, state, updated, prefix)
        SELECT session, tag, CASE tag WHEN '{DUE.decode()}' THEN '{DUE_STATE}' ELSE state END,
            CASE tag WHEN '{DUE.decode()}' THEN -due ELSE updated END, substr(session_id, 1, {PREFIX_BYTES})
        FROM moved, unnest(tags) AS tag
        ON CONFLICT (session, tag) DO UPDATE SET (state, updated) = (excluded.state, excluded.updated)
    ),
    unlisted AS (
        DELETE FROM openagents_listing old USING moved WHERE old.session = moved.session AND old.tag <> ALL(moved.tags)
    ),
    said AS (
        INSERT INTO openagents_said (session, turn, words) SELECT session, unnest(turns), unnest(words) FROM moved
    ),
    rewound AS (
        DELETE FROM openagents_said old USING moved
        WHERE turns_kept IS NOT NULL AND old.session = moved.session AND old.turn > turns_kept
    )
"""
UNSIGNAL = """
    unsignalled AS (
        DELETE FROM openagents_signals old USING moved WHERE old.session = moved.session AND old.run = ANY(moved.ended)
    )
"""
OWNS = "held.session = changes.session AND held.owner = changes.owner"
LOG_PLACE = """
    (SELECT system_identifier FROM pg_control_system()),
    (pg_last_wal_replay_lsn() - '0/0')::bigint,
    CASE WHEN NOT pg_is_in_recovery() THEN (pg_current_wal_insert_lsn() - '0/0')::bigint END
"""
# A promotion, or the recovery from a backend's crash, ends every connection and leaves the start time as it was.
IS_FROM_BEFORE_RECOVERY = "greatest(held.renewed, pg_postmaster_start_time()) <= pg_last_xact_replay_timestamp()"
# Gives a row for each change that was "taken", "moved" or "blocked": for a lease, with the summary and the last record.
# If a lease may have lapsed only because nobody could write, it is renewed once for its owner, and not taken.
_COMMIT = f"""
    WITH {GIVEN},
    wanted AS MATERIALIZED (
        SELECT given.*, held.session IS NOT NULL AS is_stored, (
            method = 'acquire' AND held.owner <> given.owner
            AND (held.renewed < clock_timestamp() - %(unhindered_for)s::interval OR {{is_from_before_recovery}})
        ) IS TRUE AS is_spared
        FROM given LEFT JOIN openagents_sessions held USING (session)
        WHERE method <> 'acquire' OR held.owner = given.owner OR NOT {IS_LIVE}
    ),
    {LOCK_WANTED},
    spared AS (
        UPDATE openagents_sessions held SET renewed = clock_timestamp()
        FROM changes WHERE is_spared AND held.session = changes.session AND held.owner IS NOT NULL
    ),
    taken AS (
        INSERT INTO openagents_sessions AS held (session, session_id, owner, process_lock, lease, renewed)
        SELECT session, session_id, owner, %(process)s::bigint, %(lease)s, clock_timestamp() FROM changes
        WHERE method = 'acquire' AND NOT is_spared
        ON CONFLICT (session) DO UPDATE
        SET (owner, process_lock, lease, renewed) =
            (excluded.owner, excluded.process_lock, excluded.lease, excluded.renewed)
        WHERE held.owner = excluded.owner OR NOT {IS_LIVE}
        RETURNING session, next_position, folded
    ),
    emptied AS (
        DELETE FROM openagents_sessions held USING changes
        WHERE method = 'release' AND {OWNS} AND next_position = 0 AND NOT is_fenced
    ),
    released AS (
        UPDATE openagents_sessions held SET (owner, process_lock, lease, renewed) = (NULL, NULL, NULL, NULL)
        FROM changes WHERE method = 'release' AND {OWNS} AND (next_position > 0 OR is_fenced)
    ),
    moved AS (
        UPDATE openagents_sessions held
        SET next_position = next, renewed = clock_timestamp(), summarized = next, folded = changes.summary
        FROM changes WHERE method = 'append' AND {OWNS} AND next_position = first AND NOT is_fenced
        RETURNING changes.*
    ),
    {RELIST}, {UNSIGNAL},
    added AS (
        INSERT INTO openagents_records (session, position, turn, run, run_id, kind, data)
        SELECT session, record.* FROM moved, json_to_recordset(records)
            AS record (position bigint, turn bigint, run bytea, run_id bytea, kind text, data text)
    )
    SELECT {{log_place}}, outcomes.* FROM (SELECT) AS one_row_at_least LEFT JOIN (
        SELECT 'taken', taken.*, last.* FROM taken LEFT JOIN LATERAL (
            SELECT {COLUMNS} FROM openagents_records WHERE session = taken.session {NEWEST}
        ) AS last ON true
        UNION ALL SELECT 'moved', session, NULL, NULL, NULL, NULL, NULL, NULL, NULL FROM moved
        UNION ALL SELECT 'blocked', session, NULL, NULL, NULL, NULL, NULL, NULL, NULL FROM blocked
    ) AS outcomes ON true
"""
COMMIT = _COMMIT.format(is_from_before_recovery=IS_FROM_BEFORE_RECOVERY, log_place=LOG_PLACE)
COMMIT_WITHOUT_LOG = _COMMIT.format(is_from_before_recovery="false", log_place="NULL, NULL, NULL")
# A session that has all its records was not cut short, whatever the log suggests.
FENCE = """
    INSERT INTO openagents_sessions (session, session_id, is_fenced)
    SELECT session, session_id, true
    FROM unnest(%b::bytea[], %b::bytea[], %s::bigint[]) AS confirmed (session, session_id, next)
    WHERE NOT EXISTS (
        SELECT FROM openagents_sessions whole WHERE whole.session = confirmed.session AND next_position >= next
    )
    ON CONFLICT (session) DO UPDATE SET is_fenced = true RETURNING session_id
"""
IS_FENCED = "SELECT FROM openagents_sessions WHERE session = %s AND is_fenced"
# Gives the leases that a lock kept it from, unless the write that holds the lock has just renewed them.
RENEW = """
    WITH ours AS MATERIALIZED (
        SELECT session, owner, renewed + lease / 4 < clock_timestamp() AS is_ageing FROM openagents_sessions
        WHERE session = ANY(%b) AND owner = ANY(%b)
    ),
    locked AS MATERIALIZED (
        SELECT session FROM openagents_sessions
        WHERE session = ANY(ARRAY(SELECT session FROM ours)) AND (owner IN (SELECT owner FROM ours)) IS TRUE
        FOR UPDATE SKIP LOCKED
    ),
    renewed AS (UPDATE openagents_sessions SET renewed = clock_timestamp() WHERE session = ANY(ARRAY(TABLE locked)))
    SELECT session, owner FROM ours WHERE is_ageing AND session NOT IN (TABLE locked)
"""
RENEW_ELSEWHERE = """
    WITH lapsed AS (
        DELETE FROM openagents_renewals WHERE (session, until) IN (
            SELECT session, until FROM openagents_renewals WHERE until < clock_timestamp() FOR UPDATE SKIP LOCKED
        )
    )
    INSERT INTO openagents_renewals (session, owner, until)
    SELECT *, clock_timestamp() + %s FROM unnest(%b::bytea[], %b::text[]) ON CONFLICT DO NOTHING
"""
DELETE = """
    WITH emptied AS (
        UPDATE openagents_sessions SET next_position = 0, summarized = 0, folded = NULL, is_fenced = false
        WHERE session = %s AND owner = %s RETURNING session
    ),
    records AS (DELETE FROM openagents_records WHERE session = (SELECT session FROM emptied)),
    listing AS (DELETE FROM openagents_listing WHERE session = (SELECT session FROM emptied)),
    said AS (DELETE FROM openagents_said WHERE session = (SELECT session FROM emptied)),
    renewals AS (DELETE FROM openagents_renewals WHERE session = (SELECT session FROM emptied)),
    signals AS (DELETE FROM openagents_signals WHERE session = (SELECT session FROM emptied))
    SELECT FROM emptied
"""

# The turn of the record before the position lets the primary key find what follows it.
FROM_POSITION = f"""
    session = %(session)s AND position >= %(position)s AND turn >= coalesce((
        SELECT turn FROM openagents_records WHERE session = %(session)s AND position < %(position)s {NEWEST}
    ), 0)
"""
READ_AFTER = f"SELECT {COLUMNS} FROM openagents_records WHERE {FROM_POSITION} ORDER BY turn, position"
UNSEEN = f"""
    SELECT position, turn, run_id, kind,
        CASE WHEN kind IN {tuple(sorted(READ_KINDS))} OR position = %(next)s - 1 THEN data ELSE '{{}}' END
    FROM openagents_records WHERE {FROM_POSITION} AND position < %(next)s ORDER BY turn, position
"""
LAGGING = f"""
    SELECT session, session_id, summarized, next_position, folded FROM openagents_sessions
    WHERE summarized <> next_position AND session {{}} %s ORDER BY session LIMIT {CATCH_UP_SESSIONS}
"""
LAGGING_NAMES = "SELECT session_id FROM openagents_sessions WHERE summarized <> next_position AND session {} %s"
CATCH_UP = f"""
    WITH {GIVEN}, wanted AS (SELECT *, true AS is_stored FROM given), {LOCK_WANTED},
    moved AS (
        UPDATE openagents_sessions held SET summarized = next, folded = changes.summary FROM changes
        WHERE held.session = changes.session AND summarized = first AND next_position >= next RETURNING changes.*
    ), {RELIST}
    TABLE blocked
"""
HAS_TAG = "AND EXISTS (SELECT FROM openagents_listing other WHERE other.session = listing.session AND other.tag = %s)"
ONE = f"SELECT session_id, folded, {IS_LIVE} FROM openagents_sessions held WHERE session = %s AND next_position > 0"
PAGE = f"""(
    SELECT session_id, folded, {IS_LIVE} FROM openagents_listing listing JOIN openagents_sessions held USING (session)
    WHERE state = %s AND tag = %s {{}} AND (updated, prefix) <= (%s, %s) AND (updated, session_id) < (%s, %s)
        AND updated >= %s AND next_position > 0
    ORDER BY updated DESC, prefix DESC, session_id DESC LIMIT %s
)"""
TIME_AFTER = """(
    SELECT updated FROM openagents_listing listing WHERE state = %s AND tag = %s {} AND updated <= %s
    ORDER BY updated DESC LIMIT 1 OFFSET %s
)"""
# The planner cannot tell how common a term is. OFFSET 0 keeps it to the plan as it is written.
HAS_TERM = """
    AND EXISTS (SELECT FROM openagents_said WHERE session = listing.session AND strpos(words, %s) > 0 OFFSET 0)
"""
# It takes any array for short, and so puts this one in a hash table. With IS TRUE, that is only a filter: the listing
# keeps its order, and a full page ends the search. Unlike strpos, split_part counts no characters.
FOUND = """
    WITH found AS MATERIALIZED (SELECT unnest(ARRAY(
        SELECT session FROM openagents_said WHERE octet_length(split_part(words, %s, 1)) < octet_length(words)
    )))
"""
IS_FOUND = "AND (listing.session IN (TABLE found)) IS TRUE "
FREQUENCY = f"""
    SELECT count(*) FROM (SELECT words FROM openagents_said LIMIT {SAMPLE_ROWS}) AS sample WHERE strpos(words, %s) > 0
"""
# The token makes a second try, after a lost reply, send nothing.
SEND = """
    INSERT INTO openagents_signals (token, session, session_id, run, data)
    SELECT %(token)s, %(session)s, %(session_id)s, %(run)s, %(data)s
    WHERE NOT EXISTS (SELECT FROM openagents_records WHERE session = %(session)s AND run = %(run)s AND kind = 'end')
    ON CONFLICT DO NOTHING
"""
SIGNALS = "SELECT data FROM openagents_signals WHERE session = %s AND run = %s ORDER BY id"
SENT = "SELECT session_id, count(*), max(id) FROM openagents_signals GROUP BY session_id"
# A free row's xmin shows a lease that came and went between two looks. A held row's would change with each renewal.
MARKS = f"""
    SELECT session, next_position, coalesce(owner, xmin::text), {IS_LIVE} FROM openagents_sessions held
    WHERE session = ANY(%b)
"""
