"""Started runs, on the workers of a real Temporal server."""

import json

import anyio
import pytest

from openagents import RunClosed, Runtime, SessionError
from openagents.builtins.runners import temporal as temporal_runner
from openagents.errors import NotAllowed
from tests.fleet.plugins import Booking, ask, eventually, notes, temporal_config
from tests.fleet.servers import Workers

pytestmark = [pytest.mark.real, pytest.mark.anyio]


@pytest.fixture(scope="module")
def pool(postgres, temporal, tmp_path_factory):
    settings = temporal_config(postgres.new_database(), temporal, options={"heartbeat_timeout_ms": 3000})
    with Workers(settings, tmp_path_factory.mktemp("pool")) as workers:
        workers.start()
        yield workers


async def heard(run, after=None):
    async with run.events(after) as events:
        return [event async for event in events]


async def test_a_started_run_outlives_its_runtime_and_is_steered_from_another(runtime, pool, session, tmp_path):
    log, gate = tmp_path / "log", tmp_path / "gate"
    first = Runtime.from_config(pool.path)
    await first.start(ask("charge", log=log, until=gate), session_id=session)
    await eventually(lambda: notes(log))
    await first.aclose(0)
    await anyio.sleep(1.5)  # a cancellation would have come with a heartbeat
    assert (await runtime.session(session)).detail == "running"
    run = await runtime.attach(session)

    async def release():
        await anyio.sleep(0.5)
        gate.touch()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(release)
        assert await run.steer("euros")
    result = await run.result()
    assert (result.output, len(notes(log))) == ("euros after 1", 1)
    assert json.loads(result.records[0].data)["started"]


async def test_a_stopped_run_is_closed_and_not_tried_again(runtime, pool, session, tmp_path):
    log = tmp_path / "log"
    run = await runtime.start(ask("lookup", log=log, label="once", seconds=600), session_id=session)
    await eventually(lambda: notes(log))
    async with Runtime.from_config(pool.path) as other:
        assert await (await other.attach(session)).stop(grace_s=0)
    with pytest.raises(RunClosed):
        await run.result()
    assert (await heard(run))[-1].name == "run.cancelled"
    assert await runtime.run("next", session_id=session) == "next after 1"  # it queues behind any retry
    assert [line["label"] for line in notes(log)] == ["once", "cancelled"]


async def test_a_started_run_pauses_and_its_session_goes_back(runtime, session, tmp_path):
    run = await runtime.start(ask("refund", log=tmp_path / "log"), session_id=session)
    [call] = (await run.result()).calls
    before = await heard(run)
    run = await runtime.start(session_id=session, decisions={call.id: True})
    after = await heard(run, before[-1].cursor)
    assert [event.data["text"] for event in after if event.name == "model.delta"] == ["charged"]
    assert [each.tool for each in await runtime.fork(session, f"{session}-2", 0)] == ["refund"]
    assert [each.tool for each in await runtime.rewind(session, 0)] == ["refund"]
    assert (await (await runtime.start("again", session_id=session)).result()).output.endswith("again after 0")


async def test_a_stream_has_the_events_of_a_started_run_and_of_the_journal(runtime, session, tmp_path):
    async def streamed(after, **options):
        async with runtime.stream(**options) as stream:
            return [event async for event in stream]

    async def started(after, **options):
        return await heard(await runtime.start(**options), after)

    def story(events):
        return [(event.name, event.span_id, event.parent_span_id, event.data) for event in events]

    views = []
    for attempt in (streamed, started):
        options = {"session_id": session, "run_id": attempt.__name__, "output_type": Booking}
        events = await attempt(None, input_text=ask("refund", log=tmp_path / "log"), **options)
        [call] = events[-1].data["calls"]
        events += await attempt(events[-1].cursor, decisions={call.id: True}, **options)
        assert story(events) == story(await heard(await runtime.attach(session, output_type=Booking)))
        assert isinstance(events[-1].data["output"], Booking)
        assert story(await attempt(None, **options))[-1] == story(events)[-1]
        views.append([event.name for event in events])
    assert views[0] == views[1]


async def test_the_worker_checks_the_owner(runtime, pool, session):
    ada, bob = runtime.for_caller({"user": "ada"}), runtime.for_caller({"user": "bob"})
    await ada.run("mine", session_id=session)
    bob._sessions.check_owner = lambda _: anyio.sleep(0)  # as if Ada's session had been made just after that look
    with pytest.raises(SessionError, match=session):
        await bob.start("theirs", session_id=session)
    assert [turn.input for turn in await runtime.transcript(session)] == ["mine"]


async def test_the_worker_knows_a_user_from_an_operator(runtime, session, tmp_path):
    user, operator = (runtime.for_caller({"user": "ada"}, is_user=is_user) for is_user in (True, False))
    [call] = (await user.run_detailed(ask("refund", log=tmp_path / "log"), session_id=session)).calls
    with pytest.raises(NotAllowed):
        await user.resume(session, {call.id: True})
    assert notes(tmp_path / "log") == []
    assert await operator.resume(session, {call.id: True}) == "charged"


async def test_a_run_replaces_another(runtime, session):
    for text in ("one", "two"):
        await runtime.run(text, session_id=session, run_id=text)
    async with runtime.stream("again", session_id=session, replacing="two") as stream:
        names = [event.name async for event in stream]
    assert (names[0], names[-1]) == ("run.started", "run.completed")
    assert [turn.output for turn in await runtime.transcript(session)] == ["one after 0", "again after 1"]


async def test_a_caller_is_not_given_the_answer_of_whoever_took_its_ids(runtime, pool, session, monkeypatch):
    async def finish_late(*arguments):
        monkeypatch.undo()
        async with Runtime.from_config(pool.path) as other:
            await other.delete_session(session)
            await other.run("theirs", session_id=session, run_id="r")
        return await temporal_runner.read_result(*arguments)

    monkeypatch.setattr(temporal_runner, "read_result", finish_late)
    with pytest.raises(SessionError, match="deleted"):
        await runtime.run("mine", session_id=session, run_id="r")


async def test_a_session_that_is_deleted_after_its_workers_death_stays_deleted(runtime, pool, session, tmp_path):
    log, gate = tmp_path / "log", tmp_path / "gate"
    run = await runtime.start(ask("charge", log=log, until=gate), session_id=session)
    await eventually(lambda: notes(log))
    pool.processes[-1].kill()
    async with Runtime.from_config(pool.path) as other:
        assert await (await other.attach(session)).stop(grace_s=0)
        await other.delete_session(session)
    gate.touch()
    pool.start()
    with pytest.raises(SessionError, match="deleted"):
        await run.result()
    assert await runtime.run("next", session_id=session) == "next after 0"  # it queues behind any retry
    assert len(notes(log)) == 1


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_gap_after_a_workers_death_is_not_the_end(runtime, pool, session, tmp_path):
    log, gate, events = tmp_path / "log", tmp_path / "gate", []
    run = await runtime.start(ask("lookup", log=log, until=gate), session_id=session)

    async def follow():
        events.extend(await heard(run))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(follow)
        await eventually(lambda: notes(log))
        pool.processes[-1].kill()
        while (await runtime.session(session)).detail != "crashed":
            await anyio.sleep(0.1)
        assert await runtime.recover() == []
        tasks.start_soon(follow)
        gate.touch()
        pool.start()
        assert (await run.result()).output == "charged"
    assert [event.data["text"] for event in events if event.name == "model.delta"] == ["charged"] * 2
    assert [event.name for event in events].count("run.completed") == 2
