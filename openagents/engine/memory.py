"""Calls an agent's memories, journals the view that they chose, and gives it as messages."""

import logging
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from openagents.context import Context, History, as_messages
from openagents.engine.replay import Scope, since
from openagents.engine.run import Run, blame, failure
from openagents.errors import ConfigError, LimitExceeded, OpenAgentsError, PluginError, StoreError
from openagents.journal.records import LABELS, Inject, as_text, through_json
from openagents.messages import Message, Turn


async def inject(run: Run) -> None:
    context = run.context
    [effect] = await run.scope.effects((LABELS["memory"], None))

    async def choose() -> Inject:
        await _each(run, "inject", effect.key)
        view, history = context.memory_view, _history(context.memory_view)
        view.update({key: through_json(note) for key, note in view.items() if key != "history" or history is None})
        if history is None:
            return Inject(view=view)
        return Inject(view={**view, "history": None}, history=_by_reference(history, run.journal.loaded))

    is_recorded = effect.outcome is not None
    record = await run.scope.perform(effect, Inject, choose, reenter=True)
    if is_recorded:
        context.memory_view.update(record.view)
        if record.history is not None:
            context.memory_view["history"] = [x for part in record.history for x in await _resolved(context, *part)]


async def writeback(run: Run, output: Any) -> None:
    await _each(run, "writeback", f"{run.key}/writeback", output=output)


def earlier_turns(run: Run) -> list[list[Message]]:
    """The messages of each turn that the memories chose, and then of the caller's own history."""
    given = [message for message in run.begin.history if message.role != "system"]
    return _whole_turns([*(_history(run.context.memory_view) or ()), *given])[run.dropped_turns :]


def notes(run: Run) -> list[str]:
    """What joins the system message."""
    view = run.context.memory_view
    return [message.text for message in run.begin.history if message.role == "system"] + [
        f"[Note from memory: {key}]\n{as_text(note)}"
        for key, note in view.items()
        if note not in (None, "", [], {}) and (key != "history" or _history(view) is None)
    ]


def _history(view: Mapping[str, Any]) -> Sequence[Any] | None:
    history = view.get("history")
    return history if isinstance(history, (list, tuple, deque, History)) else None


def _whole_turns(items: Sequence[Any]) -> list[list[Message]]:
    """Turns, `{"input", "output"}` mappings and loose messages, as the messages of each turn."""
    turns: list[list[Message]] = []
    for item in items:
        if isinstance(item, Turn):
            turns.append(item.messages[:])
        elif isinstance(item, Mapping) and "input" in item:
            turns.append([Message("user", as_text(item["input"]))])
            if item.get("output") is not None:
                turns[-1].append(Message("assistant", as_text(item["output"])))
        elif (message := as_messages([item])[0]).role == "user" or not turns:
            turns.append([message])
        else:
            turns[-1].append(message)
    return turns


async def _each(run: Run, method: str, key: str, **fields: Any) -> None:
    for index, (memory, on_error) in enumerate(run.agent.memories):
        if method not in memory.methods:
            continue
        context = run.context_for(Scope(run.replay, f"{key}/{index}", "memory", run.key, run.scope.can_pause), **fields)
        before, started = context.memory_view.copy(), time.perf_counter()
        try:
            with blame(f'memory "{memory.name}", in {method},'):
                returned = await run.call_in_time(memory.methods[method], context)
                if method == "inject":
                    await _accept(context, returned)
        except OpenAgentsError as error:
            if isinstance(error, PluginError | LimitExceeded):  # it stopped at a point that it did not choose
                context.memory_view = before
            run.emit("memory.failed", {"memory": memory.name, **failure(error), "duration_ms": since(started)})
            if on_error == "fail" or run.replay.halted or isinstance(error, StoreError):
                raise
            logging.getLogger("openagents").warning('%s. The run goes on, as on_error is "continue".', error)
        else:
            data: Any = {"memory": memory.name, "duration_ms": since(started)}
            run.emit("memory.injected" if method == "inject" else "memory.written", data)


async def _accept(context: Context, returned: object) -> None:
    view = context.memory_view
    if isinstance(returned, Mapping):
        view.update(returned)
    elif isinstance(returned, str | list):
        raise TypeError("what it returned would be lost. Put it in context.memory_view")
    if isinstance(view.get("history"), History):
        view["history"] = await view["history"].read()
    try:
        _whole_turns(_history(view) or ())
    except ConfigError as error:
        raise TypeError(f'memory_view["history"]: {error}') from None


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


async def _resolved(context: Context, form: str, value: Any, stop: int = 0) -> Sequence[Any]:
    if form in ("turns", "messages"):
        turns = await context.history.read(value, stop)
        return turns if form == "turns" else [message for turn in turns for message in turn.messages]
    if form == "turn":
        return [Turn(**{**value, "messages": as_messages(value["messages"])})]
    return as_messages([value]) if form == "message" else [value]
