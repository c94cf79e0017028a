import json
from functools import partial

import anyio
import pytest

from openagents import Agent, ConfigError, Final, ProviderError, ToolCall, ToolError, tool
from openagents.testing import call, replay, scripted

pytestmark = pytest.mark.anyio


@pytest.fixture
def charged():
    amounts = []

    @tool
    async def charge(amount: int) -> str:
        amounts.append(amount)
        return "paid"

    return amounts


def checkout(amount=5, prompt="Confirm it.", answer=str, extra=None, skip=False):
    async def checkout(context):
        await context.once("order", lambda: 7)
        yield ToolCall("charge", {"amount": amount})
        text = "Confirmed" if skip else (await context.ask(prompt, tools=[])).text
        if extra:
            await extra(context)
        yield Final(answer(text))

    return checkout


def today(pattern, **fields):
    return Agent(llm=scripted(), pattern=pattern, tools=["charge"], **fields)


async def recording(reply="Confirmed"):
    return await Agent(llm=scripted(reply), pattern=checkout(), tools=["charge"]).run_detailed("Buy")


async def test_an_unchanged_pattern_replays_from_a_result_or_from_json(charged):
    result = await recording()
    assert replay(result, today(checkout())).output == "Confirmed"
    assert replay(json.loads(json.dumps(result.records)), today(checkout())).output == "Confirmed"
    assert charged == [5]


def never():
    raise SystemExit("it ran")


@pytest.mark.parametrize(
    "change, then, now",
    [
        ({"amount": 6}, "calls charge(amount=5)", "calls charge(amount=6)"),
        ({"prompt": "Sure?"}, "asks the model 'Confirm it.'", "asks the model 'Sure?'"),
        ({"answer": str.upper}, "answers 'Confirmed'", "answers 'CONFIRMED'"),
        ({"answer": int}, "answers 'Confirmed'", "raises ValueError"),
        ({"skip": True}, "asks the model 'Confirm it.'", "answers"),
        ({"extra": lambda c: c.call_tool("charge", {"amount": 5})}, "answers", "calls charge(amount=5)"),
        ({"extra": lambda c: c.ask()}, "answers", "asks the model"),
        ({"extra": lambda c: c.once("new", never)}, "answers", 'asks for once("new")'),
        ({"extra": lambda c: c.run_agent(Agent(id="x", llm=scripted(never)), "Hi")}, "answers", "asks for the agent"),
    ],
)
async def test_the_first_difference_is_shown_and_nothing_runs(charged, change, then, now):
    with pytest.raises(AssertionError) as caught:
        replay(await recording(), today(checkout(**change)))
    assert f"recorded: {then}" in str(caught.value) and f"today:    {now}" in str(caught.value)
    assert charged == [5]


async def test_a_later_turn_with_state_and_an_approval_replays_from_its_store(charged):
    async def counts(context):
        while (reply := await context.ask()).tool_calls:
            yield reply.tool_calls
        context.state["turns"] = context.state.get("turns", 0) + 1
        yield Final(f"{reply.text} {context.state['turns']} {len(context.history)}")

    llm = scripted("Hi", call("charge", amount=3), "Paid")
    agent = Agent(llm=llm, pattern=counts, tools=[{"type": "charge", "approval": True}])
    first = await agent.run_detailed("Hello", session_id="s")
    paused = await agent.run_detailed("Pay", session_id="s")
    assert replay(agent, agent, session_id="s").status == "paused"
    result = await agent.run_detailed(session_id="s", decisions={paused.calls[0].id: True})
    assert replay(result, agent).output == replay(agent.runtime, agent, session_id="s").output == "Paid 2 1"
    assert replay(agent, agent, session_id="s", run_id=first.run_id).output == "Hi 1 0"
    assert (charged, len(llm.requests), await agent.runtime.records("s")) == ([3], 3, result.records)
    with pytest.raises(ConfigError, match="whole session"):
        replay(result.records, agent)
    with pytest.raises(ConfigError, match="has no run"):
        replay(agent, agent, session_id="other")


async def test_a_run_that_failed_is_followed_as_far_as_it_went(charged):
    agent = Agent(llm=scripted(ProviderError("Down.")), pattern=checkout(), tools=["charge"])
    with pytest.raises(ProviderError):
        await agent.run("Buy", session_id="s")
    assert replay(agent, today(checkout()), session_id="s") is None
    with pytest.raises(AssertionError, match="amount=6"):
        replay(agent, today(checkout(amount=6)), session_id="s")


async def test_concurrent_asks_a_sub_agent_and_an_output_hook_replay(charged):
    expert = Agent(id="expert", llm=scripted("advice"))

    def panel(*styles):
        async def panel(context):
            async with anyio.create_task_group() as tasks:
                for style in styles:
                    tasks.start_soon(context.ask, style)
            return Final(await context.run_agent(expert, "Help"))

        return panel

    def on_output(output):
        return output.upper()

    result = await Agent(llm=scripted("a", "b"), pattern=panel("Brief", "Long"), hooks=[on_output]).run_detailed("Hi")
    assert replay(result, today(panel("Long", "Brief"), hooks=[on_output])).output == "ADVICE"
    with pytest.raises(AssertionError, match=r"recorded: asks the model 'Long'\n.*'Wordy'"):
        replay(result, today(panel("Brief", "Wordy")))


def test_a_run_that_had_deps_replays_without_them_if_its_pattern_needs_none():
    agent = Agent(llm="mock", tools=["calc"])
    result = anyio.run(partial(agent.run_detailed, "/tool calc 6*7", deps={"db": 1}))
    assert replay(result, agent).output == "42"


async def test_a_run_replays_after_its_doubt_is_settled_and_its_metadata_changed():
    async def pay():
        raise ToolError("Cut off.", outcome="unknown")

    agent = Agent(llm=scripted(call("pay"), call("pay"), "done", call("pay"), "in doubt", "later"), tools=[pay])
    [repeat] = (await agent.run_detailed("go", session_id="s", metadata={"tenant": "a"})).calls
    await agent.runtime.settle("s", {repeat.repeats[0]: {"result": "paid"}})
    await agent.runtime.set_metadata("s", {"tenant": "b"})
    assert replay(agent, agent, session_id="s") is None
    await agent.resume("s")
    assert replay(agent, agent, session_id="s").output == "done"
    await agent.run("again", session_id="s")
    assert replay((await agent.run_detailed("hi", session_id="s")).records, agent).output == "later"
