"""Real `serve` processes that are killed or replaced under a run."""

import json
import subprocess
import time

import httpx
import pytest

from tests.server.helpers import OPENAGENTS, events, serving

pytestmark = pytest.mark.real

PLUGINS = """
from pathlib import Path

import anyio

from openagents import Reply, ToolCall, provider

HERE = Path(__file__).parent


def pay() -> str:
    with open(HERE / "paid", "a") as file:
        file.write("x")
    return "paid"


@provider
async def slow(request):
    if request.messages[-1].text == "Version?":
        return "one"
    if request.messages[-1].role == "user":
        return Reply(tool_calls=[ToolCall("pay", {})])
    request.on_delta("text", "It is ")
    (HERE / "speaking").touch()
    while not (HERE / "gate").exists():
        await anyio.sleep(0.01)
    request.on_delta("text", "paid.")
    return "It is paid."
"""
RUN = {"input_text": "Pay", "session_id": "s", "detach": True}


def project(folder, store="sqlite"):
    (folder / "desk.py").write_text(PLUGINS)
    config = {"plugins": ["desk"], "llm": "slow", "tools": [{"impl": "desk.pay"}], "session": store}
    (folder / "agent.json").write_text(json.dumps(config))
    return folder / "agent.json"


@pytest.fixture(params=["sqlite", "postgres"])
def store(request):
    if request.param == "sqlite":
        return {"type": "sqlite", "config": {"lease_ms": 2000}}
    return {"type": "postgres", "config": {"dsn": request.getfixturevalue("postgres").new_database(), "lease_ms": 2000}}


def until(is_so):
    deadline = time.monotonic() + 30
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def kill_in_the_answer(config, **fields):
    """The event with the start of the answer, as its client last heard it."""
    with subprocess.Popen([OPENAGENTS, "serve", config, "--port", "0"], stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stderr.readline().split()[-1]
            with httpx.stream("POST", f"{url}/v1/runs", json=RUN | {"stream": True}, timeout=30) as response:
                for line in response.iter_lines():
                    fields.update([line.split(": ", 1)] if line else [])
                    if not line and fields["event"] == "model.delta":
                        process.kill()
                        return fields
        finally:
            process.kill()


def test_a_follower_ends_with_the_whole_answer_from_another_server(tmp_path, store):
    config = project(tmp_path, store)
    with serving("serve", config=config) as (_, url):
        last = kill_in_the_answer(config)
        (tmp_path / "gate").touch()
        rest = events(httpx.get(f"{url}/v1/events/s", headers={"Last-Event-ID": last["id"]}, timeout=30))
    text = json.loads(last["data"])["data"]["text"]
    assert text == "It is "
    for name, event in rest:
        text = "" if name == "model.restarted" else text + (event["data"]["text"] if name == "model.delta" else "")
    assert text == rest[-1][1]["output"] == "It is paid."
    assert (tmp_path / "paid").read_text() == "x" and "tool.started" not in dict(rest)


def test_a_server_recovers_at_its_start_with_no_follower(tmp_path):
    config = project(tmp_path)
    with serving("serve", "--grace-s", "0", config=config) as (_, url):
        httpx.post(f"{url}/v1/runs", json=RUN)
        until((tmp_path / "speaking").exists)
    (tmp_path / "gate").touch()
    with serving("serve", config=config) as (_, url):
        until(lambda: httpx.get(f"{url}/v1/sessions/s").json()["status"] == "completed")
    assert (tmp_path / "paid").read_text() == "x"


def test_a_reload_survives_a_broken_edit_and_lets_runs_finish(tmp_path):
    pytest.importorskip("watchfiles")
    config = project(tmp_path)
    with serving("serve", "--reload", config=config) as (process, url):

        def version():
            return httpx.post(f"{url}/v1/runs", json={"input_text": "Version?"}, timeout=30).json()["output"]

        assert httpx.post(f"{url}/v1/runs", json=RUN, timeout=30).status_code == 202
        (tmp_path / "desk.py").write_text("def broken(:")
        log = ""
        while "Not reloaded" not in log:
            log += (line := process.stderr.readline())
            assert line, log
        assert "desk" in log and version() == "one"
        (tmp_path / "desk.py").write_text(PLUGINS.replace('"one"', '"two"').replace('"It is paid."', '"New code."'))
        until(lambda: version() == "two")
        config.write_text(json.dumps(json.loads(config.read_text()) | {"description": "Edited."}))
        until(lambda: httpx.get(f"{url}/v1/agents", timeout=30).json()[0]["description"] == "Edited.")
        (tmp_path / "gate").touch()
        assert events(httpx.get(f"{url}/v1/events/s", timeout=30))[-1][1]["output"] == "It is paid."
    assert (tmp_path / "paid").read_text() == "x"
