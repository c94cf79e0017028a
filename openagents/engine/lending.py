"""Gives a hook of the user's its own copy of a request. In a long run, it copies only what is new or was edited."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import fields, replace
from itertools import compress, count
from operator import attrgetter, is_, is_not, not_
from typing import Any

from openagents.attachments import copy_of_file
from openagents.context import as_messages
from openagents.engine.edit_watch import EditWatch
from openagents.messages import Attachment, Citation, Message, Request, ToolCall, ToolSpec

MAX_EDITS = 3  # of one message, after which its copies are not worth watching
_of_message, _of_call = (attrgetter(*(each.name for each in fields(kind))) for kind in (Message, ToolCall))


class Loan:
    """One hook's copies of the messages that `originals` watches. They last only while none of those changes."""

    def __init__(self, originals: EditWatch) -> None:
        self.is_out = False
        self._originals = originals
        self._watch = EditWatch()
        self._given: list[Message | None] = []  # None where the copy cannot be lent again
        self._copies: list[Any] = []
        self._by_copy: dict[int, Message] = {}  # the original of each unedited copy, by the copy's id
        self._edits = Counter[int]()  # by index

    def lend(self, messages: list[Message]) -> list[Message]:
        self._note_edits()
        for at in range(len(messages), len(self._given)):
            self._forget(at)
        del self._given[len(messages) :], self._copies[len(messages) :]
        more = [None] * (len(messages) - len(self._given))
        self._given += more
        self._copies += more
        for at in [*compress(count(), map(is_not, messages, self._given))]:
            self._forget(at)
            original = messages[at]
            copy = self._copies[at] = copy_of(original)
            if original in self._originals and self._edits[at] < MAX_EDITS:
                self._watch.add(copy, at)
                self._given[at] = self._by_copy[id(copy)] = original
        return self._copies[:]

    def take_back(self, returned: Iterable[Any]) -> list[Message]:
        """The same messages, of which the hook can reach none."""
        self._note_edits()
        returned = [*returned]
        messages: list[Any] = self._given[:]
        if len(returned) != len(self._copies) or not all(map(is_, returned, self._copies)):
            messages = [*map(self._by_copy.get, map(id, returned))]
        for at in [*compress(count(), map(not_, messages))]:
            [messages[at]] = copies_of([returned[at]])
        return messages

    def _note_edits(self) -> None:
        for at in {*self._watch.changed()}:
            self._edits[at] += 1
            if at < len(self._given):
                self._forget(at)

    def _forget(self, at: int) -> None:
        self._given[at] = None
        self._by_copy.pop(id(self._copies[at]), None)

    def close(self) -> None:
        self._watch.close()


def editable(request: Request, messages: list[Message] | None = None) -> Request:
    """`messages` are copies of its own, if those have been made."""
    tools = [ToolSpec(tool.name, tool.description, _copy_of_json(tool.parameters)) for tool in request.tools]
    messages = copies_of(request.messages) if messages is None else messages
    return Request(messages, tools, request.output_schema, {**request.options})


def copies_of(messages: Iterable[Any]) -> list[Message]:
    return [*map(copy_of, as_messages(messages))]


def copy_of(message: Message) -> Message:
    """It shares nothing that can be changed. This is many times as quick as `deepcopy`, and reads no file."""
    copy = Message(*_of_message(message)) if message.__class__ is Message else replace(message)
    if copy.tool_calls != ():
        copy.tool_calls = _copy_of_parts(copy.tool_calls)
    if copy.attachments != ():
        copy.attachments = _copy_of_parts(copy.attachments)
    if copy.citations != ():
        copy.citations = _copy_of_parts(copy.citations)
    if copy.native is not None:
        copy.native = _copy_of_json(copy.native)
    return copy


def _copy_of_parts(parts: Any) -> Any:
    return type(parts)(map(_copy_of_part, parts)) if type(parts) in (list, tuple) else parts


def _copy_of_part(part: Any) -> Any:
    if isinstance(part, ToolCall):
        call = ToolCall(*_of_call(part))
        call.params = _copy_of_json(call.params)
        return call
    if isinstance(part, Attachment):
        return copy_of_file(part)
    return replace(part) if isinstance(part, Citation) else part


def _copy_of_json(value: Any) -> Any:
    try:
        return _nested_copy(value)
    except RecursionError:  # it holds itself, which a provider may yet take
        return value


def _nested_copy(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _nested_copy(item) for key, item in value.items()}
    return [*map(_nested_copy, value)] if isinstance(value, list) else value
