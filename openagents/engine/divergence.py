"""Says how a resumed run has left its recorded path."""

from openagents.errors import ReplayError
from openagents.journal.records import Ask, Effect, Pending, Result, Start, SubAgent
from openagents.journal.values import as_text
from openagents.messages import Message

# Of a text, around its first difference.
CHARS_BEFORE = 40
CHARS_SHOWN = 160
GAVE_ANSWER = "gave its answer"
ADVICE = (
    "Restore the pattern and resume, or abandon the run. Put a deliberate change behind context.patched, "
    "and clocks, random numbers and I/O in context.once."
)


def divergence(run_id: str, recorded: Effect, instead: Effect | str) -> ReplayError:
    """`instead` is the effect that the run asked for, or what else it did."""
    then = _recorded_text(recorded)
    if isinstance(instead, str):
        did = instead
        now = None
    else:
        did = f"asked for {instead.label}"
        now = _asked_text(instead)

    start = max(_first_difference(then or "", now or "") - CHARS_BEFORE, 0)
    opening = f"Run {run_id!r} left its recorded path: it {did}"
    middle = f" where its journal has {recorded.label}"
    hint = ""
    if then is not None and now == then and isinstance(instead, Effect) and instead.label == recorded.label:
        hint = " The text is the same, so something else differs, such as an ask's tools or output type."

    error = ReplayError(f"{opening}{_excerpt(now, start)}{middle}{_excerpt(then, start)}.{hint}", ADVICE)
    error.gave_answer = instead == GAVE_ANSWER
    error.summary = f"{opening}{middle}. {ADVICE}"  # a pattern's prompts are not for clients
    return error


def _recorded_text(effect: Effect) -> str | None:
    """None if the journal does not hold it, as for an ask with its own list of messages."""
    if (ask := effect.get(Ask)) and ask.prompt:
        return ask.prompt[-1].text
    if sub_agent := effect.get(SubAgent):
        return sub_agent.input
    if pending := effect.get(Pending):
        return as_text(pending.given)
    if part := effect.get(Start) or effect.get(Result):
        return as_text(part.call.params)
    return None


def _asked_text(effect: Effect) -> str | None:
    match effect.arguments:
        case [[*_, Message() as prompt], *_]:
            return prompt.text
        case [str() | dict() as given, *_]:
            return as_text(given)
    return None


def _first_difference(one: str, other: str) -> int:
    differing = (index for index, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(one), len(other)))


def _excerpt(text: str | None, start: int) -> str:
    if text is None:
        return ""
    before = "..." if start else ""
    after = "..." if len(text) > start + CHARS_SHOWN else ""
    return f" with {before + text[start : start + CHARS_SHOWN] + after!r}"
