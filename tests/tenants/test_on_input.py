"""`on_input` sees a user's words once, before anything stores them."""

import pytest

from openagents import Agent, PluginError, Refused, Reply, SessionError, Usage, registry
from openagents.testing import call, scripted
from tests.runs.parts import Gate, during

pytestmark = pytest.mark.anyio

CARD = "4242 4242"


class Mask:
    def __init__(self):
        self.seen = []

    async def on_input(self, text):
        self.seen.append(text)
        if "curse" in text:
            raise Refused("Be polite.")
        return text.replace(CARD, "[card]")


async def test_the_original_reaches_no_model_memory_event_or_record_and_a_retry_is_known():
    remembered = []
    llm, mask = scripted("Thanks."), Mask()
    agent = Agent(llm=llm, hooks=[mask], memory=lambda context: remembered.append(context.input_text))
    asked = {"session_id": "s", "run_id": "r", "history": [{"role": "user", "content": f"earlier {CARD}"}]}
    async with agent.stream(f"use {CARD}", **asked) as stream:
        events = [event async for event in stream]
    assert CARD not in str([events, llm.requests, await agent.runtime.records("s")]) and remembered == ["use [card]"]
    assert await agent.run(f"use {CARD}", **asked) == "Thanks." and len(mask.seen) == 2
    with pytest.raises(SessionError, match="different input"):
        await agent.run("use [card]", **asked)


async def test_a_refused_message_leaves_the_session_as_it_was():
    agent = Agent(llm=scripted(OSError(), "Hello."), hooks=[Mask()])
    with pytest.raises(Refused):
        await agent.run("a curse", session_id="s")
    assert await agent.runtime.session("s") is None
    with pytest.raises(Exception, match="OSError"):
        await agent.run("hi", session_id="s")
    with pytest.raises(Refused):
        await agent.run("a curse", session_id="s")
    assert await agent.resume("s") == "Hello."


async def test_it_may_ask_a_model_and_keep_state_and_what_that_cost_is_counted():
    async def on_input(text, context):
        context.state["screened"] = len(context.history) + 1
        return (await context.ask("Rewrite that.")).text

    llm = scripted(*[Reply("clean", usage=Usage(input_tokens=7)), "Thanks."] * 2)
    agent = Agent(llm=llm, hooks=[on_input], instructions=lambda context: str(context.state))
    for _ in range(2):
        result = await agent.run_detailed(CARD, session_id="s")
    assert CARD in str(llm.requests[2]) and CARD not in str([llm.requests[3], result.records])
    assert result.usage.input_tokens == 7 and result.usage.model_calls == 2
    assert llm.requests[3].messages[0].text == "{'screened': 2}"
    assert (await agent.runtime.session("s")).usage.input_tokens == 14


async def test_what_is_not_text_is_an_error_and_lets_nothing_through():
    async def on_input(text):
        return False

    with pytest.raises(PluginError, match="must return a str"):
        await Agent(llm=scripted(), hooks=[on_input]).run("hi")


@pytest.mark.parametrize("is_elsewhere", [False, True])
async def test_steering_is_screened_before_its_signal_is_stored(is_elsewhere):
    store, mask, gate = registry.get("session_store", "in_memory").target(), Mask(), Gate()
    llm = scripted(call("work"), "Done.")
    agent, other = (Agent(llm=llm, tools=[gate], hooks=[mask], session=store) for _ in range(2))
    run = await agent.start("go", session_id="s")
    handle = await other.attach("s") if is_elsewhere else run
    await gate.entered.wait()
    with pytest.raises(Refused):
        await handle.steer("a curse")
    assert await during(gate, lambda: handle.steer(f"use {CARD}"))
    result = await run.result()
    assert llm.requests[-1].messages[-1].text == "use [card]" and len(mask.seen) == 3
    assert CARD not in str([result.records, store.signals("s", run.run_id)])


async def test_steering_is_refused_where_the_hook_would_lack_its_deps():
    async def on_input(text, context):
        return f"{text} for {context.deps}"

    store, gate = registry.get("session_store", "in_memory").target(), Gate()
    llm = scripted(call("work"), "Done.")
    agent, other = (Agent(llm=llm, tools=[gate], hooks=[on_input], session=store) for _ in range(2))
    run = await agent.start("go", session_id="s", deps="acme")
    await gate.entered.wait()
    with pytest.raises(SessionError, match="began with deps"):
        await (await other.attach("s")).steer("more")
    assert await during(gate, lambda: run.steer("more"))
    await run.result()
    assert llm.requests[-1].messages[-1].text == "more for acme"


async def test_an_agent_that_it_consults_cannot_act():
    async def on_input(context):
        await context.run_agent(guard, "check")

    paid, llm = [], scripted(call("pay"), "Fine.")
    guard = Agent(llm=llm, tools=[{"id": "pay", "impl": lambda: paid.append(1)}])
    await Agent(llm=scripted("Hello."), hooks=[on_input]).run("hi")
    assert paid == [] and "did not run" in llm.requests[-1].messages[-1].text
