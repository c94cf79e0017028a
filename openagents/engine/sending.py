"""Makes an ask's request from its conversation, and passes it along the `around_model` hooks to a model.

The order is: the user's hooks, `fallback`, `window`, `retry`, then `before_model`, the `innermost` hooks, and last
`ModelExchange.ask_once`.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from openagents.attachments import all_inline
from openagents.citations import moved_citations
from openagents.config.build import HookMethod, Model
from openagents.context import Context, as_messages
from openagents.engine import conversation, edited_turns, hooks
from openagents.engine.history import unread_turns
from openagents.engine.hook_send import (
    NO_WATCHERS,
    HookSend,
    Watchers,
    call_users_hook,
    is_same_request,
    system_text,
    taken_back,
)
from openagents.engine.lending import editable
from openagents.engine.models import ModelExchange, Outgoing, Receipt
from openagents.engine.requests.outlining import Provenance
from openagents.engine.run import AgentRun
from openagents.errors import LimitExceeded, PluginError
from openagents.journal.records import Sent
from openagents.journal.values import canonical, digest
from openagents.messages import Message, Reply, Request, ToolSpec, Usage, well_formed
from openagents.outputs import OutputType
from openagents.send import Meter, NamedTurn, RequestParts

ReplaceTools = Callable[[Sequence[ToolSpec]], Sequence[ToolSpec]]


@dataclass(slots=True)
class Sender:
    """Gets one reply. It is made anew each time that the model is told to answer again.

    Attributes:
        instead: Replaces the conversation, and `extra` follows it.
        expects_words: Whether an empty reply may be a passing failure.
        replace_tools: Puts other tools in place of those that hooks leave in a request.
        outright: The tools that are offered as they are, even if they are deferred.
        is_guarded: Whether its messages may quote what a hook keeps from the journal.
        of_history: Whether `extra` follows the earlier turns, in place of the run's own messages.
        is_system_edited: Whether a hook of the user's has changed the system message.
        chain: The `around_model` hooks, the outermost first.
        system: The system message, `turns` the rest, and `messages` both as the first hook is given them.
    """

    context: Context
    exchange: ModelExchange
    instead: list[Message] | None
    extra: list[Message]
    output: OutputType | None
    expects_words: bool
    replace_tools: ReplaceTools | None = None
    outright: Sequence[str] = ()
    is_guarded: bool = False
    of_history: bool = False
    is_system_edited: bool = False
    _has_sent: bool = False
    _prepared: tuple[Outgoing, list[Model]] | None = None
    _refusal: tuple[LimitExceeded, HookMethod] | None = None  # with the innermost hook that raised it
    run: AgentRun = field(init=False)
    chain: list[HookMethod] = field(init=False)
    system: str = field(init=False)
    turns: list[NamedTurn] = field(init=False)
    messages: list[Message] = field(init=False)

    async def through_hooks(
        self, models: list[Model], tools: Sequence[ToolSpec], options: dict[str, Any]
    ) -> tuple[Reply, Outgoing, Receipt | None]:
        """The reply, the request that it answers, and its receipt if a model gave it."""
        run = self.exchange.run
        self.run = run
        self.chain = [*run.agent.default_hooks.values()]
        if run.hooks.runs_inside_asks:
            listed = run.hooks.get("around_model", ())
            outer = [hook for hook in listed if not hook.is_innermost]
            inner = [hook for hook in listed if hook.is_innermost]
            self.chain = hooks.not_running([*outer, *self.chain, *inner], run.replay)
        self._read_conversation()
        if self.instead is None:
            self.exchange.conversation = self.messages
        request = Request(self.messages, tools, self.output.shown if self.output else None, {**options})
        request.series = run.reuse.series(self.messages, is_apart=self.instead is not None)
        try:
            reply = await self.pass_to(0, request, models, stream=True, is_aside=False, watchers=NO_WATCHERS)
        except BaseException as error:
            with suppress(PluginError):  # a memo that cannot be stored must not hide this failure
                run.memos.commit()
            if self._refusal and error is self._refusal[0]:
                self._stop_at_limit(*self._refusal)
            raise
        run.memos.commit()

        receipt = await self.exchange.choose(reply)
        is_models_own = receipt is not None and receipt.usage is reply.usage
        if reply.tool_calls and not is_models_own:  # it must not call a tool that `before_model` keeps from this run
            outgoing = await self.prepare(request, models)
        elif receipt:
            outgoing = receipt.outgoing
        else:
            outgoing = Outgoing(request, request, "", None, request.tools)
        return reply, outgoing, receipt

    def _stop_at_limit(self, error: LimitExceeded, hook: HookMethod) -> None:
        """A limit on the whole run halts it, or a tool or a sub-agent would report it as one failed call."""
        outermost = self.run.lineage[0]
        if any(map(hook.is_same, outermost.hooks.get("around_model", ()))):
            outermost.replay.halt(error)

    def _read_conversation(self) -> None:
        """Notes join the system message, since many servers allow only one."""
        system = [self.run.setup.instructions]
        given = self.instead
        if given is None:
            system += conversation.notes(self.run)
            self.turns = conversation.session_turns(self.run, self.extra)
            if self.of_history:
                self.turns[-1] = self.turns[-1]._replace(messages=[*self.extra])
        else:
            if given and given[0].role == "system":
                system = [given[0].text]
                given = given[1:]
            self.turns = conversation.turns_apart(given, self.extra)
        if self.output:
            system.append(self.output.instruction)

        self.system = "\n\n".join(filter(None, system))
        self.messages = conversation.messages_in(self.turns)
        if self.system:
            self.messages.insert(0, Message("system", self.system))

    def pass_to(
        self, index: int, request: Request, models: list[Model], stream: bool, is_aside: bool, watchers: Watchers
    ) -> Awaitable[Reply]:
        """Call the hook at that place in the chain, or after the last one the model."""
        if index == len(self.chain):
            return self._ask_model(request, models, stream, is_aside, watchers)
        hook = self.chain[index]
        send = HookSend(self, index, models, stream, is_aside, watchers)
        return self._call_innermost(hook, request, send) if hook.is_innermost else self._call(hook, request, send)

    async def _call_innermost(self, hook: HookMethod, request: Request, send: HookSend) -> Reply:
        await self.prepare(request, send.models)  # so that what `before_model` asks is not asked inside the hook
        try:
            return await self._call(hook, request, send)
        except LimitExceeded as error:
            if self._refusal is None or self._refusal[0] is not error:
                self._refusal = error, hook
            raise

    def _call(self, hook: HookMethod, request: Request, send: HookSend) -> Awaitable[Reply]:
        reply: Awaitable[Reply]
        if not hook.is_builtin:
            reply = call_users_hook(hook, request, send)
        elif "context" in hook.wanted:
            reply = hook.method(request, send, self.context)
        else:
            reply = hook.method(request, send)
        return reply

    async def _ask_model(
        self, request: Request, models: list[Model], stream: bool, is_aside: bool, watchers: Watchers
    ) -> Reply:
        outgoing = await self.prepare(request, models)
        for function in watchers.before_sending:
            await function()
        # For those since the ask began. Only a hook or a wait gives cause to go through the lists and dicts again.
        self.run.reuse.look_for_changes(in_containers=self.run.hooks.runs_inside_asks or self._has_sent)
        self._has_sent = True
        on_paid = partial(_add_to_each, watchers.meters) if watchers.meters else None
        is_own = not is_aside and watchers.unedited is None
        came = (is_own and self._sources(outgoing)) or self._provenance(outgoing, is_aside, watchers.unedited)
        reply = await self.exchange.ask_once(outgoing, came, models[0], stream=stream, on_paid=on_paid)
        if folding := self.run.setup.folding:
            reply.tool_calls = [*map(folding.unfold, reply.tool_calls or ())]
        return reply

    def _sources(self, outgoing: Outgoing) -> list[int] | None:
        """Those of an ordinary request."""
        if self.instead is not None or outgoing.is_changed or outgoing.is_folded or self.is_guarded:
            return None
        request = outgoing.request
        has_only_turns = self.system == outgoing.instructions and request.messages == self.messages
        return self.run.growth.sources(self.run, request, self.messages, self.turns if has_only_turns else None)

    def _provenance(self, outgoing: Outgoing, is_aside: bool, unedited: list[Message] | None) -> Provenance:
        """What a hook writes is not stored, since it may add a secret, or reword the whole conversation each time."""
        given = outgoing.given.messages
        is_apart = is_aside or self.instead is not None
        is_changed = outgoing.is_changed or unedited is not None
        is_sealed = self.is_guarded or (is_changed and is_apart)
        instructions = outgoing.instructions
        if is_sealed and self.is_system_edited:
            instructions = ""

        before_hooks = None
        if is_changed:
            is_as_given = unedited is None or is_aside
            before_hooks = self.run.reuse.formed(outgoing.given if is_as_given else Request(unedited or []))
            if self.is_system_edited and instructions:  # the ask's record keeps that in any case
                before_hooks = [Message("system", instructions), *(x for x in before_hooks if x.role != "system")]
        may_be_cut = given is not self.messages and not is_aside and unedited is None
        uncut = self.messages if may_be_cut else None
        unread = 0 if is_apart else unread_turns(self.run)
        has_notes = is_apart or not self.turns[1:] or self.turns[0].number is not None
        return Provenance(
            instructions, before_hooks, uncut, given, unread, is_apart, is_sealed, outgoing.is_folded, has_notes
        )

    def _folded(self, request: Request) -> Request:
        if (folding := self.run.setup.folding) is None:
            return request
        choices = [request.options.get("tool_choice"), getattr(self.exchange.first.config, "tool_choice", None)]
        return folding.fold(request, {*self.outright, *(name for name in choices if isinstance(name, str))})

    async def prepare(self, given: Request, models: list[Model]) -> Outgoing:
        """Pass a request through `before_model` and make it well formed, unless that has just been done."""
        run = self.run
        if run.memos.commit():  # they may say how the request was made
            await run.replay.flush()
        if self._prepared:
            outgoing, its_models = self._prepared
            if its_models is models and (given is outgoing.given or given == outgoing.given):
                return outgoing

        request = Request(run.reuse.formed(given), given.tools, given.output_schema, given.options, series=given.series)
        is_changed = False
        if "before_model" in run.hooks:
            unchanged = request
            request = await self._before_model(request)
            if request.messages is not unchanged.messages:
                request.messages = all_inline(well_formed(request.messages))
                self.is_system_edited |= system_text(request) != system_text(given)
            is_changed = not is_same_request(request, unchanged)
        if run.journal.has_named_files:
            with run.replay.using_store():
                await run.journal.read_files(request.messages)

        # Notes and summaries have records of their own. A pattern's own system message may quote a draft.
        instructions = run.setup.instructions
        if self.instead and self.instead[0].role == "system":
            instructions = ""
        elif self.is_system_edited:
            instructions = system_text(request)

        folded = None
        if self.replace_tools:
            folded = request.tools
            request.tools = self.replace_tools(request.tools)
        allowed = request.tools
        unfolded = request
        request = self._folded(request)
        if run.replay.watch:
            await run.replay.watch.before_request(run, self._as_sent(request, models))
        outgoing = Outgoing(given, request, instructions, folded, allowed, is_changed, request is not unfolded)
        self._prepared = outgoing, models
        return outgoing

    async def _before_model(self, request: Request) -> Request:
        reuse = self.run.reuse
        with reuse.loan("before_model", request) as loan:
            own = editable(request, loan.lend(request.messages) if loan else None)
            left: Request = await self.run.hooks.apply("before_model", own, self.context)
            if loan:
                return taken_back(left, request, loan, reuse)
        left.messages = as_messages(left.messages)
        return left

    def _as_sent(self, request: Request, models: list[Model]) -> Sent:
        names = [model.config.model for model in models]
        tools = [[tool.name, tool.description, tool.parameters] for tool in request.tools]
        # The headers and the query may hold API keys.
        options = {name: x for name, x in request.options.items() if name not in ("headers", "query")}
        text = canonical([names, request.messages, tools, request.output_schema, options])
        return Sent(ask_key=self.exchange.key, digest=digest(text, 24), sample=self.run.sample)

    def split(self, request: Request, is_aside: bool) -> RequestParts:
        tools = self.replace_tools(request.tools) if self.replace_tools else request.tools
        tools = self._folded(Request([], tools, options=request.options)).tools
        is_apart = self.instead is not None
        unread = 0 if is_apart else unread_turns(self.run)
        corrections = len(self.extra)
        if self.extra and self.extra[0].role == "user":
            corrections -= 1
        if request.messages is self.messages:
            return RequestParts(self.system, self.turns, tools, corrections, unread, is_apart)

        system = ""
        messages = request.messages
        if messages and messages[0].role == "system":
            system = messages[0].text
            messages = messages[1:]
        known = conversation.messages_in(self.turns)
        if messages[: len(known)] == known:
            added = messages[len(known) :]
            *earlier, last = self.turns
            turns = [*earlier, last._replace(messages=[*last.messages, *added])]
            return RequestParts(system, turns, tools, corrections + len(added), unread, is_apart)

        is_hooks_own = is_aside or (_has_reply(known) and not _has_reply(messages))
        if is_hooks_own or (is_apart and not edited_turns.has_same_shape(messages, known)):
            return RequestParts(system, conversation.turns_apart(messages, []), tools, 0, 0, True)
        if edited_turns.has_same_shape(messages, known):
            turns = edited_turns.edited_in_place(messages, self.turns)
        else:
            turns = edited_turns.rearranged(messages, self.turns)
        return RequestParts(system, turns, tools, corrections, unread, is_apart)

    async def reviewed(self, reply: Reply, after_each: Callable[[Reply], None] | None = None) -> Reply:
        """The reply as `after_model` leaves it."""
        text = reply.text
        reasoning = reply.reasoning
        citations = reply.citations
        if "after_model" in self.run.hooks:  # without it, the scope may be the pattern's, which must keep no reply
            self.context._current_scope().latest_reply = reply
        left = await self.run.hooks.apply("after_model", reply, self.context, after_each=after_each)
        reviewed: Reply = replace(left, output=None)
        if (reviewed.text, reviewed.reasoning) != (text, reasoning):  # these may hold what the hook took out
            reviewed.native = None
            if reviewed.citations == citations:
                reviewed.citations = moved_citations(citations, text, reviewed.text, keep_all=False)
            if reviewed.reasoning == reasoning:
                reviewed.reasoning = ""
        return reviewed


def _add_to_each(meters: Sequence[Meter], usage: Usage, is_priced: bool) -> None:
    for meter in meters:
        meter.add(usage)
        meter.is_priced &= is_priced


def _has_reply(messages: list[Message]) -> bool:
    return any(message.role == "assistant" for message in messages)
