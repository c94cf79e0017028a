"""What the model is shown: the instructions, the memory's view and the run's messages."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from openagents.context import History
from openagents.engine.frame import Frame
from openagents.engine.output import OutputType
from openagents.messages import Message, Turn, well_formed
from openagents.records import as_text


def history_of(view: Mapping[str, Any]) -> Sequence[Any] | None:
    history = view.get("history")
    return history if isinstance(history, (list, tuple, deque, History)) else None


def whole_turns(items: Sequence[Any]) -> list[list[Message]]:
    """Turns, `{"input", "output"}` mappings and loose messages, as the messages of each turn."""
    turns: list[list[Message]] = []
    for item in items:
        if isinstance(item, Turn):
            turns.append(item.messages[:])
        elif isinstance(item, Mapping) and "input" in item:
            turns.append([Message("user", as_text(item["input"]))])
            if item.get("output") is not None:
                turns[-1].append(Message("assistant", as_text(item["output"])))
        elif (message := Message.parse(item)).role == "user" or not turns:
            turns.append([message])
        else:
            turns[-1].append(message)
    return turns


def earlier_turns(frame: Frame) -> list[list[Message]]:
    if not (frame.given_history or frame.context.memory_view.get("history")):
        return []
    given = [message for message in frame.given_history if message.role != "system"]
    return whole_turns([*(history_of(frame.context.memory_view) or ()), *given])[frame.dropped_turns :]


def compose(
    frame: Frame,
    earlier: list[list[Message]],
    instead: list[Message] | None,
    extra: list[Message],
    output: OutputType | None,
) -> list[Message]:
    """A well-formed request. Notes join the system message, since many servers allow only one, and first."""
    system = [frame.agent.config.instructions]
    if instead is None:
        view = frame.context.memory_view
        system += [message.text for message in frame.given_history if message.role == "system"]
        system += [
            f"[Note from memory: {key}]\n{as_text(note)}"
            for key, note in view.items()
            if note not in (None, "", [], {}) and (key != "history" or history_of(view) is None)
        ]
        messages = [message for turn in earlier for message in turn]
        messages += [m if type(m) is Message else Message.parse(m) for m in frame.context.messages]
    elif instead and instead[0].role == "system":
        system, messages = [instead[0].text], instead[1:]
    else:
        messages = instead
    text = "\n\n".join(filter(None, [*system, output.instruction if output else ""]))
    return well_formed([*([Message("system", text)] if text else ()), *messages, *extra])
