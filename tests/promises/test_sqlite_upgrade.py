"""The upgrade of a SQLite file: raced, killed, refused and put off."""

import shutil
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import astuple
from pathlib import Path

import pytest

from openagents import StoreError
from openagents.builtins.stores import sqlite_file
from openagents.builtins.stores.sqlite import SQLiteStore
from openagents.journal import Summary
from tests.promises.stored import build

FIXTURES = Path(__file__).parents[1] / "fixtures"
COPIES = 60  # of the fixture's four sessions: more than catch up in one transaction


def sql(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


@pytest.fixture
def path(tmp_path):
    path = shutil.copy(FIXTURES / "journal-v1.db", tmp_path)
    numbers = f"WITH RECURSIVE copies (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < {COPIES - 1})"
    sql(
        path,
        f"""{numbers} INSERT INTO sessions SELECT id + 4 * n, CAST(name || n AS BLOB) FROM copies, sessions;
        {numbers} INSERT INTO records SELECT session + 4 * n, position, turn, run_id, kind, data
            FROM copies CROSS JOIN records""",
    )
    return path


@pytest.fixture
def store(path):
    store = SQLiteStore(path)
    yield store
    store.aclose()


def assert_whole(store, count=4 * COPIES):
    listed = store.summaries()
    assert len(listed) == count
    for info in listed[:: max(count // 8, 1)]:
        assert astuple(info) == astuple(Summary().fold(store.read(info.session_id)).info(info.session_id))


@pytest.mark.real
def test_stores_that_upgrade_together_all_list_every_session(path):
    barrier = threading.Barrier(3)

    def upgrade(_):
        store = SQLiteStore(path)
        barrier.wait()
        assert_whole(store)
        store.aclose()

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(upgrade, range(3)))


KILLED = """
import os, sqlite3, sys
from openagents.builtins.stores.sqlite import SQLiteStore
connect = sqlite3.connect
def doomed(*args, **options):
    connection = connect(*args, **options)
    connection.set_trace_callback(lambda statement: sys.argv[2] in statement and os._exit(9))
    return connection
sqlite3.connect = doomed
SQLiteStore(sys.argv[1]).summaries()
"""


@pytest.mark.real
@pytest.mark.parametrize("moment", ["CREATE TRIGGER run_ended", "DELETE FROM lagging WHERE session = 210"])
def test_a_process_that_dies_in_the_upgrade_leaves_it_to_the_next(path, store, moment):
    assert subprocess.run([sys.executable, "-c", KILLED, path, moment]).returncode == 9
    assert_whole(store)


@pytest.mark.real
def test_what_is_written_by_hand_is_listed(path, store):
    [paused] = store.summaries(session_id="paused")
    last = store.last("paused")
    store.send_signal("paused", last.run_id, "stop")
    session = "(SELECT id FROM sessions WHERE name = CAST('{}' AS BLOB))".format
    sql(
        path,
        f"""INSERT INTO records VALUES ({session("paused")}, {last.position + 1}, {last.turn},
            CAST('{last.run_id}' AS BLOB), 'end', '{{"at": 9e9, "status": "closed"}}');
        DELETE FROM records WHERE session = {session("closed")}; DELETE FROM sessions WHERE id = {session("closed")}""",
    )
    [latest] = store.summaries(limit=1)
    assert (latest.session_id, latest.status, latest.usage) == ("paused", "closed", paused.usage)
    assert store.signals("paused", last.run_id) == []
    assert_whole(store, 4 * COPIES - 1)


@pytest.mark.real
@pytest.mark.parametrize("damage", ["data = '{'", "data = CAST(x'ff' AS TEXT)", "run_id = 7", "position = 'x'"])
def test_a_damaged_session_does_not_stop_the_upgrade(path, store, damage, caplog):
    sql(path, f"UPDATE records SET {damage} WHERE session = (SELECT id FROM sessions WHERE name = x'706175736564')")
    assert len(store.summaries()) == 4 * COPIES - 1 and "'paused'" in caplog.text
    with pytest.raises(StoreError, match="Restore a backup"):
        store.summaries(session_id="paused")


@pytest.mark.real
def test_a_file_that_may_not_be_written_is_read_as_it_is(path, store, monkeypatch):
    connect, before = sqlite3.connect, Path(path).read_bytes()
    # As SQLite opens a file without write permission, which a test run as root cannot make.
    monkeypatch.setattr(sqlite3, "connect", lambda at, **options: connect(f"file:{at}?mode=ro", uri=True, **options))
    assert len(store.sessions()) == 4 * COPIES and store.read("paused")
    assert store.read_after("paused", -1) == store.read("paused") and not store.is_held("paused")
    assert len(store.summaries()) == 4 * COPIES
    with pytest.raises(StoreError, match="may write"):
        store.acquire("paused", "me")
    assert Path(path).read_bytes() == before


def test_the_upgrade_waits_for_an_older_releases_runs_and_then_shuts_it_out(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite_file, "PATIENCE_S", 0)
    store = SQLiteStore(path := shutil.copy(FIXTURES / "journal-v2.db", tmp_path))
    take_lease = "REPLACE INTO leases (name, owner, seat, expires) VALUES (x'73', 'old', 0, 9e9)"
    Path(f"{path}-seats").mkdir()
    with closing(sqlite3.connect(path)) as older, closing(sqlite3.connect(f"{path}-seats/0")) as seat:
        seat.execute("BEGIN EXCLUSIVE")
        older.executescript(take_lease)
        with pytest.raises(StoreError, match=r"older release.*Stop"):
            store.sessions()
        assert older.execute("PRAGMA user_version").fetchall() == [(1,)]

        older.executescript("DELETE FROM leases")
        assert_whole(store, 4)
        assert older.execute("PRAGMA user_version").fetchall() == [(3,)]
        with pytest.raises(sqlite3.Error, match="Upgrade openagents"):
            older.execute(take_lease)
        with pytest.raises(sqlite3.Error, match="no such column"):
            older.execute("SELECT summary FROM summaries")
    store.aclose()


@pytest.mark.anyio
async def test_format_2(tmp_path):
    store = SQLiteStore(path := shutil.copy(FIXTURES / "journal-v2.db", tmp_path))
    assert_whole(store, 4)
    [paused] = store.summaries(status=["paused"])
    assert store.signals("paused", paused.run_id) == ["a signal"]
    async with build(path, []) as agent:
        assert await agent.resume("paused", {paused.calls[0].id: True}) == "a photo | 2 | refunded"
    assert store.summaries(limit=1)[0].status == "completed" and store.signals("paused", paused.run_id) == []
    store.aclose()
