"""Calls an agent's memories, and journals the view that they chose."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

from openagents.context import Context, History
from openagents.engine.failures import blame
from openagents.engine.frame import Caller, Frame
from openagents.engine.models import failure
from openagents.engine.prompt import history_of, whole_turns
from openagents.engine.scope import since
from openagents.errors import ConfigError, LimitExceeded, OpenAgentsError, PluginError, StoreError
from openagents.messages import Message, Turn
from openagents.records import through_json


async def inject(frame: Frame) -> None:
    view = frame.context.memory_view
    [effect] = frame.scope.claim(("the memory", None))

    async def live() -> dict[str, Any]:
        await _each(frame, "inject", effect.key)
        history = history_of(view)
        view.update({key: through_json(note) for key, note in view.items() if key != "history" or history is None})
        if history is None:
            return {"view": view}
        return {"view": {**view, "history": None}, "history": _by_reference(history, frame.run.turns.loaded)}

    replayed = "inject" in effect.records
    record = await frame.scope.perform(effect, "inject", live, reenter=True)
    if replayed:
        view.update(record["view"])
        if "history" in record:
            view["history"] = [item for part in record["history"] for item in await _resolved(frame, *part)]


async def writeback(frame: Frame, output: Any) -> None:
    await _each(frame, "writeback", f"{frame.key}/writeback", output=output)


async def _each(frame: Frame, method: str, key: str, **fields: Any) -> None:
    view = frame.context.memory_view
    for index, (memory, on_error) in enumerate(frame.agent.memories):
        if method not in memory.methods:
            continue
        context = frame.context_for(Caller(frame, f"{key}/{index}", "memory", frame.scope.can_pause), **fields)
        before, started = view.copy(), time.perf_counter()
        try:
            with blame(f'memory "{memory.name}", in {method},'):
                returned = await frame.call_in_time(memory.methods[method], context)
                if method == "inject":
                    await _accept(context, returned)
        except OpenAgentsError as error:
            if isinstance(error, PluginError | LimitExceeded):  # it stopped at a point that it did not choose
                context.memory_view = before
            frame.emit("memory.failed", {"memory": memory.name, **failure(error), "duration_ms": since(started)})
            if on_error == "fail" or frame.run.ledger.halted or isinstance(error, StoreError):
                raise
            logging.getLogger("openagents").warning('%s. The run goes on, as on_error is "continue".', error)
        else:
            data: Any = {"memory": memory.name, "duration_ms": since(started)}
            frame.emit("memory.injected" if method == "inject" else "memory.written", data)


async def _accept(context: Context, returned: object) -> None:
    view = context.memory_view
    if isinstance(returned, Mapping):
        view.update(returned)
    elif isinstance(returned, str | list):
        raise TypeError("what it returned would be lost. Put it in context.memory_view")
    if isinstance(view.get("history"), History):
        view["history"] = await view["history"].read()
    try:
        whole_turns(history_of(view) or ())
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


async def _resolved(frame: Frame, form: str, value: Any, stop: int = 0) -> Sequence[Any]:
    if form in ("turns", "messages"):
        turns = await frame.context.history.read(value, stop)
        return turns if form == "turns" else [message for turn in turns for message in turn.messages]
    if form == "turn":
        return [Turn(**{**value, "messages": [Message.parse(message) for message in value["messages"]]})]
    return [Message.parse(value) if form == "message" else value]
