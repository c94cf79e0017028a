"""Reconciling and undoing, on the workers of a real Temporal server."""

import os

import anyio
import pytest

from openagents import PluginError
from tests.fleet.plugins import eventually, temporal_config
from tests.fleet.servers import Workers
from tests.undo import desk

pytestmark = [pytest.mark.real, pytest.mark.anyio]

ATOMIC = {"limits": {"atomic": True}}


@pytest.fixture(scope="module")
def pool(postgres, temporal, tmp_path_factory):
    options = {"heartbeat_timeout_ms": 3000}
    settings = temporal_config(postgres.new_database(), temporal, options=options, **desk.agent())
    with Workers(settings, tmp_path_factory.mktemp("pool")) as workers:
        workers.start()
        yield workers


@pytest.fixture
def ledger(tmp_path):
    """Whatever a test does, none of it is done in the caller's process."""
    yield tmp_path / "ledger"
    assert os.getpid() not in {entry["pid"] for entry in desk.entries(tmp_path / "ledger")}


async def until_stuck(ledger):
    await eventually(lambda: "book slow" in desk.steps(ledger))


async def temporary_sessions(runtime):
    return [info for info in await runtime.sessions() if info.session_id.startswith("temporary-")]


async def test_a_stop_reconciles_and_undoes(runtime, session, ledger):
    run = await runtime.start(f"{ledger}|a slow", session_id=session)
    await until_stuck(ledger)
    assert await run.stop(0, undo=True)
    assert desk.steps(ledger) == ["book a", "book slow", "look up slow", "cancel slow", "cancel a"]


async def test_abandon_and_rewind_undo(runtime, session, ledger):
    await runtime.run(f"{ledger}|a mail", session_id=session)
    await runtime.run_detailed(f"{ledger}|b wait", session_id=session)
    assert await runtime.abandon(session, undo=True)
    standing = await runtime.rewind(session, 0, undo=True)
    assert desk.steps(ledger)[3:] == ["cancel b", "cancel a"]
    assert ([call.tool for call in standing], await runtime.transcript(session)) == (["mail"], [])


async def test_an_atomic_run_is_undone_by_a_new_message_and_by_deleting(runtime, session, ledger):
    for item in "ab":
        with pytest.raises(PluginError):
            await runtime.run(f"{ledger}|{item} fail", session_id=session, **ATOMIC)
    await runtime.delete_session(session)
    assert desk.steps(ledger) == ["book a", "cancel a", "book b", "cancel b"]


async def test_an_atomic_run_with_no_session_is_undone_when_it_fails(runtime, ledger):
    with pytest.raises(PluginError) as caught:
        await runtime.run(f"{ledger}|a fail", **ATOMIC)
    assert desk.steps(ledger) == ["book a", "cancel a"]
    assert "Undone: book" in caught.value.__notes__[0]


async def test_an_atomic_run_with_no_session_is_undone_when_it_is_cancelled(runtime, ledger):
    before = await temporary_sessions(runtime)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: runtime.run(f"{ledger}|a slow", **ATOMIC))
        await until_stuck(ledger)
        tasks.cancel_scope.cancel()
    while len(await temporary_sessions(runtime)) > len(before):
        await anyio.sleep(0.1)
    assert desk.steps(ledger) == ["book a", "book slow", "look up slow", "cancel slow", "cancel a"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_worker_finishes_the_undos_of_a_caller_who_left(runtime, session, ledger):
    with pytest.raises(PluginError):
        await runtime.run(f"{ledger}|a held fail", session_id=session, **ATOMIC)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: runtime.run(f"{ledger}|", session_id=session, finish_undos=True))
        await eventually(lambda: "holding" in desk.steps(ledger))
        tasks.cancel_scope.cancel()
    await anyio.sleep(1.5)  # the cancellation comes with a heartbeat
    ledger.with_name("go").touch()
    await eventually(lambda: "cancel a" in desk.steps(ledger))
    assert desk.steps(ledger)[2:] == ["holding", "cancel held", "cancel a"]


async def test_a_session_that_only_looks_temporary_stays_resumable(runtime, session, ledger):
    with pytest.raises(PluginError):
        await runtime.run(f"{ledger}|a fail", session_id=f"temporary-{session}", **ATOMIC)
    assert desk.steps(ledger) == ["book a"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_next_worker_reconciles_the_call_of_one_that_was_killed(runtime, pool, session, ledger):
    run = await runtime.start(f"{ledger}|slow", session_id=session)
    await until_stuck(ledger)
    pool.processes[-1].kill()
    pool.start()
    assert (await run.result()).output == "booked slow"
    assert (desk.steps(ledger), (await runtime.session(session)).in_doubt) == (["book slow", "look up slow"], [])
