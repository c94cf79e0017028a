"""The journal's reader tells the same story as the live run did."""

from contextlib import suppress
from dataclasses import replace

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from openagents import Agent, Final, OpenAgentsError, ProviderError, Reply, Usage, tool
from openagents.journal import RunLog
from openagents.testing import call, scripted
from tests.runs.parts import heard

JOURNALED = ("run.", "model.completed", "model.delta", "approval.", "tool.started", "tool.completed", "tool.failed")
TOOLS = ["add", "broken", "pay", "helper", "missing", "locate", "transfer_to_second", "transfer_to_third"]
DECISIONS = [False, {"result": [1], "by": "ops"}, {"error": "no"}]
APPROVALS = [True, True, {"approved": True, "params": {}, "by": "ops"}]
CALLS = st.lists(st.sampled_from(TOOLS), min_size=1, max_size=3)
ROUNDS = st.lists(CALLS | st.just("outage"), max_size=4)


async def add():
    return {"sum": 3}


async def broken():
    raise ValueError("no")


async def rewording(context):
    while (reply := await context.ask()).tool_calls:
        yield reply.tool_calls
    yield Final(reply.text + "0")


def build(rounds, helper_tool, typed, pattern):
    @tool(approval=True)
    async def pay():
        return "paid"

    def line(names):
        if names == "outage":
            return ProviderError("down")
        calls = [call(name, task="help") if name == "helper" else call(name) for name in names]
        return Reply("Working.", calls, usage=Usage(5, 2))

    class Helper:
        async def complete(self, request):
            calls = [] if request.messages[-1].role == "tool" else [call(helper_tool)]
            return Reply("helped", calls, usage=Usage(3, 1))

    answers = [Reply(text, usage=Usage(7, 1)) for text in ["seven"] * typed + ["7"]]
    tools = [add, broken, pay, {"id": "locate", "impl": add, "external": True}]
    tools.append(Agent(id="helper", llm=Helper(), tools=tools[:], handoffs=[Agent(id="aide", llm="inherit")]))
    third = Agent(id="third", llm="inherit", tools=tools)
    handoffs = [Agent(id="second", llm="inherit", tools=tools, handoffs=[third]), third]
    return Agent(llm=scripted(*map(line, rounds), *answers), tools=tools, pattern=pattern, handoffs=handoffs)


def story(events):
    return [(x.name, x.span_id, x.parent_span_id, x.agent_id, x.data) for x in events if x.name.startswith(JOURNALED)]


def listed(messages):
    """A message's sequences may be tuples or lists."""
    return [replace(each, tool_calls=[*each.tool_calls], attachments=[*each.attachments]) for each in messages]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@settings(max_examples=30)
@given(
    ROUNDS,
    st.sampled_from(["add", "broken", "pay", "locate", "transfer_to_aide"]),
    st.booleans(),
    st.sampled_from(["react", rewording]),
    st.data(),
)
def test_the_reader_gives_the_messages_usage_and_events_of_the_live_run(backend, rounds, inner, typed, pattern, data):
    async def check():
        agent, live, options = build(rounds, inner, typed, pattern), [], {"input_text": "go"}
        while True:
            async with agent.stream(session_id="s", output_type=int if typed else None, **options) as stream:
                with suppress(OpenAgentsError):
                    async for event in stream:
                        live.append(event)
            log = RunLog(await agent.runtime.records("s"))
            read = await heard(await agent.attach("s", output_type=int if typed else None))
            assert story(read) == story(live)
            assert log.usage() == live[-1].data["usage"]
            if (result := stream.result) and result.status == "completed":
                break
            calls = result.calls[: data.draw(st.integers(1, 3))] if result else []
            choices = {each.id: st.sampled_from(DECISIONS + APPROVALS * (not each.external)) for each in calls}
            options = {"decisions": data.draw(st.fixed_dictionaries(choices))}
        assert log.as_turn().output == result.output
        assert listed(log.as_turn().messages) == listed(result.messages)

    anyio.run(check, backend=backend)
