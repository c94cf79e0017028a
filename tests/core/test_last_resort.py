"""The user gets the real answer, from whichever model is there to give it."""

import json
import socket
import subprocess
import sys

import pytest
import trio
import trio.testing

from openagents import Agent

PATTERN = """
from openagents import Final

async def revise(context):
    await context.ask()
    yield Final("The answer.")
"""


def test_a_silent_server_leaves_time_for_the_fallback_with_the_default_limits():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/v1"
        llm = {"provider": "openai_compatible", "model": "m", "api_base": url, "fallbacks": [{"provider": "mock"}]}

        clock = trio.testing.MockClock()

        async def keep_silent():
            connection, _ = await trio.to_thread.run_sync(silent.accept, abandon_on_cancel=True)
            with connection:
                clock.autojump_threshold = 0.1  # only now, or it would leap over the start-up's threads
                await trio.sleep_forever()

        async def run():
            async with Agent(llm=llm) as agent, trio.open_nursery() as tasks:
                tasks.start_soon(keep_silent)
                answer = await agent.run("hi")
                tasks.cancel_scope.cancel()
            return answer, trio.current_time()

        answer, seconds = trio.run(run, clock=clock)
    assert answer.startswith("Echo: hi")
    assert seconds >= 300


@pytest.mark.real
def test_the_command_prints_the_answer_and_not_only_the_draft(tmp_path):
    (tmp_path / "revising.py").write_text(PATTERN)
    agent = {"id": "a", "llm": {"provider": "mock"}, "pattern": {"impl": "revising:revise"}}
    (config := tmp_path / "agent.json").write_text(json.dumps({"agents": [agent]}))
    done = subprocess.run([sys.executable, "-m", "openagents", "run", config, "hi"], capture_output=True, text=True)
    assert done.stdout.rstrip().endswith("The answer."), done.stderr
