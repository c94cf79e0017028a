"""The agent behind tests/fixtures/repeated-steps-v1.db, which the first release wrote by running this file."""

import json
import sys
from contextlib import suppress

from openagents import Agent, ApprovalRequired, ProviderError, tool
from openagents.testing import call, scripted

REFUND = call("refund", order=7)
UP_TO_THE_REPEAT = [json.dumps({"steps": ["Refund", "Confirm", "Check"]}), REFUND, "Refunded.", REFUND]


def build(path, replies, refunds, *, gated):
    @tool(approval=gated)
    async def refund(order: int) -> str:
        refunds.append(order)
        return f"refund {len(refunds)}"

    session = {"type": "sqlite", "config": {"path": path}}
    return Agent(llm=scripted(*replies), pattern="plan_execute", tools=[refund], session=session)


async def write(path):
    async with build(path, [*UP_TO_THE_REPEAT, ProviderError("down")], [], gated=False) as agent:
        with suppress(ProviderError):
            await agent.run("Refund order 7", session_id="cut off")
    async with build(path, UP_TO_THE_REPEAT, [], gated=True) as agent:
        try:
            await agent.run("Refund order 7", session_id="paused")
        except ApprovalRequired as paused:
            with suppress(ApprovalRequired):
                await agent.resume("paused", {paused.calls[0].id: True})


if __name__ == "__main__":
    import anyio

    anyio.run(write, sys.argv[1])
