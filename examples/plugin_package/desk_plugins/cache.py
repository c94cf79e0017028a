from collections import OrderedDict

from pydantic import PositiveInt

from openagents import Context, Reply, Request, Send, hook
from openagents.journal import canonical


@hook(name="reply_cache")
class ReplyCache:
    """Answer a request that was seen before without asking the model.

    Args:
        size: How many replies to keep.
    """

    def __init__(self, size: PositiveInt = 1000) -> None:
        self.size = size
        self.replies: OrderedDict[str, Reply] = OrderedDict()

    async def around_model(self, request: Request, send: Send, context: Context) -> Reply:
        if request.output_schema:  # the reply may yet be found invalid, and would then be served for ever
            return await send(request)

        key = canonical([dict(context.metadata), send.llm.model, request])  # a request names no tenant or model
        reply = self.replies.pop(key, None) or await send(request)
        if reply.complete and not send.is_empty(reply):
            self.replies[key] = reply
        if len(self.replies) > self.size:
            self.replies.popitem(last=False)
        return reply
