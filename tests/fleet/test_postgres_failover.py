"""Runs wait out a failover, and stop at one that has lost their records."""

import subprocess
import threading
from contextlib import contextmanager

import anyio
import pytest

from openagents import Runtime, StoreError
from openagents.journal import SharedState
from tests.fleet.plugins import ask, config, eventually, notes
from tests.fleet.servers import postgres_programs, postgres_server, sql, wait_until
from tests.fleet.test_postgres import record

pytestmark = [pytest.mark.real, pytest.mark.anyio]


def set_and_reload(dsn, setting, value):
    sql(dsn, f"ALTER SYSTEM SET {setting} = '{value}'")
    sql(dsn, "SELECT pg_reload_conf()")
    wait_until(lambda: sql(dsn, f"SHOW {setting}") == [(value,)])


@contextmanager
def read_only(dsn):
    set_and_reload(dsn, "default_transaction_read_only", "on")
    try:
        yield
    finally:
        set_and_reload(dsn, "default_transaction_read_only", "off")


@pytest.fixture
def pair(postgres):
    """A primary, its replica, and a dsn that names both."""
    with postgres_server(fsync=False) as primary, postgres_server(fsync=False, primary=primary) as replica:
        yield primary, replica, f"postgresql://postgres@127.0.0.1:{primary.port},127.0.0.1:{replica.port}/postgres"


async def test_runs_signals_and_shared_state_wait_for_a_read_only_server(dsn, new_store, tmp_path):
    log, gate, store = tmp_path / "log", tmp_path / "gate", new_store()
    state = SharedState(store, "counts")
    async with Runtime.from_config(config(dsn)) as runtime:
        run = await runtime.start(ask("charge", log=log, until=gate), session_id="s")
        await eventually(lambda: notes(log))
        async with anyio.create_task_group() as tasks:
            with read_only(dsn):
                gate.touch()
                tasks.start_soon(state.update, lambda counts: counts.update(n=counts.get("n", 0) + 1))
                tasks.start_soon(anyio.to_thread.run_sync, store.send_signal, "other", "r", "hello")
                await anyio.sleep(1)
                assert [info.status for info in await runtime.sessions()] == ["unfinished"]
        assert (await run.result()).output == "charged"
    assert len(notes(log)) == 1
    assert await state.read() == {"n": 1} and store.signals("other", "r") == ["hello"]


def test_a_server_that_stays_read_only_is_an_error(dsn, new_store):
    store = new_store(reconnect_ms=300)
    assert store.acquire("s", "me")
    with read_only(dsn), pytest.raises(StoreError, match=r"read-only.*primary"):
        store.append("s", "me", [record(0)], True)
    store.append("s", "me", [record(0)], True)


def test_a_lease_that_lapsed_while_nobody_could_write_is_not_taken_at_once(dsn, new_store):
    owner, rival = new_store(lease_ms=500), new_store()
    assert owner.acquire("s", "me")
    owner.aclose()  # so that it cannot win by being quicker
    with read_only(dsn):
        threading.Event().wait(0.6)
        taking = rival.submit("acquire", "s", "rival")
        threading.Event().wait(0.3)
    assert taking.result() == (False, None)
    wait_until(lambda: rival.acquire("s", "rival"), 5)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_failover_to_a_synchronous_replica_loses_and_repeats_nothing(pair, new_store, tmp_path):
    primary, replica, dsn = pair
    log, outputs = tmp_path / "log", {}
    set_and_reload(primary.dsn("postgres"), "synchronous_standby_names", "*")
    wait_until(lambda: sql(dsn, "SELECT sync_state FROM pg_stat_replication") == [("sync",)])
    slow_to_return = new_store(dsn, lease_ms=500)
    assert slow_to_return.acquire("held", "slow")
    slow_to_return.aclose()

    async def converse(name):
        for turn in range(5):
            text = ask("charge", log=log, label=f"{name}.{turn}", seconds=0.05)
            outputs[f"{name}.{turn}"] = await runtime.run(text, session_id=name)

    async with Runtime.from_config(config(dsn)) as runtime:
        async with anyio.create_task_group() as tasks:
            for number in range(10):
                tasks.start_soon(converse, f"s{number}")
            await eventually(lambda: len(notes(log)) >= 10)
            primary.stop()
            await anyio.sleep(1)
            unfinished = 50 - len(outputs)
            await anyio.to_thread.run_sync(replica.promote)
        stored = [turn.output for number in range(10) for turn in await runtime.transcript(f"s{number}")]
    labels = [f"s{number}.{turn}" for number in range(10) for turn in range(5)]
    assert unfinished
    assert stored == [outputs[label] for label in labels] == [f"charged {label}" for label in labels]
    assert sorted(line["label"] for line in notes(log)) == sorted(labels)

    newcomer = new_store(dsn)  # it has seen no outage, and the replica has been up all along
    assert not newcomer.acquire("held", "newcomer")
    wait_until(lambda: newcomer.acquire("held", "newcomer"), 5)


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_a_failover_that_loses_records_fences_their_sessions(pair, tmp_path):
    primary, replica, dsn = pair
    log, gate = tmp_path / "log", tmp_path / "gate"
    async with Runtime.from_config(config(dsn)) as runtime:
        for name in "whole", "idle", "running":
            await runtime.run("hello", session_id=name)
        [(written,)] = sql(dsn, "SELECT pg_current_wal_flush_lsn()::text")
        wait_until(lambda: sql(replica.dsn("postgres"), f"SELECT pg_last_wal_replay_lsn() >= '{written}'")[0][0])
        replica.stop("fast")

        for name in "idle", "new":
            await runtime.run(ask("charge", log=log), session_id=name, run_id="paid")
        running = await runtime.start(ask("charge", log=log, until=gate), session_id="running")
        await eventually(lambda: len(notes(log)) == 3)
        primary.stop()
        replica.start()
        replica.promote()
        gate.touch()

        with pytest.raises(StoreError, match="has lost records of session 'running'"):
            await running.result()
        async with Runtime.from_config(config(dsn)) as other:  # which has seen nothing of it
            for each in other, runtime:
                for name in "idle", "new":
                    with pytest.raises(StoreError, match=f"has lost records of session '{name}'"):
                        await each.run(ask("charge", log=log), session_id=name, run_id="paid")
        assert len(notes(log)) == 3

        await runtime.delete_session("new")
        sql(dsn, "UPDATE openagents_sessions SET is_fenced = false WHERE session_id = 'idle'")
        answers = [await runtime.run("hello", session_id=name) for name in ("whole", "new", "idle")]
        assert answers == ["hello after 1", "hello after 0", "hello after 1"]


def test_a_dsn_whose_first_host_is_a_replica_leads_to_the_primary(pair, new_store):
    primary, replica, dsn = pair
    assert new_store(dsn).sessions() == []
    wait_until(lambda: sql(replica.dsn("postgres"), "SELECT to_regclass('openagents_renewals')")[0][0])
    store = new_store(f"postgresql://postgres@127.0.0.1:{replica.port},127.0.0.1:{primary.port}/postgres")
    assert store.acquire("s", "me")


def test_a_server_that_hides_its_log_is_used_all_the_same(dsn, new_store):
    sql(dsn, "CREATE ROLE hosted LOGIN; GRANT ALL ON SCHEMA public TO hosted")
    sql(dsn, "REVOKE EXECUTE ON FUNCTION pg_last_wal_replay_lsn, pg_last_xact_replay_timestamp FROM PUBLIC")
    store = new_store(dsn.replace("postgres@", "hosted@"))
    assert store.acquire("s", "me") and not store.acquire("s", "rival")
    store.append("s", "me", [record(0)], True)
    assert store.read("s") == [record(0)]


def test_a_session_that_was_deleted_is_not_fenced(pair, new_store):
    primary, replica, dsn = pair
    store = new_store(dsn)
    assert store.sessions() == []
    wait_until(lambda: sql(replica.dsn("postgres"), "SELECT to_regclass('openagents_renewals')")[0][0])
    replica.stop("fast")
    for name in "deleted", "lost":
        assert store.acquire(name, "me")
        store.append(name, "me", [record(0)], True)
    store.delete("deleted", "me")
    primary.stop()
    replica.start()
    replica.promote()
    assert store.acquire("next", "me")
    assert sql(dsn, "SELECT session_id FROM openagents_sessions WHERE is_fenced") == [(b"lost",)]


def test_a_move_to_another_cluster_fences_nothing(postgres, new_store):
    with postgres_server(fsync=False) as old, postgres_server(fsync=False) as new:
        new.stop()
        new.start()  # so that it has been through a recovery, as a promoted replica has
        sql(old.dsn("postgres"), "CREATE TABLE history AS SELECT generate_series(1, 50000)")  # its log is the longer
        dsn = f"postgresql://postgres@127.0.0.1:{old.port},127.0.0.1:{new.port}/postgres"
        store, other = new_store(dsn), new_store(dsn)
        for name in "kept", "deleted":
            assert store.acquire(name, "me")
            store.append(name, "me", [record(0)], True)
            store.release(name, "me")
        assert other.acquire("deleted", "other")
        other.delete("deleted", "other")
        other.release("deleted", "other")

        programs = postgres_programs()
        dump = subprocess.check_output([programs / "pg_dump", "-T", "history", old.dsn("postgres")])
        subprocess.run([programs / "psql", "-q", new.dsn("postgres")], input=dump, check=True, capture_output=True)
        old.stop()
        for name, position in ("kept", 1), ("deleted", 0):
            assert store.acquire(name, "me")
            store.append(name, "me", [record(position)], True)
        store.aclose()


def test_a_server_that_hides_its_log_only_after_a_move_is_used_too(dsn, new_store):
    sql(dsn, "CREATE ROLE moved LOGIN; GRANT ALL ON SCHEMA public TO moved")
    store = new_store(dsn.replace("postgres@", "moved@"))
    assert store.acquire("s", "me")
    sql(dsn, "REVOKE EXECUTE ON FUNCTION pg_last_wal_replay_lsn FROM PUBLIC")
    sql(dsn, "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = 'moved'")
    store.append("s", "me", [record(0)], True)
    assert store.read("s") == [record(0)]
