"""Keeps the tools that a client runs apart from the agents' own."""

from collections.abc import Collection, Sequence

from openagents import Runtime
from openagents.config.build import handed_to
from openagents.server.errors import HTTPError


async def check_names(runtime: Runtime, agent_ids: Sequence[str], names: Collection[str]) -> None:
    """Against these agents and all that they hand over to, since any of them may read the session's calls."""
    if not names:
        return
    agents = handed_to(runtime._agent(each) for each in agent_ids)
    taken = {name for agent in agents for name in agent.tools if name in names}
    if not taken:
        offered = [tool for agent in agents for offer in agent.toolsets for tool in await offer()]
        taken = {tool.name for tool in offered if tool.name in names}
    if taken:
        raise HTTPError(400, f"tools: the agent already has {', '.join(sorted(taken))}. Rename yours.")
