"""One run of a pattern in a world, and the stand-ins through which the engine reaches that world."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property, partial
from typing import Any
from unittest.mock import patch

import anyio
from anyio.lowlevel import checkpoint

from openagents import Context, ProviderError, Reply, Request, Tool, ToolCall, ToolError
from openagents.engine.scope import Scope
from openagents.journal.reader import RunLog
from openagents.journal.records import Effect, Part
from openagents.testing import laws
from openagents.testing.clock import Clock
from openagents.testing.plugins import Toolset
from openagents.testing.scenario import CheckedRun, Outcome, Scenario
from openagents.testing.search import Broken, brief
from openagents.testing.wakings import Wakings
from openagents.testing.world import PERSISTENT, SLOW_S, Cast, World, latency

current: ContextVar["Trial"] = ContextVar("trial")
effect_key: ContextVar[str] = ContextVar("effect_key", default="")


@contextmanager
def effects_keyed() -> Iterator[None]:
    """Have `effect_key` hold the journal's own key for the effect under way.

    The world's answers are kept under it. A count of our own would part from the journal's when trio starts alike
    tasks in another order, and a resumed run would then be given one task's reply twice.
    """
    perform = Scope.perform

    async def keyed(scope: Scope, effect: Effect, *args: Any, **options: Any) -> Any:
        token = effect_key.set(effect.key)
        try:
            return await perform(scope, effect, *args, **options)
        finally:
            with suppress(ValueError):  # an abandoned task is finalized in another context
                effect_key.reset(token)

    with patch.object(Scope, "perform", keyed):
        yield


class Trial:
    """`cancel_at` is the index of the effect during which the run is cancelled, or as a float, the time."""

    clock: Clock
    scope: anyio.CancelScope

    def __init__(self, world: World, scenario: Scenario, react: Callable[..., Any], cancel_at: float | None = None):
        self.world, self.react, self.cancel_at = world, react, cancel_at
        self.run = CheckedRun(scenario)
        self.story: list[str] = []
        self.shape: list[object] = []
        self.requests: dict[str, Request] = {}
        self.fault: Broken | None = None
        self.effects = self.new_lines = self.actions_told = 0
        self.call_keys: dict[str, str] = {}
        self.tools_called: list[str] = []
        self.cancelled = self.cancelled_itself = self.cleaned_up = False
        self.interruption: str | None = None
        self.wakings = Wakings(self)
        self._tries: Counter[str] = Counter()

    @cached_property
    def log(self) -> RunLog:
        return RunLog(self.run.records)

    @cached_property
    def is_sequential(self) -> bool:
        """Whether one task asked for all its effects."""
        return not any(part.forked for part in self.log.of(Part))

    @property
    def is_steered(self) -> bool:
        """Whether the model may have said the same thing twice."""
        return len(self.world.replies) >= PERSISTENT or any(request.output_schema for request in self.run.requests)

    def tell(self, who: str, what: str) -> None:
        self.story.append(f"{who:<8}{what}")

    def object_to(self, law: str, detail: str) -> None:
        self.fault = self.fault or Broken(law, detail)

    async def effect(self, seconds: float, what: str) -> None:
        self.effects += 1
        self.cleaned_up = self.cancelled
        if isinstance(self.cancel_at, int) and self.effects - 1 == self.cancel_at:
            self._cancel(what)
        await self.clock.sleep(seconds)

    async def cancel_in_wait(self, began: float) -> None:
        """Nothing of ours is on the pattern's stack to see this cancellation arrive."""
        await anyio.sleep(began + 1e-5)
        self.interruption = "the cancellation"
        self._cancel("a wait of the pattern's own")

    def _cancel(self, during: str) -> None:
        self.tell("caller", f"cancels the run during {during}")
        self.cancelled = True
        self.scope.cancel()

    async def complete(self, request: Request) -> Reply:
        await checkpoint()
        if self.cancelled and not self.interruption:
            self.object_to(laws.CANCELS, "It shields itself from cancellation, and went on to ask the model again.")
        self._tries[key := effect_key.get()] += 1
        key += f"#{self._tries[key]}"
        self.requests[key] = request = replace(request, messages=[replace(m) for m in request.messages])
        self.run.requests.append(request)
        reply, seconds = self.world.reply(key, request)
        if seconds == SLOW_S:
            self.tell("model", f"takes {SLOW_S // 60} minutes")
        await self.effect(seconds, "a model call")
        if isinstance(reply, ProviderError):
            self.tell("model", f"fails: {reply}")
            raise reply
        parts = [brief(reply.text)] if reply.text or not reply.tool_calls else []
        parts += [f"calls {', '.join(map(spelled, reply.tool_calls))}"] if reply.tool_calls else []
        self.tell("model", " ".join(parts) + ("" if reply.complete else f" (finish_reason: {reply.finish_reason})"))
        return reply

    async def invoke(self, tool: Tool, params: dict[str, Any], context: Context) -> Any:
        self.tools_called.append(tool.name)
        call = spelled(ToolCall(tool.name, params))
        outcome = await self._attempt(call)
        result = self.world.result(tool.name, params, outcome)
        for key in self.world.cast.scratch_keys[tool.name]:
            context.scratch[key] = result
        self.tell("tool", f"{call} returns {brief(result)}")
        return result

    async def undo(self, call: str) -> None:
        await self._attempt(f"the undo of {call}")
        self.tell("tool", f"{call} is undone")

    async def _attempt(self, call: str) -> Outcome:
        outcome, index = self.world.outcome(effect_key.get())
        if outcome == "timeout":
            self.tell("tool", f"{call} times out")
        await self.effect(2 * SLOW_S if outcome == "timeout" else latency(index), call)
        if outcome == "fail":
            self.tell("tool", f"{call} fails")
            raise ToolError("The tool failed.")
        return outcome

    def decide(self, call: ToolCall) -> bool:
        approved = self.world.outcomes[self.call_keys[call.id]][0] != "deny"
        if call.repeats:
            self.tell("run", "pauses, as that may repeat a call in doubt")
        self.tell("user", f"{'approves' if approved else 'denies'} {spelled(call)}, and the run is resumed")
        return approved


def spelled(call: ToolCall) -> str:
    arguments = ", ".join(f"{name}={brief(value, 50)}" for name, value in call.params.items())
    return f"{call.tool}({arguments if call.malformed is None else call.malformed})"


def _fake_undo(tool: Tool) -> Callable[..., Any]:
    async def undo() -> None:
        await current.get().undo(f"a call of {tool.name}")

    undo.__name__ = f"undo {tool.name}"
    return undo


class StandIns(Toolset):
    """The agent's provider, toolset and hook. Each call goes to the trial that it belongs to."""

    def __init__(self, cast: Cast) -> None:
        super().__init__(map(self._stand_in, cast.tools.values()))

    def _stand_in(self, tool: Tool) -> Tool:
        invoke = partial(self._invoke, tool)
        approval = partial(self._gate, tool)
        # Any reconcile may fail to tell, so the pattern must cope with an unknown outcome all the same.
        follow_ups: dict[str, Any] = {"reconcile": None, "undo": tool.undo and _fake_undo(tool)}
        tool = replace(tool, deferred=False)  # a search would only keep the model from the pattern's paths
        return replace(tool, invoke=invoke, approval=approval, timeout_ms=SLOW_S * 1000, retries=0, **follow_ups)

    async def complete(self, request: Request) -> Reply:
        return await current.get().complete(request)

    async def before_tool(self, call: ToolCall) -> None:
        current.get().call_keys[call.id] = effect_key.get()

    async def _invoke(self, tool: Tool, params: dict[str, Any], context: Context) -> Any:
        return await current.get().invoke(tool, params, context)

    async def _gate(self, tool: Tool, context: Context) -> bool:
        return current.get().world.needs_approval(effect_key.get(), tool)
