"""Memories that show the model earlier turns word for word."""

from pydantic import PositiveInt

from openagents import Context, memory


@memory
async def buffer(context: Context) -> None:
    """Show the model every earlier turn."""
    context.memory_view["history"] = await context.history.read()


@memory(name="window_buffer")
class WindowBuffer:
    """Show the model the latest turns, each one whole.

    Args:
        window_size: How many turns to show.
    """

    def __init__(self, window_size: PositiveInt = 20) -> None:
        self.window_size = window_size

    async def inject(self, context: Context) -> None:
        context.memory_view["history"] = await context.history.read(-self.window_size)
