"""What the records of older formats leave unsaid, or say in another way. No stored record is ever rewritten."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from pydantic_core import to_jsonable_python

from openagents.errors import Outcome
from openagents.journal.records import (
    Ask,
    Begin,
    Boundary,
    Decision,
    Effect,
    Memo,
    Result,
    Rewind,
    Start,
    Stop,
    SubAgent,
)
from openagents.journal.values import HASHED_FIELDS, as_text, plain
from openagents.messages import ToolCall, Usage, all_counted

TRIM = "trim"  # the kind of record in which formats 1 and 2 kept the window's state
WINDOW = "window"
ANY_MODEL = ""  # a trim does not say which model needed it


def rename_fields(stored: dict[str, Any]) -> None:
    """Format 2 could undo nothing, and by `undone` meant the calls of rewound turns, which stand."""
    if "undone" in stored and stored.get("format") == 2:
        stored["standing"] = stored.pop("undone")


def is_fork(rewind: Rewind) -> bool:
    """Format 2 does not say, but there only a fork's record drops no turn besides its own."""
    if rewind.format > 2:
        return rewind.is_fork
    start, stop = rewind.dropped[-1]
    return stop - start == 1


def stop_was_cancelled(stop: Mapping[str, Any]) -> bool:
    """Format 1 has no flag, only the name of the exception."""
    return not stop.get("failure") and stop["error_type"] in ("Cancelled", "CancelledError")


def stop_was_refusal(stop: Stop) -> bool:
    """Format 1 does not store the exception's classes."""
    return not stop.failure and stop.error_type == "Refused"


def was_cut_off(result: Mapping[str, Any]) -> bool:
    """Of a call that started. Format 1 names no outcome, so an error that the tool did not raise means this."""
    return result.get("error") is not None and not result.get("finished")


def may_have_acted(result: Result, begin: Begin) -> bool:
    """Before format 3, any exception was a plain failure, even one that meant "sent and not answered"."""
    return begin.format < 3 and result.outcome == "failed" and result.error_type != "ToolError"


def outcome_of_error(result: Result, effect: Effect, decision: Decision | None) -> Outcome:
    """Format 1 has only the error."""
    if decision and not decision.approved:
        return "denied"
    return "unknown" if effect.get(Start) and was_cut_off(vars(result)) else "failed"


def agent_of_pending(above: Iterable[Effect], begin: Begin) -> str:
    """Format 1 does not say whose a pending call is. `above` has the effects that it is inside, nearest first."""
    for effect in above:
        if sub_agent := effect.get(SubAgent):
            return sub_agent.agent_id
    return begin.agent_id


def has_unmarked_asks(begin: Begin) -> bool:
    return begin.format < 2


def marked_ask(ask: Ask) -> Ask:
    """Format 1 does not say which replies were said to the user, or were drafts that a hook may have masked.

    No hook saw what was said along with a call, and the turn's end has its answer.
    """
    if ask.spoken or ask.private:  # a later release has resumed the run
        return ask
    if ask.reply.tool_calls:
        return replace(ask, spoken=ask.kept and ask.is_outermost)
    return replace(ask, private=True)


def tool_call(**stored: Any) -> ToolCall:
    """Format 1 stored whatever a provider gave as arguments."""
    call = ToolCall(**stored)
    if isinstance(call.params, dict):
        return call
    return replace(call, params={}, malformed=as_text(call.params))


def usage(**stored: Any) -> Usage:
    """Before format 3, Anthropic's cached tokens and Gemini's thinking were counted in the total alone."""
    return all_counted(Usage(**stored))


def trim_as_memo(kind: str, stored: dict[str, Any]) -> None:
    """Change a record's fields so that a `trim` is read as the memo of the hook `window`."""
    if kind == TRIM:
        stored["hook"] = WINDOW
        stored["value"] = {name: stored[name] for name in ("windows", "repairs") if stored.get(name)}
        cuts = {name: stored[name] for name in ("cuts", "summary") if stored.get(name)}
        if stored.get("first_turn"):
            cuts["gone"] = [[0, stored["first_turn"]]]
            if "summary" not in cuts:
                cuts["has_gap"] = True
        if cuts:
            stored["value"]["trims"] = {ANY_MODEL: cuts}
    elif stored.get("trim_turn") is not None:
        stored["memo_turns"] = {WINDOW: stored["trim_turn"]}


def may_hold_guesses(memo: Memo, begin: Begin, has_window: bool) -> bool:
    """Format 2 journaled guesses, and did not mark them. So a new run doubts its trim wherever it can."""
    if memo.format >= 3 or begin.format < 3:
        return False
    knows_window = has_window or "windows" in memo.value
    knew_window = begin.sample is not None  # format 2 took samples only then
    cuts = _cuts_in(memo)
    if "summary" in cuts and (knows_window or knew_window):
        return False  # what it covers may be more than one request can summarize
    is_for_lost_window = "cuts" in cuts and knew_window and not knows_window
    return not is_for_lost_window


def as_doubtful(memo: Memo) -> dict[str, Any]:
    """The memo with which `window` sends the whole conversation if that fits, and else may go on from these cuts."""
    cuts = _cuts_in(memo)
    return {"doubtful": cuts} if cuts else {}


def _cuts_in(memo: Memo) -> dict[str, Any]:
    cuts: dict[str, Any] = memo.value.get("trims", {}).get(ANY_MODEL, {})
    return cuts


def lists_doubts(boundary: Boundary) -> bool:
    """Before format 3, calls in doubt have to be found in all the records."""
    return boundary.format >= 3


def hashed_form(begin: Begin) -> Callable[[Any], Any]:
    """How a run's effect keys hash values. Before format 3, a table was its text."""
    return plain if begin.format >= 3 else _plain_before_tables


def _plain_before_tables(value: Any) -> Any:
    if value.__class__ in HASHED_FIELDS:
        return plain(value)
    return to_jsonable_python(value, fallback=lambda odd: odd.tolist() if hasattr(odd, "tolist") else str(odd))
