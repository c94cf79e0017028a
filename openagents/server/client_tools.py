"""Keeps the tools that a client runs apart from the agents' own."""

from collections.abc import Collection, Sequence

from openagents import Runtime
from openagents.server.errors import HTTPError


async def check_names(runtime: Runtime, agent_ids: Sequence[str], names: Collection[str], *, handoffs: bool) -> None:
    """With `handoffs`, also against all that these agents hand over to, since any may read the session's calls."""
    if not names:
        return
    for agent_id in agent_ids:
        own = await runtime.tool_names(agent_id, handoffs=handoffs)
        if taken := own.intersection(names):
            raise HTTPError(400, f"tools: the agent already has {', '.join(sorted(taken))}. Rename yours.")
