"""Whether a call may run: pauses it for a decision, and holds it to the arguments that were approved."""

import inspect
import logging
from functools import partial
from typing import Any

from openagents.concurrency.threads import call as call_plugin
from openagents.context import Context
from openagents.engine.failures import Pause
from openagents.engine.frame import Caller
from openagents.engine.ledger import Effect
from openagents.errors import ReplayError, ToolError
from openagents.messages import ToolCall
from openagents.protocols import Tool
from openagents.records import through_json


async def needs_approval(tool: Tool, arguments: dict[str, Any], context: Context) -> bool:
    """A predicate names the arguments that it wants, or takes them all as one dict."""
    if not callable(tool.approval):
        return bool(tool.approval)
    try:
        parameters = inspect.signature(tool.approval).parameters
        offered = {"context": context, **arguments}
        named = {name: offered[name] for name in parameters if name in offered}
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            named |= arguments
        elif parameters and (name := next(iter(parameters))) not in {*offered, *tool.parameters.get("properties", ())}:
            named[name] = arguments
        return bool(await call_plugin(partial(tool.approval, **named)))
    except Exception:
        logging.getLogger("openagents").exception("The approval predicate of %r failed, so it pauses", tool.name)
        return True


async def approved_arguments(
    scope: Caller, effect: Effect, tool: Tool, call: ToolCall, arguments: dict[str, Any]
) -> dict[str, Any]:
    """The arguments to run with. Raises `Pause` while the call is undecided, and `ToolError` if it is denied."""
    frame, ledger = scope.frame, scope.ledger
    shown = ToolCall(call.tool, through_json(arguments), call.id)
    if "pending" not in effect.records:
        if not scope.can_pause:
            raise ToolError(f'"{call.tool}" needs approval, which only an idempotent tool can wait for.')
        ledger.note("pending", effect, {"call": shown, "given": call.params, "order": effect.order})
        await ledger.flush()
        frame.emit(
            "approval.requested",
            {"call_id": call.id, "tool": call.tool, "params": shown.params},
            effect.key,
            scope.span,
        )
        frame.run.waiting[effect.order] = shown
        raise Pause
    pending = effect.records["pending"]
    asked = ToolCall(**pending["call"])
    decision = frame.run.recorded.decisions.get(asked.id) if frame.run.recorded else None
    if decision and not decision["approved"]:
        raise ToolError(f"The user denied this call, so it did not run. {decision['reason']}".strip())
    if (asked.tool, pending["given"]) != (call.tool, call.params):
        ledger.halt(ReplayError(
            f'The arguments of "{asked.tool}" (id {asked.id}) are no longer those shown for approval. '
            "Restore the hook that changed them and resume, or abandon the run."
        ))  # fmt: skip
    if decision is None:
        frame.run.waiting[effect.order] = asked
        raise Pause
    # A default that has changed since is held to what the approver saw.
    moved = {k: v for k, v in asked.params.items() if k not in call.params and shown.params.get(k, v) != v}
    return tool.validate(call.params | moved) if moved and tool.validate else arguments
