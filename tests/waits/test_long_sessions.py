"""A message, a decision or a slot searches no whole journal, which may be of any length."""

from contextlib import suppress
from datetime import UTC, datetime

import pytest

from openagents import Agent, Final, tool
from openagents.testing import FakeClock
from tests.runs.searches import Searches
from tests.waits.helpers import DAY, Clerk, left_waiting, reaches

pytestmark = pytest.mark.anyio


async def test_a_new_message_after_one_that_joined_a_run(clock):
    async def nap(context):
        with suppress(InterruptedError):
            if context.input_text == "nap":
                await context.sleep(DAY, interruptible=True)
        yield Final(context.input_text)

    async with Agent(llm="mock", pattern=nap, session=(store := Searches())) as agent:
        await left_waiting(agent, "nap")
        assert await agent.run("Wake up", session_id="s", run_id="joins") == "nap"
        store.searched.clear()
        for number in range(5):
            assert await agent.run("Hi", session_id="s", run_id=f"new{number}") == "Hi"
        assert store.searched == []
        assert await agent.run("Wake up", session_id="s", run_id="joins") == "nap"


@pytest.mark.parametrize("background", [False, True])
async def test_a_decision(background):
    def pay() -> str:
        return "paid"

    async def delegate(context):
        return await context.call_tool("pay", {})

    tools = [tool(pay, approval=True), tool(delegate, idempotent=True, background=background)]
    async with Agent(llm=Clerk(), tools=tools, session=(store := Searches())) as agent:
        await agent.run_detailed("!delegate", session_id="s")
        [launch] = (await agent.runtime.session("s")).launches or [None]
        [info] = (await agent.runtime.session("s")).background if launch else [await agent.runtime.session("s")]
        [pending] = (await reaches(agent, info.session_id, "paused")).calls
        store.searched.clear()
        await (await agent.start(session_id="s", decisions={pending.id: True})).result()
        for_the_outcome = {("s", "delivery"), ("s", "arrival"), ("s", "launch")} if background else set()
        assert {each for each in store.searched if each[0] == "s"} <= for_the_outcome


async def test_a_slot():
    schedule = {"id": "hourly", "cron": "0 * * * *", "input": "Report."}
    with FakeClock(datetime(2030, 1, 7, 0, 30, tzinfo=UTC)) as clock:
        async with Agent(llm="mock", session=(store := Searches()), schedules=[schedule]) as agent:
            await clock.advance(4 * 3600, agent)
            assert len(await agent.runtime.sessions()) == 4
    assert store.searched == []
