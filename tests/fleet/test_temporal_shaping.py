import json
import os
import zlib
from datetime import date

import anyio
import pytest

from openagents import ConfigError, LimitExceeded, OpenAgentsError, Runtime, SessionPaused, ToolSpec
from openagents.builtins.runners.temporal import wire
from tests.fleet.plugins import ask, notes, temporal_config
from tests.fleet.servers import Workers
from tests.fleet.tenants import KEY

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def pool(postgres, temporal, tmp_path_factory):
    options = {"heartbeat_timeout_ms": 30_000}
    settings = temporal_config(
        postgres.new_database(), temporal, options=options, prepare="tests.fleet.tenants:prepare"
    )
    del settings["llm"]
    front = {"id": "front", "llm": "inherit", "tools": settings.pop("tools"), "handoffs": ["back"]}
    settings["agents"] = [front, front | {"id": "back", "handoffs": []}]
    with Workers(settings, tmp_path_factory.mktemp("pool")) as workers:
        workers.start()
        yield workers


@pytest.mark.real
async def test_a_shaped_run_crosses(pool, tmp_path):
    session = os.urandom(6).hex()
    ids = {"agent_id": "front", "session_id": session}
    async with Runtime.from_config(pool.path) as runtime:
        async with runtime.stream(ask("transfer_to_back"), metadata={"tenant": "acme"}, **ids) as stream:
            told = {event.name: event async for event in stream}
        assert told["run.handed_off"].data == {"from_agent": "front", "to_agent": "back"}
        assert stream.result.agent_id == told["run.completed"].agent_id == "back"
        assert all(event.metadata == {"tenant": "acme"} for event in told.values())
        assert json.loads(await runtime.run(ask("whoami"), **ids))["deps"] == [f"deps of {session}", "acme"]

        paused = await runtime.run_detailed(ask("today"), tools=[ToolSpec("today", "", {})], **ids)
        with pytest.raises(SessionPaused) as refused:
            await runtime.run("hello", **ids)
        assert [(call.agent_id, call.external) for call in (*paused.calls, *refused.value.calls)] == [
            ("back", True)
        ] * 2
        assert await runtime.resume(session, {paused.calls[0].id: {"result": date(2030, 1, 2)}}) == "2030-01-02"

        [call] = (await runtime.run_detailed(ask("refund", log=tmp_path / "log", label="a"), **ids)).calls
        await runtime.resume(session, {call.id: {"approved": True, "params": call.params | {"label": "b"}}})
        assert [line["label"] for line in notes(tmp_path / "log")] == ["b"]
        with pytest.raises(LimitExceeded, match=r"max_tool_calls \(2\)"):
            await runtime.run("loop", limits={"max_tool_calls": 2}, **ids)


@pytest.mark.real
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_no_key_reaches_the_history(pool, temporal, anyio_backend):
    from temporalio.client import Client

    async with Runtime.from_config(pool.path) as runtime:
        ids = {"agent_id": "front", "session_id": "keyed"}
        with pytest.raises(ConfigError, match="prepare"):
            await runtime.run("hello", llm={"provider": "openai", "api_key": KEY}, **ids)
        assert await runtime.run("Have you the key?", **ids) == "True"
        for text in ("Prepare with the key.", "Fail with the key."):
            with pytest.raises(OpenAgentsError, match="ValueError"):
                await runtime.run(text, **ids)
    client = await Client.connect(temporal)
    with anyio.fail_after(30):
        while not (found := [each async for each in client.list_workflows() if "/keyed/" in each.id]):
            await anyio.sleep(0.2)
    history = await client.get_workflow_handle(found[0].id).fetch_history()
    texts = [event.SerializeToString() for event in history.events]
    for event in history.events:
        given, returned = event.activity_task_scheduled_event_attributes, event.activity_task_completed_event_attributes
        texts += [zlib.decompress(each.data) for each in (*given.input.payloads, *returned.result.payloads)]
    whole = b"".join(texts)
    assert b"Have you the key?" in whole and KEY.encode() not in whole


def test_a_job_that_an_older_release_queued_is_taken():
    ids = {"agent_id": None, "session_id": "s", "input_text": None, "run_id": None}
    first = {
        "format": 1,
        **ids,
        "decisions": {"c": "No"},
        "attachments": [],
        "history": [],
        "schema": None,
        "type": None,
    }
    second = first | {"format": 2, "owner": {"user": "ada"}}
    jobs = [wire.unpack_job(zlib.compress(json.dumps(sent).encode()))[0] for sent in (first, second)]
    assert [(job.decisions, job.is_user) for job in jobs] == [({"c": "No"}, False), ({"c": "No"}, True)]
