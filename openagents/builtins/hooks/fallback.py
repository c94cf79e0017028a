"""The hook that every request passes after the agent's own."""

import logging

from openagents import ProviderError, Reply, Request, Send, hook

log = logging.getLogger("openagents")


@hook(name="fallback")
async def around_model(request: Request, send: Send) -> Reply:
    """Ask each of `llm.fallbacks` in turn, while the model before fails or gives an empty reply. Every agent has it."""
    return await ask_in_turn(request, send) if send.fallbacks else await send(request)


async def ask_in_turn(request: Request, send: Send, *, aside: bool = False) -> Reply:
    llm = None
    for following in send.fallbacks:
        try:
            reply = await send(request, llm=llm, aside=aside)
        except ProviderError as error:
            if send.was_heard:
                raise
            if error.summary:  # no event has the whole of it
                log.warning("A fallback is asked, since the model failed.", exc_info=error)
            await send.announce_fallback(following, error)
        else:
            if not send.is_empty(reply):
                return reply
            await send.announce_fallback(following, ProviderError("The reply was empty."))
        llm = following
    return await send(request, llm=llm, aside=aside)
