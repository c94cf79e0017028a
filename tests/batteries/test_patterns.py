"""What holds for every builtin pattern, and for the mock provider under each."""

import json

import pytest
from pydantic import BaseModel

from openagents import Agent, ApprovalRequired, OutputError, Reply, tool
from openagents.builtins import INDEX
from openagents.testing import call
from tests.batteries.helpers import answer_text, assert_clean, events_of

pytestmark = pytest.mark.anyio
every_pattern = pytest.mark.parametrize("pattern", INDEX["pattern"])
several_passes = pytest.mark.parametrize("pattern", ["plan_execute", "reflexion"])


class City(BaseModel):
    name: str
    population: int


@every_pattern
@pytest.mark.parametrize(
    "names",
    [pytest.param(name, marks=[pytest.mark.real] * (name == "mem0")) for name in [*INDEX["memory"], "summary vector"]],
)
async def test_every_pattern_runs_with_every_memory(pattern, names, charges, server, tmp_path, request):
    if names == "mem0":
        request.getfixturevalue("mem0_on_loopback")
    configs = {"vector": {"api_base": server.url, "path": tmp_path / "v.db"}}
    memories = [{"type": name, "config": configs.get(name, {}), "on_error": "fail"} for name in names.split()]
    async with Agent(llm="mock", pattern=pattern, memory=memories, tools=["charge"]) as agent:
        assert await agent.run("你好", session_id="s") == "Echo: 你好 (history=0)"
        result = await agent.run_detailed("/tool charge 5", session_id="s")
        assert charges == [5]
        assert_clean(result.messages, "/tool charge 5", "receipt 1")
        assert answer_text(await events_of(agent, "again", session_id="s")) == "Echo: again (history=2)"


@every_pattern
async def test_the_mock_fills_an_output_type(pattern):
    assert await Agent(llm="mock", pattern=pattern).run("Oslo", output_type=City) == City(name="Oslo", population=0)


async def test_the_mock_reads_a_schema_as_people_write_it():
    agent = Agent(llm="mock")
    schema = {"properties": {"n": {"$ref": "#/definitions/n"}}, "required": ["n"], "definitions": {"n": {"enum": [7]}}}
    assert await agent.run("Hi", output_type=schema) == {"n": 7}
    with pytest.raises(OutputError):
        await agent.run("Hi", output_type={"enum": []})


@every_pattern
async def test_an_approved_call_runs_once(pattern, charges):
    agent = Agent(llm="mock", pattern=pattern, tools=[{"type": "charge", "approval": True}])
    with pytest.raises(ApprovalRequired) as paused:
        await agent.run("/tool charge 5", session_id="s")
    assert await agent.resume("s", {paused.value.calls[0].id: True}) == "receipt 1"
    assert charges == [5]


@every_pattern
@pytest.mark.parametrize("reason", ["length", "refusal"])
async def test_a_cut_or_refused_reply_is_no_answer_and_is_asked_for_again(pattern, reason):
    working = False

    async def model(request):
        return "Whole." if working else Reply("Half of", finish_reason=reason)

    agent = Agent(llm=model, pattern=pattern)
    with pytest.raises(OutputError) as failure:
        await agent.run("Go", session_id="s")
    assert failure.value.finish_reason == reason
    working = True
    assert await agent.resume("s") == "Whole."


@several_passes
@pytest.mark.parametrize("reports_failure", [False, True])
async def test_an_insatiable_model_ends_within_the_default_limits(pattern, reports_failure):
    @tool
    async def more() -> str:
        return "more"

    async def model(request):
        if request.output_schema:
            return json.dumps({"steps": ["again"] * 500, "passed": False, "feedback": "no"})
        rounds = next(n for n, message in enumerate(reversed(request.messages)) if message.role == "user") // 2
        if request.tools and (reports_failure or rounds < 10):
            return Reply(tool_calls=[call("more")])
        return "All I have."

    result = await Agent(llm=model, pattern=pattern, tools=["more"]).run_detailed("Go")
    assert_clean(result.messages, "Go", "All I have.")
    assert result.usage.tool_calls >= 25


@several_passes
async def test_a_model_that_only_ever_calls_tools_gets_a_clear_error(pattern, charges):
    async def model(request):
        return Reply(tool_calls=[call("broken")])

    agent = Agent(llm=model, pattern={"type": pattern, "config": {"max_tool_rounds": 2}}, tools=["broken"])
    with pytest.raises(OutputError, match="offered none"):
        await agent.run("Go")


@several_passes
async def test_a_model_that_cannot_write_json_still_answers(pattern, caplog):
    async def model(request):
        return "Plain words."

    assert await Agent(llm=model, pattern=pattern).run("Go") == "Plain words."
    assert "got no usable" in caplog.text
