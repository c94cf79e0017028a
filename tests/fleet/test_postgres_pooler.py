"""The store works through PgBouncer, and leaves nothing on the connections that it shares."""

import threading

import anyio
import pytest

from openagents import Runtime
from openagents.testing import check_session_store
from tests.fleet.plugins import ask, config, eventually, notes
from tests.fleet.servers import sql, wait_until
from tests.fleet.test_postgres import assert_whole, load_fixture, lossy_proxy, record

pytestmark = [pytest.mark.real, pytest.mark.anyio]

STATE = """
    SELECT pg_backend_pid(),
        (SELECT array_agg(name || ' = ' || setting) FROM pg_settings WHERE name <> 'application_name'),
        (SELECT count(*) FROM pg_prepared_statements),
        (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()),
        (SELECT count(*) FROM pg_listening_channels())
"""
NOTE_SETTINGS = """
    CREATE TABLE seen (settings text);
    CREATE FUNCTION note_settings() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO seen
        VALUES (current_setting('synchronous_commit') || ', ' || current_setting('transaction_isolation'));
        RETURN NULL;
    END $$;
    CREATE TRIGGER noted AFTER INSERT ON openagents_records FOR EACH ROW EXECUTE FUNCTION note_settings();
"""


def test_it_conforms(dsn, pooler, new_store):
    with pooler(dsn, "transaction", 3) as pooled:
        check_session_store(lambda: new_store(pooled), max_examples=1)


async def test_session_mode_works_too(dsn, pooler, tmp_path):
    with pooler(dsn, "session", 10) as pooled:
        for turn in range(2):  # the second gets the server's connections that the first had
            async with Runtime.from_config(config(pooled)) as runtime:
                assert await runtime.run(ask("charge", log=tmp_path / "log"), session_id="s") == "charged"
                assert len(await runtime.transcript("s")) == turn + 1


async def test_another_client_of_the_pool_finds_its_connection_as_it_was(dsn, pooler, tmp_path):
    with pooler(dsn, "transaction", 1) as pooled:
        sql(pooled, "LOAD 'plpgsql'")  # which has settings to list, and would be loaded by making the tables
        before = sql(pooled, STATE)
        async with Runtime.from_config(config(pooled, store={"lease_ms": 900})) as runtime:
            async with anyio.create_task_group() as tasks:
                for number in range(10):
                    text = ask("charge", log=tmp_path / "log", label=f"n{number}", seconds=0.4)
                    tasks.start_soon(lambda text=text, name=str(number): runtime.run(text, session_id=name))
            assert [info.session_id for info in await runtime.sessions(search="n7")] == ["7"]
            await runtime.delete_session("7")
            assert len(await runtime.sessions(status=["completed"])) == 9
            assert sql(pooled, STATE) == before


def test_each_write_has_the_stores_own_settings(dsn, pooler, new_store):
    for setting in "synchronous_commit = off", "default_transaction_isolation = serializable":
        sql(dsn, f"ALTER DATABASE {dsn.rpartition('/')[2]} SET {setting}")
    with pooler(dsn, "transaction", 2) as pooled:
        store = new_store(pooled)
        assert store.acquire("s", "me")
        sql(dsn, NOTE_SETTINGS)
        store.append("s", "me", [record(0)], True)
    assert sql(dsn, "TABLE seen") == [("on, read committed",)]


def test_older_tables_are_upgraded_through_it(dsn, pooler, new_store):
    load_fixture(dsn, 2)
    with pooler(dsn, "transaction", 2) as pooled:
        assert_whole(new_store(pooled))


def test_an_owner_that_is_gone_keeps_its_lease_until_it_lapses(dsn, pooler, new_store):
    with pooler(dsn, "transaction", 2) as pooled:
        owner, rival = new_store(pooled, lease_ms=4000), new_store(pooled)
        assert owner.acquire("s", "me")
        owner.aclose()
        [(renewed,)] = sql(dsn, "SELECT renewed FROM openagents_sessions")
        wait_until(lambda: rival.acquire("s", "rival"), 10)
        [(taken,)] = sql(dsn, "SELECT renewed FROM openagents_sessions")
    assert (taken - renewed).total_seconds() >= 4


def test_an_append_whose_reply_is_lost_is_stored_once(dsn, postgres, pooler, new_store):
    lose = threading.Event()
    with (
        lossy_proxy(postgres.port, lose) as port,
        pooler(dsn.replace(str(postgres.port), str(port)), "transaction", 1) as pooled,
    ):
        store = new_store(pooled)
        assert store.acquire("s", "me")
        lose.set()
        store.append("s", "me", [record(0), record(1)], True)
        assert not lose.is_set() and store.read("s") == [record(0), record(1)]


@pytest.mark.parametrize("anyio_backend, mode", [("asyncio", "immediate"), ("trio", "fast")])
async def test_a_run_outlasts_a_restart_of_the_server_behind_it(mode, postgres, dsn, pooler, tmp_path):
    log, gate = tmp_path / "log", tmp_path / "gate"
    with pooler(dsn, "transaction", 2) as pooled:
        async with Runtime.from_config(config(pooled)) as runtime:
            run = await runtime.start(ask("charge", log=log, until=gate), session_id="s")
            await eventually(lambda: notes(log))
            postgres.stop(mode)
            try:
                gate.touch()
                await anyio.sleep(0.5)
            finally:
                postgres.start()
            assert (await run.result()).output == "charged" and len(notes(log)) == 1
