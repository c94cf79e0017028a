"""Gives what an agent's memories chose, and its run's own messages, as named turns and as notes."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import Any
from zlib import crc32

from openagents.context import History, as_messages
from openagents.engine.requests.sources import with_note
from openagents.engine.run import AgentRun
from openagents.journal.acts import HALF_UNDONE
from openagents.journal.records import MAX_TOLD, Result, as_told, sentence_on
from openagents.journal.values import as_text
from openagents.messages import Message, ToolCall, Turn
from openagents.send import NamedTurn

WITH_INPUT = ("recalled", "with_input")
EMPTY: tuple[Any, ...] = (None, "", [], {})
HISTORY_TYPES = (list, tuple, deque, History)
OWN_MESSAGES = "aside"  # stored memos hold turns' names, so these must never change


def session_turns(run: AgentRun, extra: list[Message]) -> list[NamedTurn]:
    """The turns that the memories chose, the caller's own history, and last the run's own messages."""
    context = run.context
    reuse = run.reuse
    history = history_in(context.memory_view)
    own = reuse.follow(context.messages, history, run.begin.history) if reuse.is_exposed else context.messages
    if reuse.is_off or reuse.earlier is None or reuse.earlier[0] is not history:
        reuse.earlier = history, _earlier_turns(run, history)
    return [*reuse.earlier[1], NamedTurn(f"/{len(context.history)}", with_note(own + extra, input_note(run)))]


def _earlier_turns(run: AgentRun, history: Sequence[Any] | None) -> list[NamedTurn]:
    journal = run.journal
    items = [*(history or ())]
    if run.begin.history:
        items += [message for message in run.begin.history if message.role != "system"]
    if not items:
        return []
    numbers = {id(turn): number for read in (journal.loaded, journal.shortened) for number, turn in read.items()}
    return named(items, "", numbers, journal.notes)


def turns_apart(given: list[Message], extra: list[Message]) -> list[NamedTurn]:
    """The turns of an ask that brings its own messages. Their names are not those of the conversation's."""
    start = _start_of_question(given)
    *earlier, last = named(given[: start + 1], OWN_MESSAGES, {}, {}) or [NamedTurn(f"{OWN_MESSAGES}/", [])]
    # It has a name of its own, since it may be gone from a longer list, but not from this.
    return [*earlier, NamedTurn(f"{last.name}-last", [*last.messages, *given[start + 1 :], *extra])]


def _start_of_question(messages: list[Message]) -> int:
    """The user message that is most of the list, as a document is. Failing that, the first of the last ones."""
    sizes = {index: len(message.text) for index, message in enumerate(messages) if message.role == "user"}
    total = sum(len(message.text) for message in messages)
    start = max(sizes, default=0)
    while start - 1 in sizes:
        start -= 1
    return next((index for index, size in sizes.items() if index < start and 2 * size > total), start)


def named(items: Sequence[Any], prefix: str, numbers: dict[int, int], notes: dict[int, str]) -> list[NamedTurn]:
    """A stored turn goes by its number, and any other by how it starts."""
    turns = []
    seen = Counter[int]()
    for item, messages in whole_turns(items):
        number = numbers.get(id(item))
        if number is not None:
            if note := notes.get(number):
                messages = with_note(messages, note)
            turns.append(NamedTurn(f"/{number}", messages, number, item.status == "closed"))
        elif messages:
            start = crc32(messages[0].text[:1000].encode(errors="replace"))
            seen[start] += 1
            turns.append(NamedTurn(f"{prefix}/{start:x}-{seen[start]}", messages))
    return turns


def messages_in(turns: list[NamedTurn]) -> list[Message]:
    messages = []
    for turn in turns:
        messages += turn.messages
    return messages


def notes(run: AgentRun) -> list[str]:
    """What joins the system message."""
    view = run.context.memory_view
    found = []
    for message in run.begin.history:
        if message.role == "system":
            found.append(message.text)
    for key, value in view.items():
        is_history = key == "history" and isinstance(value, HISTORY_TYPES)
        if not (is_history or key in WITH_INPUT or value in EMPTY):
            found.append(_labelled(key, value))
    return found


def input_note(run: AgentRun) -> str:
    """What changes every turn would spoil the server's cache in the system message."""
    view = run.context.memory_view
    notes = []
    for key in WITH_INPUT:
        if key in view and view[key] not in EMPTY:
            notes.append(_labelled(key, view[key]))
    if run.begin.standing or run.begin.undone:
        standing = sentence_on("These calls already happened, or may have, and stand", run.begin.standing)
        standing += sentence_on(HALF_UNDONE, [call for call in run.begin.standing if call.id in run.begin.half_undone])
        undone = sentence_on("These calls were undone, and no longer have any effect", run.begin.undone)
        is_cut = max(len(run.begin.standing), len(run.begin.undone)) >= MAX_TOLD
        more = f" Only the latest {MAX_TOLD} of each kind are listed." if is_cut else ""
        notes.append(f"[The conversation was rewound.{standing}{undone}{more}".removesuffix(".") + "]")
    doubts = run.replay.doubts
    for call_id, doubt in doubts.by_id.items():
        if doubt.answer and (not run.key or call_id in doubts.of_this_run):
            answer = doubts.screened.get(call_id, doubt.answer)
            notes.append(
                _settled_note(as_told(doubt.call, doubt.asked), answer, run.setup.limits.max_tool_result_chars)
            )
    return "\n\n".join(notes)


def _settled_note(call: ToolCall, answer: dict[str, Any], max_chars: int) -> str:
    outcome = Result(call=call, result=answer.get("result"), error=answer.get("error")).message(max_chars)
    verdict = "It did not take effect" if outcome.is_error else "It did take effect, with this result"
    named = f"{call.tool}({as_text(call.params):.300})"
    return f"[The call {named}, whose outcome was unknown, has been checked. {verdict}: {outcome.text}]"


def _labelled(key: str, note: Any) -> str:
    return f"[Note from memory: {key}]\n{as_text(note)}"


def history_in(view: Mapping[str, Any]) -> Sequence[Any] | None:
    history = view.get("history")
    return history if isinstance(history, HISTORY_TYPES) else None


def whole_turns(items: Sequence[Any]) -> list[tuple[Any, list[Message]]]:
    """Turns, `{"input", "output"}` mappings and loose messages, as each turn's first item and its messages."""
    turns: list[tuple[Any, list[Message]]] = []
    for item in items:
        if isinstance(item, Turn):
            turns.append((item, item.messages[:]))
        elif isinstance(item, Mapping) and "input" in item:
            answer = [] if item.get("output") is None else [Message("assistant", as_text(item["output"]))]
            turns.append((item, [Message("user", as_text(item["input"])), *answer]))
        elif (message := as_messages([item])[0]).role == "user" or not turns:
            turns.append((item, [message]))
        else:
            turns[-1][1].append(message)
    return turns
