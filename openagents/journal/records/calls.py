"""The records of tool calls, decisions, sub-agents and `once`."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Literal

from openagents.attachments import inline_text_files
from openagents.errors import Outcome
from openagents.events import EventData
from openagents.journal.records.base import Announcement, Entry, Finish, Part
from openagents.journal.records.turns import Boundary
from openagents.journal.values import as_text, canonical
from openagents.messages import Approver, Attachment, Citation, Message, ToolCall


@dataclass(kw_only=True, repr=False, eq=False)
class Pending(Part):
    """A call that needs a decision.

    `call` is what the approver sees, and `given` its arguments before validation.

    `repeats` has the ids of the calls in doubt that it may repeat, and `equals` those with the same arguments.
    `settled` says of those that are settled whether they took effect.
    `only_repeats` says that it would need no decision otherwise. Records before format 3 name no `approver`.
    It `notifies` if an `on_pending` hook is to be told of it.
    """

    kind = "pending"
    durable = True
    call: ToolCall
    given: dict[str, Any]
    order: int
    agent_id: str = ""
    external: bool = False
    approver: Approver | None = None
    reason: str | None = None
    repeats: Sequence[str] = ()
    equals: Sequence[str] = ()
    settled: dict[str, bool] | None = None
    only_repeats: bool = False
    question: dict[str, Any] | None = None  # if a tool asks it, the rest of its `UserQuestion`
    expires_s: float | None = None
    notifies: bool = False

    @property
    def expires_at(self) -> float | None:
        return None if self.expires_s is None else self.at + self.expires_s

    def is_overdue(self, now: float) -> bool:
        return self.expires_at is not None and self.expires_at <= now

    @property
    def grant(self) -> str:
        return grant_for(self.agent_id, self.call.tool)

    def after_settling(self, call_id: str, *, took_effect: bool) -> "Pending":
        """With the `reason` that holds once that call is settled. The old one would have its approver pay twice."""
        if call_id not in self.repeats:
            return self
        restated = copy(self)
        restated.settled = {**(self.settled or {}), call_id: took_effect}
        restated.reason = self._reason_given(restated.settled)
        return restated

    def _reason_given(self, settled: dict[str, bool]) -> str:
        done = [call_id for call_id in self.repeats if settled.get(call_id)]
        unsettled = [call_id for call_id in self.repeats if call_id not in settled]
        article = "The" if len(self.repeats) == 1 else "An"
        earlier = f'{article} earlier call of "{self.call.tool}" has since been settled'
        if any(call_id in self.equals for call_id in done):
            return f"{earlier} as done. This one is equal, so it gets that result, and does not run."
        if unsettled:
            found = "as done, so approving this one acts again" if done else "as failed"
            return f"{earlier} {found}. Before you decide, settle the rest: id {', id '.join(unsettled)}."
        if done:
            return f"{earlier} as done. This one has other arguments, so approving it acts a second time."
        if len(self.repeats) == 1:
            return f"{earlier}: it did not take effect."
        return f'The earlier calls of "{self.call.tool}" have since been settled: none took effect.'

    def shown(self) -> ToolCall:
        approver = self.approver or ("user" if self.external else "operator")
        return replace(
            self.call,
            agent_id=self.agent_id,
            external=self.external,
            approver=approver,
            reason=self.reason,
            repeats=tuple(self.repeats),
            requested_at=self.at,
            expires_at=self.expires_at,
        )

    def event(self) -> Announcement:
        data: EventData = {"call_id": self.call.id, "tool": self.call.tool, "params": self.call.params}
        data["approver"] = self.shown().approver
        if self.external:
            data["external"] = True
        if self.reason:
            data["reason"] = self.reason
        if self.repeats:
            data["repeats"] = [*self.repeats]
        if self.expires_at is not None:
            data["expires_at"] = self.expires_at
        return "approval.requested", data


def grant_for(agent_id: str, tool: str) -> str:
    """Names a tool in `Boundary.always`. Another agent's tool of the same name may be a different one."""
    return canonical([agent_id, tool])


@dataclass(kw_only=True, repr=False, eq=False)
class Notified(Entry):
    """The `on_pending` hooks have been told of a pending call."""

    kind = "notified"
    call_id: str


@dataclass(kw_only=True, repr=False, eq=False)
class Decision(Entry):
    """The decision on a pending call.

    `params` replace the model's. `answer` has the `result` or the `error` that the call ends with, unrun.

    `ends` has the ids of the calls in doubt that it lets be repeated. It is `implied` if their settlement made it.
    `always` is the `grant` of its call, if it covers later ones. One that is `expired` is nobody's.
    """

    kind = "decision"
    durable = True
    call_id: str
    tool: str
    approved: bool
    reason: str
    by: str = ""
    params: dict[str, Any] | None = None
    answer: dict[str, Any] | None = None
    ends: Sequence[str] = ()
    implied: bool = False
    always: str = ""
    expired: bool = False

    @property
    def is_denial(self) -> bool:
        return not (self.approved or self.answer or self.expired)

    @property
    def is_yes(self) -> bool:
        """Whether it approves the call just as it was shown."""
        return self.approved and self.params is None and not self.answer

    @property
    def verdict(self) -> str:
        if self.expired:
            return "expired"
        if self.answer:
            return "answered"
        if not self.approved:
            return "denied"
        return "approved" if self.params is None else "approved with changes"

    def hand_on(self, boundary: Boundary) -> None:
        if self.always:
            boundary.always = sorted({*boundary.always, self.always})

    def event(self) -> Announcement:
        if self.expired:
            return "approval.expired", {"call_id": self.call_id, "tool": self.tool}
        data: EventData = {"call_id": self.call_id, "tool": self.tool, "approved": self.approved, "reason": self.reason}
        if self.by:
            data["by"] = self.by
        if self.params is not None:
            data["params"] = self.params
        if self.implied and self.answer:
            data["result_of"] = self.ends[0]
        return "approval.decided", data


@dataclass(kw_only=True, repr=False, eq=False)
class Start(Part):
    """A tool is about to run."""

    kind = "start"
    durable = True
    opens_span = True
    call: ToolCall
    idempotent: bool | None = None  # as the tool was then. Older records may not say
    read_only: bool = False
    reruns: bool = False  # the pattern's own code answers it, and runs again in every replay
    lent_seed: str = ""  # what its idempotency key is made of, if it has that of an earlier call
    can_reconcile: bool = False
    undoes: str = ""  # the id of the call that it takes back
    asked: dict[str, Any] | None = None  # its arguments before a hook changed them, perhaps by adding a secret
    defaults: dict[str, Any] | None = None  # those that it ran with, for its reconcile and its undo

    def event(self) -> Announcement:
        names: EventData = {"call_id": self.call.id, "tool": self.call.tool}
        if self.undoes:
            names["undoes"] = self.undoes
        return "tool.started", {**names, "params": self.call.params, "idempotent": bool(self.idempotent)}


@dataclass(kw_only=True, repr=False, eq=False)
class Result(Finish):
    """How a call ended. `finished` says that the tool itself returned or raised.

    `shown` is what the model reads, if that is not `result`. `repeats` is how many times in a row the call
    has ended so, once that is often enough to tell the model. `view` is what it changed in `memory_view`.
    `unscreened` has the `result` as the tool gave it, only if hooks changed that and the tool's undo takes it.
    """

    kind = "result"
    call: ToolCall
    result: Any
    error: str | None
    outcome: Outcome = "succeeded"
    error_type: str = "ToolError"
    attachments: Sequence[Attachment] = ()
    finished: bool = False
    shown: str | None = None
    repeats: int = 0
    edited: bool = False
    view: dict[str, Any] | None = None
    unscreened: dict[str, Any] | None = None

    @property
    def text(self) -> str:
        return self.error if self.error is not None else self.shown or as_text(self.result)

    def files(self) -> Sequence[Attachment]:
        return self.attachments

    def message(self, max_chars: int) -> Message:
        text = self.text
        files = self.attachments
        if files and len((whole := inline_text_files(Message("tool", text, attachments=files))).text) > max_chars:
            text = whole.text  # text files count towards the limit
            files = whole.attachments
        if len(text) > max_chars:
            text = f"{text[:max_chars]}\n[truncated: {len(text) - max_chars} of {len(text)} characters are not shown]"
        if self.edited:
            text = f"[The approver changed the arguments to {as_text(self.call.params)}.]\n{text}"
        if self.repeats:
            text += f"\n[You have made this same call {self.repeats} times in a row, with the same result each time.]"
        return Message("tool", text, (), [*files], self.call.id, self.error is not None)

    def event(self) -> Announcement:
        data: EventData = {"call_id": self.call.id, "tool": self.call.tool, "duration_ms": self.ms}
        if self.error is None:
            return "tool.completed", data | {"result": self.result}
        return "tool.failed", data | {"error": self.error, "error_type": self.error_type, "outcome": self.outcome}


@dataclass(kw_only=True, repr=False, eq=False)
class SubAgent(Part):
    """A sub-agent's start."""

    kind = "agent"
    opens_span = True
    agent_id: str
    input: str
    is_peer: bool | None = None  # named by its id in the config, and not given as an object. Older records do not say

    def event(self) -> Announcement:
        return "run.started", {"input": self.input, "resumed": False}


@dataclass(kw_only=True, repr=False, eq=False)
class SubAgentStop(Entry):
    """The sub-agent `key` ended an attempt without an answer. It is kept for events, and a replay ignores it."""

    kind = "agent_stop"
    key: str
    cause: Literal["paused", "failed", "cancelled"]
    error: str = ""
    error_type: str = ""


@dataclass(kw_only=True, repr=False, eq=False)
class Answer(Finish):
    """A sub-agent's output. `private` is as in `Ask`."""

    kind = "answer"
    output: Any
    private: bool = False
    text: str = ""  # if it is typed, what it is read back from
    is_off_type: bool = False  # as in `End`
    citations: Sequence[Citation] = ()
    attachments: Sequence[Attachment] = ()


@dataclass(kw_only=True, repr=False, eq=False)
class Once(Finish):
    """A value from `context.once`."""

    kind = "once"
    value: Any


def as_told(call: ToolCall, asked: dict[str, Any] | None) -> ToolCall:
    """The call as the model may be told of it: without what a hook put in its arguments."""
    return call if asked is None else replace(call, params=asked)


def sentence_on(lead: str, calls: Sequence[ToolCall]) -> str:
    """With a space before it, or empty if there are no calls."""
    listing = ", ".join(f"{call.tool}({as_text(call.params):.300})" for call in calls)
    return listing and f" {lead}: {listing}."
