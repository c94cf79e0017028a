"""Makes an ask's request from its conversation, and gets one reply to it: from the first model, or a fallback."""

import logging
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from openagents.config.build import Model
from openagents.context import Context, as_messages
from openagents.engine import memory
from openagents.engine.fitting import sampled
from openagents.engine.models import Exchange
from openagents.engine.refusals import is_over_rate, is_refusal
from openagents.engine.repair import Repairing
from openagents.engine.replay import digest
from openagents.engine.reshaping import reshaped
from openagents.engine.run import Run
from openagents.engine.window import bytes_in, size_of_request, size_of_tools, tokens_in
from openagents.errors import ProviderError, public_text
from openagents.journal.records import Sent, canonical
from openagents.messages import Message, Reply, Request, ToolSpec, well_formed
from openagents.outputs import OutputType

Fold = Callable[[Sequence[ToolSpec]], Sequence[ToolSpec]]

EMPTY = "The reply was empty."
SUMMARIZE = (
    "Do not go on with the task, and call no tool. The conversation above is about to be replaced by your summary "
    "of it. Keep names, numbers, ids, decisions, what the tools found and did, and what is still to do. "
    "Include any earlier summary. Reply with the summary alone, in at most 400 words."
)
log = logging.getLogger("openagents")


@dataclass
class Sender:
    """`instead` replaces the conversation. With `expects_words`, an empty reply may be a passing failure.

    `fold` puts other tools in place of those that hooks leave in a request, whose names are then in `folded`.
    """

    context: Context
    ask_key: str
    models: list[Model]
    instead: list[Message] | None
    output: OutputType | None
    options: dict[str, Any]
    expects_words: bool
    fold: Fold | None = None
    is_summary: bool = False

    def __post_init__(self) -> None:
        self.run: Run = self.context._run
        self.folded: list[str] | None = None
        self.instructions = ""  # of the latest request, for its record

    async def send(self, exchange: Exchange, extra: list[Message], tools: list[ToolSpec]) -> tuple[Request, Reply]:
        """The first model's reply, or else a fallback's."""
        models, request = self.models, None
        for model, fallback in zip(models, [*models[1:], None], strict=True):
            exchange.turn_to(model, models[0], has_fallback=fallback is not None)
            try:
                request, reply = await self._send_to(exchange, extra, tools)
                if not (fallback and self._is_empty(reply)):
                    break
                await exchange.discard()
                exchange.fall_back(fallback, EMPTY)
            except ProviderError as error:
                if fallback is None or exchange.was_heard:
                    raise
                if error.summary:  # no event has the whole of it
                    log.warning("A fallback is asked, since the model failed.", exc_info=error)
                exchange.fall_back(fallback, public_text(error))
        assert request
        return request, reply

    async def _send_to(self, exchange: Exchange, extra: list[Message], tools: list[ToolSpec]) -> tuple[Request, Reply]:
        """One model's reply, to a request that is made to fit it."""
        run, model, empty_replies = self.run, exchange.model, 0
        system, turns = self._conversation(extra)

        def fit() -> Repairing:
            wants_summary = run.setup.limits.compaction == "summarize" and self.instead is None
            summarize = partial(self._summarize, exchange, system, tools) if wants_summary else None
            cap = self.options.get("max_tokens") or model.config.max_tokens
            fixed = bytes_in(system) + size_of_tools(self.fold(tools) if self.fold else tools)
            has_prompt = bool(extra) and extra[0].role == "user"
            return Repairing(exchange, turns, len(extra) - has_prompt, fixed, cap, summarize, self.is_summary)

        fitting = fit() if run.trim or model.window or (run.sample and run.sample.suspected) else None
        try:
            while True:
                run.check_budgets()
                if fitting:
                    request = await self._fitted_request(fitting, system, tools)
                else:
                    request = await self._request(system, "", memory.as_sent(turns), tools)
                try:
                    reply = await exchange.send(reshaped(request, fitting.repairs) if fitting else request)
                except ProviderError as error:
                    error.context_overflow |= is_over_rate(error, request, self._tokens_in(request))
                    if exchange.was_heard or not is_refusal(error):
                        raise
                    exchange.fail(error)
                    if not await (fitting := fitting or fit()).repair(request, error):
                        raise
                    continue
                if fitting:
                    await fitting.accept(request, reply)
                else:
                    run.sample = sampled(run.sample, model, request, reply, is_fitted=False)
                if self._is_empty(reply) and empty_replies < model.config.max_retries:
                    await exchange.discard()
                    exchange.announce_retry(ProviderError(EMPTY), empty_replies := empty_replies + 1, 0)
                    continue
                is_cut = reply.finish_reason == "length"
                if not (is_cut and await (fitting := fitting or fit()).repair_cut(request, reply)) or exchange.said:
                    return request, reply  # what was heard is not said again, but a resume will have room
                await exchange.discard()
        except ProviderError as error:
            if fitting:
                await fitting.give_up(error)
            raise

    async def _fitted_request(self, fitting: Repairing, system: str, tools: list[ToolSpec]) -> Request:
        """Only a request that has passed the hooks shows how much they add, so it may have to be made again."""
        if self.is_summary:  # it is the start of a request that fitted, and must stay so
            return await self._request(system, fitting.preface, fitting.messages(), tools)
        await fitting.make_room()
        while True:
            request = await self._request(system, fitting.preface, fitting.messages(), tools)
            if not (fitting.measure(request) and await fitting.make_room()):
                return request

    def _tokens_in(self, request: Request) -> float:
        return tokens_in(size_of_request(request), self.run.sample)

    def _is_empty(self, reply: Reply) -> bool:
        """Silence is a fair answer once something has been said or done."""
        if reply.tool_calls or reply.text.strip() or not reply.complete or not self.expects_words:
            return False
        return not self.run.usage.tool_calls and all(message.role == "user" for message in self.context.messages)

    async def _summarize(
        self, exchange: Exchange, system: str, tools: list[ToolSpec], going: list[Message], preface: str
    ) -> str:
        """An ask that begins as the last one did, so that the server's cache covers it. Empty if it fails."""
        messages = [Message("system", _joined(system, preface)), *going, Message("user", SUMMARIZE)]
        options = {name: value for name, value in self.options.items() if name not in ("tool_choice", "max_tokens")}
        sender = replace(self, instead=messages, output=None, options=options, expects_words=False, is_summary=True)
        aside = Exchange(self.run, exchange.key, exchange.parent_span, ())
        self.run.count_ask()
        try:
            reply = await reviewed(self.context, (await sender.send(aside, [], tools))[1])
            return reply.text.strip() if reply.complete and not reply.tool_calls else ""
        except ProviderError as error:
            aside.fail(error)
            log.warning("The conversation could not be summarized, so it is cleared instead: %s", error)
            return ""
        finally:
            await aside.discard()

    def _conversation(self, extra: list[Message]) -> tuple[str, list[memory.Shown]]:
        """The system message and the turns. Notes join the system message, since many servers allow only one."""
        system, given = [self.run.setup.instructions], self.instead
        if given is None:
            system += memory.notes(self.run)
            turns = memory.conversation(self.run, extra)
        else:
            if given and given[0].role == "system":
                system, given = [given[0].text], given[1:]
            turns = memory.aside(given, extra)
        return _joined(*system, self.output.instruction if self.output else ""), turns

    async def _request(self, system: str, preface: str, messages: list[Message], tools: list[ToolSpec]) -> Request:
        system = _joined(system, preface)
        messages = well_formed([Message("system", system), *messages] if system else messages)
        request = Request(messages, tools, self.output.shown if self.output else None, {**self.options})
        # Notes and summaries have records of their own. A pattern's own system message may quote a draft.
        has_own_system = bool(self.instead and self.instead[0].role == "system")
        self.instructions = "" if has_own_system else self.run.setup.instructions
        if "before_model" in self.run.hooks:
            request.messages = [replace(message) for message in messages]  # it may edit them in place
            request.tools = [ToolSpec(tool.name, tool.description, deepcopy(tool.parameters)) for tool in tools]
            request = await self.run.hook("before_model", request, self.context)
            request.messages = well_formed(as_messages(request.messages))
            reviewed_system = "\n\n".join(x.text for x in request.messages if x.role == "system")
            if reviewed_system != system and not has_own_system:
                self.instructions = reviewed_system
        if self.fold:
            self.folded = [tool.name for tool in request.tools]
            request.tools = self.fold(request.tools)
        if watch := self.run.replay.watch:
            await watch.before_request(self.run, self._as_sent(request))
        return request

    def _as_sent(self, request: Request) -> Sent:
        models = [model.config.model for model in self.models]
        tools = [[tool.name, tool.description, tool.parameters] for tool in request.tools]
        options = {name: x for name, x in request.options.items() if name not in ("headers", "query")}  # keys
        text = canonical([models, request.messages, tools, request.output_schema, options])
        return Sent(ask_key=self.ask_key, digest=digest(text, 24), sample=self.run.sample)


async def reviewed(context: Context, reply: Reply) -> Reply:
    if "after_model" not in context._run.hooks:
        return reply
    text, reasoning = reply.text, reply.reasoning
    reply = replace(cast(Reply, await context._run.hook("after_model", reply, context)), output=None)
    if (reply.text, reply.reasoning) != (text, reasoning):  # these may hold what the hook took out
        reply.native, reply.reasoning = None, "" if reply.reasoning == reasoning else reply.reasoning
    return reply


def _joined(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
