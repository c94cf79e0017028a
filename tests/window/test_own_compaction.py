"""`runtime.compaction` as a function."""

import json
import re
from copy import deepcopy
from dataclasses import replace
from itertools import pairwise

import pytest

from openagents import Agent, ConfigError, Message, PluginError, ProviderError, ToolCall
from openagents.testing import call, scripted
from openagents.toolkit import estimate_tokens
from tests.window.vendor import Vendor, chat, extends, read

pytestmark = pytest.mark.anyio
SMALL = {"context_window": 2000}


def latest(messages, room):
    start = len(messages) - 1
    while start and estimate_tokens(messages[start - 1 :]) <= room:
        start -= 1
    return messages[start:]


def counted(function, calls):
    async def compaction(messages, room):
        calls.append(deepcopy(messages))
        return function(messages, room)

    return compaction


@pytest.mark.parametrize("llm", [SMALL, {}], ids=["configured", "stated"])
async def test_it_is_called_rarely_and_the_model_is_told(llm):
    vendor, calls = Vendor(window=2000), []
    async with vendor.agent(llm=llm, runtime={"compaction": counted(latest, calls)}, instructions="Hi.") as agent:
        await chat(agent, 16, size=800)
        assert len(await agent.runtime.transcript("s")) == 16
    assert 1 <= len(calls) == sum(not extends(*pair) for pair in pairwise(vendor.accepted)) <= 3
    assert "left out" in vendor.accepted[-1]["messages"][0]["content"]
    assert "Hi." in vendor.last and "message 15." in vendor.last and "message 0." not in vendor.last


def summarizing(messages, room):
    earlier = sum(message.text.count("#") for message in messages)
    return [Message("user", "So far: " + "#" * (earlier + 1)), messages[-1]]


async def test_its_choice_outlasts_a_restart_and_a_replay_does_not_call_it(tmp_path):
    vendor, calls = Vendor(), []
    settings = {
        "llm": SMALL,
        "runtime": {"compaction": counted(summarizing, calls)},
        "session": {"type": "sqlite", "config": {"path": tmp_path / "s.db"}},
        "tools": [{"impl": read, "approval": True}],
    }
    async with vendor.agent(**settings) as agent:
        await chat(agent, 3, size=3000)
        await chat(agent, 1, size=3000)
        vendor.orders = [80]
        [pending] = (await agent.run_detailed("y" * 3000, session_id="s")).calls
    assert len(calls) == 2
    async with vendor.agent(**settings) as agent:
        await agent.resume("s", {pending.id: True})
        await agent.run("next", session_id="s")
    assert len(calls) == 2 and all(extends(*pair) for pair in pairwise(vendor.accepted[-3:]))
    assert vendor.last.count("So far") == 1 and "So far: ##" in vendor.last


def shortening(messages, room):
    return [replace(message, text=message.text[:20]) for message in messages]


def editing(messages, room):
    for message in messages:
        message.text = message.text[:20]
    return messages


@pytest.mark.parametrize(
    "compaction",
    [
        lambda messages, room: messages[-1:],
        lambda messages, room: deepcopy(messages[-3:]),
        lambda messages, room: [message for message in messages if message.role != "tool"][-3:],
        lambda messages, room: [*messages[-2:], messages[0]],
        lambda messages, room: [{"role": "system", "content": "Much was read."}, *messages[-2:]],
        lambda messages, room: [],
        shortening,
        editing,
    ],
)
async def test_whatever_it_keeps_is_well_formed_and_has_the_input(compaction):
    """The vendor checks that a user speaks first, and that each call has its result."""
    vendor = Vendor(window=2000)
    async with vendor.agent(llm=SMALL, runtime={"compaction": compaction}) as agent:
        for number in range(2):
            vendor.orders = [2400] * 4
            result = await agent.run_detailed(f"task {number}", session_id="s")
            assert f"task {number}" in vendor.last and result.messages[2].text == read(2400)
    assert "left out" in vendor.last and "interrupted" not in json.dumps(vendor.accepted)
    assert not vendor.refused


def noting_model(requests, window=2000):
    """Refuses what does not fit, and sums up by listing the messages that it was told of."""

    async def complete(request):
        if estimate_tokens(request.messages) > window:
            raise ProviderError("Too long.", context_overflow=True, token_limit=window)
        requests.append(" ".join(message.text for message in request.messages))
        if request.messages[-1].text.endswith(("Sum up.", " words.")):
            return " ".join(sorted({*re.findall(r"message \d+\.", requests[-1])}))
        return "ok"

    return complete


async def by_prompt(messages, room, context):
    return [Message("system", (await context.ask("Sum up.")).text)]


async def by_list(messages, room, context):
    return [Message("system", (await context.ask([*messages, Message("user", "Sum up.")])).text)]


@pytest.mark.parametrize("llm", [SMALL, {}], ids=["configured", "stated"])
@pytest.mark.parametrize("size", [1200, 6000])
@pytest.mark.parametrize("compaction", [by_prompt, by_list])
async def test_the_summary_that_it_asks_for_misses_nothing(compaction, size, llm):
    requests = []
    await chat(Agent(llm={"provider": noting_model(requests), **llm}, runtime={"compaction": compaction}), 9, size)
    assert all(f"message {index}." in requests[-1] for index in range(9))


async def test_a_run_resumes_after_it_has_asked_in_parts():
    model = scripted("ok", "ok", "One.", "Two.", call("read", chars=8), "Done.")
    tools = [{"impl": read, "approval": True}]
    agent = Agent(llm={"provider": model, **SMALL}, tools=tools, runtime={"compaction": by_prompt})
    await chat(agent, 2, size=3000)
    [pending] = (await agent.run_detailed("y" * 3000, session_id="s")).calls
    assert await agent.resume("s", {pending.id: True}) == "Done."
    assert "One." in model.requests[3].messages[0].text and "Two." in model.requests[-1].messages[0].text


async def by_one_huge_prompt(messages, room, context):
    await context.ask([Message("user", str(messages) * 2)])


async def with_a_reply_for_text(messages, room, context):
    return [Message("system", await context.ask("Sum up."))]


@pytest.mark.parametrize(
    ("compaction", "words"),
    [
        (by_one_huge_prompt, "last message is never divided"),
        (with_a_reply_for_text, "text of item 0 .* is a Reply"),
        (lambda messages, room, context: context.ask("Sum up.").text, "must be an async def"),
    ],
)
async def test_a_mistake_in_asking_is_named(compaction, words):
    with pytest.raises(PluginError, match=words):
        await chat(Agent(llm={"provider": noting_model([]), **SMALL}, runtime={"compaction": compaction}), 3, 3000)


async def test_an_unknown_name_is_told_how_to_give_a_function():
    with pytest.raises(ConfigError, match="module:function"):
        Agent(llm="mock", runtime={"compaction": "pins"})


async def test_a_result_that_is_too_large_by_itself_is_cut_first():
    vendor = Vendor(window=2000, orders=[40_000])
    async with vendor.agent(llm=SMALL, runtime={"compaction": latest}) as agent:
        await agent.run("go")
    assert "Cut to fit" in vendor.last and "0004999" in vendor.last


@pytest.mark.parametrize(
    ("compaction", "words"),
    [
        (lambda messages, room: None, "must return a list of messages, not NoneType"),
        (lambda messages, room: ["text"], "Item 0 .* a str, is not a message"),
        (lambda messages, room: messages, "kept about 2,2.. tokens.*room, here 1,0"),
        (lambda messages, room: [Message("system", "x" * 9000)], "do not fit"),
        (lambda messages, room: [Message("assistant", tool_calls=[ToolCall("read", id="7")])], "no result.*'7'"),
        (lambda messages, room: [Message("tool", call_id="7"), *messages[-1:]], "no call before it.*'7'"),
        (lambda messages, room: 1 / 0, "compaction function raised ZeroDivisionError"),
    ],
)
async def test_a_bad_return_is_named_and_costs_no_history(compaction, words):
    vendor = Vendor()
    async with vendor.agent(llm=SMALL, runtime={"compaction": compaction}) as agent:
        with pytest.raises(PluginError, match=words):
            await chat(agent, 3, size=3000)
        await agent.runtime.resume("s", limits={"compaction": "off"})
    assert "message 0." in vendor.last


async def test_keeping_too_much_for_a_stated_window_is_named_too():
    async with Vendor(window=2000).agent(runtime={"compaction": lambda messages, room: messages}) as agent:
        with pytest.raises(PluginError, match="do not fit"):
            await chat(agent, 3, size=3000)


@pytest.mark.parametrize("given", [lambda messages: [], lambda history, room: [], "json:dumps", "json:nothing", 3])
async def test_a_bad_function_is_refused_before_any_run(given):
    with pytest.raises(ConfigError, match="compaction"):
        Agent(llm="mock", runtime={"compaction": given})
    with pytest.raises(ConfigError, match="compaction"):
        await Agent(llm="mock").run("go", limits={"compaction": given})


@pytest.mark.parametrize("given", [summarizing, f"{__name__}:summarizing"], ids=["function", "path"])
async def test_one_in_a_runs_limits_must_be_given_again_when_a_resume_needs_it(given):
    vendor = Vendor()
    async with vendor.agent(llm=SMALL, tools=[{"impl": read, "approval": True}]) as agent:
        await chat(agent, 1, size=3000)
        vendor.orders = [5000]
        [pending] = (await agent.run_detailed("go", session_id="s", limits={"compaction": given})).calls
        with pytest.raises(ConfigError, match="never stored"):
            await agent.resume("s", {pending.id: True})
        await agent.runtime.resume("s", limits={"compaction": given})
    assert "So far: #" in vendor.last and read(5000) in vendor.last
