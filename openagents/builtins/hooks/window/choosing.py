"""Calls a `runtime.compaction` that is the user's function, and makes a trim of the messages that it returns."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from openagents import Context, Message, NamedTurn, OpenAgentsError, PluginError, Send
from openagents.builtins.hooks.window.asking import CompactionContext
from openagents.builtins.hooks.window.trim import GONE, LEFT_OUT, KeyedMessage, Trim, remaining, shown, start_key
from openagents.builtins.shortening import cleared
from openagents.journal import through_json
from openagents.toolkit import call_without_blocking, describe_error

# The memo of the conversation whose function is running. An ask that the function makes must not call it again.
_being_compacted: ContextVar[dict[str, Any] | None] = ContextVar("being_compacted", default=None)


def is_choosing(send: Send) -> bool:
    return _being_compacted.get() is send.memo


async def chosen_trim(
    send: Send, context: Context, turns: Sequence[NamedTurn], trim: Trim, must_stay: Collection[str], room: int
) -> Trim:
    """`must_stay` has the keys of the messages that are kept whole, whatever the function returns."""
    keyed = remaining(turns, trim)
    before = [shown(each, trim.cuts.get(each.key)) for each in keyed]
    given = deepcopy(before)
    earlier_summary = [Message("system", trim.summary)] if trim.summary else []
    returned = _as_messages(await _call(send, context, [*earlier_summary, *given], room))

    # Many servers allow only one system message, so the function's own join that one.
    summary = "\n\n".join(message.text for message in returned if message.role == "system")
    choice = Choice(given, [message for message in returned if message.role != "system"])
    for index, each in enumerate(keyed):
        if each.key in must_stay:
            choice.kept[index] = before[index]
    choice.complete(before)
    return _as_trim(choice, keyed, before, turns, replace(trim, summary=summary))


async def _call(send: Send, context: Context, messages: list[Message], room: int) -> object:
    function: Callable[..., Any] = send.compaction
    arguments: dict[str, Any] = {"messages": messages, "room": room}
    if "context" in inspect.signature(function).parameters:
        arguments["context"] = CompactionContext(context, deepcopy(messages))
    token = _being_compacted.set(send.memo)
    try:
        return await call_without_blocking(partial(function, **arguments))
    except OpenAgentsError:
        raise
    except Exception as error:
        blamed = PluginError(f"The compaction function raised {describe_error(error)}")
        blamed.summary = f"The compaction function raised {type(error).__name__}."
        raise blamed from error
    finally:
        _being_compacted.reset(token)


def _as_messages(returned: object) -> list[Message]:
    if not isinstance(returned, list | tuple):
        raise PluginError(f"The compaction function must return a list of messages, not {type(returned).__name__}.")
    messages = []
    for index, item in enumerate(returned):
        if isinstance(item, Message) and not isinstance(item.text, str):
            raise PluginError(
                f"The text of item {index} of what the compaction function returned is a {type(item.text).__name__}. "
                "Give a string, such as a reply's text."
            )
        try:
            message = Message.parse(item)
            Message.parse(through_json(message))  # as a later run will read it
        except (ValueError, TypeError):
            fault = "has a role or a field that is not valid" if isinstance(item, Message) else "is not a message"
            raise PluginError(
                f"Item {index} of what the compaction function returned, a {type(item).__name__}, {fault}. "
                'Return those that it was given, or new ones such as Message("user", "text").'
            ) from None
        messages.append(message)
    return messages


class Choice:
    """What the function returned, placed among the messages that it was given.

    Attributes:
        kept: By the index of a given message, what stands in its place: itself, or a changed copy.
        new: By such an index, the new messages that follow it. Those before all others are at -1.
    """

    def __init__(self, given: list[Message], returned: list[Message]) -> None:
        self.kept: dict[int, Message] = {}
        self.new: dict[int, list[Message]] = defaultdict(list)
        indexes = {id(message): index for index, message in enumerate(given)}
        unplaced: list[Message] = []
        stop = len(given)
        for message in reversed(returned):  # so that of equal messages, the latest is the one kept
            index = indexes.get(id(message))
            if index is None:
                index = next((at for at in reversed(range(stop)) if _is_copy(message, given[at])), None)
            if index is None or index >= stop:
                unplaced.insert(0, message)
                continue
            self.kept[index] = message
            self.new[index] = unplaced
            unplaced = []
            stop = index
        self.new[-1] = unplaced

    def messages(self) -> list[Message]:
        messages = []
        for index in sorted({*self.kept, *self.new}):
            if index in self.kept:
                messages.append(self.kept[index])
            messages += self.new[index]
        return messages

    def complete(self, before: list[Message]) -> None:
        """Give each result its call, each call a result, and the whole a user's message to begin with."""
        answered = _results_in(self.messages()) - _calls_in(self.messages())
        for index, message in enumerate(before):
            if not answered.isdisjoint(_calls_in([message])):
                self.kept[index] = message
        unanswered = _calls_in(self.messages()) - _results_in(self.messages())
        for index, message in enumerate(before):
            if message.call_id in unanswered and message.role == "tool":
                self.kept[index] = cleared(message)

        messages = self.messages()
        if unpaired := _unpaired(messages) - _unpaired(before):
            raise PluginError(
                "The compaction function returned a call with no result after it, or a result with no call before it: "
                f"the id is {min(unpaired)!r}. Return both in order, or neither."
            )
        if messages and messages[0].role != "user":
            self.new[-1].insert(0, Message("user", LEFT_OUT))


def _is_copy(message: Message, given: Message) -> bool:
    """Whether it is equal, or a changed form of the same call or result."""
    if message.role != given.role:
        return False
    if message.tool_calls:
        return not _calls_in([message]).isdisjoint(_calls_in([given]))
    if message.call_id:
        return message.call_id == given.call_id
    return message == given


def _calls_in(messages: list[Message]) -> set[str]:
    return {call.id for message in messages for call in message.tool_calls}


def _results_in(messages: list[Message]) -> set[str]:
    return {message.call_id for message in messages if message.role == "tool"}


def _unpaired(messages: list[Message]) -> set[str]:
    waiting: set[str] = set()
    orphans = set()
    for message in messages:
        if message.role == "tool" and message.call_id in waiting:
            waiting.remove(message.call_id)
        elif message.role == "tool":
            orphans.add(message.call_id)
        orphans |= waiting & _calls_in([message])
        waiting |= _calls_in([message])
    return waiting | orphans


def _as_trim(
    choice: Choice, keyed: list[KeyedMessage], before: list[Message], turns: Sequence[NamedTurn], trim: Trim
) -> Trim:
    """A message of the conversation that was changed is gone, and its new form is added after it."""
    start = start_key(turns)
    earlier_added = {each.key for each in remaining(turns, Trim(added=trim.added)) if each.follows is not None}
    cuts = {key: cut for key, cut in trim.cuts.items() if key not in earlier_added and key != start}
    added: dict[str, list[Message]] = defaultdict(list)
    added[start] += choice.new[-1]
    for index, each in enumerate(keyed):
        kept = choice.kept.get(index)
        is_unchanged = kept == before[index]
        place = each.follows or each.key
        if each.follows is None and not is_unchanged:
            cuts[each.key] = GONE
        if kept and not is_unchanged:
            added[place].append(replace(kept, native=None))  # which holds the message as it was
        elif kept and each.follows:
            added[place].append(kept)
        added[place] += choice.new[index]

    turns_left = {keyed[index].turn for index in choice.kept}
    cuts |= {turn.name: GONE for turn in turns[:-1] if turn.name not in turns_left and not trim.drops(turn)}
    return replace(trim, cuts=cuts, added={key: through_json(each) for key, each in added.items() if each})
