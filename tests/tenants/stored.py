"""The agents behind tests/fixtures/handed-off-v2.db. `python -m tests.tenants.stored FILE` writes a new one."""

import shutil
import sys
from pathlib import Path

import anyio

from openagents import Agent, ToolSpec
from openagents.testing import call, scripted


async def refund(cents: int):
    return f"refunded {cents}"


def build(path, *lines):
    billing = Agent(id="billing", llm="inherit", tools=[{"impl": refund, "approval": True}, "ask_user"])
    store = {"type": "sqlite", "config": {"path": path}}
    return Agent(id="triage", llm=scripted(*lines), handoffs=[billing], session=store)


async def write(path):
    calls = [call("refund", cents=900), call("ask_user", question="Why?"), call("locate")]
    options = {"tools": [ToolSpec("locate", "", {})], "limits": {"max_steps": 9}, "metadata": {"tenant": "acme"}}
    async with build(path, call("transfer_to_billing"), calls) as agent:
        edited, asked, _ = (await agent.run_detailed("go", session_id="s", **options)).calls
        edit = {"approved": True, "params": {"cents": 5}, "by": "ops"}
        await agent.run_detailed(session_id="s", decisions={edited.id: edit, asked.id: {"result": "太贵"}})
    shutil.rmtree(f"{path}-seats", ignore_errors=True)


if __name__ == "__main__":
    Path(sys.argv[1]).unlink(missing_ok=True)
    anyio.run(write, sys.argv[1])
