"""The records of finding out what a call did, and of taking it back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from openagents.errors import Outcome
from openagents.events import EventData
from openagents.journal.records.base import Amendment, Announcement, Entry, Finish, Part
from openagents.messages import StandingCalls, ToolCall


@dataclass(kw_only=True, repr=False, eq=False)
class Settlement(Amendment):
    """What really happened to a call in doubt. `answer` has its `result` or its `error`.

    What a `reconcile` found is stored as hooks left it, and `is_screened`. `unscreened` is as in `Result`,
    and `asked` as in `Start`.
    """

    kind = "settle"
    call: ToolCall
    answer: dict[str, Any]
    by: str = ""
    asked: dict[str, Any] | None = None
    is_screened: bool = False
    unscreened: dict[str, Any] | None = None

    @property
    def is_by_run(self) -> bool:
        return self.is_screened

    def event(self) -> Announcement:
        data: EventData = {"call_id": self.call.id, "tool": self.call.tool, "params": self.call.params, "by": self.by}
        return "doubt.settled", data | {"outcome": "failed" if "error" in self.answer else "succeeded"}


@dataclass(kw_only=True, repr=False, eq=False)
class Reconciled(Amendment):
    """A tool's `reconcile` was asked about a call. If it could tell, a `Result` or a `Settlement` follows."""

    kind = "reconcile"
    durable = False
    call: ToolCall
    outcome: Outcome
    error: str = ""  # why it could not tell
    ms: float = 0

    @property
    def is_by_run(self) -> bool:
        return True

    def event(self) -> Announcement:
        data: EventData = {"call_id": self.call.id, "tool": self.call.tool, "params": self.call.params}
        data |= {"outcome": self.outcome, "duration_ms": self.ms}
        if self.error:
            data["error"] = self.error
        return "tool.reconciled", data


@dataclass(kw_only=True, repr=False, eq=False)
class Saved(Entry):
    """What the call with the key `call_key` put by for its `reconcile` and its `undo`, before it acted."""

    kind = "saved"
    durable = True
    call_key: str
    value: Any
    no_undo: str = ""  # why this call cannot be undone, although its tool has an undo
    undo_on_failure: bool = False


@dataclass(kw_only=True, repr=False, eq=False)
class Undoing(Part):
    """The calls below the key `below` that came before this record are to be undone. Their undos nest under it."""

    kind = "undoing"
    opens_span = True
    durable = True
    below: str = ""
    by: str = ""

    def event(self) -> Announcement:
        data: EventData = {"by": self.by} if self.by else {}
        return "undo.started", data


@dataclass(kw_only=True, repr=False, eq=False)
class UndoReport(Finish):
    """How an `Undoing` ended. `note` is for the model, and the rest is as in `StandingCalls`."""

    kind = "undone"
    standing: Sequence[ToolCall] = ()
    undone: Sequence[ToolCall] = ()
    reasons: dict[str, str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    note: str = ""

    def calls(self) -> StandingCalls:
        return StandingCalls(self.standing, self.undone, self.reasons, self.notes)

    def event(self) -> Announcement:
        data: EventData = {"undone": [*self.undone], "calls": [*self.standing], "reasons": {**self.reasons}}
        if self.notes:
            data["notes"] = {**self.notes}
        return "undo.completed", data | {"duration_ms": self.ms}
