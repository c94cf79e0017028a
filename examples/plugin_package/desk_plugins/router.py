from typing import Any

from pydantic import PositiveInt

from openagents import Reply, Request, Send, hook


@hook(name="router")
class Router:
    """Send short messages to a cheaper model.

    Args:
        cheap: That model, in any form that a config's `llm` has.
        max_chars: The longest message that it gets.
    """

    def __init__(self, cheap: str | dict[str, Any], max_chars: PositiveInt = 40) -> None:
        self.cheap = cheap
        self.max_chars = max_chars

    async def around_model(self, request: Request, send: Send) -> Reply:
        is_short = len(request.messages[-1].text) <= self.max_chars
        return await send(request, llm=self.cheap if is_short else None)
