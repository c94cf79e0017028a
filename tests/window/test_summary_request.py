"""The request of the memory `summary` continues the conversation, unless its answer would miss something."""

import re

import pytest

from openagents import Agent, ConfigError, Final, ProviderError, Reply
from openagents.testing import call, scripted
from tests.batteries.helpers import shown
from tests.batteries.test_window_and_summary import numbers, sized, summary
from tests.window.test_compaction import noting, turns
from tests.window.vendor import Vendor, extends, read

pytestmark = pytest.mark.anyio


def summaries(vendor):
    return [index for index, body in enumerate(vendor.accepted) if "your summary" in str(body["messages"][-1])]


@pytest.mark.parametrize("api", ["chat", "messages"])
async def test_it_is_the_last_request_with_the_answer_and_a_prompt(api):
    vendor = Vendor(api, rules=("roles",))
    async with vendor.agent(memory=[summary(1500), noting], instructions="Hi.") as agent:
        await turns(agent, vendor, 10)
    assert len(summaries(vendor)) == 2 and not vendor.refused
    for index in summaries(vendor):
        before, asked, after = vendor.accepted[index - 1 : index + 2]
        assert extends(before, asked) and len(asked["messages"]) == len(before["messages"]) + 2
        assert {**asked, "messages": None} == {**before, "messages": None}
        assert "message " not in str(asked["messages"][-1]) and f"SUMMARY {index + 1}" in str(after)


@pytest.mark.parametrize(("max_tokens", "kept"), [(2000, 2), (4000, 4), (8000, 4), (16_000, 7)])
async def test_a_larger_budget_keeps_a_smaller_share(max_tokens, kept):
    requests = []

    def model(request):
        requests.append(request)
        return "**Summary**: turns."

    agent = Agent(llm=model, memory=summary(max_tokens))
    count = max_tokens // 450 + 2
    for number in range(count):
        await agent.run(sized(number, 450), session_id="s")
    assert len(requests) == count + 1
    inputs = [message.text for message in requests[-1].messages if message.role == "user"]
    assert numbers(inputs) == [*range(count - 1 - kept, count)]


@pytest.mark.parametrize(
    "reply",
    [
        "I can only help with banking.",
        call("pay"),
        Reply("Summary: cut", finish_reason="length"),
        ProviderError("Too long.", context_overflow=True),
    ],
)
async def test_what_is_no_summary_gives_way_to_a_transcript(reply):
    def pay():
        raise AssertionError("a summary runs no tool")

    llm = scripted("ok", reply, "They said turn-0.", "Done.")
    agent = Agent(llm=llm, tools=[pay], instructions="Only banking.", memory=summary(10, on_error="fail"))
    await agent.run(sized(0), session_id="s")
    result = await agent.run_detailed("next", session_id="s")
    assert (result.output, result.usage.tool_calls) == ("Done.", 0)
    transcript, last = llm.requests[2:]
    assert "turn-0" in shown(transcript) and "banking" not in shown(transcript) and not transcript.tools
    assert "They said turn-0." in shown(last)


@pytest.mark.parametrize("window", [3000, None])
async def test_what_the_window_has_cut_is_still_summarized(window):
    vendor = Vendor(window=3000)
    async with vendor.agent(memory=summary(4200, on_error="fail"), llm={"context_window": window}) as agent:
        await turns(agent, vendor, 8, [1800])
    asked = "".join(str(vendor.accepted[index]) for index in summaries(vendor))
    assert re.findall(r"message (\d)\.", asked) == [*"0123"]
    assert asked.count(read(1800)) == 4 and "cleared" not in asked


@pytest.mark.parametrize("options", [{}, {"messages": "Why?", "keep": True}, {"messages": []}])
async def test_an_ask_of_the_history_is_a_side_question(options):
    async def pattern(context):
        return Final((await context.ask(of_history=True, **options)).text)

    with pytest.raises(ConfigError, match="Give its prompt as a string"):
        await Agent(llm="mock", pattern=pattern).run("go")


@pytest.mark.parametrize("first", ["I will not.", ProviderError("Too long.", context_overflow=True)])
async def test_a_resume_goes_on_with_the_transcript(first):
    llm = scripted("ok", first, ProviderError("Down."), "They said turn-0.", "Done.")
    agent = Agent(llm=llm, memory=summary(10, on_error="fail"))
    await agent.run(sized(0), session_id="s")
    with pytest.raises(ProviderError, match="Down"):
        await agent.run("next", session_id="s")
    assert await agent.resume("s") == "Done."
    assert llm.requests[3].messages == llm.requests[2].messages and "They said turn-0." in shown(llm.requests[4])
