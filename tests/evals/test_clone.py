import ast
from pathlib import Path

import pytest

from openagents import Agent, evals
from openagents.testing import call, scripted

pytestmark = pytest.mark.anyio


async def test_a_clone_has_its_own_sessions_and_leaves_the_original_open():
    agent = Agent(llm="mock", tools=[Agent(id="inner", llm="mock")])
    async with agent.runtime.clone("in_memory") as clone:
        await clone.run("hi", session_id="s")
        assert len(await clone.sessions()) == 1 and await agent.runtime.sessions() == []
    assert "there" in await agent.run("/tool inner there")


async def test_without_side_effects_no_tool_runs_even_in_a_target_that_two_agents_share():
    done = []

    def refund() -> None:
        done.append(1)

    billing = Agent(id="billing", llm=scripted(call("refund"), "still open"), tools=[refund])
    sales = Agent(id="sales", llm="mock", handoffs=[billing])
    triage = Agent(llm=scripted(call("transfer_to_billing")), handoffs=[sales, billing])
    async with triage.runtime.clone("in_memory", side_effects=False) as clone:
        [waiting] = (await clone.run_detailed("hi", session_id="s")).calls
    assert waiting.tool == "refund" and waiting.external and done == []
    assert await billing.run("hi") == "still open"


def test_evals_use_no_private_attribute_of_another_object():
    private = [
        f"{path.name}: {ast.unparse(node)}"
        for path in Path(evals.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__")
        if ast.unparse(node.value) not in ("self", "super()")
    ]
    assert private == []
