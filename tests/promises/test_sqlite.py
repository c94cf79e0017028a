"""What is particular to the SQLite store: its file, its locks and its leases."""

import os
import sqlite3
import threading
import time
from contextlib import closing
from pathlib import Path

import anyio
import pytest

from openagents import Agent, ConfigError, LeaseLost, Record, Runtime, StoreError
from openagents.builtins.stores import sqlite, sqlite_file
from openagents.builtins.stores.sqlite import SQLiteStore
from tests.promises.test_stores import journal

pytestmark = pytest.mark.anyio


@pytest.fixture
def path(tmp_path):
    return tmp_path / "会话 #1?.db"


@pytest.fixture
def open_store(path):
    stores = []
    yield lambda at=path, **options: stores.append(SQLiteStore(at, **options)) or stores[-1]
    for store in stores:
        store.aclose()


@pytest.fixture
def outsider(path, open_store):
    """Another program's connection to a store that holds one turn of the session "s"."""
    store = open_store()
    store.acquire("s", "me")
    store.append("s", "me", journal(1), True)
    store.aclose()
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        yield connection


def agent_on(path):
    return Agent(llm="mock", session={"type": "sqlite", "config": {"path": path}})


async def test_the_file_is_made_by_the_first_run_and_outlives_the_runtime(tmp_path):
    path, threads = tmp_path / "new" / "folder" / "s.db", set(threading.enumerate())
    async with agent_on(path) as agent:
        assert await agent.runtime.sessions() == []
        assert not (tmp_path / "new").exists()
        await agent.run("one", session_id="s")
    assert not [thread for thread in set(threading.enumerate()) - threads if "openagents" in thread.name]
    assert sorted(file.name for file in path.parent.iterdir()) == ["s.db", "s.db-seats"]
    async with agent_on(path) as agent:
        assert await agent.run("two", session_id="s") == "Echo: two (history=1)"
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA journal_mode").fetchone() == ("wal",)


def test_sqlites_name_for_memory_is_refused():
    with pytest.raises(ConfigError, match="in_memory"):
        agent_on(":memory:")


def run_sql(statement):
    def change(path):
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(statement)

    return change


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda path: path.write_text("Dear diary,\n" * 99), "some other kind of file"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "corrupt"),
        (lambda path: path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"?")), "corrupt"),
        (run_sql("PRAGMA user_version = 4"), "newer format version 4.*Upgrade"),
        (lambda path: (path.unlink(), run_sql("CREATE TABLE orders (id)")(path)), "another program's database"),
    ],
)
async def test_a_file_that_cannot_be_used_is_left_as_it_was(path, outsider, spoil, complaint):
    outsider.close()
    spoil(path)
    before = path.read_bytes()
    async with agent_on(path) as agent:
        with pytest.raises(StoreError, match=complaint) as caught:
            await agent.run("hi", session_id="s")
        with pytest.raises(StoreError, match=complaint):
            await agent.runtime.sessions()
    assert str(path) in str(caught.value)
    assert path.read_bytes() == before


def test_a_path_that_cannot_be_a_file_is_explained(tmp_path, open_store):
    (tmp_path / "file").touch()
    for path in (tmp_path / "file" / "s.db", tmp_path):
        with pytest.raises(StoreError, match="a folder that you may write"):
            open_store(path).acquire("s", "me")


def test_a_batch_is_stored_whole_or_not_at_all(open_store):
    store, records = open_store(), journal(1)
    store.acquire("s", "me")
    with pytest.raises(StoreError):
        store.append("s", "me", [*records[:2], records[2]._replace(data=None)], False)
    assert store.sessions() == []
    store.append("s", "me", records, False)


def test_a_file_that_another_process_has_just_made_is_not_taken_for_read_only(tmp_path, open_store, monkeypatch):
    path, access = tmp_path / "s.db", os.access

    def access_and_then_create(*args):
        is_allowed = access(*args)
        path.touch()
        return is_allowed

    monkeypatch.setattr(os, "access", access_and_then_create)
    assert open_store(path).acquire("s", "me")


@pytest.mark.real
def test_stores_that_open_a_new_file_together_agree_on_one_owner(tmp_path, open_store):
    def compete(store, barrier, owner, winners):
        barrier.wait()
        while not store.acquire(owner, owner):  # false while the file is locked
            pass
        winners.append(store.acquire("s", owner))

    for trial in range(3):
        barrier, winners = threading.Barrier(4), []
        stores = {owner: open_store(tmp_path / f"{trial}.db") for owner in "abcd"}
        threads = [threading.Thread(target=compete, args=(stores[name], barrier, name, winners)) for name in stores]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert sorted(winners) == [False, False, False, True]


def test_a_store_that_is_gone_holds_nothing_even_once_its_seat_is_taken(tmp_path, path, open_store):
    (link := tmp_path / "link.db").symlink_to(path)
    first, second = open_store(), open_store(link)
    assert first.acquire("a", "first") and first.acquire("b", "first")
    assert not second.acquire("a", "second")
    first.aclose()
    assert second.acquire("a", "second")
    assert open_store().acquire("c", "third")
    assert second.acquire("b", "second")


def test_a_lapsed_lease_is_taken_and_its_owner_fenced(open_store, outsider):
    stalled, other, records = open_store(), open_store(), journal(2)
    assert stalled.acquire("s", "stalled")
    outsider.execute("UPDATE leases SET expires = 0")
    assert other.acquire("s", "other")
    with pytest.raises(LeaseLost, match="lease_ms"):
        stalled.append("s", "stalled", records[3:], False)
    stalled.release("s", "stalled")
    other.append("s", "other", records[3:], False)


def test_a_lease_is_renewed_while_its_owner_blocks(open_store, outsider):
    assert open_store(lease_ms=30).acquire("s", "me")
    expiries, deadline = set(), time.monotonic() + 30
    while len(expiries) < 3:
        assert time.monotonic() < deadline
        expiries.add(outsider.execute("SELECT expires FROM leases").fetchone())
        time.sleep(0.005)


@pytest.mark.real
async def test_a_run_that_is_locked_out_for_longer_than_its_lease_keeps_its_session(path, outsider):
    began, go, paid = anyio.Event(), anyio.Event(), []

    async def pay():
        paid.append(1)
        began.set()
        await go.wait()
        return "paid"

    store = {"type": "sqlite", "config": {"path": path, "lease_ms": 600}}
    async with Agent(llm="mock", tools=[pay], session=store) as owner, Runtime(owner.runtime.config) as rival:
        run = await owner.start("/tool pay", session_id="t")
        await began.wait()
        outsider.execute("BEGIN IMMEDIATE")
        await anyio.sleep(1.5)
        assert [(await each.session("t")).detail for each in (owner.runtime, rival)] == ["running"] * 2
        outsider.execute("ROLLBACK")
        assert await rival.recover() == []
        go.set()
        assert "paid" in (await run.result()).output and paid == [1]


@pytest.mark.real
def test_the_log_is_copied_into_the_file_only_under_the_write_lock(path, open_store, outsider, monkeypatch):
    """Before SQLite 3.51.3, any other checkpoint can overlap a restart of the log, and corrupt the file."""
    connect, was_locked = sqlite3.connect, []

    class Observed(sqlite3.Connection):
        def execute(self, statement, *values):
            if "wal_checkpoint" in statement:
                with closing(connect(path, timeout=0)) as rival, pytest.raises(sqlite3.OperationalError):
                    rival.execute("BEGIN IMMEDIATE")
                was_locked.append(True)
            return super().execute(statement, *values)

    monkeypatch.setattr(sqlite3, "connect", lambda *args, **options: connect(*args, **options, factory=Observed))
    store, sizes = open_store(), {path.stat().st_size}
    store.acquire("t", "me")
    for position in range(6):
        store.append("t", "me", [Record(position, 0, "r", "note", f'"{"x" * 2_100_000}"')], False)
        sizes.add(path.stat().st_size)
    assert len(sizes) - 1 == len(was_locked) == 2
    assert Path(f"{path}-wal").stat().st_size < 5_000_000 and len(store.read("t")) == 6


@pytest.mark.real
async def test_a_locked_file_holds_up_neither_the_loop_nor_reads_nor_cancellation(path, outsider):
    async with agent_on(path) as agent:
        await agent.run("one", session_id="t")
        outsider.execute("BEGIN IMMEDIATE")
        with anyio.move_on_after(0.01) as scope:
            await agent.run("cancelled", session_id="t")
        assert scope.cancelled_caught
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: agent.run("two", session_id="t"))
            await anyio.sleep(0.01)
            assert len(await agent.runtime.transcript("t")) == 1
            outsider.execute("ROLLBACK")
        assert [turn.input for turn in await agent.runtime.transcript("t")] == ["one", "two"]


def test_a_file_that_stays_locked_is_an_error_and_strands_no_lease(open_store, outsider, monkeypatch):
    for module in (sqlite, sqlite_file):
        monkeypatch.setattr(module, "PATIENCE_S", 0.02)
    monkeypatch.setattr(sqlite_file, "TRY_S", 0.005)
    store = open_store()
    store.acquire("s", "me")
    outsider.execute("BEGIN IMMEDIATE")
    with pytest.raises(StoreError, match="is locked"):
        store.release("s", "me")
    with pytest.raises(StoreError, match="is locked"):
        for _ in range(100):
            assert not store.acquire("s", "next")
    outsider.execute("ROLLBACK")
    assert store.acquire("s", "next")


@pytest.fixture
def connections(monkeypatch):
    """Every statement that SQLite runs, and a mark for each of its virtual machine's steps."""
    log, connect = [], sqlite3.connect

    def observed(*args, **options):
        connection = connect(*args, **options)
        connection.set_trace_callback(log.append)
        connection.set_progress_handler(lambda: log.append(None), 1)
        return connection

    monkeypatch.setattr(sqlite3, "connect", observed)
    return log


def test_only_durable_appends_wait_for_the_disk(open_store, connections):
    store = open_store()
    store.acquire("s", "me")
    for record, durable in zip(journal(2), (False, True, True, False, True, False), strict=True):
        store.append("s", "me", [record], durable)
        setting = [line for line in connections if line and line.startswith("PRAGMA synchronous")][-1]
        assert setting.endswith("FULL" if durable else "NORMAL")


@pytest.mark.real
def test_a_long_session_takes_no_more_steps_than_a_short_one(tmp_path, open_store, connections):
    def steps(turns):
        store, records = open_store(tmp_path / f"{turns}.db"), journal(turns + 1)
        store.acquire("s", "me")
        store.append("s", "me", records[:-3], False)
        connections.clear()
        store.append("s", "me", records[-3:], False)
        assert store.last("s") and store.read("s", run_id="run 5") and not store.read("s", run_id="new")
        assert store.read("s", turns=range(5, 8), kind="end") and store.read("s", turns=range(5, 6))
        return len(connections)

    assert steps(500) == steps(10)


def test_deleted_text_leaves_the_file_and_its_log_at_once(path, open_store):
    store = open_store()
    store.acquire("s", "me")
    store.append("s", "me", [journal(1)[0]._replace(data='{"text":"my secret"}')], True)
    store.aclose()
    assert b"my secret" in path.read_bytes()
    store.acquire("s", "me")
    store.append("s", "me", [journal(1)[1]._replace(data='{"text":"my secret too"}')], True)
    log = Path(f"{path}-wal")
    assert b"my secret" in log.read_bytes()
    store.delete("s", "me")
    assert b"my secret" not in path.read_bytes() + log.read_bytes()


async def test_file_tools_cannot_read_the_store(tmp_path):
    tools = [{"type": "read_file", "config": {"root": tmp_path}}]
    async with Agent(llm="mock", tools=tools, session={"type": "sqlite", "config": {"path": tmp_path / "s"}}) as agent:
        for name in ("s", "s-wal", "s-seats/0"):
            assert "private" in await agent.run(f"/tool read_file {name}", session_id="s")


@pytest.mark.anyio
async def test_closing_one_agent_spares_the_runs_of_another_on_the_same_store_object(path):
    closings = []

    class Store(SQLiteStore):
        def aclose(self):
            closings.append(1)
            super().aclose()

    async def close_the_other() -> str:
        await Agent(llm="mock", session=store).aclose()
        return f"closed {len(closings)} times"

    store = Store(path)
    async with Agent(llm="mock", tools=[close_the_other], session=store) as agent:
        assert await agent.run("/tool close_the_other", session_id="s") == "closed 0 times"
    assert closings == [1]
