"""Tool calls: the start is on record before a tool runs, and its result after."""

import math
import time
from copy import deepcopy
from dataclasses import replace
from typing import Any

import anyio
from pydantic import ValidationError

from openagents.context import Context, ToolResult
from openagents.engine.approval import approved_arguments, needs_approval
from openagents.engine.failures import Pause, sole
from openagents.engine.frame import Caller, Frame
from openagents.engine.ledger import Effect
from openagents.engine.models import backoff, failure
from openagents.engine.recorded import UNKNOWN, calls_inside, result_message
from openagents.engine.scope import since
from openagents.errors import OpenAgentsError, Refused, ToolError, describe, suggest
from openagents.events import EventData, EventName
from openagents.messages import Attachment, Message, ToolCall, Usage
from openagents.protocols import Tool
from openagents.records import SCALARS, through_json
from openagents.signatures import explain


async def call_tools(scope: Caller, wanted: list[ToolCall]) -> list[ToolResult]:
    """Run the calls concurrently. One call's failure or pause never cancels its siblings."""
    frame = scope.frame
    wanted = [ToolCall(c.tool, through_json(c.params), c.id, c.provider_id, c.malformed) for c in wanted]
    effects = scope.claim(*[(f'the tool "{call.tool}"', [call.params, call.malformed]) for call in wanted])
    _identify(scope, wanted, effects)
    calls = [Call(scope, effect, call, len(wanted) > 1) for effect, call in zip(effects, wanted, strict=True)]
    try:
        if len(calls) == 1:
            await calls[0].settle()
        else:
            async with anyio.create_task_group() as tasks:
                for call in calls:
                    tasks.start_soon(call.settle)
    finally:
        results = [call.result() for call in calls if call.outcome]
        if scope.role == "pattern":
            frame.context.tool_results.extend(results)
            frame.context.messages.extend(filter(None, (call.message() for call in calls)))
    for call in calls:
        if isinstance(call.stopped, Exception):
            raise call.stopped
    if any(call.stopped for call in calls):
        await scope.pause()
    return results


def _identify(scope: Caller, calls: list[ToolCall], effects: list[Effect]) -> None:
    """Match calls to the model's open ones. The pattern's own get an id, and a message that makes them."""
    frame, own = scope.frame, []
    open_calls = frame.open_calls if scope.role == "pattern" else []
    by_id = {call.id: call for call in open_calls}
    for call, effect in zip(calls, effects, strict=True):
        alike = (c for c in by_id.values() if (c.tool, c.params) == (call.tool, call.params))
        if match := by_id.get(call.id) or next(alike, None):
            call.id = by_id.pop(match.id).id
        else:
            call.id, call.provider_id = frame.run.mint(effect.key), ""
            own.append(call)
    open_calls[:] = by_id.values()
    if own and scope.role == "pattern":
        frame.context.messages.append(Message("assistant", tool_calls=own))


class Call:
    def __init__(self, scope: Caller, effect: Effect, call: ToolCall, has_own_task: bool) -> None:
        self.scope, self.effect, self.call, self.has_own_task = scope, effect, call, has_own_task
        self.frame: Frame = scope.frame
        self.tool = self.frame.tools.get(call.tool)
        self.outcome: dict[str, Any] | None = None
        self.stopped: Exception | Pause | None = None

    def result(self) -> ToolResult:
        assert self.outcome
        call = self.outcome["call"]
        call = call if isinstance(call, ToolCall) else ToolCall(**call)
        return ToolResult(
            tool_id=call.tool, params=call.params, result=self.outcome["result"], error=self.outcome["error"]
        )

    def message(self) -> Message | None:
        if self.outcome:
            return result_message(self.call.id, self.outcome, self.frame.limits.max_tool_result_chars)
        return Message("tool", UNKNOWN, call_id=self.call.id, is_error=True) if "start" in self.effect.records else None

    def emit(self, name: EventName, data: EventData) -> None:
        data = {"call_id": self.call.id, "tool": self.call.tool, **data}
        self.frame.emit(name, data, self.effect.key, self.scope.span)

    async def settle(self) -> None:
        if start := self.effect.records.get("start"):  # a hook may have chosen another tool
            self.tool = self.frame.tools.get(start["call"]["tool"])
        try:
            reenter = bool(self.tool and self.tool.idempotent)
            self.outcome = await self.scope.perform(self.effect, "result", self._live, reenter=reenter)
        except (Exception, Pause) as error:
            self.stopped = error

    async def _live(self) -> dict[str, Any]:
        started = time.perf_counter()
        outcome: dict[str, Any] = {"result": None, "error": None}
        inner = Caller(self.frame, self.effect.key, "tool", can_pause=False)
        context = self.frame.context_for(inner)
        try:
            tool, arguments = await self._admit(context)
        except (ToolError, Refused) as error:
            self.emit("tool.failed", {**failure(error), "duration_ms": since(started)})
            return outcome | {"call": self.call, "error": str(error) or "This call was refused."}
        inner.can_pause = self.scope.can_pause and tool.idempotent
        await self._record_start()
        self.emit("tool.started", {"params": self.call.params})
        try:
            value = await self._attempts(tool, arguments, context, outcome)
            if inner.paused:  # the tool swallowed it
                raise Pause
            outcome |= await self._report(value, context)
        except ToolError as error:
            outcome["error"] = str(error) or "The tool failed."
            self.emit(
                "tool.failed", {**failure(error.__cause__ or error), "error": str(error), "duration_ms": since(started)}
            )
        except BaseException as error:
            if not isinstance(error, Pause):
                self.emit("tool.failed", {**failure(error), "duration_ms": since(started)})
            raise
        else:
            self.emit("tool.completed", {"result": outcome["result"], "duration_ms": since(started)})
        return outcome | {"call": self.call}

    async def _record_start(self) -> None:
        ledger, is_first = self.scope.ledger, "start" not in self.effect.records
        if is_first:
            self.frame.check_budgets(more_tool_calls=1)
            self.frame.spend(Usage(tool_calls=1))
        ledger.note("start", self.effect, {"call": self.call})
        try:
            await ledger.flush()
            await ledger.backend.checkpoint_if_cancelled()
        except BaseException:
            if is_first:  # it is known not to have run, so it still may
                del self.effect.records["start"]
                ledger.journal.add("void", {"key": self.effect.key, "start": True})
            raise

    async def _admit(self, context: Context) -> tuple[Tool, dict[str, Any]]:
        """The tool and its arguments, once hooks, validation and approval have had their say."""
        if "start" in self.effect.records and not (self.tool and self.tool.idempotent):
            raise ToolError(UNKNOWN)
        if self.call.malformed is not None:
            raise ToolError(f"The arguments must be a JSON object, not {self.call.malformed!r:.500}. Try again.")
        if "before_tool" in self.frame.agent.hooks:
            changed = await self.frame.hook("before_tool", deepcopy(self.call), context)
            self.call = replace(self.call, tool=changed.tool, params=through_json(changed.params))
        call, tool = self.call, self.frame.tools.get(self.call.tool)
        if tool is None:
            raise ToolError(f'Unknown tool "{call.tool:.200}". {suggest(call.tool, self.frame.tools)}')
        try:
            arguments = tool.validate(call.params) if tool.validate else deepcopy(call.params)
        except Exception as error:
            names = tool.parameters.get("properties", ())
            fault = explain(error, names) if isinstance(error, ValidationError) else describe(error)
            raise ToolError(f'Invalid arguments for "{tool.name}". {fault}') from error
        if "pending" in self.effect.records or (tool.approval and await needs_approval(tool, arguments, context)):
            arguments = await approved_arguments(self.scope, self.effect, tool, call, arguments)
        return tool, arguments

    async def _attempts(self, tool: Tool, arguments: dict[str, Any], context: Context, outcome: dict[str, Any]) -> Any:
        attempt, backend = 0, self.scope.ledger.backend
        while True:
            outcome["finished"], cause = True, None
            try:
                with backend.create_cancel_scope(
                    deadline=backend.current_time() + (tool.timeout_ms or math.inf) / 1000
                ):
                    return await tool.invoke(arguments, context)
                outcome["finished"] = False
                fault = f"The tool timed out after {tool.timeout_ms} ms (timeout_ms): its outcome is unknown."
            except (Exception, BaseExceptionGroup, SystemExit) as caught:
                cause = sole(caught)
                is_the_engines = cause is self.scope.ledger.halted or not isinstance(cause, Exception | SystemExit)
                if is_the_engines or isinstance(cause, ToolError):
                    raise cause from cause.__cause__
                fault = describe(cause)
            except anyio.get_cancelled_exc_class() as caught:
                if not self.has_own_task or anyio.current_effective_deadline() == -math.inf:
                    raise
                raise ToolError(UNKNOWN) from caught  # on asyncio, something that the tool awaited was cancelled
            made_effects = context._scope.counts or self.scope.ledger.effects
            if made_effects and (others := calls_inside(self.scope.ledger.journal.records, self.effect.key)):
                raise ToolError(fault + others) from cause  # another attempt would repeat them
            if attempt >= tool.retries or not tool.idempotent:
                raise ToolError(fault) from cause
            delay, attempt = backoff(attempt) / 5, attempt + 1
            self.emit("tool.retry", {"error": fault, "attempt": attempt, "delay_ms": delay * 1000})
            await anyio.sleep(delay)

    async def _report(self, value: Any, context: Context) -> dict[str, Any]:
        """The result as JSON, apart from its attachments."""
        if "after_tool" in self.frame.agent.hooks:
            try:
                value = await self.frame.hook("after_tool", value, self.call, context)
            except OpenAgentsError as error:
                raise ToolError(f"The tool ran, but its result was withheld. {error}") from error
        if type(value) in SCALARS:
            return {"result": value}
        parts = value if isinstance(value, list | tuple) else [value]
        attachments = [part for part in parts if isinstance(part, Attachment)]
        if attachments:
            rest = [part for part in parts if not isinstance(part, Attachment)]
            value = rest[0] if len(rest) == 1 else rest or "The result is attached."
        try:
            return {"result": through_json(value)} | ({"attachments": through_json(attachments)} if attachments else {})
        except Exception as error:
            raise ToolError(f"The tool ran, but its result is not JSON. {describe(error)}") from error
