"""The records that tie a session to the runs of its background calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from openagents.errors import Outcome
from openagents.events import EventData
from openagents.journal.records.base import Amendment, Announcement, Entry
from openagents.journal.records.turns import Boundary, Doubt
from openagents.messages import Attachment, Message, ToolCall, Usage

# The outcome answers a call of its own, since the call's first answer is in the past. No tool has this name.
OUTCOME_TOOL = "background_result"


@dataclass(kw_only=True, repr=False, eq=False)
class Launch(Entry):
    """The call with the key `call_key` goes on as a run of its own, in a session that is named after `id`.

    `depth` counts the background calls that have led to it, each by the turn that told its outcome.
    """

    kind = "launch"
    durable = True
    id: str
    call_key: str
    idempotency_key: str
    call: ToolCall
    depth: int = 0

    def hand_on(self, boundary: Boundary) -> None:
        boundary.launches = [*dict.fromkeys([*boundary.launches, self.id])]


@dataclass(kw_only=True, repr=False, eq=False)
class Delivery(Entry):
    """The outcome of a background call, which the model reads before the next ask.

    With it, the session takes over what the call's run left: its doubts, its cost, its changes of `state`, and the
    tools that were approved `always`. It `is_silent` if the call is about to be undone, which the model is told.
    `ends` are the doubts that its approvals ended. `own_calls` stand for the calls that a pattern made by itself in the
    turn of the launch.
    """

    kind = "delivery"
    id: str
    call: ToolCall
    outcome: Outcome
    text: str
    attachments: Sequence[Attachment] = ()
    doubts: Sequence[Doubt] = ()
    usage: Usage | None = None
    state: dict[str, Any] | None = None
    always: Sequence[str] = ()
    ends: Sequence[str] = ()
    depth: int = 0
    own_calls: Sequence[str] = ()
    is_silent: bool = False

    def files(self) -> Sequence[Attachment]:
        return self.attachments

    def messages(self) -> list[Message]:
        if self.is_silent:
            return []
        call = ToolCall(OUTCOME_TOOL, {"tool": self.call.tool, "arguments": self.call.params}, self.id)
        result = Message("tool", self.text, (), [*self.attachments], self.id, self.outcome != "succeeded")
        return [Message("assistant", tool_calls=[call]), result]

    def hand_on(self, boundary: Boundary) -> None:
        boundary.launches = [each for each in boundary.launches if each != self.id] or ()
        boundary.always = sorted({*boundary.always, *self.always}) or ()

    def event(self) -> Announcement:
        data: EventData = {"call_id": self.call.id, "tool": self.call.tool, "outcome": self.outcome, "text": self.text}
        return "background.ended", data


@dataclass(kw_only=True, repr=False, eq=False)
class Arrival(Amendment):
    """A background call ended while this run was at rest. Once the run has ended, the session is due for a turn.

    The session takes over the call's `doubts` at once.
    """

    kind = "arrival"
    id: str
    doubts: Sequence[Doubt] = ()


@dataclass(kw_only=True, repr=False, eq=False)
class Reported(Amendment):
    """In a background call's own session: its parent knows that it has ended."""

    kind = "reported"
