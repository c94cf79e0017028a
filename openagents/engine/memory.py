"""Calls an agent's memories, journals the view that they chose, and gives it as messages."""

import logging
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple
from zlib import crc32

from openagents.concurrency.threads import blame
from openagents.context import History, as_messages
from openagents.engine.replay import since
from openagents.engine.run import AgentRun, failure
from openagents.engine.scope import Scope
from openagents.errors import ConfigError, LimitExceeded, OpenAgentsError, PluginError, StoreError
from openagents.journal.records import LABELS, Inject, Result, sentence_on
from openagents.journal.values import as_text, through_json
from openagents.messages import Message, ToolCall, Turn

WITH_INPUT = ("recalled", "with_input")
END_OF_NOTES = "\n[End of notes]\n\n"
EMPTY: tuple[Any, ...] = (None, "", [], {})
ASIDE = "aside"


async def inject(run: AgentRun) -> None:
    context = run.context
    [effect] = await run.scope.effects((LABELS["memory"], None))

    async def choose() -> Inject:
        await _each(run, "inject", effect.key)
        view, history = context.memory_view, _history(context.memory_view)
        view.update({key: through_json(note) for key, note in view.items() if key != "history" or history is None})
        if history is None:
            return Inject(view=view, note=_input_note(run))
        return Inject(view={**view, "history": None}, history=_as_parts(run, history), note=_input_note(run))

    is_recorded = effect.outcome is not None
    record = await run.scope.perform(effect, Inject, choose, reenter=True)
    if is_recorded:
        context.memory_view.update(record.view)
        if record.history is not None:
            context.memory_view["history"] = [x for part in record.history for x in await _resolved(run, *part)]


async def writeback(run: AgentRun, output: Any) -> None:
    await _each(run, "writeback", f"{run.key}/writeback", output=output)


class ViewWatch:
    """Sees what a tool changes in `memory_view`, since a resume does not run the tool again."""

    def __init__(self, run: AgentRun) -> None:
        self._run, self._before = run, self._marks(run.context.memory_view)

    @staticmethod
    def _marks(view: Mapping[str, Any]) -> dict[str, object]:
        history = _history(view)
        marks: dict[str, object] = {key: repr(note) for key, note in view.items() if note is not history}
        if history is not None:
            marks["history"] = id(history) if isinstance(history, History) else [*map(id, history)]
        return marks

    def change(self) -> dict[str, Any] | None:
        view = self._run.context.memory_view
        if (after := self._marks(view)) == self._before:
            return None
        change: dict[str, Any] = {"removed": [key for key in self._before if key not in after], "set": {}}
        for key in (key for key, mark in after.items() if self._before.get(key) != mark):
            if key == "history" and (history := _history(view)) is not None:
                change["history"] = through_json(_as_parts(self._run, history))
            else:
                change["set"][key] = through_json(view[key])
        return change


async def apply_view(run: AgentRun, change: dict[str, Any]) -> None:
    view = run.context.memory_view
    view.update(deepcopy(change["set"]))
    for key in change["removed"]:
        view.pop(key, None)
    if "history" in change:
        view["history"] = [x for part in change["history"] for x in await _resolved(run, *part)]


class Shown(NamedTuple):
    """A turn on its way to the model. `name` is the same in every request, and `note` goes with its input."""

    name: str
    messages: list[Message]
    note: str = ""
    stored: Turn | None = None
    number: int = 0

    @property
    def is_closed(self) -> bool:
        return self.stored is not None and self.stored.status == "closed"


def conversation(run: AgentRun, extra: list[Message]) -> list[Shown]:
    """The turns that the memories chose, the caller's own history, and last the run's own messages."""
    context, turns = run.context, []
    if items := [*(_history(context.memory_view) or ()), *(x for x in run.begin.history if x.role != "system")]:
        stored = {
            id(turn): number for turns in (run.journal.loaded, run.trimmed_turns) for number, turn in turns.items()
        }
        turns = _named(items, "", stored, run.journal.notes)
    own = Shown(f"/{len(context.history)}", as_messages([*context.messages, *extra]), _input_note(run))
    return [*turns, own]


def aside(given: list[Message], extra: list[Message]) -> list[Shown]:
    """The turns of an ask that brings its own messages. Cuts to them leave the conversation alone."""
    start = _start_of_question(given)
    *earlier, last = _named(given[: start + 1], ASIDE, {}, {}) or [Shown(f"{ASIDE}/", [])]
    # It has a name of its own, since it may be gone from a longer list, but not from this.
    return [*earlier, Shown(f"{last.name}-last", [*last.messages, *given[start + 1 :], *extra])]


def _start_of_question(messages: list[Message]) -> int:
    """The user message that is most of the list, as a document is. Failing that, the first of the last ones."""
    sizes = {index: len(message.text) for index, message in enumerate(messages) if message.role == "user"}
    total = sum(len(message.text) for message in messages)
    start = max(sizes, default=0)
    while start - 1 in sizes:
        start -= 1
    return next((index for index, size in sizes.items() if index < start and 2 * size > total), start)


def _named(items: Sequence[Any], space: str, stored: dict[int, int], notes: dict[int, str]) -> list[Shown]:
    """A stored turn goes by its number, and any other by how it starts."""
    turns, seen = [], Counter[int]()
    for item, messages in _whole_turns(items):
        if (number := stored.get(id(item))) is not None:
            turns.append(Shown(f"/{number}", messages, notes.get(number, ""), item, number))
        elif messages:
            seen[start := crc32(messages[0].text[:1000].encode(errors="replace"))] += 1
            turns.append(Shown(f"{space}/{start:x}-{seen[start]}", messages))
    return turns


def as_sent(turns: list[Shown]) -> list[Message]:
    messages = []
    for turn in turns:
        messages += (
            [with_note(turn.messages[0], turn.note), *turn.messages[1:]]
            if turn.note and turn.messages
            else turn.messages
        )
    return messages


def with_note(message: Message, note: str) -> Message:
    return replace(message, text=f"{note}{END_OF_NOTES}{message.text}") if note else message


def notes(run: AgentRun) -> list[str]:
    """What joins the system message."""
    view = run.context.memory_view
    keys = [key for key in view if key not in WITH_INPUT and (key != "history" or _history(view) is None)]
    return [message.text for message in run.begin.history if message.role == "system"] + _labelled(view, keys)


def _input_note(run: AgentRun) -> str:
    """What changes every turn would spoil the server's cache in the system message."""
    notes = _labelled(run.context.memory_view, WITH_INPUT)
    standing = sentence_on("These calls already happened, or may have, and stand", run.begin.standing)
    undone = sentence_on("These calls were undone, and no longer have any effect", run.begin.undone)
    if standing or undone:
        notes.append(f"[The conversation was rewound.{standing}{undone}".removesuffix(".") + "]")
    doubts = run.replay.doubts
    for call_id, doubt in doubts.by_id.items():
        if doubt.answer and (not run.key or call_id in doubts.of_this_run):
            answer = doubts.screened.get(call_id, doubt.answer)
            notes.append(_settled_note(doubt.call, answer, run.setup.limits.max_tool_result_chars))
    return "\n\n".join(notes)


def _settled_note(call: ToolCall, answer: dict[str, Any], max_chars: int) -> str:
    outcome = Result(call=call, result=answer.get("result"), error=answer.get("error")).message(max_chars)
    verdict = "It did not take effect" if outcome.is_error else "It did take effect, with this result"
    named = f"{call.tool}({as_text(call.params):.300})"
    return f"[The call {named}, whose outcome was unknown, has been checked. {verdict}: {outcome.text}]"


def _labelled(view: Mapping[str, Any], keys: Sequence[str]) -> list[str]:
    return [f"[Note from memory: {key}]\n{as_text(view[key])}" for key in keys if view.get(key) not in EMPTY]


def _history(view: Mapping[str, Any]) -> Sequence[Any] | None:
    history = view.get("history")
    return history if isinstance(history, (list, tuple, deque, History)) else None


def _whole_turns(items: Sequence[Any]) -> list[tuple[Any, list[Message]]]:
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


async def _kept_turns(run: AgentRun) -> list[Turn]:
    """The whole history as the latest compaction left it. What that dropped or cut is not read."""
    history, trim = run.context.history, run.opening_trim
    if trim is None or run.setup.limits.compaction == "off":
        return await history.read()
    turns = run.trimmed_turns = {kept.number: kept.turn for kept in trim.turns}
    for is_cut, group in groupby(range(trim.first_turn, len(history)), turns.__contains__):
        if not is_cut and (numbers := [*group]):
            turns.update(zip(numbers, await history.read(numbers[0], numbers[-1] + 1), strict=True))
    run.journal.notes |= {kept.number: kept.note for kept in trim.turns}
    return [turns[number] for number in range(trim.first_turn, len(history))]


async def _each(run: AgentRun, method: str, key: str, **fields: Any) -> None:
    for index, (memory, on_error) in enumerate(run.agent.memories):
        if method not in memory.methods:
            continue
        context = run.context_for(Scope(run.replay, f"{key}/{index}", "memory", run.scope.can_pause), **fields)
        before, started = context.memory_view.copy(), time.perf_counter()
        try:
            with blame(f'memory "{memory.name}", in {method},'):
                returned = await run.call_in_time(memory.methods[method], context)
                if method == "inject":
                    await _accept(run, returned)
        except OpenAgentsError as error:
            if isinstance(error, PluginError | LimitExceeded):  # it stopped at a point that it did not choose
                context.memory_view = before
            ending = failure(error) | {"memory": memory.name, "duration_ms": since(started)}
            run.events.emit("memory.failed", ending, run.key)
            if on_error == "fail" or run.replay.halted or isinstance(error, StoreError):
                raise
            logging.getLogger("openagents").warning('%s. The run goes on, as on_error is "continue".', error)
        else:
            data: Any = {"memory": memory.name, "duration_ms": since(started)}
            run.events.emit("memory.injected" if method == "inject" else "memory.written", data, run.key)


async def _accept(run: AgentRun, returned: object) -> None:
    view = run.context.memory_view
    if isinstance(returned, Mapping):
        view.update(returned)
    elif isinstance(returned, str | list):
        raise TypeError("what it returned would be lost. Put it in context.memory_view")
    if view.get("history") is run.context.history:
        view["history"] = await _kept_turns(run)
    try:
        _whole_turns(_history(view) or ())
    except ConfigError as error:
        raise TypeError(f'memory_view["history"]: {error}') from None


def _as_parts(run: AgentRun, history: Sequence[Any]) -> list[list[Any]]:
    if run.trimmed_turns and [*map(id, history)] == [id(x) for _, x in sorted(run.trimmed_turns.items())]:
        return [["kept", min(run.trimmed_turns), len(run.context.history)]]
    return _by_reference(history, run.journal.loaded)


def _by_reference(history: Sequence[Any], loaded: dict[int, Turn]) -> list[list[Any]]:
    """Runs of stored turns, whole or as their messages, become ranges: so a journal grows linearly."""
    numbers = {id(turn): number for number, turn in loaded.items()}
    numbers |= {id(turn.messages[0]): number for number, turn in loaded.items() if turn.messages}
    parts: list[list[Any]] = []
    index = 0
    while index < len(history):
        item = history[index]
        number = numbers.get(id(item), -1)
        stored = loaded[number].messages if number >= 0 and isinstance(item, Message) else [item]
        form = "turns" if isinstance(item, Turn) else "messages"
        if number < 0 or [*history[index : index + len(stored)]] != stored:
            stored = [item]
            parts.append(
                ["message" if isinstance(item, Message) else "turn" if isinstance(item, Turn) else "value", item]
            )
        elif parts and parts[-1][::2] == [form, number]:
            parts[-1][2] += 1
        else:
            parts.append([form, number, number + 1])
        index += len(stored)
    return parts


async def _resolved(run: AgentRun, form: str, value: Any, stop: int = 0) -> Sequence[Any]:
    if form == "kept":
        return await _kept_turns(run)
    if form in ("turns", "messages"):
        turns = await run.context.history.read(value, stop)
        return turns if form == "turns" else [message for turn in turns for message in turn.messages]
    if form == "turn":
        return [Turn(**{**value, "messages": as_messages(value["messages"])})]
    return as_messages([value]) if form == "message" else [value]
