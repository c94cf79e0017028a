"""Effects that hold others: `once`, and a sub-agent."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from openagents.concurrency.threads import call
from openagents.context import Context, Engine, redirected
from openagents.engine.answer_types import wants_text
from openagents.engine.answered import answer_with
from openagents.engine.ask import ask
from openagents.engine.dispatch import call_tool
from openagents.engine.handoff import note_transfer
from openagents.engine.loop import live
from openagents.engine.run import AgentRun
from openagents.engine.scope import Scope
from openagents.engine.undo import finish_undoings, save, undo
from openagents.engine.waits import sleep, wait_for
from openagents.errors import ConfigError, LimitExceeded, Pause, sole, suggest
from openagents.journal.failures import as_stop
from openagents.journal.records import LABELS, Answer, Once, SubAgent, SubAgentStop
from openagents.journal.values import as_text, through_json
from openagents.messages import Message
from openagents.outputs import schema_of, stored_output

MAX_AGENT_DEPTH = 16
"""Levels of sub-agents."""


async def once(context: Context, name: str, function: Callable[[], Any]) -> Any:
    scope: Scope = context._current_scope()
    # A resume may get another reply, and must not be served what a hook made of the earlier one.
    reply = scope.latest_reply
    about = through_json([reply.text, reply.tool_calls]) if reply else None
    [effect] = await scope.effects((LABELS["once"].format(name), about))

    async def evaluate() -> Once:
        token = redirected.set((context._scope, Scope(scope.replay, effect.key, "tool", can_pause=False)))
        try:
            return Once(value=through_json(await call(function)))
        finally:
            redirected.reset(token)

    try:
        return (await scope.perform(effect, Once, evaluate)).value
    finally:
        note_transfer(context._run, effect)


async def patched(context: Context, name: str) -> bool:
    scope: Scope = context._current_scope()
    return not scope.skip_if_passed(LABELS["once"].format(name)) and bool(await context.once(name, lambda: True))


async def run_agent(context: Context, agent: Any, input_text: str, wanted: Any, with_sources: bool) -> Any:
    run: AgentRun = context._run
    scope: Scope = context._current_scope()
    if isinstance(agent, str) and agent not in run.agent.peers:
        raise ConfigError(f'There is no agent "{agent}". {suggest(agent, run.agent.peers)}')
    built = run.agent.peers[agent] if isinstance(agent, str) else run.agent.hosts[0]._stand_in(agent)._built
    if len(run.lineage) > MAX_AGENT_DEPTH:
        raise LimitExceeded(f"Agents may nest {MAX_AGENT_DEPTH} deep at most.", limit="depth")
    schema = built.config.output_schema if wanted is None else schema_of(wanted)
    [effect] = await scope.effects((LABELS["agent"].format(built.config.id), [input_text, built.pattern.name]))
    run.replay.sub_agents[effect.key] = built
    begin = replace(
        run.begin,
        message=Message("user", input_text),
        history=(),
        standing=(),
        undone=(),
        output_schema=schema,
        wants_text=wants_text(wanted, built),
        call=None,
    )
    setup = run.setup.for_agent(built, built.config.runtime, run.hooks.with_outer)
    child = AgentRun(built, setup, run.job, begin, run.replay, ENGINE, effect, (run, scope))

    async def delegate() -> Answer:
        was_working = scope.key in run.replay.working
        run.replay.finish_work(scope.key)  # a stop waits for the sub-agent's own tools, and not for all of it
        if not effect.get(SubAgent):
            shown = "withheld" if run.hooks.is_reviewing else input_text
            run.replay.add(effect, SubAgent(agent_id=built.config.id, input=shown, is_peer=isinstance(agent, str)))
        try:
            if run.events.is_observed:  # or its other events would come before its start
                await run.replay.flush()
            output = through_json(await live(child))
            said = child.context.messages[-1]
            return Answer(
                output=output,
                private=child.is_private_to_parents,
                text=said.text if schema else "",
                is_off_type=child.is_off_type,
                citations=said.citations,
                attachments=said.attachments or (),
            )
        except BaseException as error:
            if not run.replay.halted:  # or the run's own ending says it all
                run.journal.add(_sub_agent_stop(run, effect.key, error))
            if isinstance(error, Exception) and run.events.is_observed and not run.replay.halted:
                await run.replay.flush()  # since its caller may go on for long without another record
            raise
        finally:
            if was_working:  # the tool goes on with work of its own
                run.replay.working.add(scope.key)

    with suppress(Pause):
        answer = await scope.perform(effect, Answer, delegate, reenter=True)
        if with_sources and (answer.citations or answer.attachments):
            return _for_a_model(answer)
        if schema is None or (wanted is None and answer.is_off_type):
            return answer.output
        return stored_output(answer.text or as_text(answer.output), answer.output, wanted, schema)
    await scope.pause(effect)


def _for_a_model(answer: Answer) -> Any:
    """As a tool returns it."""
    said = _with_sources(answer) if answer.citations else answer.output
    if not answer.attachments:
        return said
    return [*answer.attachments] if said == "" else [said, *answer.attachments]


def _with_sources(answer: Answer) -> str:
    names = (" ".join(filter(None, [each.title, each.url])) or each.text for each in answer.citations)
    return "\n- ".join([f"{as_text(answer.output)}\n\nSources:", *dict.fromkeys(names)])


def _sub_agent_stop(caller: AgentRun, key: str, error: BaseException) -> SubAgentStop:
    if isinstance(sole(error), Pause):
        return SubAgentStop(key=key, cause="paused")
    stop = as_stop(error)
    if stop.cancelled:
        return SubAgentStop(key=key, cause="cancelled", error=stop.error, error_type=stop.error_type)
    text = "withheld" if "on_tool_error" in caller.hooks else stop.error  # it may become a call's error
    return SubAgentStop(key=key, cause="failed", error=text, error_type=stop.error_type)


ENGINE = Engine(
    ask=ask,
    call_tool=call_tool,
    once=once,
    patched=patched,
    run_agent=run_agent,
    answer_with=answer_with,
    undo=undo,
    finish_undoings=finish_undoings,
    save=save,
    sleep=sleep,
    wait_for=wait_for,
)
