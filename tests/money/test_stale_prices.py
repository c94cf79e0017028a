"""A budget holds though the listed prices are a tenth of what the server charges."""

import pytest

from openagents import Agent, Usage
from tests.money.parts import ACME, Charging, at_once, budget, spent

pytestmark = pytest.mark.anyio


class Listed(Charging):
    def __init__(self, model: str):
        super().__init__(Usage(1, 10, cost=0.001))

    async def complete(self, request):
        self.usage = Usage(1, 1000, cost=0.1) if self.calls else self.usage
        return await super().complete(request)


async def test_requests_that_go_together_reserve_at_the_servers_rate():
    llm = {"provider": Listed, "model": "gpt-5", "max_tokens": 1000}  # listed at 10 for a million tokens of output
    async with Agent(llm=llm, hooks=[budget(0.29)]) as agent:
        await agent.run("A short answer", metadata=ACME)
        assert len(await at_once([agent], 20)) == 3
        assert await spent(agent) == [pytest.approx(0.301)]
