"""A sub-agent's citations and images reach the model that called it, and the run's result."""

import pytest

from openagents import Agent, Attachment, Citation, Final, Reply
from openagents.testing import call, scripted
from tests.typed.parts import pay
from tests.window.vendor import Vendor

pytestmark = pytest.mark.anyio

PRICES = Citation("https://a.example/prices", "Prices", "Now $5", 0, 12)


def searcher():
    return Agent(id="searcher", llm=scripted(Reply("It costs $5.", citations=[PRICES, PRICES])))


async def test_they_outlast_a_pause_and_a_restart():
    llm = scripted(call("searcher", task="Price?"), call("pay"), "I paid $5.")
    agent = Agent(llm, tools=[searcher(), pay])
    [pending] = (await agent.run_detailed("hi", session_id="s")).calls
    assert llm.requests[1].messages[-1].text == "It costs $5.\n\nSources:\n- Prices https://a.example/prices"

    result = await agent.replace().run_detailed(session_id="s", decisions={pending.id: True})
    stored = await (await agent.attach("s")).result()
    assert result.citations == stored.citations == [Citation(PRICES.url, "Prices", "Now $5")]


async def test_they_pass_no_guard():
    async def after_tool(result):
        return result.replace("a.example", "***")

    llm = scripted(call("searcher", task="Price?"), "$5.")
    result = await Agent(llm, tools=[searcher()], hooks=[after_tool]).run_detailed("hi")
    assert "https://***/prices" in llm.requests[1].messages[-1].text and result.citations == []


SKETCH = Attachment("image/png", "AAAA")


def painter(text="A cat."):
    return Agent(id="painter", llm=scripted(Reply(text, attachments=[SKETCH])))


@pytest.mark.parametrize(("said", "told"), [("A cat.", "A cat."), ("", "The result is attached.")])
async def test_images_reach_the_callers_model_and_the_result(said, told):
    llm = scripted(call("painter", task="A cat"), call("pay"), "Here it is.")
    agent = Agent(llm, tools=[painter(said), pay])
    [pending] = (await agent.run_detailed("hi", session_id="s")).calls
    result = await agent.replace().run_detailed(session_id="s", decisions={pending.id: True})
    seen = llm.requests[1].messages[-1]
    assert (seen.text, seen.attachments) == (told, [SKETCH])
    assert result.attachments == (await (await agent.attach("s")).result()).attachments == [SKETCH]


async def test_a_pattern_gets_the_text_and_its_result_the_images():
    async def delegate(context):
        yield Final((await context.run_agent(painter(), "A cat")).upper())

    result = await Agent("mock", pattern=delegate).run_detailed("hi")
    assert (result.output, result.attachments) == ("A CAT.", [SKETCH])


async def test_images_pass_no_guard():
    async def after_tool(result):
        return result[0]

    llm = scripted(call("painter", task="A cat"), "Done.")
    result = await Agent(llm, tools=[painter()], hooks=[after_tool]).run_detailed("hi")
    assert not llm.requests[1].messages[-1].attachments and not result.attachments


@pytest.mark.parametrize("api", ["chat", "messages"])
async def test_a_later_turn_is_sent_an_image_once(api):
    vendor = Vendor(api, orders=[("painter", {"task": "A cat"})])
    async with vendor.agent(tools=[painter()]) as agent:
        assert (await agent.run_detailed("hi", session_id="s")).attachments == [SKETCH]
        await agent.run("Thanks", session_id="s")
    assert vendor.last.count(SKETCH.data) == 1
