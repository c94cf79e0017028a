"""`context.ask`: one journaled effect, however many requests it takes to get a usable reply."""

import logging
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, cast

from openagents.context import Context, as_messages
from openagents.engine import memory
from openagents.engine.models import Exchange, written_call
from openagents.engine.refusals import is_refusal
from openagents.engine.repair import Repairing
from openagents.engine.replay import Scope
from openagents.engine.reshaping import reshaped
from openagents.engine.run import Run
from openagents.engine.shaping import models_for, release
from openagents.engine.strays import note_strays
from openagents.engine.window import bytes_in, size_of_tools
from openagents.errors import ConfigError, HandedOff, OutputError, ProviderError, suggest
from openagents.journal.records import LABELS, Ask, Partial, through_json
from openagents.messages import Message, Reply, Request, ToolCall, ToolSpec, well_formed
from openagents.outputs import output_type

PROVIDER_OPTIONS = ("tool_choice", "headers", "query", "body", "temperature", "max_tokens")
NOT_A_CALL = 'That was only text, so "{}" did not run. Make a real tool call, or else answer in plain words.'
EMPTY = "The reply was empty."
CHECK_TEMPLATE = "Check that the server's chat template supports tools."
SUMMARIZE = (
    "Do not go on with the task, and call no tool. The conversation above is about to be replaced by your summary "
    "of it. Keep names, numbers, ids, decisions, what the tools found and did, and what is still to do. "
    "Include any earlier summary. Reply with the summary alone, in at most 400 words."
)
log = logging.getLogger("openagents")


async def ask(context: Context, arguments: dict[str, Any]) -> Reply:
    question = Question(context, arguments)
    run, scope = question.run, question.scope
    if run.next_agent and scope.role == "pattern":
        raise HandedOff
    if scope.role != "memory":
        run.count_ask()
    [effect] = await scope.effects((LABELS["model"], question.identity()))
    is_new = effect.outcome is None
    record = await scope.perform(effect, Ask, lambda: question.put(effect.key))
    if is_new:
        run.announce(record, effect.key, scope.span)
    if record.spoken:
        if is_new and record.reply.text and not question.was_streamed:
            run.emit("model.delta", {"text": record.reply.text}, effect.key, scope.span)
        run.streamed = record.reply.text if is_new and not record.reply.tool_calls else ""
    has_strays = record.offered is not None or run.stray_calls
    reply: Reply = replace(
        record.reply, tool_calls=note_strays(run, record) if has_strays else record.reply.tool_calls[:]
    )
    if question.output and reply.complete and not reply.tool_calls:
        try:
            reply.output = question.output.parse(reply.text)
        except ValueError as fault:
            raise OutputError(f"The recorded reply is not of this output type: {fault}", text=reply.text) from fault
    if question.keep:
        context.messages.extend([*question.prompt, reply.as_message()])
        run.open_calls += reply.tool_calls
    if scope.role == "pattern":
        run.last_ask = record
    run.check_budgets()
    return reply


class Question:
    """The arguments of one ask, with their defaults. `instead` replaces the conversation, and `prompt` follows it."""

    def __init__(self, context: Context, arguments: dict[str, Any]) -> None:
        self.context, self.arguments = context, arguments
        self.run: Run = context._run
        self.scope: Scope = context._current_scope()
        given, own_type = arguments.get("messages"), arguments.get("output_type")
        is_pattern = self.scope.role == "pattern"
        self.prompt = [Message("user", given)] if isinstance(given, str) else []
        self.instead = None if given is None or self.prompt else as_messages(given)
        self.keep: bool = is_pattern and arguments.get("keep", given is None and own_type is None)
        self.stream = is_pattern and not self.run.key and arguments.get("stream", self.keep and own_type is None)
        self.output = output_type(own_type) if own_type is not None else self.run.output if self.keep else None
        wanted = arguments.get("tools", context.tools.values() if is_pattern else ())
        self.tool_names = [tool if isinstance(tool, str) else tool.name for tool in wanted]
        self.tools = [self._tool(tool) for tool in wanted if getattr(tool, "name", tool) not in self.run.setup.disabled]
        self.models = self.run.setup.models
        self.was_streamed = False

    def _tool(self, tool: str | ToolSpec) -> ToolSpec:
        if isinstance(tool, str) and tool not in self.context.tools:
            raise ConfigError(f'ask(tools=...): the agent has no tool "{tool}". {suggest(tool, self.context.tools)}')
        return self.context.tools[tool] if isinstance(tool, str) else tool

    def identity(self) -> list[Any] | None:
        """What tells this ask from others in a replay."""
        identity = [
            self.instead or self.prompt,
            self.tool_names if "tools" in self.arguments else None,
            self.output.schema if self.output and "output_type" in self.arguments else None,
            self.arguments.get("tool_choice"),
        ]
        return identity if any(identity) else None

    async def put(self, key: str) -> Ask:
        """Ask until the reply is usable."""
        run, spoken = self.run, self.stream and not self.run.is_private
        # What may yet be rejected or rewritten is held back until it is settled.
        is_raw = spoken and "after_model" not in run.agent.hooks
        live = () if not is_raw else ("reasoning", "tool_call") if self.output else ("text", "reasoning", "tool_call")
        exchange = Exchange(run, key, self.scope.span, live)
        extra, tools, retries_left = self.prompt[:], self.tools, run.setup.limits.output_retries
        was_corrected = False
        if "llm" in self.arguments:
            self.models = models_for(self.arguments["llm"], run.agent.hosts[0])
            run.check_prices(self.models)
        try:
            while True:
                request, reply = await self._send(exchange, extra, tools)
                offered = [tool.name for tool in request.tools]
                has_strayed = any(call.tool not in offered for call in reply.tool_calls)
                reply = await self._reviewed(reply)
                fault = self._fault(reply)
                if (fault or not self.output) and (tool := written_call(reply, offered)):
                    if not (was_corrected or exchange.said):
                        was_corrected = True
                        await exchange.discard()
                        extra += [reply.as_message(), Message("user", NOT_A_CALL.format(tool))]
                        continue
                    log.warning('The model wrote a call of "%s" as text, so it did not run. %s', tool, CHECK_TEMPLATE)
                if not fault:
                    break
                if not retries_left:
                    raise OutputError(
                        f"The model's answer is not of the output type: {fault} "
                        "Simplify the type, or raise runtime.output_retries.",
                        text="" if run.is_private else reply.text,
                    )
                await exchange.discard()
                retries_left -= 1
                extra += [reply.as_message(), Message("user", f"That answer is invalid. {fault} Give it again.")]
                if run.usage.tool_calls or not retries_left:  # until then, it may need one to find the answer
                    tools = []  # without tools, a server can be made to follow the schema
            calls = reply.tool_calls if reply.complete else ()
            reply.tool_calls = [self._with_id(call, f"{key}#{index}") for index, call in enumerate(calls)]
        except BaseException as error:
            exchange.fail(error)
            await exchange.discard()
            if exchange.said:
                run.journal.add(Partial(text="".join(exchange.said)))
            raise
        finally:
            if "llm" in self.arguments:
                await release(self.models)
        self.was_streamed = bool(exchange.said)
        record = exchange.accept(reply)
        record.kept, record.prompt, record.offered = self.keep, self.prompt or (), offered if has_strayed else None
        record.private, record.spoken, record.sample = run.is_private, spoken, run.sample
        return record

    async def _send(self, exchange: Exchange, extra: list[Message], tools: list[ToolSpec]) -> tuple[Request, Reply]:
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
                exchange.fall_back(fallback, str(error))
        assert request
        return request, reply

    async def _send_to(self, exchange: Exchange, extra: list[Message], tools: list[ToolSpec]) -> tuple[Request, Reply]:
        """One model's reply, to a request that is made to fit it."""
        run, model, empty_replies = self.run, exchange.model, 0
        system, turns = self._conversation(extra)

        def fit() -> Repairing:
            wants_summary = run.setup.limits.compaction == "summarize" and self.instead is None
            summarize = partial(self._summarize, exchange, system, tools) if wants_summary else None
            return Repairing(exchange, turns, bytes_in(system) + size_of_tools(tools), summarize)

        fitting = fit() if run.trim or run.window_of(model) else None
        try:
            while True:
                run.check_budgets()
                if fitting:
                    await fitting.make_room()
                    request = await self._request(system, fitting.trim.summary, fitting.messages(), tools)
                else:
                    request = await self._request(system, "", memory.as_sent(turns), tools)
                try:
                    reply = await exchange.send(reshaped(request, fitting.repairs) if fitting else request)
                except ProviderError as error:
                    if exchange.was_heard or not is_refusal(error):
                        raise
                    exchange.fail(error)
                    if not await (fitting := fitting or fit()).repair(request, error):
                        raise
                    continue
                if fitting:
                    await fitting.accept(request, reply)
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

    def _is_empty(self, reply: Reply) -> bool:
        """Silence is a fair answer once something has been said or done."""
        if reply.tool_calls or reply.text.strip() or not reply.complete or self.scope.role != "pattern":
            return False
        return not self.run.usage.tool_calls and all(message.role == "user" for message in self.context.messages)

    async def _summarize(
        self, exchange: Exchange, system: str, tools: list[ToolSpec], going: list[Message], earlier: str
    ) -> str:
        """An ask that begins as the last one did, so that the server's cache covers it. Empty if it fails."""
        messages = [Message("system", _with_summary(system, earlier)), *going, Message("user", SUMMARIZE)]
        question = Question(
            self.context, {"messages": messages, **self._options(apart_from=("tool_choice", "max_tokens"))}
        )
        question.models = self.models
        aside = Exchange(self.run, exchange.key, exchange.parent_span, ())
        self.run.count_ask()
        try:
            reply = await question._reviewed((await question._send(aside, [], tools))[1])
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
            turns = memory.aside([*given, *extra])
        return "\n\n".join(filter(None, [*system, self.output.instruction if self.output else ""])), turns

    def _options(self, apart_from: tuple[str, ...] = ()) -> dict[str, Any]:
        return {
            name: self.arguments[name] for name in PROVIDER_OPTIONS if name in self.arguments and name not in apart_from
        }

    async def _request(self, system: str, summary: str, messages: list[Message], tools: list[ToolSpec]) -> Request:
        system = _with_summary(system, summary if self.instead is None else "")
        messages = well_formed([Message("system", system), *messages] if system else messages)
        request = Request(messages, tools, self.output.schema if self.output else None, self._options())
        if "before_model" in self.run.agent.hooks:
            request.messages = [replace(message) for message in messages]  # it may edit them in place
            request.tools = [ToolSpec(tool.name, tool.description, deepcopy(tool.parameters)) for tool in tools]
            request = await self.run.hook("before_model", request, self.context)
            request.messages = well_formed(as_messages(request.messages))
        return request

    async def _reviewed(self, reply: Reply) -> Reply:
        if "after_model" not in self.run.agent.hooks:
            return reply
        text, reasoning = reply.text, reply.reasoning
        reply = replace(cast(Reply, await self.run.hook("after_model", reply, self.context)), output=None)
        if (reply.text, reply.reasoning) != (text, reasoning):  # these may hold what the hook took out
            reply.native, reply.reasoning = None, "" if reply.reasoning == reasoning else reply.reasoning
        return reply

    def _fault(self, reply: Reply) -> str | None:
        if self.output and reply.complete and not reply.tool_calls:
            try:
                self.output.parse(reply.text)
            except ValueError as fault:
                return str(fault)
        return None

    def _with_id(self, call: ToolCall, key: str) -> ToolCall:
        own = ToolCall(str(call.tool), {}, self.run.mint(key), call.provider_id or call.id, call.malformed)
        try:
            own.params = through_json({**(call.params or {})})
        except (TypeError, ValueError):
            own.malformed = call.params if isinstance(call.params, str) else "(not a JSON object that can be read)"
        return own


def _with_summary(system: str, summary: str) -> str:
    return f"{system}\n\n[Summary of the earlier conversation]\n{summary}".lstrip() if summary else system
