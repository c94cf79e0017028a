"""What a run holds while it goes on. Each agent in it, the first and any sub-agent, has a frame."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NoReturn

import anyio

from openagents.concurrency.bus import EventBus
from openagents.concurrency.threads import call
from openagents.config.build import HOOK_ARGUMENTS, BuiltAgent
from openagents.context import Context, Engine, History
from openagents.engine.failures import blame
from openagents.engine.ledger import Ledger
from openagents.engine.output import OutputType
from openagents.engine.recorded import RecordedRun, Turns
from openagents.engine.scope import Scope, digest
from openagents.errors import LimitExceeded
from openagents.events import Event, EventData, EventName
from openagents.messages import Message, Reply, ToolCall, Usage


@dataclass(slots=True)
class Run:
    """`nonce` makes call ids and idempotency keys unique even if a run id is used again elsewhere."""

    ledger: Ledger
    recorded: RecordedRun | None
    nonce: str
    deps: Any
    turns: Turns
    engine: Engine
    bus: EventBus
    listener: Callable[[Event], None] | None
    waiting: dict[int, ToolCall] = field(default_factory=dict)
    answer_was_streamed: bool = False

    def pending_calls(self) -> list[ToolCall]:
        return [call for _, call in sorted(self.waiting.items())]

    def mint(self, key: str, length: int = 9) -> str:
        return digest(self.nonce + key, length)


class Caller(Scope):
    """A scope, with whose it is. `can_pause` is false inside a tool that must not be entered twice."""

    def __init__(self, frame: "Frame", key: str, role: Literal["pattern", "memory", "tool"], can_pause: bool):
        super().__init__(frame.run.ledger, key)
        self.frame, self.role, self.can_pause = frame, role, can_pause
        self.span = key if role == "tool" else frame.key


# Inside `once`, a context's effects belong to that once: they are not asked for again when it is served.
redirected: ContextVar[tuple[Caller, Caller] | None] = ContextVar("redirected", default=None)


def caller_of(context: Context) -> Caller:
    scope: Caller = context._scope
    redirection = redirected.get()
    return redirection[1] if redirection and redirection[0] is scope else scope


class Frame:
    def __init__(
        self, run: Run, agent: BuiltAgent, message: Message, output: OutputType | None,
        key: str = "", caller: Caller | None = None,
    ) -> None:  # fmt: skip
        self.run, self.agent, self.output, self.key, self.caller = run, agent, output, key, caller
        self.limits = agent.config.runtime
        self.lineage: list[Frame] = [*(caller.frame.lineage if caller else ()), self]
        self.usage = run.recorded.usage(below=key) if run.recorded else Usage()
        self.tools = dict(agent.tools)
        self.given_history: list[Message] = []
        self.open_calls: list[ToolCall] = []
        self.last_reply: tuple[str, Reply] | None = None
        self.asks = self.dropped_turns = 0
        journal = run.ledger.journal
        self.scope = Caller(self, key, "pattern", caller.can_pause if caller else True)
        self.context = Context({
            "agent_id": agent.config.id, "session_id": journal.session_id, "run_id": journal.run_id,
            "input_text": message.text, "deps": run.deps, "state": run.ledger.state.live, "scratch": {},
            "history": History(run.turns, 0 if caller else journal.turn), "memory_view": {}, "messages": [message],
            "tools": self.tools, "tool_results": [], "_engine": run.engine, "_scope": self.scope,
        })  # fmt: skip

    def context_for(self, scope: Caller, **fields: Any) -> Context:
        key = self.run.mint(scope.key, 32)
        return Context(vars(self.context) | {"_scope": scope, "idempotency_key": key, **fields})

    def emit(self, name: EventName, data: EventData, span: str | None = None, parent: str | None = None) -> None:
        """Spans are effect keys; by default the event belongs to this frame's own."""
        run = self.run
        if run.listener or run.bus.subscriptions:
            journal, nonce = run.ledger.journal, run.nonce
            if span is None:
                span, parent = self.key, self.caller.span if self.caller else None
            event = Event(
                name, journal.session_id, journal.run_id, data, run.bus.next_sequence(), time.time(),
                self.agent.config.id, nonce + span, None if parent is None else nonce + parent,
            )  # fmt: skip
            if run.bus.subscriptions:
                run.bus.publish(event)
            if run.listener:
                run.listener(event)

    async def hook(self, point: str, *values: Any) -> Any:
        """Pass the first value through the hooks at this point."""
        arguments = dict(zip(HOOK_ARGUMENTS[point], values, strict=True))
        subject = HOOK_ARGUMENTS[point][0]
        for name, method, wanted in self.agent.hooks.get(point, ()):
            with blame(f'hook "{name}"'):
                replacement = await self.call_in_time(partial(method, **{key: arguments[key] for key in wanted}))
                if subject in ("request", "reply", "call") and not isinstance(replacement, type(values[0]) | None):
                    raise TypeError(f"{point} must return a {type(values[0]).__name__} or None")
            if replacement is not None:
                arguments[subject] = replacement
        return arguments[subject]

    async def call_in_time(self, function: Callable[..., Any], *args: Any) -> Any:
        with anyio.move_on_after(self.limits.step_timeout_ms / 1000):
            return await call(function, *args)
        raise self.exceeded("step_timeout_ms")

    def exceeded(self, limit: str) -> LimitExceeded:
        return LimitExceeded(
            f'Agent "{self.agent.config.id}" went over {limit} ({getattr(self.limits, limit)}). '
            f"Raise runtime.{limit} and resume the run, or start a new one.",
            limit=limit,
            usage=self.usage,
        )

    def spend(self, usage: Usage) -> None:
        for frame in self.lineage:
            frame.usage.add(usage)

    def check_budgets(self, more_tool_calls: int = 0) -> None:
        for frame in self.lineage:
            usage, limits = frame.usage, frame.limits
            if limits.max_total_tokens is not None and usage.total_tokens > limits.max_total_tokens:
                self._over(frame, "max_total_tokens")
            if limits.max_cost is not None and usage.cost > limits.max_cost:
                self._over(frame, "max_cost")
            if limits.max_tool_calls is not None and usage.tool_calls + more_tool_calls > limits.max_tool_calls:
                self._over(frame, "max_tool_calls")

    def count_ask(self) -> None:
        for frame in self.lineage:
            frame.asks += 1
            if frame.asks > frame.limits.max_model_calls:
                self._over(frame, "max_model_calls")

    def _over(self, frame: "Frame", limit: str) -> NoReturn:
        if frame.caller is None:  # or a tool or sub-agent would report it as one failed call
            self.run.ledger.halt(frame.exceeded(limit))
        raise frame.exceeded(limit)
