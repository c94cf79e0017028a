"""`context.answer_with`: a call that the pattern's own code answers, and that every replay enters again."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from openagents.actions import Final, Steps
from openagents.concurrency import threads
from openagents.config.arguments import misfits
from openagents.context import Context
from openagents.engine.allowance import Allowance, CountedCall
from openagents.engine.dispatch import act
from openagents.engine.run import AgentRun
from openagents.engine.scope import Scope
from openagents.engine.strays import Folded, Unoffered
from openagents.engine.timers import Timer
from openagents.engine.tools import Call
from openagents.errors import Pause, ToolError, sole, suggest
from openagents.journal.records import Effect, Result, Start
from openagents.journal.values import as_text
from openagents.messages import ToolCall
from openagents.protocols import Tool
from openagents.signatures import path_text


@dataclass(slots=True)
class AnsweredAction(ToolCall):
    call_class: Callable[..., Call] = field(default=Call, repr=False, compare=False)


def _made_by(call_class: Callable[..., Call], call: ToolCall) -> ToolCall:
    return AnsweredAction(call.tool, call.params, call.id, call.provider_id, call.malformed, call_class=call_class)


def answer_with(call: ToolCall, steps: Callable[[Context], Any], max_results_mb: float | None) -> ToolCall:
    return _made_by(partial(Answered, steps, max_results_mb), call)


def _fitting(schema: dict[str, Any], params: dict[str, Any]) -> dict[str, Any]:
    if faults := misfits(params, schema):
        raise ValueError(
            " ".join(f"{path_text((*x.path,))}: {x.message:.300}.".removeprefix(": ") for x in faults[:10])
        )
    return params


class Sealed(Scope):
    """The inside of a call that has ended. Code that asks for more than the journal holds is unwound."""

    async def effects(self, *wanted: tuple[str, Any]) -> list[Effect]:
        effects = await super().effects(*wanted)
        self.paused = not all(effect.outcome for effect in effects)
        self.check()
        return effects

    def expect_nothing(self, instead: Effect | str, *, from_forks: bool) -> None:
        """The recorded result stands, whichever way the code goes."""


class Answered(Call):
    """It is validated and passes `before_tool`. Approval and `after_tool` apply to the calls made inside it."""

    reruns = True

    def __init__(
        self,
        steps: Callable[[Context], Any],
        max_results_mb: float | None,
        run: AgentRun,
        scope: Scope,
        effect: Effect,
        call: ToolCall,
    ) -> None:
        super().__init__(run, scope, effect, call)
        self.steps = steps
        self._allowance = None if max_results_mb is None else Allowance(max_results_mb)
        self.tool: Tool = Tool(
            call.tool, "", {}, self._take_steps, idempotent=True, timeout_ms=None, retries=0, sequential=True
        )

    async def execute(self) -> None:
        if self.effect.outcome and self.effect.get(Start):
            await self._is_held_up()
            sealed = Sealed(self.scope.replay, self.effect.key, "tool", can_pause=False)
            with suppress(Exception, Pause):
                await self._take_steps({}, self.run.context_for(sealed))
            self.scope.replay.skip_inside(self.effect)
        await super().execute()

    async def _work_out_result(self) -> Result:
        """The model reads only this result, so it must say which of the calls inside were edited."""
        result = await super()._work_out_result()
        replay = self.scope.replay
        notes = ""
        for call_id, pending in replay.log.gated.items() if replay.log else ():
            decision = replay.decisions.get(call_id)
            if decision and decision.params is not None and pending.key.rpartition("/")[0] == self.effect.key:
                was = as_text(pending.given)
                now = as_text(decision.params)
                notes += f'[The approver changed the arguments of "{decision.tool}" from {was} to {now}.]\n'
        if notes and result.error is None:
            result.shown = notes + result.text
        elif notes:
            result.error = notes + result.text
        return result

    async def _admit(self, context: Context) -> tuple[Tool, dict[str, Any]]:
        if isinstance(name := self.call.tool, Unoffered):
            raise ToolError(f'Unknown tool "{name:.200}". {suggest(name, name.offered)}')
        if self.call.malformed is not None:
            return await super()._admit(context)  # which refuses it
        if not self.effect.get(Start):
            await self._check(context)
        return self.tool, {}

    async def _check(self, context: Context) -> None:
        asked = self.call
        await self._pass_before_tool(context)
        changed = self.call
        self.call = asked
        # The pattern's steps already have the arguments, so a change could not reach them.
        if changed.tool != asked.tool or changed.params | asked.params != changed.params:
            raise ToolError(f'A before_tool hook changes this call of "{asked.tool}", which cannot run changed.')
        if (schema := self.run.schemas.get(asked.tool)) is not None:
            self._validated(replace(self.tool, parameters=schema, validate=partial(_fitting, schema)))
        elif own := self.run.setup.tools.get(asked.tool):
            self._validated(own)

    async def _shown(self, value: Any, context: Context) -> Result:
        return self._as_result(value)

    async def _take_steps(self, arguments: dict[str, Any], context: Context) -> Any:
        scope: Scope = context._scope
        try:
            content = await self._until_final(scope, Steps(self.call.tool, self.steps, context, threads.call))
        except (Exception, BaseExceptionGroup) as caught:
            if isinstance(error := sole(caught), Exception):
                # Told of a failure, the model would repeat the recorded calls that were not reached.
                scope.expect_nothing(f'failed in "{self.call.tool}"', from_forks=True)
            raise error from error.__cause__
        scope.expect_nothing(f'answered "{self.call.tool}"', from_forks=True)
        return content

    async def _until_final(self, scope: Scope, actions: Steps) -> Any:
        timeout = self.run.setup.limits.step_timeout_ms / 1000
        reply: Any = None
        with Timer(scope.replay, scope.key) as timer:
            try:
                while True:
                    timer.set(timeout)
                    action = await actions.next(reply, scope.check)
                    timer.set(math.inf)
                    if isinstance(action, Final):
                        scope.record_failures()
                        return action.content
                    if isinstance(action, ToolCall | list):
                        action = [*map(self._inner, action)] if isinstance(action, list) else self._inner(action)
                    reply = await act(self.run, scope, action)
            finally:
                await actions.aclose()
        raise ToolError(str(self.run.exceeded("step_timeout_ms")), outcome="unknown")

    def _inner(self, call: ToolCall) -> ToolCall:
        if isinstance(name := self.call.tool, Folded):
            call = name.confine(call)
        if self._allowance is None or isinstance(call, AnsweredAction):
            return call
        return _made_by(partial(CountedCall, self._allowance), call)
