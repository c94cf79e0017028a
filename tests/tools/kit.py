import pytest

from openagents import Agent, ToolCall, ToolError
from tests.tools.helpers import _call


class Kit:
    """Calls the tools of one toolset through the engine."""

    def __init__(self, name, *, options=None, session=None, **config):
        self.agent = Agent(pattern=_call, session=session, tools=[{"type": name, "config": config, **(options or {})}])

    async def __call__(self, tool, /, **params):
        outcome = await self.agent.run("go", deps=ToolCall(tool, params))
        if outcome["error"] is not None:
            raise ToolError(outcome["error"])
        return outcome["result"]

    async def outcome(self, tool, /, **params):
        return (await self.agent.run("go", deps=ToolCall(tool, params)))["outcome"]

    async def refusal(self, tool, /, **params):
        with pytest.raises(ToolError) as refused:
            await self(tool, **params)
        return str(refused.value)
