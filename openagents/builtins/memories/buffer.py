"""Memories that show the model earlier turns word for word."""

from collections.abc import Sequence

from pydantic import PositiveInt

from openagents import Context, Turn, memory

BYTES_PER_TOKEN, TOKENS_PER_MESSAGE, TOKENS_PER_ATTACHMENT = 3, 4, 1000


@memory
async def buffer(context: Context) -> None:
    """Show the model every earlier turn that its window has room for."""
    context.memory_view["history"] = context.history


@memory(name="window_buffer")
class WindowBuffer:
    """Show the model the latest turns, each one whole.

    Args:
        window_size: The most turns to show.
        max_tokens: The most tokens that they may take, by estimate.
    """

    def __init__(self, window_size: PositiveInt = 20, max_tokens: PositiveInt | None = None) -> None:
        self.window_size, self.max_tokens = window_size, max_tokens

    async def inject(self, context: Context) -> None:
        if self.max_tokens is None:
            context.memory_view["history"] = await context.history.read(-self.window_size)
            return
        most, count = min(self.window_size, len(context.history)), 4
        # The window doubles until the budget cuts it, so that little more is read than is shown.
        while len(turns := latest_within(await context.history.read(-min(count, most)), self.max_tokens)) == count:
            count *= 2
        context.memory_view["history"] = turns


def latest_within(turns: Sequence[Turn], max_tokens: int) -> list[Turn]:
    """As many of the last turns as fit the budget."""
    first = len(turns)
    while first and (max_tokens := max_tokens - _tokens(turns[first - 1])) >= 0:
        first -= 1
    return list(turns[first:])


def _tokens(turn: Turn) -> int:
    """An estimate that needs no tokenizer. Counting bytes makes it fair to Chinese, and high for English."""
    total = 0
    for message in turn.messages:
        text = message.text + message.reasoning + "".join(f"{call.tool}{call.params}" for call in message.tool_calls)
        total += len(text.encode(errors="replace")) // BYTES_PER_TOKEN
        total += TOKENS_PER_MESSAGE + TOKENS_PER_ATTACHMENT * len(message.attachments)
    return total
