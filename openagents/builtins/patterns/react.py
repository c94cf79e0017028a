"""The default pattern."""

from collections.abc import AsyncIterator

from openagents import Context, Final, ToolCall, pattern
from openagents.toolkit import only_relays


@pattern
@only_relays
async def react(context: Context) -> AsyncIterator[Final | list[ToolCall]]:
    """Ask the model, run the tools that it calls, and repeat until it answers."""
    while (reply := await context.ask()).tool_calls:
        yield reply.tool_calls
    yield Final(reply.text)
