"""The request of the memory `summary` continues the conversation, unless its answer would miss something."""

import re

import pytest

from openagents import Agent, ConfigError, Final, ProviderError, Reply, Usage
from openagents.testing import call, scripted
from tests.batteries.helpers import shown
from tests.batteries.test_window_and_summary import numbers, sized, summary
from tests.window.test_compaction import noting, turns
from tests.window.vendor import Vendor, extends, read

pytestmark = pytest.mark.anyio

LONG = "They said turn-0. " * 25
OVERFLOW = ProviderError("Too long.", context_overflow=True)


def pay():
    raise AssertionError("a summary runs no tool")


def banker(llm, **options):
    return Agent(llm=llm, tools=[pay], instructions="Only banking.", memory=summary(1100, on_error="fail"), **options)


async def overfill(agent):
    """A turn that the next has to summarize."""
    await agent.run(sized(0, 1450), session_id="s")


def summaries(vendor):
    return [index for index, body in enumerate(vendor.accepted) if "your summary" in str(body["messages"][-1])]


@pytest.mark.parametrize("api", ["chat", "messages"])
async def test_it_is_the_last_request_with_the_answer_and_a_prompt(api):
    vendor = Vendor(api, rules=("roles",))
    async with vendor.agent(memory=[summary(1500), noting], instructions="Hi.") as agent:
        await turns(agent, vendor, 10)
    assert len(summaries(vendor)) == 2 and not vendor.refused
    for index in summaries(vendor):
        before, asked, _, after = vendor.accepted[index - 1 : index + 3]
        assert extends(before, asked) and len(asked["messages"]) == len(before["messages"]) + 2
        assert {**asked, "messages": None} == {**before, "messages": None}
        assert "message " not in str(asked["messages"][-1]) and f"SUMMARY {index + 1}" in str(after)


@pytest.mark.parametrize(("max_tokens", "kept"), [(2000, 2), (4000, 4), (8000, 4), (16_000, 7)])
async def test_a_larger_budget_keeps_a_smaller_share(max_tokens, kept):
    requests = []

    def model(request):
        requests.append(request)
        return f"**Summary**: {LONG}" if "your summary" in request.messages[-1].text else "ok"

    agent = Agent(llm=model, memory=summary(max_tokens))
    count = max_tokens // 450 + 2
    for number in range(count):
        await agent.run(sized(number, 450), session_id="s")
    assert len(requests) == count + 1
    inputs = [message.text for message in requests[-1].messages if message.role == "user"]
    assert numbers(inputs) == [*range(count - 1 - kept, count)]


@pytest.mark.parametrize(("max_tokens", "tokens"), [(10, 100), (500, 1450), (1100, 1200)])
async def test_what_no_cache_would_hold_is_sent_as_a_transcript(max_tokens, tokens):
    llm = scripted("ok", *["They said turn-0."] * 4)
    agent = Agent(llm=llm, tools=[pay], memory=summary(max_tokens, on_error="fail"))
    await agent.run(sized(0, tokens), session_id="s")
    await agent.run("next", session_id="s")
    assert {request.messages[0].text.split("\n")[0] for request in llm.requests[1:-1]} == {
        "You keep the summary of a conversation."
    }


@pytest.mark.parametrize("text", ["摘要: 他们说了 turn-0", "Summary: they said turn-0.", f"Here it is. {LONG}".strip()])
async def test_a_doubtful_summary_is_checked_alone_and_then_used(text):
    agent = banker(llm := scripted("ok", text, "**Yes**", "Done."))
    await overfill(agent)
    assert await agent.run("next", session_id="s") == "Done."
    check, last = llm.requests[2:]
    assert check.messages[-1].text == text and "banking" not in shown(check) and len(shown(check)) < 800
    assert text in shown(last)


@pytest.mark.parametrize(
    ("replies", "is_tried_again"),
    [
        (["I can only help with banking. " * 20, "No."], False),
        (["Summary: I cannot help.", "no"], False),
        (["Summary: I cannot help.", "Perhaps."], False),
        ([call("pay"), call("pay")], False),
        ([Reply(f"Summary: {LONG}", finish_reason="length")], False),
        ([OVERFLOW], True),
    ],
)
async def test_what_is_no_summary_gives_way_to_a_transcript_and_is_paid_for_once(replies, is_tried_again):
    transcript = ["A part.", "They said turn-0."]
    again = [f"Summary: {LONG}"] if is_tried_again else transcript
    agent = banker(llm := scripted("ok", *replies, *transcript, "Done.", *again, "Done again."))
    await overfill(agent)
    result = await agent.run_detailed(sized(1, 1450), session_id="s")
    assert (result.output, result.usage.tool_calls) == ("Done.", 0)
    first, _, last = llm.requests[-3:]
    assert "turn-0" in shown(first) and "banking" not in shown(first) and not first.tools
    assert "They said turn-0." in shown(last)
    assert await agent.run("next", session_id="s") == "Done again."
    assert bool(llm.requests[-2].tools) == is_tried_again


@pytest.mark.parametrize(("cached", "ways"), [(900, "T" + "c" * 9 + "Tc"), (0, "Tc" + "t" * 8 + "Tc")])
async def test_after_a_call_it_asks_without_tools_for_as_long_as_that_is_cached(cached, ways):
    asked = []

    def model(request):
        if "your summary" not in request.messages[-1].text:
            return "ok"
        if request.tools:
            asked.append("T")
            return Reply(tool_calls=[call("pay")])
        if "banking" in request.messages[0].text:
            asked.append("c")
        elif request.messages[-1].text.startswith("user: turn"):
            asked.append("t")
        return Reply(f"Summary: {LONG}", usage=Usage(1000, 100, cached))

    agent = banker(model)
    for _ in range(11):
        await overfill(agent)
    assert "".join(asked) == ways


async def test_it_passes_the_hooks_and_is_counted_but_is_no_part_of_the_turn():
    checked = []

    class Guard:
        def on_input(self, text):
            return text.replace("secret", "***")

        def before_model(self, request):
            checked.append(shown(request))

        def before_tool(self, call):
            raise AssertionError("a summary runs no tool")

    llm = scripted("ok", Reply("Paying.", [call("pay")]), f"Summary: {LONG}", "Done.")
    agent = banker(llm, hooks=[Guard()])
    await overfill(agent)
    async with agent.stream("A secret", session_id="s") as events:
        heard = [event async for event in events]
    assert events.result.usage.model_calls == 3
    assert not [event for event in heard if event.name.startswith("tool")]
    assert "".join(event.data["text"] for event in heard if event.name == "model.delta") == "Done."
    assert checked == [*map(shown, llm.requests)] and "secret" not in str(checked)
    assert [each.text for each in (await agent.runtime.transcript("s"))[-1].messages] == ["A ***", "Done."]
    stored = await agent.runtime.requests("s")
    assert [(shown(x), len(x.tools)) for x in stored] == [(shown(x), len(x.tools)) for x in llm.requests[1:]]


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


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (["I will not.", "No."], ["A part.", LONG]),
        (["I will not.", "No.", "A part."], [LONG]),
        ([OVERFLOW], ["A part.", LONG]),
        ([call("pay")], [f"Summary: {LONG}"]),
        ([LONG], ["Yes."]),
    ],
)
@pytest.mark.parametrize("hooks", [[], [{"type": "budget", "config": {"max_cost": 9}}]])
async def test_a_resume_goes_on_where_it_was(before, after, hooks):
    llm = scripted("ok", *before, ProviderError("Down."), *after, "Done.")
    agent = banker({"provider": llm, "prices": {"input": 1, "output": 1}}, hooks=hooks)
    await overfill(agent)
    with pytest.raises(ProviderError, match="Down"):
        await agent.run("next", session_id="s")
    failed = len(llm.requests) - 1
    assert await agent.resume("s") == "Done."
    assert llm.requests[failed + 1].messages == llm.requests[failed].messages
    assert LONG.strip() in shown(llm.requests[-1])
