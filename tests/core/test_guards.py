"""Hooks, budgets and typed output."""

from dataclasses import replace
from datetime import date
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel

from openagents import Agent, ConfigError, Final, LimitExceeded, OutputError, Refused, Reply, Usage
from openagents.testing import call, scripted

pytestmark = pytest.mark.anyio


class City(BaseModel):
    name: str
    founded: date


async def echo(text: str):
    return text


async def test_each_hook_can_rewrite():
    class Marks:
        def before_model(self, request):
            request.messages[0].text += " 1"

        async def after_model(self, reply, context):
            return replace(reply, text=reply.text + " 4")

        def before_tool(self, call):
            call.params["text"] += " 2"

        def after_tool(self, result):
            return result + " 3"

        def on_output(self, output):
            return output + " 5"

    llm = scripted(call("echo", text="t"), "a")
    async with Agent(llm=llm, tools=[echo], hooks=[Marks]).stream("q") as events:
        assert [event.data["text"] async for event in events if event.name == "model.delta"] == ["a 4 5"]
    assert [message.text for message in llm.requests[1].messages] == ["q 1", " 4", "t 2 3"]
    assert events.result.output == events.result.messages[-1].text == "a 4 5"


async def test_a_refused_call_goes_to_the_model_and_a_refused_input_is_forgotten():
    class Guard:
        def before_model(self, request):
            if any("poison" in message.text for message in request.messages):
                raise Refused("Not that.")

        def before_tool(self, call):
            raise Refused("No tools today.")

    agent = Agent(llm="mock", tools=[echo], hooks=[Guard])
    with pytest.raises(Refused):
        await agent.run("poison", session_id="s")
    assert await agent.run("/tool echo hi", session_id="s") == "No tools today."


def test_a_hooks_parameters_are_checked_at_load():
    def on_output(answer): ...

    with pytest.raises(ConfigError, match='no argument "answer"'):
        Agent(hooks=[on_output])


@pytest.mark.parametrize("budget", [{"max_total_tokens": 250}, {"max_tool_calls": 2}, {"max_cost": 0.0005}])
async def test_budgets_raise_with_the_usage_and_leave_history_valid(budget):
    model = scripted(*[Reply(tool_calls=[call("echo", text="x")], usage=Usage(80, 20))] * 3, "ok")
    agent = Agent(llm={"provider": model, "prices": {"input": 1, "output": 6}}, tools=[echo], runtime=budget)
    with pytest.raises(LimitExceeded, match=next(iter(budget))) as raised:
        await agent.run("go", session_id="s")
    usage = raised.value.usage
    assert (usage.total_tokens, usage.tool_calls, usage.cost) == (300, 2, pytest.approx(0.0006))
    await agent.run("again", session_id="s")
    assert [m.is_error for m in model.requests[-1].messages if m.role == "tool"] == [False, False, True]


@pytest.mark.parametrize(
    ("wanted", "text", "expected"),
    [
        (City, '```json\n{"name": "Rome", "founded": "2000-01-02"}\n```', City(name="Rome", founded=date(2000, 1, 2))),
        (list[int], '{"value": [1]}', [1]),
        (list[int], "<think>hm</think> [1]", [1]),
        (Literal["yes", "no"], "yes", "yes"),
        ({"type": "array", "maxItems": 1}, "[2]", [2]),
    ],
)
async def test_typed_output_also_from_a_finished_run(wanted, text, expected):
    agent = Agent(llm=scripted(text))
    for _ in range(2):
        assert await agent.run("go", output_type=wanted, session_id="s", run_id="r") == expected


async def test_invalid_output_goes_back_a_bounded_number_of_times():
    schema = {"type": "object", "required": ["name"]}
    llm = scripted("{}", '{"name": 1}', *["no"] * 3)
    agent = Agent(llm=llm, output_schema=schema, tools=[echo])
    assert await agent.run("go") == {"name": 1}
    assert "'name' is a required" in llm.requests[1].messages[-1].text
    with pytest.raises(OutputError, match="output_retries"):
        await agent.run("go")
    assert len(llm.requests) == 5


async def test_an_output_is_validated_once():
    class Price(BaseModel):
        cents: Annotated[int, AfterValidator(lambda euros: euros * 100)]

    agent = Agent(llm=scripted('{"cents": 1}'))
    for _ in range(2):
        assert (await agent.run("go", output_type=Price, session_id="s", run_id="r")).cents == 100
    assert (await Agent(pattern=lambda context: Final(Price(cents=1))).run("go", output_type=Price)).cents == 100


async def test_a_patterns_own_answer_is_validated():
    assert await Agent(pattern=lambda context: Final(["1"])).run("go", output_type=list[int]) == [1]
    with pytest.raises(OutputError, match="founded"):
        await Agent(pattern=lambda context: Final({"name": "x"})).run("go", output_type=City)


@pytest.mark.parametrize("reason", ["length", "refusal"])
async def test_an_incomplete_reply_is_no_answer_and_resuming_asks_again(reason):
    agent = Agent(llm=scripted(Reply("half", [call("echo", text="x")], reason), "whole"), tools=[echo])
    with pytest.raises(OutputError) as raised:
        await agent.run("go", session_id="s")
    assert (raised.value.text, raised.value.finish_reason) == ("half", reason)
    result = await agent.run_detailed(session_id="s")
    assert (result.output, result.usage.tool_calls) == ("whole", 0)
