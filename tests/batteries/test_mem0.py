"""The real mem0 library, with its default OpenAI clients pointed at a loopback server."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import partial

import anyio
import pytest

from openagents import Agent, ConfigError, OpenAgentsError, Runtime
from tests.batteries.helpers import KEY, Listener, ModelServer
from tests.batteries.kept import kept_memory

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
        infer=False,
        window_size=0,
        history_db_path="kept/history.db",
        embedder={"provider": "openai", "config": {"model": "small", "api_key": KEY, "openai_base_url": server.url}},
        vector_store={"provider": "qdrant", "config": {"path": "kept/vectors", "embedding_model_dims": 256}},
    )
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


@pytest.mark.parametrize("reranks", [False, True])
async def test_other_vendors_variables_send_nothing_elsewhere(reranks, server, monkeypatch):
    private = {"provider": "openai", "config": {"openai_base_url": server.url, "api_key": KEY}}
    reranker = {"provider": "llm_reranker", "config": {"llm": private}} if reranks else None
    with ModelServer() as other:
        monkeypatch.setenv("OPENROUTER_API_KEY", "sk-or-another-key")
        for name in ("OPENROUTER_API_BASE", "OPENAI_BASE_URL", "OPENAI_API_BASE"):
            monkeypatch.setenv(name, other.url)
        async with Agent(
            llm=(llm := Listener()), memory=mem0(llm=private, embedder=private, reranker=reranker)
        ) as agent:
            await agent.run("my dog is called Rex", session_id="s")
            await agent.run("a dog named what?", session_id="s")
        other.shutdown()
    assert other.requests == [] and llm.recalled == ["Has a dog named Rex"]
    assert {request["key"] for request in server.requests} == {f"Bearer {KEY}"}


@pytest.mark.parametrize("anyio_backend, filler", [("asyncio", "and "), ("trio", "然后再说")])
async def test_a_long_turn_is_stored_in_parts_that_an_embedder_takes(filler, server):
    async with Agent(llm=(llm := Listener()), memory=mem0(window_size=0)) as agent:
        await agent.run(filler * 24_990 + " my dog is called Rex", session_id="s")
        await agent.run("a dog named what?", session_id="s")
    assert llm.recalled == ["Has a dog named Rex"]
    assert max(len(text.encode()) for request in server.requests for text in request.get("input", ())) < 8192


@pytest.mark.parametrize("infer", [True, False])
async def test_a_deleted_session_is_forgotten_and_others_are_not(infer, server, tmp_path):
    async with Agent(llm=(llm := Listener()), memory=mem0(infer=infer, window_size=0)) as agent:
        for session_id in ("a b&c", "other"):
            await agent.run("my dog is called Rex", session_id=session_id)
        await agent.runtime.delete_session("a b&c")
        server.requests.clear()
        await agent.run("my dog is what?", session_id="a b&c")
        assert llm.recalled == [] and "Rex" not in json.dumps(server.requests)
        await agent.run("my dog is what?", session_id="other")
        assert "Rex" in llm.recalled[0]
        await agent.runtime.delete_session("other")
    with closing(sqlite3.connect(tmp_path / ".openagents/mem0/history.db")) as history:
        assert "Rex" not in "".join(history.iterdump())


@pytest.mark.parametrize("names_its_runs", [True, False])
async def test_some_turns_are_forgotten(names_its_runs, server, monkeypatch):
    server.facts = {"called Rex": "Has a pet dog", "called Tom": "Has a pet cat"}
    with kept_memory("mem0") as memories:
        agent = Agent(llm=(llm := Listener()), memory=mem0(window_size=0))
    async with agent:
        with monkeypatch.context() as patch:
            if not names_its_runs:  # as the first release stored them
                patch.setattr("openagents.builtins.memories.mem0._source", lambda run_id: {})
            await agent.run("my dog is called Rex", session_id="s", run_id="dog")
            await agent.run("my cat is called Tom", session_id="s", run_id="cat")
        await memories[0].forget_turns("s", ["cat"])
        for _ in range(2):  # the second would recall what mem0 drew again from the messages that it keeps
            await agent.run("Has a pet?", session_id="s")
            assert llm.recalled == ["Has a pet dog"]


async def test_its_files_are_private(tmp_path):
    async with Agent(llm="mock", memory=mem0()) as agent:
        await agent.run("my dog is called Rex", session_id="s")
    folder = tmp_path / ".openagents/mem0"
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in (folder, *folder.rglob("*"))}
    assert modes == {(True, 0o700), (False, 0o600)}
