"""Pauses a call for a decision, and holds it to what was decided.

An approval, a question and a caller's own tool are the same pause. They differ in which decisions can end it.
"""

import logging
import time
from copy import deepcopy
from typing import Any, NoReturn

from openagents.config.arguments import as_shown, with_shown_defaults
from openagents.engine.decisions import too_late
from openagents.engine.repeats import Repeat
from openagents.engine.run import AgentRun
from openagents.engine.scope import Scope
from openagents.errors import OpenAgentsError, Pause, ReplayError, SessionError, ToolError
from openagents.journal.reader import RunLog
from openagents.journal.records import NOTICE_KEY, Decision, Effect, Notified, Pending
from openagents.messages import ToolCall
from openagents.protocols import Tool
from openagents.signatures import Location, path_text


async def store_decisions(run: AgentRun, checked: str = "") -> None:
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
    decisions = replay.new_decisions
    for decision in decisions:  # it was in time when it was given, but getting this far may have taken long
        if replay.log and (pending := replay.log.gated[decision.call_id]).is_overdue(time.time()):
            replay.halt(too_late(pending))
    replay.new_decisions = []
    for decision in decisions:
        run.journal.add(decision)
        replay.doubts.decide(decision)
        if decision.always:
            replay.always.add(decision.always)
    await replay.flush()


def expire(run: AgentRun, log: RunLog) -> None:
    """End the pending calls whose deadline has passed, whether or not this attempt comes to them."""
    now = time.time()
    for call in log.undecided:
        if log.gated[call.id].is_overdue(now) and call.id not in run.replay.decisions:
            decision = Decision(call_id=call.id, tool=call.tool, approved=False, reason="", expired=True)
            log.decisions[call.id] = decision
            run.replay.decisions[call.id] = decision
            run.journal.add(decision)


async def notify(run: AgentRun, pending: Pending) -> None:
    """Tell `on_pending`, unless that is on record. If it fails, the run will be due for another try."""
    replay = run.replay
    call_id = pending.call.id
    told = (entry.call_id for entry in run.journal.entries if isinstance(entry, Notified))
    if not pending.notifies or call_id in told or replay.is_copy:
        return
    await run.keep_stored()
    scope = Scope(replay, f"{NOTICE_KEY}/{call_id}", "tool", can_pause=False)
    context = run.context_for(scope, session_id=run.context.session_id or run.journal.session_id)
    try:
        await run.hooks.apply("on_pending", deepcopy(pending.shown()), context)
    except OpenAgentsError as error:
        if replay.halted:
            raise
        logging.getLogger("openagents").error('on_pending failed for a call of "%s"', pending.call.tool, exc_info=error)
    else:
        run.journal.add(Notified(call_id=call_id))
        await replay.flush()


def refuse_edit(run: AgentRun, decision: Decision, why: object) -> NoReturn:
    """Edited arguments that cannot run are the decider's mistake, and not the model's."""
    fault = f'The edited call of "{decision.tool}" (id {decision.call_id}) cannot run. {why}'
    if decision in run.replay.new_decisions:
        run.replay.halt(SessionError(f"{fault} Nothing was stored: decide again."))
    run.replay.halt(ReplayError(fault, "Restore the tool or hook that changed and resume, or abandon the run."))


def strand(run: AgentRun, pending: Pending, why: object) -> NoReturn:
    """The call cannot run as it was shown. An approval must not be spent on it."""
    if pending.call.id not in run.replay.decisions:
        keep_waiting(run, pending)
    is_stored = run.replay.decisions[pending.call.id] not in run.replay.new_decisions
    way_out = "abandon the run" if is_stored else "deny the call, which is still pending"
    fault = f'"{pending.call.tool}" (id {pending.call.id}) cannot run as it was shown for approval.'
    run.replay.halt(ReplayError(f"{fault} {why}", f"Restore the tool or hook that changed and resume, or {way_out}."))


def keep_waiting(run: AgentRun, pending: Pending) -> NoReturn:
    log = run.replay.log
    latest = log.gated.get(pending.call.id, pending) if log else pending  # a settlement changes its reason
    run.replay.waiting[pending.order] = latest.shown()
    raise Pause


async def pause_for_decision(
    run: AgentRun,
    scope: Scope,
    effect: Effect,
    tool: Tool,
    call: ToolCall,
    arguments: dict[str, Any],
    repeat: Repeat | None,
    needs_approval: bool,
) -> NoReturn:
    """Record that the call awaits a decision, and pause."""
    reason = repeat.reason(call.tool) if repeat else None
    if not scope.can_pause:
        refusal = f'"{call.tool}" needs approval, which only an idempotent tool can wait for.'
        raise ToolError(f"{refusal} {reason}" if reason else refusal)
    pending = Pending(
        call=ToolCall(str(call.tool), as_shown(tool, arguments), call.id),
        given=call.params,
        order=effect.order,
        agent_id=run.setup.agent_id,
        external=tool.external,
        approver=tool.approver,
        expires_s=tool.expires_s,
        notifies="on_pending" in run.hooks,
    )
    if repeat:
        pending.reason = reason
        pending.only_repeats = not needs_approval
        pending.repeats = [doubt.call.id for doubt in repeat.of]
        pending.equals = repeat.equals
        pending.settled = {doubt.call.id: "result" in doubt.answer for doubt in repeat.of if doubt.answer} or None
        pending.approver = "operator"  # approving it ends a doubt, which no user may settle
    run.replay.add(effect, pending)
    await run.replay.flush()
    await notify(run, pending)
    keep_waiting(run, pending)


def imply_approval(run: AgentRun, pending: Pending) -> None:
    """For a call that waits only as a repeat, and would repeat nothing now. It runs if all that it repeated failed."""
    replay = run.replay
    call = pending.call
    if all("error" in (replay.doubts.answer_of(call_id) or ()) for call_id in pending.repeats):
        replay.decisions[call.id] = Decision(call_id=call.id, tool=call.tool, approved=True, reason="", implied=True)
        replay.new_decisions.append(replay.decisions[call.id])


def approved_arguments(
    run: AgentRun, pending: Pending, tool: Tool, call: ToolCall, arguments: dict[str, Any]
) -> dict[str, Any]:
    """The arguments to run a call with that has been put up. Raises `Pause` while it is undecided."""
    asked = pending.call
    decision = run.replay.decisions.get(pending.call.id)
    if decision is None:
        keep_waiting(run, pending)
    if tool.external:  # it has become so since the pause
        run.replay.halt(SessionError(f'"{tool.name}" is now external. Decide with {{"result": ...}} or False.'))
    now = as_shown(tool, arguments)
    if decision.params is not None:
        _check_nothing_unseen(run, pending, [name for name in now if name not in asked.params | decision.params])
        return arguments
    if (asked.tool, pending.given) != (call.tool, call.params):
        strand(run, pending, "Its arguments are no longer the same.")
    _check_nothing_unseen(run, pending, [path_text(place) for place in _added(now, asked.params, ())])
    # A default that has changed since is held to what the approver saw.
    held = with_shown_defaults(call.params, asked.params, now)
    return tool.validate(held) if held != call.params and tool.validate else arguments


def _check_nothing_unseen(run: AgentRun, pending: Pending, names: list[str]) -> None:
    if names:
        strand(
            run,
            pending,
            f"It would also get {', '.join(names)}, which the approver did not see. An edit may give that.",
        )


def _added(now: Any, shown: Any, at: Location) -> list[Location]:
    """The places in the arguments that did not exist when they were shown."""
    added: list[Location] = []
    if isinstance(now, dict) and isinstance(shown, dict):
        for key, value in now.items():
            added += _added(value, shown[key], (*at, key)) if key in shown else [(*at, key)]
    elif isinstance(now, list) and isinstance(shown, list):
        for index, (value, earlier) in enumerate(zip(now, shown, strict=False)):
            added += _added(value, earlier, (*at, index))
    return added
