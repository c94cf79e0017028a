"""Pauses a call for a decision, and holds it to the arguments that were approved."""

from typing import Any

from openagents.engine.replay import Scope
from openagents.engine.run import Run
from openagents.errors import Pause, ReplayError, SessionError, ToolError, list_calls
from openagents.journal.reader import RunLog
from openagents.journal.records import Decision, Effect, Pending, through_json
from openagents.messages import ToolCall
from openagents.protocols import Job, Tool


def new_decisions(job: Job, log: RunLog) -> list[Decision]:
    """Those of the job that are not yet on record. All are checked before any is taken."""
    new = []
    for call_id, choice in (job.decisions or {}).items():
        if not isinstance(choice, bool | str):
            raise SessionError(f"The decision on {call_id!r} must be True, False, or a reason to deny it.")
        if call_id not in log.gated:
            pending = list_calls(log.undecided) or "none"
            raise SessionError(f"No call {call_id!r} awaits a decision in this session. Pending: {pending}.")
        if (earlier := log.decisions.get(call_id)) is None:
            reason = choice if isinstance(choice, str) else ""
            new.append(
                Decision(call_id=call_id, tool=log.gated[call_id].call.tool, approved=choice is True, reason=reason)
            )
        elif earlier.approved != (choice is True):
            was = "approved" if earlier.approved else "denied"
            raise SessionError(f"Conflicting decision: call {call_id!r} was already {was}, and that stands.")
    return new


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


async def approved_arguments(
    run: Run, scope: Scope, effect: Effect, tool: Tool, call: ToolCall, arguments: dict[str, Any]
) -> dict[str, Any]:
    """The arguments to run with. Raises `Pause` while the call is undecided, and `ToolError` if it is denied."""
    replay, shown = run.replay, ToolCall(call.tool, through_json(arguments), call.id)
    if (pending := effect.get(Pending)) is None:
        if not scope.can_pause:
            raise ToolError(f'"{call.tool}" needs approval, which only an idempotent tool can wait for.')
        replay.add(effect, pending := Pending(call=shown, given=call.params, order=effect.order))
        await replay.flush()
        run.announce(pending, effect.key, scope.span)
    asked, decision = pending.call, replay.decisions.get(pending.call.id)
    if decision and not decision.approved:
        raise ToolError(f"The user denied this call, so it did not run. {decision.reason}".strip(), outcome="denied")
    if (asked.tool, pending.given) != (call.tool, call.params):
        replay.halt(ReplayError(
            f'The arguments of "{asked.tool}" (id {asked.id}) are no longer those shown for approval. '
            "Restore the hook that changed them and decide again, or deny the call."
        ))  # fmt: skip
    if decision is None:
        replay.waiting[effect.order] = asked
        raise Pause
    # A default that has changed since is held to what the approver saw.
    moved = {k: v for k, v in asked.params.items() if k not in call.params and shown.params.get(k, v) != v}
    return tool.validate(call.params | moved) if moved and tool.validate else arguments
