"""The agent behind tests/fixtures/steered-v2.db, and the command that wrote it.

`python -m tests.runs.stored FILE` writes a new one. Once a format is released, its fixture never changes.
"""

import shutil
import sys
from pathlib import Path

import anyio

from openagents import Agent
from openagents.testing import call, scripted
from tests.runs.parts import Gate, during


async def pay(context):
    context.state["paid"] = context.state.get("paid", 0) + 1
    return context.state["paid"]


def build(path, llm, gate):
    return Agent(llm=llm, tools=[pay, gate], session={"type": "sqlite", "config": {"path": path}})


async def write(path):
    async def hanging(request):
        await anyio.sleep_forever()

    async def working(request):
        return await (hanging if len(request.messages) > 1 else scripted(call("work")).complete)(request)

    async with build(path, scripted(call("pay"), "One.", call("pay"), "Two."), Gate()) as agent:
        for name in ("one", "two"):
            await agent.run(name, session_id="rewound", run_id=name)
        await agent.runtime.rewind("rewound", turn=1)
    agent = build(path, working, gate := Gate())
    run = await agent.start("go", session_id="steered")
    await during(gate, lambda: run.steer("Use euros."), 0.3)
    await agent.aclose(0)
    agent = build(path, hanging, gate)
    await agent.runtime.recover()
    await agent.aclose(0)
    shutil.rmtree(f"{path}-seats")


if __name__ == "__main__":
    Path(sys.argv[1]).unlink(missing_ok=True)
    anyio.run(write, sys.argv[1])
