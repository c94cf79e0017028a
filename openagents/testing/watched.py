"""The context of a pattern under check. It sees the faults that the engine would quietly make good."""

import json
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import anyio

from openagents import ConfigError, Context, Final, ProviderError, Reply, StandingCalls, ToolCall, ToolError, outputs
from openagents.actions import Action
from openagents.context import as_messages
from openagents.engine.answered import AnsweredAction
from openagents.journal.values import through_json
from openagents.testing import laws
from openagents.testing.relay import Observed, called
from openagents.testing.search import brief
from openagents.testing.trial import current, effect_key, spelled
from openagents.testing.values import variants
from openagents.testing.world import latency

MAX_REFUSALS = 1000
PAUSE = "the pause for approval"
WAIT_PAUSE = "the pause for its wait"


class Watched(Observed):
    def __init__(self, context: Context) -> None:
        trial = current.get()
        super().__init__(context, trial.react, trial.clock)
        trial.run.actions = []
        self._trial, self._refusals = trial, 0

    @contextmanager
    def _effect(self, pause: str = PAUSE) -> Iterator[None]:
        trial = self._trial
        try:
            yield
        except (ProviderError, ToolError, GeneratorExit):
            trial.shape.append("failure")
            raise
        except BaseException as error:
            self._stopped_by(error, pause)
            self._refusals += 1
            if self._refusals > MAX_REFUSALS:
                if trial.interruption:
                    self._went_on("tries again for ever")
                trial.clock.give_up(f"It catches {type(error).__name__} and tries again for ever.")
            raise

    def _stopped_by(self, error: BaseException, pause: str = PAUSE) -> None:
        trial = self._trial
        if not isinstance(error, anyio.get_cancelled_exc_class()):
            if isinstance(error, GeneratorExit):
                trial.interruption = "GeneratorExit"
            elif not isinstance(error, Exception | BaseExceptionGroup):
                trial.interruption = pause
        elif trial.cancelled:
            trial.interruption = "the cancellation"
        else:
            trial.cancelled_itself = True
            trial.shape.append("cancelled")

    def _went_on(self, how: str) -> None:
        run = self._trial.run
        run.messages, run.tool_results, run.state = self.messages, self.tool_results, self.state
        if self._trial.interruption:
            advice = "Catch Exception, not BaseException, or raise it again."
            self._trial.object_to(laws.CANCELS, f"It caught {self._trial.interruption} and {how}. {advice}")

    async def ask(self, messages: Any = None, **options: Any) -> Reply:
        trial, is_own = self._trial, not isinstance(messages, str | None)
        try:
            sent = as_messages(messages if is_own else self.messages)
        except ConfigError as error:
            trial.object_to(laws.REQUESTS, str(error))
            raise
        # A side question may be about calls that have yet to run, and a timeout may have cut them short.
        is_main = options.get("keep", messages is None and options.get("output_type") is None)
        whole = (is_own or is_main) and not (trial.cancelled_itself or trial.interruption)
        if fault := laws.request_fault(sent, in_order=is_own, whole=whole):
            trial.tell("pattern", f"asks with the messages [{', '.join(message.role for message in sent[-8:])}]")
            trial.object_to(laws.REQUESTS, fault)
        trial.shape.append((type(messages), options.get("output_type") is None, options.get("tools") is None))
        with self._effect():
            return await super().ask(sent if is_own else messages, **options)

    async def call_tool(self, tool_id: str, params: Mapping[str, Any] | None = None) -> Any:
        self._trial.shape.append("call")
        with self._effect():
            return await super().call_tool(tool_id, params)

    async def sleep(self, duration: Any, *, interruptible: bool = False) -> None:
        with self._effect(WAIT_PAUSE):
            await super().sleep(duration, interruptible=interruptible)

    async def wait_for(self, name: str, timeout: Any = None, *, interruptible: bool = False) -> Any:
        with self._effect(WAIT_PAUSE):
            return await super().wait_for(name, timeout, interruptible=interruptible)

    async def undo(self) -> StandingCalls:
        self._trial.shape.append("undo")
        with self._effect():
            return await super().undo()

    async def once(self, name: str, function: Callable[[], Any | Awaitable[Any]]) -> Any:
        async def as_before() -> Any:
            await trial.effect(
                trial.world.delays.setdefault(effect_key.get(), latency(trial.effects)), f'once("{name}")'
            )
            value = through_json(await called(trial.clock, function))
            return through_json(trial.world.values.setdefault(effect_key.get(), value))

        trial = self._trial
        trial.shape.append("once")
        with self._effect():
            return await super().once(name, as_before)

    async def run_agent(
        self, agent: Any, input_text: str, *, output_type: Any = None, with_sources: bool = False
    ) -> Any:
        name = getattr(agent, "name", agent)
        typed = outputs.output_type(output_type or getattr(agent, "output_type", None))
        text = await self.once(f"{name}: {input_text}", lambda: f"Answer of {name}{self._trial.world.mark}")
        return typed.parse(json.dumps(variants(typed.shown, text)[0])) if typed else text

    def _acts(self, action: Action) -> None:
        trial = self._trial
        trial.run.actions.append(action)
        calls = [action] if isinstance(action, ToolCall) else action if isinstance(action, list) else []
        trial.shape.append((action.__class__, min(len(calls), 2)))
        if len(trial.run.actions) > trial.actions_told:  # after a pause, it takes the same actions again
            trial.actions_told += 1
            if isinstance(action, Final):
                trial.tell("pattern", f"answers {brief(action.content)}")
            else:
                trial.tell("pattern", f"yields {', '.join(map(spelled, calls))}" if calls else "continues")
        for call in calls:
            if not isinstance(call, AnsweredAction) and (fault := trial.world.fault_in(call)):
                trial.object_to(laws.ACTIONS, fault)
