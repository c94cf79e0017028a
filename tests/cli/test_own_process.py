"""What a process loads for one answer, and what a command changes in a process of its own."""

import gc
import json
import subprocess
import sys

import pytest

from tests.benchmarks.starting import ANSWER, COST, model_server, write_project

OF_LIBRARIES = {"click", "httpx2", "pygments", "rich", "trio"}  # httpx, httpcore and genai-prices import them
UNUSED = {"cronsim", "jsonschema", "mcp", "multiprocessing", "numpy", "psutil", "regex", "starlette", "yaml"}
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
    assert not loaded & {
        *UNUSED,
        *OF_LIBRARIES,
        "aiohttp",
        "h2",
        "openagents.server.app",
        "openagents.display.timeline",
    }


@pytest.mark.real
def test_a_script_imports_nothing_heavy_for_us_and_keeps_its_collector_and_its_libraries(project):
    state = "(gc.get_threshold(), gc.get_freeze_count(), gc.isenabled(), [*gc.callbacks])"
    script = (project / "script.py").read_text()
    check = f"""
assert before == {state}
import click, httpx, httpx2, genai_prices.update_prices as updater
assert isinstance(httpx.main, click.Command) and updater.httpx2 is httpx2
"""
    done = python(project, f"{LIST_MODULES}import gc; before = {state}\n{script}{check}")
    assert done.stdout.strip() == ANSWER
    assert not {*done.stderr.split()} & UNUSED


@pytest.mark.real
def test_a_plugin_gets_what_was_postponed_when_it_needs_it(project):
    script = (project / "script.py").read_text()
    plugin = f"""
import sys
assert "trio" not in sys.modules and "httpcore" in sys.modules
{script}
import contextlib, trio, httpcore, httpx, genai_prices.update_prices as updater, httpx2
assert trio.__file__ and updater.httpx2.Client is httpx2.Client
print(trio.run(agent.run, "Hello"))
assert httpcore.HTTP2Connection(httpcore.Origin(b"http", b"localhost", 80), httpcore.MockStream([])).is_idle()
with contextlib.suppress(SystemExit):
    httpx.main(["--help"])
"""
    with_plugin(project, plugin)
    done = python(project, COMMAND, "run", "agent.json", "Hi")
    printed = done.stdout + done.stderr
    assert printed.count(ANSWER) == 2 and "Usage: httpx" in printed


@pytest.mark.real
@pytest.mark.parametrize(
    "leaving",
    [
        "log = open('left', 'w'); log.write('kept')",
        "Holder.log = open('left', 'w'); Holder.log.write('kept')",
        "Holder.__del__ = lambda self, open=open: open('left', 'w').write('kept'); Holder.own = Holder()",
        "Holder.closed = True; Holder.__del__ = lambda _, open=open: open('left', 'w').write('kept'); own = Holder()",
        "import atexit; atexit.register(lambda: open('left', 'w').write('kept'))",
    ],
)
def test_what_a_plugin_leaves_open_is_written_at_the_exit(tmp_path, leaving):
    holder = "import openagents\nclass Holder:\n    def method(self): pass\nopenagents.Agent.holder = Holder"
    with_plugin(tmp_path, f"{holder}\n{leaving}")
    python(tmp_path, COMMAND, "run", "agent.json", "Hello")
    assert (tmp_path / "left").read_text() == "kept"


@pytest.mark.real
@pytest.mark.parametrize(("plugin", "is_spared"), [("", True), ("import regex", False)])
def test_the_last_collections_are_spared_only_where_no_compiled_library_could_need_them(tmp_path, plugin, is_spared):
    with_plugin(tmp_path, plugin)
    tell = "import atexit, gc; atexit.register(lambda: print(gc.get_freeze_count() > 0))\n"
    assert python(tmp_path, tell + COMMAND, "run", "agent.json", "Hello").stdout.split()[-1] == str(is_spared)


@pytest.mark.real
def test_a_commands_collector_runs_less_often_and_still_frees_finished_runs(tmp_path):
    plugin = """
import asyncio, gc, weakref
from openagents import Agent

class Payload:
    pass

async def main():
    agent = Agent(llm="mock", tools=[Agent(id="helper", llm="mock")])  # such a run is left to the collector
    alive, most = weakref.WeakSet(), 0
    for _ in range(300):
        alive.add(payload := Payload())
        await agent.run("/tool helper Hello", deps=payload)
        most = max(most, len(alive))
    print("FOUND", gc.get_threshold()[0], most)

asyncio.run(main())
"""
    with_plugin(tmp_path, plugin)
    threshold, most = map(int, python(tmp_path, COMMAND, "check", "agent.json").stderr.partition("FOUND")[2].split())
    assert threshold > 2000 and 2 < most < 100


def test_a_command_that_is_called_as_a_function_leaves_the_collector_alone(cli, config):
    before = gc.get_threshold(), [*gc.callbacks]
    assert cli("run", config, "Hello").status == 0
    assert (gc.get_threshold(), gc.callbacks) == before
