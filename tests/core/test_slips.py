"""Slips that a developer makes around guards, which must not leave them open."""

import pytest

from openagents import Agent, ConfigError, Tool, tool, toolset
from openagents.testing import call, scripted

pytestmark = pytest.mark.anyio


async def test_an_override_of_a_gated_method_is_gated():
    class Shop:
        @tool(approval=True)
        def refund(self, amount: int) -> str:
            return "refunded"

    class LoggingShop(Shop):
        def refund(self, amount: int) -> str:
            return super().refund(amount)

    assert (await Agent(llm="mock", tools=[toolset(LoggingShop())]).run_detailed("/tool refund 5")).status == "paused"


@pytest.mark.parametrize("slip", ["after_tools", "after_tool_call", "before_request", "on_error", "beforeTool"])
def test_a_misspelt_hook_point_beside_a_real_one_is_an_error(slip):
    class Mask:
        def after_model(self, reply): ...
        def summarize(self): ...

    Agent(llm="mock", hooks=[Mask])
    setattr(Mask, slip, lambda self, result: None)
    with pytest.raises(ConfigError, match=f"{slip}, which would never be called"):
        Agent(llm="mock", hooks=[Mask])


@pytest.mark.parametrize("command", ["rm a", ["rm", "a"]])
async def test_a_workspace_predicate_sees_one_form_of_command(tmp_path, command):
    (tmp_path / "a").touch()
    workspace = {"type": "workspace", "config": {"root": tmp_path}, "approval": lambda command: "rm " in command}
    paused = await Agent(llm=scripted(call("execute_command", command=command)), tools=[workspace]).run_detailed("go")
    assert paused.calls[0].params["command"] == "rm a" and (tmp_path / "a").exists()


async def test_a_ready_tool_may_be_listed_as_it_is():
    async def shout(params, context):
        return params["text"].upper()

    ready = Tool("shout", "Shout.", {"type": "object", "properties": {"text": {"type": "string"}}}, shout)
    assert await Agent(llm="mock", tools=[ready]).run("/tool shout hi") == "HI"


async def test_a_plans_guidance_does_not_reach_the_agent_that_takes_over():
    model = scripted("done")
    planner = scripted('{"steps": ["Hand over"]}', call("transfer_to_billing"))
    await Agent(llm=planner, pattern="plan_execute", handoffs=[Agent(id="billing", llm=model)]).run("go")
    assert [message.text for message in model.requests[0].messages if message.role == "user"] == ["go"]
