"""Calls an agent's memories, and journals the view that they chose."""

import logging
import time
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from openagents.concurrency.threads import blame
from openagents.context import History
from openagents.engine.conversation import history_in, input_note, whole_turns
from openagents.engine.history import is_as_read, read_history, unread_turns
from openagents.engine.replay import since
from openagents.engine.run import AgentRun
from openagents.engine.scope import Scope
from openagents.errors import ConfigError, LimitExceeded, OpenAgentsError, PluginError, StoreError
from openagents.events import error_data
from openagents.journal.reader import stored_message
from openagents.journal.records import LABELS, Inject
from openagents.journal.values import through_json
from openagents.messages import Message, Turn

FAILED = "A memory has failed, so what was said or noted earlier may be missing here."


async def inject(run: AgentRun) -> None:
    context = run.context
    [effect] = await run.scope.effects((LABELS["memory"], None))

    async def choose() -> Inject:
        await _each(run, "inject", effect.key)
        view = context.memory_view
        history = history_in(context.memory_view)
        view.update({key: through_json(note) for key, note in view.items() if key != "history" or history is None})
        if history is None:
            return Inject(view=view, note=input_note(run))
        return Inject(view={**view, "history": None}, history=_as_parts(run, history), note=input_note(run))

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
        self._run = run
        self._before = self._marks(run.context.memory_view)

    @staticmethod
    def _marks(view: Mapping[str, Any]) -> dict[str, object]:
        history = history_in(view)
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
            if key == "history" and (history := history_in(view)) is not None:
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


async def _each(run: AgentRun, method: str, key: str, **fields: Any) -> None:
    for index, (memory, on_error) in enumerate(run.agent.memories):
        if method not in memory.methods:
            continue
        run.replay.before_memory()
        context = run.context_for(Scope(run.replay, f"{key}/{index}", "memory", run.scope.can_pause), **fields)
        before = context.memory_view.copy()
        started = time.perf_counter()
        began = time.time()
        try:
            with blame(f'memory "{memory.name}", in {method},'):
                returned = await run.call_in_time(memory.methods[method], context)
                if method == "inject":
                    await _accept(run, returned)
        except OpenAgentsError as error:
            if isinstance(error, PluginError | LimitExceeded):  # it stopped at a point that it did not choose
                context.memory_view = before
            ending = error_data(error) | {"memory": memory.name, "duration_ms": since(started)}
            run.events.emit("memory.failed", ending, run.key)
            if on_error == "fail" or run.replay.halted or isinstance(error, StoreError):
                raise
            logging.getLogger("openagents").warning('%s. The run goes on, as on_error is "continue".', error)
            if method == "inject":
                context.memory_view["failure"] = FAILED
        else:
            data: Any = {"memory": memory.name, "duration_ms": since(started)}
            run.events.emit("memory.injected" if method == "inject" else "memory.written", data, run.key)
        finally:
            run.journal.note_delay("memory", memory.name, run.setup.agent_id, began)


async def _accept(run: AgentRun, returned: object) -> None:
    view = run.context.memory_view
    if isinstance(returned, Mapping):
        view.update(returned)
    elif isinstance(returned, str | list):
        raise TypeError("what it returned would be lost. Put it in context.memory_view")
    if view.get("history") is run.context.history:
        view["history"] = await read_history(run)
    try:
        whole_turns(history_in(view) or ())
    except ConfigError as error:
        raise TypeError(f'memory_view["history"]: {error}') from None


def _as_parts(run: AgentRun, history: Sequence[Any]) -> list[list[Any]]:
    if is_as_read(run, history):
        return [["kept", unread_turns(run), len(run.context.history)]]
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
            parts.append([_form_of(item), item])
        elif parts and parts[-1][::2] == [form, number]:
            parts[-1][2] += 1
        else:
            parts.append([form, number, number + 1])
        index += len(stored)
    return parts


def _form_of(item: Any) -> str:
    if isinstance(item, Message):
        return "message"
    return "turn" if isinstance(item, Turn) else "value"


async def _resolved(run: AgentRun, form: str, value: Any, stop: int = 0) -> Sequence[Any]:
    if form == "kept":
        return await read_history(run)
    if form in ("turns", "messages"):
        turns = await run.context.history.read(value, stop)
        return turns if form == "turns" else [message for turn in turns for message in turn.messages]
    if form == "value":
        return [value]
    messages = [*map(stored_message, value["messages"] if form == "turn" else [value])]
    await run.journal.adopt_files(messages)
    return [Turn(**{**value, "messages": messages})] if form == "turn" else messages
