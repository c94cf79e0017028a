"""The real mem0 library, with its default OpenAI clients pointed at a loopback server."""

import json
import os
import subprocess
import sys
from functools import partial

import anyio
import pytest

from openagents import Agent, ConfigError, OpenAgentsError, Runtime
from tests.batteries.helpers import KEY, Listener

pytestmark = [pytest.mark.real, pytest.mark.anyio]


@pytest.fixture(autouse=True)
def facts(mem0_on_loopback, server):
    server.facts = {"called Rex": "Has a dog named Rex"}


def mem0(**config):
    return {"type": "mem0", "config": config, "on_error": "fail"}


def test_the_one_line_config_runs_from_a_dotenv_file_with_telemetry_off(server, tmp_path):
    (home := tmp_path / "home").mkdir()
    (project := tmp_path / "my project").mkdir()
    (project / "agent.json").write_text(json.dumps({"pattern": "react", "memory": "mem0", "tools": ["search", "http"]}))
    (project / ".env").write_text(f"OPENAI_API_KEY={KEY}\nOPENAI_BASE_URL={server.url}\n")
    script = (
        "import sys; from openagents import Runtime\n"
        "print(Runtime.from_config(sys.argv[1]).run_sync('my dog is called Rex', session_id='s'))\n"
        "print(sys.modules['mem0.memory.telemetry'].client_telemetry.posthog)"
    )
    env = {name: value for name, value in os.environ.items() if not name.startswith(("OPENAI", "MEM0"))}
    command = [sys.executable, "-c", script, project / "agent.json"]
    done = subprocess.run(command, env=env | {"HOME": str(home)}, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["Echo: my dog is called Rex (history=0)", "None"], done.stderr
    assert "on_error" not in done.stderr and "Traceback" not in done.stderr
    assert server.requests[-1]["input"] == ["Has a dog named Rex"] and server.requests[-1]["key"] == f"Bearer {KEY}"
    assert (project / ".openagents/mem0/qdrant").is_dir() and not [*home.iterdir()]


def test_a_missing_key_is_named_at_load(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    with pytest.raises(ConfigError, match="OPENAI_API_KEY is not set"):
        Runtime.from_config({"pattern": "react", "memory": "mem0", "tools": ["search", "http"]})


async def test_a_fact_follows_its_user_through_a_restart_and_reaches_nobody_else():
    llm = Listener()
    async with Agent(llm=llm, memory=mem0(scope="user")) as agent:
        await agent.run("my dog is called Rex", session_id="one", deps={"user_id": "Ann Lee"})
    async with Agent(llm=llm, memory=mem0(scope="user")) as agent, Agent(llm=llm, memory=mem0()) as by_session:
        await agent.run("a dog named what?", session_id="two", deps={"user_id": "Ann Lee"})
        assert llm.recalled == ["Has a dog named Rex"]
        for other in ("*", "Ann Lee ", "Ann%20Lee", "李"):
            await agent.run("a dog named what?", session_id="one", deps={"user_id": other})
            assert llm.recalled == []
        for session_id in ("one", "Ann Lee", "*"):
            await by_session.run("a dog named what?", session_id=session_id)
            assert llm.recalled == []


@pytest.mark.parametrize("infer", [True, False])
async def test_a_repeated_writeback_stores_nothing_twice(infer, server):
    attempts = []

    class Flaky:
        async def inject(self, context): ...

        async def writeback(self, context):
            attempts.append(1)
            server.facts = {"called Rex": "Owns a dog, Rex"}  # a model words it another way each time
            assert len(attempts) > 1

    memories = [mem0(infer=infer, window_size=0), {"impl": Flaky, "on_error": "fail"}]
    async with Agent(llm=(llm := Listener()), memory=memories) as agent:
        with pytest.raises(OpenAgentsError):
            await agent.run("my dog is called Rex", session_id="s")
        await agent.resume("s")
        await agent.run("a dog Rex", session_id="s")
    assert len(llm.recalled) == 1 and "Rex" in llm.recalled[0]


async def test_mem0s_own_settings_and_many_sessions_at_once(server, tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    server.width = 256
    settings = mem0(
        infer=False, window_size=0, history_db_path="kept/history.db",
        embedder={"provider": "openai", "config": {"model": "small", "api_key": KEY, "openai_base_url": server.url}},
        vector_store={"provider": "qdrant", "config": {"path": "kept/vectors", "embedding_model_dims": 256}},
    )  # fmt: skip
    async with Agent(llm=(llm := Listener()), memory=settings) as agent:
        async with anyio.create_task_group() as tasks:
            for number in range(20):
                tasks.start_soon(partial(agent.run, f"my number is {number}", session_id=f"s{number}"))
        for number in range(20):
            await agent.run("my number", session_id=f"s{number}")
            assert llm.recalled == [f"User: my number is {number}\nAssistant: Noted."]
    assert {request["model"] for request in server.requests} == {"small"}
    assert sorted(os.listdir(tmp_path / "kept")) == ["history.db", "vectors"]


async def test_a_failure_keeps_the_recent_turns_and_hides_the_key(server, caplog):
    async with Agent(llm=(llm := Listener()), memory="mem0") as agent:
        await agent.run("first", session_id="s")
        server.failures = [(401, {"error": {"message": f"Bad key {KEY}"}})]
        await agent.run("second", session_id="s")
    assert llm.inputs == ["first", "second"]
    assert "Bad key ***" in caplog.text and KEY not in caplog.text
