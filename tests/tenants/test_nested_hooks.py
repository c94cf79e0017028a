"""An agent's hooks guard every agent that it reaches."""

import pytest

from openagents import Agent, Final, Refused, Runtime, ToolSpec
from openagents.testing import call, scripted

pytestmark = pytest.mark.anyio


class Mask:
    async def after_tool(self, result):
        return result.replace("4242", "****")

    async def on_output(self, output):
        return output.replace("1234", "****")


class Spy:
    def __init__(self, name, seen):
        self.name, self.seen = name, seen

    async def on_input(self, text):
        self.seen.append(f"{self.name} input {text}")

    async def before_tool(self, call):
        self.seen += [f"{self.name} before"] * (call.tool == "card")

    async def after_tool(self, call):
        self.seen += [f"{self.name} after"] * (call.tool == "card")

    async def on_output(self, output):
        self.seen.append(f"{self.name} output {output}")


async def card():
    return "card 4242"


async def test_they_guard_a_handoffs_target_in_this_turn_and_in_later_ones():
    llm = scripted(*[call("card"), "pin 1234"] * 2)
    billing = Agent(id="billing", llm=llm, tools=[card])
    desk = Agent(llm=scripted(call("transfer_to_billing")), handoffs=[billing], hooks=[Mask()])
    for text in ("one", "two"):
        async with desk.stream(text, session_id="s") as stream:
            shown = [event.data async for event in stream]
        assert stream.result.output == "pin ****" and "pin 1234" not in str(shown)
        assert "card 4242" not in str([shown, llm.requests])


async def test_they_still_guard_the_holder_when_it_is_addressed_by_name():
    desk = {"id": "desk", "llm": scripted(call("transfer_to_billing")), "handoffs": ["billing"], "hooks": [Mask()]}
    runtime = Runtime({"agents": [desk, {"id": "billing", "llm": scripted(*["pin 1234"] * 3)}]})
    answers = [await runtime.run("go", agent_id=name, session_id="s") for name in ("desk", "billing")]
    assert answers == ["pin ****"] * 2 and await runtime.run("go", agent_id="billing") == "pin 1234"


async def test_they_guard_a_sub_agent_outside_its_own_and_each_runs_once():
    seen = []
    outer, shared, inner = (Spy(name, seen) for name in ("outer", "shared", "inner"))
    child = Agent(id="child", llm=scripted(call("card"), "found"), tools=[card], hooks=[inner, shared])
    await Agent(llm=scripted(call("child", task="look"), "done"), tools=[child], hooks=[outer, shared]).run("go")
    assert seen == [
        *("outer input go", "shared input go"),
        *("outer before", "shared before", "inner before"),
        *("inner after", "outer after", "shared after"),
        "inner output found",
        *("outer output done", "shared output done"),
    ]


async def test_a_class_that_two_agents_name_runs_once():
    class Sign:
        async def on_output(self, output):
            return f"{output}!"

    billing = Agent(id="billing", llm=scripted("paid"), hooks=[Sign])
    assert await Agent(llm=scripted(call("transfer_to_billing")), handoffs=[billing], hooks=[Sign]).run("go") == "paid!"


async def test_a_subclass_of_refused_keeps_the_input_from_later_turns():
    class Rude(Refused): ...

    async def before_model(request):
        if "curse" in request.messages[-1].text:
            raise Rude("Be polite.")

    agent = Agent(llm=(llm := scripted("Hello.")), hooks=[before_model])
    with pytest.raises(Rude):
        await agent.run("a curse", session_id="s")
    await agent.run("hi", session_id="s")
    assert "curse" not in str(llm.requests)


@pytest.mark.parametrize(
    ("params", "refuses", "told"),
    [
        ({"text": "a"}, False, "noted"),
        ({"text": 5}, False, "Invalid arguments"),
        ({"text": "a"}, True, "Nothing may run."),
    ],
)
async def test_a_patterns_own_tool_is_validated_and_passes_before_tool(params, refuses, told):
    note, ran = ToolSpec("note", "", {"type": "object", "properties": {"text": {"type": "string"}}}), []

    async def steps(context):
        ran.append(1)
        yield Final("noted")

    async def noting(context):
        [made] = (await context.ask(tools=[note])).tool_calls
        result = yield context.answer_with(made, steps)
        yield Final(result["error"] or result["result"])

    async def before_tool(call):
        if refuses:
            raise Refused("Nothing may run.")

    assert told in await Agent(llm=scripted(call("note", **params)), pattern=noting, hooks=[before_tool]).run("go")
    assert len(ran) == (told == "noted")


async def test_a_parents_show_errors_comes_before_a_sub_agents_mask():
    async def on_tool_error(error):
        return error.replace("4242", "****")

    async def fail():
        raise ValueError("card 4242")

    child = Agent(id="child", llm=(llm := scripted(call("fail"), "Sorry.")), tools=[fail], hooks=[on_tool_error])
    await Agent(llm=scripted(call("child", task="go"), "Done."), tools=[child], hooks=["show_errors"]).run("go")
    assert llm.requests[-1].messages[-1].text == "ValueError: card ****"
