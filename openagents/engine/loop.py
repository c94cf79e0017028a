"""The loop: inject, then steps, then writeback."""

import inspect
import math
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import Any

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from openagents.actions import Continue, Final, parse_action
from openagents.concurrency.threads import call
from openagents.context import Context
from openagents.engine import remembering
from openagents.engine.asking import Ask
from openagents.engine.calling import call_tools
from openagents.engine.failures import Pause, blame
from openagents.engine.frame import Caller, Frame, caller_of, redirected
from openagents.engine.models import failure
from openagents.engine.output import output_type
from openagents.engine.scope import since
from openagents.errors import ConfigError, InvalidAction, LimitExceeded, OutputError, ToolError, suggest
from openagents.messages import Message, Reply, ToolCall
from openagents.records import as_text, through_json
from openagents.signatures import unwrap

MAX_AGENT_DEPTH = 16


async def run_frame(frame: Frame) -> Any:
    """Run one agent to its output."""
    await _list_tools(frame)
    await remembering.inject(frame)
    with blame(f'pattern "{frame.agent.pattern.name}"'):
        content = await _steps(frame)
    await checkpoint_if_cancelled()  # a pattern that swallowed a cancellation has not succeeded
    frame.scope.carry_on()
    frame.scope.expect_nothing("gave its answer", from_forks=True)
    output = await _answer(frame, content)
    await remembering.writeback(frame, output)
    return output


async def _steps(frame: Frame) -> Any:
    """Drive the pattern under one cancel scope whose deadline moves, since it may yield inside its own."""
    react, timeout = frame.agent.pattern.methods["react"], frame.limits.step_timeout_ms / 1000
    pattern = react(frame.context) if _is_generator(react) else _actions(react, frame.context)
    advance: Callable[[Any], Any] = pattern.asend
    value: Any = None
    now = frame.run.ledger.backend.current_time
    with anyio.CancelScope() as timer:
        try:
            for step in range(1, frame.limits.max_steps + 1):
                frame.emit("step.started", {"step": step})
                started, timer.deadline = time.perf_counter(), now() + timeout
                action = await _next_action(frame, advance(value))
                if now() >= timer.deadline:
                    raise frame.exceeded("step_timeout_ms")
                timer.deadline = math.inf
                frame.scope.check()
                frame.emit("step.completed", {"step": step, "duration_ms": since(started)})
                if isinstance(action, Final):
                    return action.content
                advance, value = pattern.asend, None
                try:
                    if isinstance(action, Continue):
                        await anyio.lowlevel.checkpoint()
                    elif isinstance(action, ToolCall):
                        [value] = await call_tools(frame.scope, [action])
                    else:
                        value = await call_tools(frame.scope, action)
                except anyio.get_cancelled_exc_class() as cancellation:
                    advance, value = pattern.athrow, cancellation
            if advance == pattern.athrow:
                await advance(value)
            raise frame.exceeded("max_steps")
        finally:
            timer.deadline = now() + timeout
            try:
                await pattern.aclose()
            except* GeneratorExit:  # as a task group of the pattern's own wraps it
                pass
    raise frame.exceeded("step_timeout_ms")


def _is_generator(react: Any) -> bool:
    return any(map(inspect.isasyncgenfunction, (react, unwrap(react), type(react).__call__)))


async def _actions(react: Callable[[Context], Any], context: Context) -> AsyncGenerator[Any, Any]:
    while True:
        yield await call(react, context)


async def _next_action(frame: Frame, step: Any) -> Final | Continue | ToolCall | list[ToolCall]:
    name = frame.agent.pattern.name
    try:
        given = await step
    except StopAsyncIteration:
        frame.scope.check()
        raise InvalidAction(f'The pattern "{name}" ended without an answer. Yield Final(...) last.') from None
    try:
        if inspect.isgenerator(given) or inspect.isasyncgen(given):
            raise ValueError("to yield actions, the pattern itself must be an `async def` generator")
        return parse_action(given)
    except ValueError as fault:
        raise InvalidAction(f'The pattern "{name}" gave an invalid action: {fault}.') from None


async def _answer(frame: Frame, content: Any) -> Any:
    """The output, checked, and the last of the run's messages."""
    key, reply = frame.last_reply or ("", Reply())
    if not reply.complete and (content is None or (isinstance(content, str) and content.strip() == reply.text.strip())):
        frame.run.ledger.journal.add("void", {"key": key})  # so that resuming asks again
        why = (
            "cut at the token limit. Raise llm.max_tokens" if reply.finish_reason == "length" else "a refusal. Rephrase"
        )
        raise OutputError(
            f"The model's reply was {why} and try again.", text=reply.text, finish_reason=reply.finish_reason
        )
    try:
        checked = frame.output.parse(content) if frame.output else content
        output = await frame.hook("on_output", checked, frame.context)
        text = as_text(through_json(content if output is checked else output))
    except (ValueError, RecursionError) as fault:
        raise OutputError(f'The answer of the pattern "{frame.agent.pattern.name}" is invalid: {fault}') from fault
    messages = frame.context.messages
    messages[:] = map(Message.parse, messages)
    answered = messages and messages[-1].role == "assistant" and not messages[-1].tool_calls
    if not (answered and messages[-1].text == text):
        messages[len(messages) - bool(answered) :] = [Message("assistant", text)]
    if text and not frame.caller and not frame.run.answer_was_streamed:
        frame.emit("model.delta", {"text": text})
    return output


async def _list_tools(frame: Frame) -> None:
    for offer in frame.agent.toolsets:
        frame.run.ledger.preparing += 1
        try:
            with blame("toolset"):
                offered = await offer()
        finally:
            frame.run.ledger.preparing -= 1
        for tool in offered:
            if frame.tools.setdefault(tool.name, tool) is not tool:
                raise ConfigError(f'Two tools of agent "{frame.agent.config.id}" are named "{tool.name}". Rename one.')


async def observed(frame: Frame, work: Callable[[], Any]) -> Any:
    """Do a frame's work between its run events."""
    started = time.perf_counter()
    frame.emit("run.started", {"input": frame.context.input_text, "resumed": frame.run.recorded is not None})
    try:
        output = await work()
    except BaseException as error:
        ending: Any = {"usage": frame.usage, "duration_ms": since(started)}
        if isinstance(error, Pause):
            frame.emit("run.paused", ending | {"calls": frame.run.pending_calls()})
        else:
            frame.emit("run.failed" if isinstance(error, Exception) else "run.cancelled", ending | failure(error))
        raise
    frame.emit("run.completed", {"output": output, "usage": frame.usage, "duration_ms": since(started)})
    return output


class Effects:
    """What a context can ask of the engine."""

    async def ask(self, context: Context, arguments: dict[str, Any]) -> Reply:
        return await Ask(context, arguments).perform()

    async def call_tool(self, context: Context, tool: str, params: dict[str, Any]) -> Any:
        [outcome] = await call_tools(caller_of(context), [ToolCall(tool, params)])
        if outcome["error"] is not None:
            raise ToolError(outcome["error"])
        return outcome["result"]

    async def once(self, context: Context, name: str, function: Callable[[], Any]) -> Any:
        async def live() -> dict[str, Any]:
            inner = Caller(scope.frame, effect.key, "tool", can_pause=False)
            inner.span = scope.span
            token = redirected.set((context._scope, inner))
            try:
                return {"value": through_json(await call(function))}
            finally:
                redirected.reset(token)

        scope = caller_of(context)
        [effect] = scope.claim((f'once("{name}")', None))
        return (await scope.perform(effect, "once", live))["value"]

    async def run_agent(self, context: Context, agent: Any, input_text: str) -> Any:
        scope = caller_of(context)
        peers = scope.frame.agent.peers
        if isinstance(agent, str) and agent not in peers:
            raise ConfigError(f'There is no agent "{agent}". {suggest(agent, peers)}')
        built = peers[agent] if isinstance(agent, str) else agent._built
        if len(scope.frame.lineage) > MAX_AGENT_DEPTH:
            raise LimitExceeded(f"Agents may nest {MAX_AGENT_DEPTH} deep at most.", limit="depth")
        [effect] = scope.claim((f'the agent "{built.config.id}"', [input_text, built.pattern.name]))

        async def live() -> dict[str, Any]:
            if "agent" not in effect.records:
                scope.ledger.note("agent", effect, {"agent_id": built.config.id, "input": input_text})
            output = output_type(built.config.output_schema)
            child = Frame(scope.frame.run, built, Message("user", input_text), output, effect.key, scope)
            return {"output": through_json(await observed(child, lambda: run_frame(child)))}

        with suppress(Pause):
            return (await scope.perform(effect, "answer", live, reenter=True))["output"]
        await scope.pause()
