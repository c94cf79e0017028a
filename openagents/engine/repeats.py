"""Recognises a call that would repeat one of unknown outcome."""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from openagents.config.arguments import as_shown
from openagents.journal.doubts import Doubts
from openagents.journal.records import Doubt, asked_as
from openagents.messages import ToolCall
from openagents.protocols import Tool


class Repeat(NamedTuple):
    """The ids of the calls in doubt that a call may repeat, and of those among them that it equals."""

    of: list[str]
    equals: list[str]

    def reason(self, tool: str) -> str:
        return (
            f'"{tool}" may repeat a call in doubt (id {", ".join(self.of)}), whose outcome was unknown. '
            "Find out whether that took effect, and then settle it or approve the repeat. "
            "If the tool needs no such care, mark it read_only or idempotent."
        )


def repeat_in(doubts: Doubts, tool: Tool, call: ToolCall, key: str, exempt: Collection[str]) -> Repeat | None:
    """A model rewords its arguments, so within one run any call of the tool counts."""
    if tool.read_only:
        return None
    repeat = Repeat([], [])
    for call_id, doubt in doubts.by_id.items():
        if doubt.call.tool == call.tool and doubts.may_have_acted(doubt) and call_id not in exempt:
            is_equal = _is_equal(doubt, tool, call, key)
            if is_equal:
                repeat.equals.append(call_id)
            if is_equal or call_id in doubts.of_this_run:
                repeat.of.append(call_id)
    return repeat if repeat.of else None


def lent_key(doubts: Doubts, tool: Tool, call: ToolCall, key: str) -> str | None:
    """The idempotency key of an equal call of which no attempt has finished."""
    for doubt in doubts.by_id.values():
        if doubt.idempotency_key and doubt.call.tool == call.tool and _is_equal(doubt, tool, call, key):
            return doubt.idempotency_key
    return None


def _is_equal(doubt: Doubt, tool: Tool, call: ToolCall, key: str) -> bool:
    if doubt.call.params == call.params or doubt.asked_as == asked_as(key):
        return True
    if tool.validate:
        with suppress(Exception):  # the tool may have changed since
            # "100" is 100, and a default is the same whether or not it is spelled out.
            return bool(as_shown(tool, tool.validate(doubt.call.params)) == as_shown(tool, tool.validate(call.params)))
    return False
