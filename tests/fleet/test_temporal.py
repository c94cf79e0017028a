import json
import os
from datetime import date
from typing import TypedDict

import anyio
import pytest
from pydantic import BaseModel, field_validator

from openagents import (
    Agent,
    ApprovalRequired,
    Attachment,
    ConfigError,
    LimitExceeded,
    OpenAgentsError,
    OutputError,
    PluginError,
    ProviderError,
    RunClosed,
    Runtime,
    SessionError,
    SessionPaused,
    StoreError,
    Usage,
    load_config,
)
from openagents.builtins.runners.temporal import work
from tests.fleet.plugins import Booking, OverQuota, ask, config, eventually, notes, temporal_config
from tests.fleet.servers import Workers, free_port

pytestmark = [pytest.mark.real, pytest.mark.anyio]


@pytest.fixture(scope="module")
def pool(postgres, temporal, tmp_path_factory):
    """One worker, which executes two runs at a time."""
    folder = tmp_path_factory.mktemp("pool")
    settings = temporal_config(
        postgres.new_database(),
        temporal,
        prepare="tests.fleet.plugins:give_deps",
        options={"max_concurrent_runs": 2, "heartbeat_timeout_ms": 30_000},
        subscribers=[{"impl": "tests.fleet.plugins:Observer", "config": {"log": str(folder / "events")}}],
        runtime={"max_tool_calls": 1},
    )
    with Workers(settings, folder) as workers:
        workers.start()
        yield workers


@pytest.fixture
async def runtime(pool):
    async with Runtime.from_config(pool.path) as runtime:
        yield runtime


@pytest.fixture
def session():
    return os.urandom(6).hex()


async def test_runs_execute_on_the_worker_with_its_deps_and_subscribers(runtime, pool, session):
    [worker] = pool.processes
    assert json.loads(await runtime.run(ask("whoami"), session_id=session)) == {
        "pid": worker.pid,
        "deps": f"deps of {session}",
    }
    seen = await eventually(lambda: [n for n in notes(pool.path.parent / "events") if n["session"] == session])
    assert seen == [{"pid": worker.pid, "session": session}]
    with pytest.raises(ConfigError, match="prepare"):
        await runtime.run("hello", deps=object())
    with pytest.raises(PluginError, match=r"prepare function.* KeyError"):
        await runtime.run("hello", session_id="no deps")


async def test_a_result_is_what_the_local_runner_gives(runtime, pool, session, tmp_path):
    job = {"input_text": ask("charge", log=tmp_path / "log"), "session_id": session, "run_id": "r"}
    remote = await runtime.run_detailed(**job)
    async with Runtime.from_config(json.loads(pool.path.read_text()) | {"runner": "local"}) as local:
        assert remote == await local.run_detailed(**job) == await runtime.run_detailed(**job)
    assert (remote.output, remote.usage.model_calls, len(notes(tmp_path / "log"))) == ("charged", 2, 1)


def test_run_sync(pool, session):
    assert Runtime.from_config(pool.path).run_sync("hello", session_id=session) == "hello after 0"


async def test_any_string_is_an_id(runtime, session):
    for name in ["\0", "\ud83d\ude00", "😀", "会话/ ", "x" * 100_000]:
        result = await runtime.run_detailed(name, session_id=session + name, run_id=name)
        assert (result.session_id, result.run_id) == (session + name, name)
        assert result.output.endswith(" after 0")


async def test_a_run_without_a_session_leaves_none(runtime, tmp_path):
    before = await runtime.sessions()
    picture = Attachment.from_bytes(b"png", "image/png")
    result = await runtime.run_detailed("describe", history=[{"role": "user", "content": "hi"}], attachments=[picture])
    assert (json.loads(result.output), result.session_id) == ([["hi", []], ["describe", [picture.data]]], None)
    with pytest.raises(ProviderError):
        await runtime.run("outage")
    async with runtime.stream(ask("charge", log=tmp_path / "log", seconds=600)):
        await eventually(lambda: notes(tmp_path / "log"))
    with anyio.fail_after(30):
        while await runtime.sessions() != before:
            await anyio.sleep(0.1)


async def test_approvals_hold_no_worker_and_are_used_once(runtime, tmp_path):
    log, pauses = tmp_path / "log", []
    for label in "abc":  # more than the worker has room for
        with pytest.raises(ApprovalRequired) as caught:
            await runtime.run(ask("refund", log=log, label=label))
        pauses.append(caught.value)
    session_id, [call] = pauses[0].session_id, pauses[0].calls
    assert (call.tool, call.params["label"]) == ("refund", "a")
    with pytest.raises(SessionPaused) as refused:
        await runtime.run("hello", session_id=session_id)
    assert refused.value.calls == [call]
    for _ in range(2):
        assert await runtime.resume(session_id, {call.id: True}) == "charged a"
    with pytest.raises(SessionError, match="Conflicting"):
        await runtime.resume(session_id, {call.id: False})
    assert "too much" in await runtime.resume(pauses[1].session_id, {pauses[1].calls[0].id: "too much"})
    assert [line["label"] for line in notes(log)] == ["a"]


async def test_typed_output_crosses(runtime):
    class Local(TypedDict):
        day: date

    class Picky(BaseModel):
        seats: int

        @field_validator("seats")
        @classmethod
        def never(cls, seats):
            raise ValueError("sold out")

    text, day = '{"day": "2030-01-02", "seats": 50}', date(2030, 1, 2)
    assert await runtime.run(text, output_type=Booking) == Booking(day=day, seats=2)  # mended on the worker
    assert await runtime.run(text, output_type=Local) == {"day": day}
    assert await runtime.run('{"value": ["2030-01-02"]}', output_type=list[date]) == [day]
    assert await runtime.run("7", output_type={"type": "integer"}) == 7
    with pytest.raises(OutputError, match="sold out"):
        await runtime.run(text, output_type=Picky)


async def test_an_agents_own_output_type_crosses_too(pool, session):
    booked = Booking(day=date(2030, 1, 2), seats=2)
    async with Agent(**json.loads(pool.path.read_text()), output_type=Booking) as agent:
        assert await agent.run('{"day": "2030-01-02", "seats": 50}', session_id=session) == booked
        assert await agent.resume(session) == booked
        text = '{"day": "2030-01-02", "seats": 2}'
        assert text in await agent.run(text, output_type=str)


async def test_errors_cross_with_their_attributes(runtime, session):
    with pytest.raises(ProviderError, match=r"^the model is down$") as outage:
        await runtime.run("outage", session_id=session, run_id="first")
    assert (outage.value.status, outage.value.retry_after, outage.value.retryable) == (503, 7.5, False)
    with pytest.raises(OverQuota, match="12 used") as quota:
        await runtime.run("quota", session_id=session)
    assert quota.value.used == 12
    with pytest.raises(RunClosed) as closed:
        await runtime.run("outage", session_id=session, run_id="first")
    assert (closed.value.run_id, closed.value.calls) == ("first", [])
    with pytest.raises(LimitExceeded) as limit:
        await runtime.run("loop")
    assert (limit.value.limit, type(limit.value.usage), limit.value.usage.tool_calls) == ("max_tool_calls", Usage, 1)
    with pytest.raises(SessionError, match="no run to resume"):
        await runtime.resume(f"{session} unknown")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_only_input_is_limited_by_temporals_payload_size(runtime):
    assert len(await runtime.run("noise")) == 6_000_000
    with pytest.raises(OutputError) as cut:
        await runtime.run("cut noise")
    assert cut.value.text.endswith("[truncated]")
    fitting = os.urandom(1_700_000).hex()
    assert await runtime.run(fitting) == f"{fitting} after 0"
    with pytest.raises(LimitExceeded, match="2,000,000"):
        await runtime.run(os.urandom(2_000_000).hex())


async def test_a_stream_delivers_the_journaled_events_as_they_happen(runtime, session, tmp_path):
    events, gate = [], tmp_path / "gate"
    async with runtime.stream(ask("refund", log=tmp_path / "log", until=gate), session_id=session) as stream:
        events += [event async for event in stream]
    [call] = stream.result.calls
    with anyio.fail_after(30):
        async with runtime.stream(session_id=session, decisions={call.id: True}) as stream:
            async for event in stream:
                events.append(event)
                if event.name == "tool.started":
                    gate.touch()
    assert [event.name for event in events] == [
        "run.started",
        "model.completed",
        "approval.requested",
        "run.paused",
        "run.started",
        "approval.decided",
        "tool.started",
        "tool.completed",
        "model.delta",
        "model.completed",
        "run.completed",
    ]
    assert {(event.session_id, event.run_id) for event in events} == {(session, stream.result.run_id)}
    assert events[-3].data["text"] == events[-1].data["output"] == events[-4].data["result"] == "charged"

    names = []
    with pytest.raises(ProviderError):
        async with runtime.stream("outage") as stream:
            async for event in stream:
                names.append(event.name)
    assert names == ["run.started", "run.failed"]


async def test_cancellation_reaches_the_tool_and_a_waiting_run_never_starts(runtime, pool, session, tmp_path):
    log = tmp_path / "log"
    async with Runtime.from_config(pool.path) as other:
        await other.run("connect")
        async with runtime.stream(ask("charge", log=log, label="first", seconds=600), session_id=session):
            await eventually(lambda: notes(log))
            with anyio.move_on_after(0.5):
                await other.run(ask("charge", log=log, label="second"), session_id=session)
    assert "outcome is unknown" in await runtime.resume(session)
    assert [line["label"] for line in notes(log)] == ["first", "cancelled"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_busy_session_has_one_workflow_whose_history_is_bounded(pool, temporal, session):
    from temporalio.client import Client

    outputs = {number: [] for number in range(3)}

    async def converse(number):
        async with Runtime.from_config(pool.path) as runtime:
            for _ in range(25):
                outputs[number].append(int((await runtime.run("turn", session_id=session)).split()[-1]))

    async with anyio.create_task_group() as tasks:
        for number in outputs:
            tasks.start_soon(converse, number)
    assert sorted(turn for turns in outputs.values() for turn in turns) == list(range(75))
    client = await Client.connect(temporal)
    with anyio.fail_after(30):
        while len(runs := [run async for run in client.list_workflows() if session in run.id]) < 2:
            await anyio.sleep(0.2)
    assert len({run.id for run in runs}) == 1
    for run in runs:
        assert len((await client.get_workflow_handle(run.id, run_id=run.run_id).fetch_history()).events) < 600


async def test_a_caller_with_another_store_is_told(pool, dsn, session):
    settings = json.loads(pool.path.read_text()) | {"session": config(dsn)["session"]}
    async with Runtime.from_config(settings) as runtime:
        with pytest.raises(StoreError, match="must share one store"):
            await runtime.run("hello", session_id=session)


async def test_a_missing_server_or_namespace_is_a_clear_error(dsn, temporal):
    for address, namespace in (f"127.0.0.1:{free_port()}", "default"), (temporal, "nowhere"):
        async with Runtime.from_config(temporal_config(dsn, address, options={"namespace": namespace})) as runtime:
            with pytest.raises(OpenAgentsError, match=f'{address}, namespace "{namespace}", cannot be used'):
                await runtime.run("hello")


def test_a_store_that_workers_cannot_share_is_refused_at_load(temporal):
    from openagents.builtins.stores.in_memory import InMemoryStore

    class Mine(InMemoryStore):
        pass

    for session in None, "in_memory", Mine:
        with pytest.raises(ConfigError, match="cannot share"):
            Runtime.from_config({"runner": "temporal", "session": session})
    with pytest.raises(ConfigError, match="cannot share"):
        Runtime.from_config({"runner": {"type": "temporal", "config": {"address": "far:7233"}}, "session": "sqlite"})
    with pytest.raises(ConfigError, match='Add "runner"'):
        work(load_config({"session": "sqlite"}))


def test_sqlite_serves_workers_on_one_machine(temporal, tmp_path):
    settings = temporal_config("sqlite", temporal) | {"session": "sqlite"}
    with Workers(settings, tmp_path) as workers:
        workers.start()
        runtime = Runtime.from_config(workers.path)
        assert [runtime.run_sync("hi", session_id="s") for _ in range(2)] == ["hi after 0", "hi after 1"]
