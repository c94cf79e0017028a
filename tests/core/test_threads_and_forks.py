"""Threads that cannot be stopped, and children that inherit none."""

import os
import subprocess
import sys
import threading

import anyio
import pytest

from openagents import Agent, tool


@pytest.mark.real
@pytest.mark.anyio
@pytest.mark.parametrize("at_once", [50, pytest.param(500, marks=pytest.mark.real)])
async def test_a_stuck_tool_keeps_to_its_limit_on_threads_and_holds_up_nothing_else(at_once):
    release, entered = threading.Event(), []

    @tool(timeout_ms=30, read_only=True, retries=0)
    def stuck():
        entered.append(threading.current_thread())
        release.wait()
        return "free"

    def sound():
        return "fine"

    async def flood(context):
        for _ in range(2000 // at_once):
            yield [{"type": "tool_call", "tool": "stuck", "params": {}}] * at_once
        yield {"type": "final", "content": "done"}

    class Hook:
        def after_tool(self, result):
            return result + "!"

    other = Agent(llm="mock", tools=[stuck, sound], hooks=[Hook()])
    try:
        await Agent(llm="mock", tools=[stuck], pattern=flood).run("go")
        with anyio.fail_after(20):  # on a busy machine, calls time out before they start
            while "did not run" not in await other.run("/tool stuck"):
                pass
        assert 128 <= len(entered) < 128 + 256
        assert await other.run("/tool sound") == "fine!"
    finally:
        release.set()
    with anyio.fail_after(10):
        while await other.run("/tool stuck") != "free!":
            await anyio.sleep(0.01)


FORKS = """
import faulthandler, os, sys, threading
import anyio
from openagents import Agent, Host, tool

backend, origin = sys.argv[1:]
faulthandler.dump_traceback_later(30, exit=True)
heard, codes, gate = [], [], threading.Event()

def child():
    import signal
    signal.alarm(10)
    heard.clear()
    gate.set()
    assert agent.run_sync("/tool background", session_id="other") == "3"
    assert agent.run_sync("again", session_id="s").startswith("Echo: again")
    closing = threading.Thread(target=anyio.run, args=(agent.aclose,), kwargs={"backend": backend})
    closing.start()
    closing.join()
    assert heard == ["/tool background", "again"], heard

def fork():
    if not (pid := os.fork()):
        try:
            child()
            os._exit(0)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    codes.append(os.waitpid(pid, 0)[1])

@tool(name="background")
class Background:
    def __init__(self, host: Host):
        self.host = host

    async def invoke(self):
        return await self.host.in_background(anyio.to_thread.run_sync, lambda: 3)

def from_thread():
    fork()

async def from_task():
    fork()

def hear(event):
    gate.wait()  # so that events are still queued at the fork
    heard.append(event.data["input"])

agent = Agent(llm="mock", tools=["background", from_thread, from_task])
agent.events.subscribe("run.started", hear)
assert agent.run_sync("/tool background") == "3"
anyio.run(lambda: agent.run(f"/tool {origin}", session_id="s"), backend=backend)
agent.run_sync(f"/tool {origin}", session_id="s")
fork()
gate.set()
assert agent.run_sync("/tool background", session_id="s") == "3"
assert codes == [0, 0, 0], codes
"""


@pytest.mark.real
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("origin", [pytest.param("from_thread", marks=pytest.mark.real), "from_task"])
def test_a_child_forked_during_a_run_uses_its_session_and_others_and_hears_only_its_own_events(origin, anyio_backend):
    done = subprocess.run([sys.executable, "-c", FORKS, anyio_backend, origin], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
