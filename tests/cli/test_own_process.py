"""What a process loads for one answer, and what a command changes in a process of its own."""

import gc
import json
import subprocess
import sys

import pytest

from tests.benchmarks.starting import ANSWER, COST, model_server, write_project

UNUSED = {"click", "cronsim", "httpx2", "json5", "jsonschema", "mcp", "multiprocessing", "numpy", "pygments", "rich"}
UNUSED |= {"psutil", "regex", "starlette", "trio", "yaml"}
LIST_MODULES = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))\n"
COMMAND = "from openagents.cli import main; raise SystemExit(main())"


def python(folder, code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done


def with_plugin(folder, code):
    (folder / "plugin.py").write_text(code)
    (folder / "agent.json").write_text(json.dumps({"plugins": ["plugin"], "llm": "mock"}))


@pytest.fixture
def project(tmp_path):
    with model_server() as url:
        write_project(tmp_path, url)
        yield tmp_path


@pytest.mark.real
def test_a_plain_run_is_priced_and_imports_nothing_heavy_that_it_does_not_use(project):
    done = python(project, LIST_MODULES + COMMAND, "run", "agent.json", "Hello", "--session", "s", "--json")
    result = json.loads(done.stdout)
    assert (result["output"], result["usage"]["cost"]) == (ANSWER, pytest.approx(COST))
    loaded = {*done.stderr.split()}
    assert "genai_prices" in loaded
    assert not loaded & {*UNUSED, "aiohttp", "h2", "openagents.server.app", "openagents.display.timeline"}


@pytest.mark.real
def test_a_script_imports_nothing_heavy_that_it_does_not_use_and_keeps_its_collector(project):
    state = "(gc.get_threshold(), gc.get_freeze_count(), gc.isenabled(), [*gc.callbacks])"
    script = (project / "script.py").read_text()
    done = python(project, f"{LIST_MODULES}import gc; before = {state}\n{script}\nassert before == {state}")
    assert done.stdout.strip() == ANSWER
    assert not {*done.stderr.split()} & UNUSED


@pytest.mark.real
def test_libraries_get_what_was_postponed_when_they_need_it(project):
    script = (project / "script.py").read_text()
    later = """
assert "trio" not in sys.modules and "httpcore" in sys.modules
import trio, httpx, genai_prices.update_prices as updater, httpx2
assert trio.__file__ and updater.httpx2.Client is httpx2.Client
print(trio.run(agent.run, "Hello"))
httpx.main(["--help"])
"""
    done = python(project, f"import os, sys; os.environ['OPENAGENTS_NO_SPEEDUPS'] = '1'\n{script}{later}")
    assert done.stdout.count(ANSWER) == 2 and "Usage: httpx" in done.stdout


@pytest.mark.real
@pytest.mark.parametrize(
    "leaving",
    [
        "log = open('left', 'w'); log.write('kept')",
        "Holder.log = open('left', 'w'); Holder.log.write('kept')",
        "Holder.__del__ = lambda self, open=open: open('left', 'w').write('kept'); Holder.own = Holder()",
        "import atexit; atexit.register(lambda: open('left', 'w').write('kept'))",
    ],
)
def test_what_a_plugin_leaves_open_is_written_at_the_exit(tmp_path, leaving):
    holder = "import openagents\nclass Holder:\n    def method(self): pass\nopenagents.Agent.holder = Holder"
    with_plugin(tmp_path, f"{holder}\n{leaving}")
    python(tmp_path, COMMAND, "run", "agent.json", "Hello")
    assert (tmp_path / "left").read_text() == "kept"


@pytest.mark.real
def test_a_commands_collector_runs_less_often_and_still_frees_finished_runs(tmp_path):
    plugin = """
import asyncio, gc, weakref
from openagents import Agent

class Payload:
    pass

async def main():
    agent = Agent(llm="mock")
    alive, most = weakref.WeakSet(), 0
    for _ in range(1000):
        alive.add(payload := Payload())
        await agent.run("Hello", deps=payload)
        most = max(most, len(alive))
    print("FOUND", gc.get_threshold()[0], most)

asyncio.run(main())
"""
    with_plugin(tmp_path, plugin)
    threshold, most = map(int, python(tmp_path, COMMAND, "check", "agent.json").stderr.partition("FOUND")[2].split())
    assert threshold > 2000 and most < 100


def test_a_command_that_is_called_as_a_function_leaves_the_collector_alone(cli, config):
    before = gc.get_threshold(), [*gc.callbacks]
    assert cli("run", config, "Hello").status == 0
    assert (gc.get_threshold(), gc.callbacks) == before
