"""`context.ask`: one journaled effect, however many requests it takes to get a usable reply."""

from copy import deepcopy
from dataclasses import replace
from typing import Any, cast

from openagents.context import Context, as_messages
from openagents.engine import memory
from openagents.engine.models import Exchange
from openagents.engine.replay import Scope
from openagents.engine.run import Run
from openagents.errors import ConfigError, OutputError, ProviderError, suggest
from openagents.journal.records import LABELS, Ask, Partial, through_json
from openagents.messages import Message, Reply, Request, ToolCall, ToolSpec, well_formed
from openagents.outputs import output_type

PROVIDER_OPTIONS = ("tool_choice", "headers", "query", "body")


async def ask(context: Context, arguments: dict[str, Any]) -> Reply:
    question = Question(context, arguments)
    run, scope = question.run, question.scope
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
    reply: Reply = replace(record.reply, tool_calls=run.note_strays(record))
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
        self.tools = [*map(self._tool, arguments.get("tools", context.tools.values() if is_pattern else ()))]
        self.was_streamed = False

    def _tool(self, tool: str | ToolSpec) -> ToolSpec:
        if isinstance(tool, str) and tool not in self.context.tools:
            raise ConfigError(f'ask(tools=...): the agent has no tool "{tool}". {suggest(tool, self.context.tools)}')
        return self.context.tools[tool] if isinstance(tool, str) else tool

    def identity(self) -> list[Any] | None:
        """What tells this ask from others in a replay."""
        identity = [
            self.instead or self.prompt,
            [tool.name for tool in self.tools] if "tools" in self.arguments else None,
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
        try:
            while True:
                request, reply = await self._within_window(exchange, extra, tools)
                offered = [tool.name for tool in request.tools]
                has_strayed = any(call.tool not in offered for call in reply.tool_calls)
                reply = await self._reviewed(reply)
                if not (fault := self._fault(reply)):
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
                tools = []  # without tools, a server can be made to follow the schema
            calls = reply.tool_calls if reply.complete else ()
            reply.tool_calls = [self._with_id(call, f"{key}#{index}") for index, call in enumerate(calls)]
        except BaseException:
            await exchange.discard()
            if exchange.said:
                run.journal.add(Partial(text="".join(exchange.said)))
            raise
        self.was_streamed = bool(exchange.said)
        record = exchange.accept(reply)
        record.kept, record.prompt, record.offered = self.keep, self.prompt or (), offered if has_strayed else None
        record.private, record.spoken = run.is_private, spoken
        return record

    async def _within_window(
        self, exchange: Exchange, extra: list[Message], tools: list[ToolSpec]
    ) -> tuple[Request, Reply]:
        """A reply, after dropping as many of the oldest turns as the model's context needs."""
        while True:
            self.run.check_budgets()
            earlier = memory.earlier_turns(self.run) if self.instead is None else []
            request = await self._request(earlier, extra, tools)
            try:
                return request, await exchange.send(request, can_trim=bool(earlier))
            except ProviderError as error:
                if not (error.context_overflow and earlier) or exchange.was_heard:
                    raise
                self.run.dropped_turns += (count := max(len(earlier) // 2, 1))
                exchange.emit("model.trimmed", {"count": count})

    async def _request(self, earlier: list[list[Message]], extra: list[Message], tools: list[ToolSpec]) -> Request:
        """Notes join the system message, since many servers allow only one, and first."""
        system, messages = [self.run.setup.instructions], self.instead
        if messages is None:
            system += memory.notes(self.run)
            messages = [*(message for turn in earlier for message in turn), *as_messages(self.context.messages)]
        elif messages and messages[0].role == "system":
            system, messages = [messages[0].text], messages[1:]
        text = "\n\n".join(filter(None, [*system, self.output.instruction if self.output else ""]))
        messages = well_formed([*([Message("system", text)] if text else ()), *messages, *extra])
        options = {name: self.arguments[name] for name in PROVIDER_OPTIONS if name in self.arguments}
        request = Request(messages, tools, self.output.schema if self.output else None, options)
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
