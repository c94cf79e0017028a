"""`context.ask`: one journaled effect, however many requests it takes to get a usable reply."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

from openagents.context import Context
from openagents.engine.frame import caller_of
from openagents.engine.models import Exchange
from openagents.engine.output import output_type
from openagents.engine.prompt import compose, earlier_turns
from openagents.errors import ConfigError, OutputError, ProviderError, suggest
from openagents.messages import Message, Reply, Request, ToolCall, ToolSpec, Usage, well_formed
from openagents.records import parse_reply, through_json

OPTIONS = {"tool_choice", "headers", "query", "body"}


class Ask:
    def __init__(self, context: Context, arguments: dict[str, Any]) -> None:
        self.context, self.arguments = context, arguments
        self.scope = caller_of(context)
        self.frame = frame = self.scope.frame
        given, own_type = arguments.get("messages"), arguments.get("output_type")
        is_pattern = self.scope.role == "pattern"
        self.prompt = [Message("user", given)] if isinstance(given, str) else []
        self.instead = None if given is None or self.prompt else [Message.parse(m) for m in given]
        self.keep = is_pattern and arguments.get("keep", given is None and own_type is None)
        self.stream = is_pattern and not frame.caller and arguments.get("stream", self.keep and own_type is None)
        self.output = frame.output if self.keep and own_type is None else output_type(own_type)
        self.tools: list[ToolSpec] = [*frame.tools.values()] if is_pattern else []
        if "tools" in arguments:
            self.tools = [self._tool(tool) for tool in arguments["tools"]]

    def _tool(self, tool: str | ToolSpec) -> ToolSpec:
        if isinstance(tool, str) and tool not in self.frame.tools:
            raise ConfigError(f'ask(tools=...): the agent has no tool "{tool}". {suggest(tool, self.frame.tools)}')
        return self.frame.tools[tool] if isinstance(tool, str) else tool

    async def perform(self) -> Reply:
        frame, arguments = self.frame, self.arguments
        if self.scope.role != "memory":
            frame.count_ask()
        identity = arguments and [
            self.instead or self.prompt,
            [tool.name for tool in self.tools] if "tools" in arguments else None,
            self.output.schema if self.output and "output_type" in arguments else None,
            arguments.get("tool_choice"),
        ]
        [effect] = self.scope.claim(("a model call", identity if identity and any(identity) else None))
        record = await self.scope.perform(effect, "ask", lambda: self._live(effect.key))
        reply: Reply = record["reply"] if isinstance(record["reply"], Reply) else parse_reply(record["reply"])
        if self.output and reply.complete and not reply.tool_calls:
            try:
                reply.output = self.output.parse(reply.text)
            except ValueError as fault:
                raise OutputError(f"The recorded reply is not of this output type: {fault}", text=reply.text) from fault
        if self.keep:
            frame.context.messages.extend([*self.prompt, reply.as_message()])
            frame.open_calls += reply.tool_calls
        if self.scope.role == "pattern":
            frame.last_reply = effect.key, reply
        frame.check_budgets()
        return reply

    async def _live(self, key: str) -> dict[str, Any]:
        frame, hooks = self.frame, self.frame.agent.hooks
        # Text that may yet be rejected or rewritten is held back until it is settled.
        unsettled = self.output or "after_model" in hooks or "on_output" in hooks
        aloud = (
            () if not self.stream else ("reasoning", "tool_call") if unsettled else ("text", "reasoning", "tool_call")
        )
        exchange = Exchange(self.scope, key, aloud)
        try:
            reply = await self._until_valid(exchange)
        except BaseException:
            if exchange.said:
                self.scope.ledger.journal.add("partial", {"text": "".join(exchange.said)})
            raise
        if self.stream and "on_output" not in hooks:
            if reply.text and not exchange.said:
                exchange.emit("model.delta", {"text": reply.text})
            frame.run.answer_was_streamed = not reply.tool_calls
        record = {"reply": reply, "provider": exchange.model.provider, "model": exchange.model.config.model}
        return record | ({"kept": True} if self.keep else {}) | ({"prompt": self.prompt} if self.prompt else {})

    async def _until_valid(self, exchange: Exchange) -> Reply:
        extra, tools, usage = self.prompt[:], self.tools, Usage()
        for retries_left in range(self.frame.limits.output_retries, -1, -1):
            reply = await self._fitted(exchange, extra, tools)
            usage.add(reply.usage)
            if not self.output or reply.tool_calls or not reply.complete:
                break
            try:
                self.output.parse(reply.text)
                break
            except ValueError as fault:
                if not retries_left:
                    raise OutputError(
                        f"The model's answer is not of the output type: {fault} "
                        "Simplify the type, or raise runtime.output_retries.",
                        text=reply.text,
                    ) from fault
                extra += [reply.as_message(), Message("user", f"That answer is invalid. {fault} Give it again.")]
                tools = []  # without tools, a server can be made to follow the schema
        reply.usage = usage
        return reply

    async def _fitted(self, exchange: Exchange, extra: list[Message], tools: list[ToolSpec]) -> Reply:
        """A reply, after dropping as many of the oldest turns as the model's context needs."""
        frame, hooks = self.frame, self.frame.agent.hooks
        options = {name: self.arguments[name] for name in self.arguments if name in OPTIONS}
        while True:
            frame.check_budgets()
            earlier = earlier_turns(frame) if self.instead is None else []
            messages, spare = compose(frame, earlier, self.instead, extra, self.output), len(earlier)
            request = Request(messages, tools, self.output.schema if self.output else None, options)
            if "before_model" in hooks:
                request.messages = [replace(message) for message in messages]  # it may edit them in place
                request.tools = [ToolSpec(tool.name, tool.description, deepcopy(tool.parameters)) for tool in tools]
                request = await frame.hook("before_model", request, self.context)
                request.messages = well_formed(map(Message.parse, request.messages))
            try:
                reply = await exchange.send(request, can_trim=spare > 0)
                break
            except ProviderError as error:
                if not (error.context_overflow and spare) or exchange.heard:
                    raise
                frame.dropped_turns += (count := max(spare // 2, 1))
                exchange.emit("model.trimmed", {"count": count})
        if "after_model" in hooks:
            text, usage = reply.text, reply.usage
            reply = replace(await frame.hook("after_model", reply, self.context), usage=usage)
            reply.native = reply.native if reply.text == text else None  # it may hold the old text
        reply.output = None
        reply.tool_calls = [
            ToolCall(call.tool, through_json(call.params), frame.run.mint(f"{exchange.key}#{index}"),
                     call.provider_id or call.id, call.malformed)
            for index, call in enumerate(reply.tool_calls if reply.complete else ())
        ]  # fmt: skip
        return reply
