"""Recognises a call that would repeat one of unknown outcome."""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from openagents.config.arguments import as_shown
from openagents.journal.doubts import Doubts
from openagents.journal.records import Doubt, asked_as
from openagents.journal.values import as_text
from openagents.messages import ToolCall
from openagents.protocols import Tool

LISTED = 3  # calls in a reason


class Repeat(NamedTuple):
    """The calls that a call may repeat. `equals` has the ids of those whose result it is to get, if one turns up."""

    of: list[Doubt]
    equals: list[str]

    def reason(self, tool: str) -> str:
        listed = "; ".join(f"{as_text(each.call.params):.200}, id {each.call.id}" for each in self.of[-LISTED:])
        if len(self.of) > LISTED:
            listed += f"; and {len(self.of) - LISTED} more"
        if all(doubt.answer for doubt in self.of):
            return f'"{tool}" may repeat a call that was in doubt, and has been settled as done ({listed}).'
        return (
            f'"{tool}" may repeat a call in doubt, whose outcome was unknown ({listed}). '
            "Find out whether that took effect, and settle it. Approving this call instead ends that doubt. "
            "If the tool needs no such care, mark it read_only or idempotent."
        )


def repeat_in(
    doubts: Doubts, tool: Tool, call: ToolCall, key: str, exempt: Collection[str], *, only_equals: bool
) -> Repeat | None:
    """A model rewords its arguments, so within one run any call of the tool counts."""
    if tool.read_only:
        return None
    repeat = Repeat([], [])
    for call_id, doubt in doubts.by_id.items():
        if doubt.call.tool != call.tool or call_id in exempt:
            continue
        is_unknown = doubt.is_open or (doubt.key_seed and not tool.idempotent)  # its key is no longer used
        took_effect = "result" in (doubt.answer or ())
        if is_unknown or (took_effect and call_id in doubts.untold):
            is_equal = _is_equal(doubt, tool, call, key)
            if is_equal:
                repeat.equals.append(call_id)
            if is_equal or (call_id in doubts.of_this_run and not only_equals):
                repeat.of.append(doubt)
        elif took_effect and call_id in doubts.unclaimed and _is_equal(doubt, tool, call, key):
            repeat.of.append(doubt)  # the model has been told, but a pattern or a script has not
    return repeat if repeat.of else None


def lent_seed(doubts: Doubts, tool: Tool, call: ToolCall, key: str) -> str:
    """That of an equal call of which no attempt has finished, if there is one."""
    for doubt in doubts.by_id.values():
        if doubt.key_seed and doubt.call.tool == call.tool and _is_equal(doubt, tool, call, key):
            return doubt.key_seed
    return ""


def _is_equal(doubt: Doubt, tool: Tool, call: ToolCall, key: str) -> bool:
    if doubt.call.params == call.params or doubt.asked_as == asked_as(key):
        return True
    if tool.validate:
        with suppress(Exception):  # the tool may have changed since
            # "100" is 100, and a default is the same whether or not it is spelled out.
            return bool(as_shown(tool, tool.validate(doubt.call.params)) == as_shown(tool, tool.validate(call.params)))
    return False
