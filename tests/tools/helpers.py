import json

import anyio
import psutil

from openagents import Agent, Final, ToolCall, ToolError


class Bench:
    """Calls one tool through the engine, as a model would."""

    def __init__(self, name, *, options=None, session=None, **config):
        self.name = name
        self.agent = Agent(pattern=_call, session=session, tools=[{"type": name, "config": config, **(options or {})}])

    async def __call__(self, **params):
        outcome = await self.agent.run("go", deps=ToolCall(self.name, params))
        if outcome["error"] is not None:
            raise ToolError(outcome["error"])
        return outcome["result"]

    async def outcome(self, **params):
        return (await self.agent.run("go", deps=ToolCall(self.name, params)))["outcome"]

    async def refusal(self, **params):
        outcome = await self.agent.run("go", deps=ToolCall(self.name, params))
        assert outcome["error"], f"not refused: {json.dumps(outcome['result']):.300}"
        return outcome["error"]


async def _call(context):
    yield context.deps
    yield Final({**context.tool_results[0], "outcome": context.tool_results[0].outcome})


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def jobs_running():
    return [child for child in psutil.Process().children() if any("jobs.py" in word for word in _command(child))]


def _command(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def eventually(condition):
    with anyio.fail_after(20):
        while not condition():
            await anyio.sleep(0.005)
