"""llama.cpp speaks all three protocols, but follows an output schema only in Chat Completions."""

from openagents import Reply, Request
from openagents.builtins.providers.chat import OpenAICompatible
from openagents.builtins.providers.reading import LLAMA_CPP
from openagents.builtins.providers.replies import ReplyReader
from openagents.builtins.providers.wire import WireProvider


class TypedThroughChat(WireProvider):
    """Once a server has named itself llama.cpp, sends the requests that need a schema to its other path."""

    _chat: WireProvider | None = None

    async def exchange(self, request: Request) -> tuple[Reply, ReplyReader]:
        needs_schema = request.output_schema is not None and not request.tools
        if self._chat and needs_schema:
            return await self._chat.exchange(request)
        first, reader = await super().exchange(request)
        if reader.server != LLAMA_CPP:
            return first, reader
        self._chat = self._chat or self.speaking(OpenAICompatible)
        if not needs_schema:
            return first, reader
        reply, reader = await self._chat.exchange(request)
        reply.usage.add(first.usage)
        return reply, reader
