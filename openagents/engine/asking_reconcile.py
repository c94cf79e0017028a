"""Asks a tool's `reconcile` whether a call took effect, and judges how far its answer can be believed."""

import math
import sys
import time
from dataclasses import replace
from typing import Any, NamedTuple

import anyio

from openagents.concurrency.threads import is_on_a_thread
from openagents.config.arguments import holding_defaults
from openagents.config.follow_ups import FollowUp, takes
from openagents.context import Context
from openagents.engine.invoking import name_only
from openagents.engine.replay import since
from openagents.engine.unanswered import is_unanswered, was_not_taken_up
from openagents.errors import Outcome, ToolError, sole
from openagents.journal.acts import Act
from openagents.journal.records import FORMAT, Reconciled
from openagents.messages import ToolCall
from openagents.protocols import Tool

DID_NOT_HAPPEN = "This call got no clear answer, and a check has found that it did not take effect."
HOW_TO_SAY_NO = "To say that the call did not take effect, raise ToolError."


class Discovery(NamedTuple):
    """`value` is the call's result if it succeeded, and else what to say of it."""

    outcome: Outcome
    value: Any


def about(tool: Tool, act: Act) -> Tool:
    """The tool, with this call's defaults, and with its `reconcile` given what the call saved."""
    tool = holding_defaults(tool, act.start.defaults if act.start else None)
    if not isinstance(tool.reconcile, FollowUp):
        return tool
    # A call that began before its tool had this reconcile saved nothing for it, whether or not it took effect.
    if takes(tool.reconcile, "saved") and not (act.saved or (act.start and act.start.can_reconcile)):
        return replace(tool, reconcile=None)
    return replace(tool, reconcile=tool.reconcile.for_call(saved=act.saved and act.saved.value))


async def reconcile(tool: Tool, call: ToolCall, context: Context) -> tuple[Reconciled, Any]:
    """The record of having asked, and the call's result or error if its outcome is now known."""
    started = time.perf_counter()
    outcome, value = await _discover(tool, call, context)
    record = Reconciled(format=FORMAT, call=call, outcome=outcome, ms=since(started))
    if outcome == "unknown":
        record.error = value
    return record, value


async def _discover(tool: Tool, call: ToolCall, context: Context) -> Discovery:
    function = tool.reconcile
    assert isinstance(function, FollowUp)
    assert tool.validate
    try:
        arguments = tool.validate(call.params)
    except Exception as error:
        return Discovery("unknown", f"Its tool no longer takes these arguments: {name_only(tool.name, context, error)}")

    # Looked at first, since the thread may act and end while the question is on its way back.
    may_yet_act = is_on_a_thread(context.idempotency_key or "")
    earlier = sys.exception()
    try:
        with anyio.move_on_after((function.timeout_ms or math.inf) / 1000):
            found = await function(arguments, context)
            if any(found is each for each in function.no_results):
                return Discovery("unknown", f"It returned {found}, which is no result of this tool. {HOW_TO_SAY_NO}")
            return Discovery("succeeded", found)
        return Discovery("unknown", f"It timed out after {function.timeout_ms} ms.")
    except (Exception, BaseExceptionGroup, SystemExit) as caught:
        raised = sole(caught)
        if raised is context._scope.replay.halted or not isinstance(raised, Exception | SystemExit):
            raise raised from raised.__cause__
        if not _says_no(raised, earlier):
            return Discovery("unknown", name_only(function.entry.name, context, raised))
        if may_yet_act:
            return Discovery("unknown", "It found nothing, but the call may still be running on a thread.")
        return Discovery("failed", f"{DID_NOT_HAPPEN} {raised}".strip())


def _says_no(error: BaseException, earlier: BaseException | None) -> bool:
    """A `ToolError` may also mean that the question was not answered, or come from a tool that was called to ask it."""
    if not isinstance(error, ToolError) or error.call_id:
        return False
    return not (is_unanswered(error, earlier) or was_not_taken_up(error))
