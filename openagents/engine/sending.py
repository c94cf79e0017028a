"""Makes an ask's request from its conversation, and passes it along the `around_model` hooks to a model.

The order is: the user's hooks, `fallback`, the window, `retry`, and last `Exchange.send`.
"""

from collections.abc import Awaitable, Callable, Collection, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import anyio

from openagents.concurrency.threads import blame
from openagents.config.build import HookMethod, Model
from openagents.config.models import LLMConfig
from openagents.context import Context, as_messages
from openagents.engine import hooks, memory
from openagents.engine.fitting import joined, with_system
from openagents.engine.models import Exchange, Outgoing, Receipt, names_of
from openagents.engine.run import AgentRun, failure
from openagents.engine.scope import Scope
from openagents.engine.windowed import within_window
from openagents.errors import PluginError, ProviderError, public_text
from openagents.events import EventData
from openagents.journal.records import Sent
from openagents.journal.values import canonical, digest
from openagents.messages import Message, Reply, Request, ToolSpec, well_formed
from openagents.outputs import OutputType

Fold = Callable[[Sequence[ToolSpec]], Sequence[ToolSpec]]
Stage = Callable[[Request, "Link"], Awaitable[Reply]]

OUTLIVED = "A call of send outlived its around_model hook. Await it inside the hook."


@dataclass(slots=True)
class Sender:
    """Gets one reply. It is made anew each time that the model is told to answer again.

    Attributes:
        instead: Replaces the conversation, and `extra` follows it.
        expects_words: Whether an empty reply may be a passing failure.
        fold: Puts other tools in place of those that hooks leave in a request.
        system: The system message, `turns` the rest, and `messages` both as the first hook is given them.
    """

    context: Context
    exchange: Exchange
    instead: list[Message] | None
    extra: list[Message]
    output: OutputType | None
    expects_words: bool
    fold: Fold | None = None
    is_summary: bool = False
    run: AgentRun = field(init=False)
    stages: list[Stage] = field(init=False)
    system: str = field(init=False)
    turns: list[memory.Shown] = field(init=False)
    messages: list[Message] = field(init=False)

    async def send(
        self, models: list[Model], tools: Sequence[ToolSpec], options: dict[str, Any]
    ) -> tuple[Reply, Outgoing, Receipt | None]:
        """The reply, the request that it answers, and its receipt if a model gave it."""
        self.run = self.exchange.run
        self.stages = _stages(self.run)
        self._read_conversation()
        request = Request(self.messages, tools, self.output.shown if self.output else None, {**options})
        reply = await Link(self, 0, models, True, None)(request)

        receipt = await self.exchange.choose(reply)
        is_models_own = receipt is not None and receipt.usage is reply.usage
        if reply.tool_calls and not is_models_own:  # it must not call a tool that `before_model` keeps from this run
            outgoing = await self.prepare(request, models)
        elif receipt:
            outgoing = receipt.outgoing
        else:
            outgoing = Outgoing(request, request, "", None, "", ())
        return reply, outgoing, receipt

    def _read_conversation(self) -> None:
        """Notes join the system message, since many servers allow only one."""
        system = [self.run.setup.instructions]
        given = self.instead
        if given is None:
            system += memory.notes(self.run)
            self.turns = memory.conversation(self.run, self.extra)
        else:
            if given and given[0].role == "system":
                system = [given[0].text]
                given = given[1:]
            self.turns = memory.aside(given, self.extra)
        self.system = joined(*system, self.output.instruction if self.output else "")
        self.messages = with_system(self.system, memory.as_sent(self.turns))

    async def prepare(
        self, given: Request, models: list[Model], preface: str = "", repairs: Collection[str] = ()
    ) -> Outgoing:
        """Pass a request through `before_model`, and make it well formed."""
        run = self.run
        request = Request(well_formed(given.messages), given.tools, given.output_schema, given.options)
        if "before_model" in run.hooks:
            request = await run.hooks.apply("before_model", _editable(request), self.context)
            request.messages = well_formed(as_messages(request.messages))

        # Notes and summaries have records of their own. A pattern's own system message may quote a draft.
        instructions = run.setup.instructions
        if self.instead and self.instead[0].role == "system":
            instructions = ""
        elif "before_model" in run.hooks or "around_model" in run.hooks:
            system = "\n\n".join(message.text for message in request.messages if message.role == "system")
            if system != joined(self.system, preface):
                instructions = system

        folded = None
        if self.fold:
            folded = [tool.name for tool in request.tools]
            request.tools = self.fold(request.tools)
        if run.replay.watch:
            await run.replay.watch.before_request(run, self._as_sent(request, models))
        return Outgoing(given, request, instructions, folded, preface, repairs)

    def _as_sent(self, request: Request, models: list[Model]) -> Sent:
        names = [model.config.model for model in models]
        tools = [[tool.name, tool.description, tool.parameters] for tool in request.tools]
        options = {name: x for name, x in request.options.items() if name not in ("headers", "query")}  # keys
        text = canonical([names, request.messages, tools, request.output_schema, options])
        return Sent(ask_key=self.exchange.key, digest=digest(text, 24), sample=self.run.sample)

    async def reviewed(self, reply: Reply) -> Reply:
        """The reply as `after_model` leaves it."""
        text = reply.text
        reasoning = reply.reasoning
        if "after_model" in self.run.hooks:  # or the current scope is the pattern's own
            self.context._current_scope().latest_reply = reply
        reviewed: Reply = replace(await self.run.hooks.apply("after_model", reply, self.context), output=None)
        if (reviewed.text, reviewed.reasoning) != (text, reasoning):  # these may hold what the hook took out
            reviewed.native = None
            if reviewed.reasoning == reasoning:
                reviewed.reasoning = ""
        return reviewed


class Link:
    """The `Send` that one stage is given. It leads to the stage at `depth`, and after the last one to the model.

    Attributes:
        models: The model to ask, and then its fallbacks.
        outgoing: What the window has prepared, so that a retry need not pass `before_model` again.
    """

    def __init__(
        self, sender: Sender, depth: int, models: list[Model], stream: bool, outgoing: Outgoing | None
    ) -> None:
        self.sender = sender
        self.depth = depth
        self.models = models
        self.stream = stream
        self.outgoing = outgoing
        self.llm = models[0].config

    async def __call__(self, request: Request, *, llm: Any = None, stream: bool = True) -> Reply:
        sender = self.sender
        models = self.models if llm is None else self._models_for(llm)
        stream = stream and self.stream
        outgoing = self.outgoing
        if later := sender.stages[self.depth :]:
            return await later[0](request, Link(sender, self.depth + 1, models, stream, outgoing))
        assert outgoing
        if request is not outgoing.given and request != outgoing.given:
            outgoing = await sender.prepare(request, models, outgoing.preface, outgoing.repairs)
        return await sender.exchange.send(outgoing, models[0], stream=stream)

    def _models_for(self, llm: Any) -> list[Model]:
        for index, model in enumerate(self.models):
            if model.config is llm:
                return self.models[index:]
        return self.sender.exchange.build(llm)

    @property
    def fallbacks(self) -> list[LLMConfig]:
        others = self.models[1:]
        return [model.config for model in others] if others else []

    @property
    def was_heard(self) -> bool:
        return self.sender.exchange.speech.failure is not None

    def is_empty(self, reply: Reply) -> bool:
        sender = self.sender
        if reply.tool_calls or reply.text.strip() or not reply.complete or not sender.expects_words:
            return False
        return not sender.run.usage.tool_calls and all(message.role == "user" for message in sender.context.messages)

    async def announce_retry(self, error: ProviderError, attempt: int, delay_s: float) -> None:
        await self.sender.exchange.discard()
        timing: EventData = {"attempt": attempt, "delay_ms": delay_s * 1000}
        self.sender.exchange.emit("model.retry", names_of(self.models[0]) | failure(error) | timing)

    async def announce_fallback(self, llm: Any, error: ProviderError) -> None:
        await self.sender.exchange.discard()
        self.sender.exchange.emit("model.fallback", names_of(self._models_for(llm)[0]) | {"error": public_text(error)})


class CheckedLink(Link):
    """For a user's hook, whose every request after its first counts towards `max_model_calls`."""

    def __init__(self, link: Link) -> None:
        super().__init__(link.sender, link.depth, link.models, link.stream, link.outgoing)
        self._scope: Scope = link.sender.context._current_scope()
        self._has_sent = False
        self._is_closed = False
        self._under_way: dict[anyio.CancelScope, anyio.Event] = {}

    async def __call__(self, request: Request, *, llm: Any = None, stream: bool = True) -> Reply:
        if not isinstance(request, Request):
            raise TypeError(f"send takes a Request, not {type(request).__name__}")
        if self._is_closed:
            raise PluginError(OUTLIVED)
        if self._has_sent:
            self.sender.run.count_ask()
            self._scope.asks += 1
        self._has_sent = True

        request = replace(request, messages=as_messages(request.messages))
        with anyio.CancelScope() as sending:
            self._under_way[sending] = anyio.Event()
            try:
                reply = await super().__call__(request, llm=llm, stream=stream)
            finally:
                self._under_way.pop(sending).set()
            self._scope.latest_reply = reply
            return reply
        raise PluginError(OUTLIVED)

    async def close(self) -> None:
        """Cancel what the hook left in other tasks, since a reply that came later would be paid for off the record."""
        self._is_closed = True
        for sending in self._under_way:
            sending.cancel()
        with anyio.CancelScope(shield=True):
            for ended in [*self._under_way.values()]:
                await ended.wait()


def _stages(run: AgentRun) -> list[Stage]:
    fallback = run.agent.standing_hooks["fallback"]
    retry = run.agent.standing_hooks["retry"]
    if not run.hooks.runs_inside_asks:
        return [fallback.method, within_window, retry.method]
    outer = hooks.not_running([*run.hooks.get("around_model", ()), fallback], run.replay)
    inner = hooks.not_running([retry], run.replay)
    return [*map(_as_stage, outer), within_window, *map(_as_stage, inner)]


def _as_stage(hook: HookMethod) -> Stage:
    return hook.method if hook.is_builtin else partial(_call_users_hook, hook)


async def _call_users_hook(hook: HookMethod, request: Request, link: Link) -> Reply:
    """It may edit its request and keep its reply, so the run shares neither with it."""
    sender = link.sender
    send = CheckedLink(link)
    arguments = {"request": _editable(request), "send": send, "context": sender.context}
    with blame(f'hook "{hook.name}"'), hooks.running(hook, sender.run.replay):
        try:
            reply = await hook.method(**{name: arguments[name] for name in hook.wanted})
        finally:
            await send.close()
        if not isinstance(reply, Reply | str):
            raise TypeError("around_model must return a Reply or a string")
    if isinstance(reply, str):
        return Reply(reply)
    calls = [replace(call) for call in reply.tool_calls or ()]
    return Reply(reply.text or "", calls, reply.finish_reason, reply.usage, reply.reasoning, reply.origin, reply.native)


def _editable(request: Request) -> Request:
    messages = [replace(message) for message in request.messages]
    tools = [ToolSpec(tool.name, tool.description, deepcopy(tool.parameters)) for tool in request.tools]
    return Request(messages, tools, request.output_schema, {**request.options})
