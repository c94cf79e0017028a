"""The example package, built and installed, and then found by its entry points."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from openagents import Reply, Runtime, StoreError, Usage, registry
from openagents.testing import check_memory

pytestmark = [pytest.mark.real, pytest.mark.anyio]
EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin_package"
KEY = "5e" * 64


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    target = tmp_path_factory.mktemp("site")
    uv = shutil.which("uv") or pytest.skip("uv is not on PATH")
    install = [uv, "pip", "install", "-q", "--python", sys.executable, "--no-deps", "--reinstall", "--target", target]
    subprocess.run([*install, EXAMPLE], check=True)
    return target


@pytest.fixture
def desk(installed, tmp_path, monkeypatch):
    """The example's config. This process has read its entry points already, so it names the modules."""
    monkeypatch.syspath_prepend(installed)
    config = json.loads((EXAMPLE / "desk.json").read_text())
    config["plugins"] = [f"desk_plugins.{name}" for name in ("cache", "router", "notes", "store")]
    config["session"]["config"] = {"path": tmp_path / "desk.db", "key": KEY}
    return config


def test_a_config_names_its_plugins_and_imports_nothing(installed, tmp_path):
    config = shutil.copy(EXAMPLE / "desk.json", tmp_path)
    paths = os.pathsep.join([str(installed), *sys.path])
    command = [sys.executable, "-m", "openagents", "run", config, "/tool take_note Likes tea", "--session", "ada"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths, "SESSION_KEY": KEY}, capture_output=True)
    assert (done.returncode, done.stdout.strip()) == (0, b"Noted."), done.stderr
    stored = b"".join(file.read_bytes() for file in (tmp_path / ".openagents").glob("desk.db*") if file.is_file())
    assert b"ada" in stored and b"Likes tea" not in stored


async def test_each_reply_costs_what_its_model_charges_and_a_cached_one_nothing(desk):
    def model(request):
        return Reply("ok", usage=Usage(input_tokens=1))

    desk["llm"] = {"provider": model, "prices": {"input": 10e6}}
    desk["hooks"][1]["config"]["cheap"] = {"provider": model, "prices": {"input": 1e6}}
    async with Runtime.from_config(desk) as runtime:
        short, again, other_tenant, long = [
            (await runtime.run_detailed(text, metadata={"tenant": tenant})).usage
            for text, tenant in [("hi", "acme"), ("hi", "acme"), ("hi", "zen"), ("a long question " * 9, "acme")]
        ]
    assert [usage.cost for usage in (short, again, other_tenant, long)] == [1, 0, 1, 10]


async def test_its_compaction_keeps_what_is_pinned_and_its_store_encrypts_the_choice(desk, tmp_path):
    requests = []

    def model(request):
        requests.append("".join(message.text for message in request.messages))
        return "ok"

    desk["llm"] = {"provider": model, "context_window": 2000}
    for text in ["Remember that I am allergic to nuts, whatever I order.", *(f"{n}. " + "x" * 1500 for n in range(9))]:
        async with Runtime.from_config(desk) as runtime:
            await runtime.run(text, session_id="s")
    assert all("allergic" in sent and len(sent) < 8000 for sent in requests)
    assert "0. x" not in requests[-1] and "8. x" in requests[-1]
    assert b"allergic" not in b"".join(file.read_bytes() for file in tmp_path.glob("desk.db*") if file.is_file())


async def test_another_runtime_lists_and_decides_a_call_of_the_memory(desk):
    async with Runtime.from_config(desk) as one, Runtime.from_config(desk) as other:
        await one.run("/tool take_note Likes tea", session_id="s", metadata={"tenant": "acme"})
        await one.run_detailed("/tool forget_notes", session_id="s")
        [info] = await other.sessions(status="paused", where={"tenant": "acme"})
        assert await other.resume("s", {info.calls[0].id: True}) == "Deleted 1."


async def test_another_runtime_stops_a_run(desk):
    started = anyio.Event()

    async def wait() -> None:
        started.set()
        await anyio.sleep_forever()

    async with Runtime.from_config(desk | {"tools": [wait]}) as one, Runtime.from_config(desk) as other:
        await one.start("/tool wait", session_id="s")
        await started.wait()
        with anyio.fail_after(30):
            assert await (await other.attach("s")).stop(grace_s=0)


def test_its_memory_keeps_the_laws(desk):
    Runtime.from_config(desk)
    check_memory(registry.get("memory", "notes").target, max_examples=3)


async def test_a_plain_store_says_that_a_session_is_encrypted(desk):
    async with Runtime.from_config(desk) as runtime:
        await runtime.run("hi", session_id="s")
    plain = {"type": "sqlite", "config": {"path": desk["session"]["config"]["path"]}}
    async with Runtime.from_config({"llm": "mock", "session": plain}) as runtime:
        with pytest.raises(StoreError, match="is encrypted"):
            await runtime.run("hi", session_id="s")
