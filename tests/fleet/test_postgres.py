import json
import signal
import socket
import subprocess
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import astuple
from pathlib import Path

import anyio
import pytest

from openagents import Agent, ConfigError, LeaseLost, Record, Reply, Runtime, StoreError, ToolCall, tool
from openagents.journal import Summary
from openagents.testing import call, check_session_store, scripted
from tests.fleet.plugins import ask, config, eventually, notes
from tests.fleet.servers import free_port, python, sql, wait_until
from tests.storage.forking import FORKS_DURING_RUNS

pytestmark = [pytest.mark.real, pytest.mark.anyio]

RUN = """
import json, sys
from openagents import Runtime, StoreError
runtime = Runtime.from_config(json.loads(sys.argv[1]))
try:
    print(runtime.run_sync(sys.argv[2], session_id="s", run_id=sys.argv[3]))
except StoreError as error:
    print(type(error).__name__)
"""


@contextmanager
def other_process(settings, text, run_id="r"):
    with python("-c", RUN, json.dumps(settings), text, run_id, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def record(position):
    return Record(position, 0, "r", "note", "{}")


def test_it_conforms(new_store):
    check_session_store(new_store)


async def test_many_sessions_are_active_on_few_connections(dsn, tmp_path):
    log, gate, outputs = tmp_path / "log", tmp_path / "gate", {}

    async def run(name):
        outputs[name] = await runtime.run(ask("charge", log=log, label=name, until=gate), session_id=name)

    async with Runtime.from_config(config(dsn, store={"pool_size": 2})) as runtime, anyio.create_task_group() as tasks:
        for number in range(100):
            tasks.start_soon(run, f"s{number}")
        await eventually(lambda: len(notes(log)) == 100)
        ours = "application_name = 'openagents' AND datname = current_database()"
        [(connections,)] = sql(dsn, f"SELECT count(*) FROM pg_stat_activity WHERE {ours}")
        gate.touch()
    assert connections <= 3
    assert outputs == {f"s{number}": f"charged s{number}" for number in range(100)}


async def test_any_string_is_an_id(dsn):
    names = ["", "\0", "a\0b", "\ud83d\ude00", "😀", "会话", "'; DROP TABLE x; --%s", "".join(map(str, range(50_000)))]
    async with Runtime.from_config(config(dsn)) as runtime:
        for name in names:
            assert await runtime.run("\0\udc00", session_id=name, run_id=f"{name}!") == "\0\udc00 after 0"
        assert {(info.session_id, info.run_id) for info in await runtime.sessions()} == {(n, f"{n}!") for n in names}
        for name in names:
            await runtime.delete_session(name)
    assert sql(dsn, "SELECT 1 FROM openagents_sessions UNION ALL SELECT 1 FROM openagents_records") == []


def test_racing_stores_create_the_tables_once(postgres, new_store):
    for _ in range(3):
        dsn, barrier, taken = postgres.new_database(), threading.Barrier(8), []

        def race(store, owner, barrier=barrier, taken=taken):
            barrier.wait()
            taken.append(store.acquire("s", owner))

        threads = [threading.Thread(target=race, args=(new_store(dsn), str(n))) for n in range(8)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        assert sorted(taken) == [False] * 7 + [True]
        assert sql(dsn, "SELECT version FROM openagents_schema") == [(3,)]


async def test_a_dead_owner_is_replaced_long_before_its_lease_ends(dsn, tmp_path):
    settings, text = config(dsn, store={"lease_ms": 600_000}), ask("charge", log=tmp_path / "log", seconds=600)
    with other_process(settings, text):
        await eventually(lambda: notes(tmp_path / "log"))
    async with Runtime.from_config(settings) as runtime:
        with anyio.fail_after(30):
            assert "outcome is unknown" in await runtime.resume("s")
    assert len(notes(tmp_path / "log")) == 1


def test_a_stalled_owner_keeps_its_lease_until_it_lapses_and_is_then_fenced(dsn, new_store, tmp_path):
    log, gate, store = tmp_path / "log", tmp_path / "gate", new_store()
    with other_process(config(dsn, store={"lease_ms": 5000}), ask("charge", log=log, until=gate)) as owner:
        wait_until(lambda: notes(log))
        owner.send_signal(signal.SIGSTOP)
        [(renewed,)] = sql(dsn, "SELECT renewed FROM openagents_sessions")
        wait_until(lambda: store.acquire("s", "next"))
        [(taken,)] = sql(dsn, "SELECT renewed FROM openagents_sessions")
        before = store.read("s")
        gate.touch()
        owner.send_signal(signal.SIGCONT)
        assert owner.stdout.read().strip() == "LeaseLost"
    assert (taken - renewed).total_seconds() >= 5
    assert store.read("s") == before


@pytest.mark.parametrize("anyio_backend, mode", [("asyncio", "immediate"), ("trio", "fast")])
async def test_a_restart_in_mid_run_loses_and_repeats_nothing(postgres, dsn, tmp_path, mode):
    log, outputs = tmp_path / "log", {}

    async def converse(name):
        for turn in range(8):
            text = ask("charge", log=log, label=f"{name}.{turn}", seconds=0.02)
            outputs[f"{name}.{turn}"] = await runtime.run(text, session_id=name)

    async with Runtime.from_config(config(dsn)) as runtime:
        async with anyio.create_task_group() as tasks:
            for number in range(20):
                tasks.start_soon(converse, f"s{number}")
            await eventually(lambda: len(notes(log)) >= 20)
            await anyio.to_thread.run_sync(postgres.stop, mode)
            unfinished = 160 - len(outputs)
            await anyio.to_thread.run_sync(postgres.start)
        stored = [turn.output for number in range(20) for turn in await runtime.transcript(f"s{number}")]
    labels = [f"s{number}.{turn}" for number in range(20) for turn in range(8)]
    assert unfinished
    assert stored == [outputs[label] for label in labels] == [f"charged {label}" for label in labels]
    assert sorted(line["label"] for line in notes(log)) == sorted(labels)


def test_a_lease_outlasts_an_outage_longer_than_itself(postgres, new_store):
    owner, rival = new_store(lease_ms=3000), new_store()
    assert owner.acquire("s", "owner")
    postgres.stop()
    threading.Event().wait(3.5)
    postgres.start()
    assert not rival.acquire("s", "rival")
    owner.append("s", "owner", [record(0)], True)


def test_an_outage_that_lasts_is_an_error_and_the_store_recovers(postgres, new_store):
    store = new_store(reconnect_ms=200)
    assert store.acquire("s", "owner")
    postgres.stop()
    try:
        with pytest.raises(StoreError, match="cannot be reached"):
            store.append("s", "owner", [record(0)], True)
    finally:
        postgres.start()
    store.append("s", "owner", [record(0)], True)
    assert store.read("s") == [record(0)]


@contextmanager
def lossy_proxy(port, lose):
    """Forwards to the port. When `lose` is set, it drops the server's next reply along with its connection."""

    def pump(source, sink, is_reply):
        with suppress(OSError), source:
            while (data := source.recv(65536)) and not (is_reply and lose.is_set()):
                sink.sendall(data)
            if is_reply and data:
                lose.clear()
            sink.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError):
            while True:
                client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                threading.Thread(target=pump, args=(client, server, False), daemon=True).start()
                threading.Thread(target=pump, args=(server, client, True), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


def test_an_append_whose_reply_is_lost_is_stored_once(postgres, dsn, new_store):
    lose = threading.Event()
    with lossy_proxy(postgres.port, lose) as port:
        store = new_store(dsn.replace(str(postgres.port), str(port)))
        assert store.acquire("s", "owner")
        lose.set()
        store.append("s", "owner", [record(0), record(1)], True)
        assert not lose.is_set()
        assert store.read("s") == [record(0), record(1)]
        lose.set()
        with pytest.raises(LeaseLost):
            store.append("s", "owner", [record(1)._replace(kind="other")], True)
        store.release("s", "owner")


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://guarded:hunter2@127.0.0.1:{port}/postgres",
        "postgresql://guarded:hunter2@127.0.0.1:{closed}/postgres",
        "postgresql://guarded:a@hunter2@127.0.0.1:{port}/postgres",
        "postgresql://127.0.0.1:hunter2/a@127.0.0.1:{port}/postgres",
        "postgresql://guarded:%hunter2@127.0.0.1:{port}/postgres",
        "postgresql+psycopg://guarded:hunter2@127.0.0.1:{port}/postgres",
        "host=127.0.0.1 port={port} user=guarded password=a hunter2",
    ],
)
def test_the_password_is_in_no_error_or_log(postgres, template, caplog):
    caplog.set_level("DEBUG")
    settings = config(template.format(port=postgres.port, closed=free_port()))
    with pytest.raises((ConfigError, StoreError), match="dsn") as caught:
        Runtime.from_config(settings).run_sync("hello", session_id="s")
    assert "hunter2" not in "".join(traceback.format_exception(caught.value)) + caplog.text


def test_newer_tables_are_refused(dsn, new_store):
    new_store().sessions()
    sql(dsn, "UPDATE openagents_schema SET version = 4")
    with pytest.raises(StoreError, match=r"version 4.*Upgrade"):
        new_store().sessions()


async def test_version_1_tables_still_open(dsn):
    sql(dsn, (Path(__file__).parents[1] / "fixtures" / "postgres-v1.sql").read_text())
    async with Runtime.from_config(config(dsn)) as runtime:
        assert await runtime.run("hello", session_id="会话", run_id="first") == "hello after 0"
        [call] = (await runtime.session("会话")).calls
        assert await runtime.resume("会话", {call.id: True}) == "charged 7"
        assert await runtime.run("again", session_id="会话") == "again after 2"


@contextmanager
def freezing_relay(postgres, dsn):
    """Yields a dsn and an event. While that is clear, the relay keeps every socket open and passes nothing on."""
    flowing = threading.Event()

    def pump(source, sink):
        with suppress(OSError), source:
            while (data := source.recv(65536)) and flowing.wait():
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(("127.0.0.1", postgres.port))
                for source, sink in (ends, ends[::-1]):
                    threading.Thread(target=pump, args=(source, sink), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        flowing.set()
        rescue = threading.Timer(40, flowing.set)  # so that a store that waits for ever fails the test, and ends
        rescue.start()
        try:
            yield dsn.replace(str(postgres.port), str(listener.getsockname()[1])), flowing
        finally:
            rescue.cancel()
            flowing.set()
            listener.shutdown(socket.SHUT_RDWR)


def test_a_silent_server_fails_every_waiting_call_and_the_store_recovers(postgres, dsn, new_store):
    with freezing_relay(postgres, dsn) as (relayed, flowing), ThreadPoolExecutor(40) as threads:
        store = new_store(relayed, reconnect_ms=500, pool_size=1)
        assert store.acquire("s", "owner")
        flowing.clear()
        errors = [call.exception() for call in [threads.submit(store.last, "s") for _ in range(40)]]
        assert all(isinstance(error, StoreError) and "cannot be reached" in str(error) for error in errors)
        flowing.set()
        store.append("s", "owner", [record(0)], True)
        assert store.read("s") == [record(0)]


@pytest.mark.parametrize("anyio_backend, cancels", [("asyncio", False), ("trio", True)])
async def test_a_run_on_a_silent_server_ends_and_is_resumed(postgres, dsn, cancels):
    charges = []

    @tool
    async def charge() -> str:
        charges.append(1)
        flowing.clear()
        if cancels:
            scope.deadline = anyio.current_time() + 0.2
        return "charged"

    with freezing_relay(postgres, dsn) as (relayed, flowing):
        session = {"type": "postgres", "config": {"dsn": relayed, "reconnect_ms": 500, "lease_ms": 3000}}
        async with Agent(llm=scripted(call("charge"), "Done."), tools=[charge], session=session) as agent:
            with suppress(StoreError) if cancels else pytest.raises(StoreError), anyio.CancelScope() as scope:
                await agent.run("Go.", session_id="s")
            assert not flowing.is_set()
            flowing.set()
            assert await agent.resume("s") == "Done." and charges == [1]


@pytest.mark.parametrize(
    "damage",
    [
        r"UPDATE openagents_records SET run_id = '\xff'",
        "ALTER TABLE openagents_records ALTER run_id TYPE text",
        "ALTER TABLE openagents_records ALTER data TYPE jsonb USING data::jsonb",
        "ALTER TABLE openagents_records ALTER kind DROP NOT NULL; UPDATE openagents_records SET kind = NULL",
    ],
)
def test_a_damaged_row_is_a_store_error(damage, dsn, new_store):
    store = new_store()
    for session_id in "st":
        assert store.acquire(session_id, "owner")
        store.append(session_id, "owner", [record(0)], True)
    sql(dsn, damage)
    sql(dsn, r"UPDATE openagents_sessions SET session_id = '\xff' WHERE session_id = 't'")
    with pytest.raises(StoreError, match="session 's' in PostgreSQL is damaged"):
        store.read("s")
    assert store.sessions() == ["s"]


def test_a_child_forked_while_the_store_is_busy_can_use_it(dsn):
    with python("-c", FORKS_DURING_RUNS, "postgres", dsn) as parent:
        assert parent.wait(60) == 0


def load_fixture(dsn, version):
    sql(dsn, (Path(__file__).parents[1] / "fixtures" / f"postgres-v{version}.sql").read_text())


def assert_whole(store):
    folded = Summary().fold(store.read("会话")).info("会话")
    assert [astuple(info) for info in store.summaries()] == [astuple(folded)]


def test_stores_that_upgrade_together_all_list_the_session(dsn, new_store):
    load_fixture(dsn, 1)
    barrier = threading.Barrier(6)
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda store: (barrier.wait(), assert_whole(store)), [new_store() for _ in range(6)]))


async def test_format_2_tables_open(dsn, new_store):
    load_fixture(dsn, 2)
    assert_whole(store := new_store())
    [paused] = store.summaries(status=["paused"])
    assert store.signals("会话", paused.run_id) == ["a signal"]
    async with Runtime.from_config(config(dsn)) as runtime:
        assert await runtime.resume("会话", {paused.calls[0].id: True}) == "charged 7"
    assert store.signals("会话", paused.run_id) == []
    assert_whole(store)


def test_a_role_that_may_not_upgrade_is_told_who_may(dsn, new_store):
    load_fixture(dsn, 2)
    sql(dsn, "CREATE ROLE clerk LOGIN; GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO clerk")
    limited = new_store(dsn.replace("postgres@", "clerk@"))
    with pytest.raises(StoreError, match="as the role that owns the tables"):
        limited.sessions()
    new_store().sessions()
    assert_whole(limited)
    assert limited.acquire("s", "clerk")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_read_only_server_lists_sessions_whose_summaries_lag(dsn, new_store):
    load_fixture(dsn, 2)
    new_store().sessions()
    async with Runtime.from_config(config(f"{dsn}?options=-cdefault_transaction_read_only%3Don")) as runtime:
        assert [(info.session_id, info.status) for info in await runtime.sessions()] == [("会话", "paused")]


def test_an_upgrade_that_cannot_get_its_lock_changes_nothing(dsn, new_store):
    import psycopg

    load_fixture(dsn, 1)
    with psycopg.connect(dsn) as backup:
        backup.execute("SELECT FROM openagents_sessions")
        with pytest.raises(StoreError, match="pg_dump"):
            new_store(reconnect_ms=0).summaries()
        assert sql(dsn, "SELECT to_regclass('openagents_signals')") == [(None,)]
    assert_whole(new_store())


def test_the_upgrade_waits_for_an_older_releases_runs_and_then_shuts_it_out(dsn, new_store):
    import psycopg

    load_fixture(dsn, 2)
    take_lease = "UPDATE openagents_sessions SET (owner, process, lease, renewed) = ('old', 7, '1 hour', now())"
    with psycopg.connect(dsn, autocommit=True) as older:
        older.execute(f"SELECT pg_advisory_lock_shared(7); {take_lease}")
        with pytest.raises(StoreError, match=r"older release.*Stop"):
            new_store(reconnect_ms=0).sessions()
        older.execute("UPDATE openagents_sessions SET owner = NULL")
        assert_whole(new_store())
        with pytest.raises(psycopg.errors.UndefinedColumn):
            older.execute(take_lease)


@pytest.mark.parametrize("lock", ["SELECT FROM {} FOR UPDATE", "LOCK TABLE {} IN EXCLUSIVE MODE"])
def test_an_owner_that_is_locked_out_for_longer_than_its_lease_keeps_it(dsn, new_store, lock):
    import psycopg

    owner, rival = new_store(lease_ms=1000), new_store()
    assert owner.acquire("s", "owner")
    with psycopg.connect(dsn) as outsider:
        outsider.execute(lock.format("openagents_sessions"))
        taking = rival.submit("acquire", "s", "rival")
        threading.Event().wait(3.5)
        assert rival.is_held("s")
    assert taking.result() == (False, None)
    owner.append("s", "owner", [record(0)], True)


@pytest.mark.parametrize("spoiled", [False, True])
def test_one_failure_fails_no_other_change(new_store, spoiled):
    store, all_queued = new_store(), threading.Event()
    assert all(store.acquire(name, "me") for name in "abcd")
    store.submit("acquire", "first", "me", wake=(lambda callback: callback(), all_queued.wait)).result()
    futures = [
        store.submit("append", "a", "me", [record(0)]),
        store.submit("append", "b", "rival", [record(0)]),
        store.submit("append", "c", "me", [Record(0, 0, "r", "note", None) if spoiled else record(1)]),
        store.submit("release", "d", "me"),
        store.submit("acquire", "a", "me"),
    ]
    all_queued.set()
    assert [type(future.exception()) for future in futures[1:3]] == [LeaseLost, StoreError if spoiled else LeaseLost]
    assert futures[4].result() == (True, record(0)) and not store.is_held("d")
    assert store.sessions() == ["a"]


NOTE_STARTS = """
    CREATE TABLE starts (session bytea, written pg_lsn);
    CREATE FUNCTION note_start() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN
        INSERT INTO starts VALUES (NEW.session, pg_current_wal_insert_lsn());
        PERFORM pg_sleep(0.02);  -- so that a tool that does not wait is sure to come first
        RETURN NULL;
    END';
    CREATE TRIGGER noted AFTER INSERT ON openagents_records
        FOR EACH ROW WHEN (NEW.kind = 'start') EXECUTE FUNCTION note_start();
"""
IS_FLUSHED = """
    SELECT written <= pg_current_wal_flush_lsn() FROM starts JOIN openagents_sessions USING (session)
    WHERE session_id = %s
"""


async def test_no_tool_starts_before_its_record_is_flushed(dsn, new_store):
    """Each tool asks the server whether its record is committed, and the log flushed past it."""
    import psycopg

    sql(dsn, f"ALTER DATABASE {dsn.rpartition('/')[2]} SET synchronous_commit = off")
    store, seen = new_store(), []
    store.sessions()
    sql(dsn, NOTE_STARTS)

    async def model(request):
        last = request.messages[-1]
        return "done" if last.role == "tool" else Reply(tool_calls=[ToolCall("charge", {"label": last.text})])

    async def charge(label: str):
        seen.append(observer.execute(IS_FLUSHED, [label.encode()]).fetchall())

    with psycopg.connect(dsn, autocommit=True) as observer:
        async with Agent(llm=model, tools=[charge], session=store) as agent, anyio.create_task_group() as tasks:
            for number in range(32):
                tasks.start_soon(lambda name=str(number): agent.run(name, session_id=name))
    assert seen == [[(True,)]] * 32
    [(transactions,)] = sql(dsn, "SELECT count(DISTINCT xmin::text) FROM starts")
    assert transactions < 32
