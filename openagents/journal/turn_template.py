"""Makes copies of a stored turn that share only strings, many times as quickly as parsing it or `deepcopy` would."""

import marshal
from dataclasses import fields, replace
from itertools import starmap
from operator import attrgetter

from openagents.journal.records.places import StoredData, stored_data
from openagents.media import with_source
from openagents.messages import Attachment, Citation, Message, ToolCall, Turn

_of_turn, _of_message, _of_call, _of_file, _of_citation = (
    attrgetter(*(each.name for each in fields(kind))) for kind in (Turn, Message, ToolCall, Attachment, Citation)
)
_inside = attrgetter("tool_calls", "attachments", "citations", "native")
NOTHING_INSIDE = (), (), (), None


class TurnTemplate:
    __slots__ = ("_messages", "_nested", "_turn", "has_files")

    def __init__(self, turn: Turn) -> None:
        self.has_files = any(message.attachments for message in turn.messages)
        self._turn = _of_turn(replace(turn, messages=[]))
        self._messages = tuple(map(_of_message, turn.messages))
        self._nested = tuple(at for at, message in enumerate(turn.messages) if _inside(message) != NOTHING_INSIDE)

    def copy(self) -> Turn:
        turn = Turn(*self._turn)
        if type(turn.output) is not str:
            turn.output = marshal.loads(marshal.dumps(turn.output))
        turn.messages = [*starmap(Message, self._messages)]
        for index in self._nested:
            message = turn.messages[index]
            if message.tool_calls != ():
                message.tool_calls = [*starmap(ToolCall, map(_of_call, message.tool_calls))]
                for call in message.tool_calls:
                    call.params = marshal.loads(marshal.dumps(call.params))
            if message.attachments != ():
                message.attachments = [*map(_copy_of_file, message.attachments)]
            if message.citations != ():
                message.citations = [*starmap(Citation, map(_of_citation, message.citations))]
            if message.native is not None:
                message.native = marshal.loads(marshal.dumps(message.native))
        return turn


def _copy_of_file(file: Attachment) -> Attachment:
    if stored := stored_data(file):
        return with_source(file.media_type, file.name, StoredData(stored.place, data=stored.data))
    return Attachment(*_of_file(file))
