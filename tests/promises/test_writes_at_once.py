"""Writes on the event loop, and summaries that lag, under threads, interrupts, subclasses and steady traffic."""

import sqlite3
import threading
from contextlib import closing, suppress

import pytest

from openagents import Agent, StoreError
from openagents.builtins.stores import sqlite_file, sqlite_index
from openagents.builtins.stores.leases import Leases
from openagents.builtins.stores.sqlite import SQLiteStore
from tests.promises import test_cheap_steps
from tests.promises.test_cheap_steps import calling, kinds_in, look

pytestmark = pytest.mark.anyio
store, other = test_cheap_steps.store, test_cheap_steps.other


async def records_of_a_run():
    """A run that calls one tool."""
    result = await Agent(llm=calling("look", 1), tools=[look]).run_detailed("Look.")
    assert [record.kind for record in result.records[:4]] == ["begin", "inject", "ask", "start"]
    return result.records


def leave_lagging(store, session_id, records):
    assert store.acquire(session_id, "me")
    for record in records:
        store.append(session_id, "me", [record], False)


def test_two_threads_never_get_the_same_lease(store, monkeypatch):
    taken, add = [], Leases.add

    def rival():
        with suppress(BlockingIOError):
            taken.append(store.at_once("acquire", "s", "rival")[0])

    def add_late(leases, session_id, owner):
        if owner == "me":
            thread = threading.Thread(target=rival)
            thread.start()
            thread.join()
        add(leases, session_id, owner)

    store.acquire("first", "opener")
    monkeypatch.setattr(Leases, "add", add_late)
    taken.append(store.at_once("acquire", "s", "me")[0])
    assert taken.count(True) == 1


async def test_a_subclass_with_its_own_submit_sees_every_write(tmp_path):
    seen = []

    class Audited(SQLiteStore):
        acquire, release, append = SQLiteStore.acquire, SQLiteStore.release, SQLiteStore.append

        def submit(self, method, session_id, owner, records=(), durable=False, *, wake=None):
            seen.extend([record.kind for record in records] or [method])
            return super().submit(method, session_id, owner, records, durable, wake=wake)

    audited = Audited(tmp_path / "s.db")
    async with Agent(llm=calling("look", 1), tools=[look], session=audited) as agent:
        await agent.run("Look.", session_id="s")
    assert seen == ["acquire", *kinds_in(audited), "release"]
    audited.aclose()


@pytest.mark.parametrize("is_committed", [False, True])
async def test_an_interrupt_in_a_write_loses_and_repeats_no_record(store, monkeypatch, is_committed):
    at_once, interrupts = SQLiteStore.at_once, [KeyboardInterrupt]

    def interrupted(self, method, session_id, owner, records=()):
        if not (records and records[-1].kind == "result" and interrupts):
            return at_once(self, method, session_id, owner, records)
        if is_committed:
            at_once(self, method, session_id, owner, records)
        raise interrupts.pop()

    monkeypatch.setattr(SQLiteStore, "at_once", interrupted)
    async with Agent(llm=calling("look"), tools=[look], session=store) as agent:
        with pytest.raises(KeyboardInterrupt):
            await agent.run("Look.", session_id="s")
    assert kinds_in(store) == ["begin", "inject", "ask", "start", "result", "stop"]


async def test_an_interrupt_leaves_no_durable_write_unsynced(store, monkeypatch):
    interrupts, opened, connect = [], [], sqlite3.connect

    class Interrupted(sqlite3.Connection):
        def execute(self, statement, *values):
            cursor = super().execute(statement, *values)
            if statement == "PRAGMA synchronous = NORMAL":
                opened.append(self)
                if interrupts:
                    raise interrupts.pop()
            return cursor

    monkeypatch.setattr(sqlite3, "connect", lambda *args, **options: connect(*args, **options, factory=Interrupted))
    begin, inject, *_ = await records_of_a_run()
    store.acquire("s", "me")
    store.append("s", "me", [begin], True)
    interrupts.append(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        store.at_once("append", "s", "me", [inject])
    store.append("s", "me", [inject], True)
    assert opened[-1].execute("PRAGMA synchronous").fetchone() == (2,)


async def test_no_step_is_said_to_be_complete_whose_reply_could_not_be_stored(tmp_path):
    class Full(SQLiteStore):
        def append(self, session_id, owner, records, durable):
            if any(record.kind == "ask" for record in records):
                raise StoreError("The disk is full.")
            super().append(session_id, owner, records, durable)

    full, told = Full(tmp_path / "s.db"), []
    async with Agent(llm=calling("look"), tools=[look], session=full) as agent:
        with pytest.raises(StoreError, match="full"):
            async with agent.stream("Look.", session_id="s") as events:
                async for event in events:
                    told.append(event.name)
    full.aclose()
    assert told[-1] == "run.failed" and not {"model.completed", "step.completed"} & {*told}


async def test_a_listing_ends_though_new_sessions_keep_beginning(store, other, monkeypatch):
    records, begun, write = (await records_of_a_run())[:2], [], sqlite_file.SessionFile.write

    def write_in_traffic(file, change, **options):
        outcome = write(file, change, **options)
        if threading.current_thread() is lister and len(begun) < 10:
            begun.append(f"s{len(begun)}")
            leave_lagging(store, begun[-1], records)
        return outcome

    lister = threading.current_thread()
    leave_lagging(store, "first", records)
    monkeypatch.setattr(sqlite_file.SessionFile, "write", write_in_traffic)
    assert "first" in [info.session_id for info in other.summaries()]
    assert len(begun) == 1


async def test_a_search_of_a_locked_file_reads_only_the_sessions_that_lag(store, other, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite_file, "TRY_S", 0.002)
    async with Agent(llm="mock", session=other) as agent:
        for name, text in ("a", "word0x"), ("b", "else"), ("c", "word0x"):
            await agent.run(text, session_id=name)
        records = await records_of_a_run()
        leave_lagging(store, "silent", records[:2])
        leave_lagging(store, "s", records[:4])
        read, looked_into = SQLiteStore.read, set()
        monkeypatch.setattr(SQLiteStore, "read", lambda self, name: looked_into.add(name) or read(self, name))
        with closing(sqlite3.connect(tmp_path / "s.db", isolation_level=None)) as outsider:
            outsider.execute("BEGIN IMMEDIATE")
            for limit in 1, 2, 10:
                found = await agent.runtime.sessions(search="word0x", limit=limit)
                assert [info.session_id for info in found] == ["s", "c", "a"][:limit]
    assert looked_into == {"s", "silent"}


@pytest.mark.parametrize("in_doubt", [False, True])
async def test_a_worker_sees_the_call_that_a_crash_has_just_cut_off(store, other, in_doubt):
    async with Agent(llm=calling("look", 1), tools=[look], session=store) as agent:
        await (await agent.runtime.start("Look.", session_id="whole")).result()
    records = store.read("whole")[:4]
    assert records[-1].kind in sqlite_index.QUIET_KINDS
    assert other.summaries(recoverable=True) == []
    leave_lagging(store, "s", records)
    store.aclose()
    [crashed] = other.summaries(recoverable=True, in_doubt=in_doubt)
    assert [call.tool for call in crashed.in_doubt] == ["look"]
