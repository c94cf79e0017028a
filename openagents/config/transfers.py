"""The tool by which an agent hands its run to another."""

from typing import Any

from openagents.config.models import AgentConfig
from openagents.errors import ToolError
from openagents.protocols import Tool

NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def transfer_tool(target: AgentConfig) -> Tool:
    """It is sequential, so that the first in a list of calls wins. The engine acts on its result."""

    async def transfer(params: object, context: Any) -> str:
        if earlier := context._run.next_agent:
            raise ToolError(f'Not transferred: the conversation has already gone to "{earlier.config.id}".')
        return f'The conversation is now with "{target.id}".'

    about = f"Hand the conversation to {target.name or target.id}. {target.description or ''}".strip()
    return Tool(f"transfer_to_{target.id}", about, NO_PARAMETERS, transfer, read_only=True, sequential=True)
