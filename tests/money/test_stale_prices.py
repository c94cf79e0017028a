"""A budget holds though the table's prices are a tenth of what the server charges."""

import pytest

from openagents import Agent, Usage
from tests.money.parts import ACME, Charging, at_once, budget, spent

pytestmark = pytest.mark.anyio


async def test_requests_that_go_together_reserve_at_the_servers_rate():
    model = Charging(Usage(1, 10, cost=0.01))
    llm = {"provider": model, "prices": {"input": 0, "output": 100}, "max_tokens": 1000}
    async with Agent(llm=llm, hooks=[budget(3)]) as agent:
        await agent.run("A short answer", metadata=ACME)
        model.usage = Usage(1, 1000, cost=1)
        assert len(await at_once([agent], 20)) == 3
        assert await spent(agent) == [pytest.approx(3.01)]
