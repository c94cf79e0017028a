"""The stage between `fallback` and `retry`: it fits a request to one model, and repairs it if it is refused."""

import logging
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from openagents.engine import memory
from openagents.engine.fitting import in_place_of_unread, joined, sampled, with_system
from openagents.engine.models import Exchange, Outgoing
from openagents.engine.refusals import is_over_rate, is_refusal
from openagents.engine.repair import Repairing
from openagents.engine.window import bytes_in, size_of_request, size_of_tools, tokens_in
from openagents.errors import ProviderError
from openagents.messages import Message, Reply, Request

if TYPE_CHECKING:
    from openagents.engine.sending import Link, Sender

SUMMARIZE = (
    "Do not go on with the task, and call no tool. The conversation above is about to be replaced by your summary "
    "of it. Keep names, numbers, ids, decisions, what the tools found and did, and what is still to do. "
    "Include any earlier summary. Reply with the summary alone, in at most 400 words."
)
log = logging.getLogger("openagents")


async def within_window(request: Request, send: "Link") -> Reply:
    sender = send.sender
    run = sender.run
    model = send.models[0]
    may_need_cuts = run.trim or model.window or (run.sample and run.sample.suspected)
    fitting = _fitting(request, send) if may_need_cuts else None
    try:
        while True:
            if fitting:
                send.outgoing = await _fitted(request, send, fitting)
            else:
                send.outgoing = await sender.prepare(request, send.models)
            sent = send.outgoing.request

            try:
                reply = await send(send.outgoing.given)
            except ProviderError as error:
                error.context_overflow |= is_over_rate(error, sent, tokens_in(size_of_request(sent), run.sample))
                if send.was_heard or not is_refusal(error):
                    raise
                sender.exchange.fail(error)
                fitting = fitting or _fitting(request, send)
                if not await fitting.repair(sent, error):
                    raise
                continue

            if fitting:
                await fitting.accept(sent, reply)
            else:
                run.sample = sampled(run.sample, model, sent, reply, is_fitted=False)
            if reply.finish_reason != "length":
                return reply
            fitting = fitting or _fitting(request, send)
            if not await fitting.repair_cut(sent, reply) or sender.exchange.speech.said:
                return reply  # what was heard is not said again, but a resume will have room
            await sender.exchange.discard()
    except ProviderError as error:
        if fitting:
            await fitting.give_up(error)
        raise


def _fitting(request: Request, send: "Link") -> Repairing:
    sender = send.sender
    model = send.models[0]
    system, turns, corrections = _conversation_in(request, sender)
    is_aside = turns[-1].name.startswith(memory.ASIDE)
    wants_summary = sender.run.setup.limits.compaction == "summarize" and not is_aside
    tools = sender.fold(request.tools) if sender.fold else request.tools
    return Repairing(
        exchange=sender.exchange,
        model=model,
        system=system,
        turns=turns,
        corrections=corrections,
        fixed=bytes_in(system) + size_of_tools(tools),
        cap=request.options.get("max_tokens") or model.config.max_tokens,
        summarize=partial(_summarize, request, send, system) if wants_summary else None,
        is_summary=sender.is_summary,
    )


def _conversation_in(request: Request, sender: "Sender") -> tuple[str, list[memory.Shown], int]:
    """Its system message, its turns, and how many messages follow the prompt.

    The session's cuts name the session's messages. So a request in which a hook has changed those is fitted apart.
    """
    corrections = len(sender.extra)
    if sender.extra and sender.extra[0].role == "user":
        corrections -= 1
    if request.messages is sender.messages:
        return sender.system, sender.turns, corrections

    system = ""
    messages = request.messages
    if messages and messages[0].role == "system":
        system = messages[0].text
        messages = messages[1:]
    known = memory.as_sent(sender.turns)
    if messages[: len(known)] == known:
        added = messages[len(known) :]
        *earlier, last = sender.turns
        return system, [*earlier, last._replace(messages=[*last.messages, *added])], corrections + len(added)

    run = sender.run
    if run.trim and sender.instead is None and run.setup.limits.compaction != "off":
        system = joined(system, in_place_of_unread(run.trim))
    return system, memory.aside(messages, []), 0


async def _fitted(request: Request, send: "Link", fitting: Repairing) -> Outgoing:
    """Only a request that has passed `before_model` shows how much that adds, so it may have to be made again."""
    is_fixed = fitting.is_summary  # it is the start of a request that fitted, and must stay so
    if not is_fixed:
        await fitting.make_room()
    while True:
        preface = fitting.preface
        messages = with_system(joined(fitting.system, preface), fitting.messages())
        cut = Request(messages, request.tools, request.output_schema, request.options)
        outgoing = await send.sender.prepare(cut, send.models, preface, fitting.repairs)
        if is_fixed or not (fitting.measure(outgoing.request) and await fitting.make_room()):
            return outgoing


async def _summarize(request: Request, send: "Link", system: str, going: list[Message], preface: str) -> str:
    """An ask that begins as the last one did, so that the server's cache covers it. Empty if it fails."""
    outer = send.sender.exchange
    exchange = Exchange(outer.run, outer.key, ())
    exchange.first = outer.first
    messages = [Message("system", joined(system, preface)), *going, Message("user", SUMMARIZE)]
    options = {name: value for name, value in request.options.items() if name not in ("tool_choice", "max_tokens")}
    sender = replace(
        send.sender, exchange=exchange, instead=messages, extra=[], output=None, expects_words=False, is_summary=True
    )
    outer.run.count_ask()
    try:
        reply, _, _ = await sender.send(send.models, request.tools, options)
        reply = await sender.reviewed(reply)
        return reply.text.strip() if reply.complete and not reply.tool_calls else ""
    except ProviderError as error:
        exchange.fail(error)
        log.warning("The conversation could not be summarized, so it is cleared instead: %s", error)
        return ""
    finally:
        try:
            await exchange.discard()
        finally:
            await exchange.close()
