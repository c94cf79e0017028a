"""Finds a conversation's turns again in messages that an `around_model` hook has changed."""

from collections import defaultdict, deque
from itertools import islice

from openagents.engine.conversation import named
from openagents.messages import Message, Turn
from openagents.send import NamedTurn


def has_same_shape(messages: list[Message], known: list[Message]) -> bool:
    return [*map(_shape, messages)] == [*map(_shape, known)]


def _shape(message: Message) -> object:
    return message.role, message.call_id, [call.id for call in message.tool_calls]


def edited_in_place(messages: list[Message], turns: list[NamedTurn]) -> list[NamedTurn]:
    """Messages of the same shape as the turns', under their names."""
    rest = iter(messages)
    return [turn._replace(messages=[*islice(rest, len(turn.messages))]) for turn in turns]


def rearranged(messages: list[Message], turns: list[NamedTurn]) -> list[NamedTurn]:
    """A stored turn that is still whole keeps its name, and so does the run's own. Others go by how they start."""
    *earlier, own = turns
    by_start: dict[str, deque[NamedTurn]] = defaultdict(deque)
    for turn in earlier:
        if turn.number is not None and turn.messages:
            by_start[turn.messages[0].text].append(turn)

    start = _start_of_own(messages, own)
    items: list[Message | Turn] = []
    numbers = {}
    index = 0
    while index < len(messages) - 1:
        alike = by_start[messages[index].text]
        stop = index + len(alike[0].messages) if alike else index
        if alike and stop < len(messages) and messages[index:stop] == alike[0].messages:
            turn = alike.popleft()
            items.append(Turn("", None, turn.messages, status="closed" if turn.is_closed else "completed"))
            numbers[id(items[-1])] = turn.number or 0
            index = stop
        elif index < start:
            items.append(messages[index])
            index += 1
        else:
            break
    return [*named(items, "", numbers, {}), own._replace(messages=messages[index:])]


def _start_of_own(messages: list[Message], own: NamedTurn) -> int:
    """After the last reply that is not the run's own, and its results. The last user message is always the run's."""
    replies = [index for index, message in enumerate(messages) if message.role == "assistant"]
    count_earlier = len(replies) - sum(message.role == "assistant" for message in own.messages)
    start = replies[count_earlier - 1] + 1 if count_earlier > 0 else 0
    while start < len(messages) and messages[start].role == "tool":
        start += 1
    return min(start, max((index for index, message in enumerate(messages) if message.role == "user"), default=0))
