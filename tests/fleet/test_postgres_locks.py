"""A person's open transaction holds up only the sessions whose rows it has locked."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import anyio
import pytest

from openagents import Agent, Context, Runtime, StoreError, tool
from tests.fleet.plugins import ask, config, eventually, model, notes
from tests.fleet.servers import sql, wait_until
from tests.fleet.test_postgres import assert_whole, load_fixture, record

pytestmark = [pytest.mark.real, pytest.mark.anyio]


@contextmanager
def holding(dsn, statement):
    import psycopg

    with psycopg.connect(dsn) as person:
        assert person.execute(statement).rowcount
        yield


def locking(table, session_id):
    key = f"SELECT session FROM openagents_sessions WHERE session_id = '{session_id}'"
    return f"SELECT FROM openagents_{table} WHERE session = ({key}) FOR UPDATE"


@pytest.fixture(params=["direct", "pooled"])
def route(request, dsn):
    """The store's way to the database."""
    if request.param == "direct":
        yield dsn
        return
    with request.getfixturevalue("pooler")(dsn, "transaction", 2) as pooled:
        yield pooled


@pytest.mark.parametrize("table", ["sessions", "listing", "signals"])
def test_other_sessions_go_on_and_the_locked_one_is_written_afterwards(table, dsn, route, new_store):
    store = new_store(route, pool_size=1)
    for name in "locked", "free":
        assert store.acquire(name, "me")
        store.append(name, "me", [record(0)], True)
    store.send_signal("locked", "r", "hello")
    last = record(1)._replace(kind="end") if table == "signals" else record(1)

    with holding(dsn, locking(table, "locked")):
        waiting = store.submit("append", "locked", "me", [last])
        for position in range(1, 20):
            store.submit("append", "free", "me", [record(position)]).result(5)
        assert store.submit("acquire", "new", "me").result(5) == (True, None)
        store.send_signal("locked", "r", "again")
        assert store.signals("locked", "r") == ["hello", "again"]
        assert store.read("locked") == [record(0)] and not waiting.done()
    waiting.result(5)
    assert store.read("locked") == [record(0), last] and len(store.read("free")) == 20


def test_every_lease_is_kept_while_one_row_is_locked(dsn, route, new_store):
    owner, rival = new_store(route, lease_ms=600), new_store(route)
    assert owner.acquire("locked", "me") and owner.acquire("free", "me")
    with holding(dsn, locking("sessions", "locked")):
        threading.Event().wait(1.5)
        assert rival.is_held("locked") and rival.is_held("free")
        assert not rival.acquire("locked", "rival") and not rival.acquire("free", "rival")
    assert not rival.acquire("locked", "rival")
    owner.append("locked", "me", [record(0)], True)


def test_a_lock_that_lasts_is_an_error_that_names_it(dsn, new_store):
    store = new_store(reconnect_ms=0)
    for name in "write", "delete", "take":
        assert store.acquire(name, "me")
        store.append(name, "me", [record(0)], True)
    store.release("take", "me")

    with holding(dsn, "SELECT FROM openagents_sessions FOR UPDATE"), ThreadPoolExecutor(3) as threads:
        assert not store.acquire("take", "me")  # at first, so that whoever waits can be cancelled
        calls = [
            threads.submit(store.append, "write", "me", [record(1)], True),
            threads.submit(store.delete, "delete", "me"),
            threads.submit(wait_until, lambda: store.acquire("take", "me"), 10),
        ]
        for call in calls:
            with pytest.raises(StoreError, match=r"locked in PostgreSQL for 2 s\. Find it in pg_stat_activity"):
                call.result(20)
    store.append("write", "me", [record(1)], True)
    assert store.acquire("take", "me") and store.read("delete") == [record(0)]


def test_when_all_tables_were_locked_no_lease_has_changed_hands(dsn, new_store):
    owner, rival = new_store(lease_ms=600), new_store()
    assert owner.acquire("s", "me") and rival.sessions() == []
    tables = "openagents_sessions, openagents_renewals, openagents_records"
    with ThreadPoolExecutor(1) as threads:
        with holding(dsn, f"LOCK {tables}"):
            writing = owner.submit("append", "s", "me", [record(0)])
            reading = threads.submit(rival.sessions)
            threading.Event().wait(1)
            assert not rival.acquire("s", "rival")
        assert not rival.acquire("s", "rival")
        writing.result(5)
        assert reading.result(5) in ([], ["s"])


def test_a_locked_session_whose_summary_lags_is_listed(dsn, new_store):
    load_fixture(dsn, 2)
    (store := new_store()).sessions()
    with holding(dsn, "SELECT FROM openagents_sessions FOR UPDATE"):
        assert_whole(store)
    assert_whole(store)
    assert sql(dsn, "SELECT summarized = next_position FROM openagents_sessions") == [(True,)]


async def test_a_run_waits_for_its_locked_row_and_others_finish(dsn, tmp_path):
    log, gate = tmp_path / "log", tmp_path / "gate"
    async with Runtime.from_config(config(dsn)) as runtime:
        with anyio.fail_after(20):
            run = await runtime.start(ask("charge", log=log, until=gate), session_id="locked")
            await eventually(lambda: notes(log))
            with holding(dsn, locking("sessions", "locked")):
                gate.touch()
                for turn in range(10):
                    assert await runtime.run("hello", session_id="free") == f"hello after {turn}"
                listed = {info.session_id: info.status for info in await runtime.sessions()}
                assert listed == {"locked": "unfinished", "free": "completed"}
                assert await runtime.recover() == []
            assert (await run.result()).output == "charged"
    assert len(notes(log)) == 1


async def test_a_worker_wakes_other_runs_and_the_locked_one_afterwards(dsn):
    woken = []

    @tool(read_only=True)
    async def nap(context: Context) -> None:
        await context.sleep(0.5)
        woken.append(context.session_id)

    session = {"type": "postgres", "config": {"dsn": dsn}}
    async with Agent(llm=model, tools=[nap], session=session) as agent, anyio.create_task_group() as tasks:
        for name in "locked", "free":
            run = await agent.runtime.start(ask("nap"), session_id=name)
            assert (await run.result(max_wait_s=0)).status == "waiting"
        with holding(dsn, locking("sessions", "locked")):
            tasks.start_soon(agent.runtime.work)
            await eventually(lambda: woken)
            assert woken == ["free"]
        await eventually(lambda: woken == ["free", "locked"])
        tasks.cancel_scope.cancel()
