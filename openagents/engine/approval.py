"""Pauses a call for a decision, and holds it to what was decided.

An approval, a question and a caller's own tool are the same pause. They differ in which decisions can end it.
"""

from collections.abc import Mapping
from typing import Any, NoReturn

from openagents.engine.replay import Scope
from openagents.engine.run import Run
from openagents.errors import Pause, ReplayError, SessionError, ToolError, list_calls
from openagents.journal.reader import RunLog
from openagents.journal.records import Decision, Effect, Pending, canonical, through_json
from openagents.messages import ToolCall
from openagents.protocols import Job, Tool

FORMS = (
    'True, False, a reason to deny it, {"approved": True, "params": {...}}, {"approved": False, "reason": "..."}, '
    '{"result": ...} or {"error": "..."}. A mapping may also have "by", a string'
)


def new_decisions(job: Job, log: RunLog) -> list[Decision]:
    """Those of the job that are not yet on record. All are checked before any is taken."""
    new = []
    for call_id, choice in (job.decisions or {}).items():
        if (pending := log.gated.get(call_id)) is None:
            waiting = list_calls(log.undecided) or "none"
            raise SessionError(f"No call {call_id!r} awaits a decision in this session. Pending: {waiting}.")
        decision = _parse(choice, pending)
        if (earlier := log.decisions.get(call_id)) is None:
            if log.effects[pending.key].outcome:
                raise SessionError(
                    f"Call {call_id!r} failed before it was decided, so it did not run. Resume without this decision."
                )
            new.append(decision)
        elif _substance(earlier, choice) != _substance(decision, choice):
            raise SessionError(
                f"Conflicting decision: call {call_id!r} was already {earlier.verdict}, and that stands."
            )
    return new


def _substance(decision: Decision, choice: object) -> str:
    reason = decision.reason if isinstance(choice, Mapping) else None  # a bare denial may be repeated in other words
    return canonical([decision.approved, decision.params, decision.answer, reason])


def _parse(choice: object, pending: Pending) -> Decision:
    call = pending.call
    decision = Decision(call_id=call.id, tool=call.tool, approved=False, reason="")
    try:
        given = through_json({**choice}) if isinstance(choice, Mapping) else None
    except ValueError as fault:
        raise SessionError(f"The decision on {call.id!r} is not JSON: {fault}. Give plain data.") from None
    by = given.pop("by", "") if given else ""
    match choice if given is None else given if isinstance(by, str) else None:
        case bool() as approved:
            decision.approved = approved
        case str() as reason if not pending.external:
            decision.reason = reason
        case {"approved": bool() as approved, **rest} if not rest:
            decision.approved = approved
        case {"approved": False, "reason": str() as reason, **rest} if not rest:
            decision.reason = reason
        case {"approved": True, "params": dict() as params, **rest} if not rest:
            decision.approved, decision.params = True, params
        case {"result": _, **rest} | {"error": str(), **rest} if not rest:
            decision.approved, decision.answer = "result" in (given or ()), given
        case str():
            _refuse_for_external(call)
        case _:
            raise SessionError(f"The decision on {call.id!r} must be {FORMS}.")
    if pending.external and decision.approved and not decision.answer:
        _refuse_for_external(call)
    decision.by = by
    return decision


def _refuse_for_external(call: ToolCall) -> NoReturn:
    raise SessionError(
        f'"{call.tool}" (id {call.id}) is external, so it cannot run here. '
        'Decide with {"result": ...}, {"error": "..."} or False.'
    )


async def store_decisions(run: Run, checked: str = "") -> None:
    """Store this attempt's decisions, once each of their calls has been reached and found as it was shown.

    Until then nothing is stored, so a resume that fails leaves its calls pending.
    """
    replay = run.replay
    replay.unchecked.discard(checked)
    replay.advance()
    if checked:
        await replay.wait_while(lambda: replay.new_decisions and replay.unchecked and not replay.halted)
    if replay.halted:
        raise replay.halted
    decisions, replay.new_decisions = replay.new_decisions, []
    for decision in decisions:
        run.journal.add(decision)
    await replay.flush()
    for decision in decisions:
        run.lineage[0].announce(decision)


def refuse_edit(run: Run, decision: Decision, why: object) -> NoReturn:
    """Edited arguments that cannot run are the decider's mistake, and not the model's."""
    fault = f'The edited call of "{decision.tool}" (id {decision.call_id}) cannot run. {why}'
    if decision in run.replay.new_decisions:
        run.replay.halt(SessionError(f"{fault} Nothing was stored: decide again."))
    run.replay.halt(ReplayError(f"{fault} Restore the tool or hook that changed and resume, or abandon the run."))


async def approved_arguments(
    run: Run, scope: Scope, effect: Effect, tool: Tool, call: ToolCall, arguments: dict[str, Any]
) -> dict[str, Any]:
    """The arguments to run with. Raises `Pause` while the call is undecided."""
    replay, shown = run.replay, ToolCall(str(call.tool), through_json(arguments), call.id)
    if (pending := effect.get(Pending)) is None:
        if not scope.can_pause:
            raise ToolError(f'"{call.tool}" needs approval, which only an idempotent tool can wait for.')
        pending = Pending(call=shown, given=call.params, order=effect.order, agent_id=run.setup.agent_id)
        if tool.external:
            pending.external = True
        replay.add(effect, pending)
        await replay.flush()
        run.announce(pending, effect.key, scope.span)
    asked, decision = pending.call, replay.decisions.get(pending.call.id)
    if decision and tool.external:  # it has become so since the pause
        replay.halt(SessionError(f'"{tool.name}" is now external. Decide with {{"result": ...}} or False.'))
    if decision and decision.params is not None:
        return arguments
    if (asked.tool, pending.given) != (call.tool, call.params):
        replay.halt(ReplayError(
            f'The arguments of "{asked.tool}" (id {asked.id}) are no longer those shown for approval. '
            "Restore the hook that changed them and decide again, or deny the call."
        ))  # fmt: skip
    if decision is None:
        replay.waiting[effect.order] = pending.shown()
        raise Pause
    # A default that has changed since is held to what the approver saw.
    moved = {k: v for k, v in asked.params.items() if k not in call.params and shown.params.get(k, v) != v}
    return tool.validate(call.params | moved) if moved and tool.validate else arguments
