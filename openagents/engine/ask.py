"""`context.ask`: one journaled effect, however many requests it takes to get a usable reply."""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from openagents.config.folding import MAX_OFFERED
from openagents.context import Context, as_messages, redirected
from openagents.engine import interjections
from openagents.engine.briefings import note_briefing
from openagents.engine.models import Outgoing, Receipt
from openagents.engine.previews import PartialOutput, Preview, SubAgentText
from openagents.engine.requests.outlining import name_prompt
from openagents.engine.reviewing import ReviewedExchange, ShownOutput, sent_back
from openagents.engine.run import AgentRun
from openagents.engine.scope import Scope
from openagents.engine.sending import ReplaceTools, Sender
from openagents.engine.strays import note_folded, note_strays
from openagents.engine.written_calls import written_call
from openagents.errors import ConfigError, HandedOff, OutputError, Refused, Retry, StoreError, sole, suggest
from openagents.journal.records import LABELS, Ask, Partial
from openagents.journal.values import through_json
from openagents.messages import Message, Reply, Request, ToolCall, ToolSpec
from openagents.outputs import output_type

PROVIDER_OPTIONS = ("tool_choice", "headers", "query", "body", "temperature", "max_tokens")
NOT_A_CALL = 'That was only text, so "{}" did not run. Make a real tool call, or else answer in plain words.'
CHECK_TEMPLATE = "Check that the server's chat template supports tools."
log = logging.getLogger("openagents")


async def ask(context: Context, arguments: dict[str, Any]) -> Reply:
    question = Question(context, arguments)
    run = question.run
    scope = question.scope
    if run.next_agent and scope.role == "pattern":
        raise HandedOff
    if scope.role != "memory":
        run.count_ask()
    [effect] = await scope.effects((LABELS["model"], question.identity()))
    is_new = effect.outcome is None
    if question.keep and (run.interjections or run.replay.launches):
        await interjections.before_ask(run, effect)
    ask_model = question.ask_model_with_hooks if run.hooks.runs_inside_asks else question.ask_model
    record = await scope.perform(
        effect,
        Ask,
        partial(ask_model, effect.key),
        may_change_state=run.hooks.runs_inside_asks,
        may_defer=question.leads_straight_to_a_record,
    )
    scope.asks += 1 + record.asks_of_hooks
    if not is_new:
        for _ in range(record.asks_of_hooks):
            run.count_ask()
    if is_new:
        run.replay.doubts.mark_told(record)
    if record.schemas:
        run.schemas.update(record.schemas)
    has_strays = record.offered is not None or record.folded is not None or run.stray_calls
    reply = _patterns_copy(record.reply, note_strays(run, record) if has_strays else record.reply.tool_calls[:])
    if question.output and reply.complete and not reply.tool_calls:
        try:
            reply.output = question.output.parse_recorded(reply.text)
        except ValueError as fault:
            raise OutputError(
                f"The recorded reply is not of this output type: {fault}", text="" if record.private else reply.text
            ) from fault
    if question.keep:
        message = reply.as_message()
        context.messages.extend([*question.prompt, message])
        run.growth.add_reply(record, question.exact, message)
        run.open_calls += reply.tool_calls
    if scope.role == "pattern":
        run.last_ask = record
    run.check_budgets()
    return reply


def _patterns_copy(reply: Reply, calls: list[ToolCall]) -> Reply:
    """The pattern may change it, and the record must stay as it is. This is far quicker than `replace`."""
    own = Reply(reply.text, calls, reply.finish_reason, reply.usage, reply.reasoning, reply.origin, reply.native)
    own.attachments = reply.attachments
    own.citations = reply.citations
    return own


class Question:
    """The arguments of one ask, with their defaults. `instead` replaces the conversation, and `prompt` follows it."""

    def __init__(self, context: Context, arguments: dict[str, Any]) -> None:
        self.context = context
        self.arguments = arguments
        self.run: AgentRun = context._run
        self.scope: Scope = context._current_scope()
        given = arguments.get("messages")
        own_type = arguments.get("output_type")
        is_pattern = self.scope.role == "pattern"
        self.prompt = [Message("user", given)] if isinstance(given, str) else []
        self.instead = None if given is None or self.prompt else as_messages(given)
        self.keep: bool = is_pattern and arguments.get("keep", given is None and own_type is None)
        self.stream = is_pattern and arguments.get("stream", self.keep and own_type is None)
        self.output = self.run.output if self.keep else None
        if own_type is not None:
            self.output = output_type(own_type)
        self.of_history = "of_history" in arguments
        if self.of_history and (self.keep or not self.prompt):
            raise ConfigError("ask(of_history=True) is a side question. Give its prompt as a string, without keep.")
        has_agents_tools = is_pattern or self.of_history
        self.replace_tools: ReplaceTools | None = None
        self.tool_names: list[str] = []
        self.tools: list[ToolSpec] = []
        self.outright: list[str] = []
        if "tools" in arguments:
            self._choose_tools(arguments["tools"])
        elif has_agents_tools and self.run.setup.disabled:
            self._choose_tools(context.tools.values())
        elif has_agents_tools:
            self.tools = [*context.tools.values()]
        self.offered: list[str] | None = None  # the request's tools, if the model called another
        self.exact: Request | None = None  # the request, if its record rebuilds just that and a later one may extend it

    def _choose_tools(self, wanted: Collection[str | ToolSpec] | ReplaceTools) -> None:
        if callable(wanted):
            self.replace_tools = wanted
            wanted = self.context.tools.values()
        self.tool_names = [tool if isinstance(tool, str) else tool.name for tool in wanted]
        self.tools = [self._tool(tool) for tool in wanted if getattr(tool, "name", tool) not in self.run.setup.disabled]
        if len(self.tools) <= MAX_OFFERED:
            self.outright = [tool for tool in wanted if isinstance(tool, str)]

    def _tool(self, tool: str | ToolSpec) -> ToolSpec:
        if isinstance(tool, str) and tool not in self.context.tools:
            raise ConfigError(f'ask(tools=...): the agent has no tool "{tool}". {suggest(tool, self.context.tools)}')
        return self.context.tools[tool] if isinstance(tool, str) else tool

    def identity(self) -> list[Any] | None:
        """What tells this ask from others in a replay."""
        if not self.arguments:
            return None
        tools = "folded" if self.replace_tools else self.tool_names  # stored keys hash this word
        identity = [
            self.instead or self.prompt,
            tools if "tools" in self.arguments else None,
            self.output.schema if self.output and "output_type" in self.arguments else None,
            self.arguments.get("tool_choice"),
        ]
        return identity if any(identity) else None

    def leads_straight_to_a_record(self, record: Ask) -> bool:
        """Whether a call's start or the turn's end comes next, with no wait and no code of the user's before it."""
        run = self.run
        if run.key or run.hooks or self.scope is not run.scope or not run.agent.only_relays:
            return False
        if calls := record.reply.tool_calls:
            tools = [run.setup.tools.get(call.tool) for call in calls]
            return all(tool and not tool.approval for tool in tools)
        writes_back = any("writeback" in memory.methods for memory, _ in run.agent.memories)
        return not (writes_back or run.output or run.events.is_observed)

    async def ask_model_with_hooks(self, key: str) -> Ask:
        """A replay skips the hooks, so the effects that they ask for must belong to this ask."""
        inside = Scope(self.run.replay, key, "tool", can_pause=False)
        token = redirected.set((self.context._scope, inside))
        try:
            record = await self.ask_model(key)
        finally:
            redirected.reset(token)
        record.asks_of_hooks = inside.asks
        return record

    async def ask_model(self, key: str) -> Ask:
        run = self.run
        is_private = run.is_private
        is_spoken = self.stream and not (is_private or run.key)
        # What may yet be rejected or rewritten is held back until it is final.
        checkers = run.hooks.get("after_model", ())
        is_held = bool(checkers) and any(hook.withholds for hook in checkers)
        streamed_kinds: tuple[str, ...] = ()
        if is_spoken and not is_held:
            streamed_kinds = ("reasoning",) if self.output else ("text", "reasoning")
            if not checkers:  # a listener cannot be told to forget a call
                streamed_kinds += ("tool_call",)

        exchange = ReviewedExchange(run, key, streamed_kinds)
        preview = self._preview(key, is_held) if self.stream and not is_private else None
        if not is_held:
            exchange.speech.preview = preview
        try:
            reply, outgoing, receipt = await self._usable_reply(exchange)
            reply.tool_calls = self._calls_with_ids(reply, f"{key}#")
        except BaseException as error:
            exchange.fail(error)
            await exchange.discard()
            await self._keep_what_was_said(exchange, error)
            raise
        finally:
            await exchange.close()

        if preview:
            preview.end(reply)
        if preview and run.key:
            run.said = "" if reply.tool_calls else reply.text

        tools = outgoing.request.tools
        record = exchange.accept(reply, receipt)
        record.kept = self.keep
        record.prompt = self.prompt or ()
        record.offered = self.offered
        if reply.tool_calls:
            note_folded(run, record, outgoing)
        if reply.tool_calls and (self.replace_tools or "tools" in self.arguments):
            record.schemas = self._own_schemas(tools, reply) or None
        record.private = is_private
        record.spoken = is_spoken
        record.sample = run.sample
        outline = record.outline
        briefed = receipt.outgoing if receipt and (outline or record.ordinary) else outgoing
        note_briefing(record, briefed.instructions, briefed.request.tools, run.briefings)
        if self.prompt and outline:
            name_prompt(outline, self.prompt[0])
        elif record.ordinary or (outline and outline.can_be_extended):
            self.exact = briefed.request
        return record

    async def _keep_what_was_said(self, exchange: ReviewedExchange, error: BaseException) -> None:
        if not (said := exchange.speech.said):
            return
        if isinstance(sole(error), Refused):  # a hook let it stream, and has now turned it down
            return exchange.speech.restart()
        self.run.journal.add(Partial(text="".join(said), ask_key=exchange.key))
        # At once, or followers would hear it after whatever the pattern says next.
        with suppress(StoreError):  # the next write meets that too
            await self.run.journal.flush()

    def _preview(self, key: str, is_held: bool) -> Preview | None:
        run = self.run
        events = run.events
        if run.key:
            return SubAgentText(events, key) if not self.output and events.wants("agent.delta") else None
        if self.output and not is_held and events.wants("output.partial"):
            return PartialOutput(events, key, self.output)
        return None

    async def _usable_reply(self, exchange: ReviewedExchange) -> tuple[Reply, Outgoing, Receipt | None]:
        """Ask until the reply passes the hooks, is of the output type, and is no call written as text."""
        run = self.run
        models = exchange.build(self.arguments["llm"]) if "llm" in self.arguments else run.setup.models
        exchange.first = models[0]
        if run.replay.watch:
            run.replay.watch.before_ask(run, exchange.key)
        options = {name: value for name, value in self.arguments.items() if name in PROVIDER_OPTIONS}
        is_pattern = self.scope.role == "pattern"
        extra = self.prompt
        tools = self.tools
        replace_tools = self.replace_tools
        retries_left = run.setup.limits.output_retries
        was_corrected = False
        is_guarded = bool(run.hooks) and self._may_quote_unscreened()
        while True:
            sender = Sender(
                self.context,
                exchange,
                self.instead,
                extra,
                self.output,
                expects_words=is_pattern,
                replace_tools=replace_tools,
                outright=self.outright,
                is_guarded=is_guarded or exchange.has_rejected,
                of_history=self.of_history,
            )
            reply, outgoing, receipt = await sender.through_hooks(models, tools, options)
            offered = [tool.name for tool in outgoing.request.tools]
            if run.setup.folding:
                offered = [*dict.fromkeys([*offered, *(tool.name for tool in outgoing.allowed)])]
            has_strayed = any(call.tool not in offered for call in reply.tool_calls)
            self.offered = offered if has_strayed else None
            rejection = None
            if "after_model" in run.hooks:
                keep_in_step = ShownOutput(self.output, reply).after_hook if self.output else None
                draft = reply.text
                try:
                    reply = await sender.reviewed(reply, keep_in_step)
                except Retry as retry:
                    rejection = retry
                    exchange.has_rejected = True
                if exchange.speech.said and (rejection or reply.text != draft):
                    exchange.speech.restart()

            fault = None
            if rejection:
                fault = str(rejection) or "A check rejected it."
            elif self.output:
                fault = self._fault(reply)
            is_typed_answer = self.output and not fault
            if not (is_typed_answer or rejection) and (tool := written_call(reply, offered)):
                if not (was_corrected or exchange.speech.said):
                    was_corrected = True
                    await exchange.discard()
                    extra = [*extra, reply.as_message(), Message("user", NOT_A_CALL.format(tool))]
                    continue
                log.warning('The model wrote a call of "%s" as text, so it did not run. %s', tool, CHECK_TEMPLATE)
            if not fault:
                return reply, outgoing, receipt

            if not retries_left:
                raise self._given_up(reply, fault, is_rejected=rejection is not None) from rejection
            await exchange.discard()
            retries_left -= 1
            calls = self._calls_with_ids(reply, f"{exchange.key}#rejected.{retries_left}.")
            extra = [*extra, *sent_back(replace(reply, tool_calls=calls), fault)]
            # Without tools, a server can be made to follow the schema. But the model may need one to find the answer.
            needs_only_schema = not rejection and (run.usage.tool_calls or not retries_left)
            tools = [] if needs_only_schema else self.tools
            replace_tools = None if needs_only_schema else self.replace_tools

    def _may_quote_unscreened(self) -> bool:
        """A tool may ask about what it has found, before `after_tool` has seen that."""
        hooks = self.run.hooks
        screens_tools = "after_tool" in hooks or "on_tool_error" in hooks
        return hooks.is_inside_one or (screens_tools and self.scope.role == "tool")

    def _given_up(self, reply: Reply, fault: str, *, is_rejected: bool) -> OutputError:
        if is_rejected:
            return OutputError(
                f"An after_model hook rejected the model's last reply: {fault.rstrip('.')}. "
                "Have Retry say how to mend it, or raise runtime.output_retries."
            )
        return OutputError(
            f"The model's answer is not of the output type: {fault} "
            "Simplify the type, or raise runtime.output_retries.",
            text="" if self.run.is_private else reply.text,
        )

    def _own_schemas(self, offered: Sequence[ToolSpec], reply: Reply) -> dict[str, Any]:
        called = {call.tool for call in reply.tool_calls}
        own = [tool for tool in offered if tool.name in called and tool.name not in self.context.tools]
        return {tool.name: through_json(tool.parameters) for tool in own}

    def _fault(self, reply: Reply) -> str | None:
        if self.output and reply.complete and not reply.tool_calls:
            try:
                self.output.parse(reply.text)
            except ValueError as fault:
                return str(fault)
        return None

    def _calls_with_ids(self, reply: Reply, prefix: str) -> list[ToolCall]:
        calls = reply.tool_calls if reply.complete else ()
        return [self._with_id(call, f"{prefix}{index}") for index, call in enumerate(calls)]

    def _with_id(self, call: ToolCall, key: str) -> ToolCall:
        own = ToolCall(str(call.tool), {}, self.run.mint(key), call.provider_id or call.id, call.malformed)
        try:
            own.params = through_json({**(call.params or {})})
        except (TypeError, ValueError):
            own.malformed = call.params if isinstance(call.params, str) else "(not a JSON object that can be read)"
        return own
