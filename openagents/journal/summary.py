"""Folds a session's records into what a listing shows of it, so that no listing loads a run."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self
from zlib import crc32

from pydantic_core import from_json, to_json

from openagents.errors import StoreError
from openagents.journal import upgrade
from openagents.journal.reader import KINDS, MAX_TIME, decoder, parse
from openagents.journal.records import FORMAT, Amendment, Doubt, Pending, asked_as
from openagents.journal.said import Said, text_of, title_of
from openagents.journal.words import searchable
from openagents.messages import ToolCall, Usage
from openagents.records import Record, Role, SessionInfo, Status

# Of any other kind, only the time is read, and only if it is the last of its batch.
READ_KINDS = frozenset(
    (
        "begin",
        "end",
        "rewind",
        "steer",
        "handoff",
        "stop",
        "ask",
        "spent",
        "start",
        "void",
        "pending",
        "decision",
        "result",
        "failure",
        "settle",
        "metadata",
        "closing",
        "recovery",
        "suspended",
        "notified",
        "launch",
        "delivery",
        "arrival",
        "reported",
        "tally",
        "slot",
        "shared",
    )
)
SAYING_KINDS = frozenset(("begin", "steer", "ask", "end"))
ATTEMPT_KINDS = frozenset(name for name, kind in KINDS.items() if not issubclass(kind, Amendment))
USAGE_FIELDS = tuple(each.name for each in fields(Usage))
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


def _decode(text: str) -> Any:
    try:
        return from_json(text)
    except (ValueError, TypeError):  # pydantic is faster, but refuses lone surrogates and what is very deep or long
        # An integer too long for Python to read stays text, as the reader leaves it.
        return json.loads(text, parse_int=lambda digits: digits if len(digits) > 4300 else int(digits))


def _encode(value: dict[str, Any]) -> str:
    try:
        return to_json(value, ensure_ascii=True).decode()
    except ValueError:
        return json.dumps(value, separators=(",", ":"))


def _why_stopped(stop: dict[str, Any]) -> Literal["shutdown", "cancelled", "failed"]:
    was_cancelled = upgrade.stop_was_cancelled(stop) or stop.get("cancelled")
    if stop.get("shutdown"):
        return "shutdown"
    return "cancelled" if was_cancelled else "failed"


@dataclass
class Summary:
    """What the records before `position` say. A store can keep it as JSON, and fold on from there."""

    position: int = 0
    turns: int = 0
    run_id: str | None = None
    agent_id: str = ""
    updated: float = 0.0
    title: str = ""
    titled_in: int = 0  # the turn that gave it, counted from 1
    metadata: dict[str, str] = field(default_factory=dict)
    user_keys: list[str] = field(default_factory=list)
    by_operator: bool = False
    usage: Usage = field(default_factory=Usage)
    doubts: dict[str, dict[str, Any]] = field(default_factory=dict)  # the calls in doubt, by id
    role: Role | None = None  # None for a chat
    parent_id: str | None = None
    call: dict[str, Any] | None = None
    is_reported: bool = False
    launches: list[str] = field(default_factory=list)
    arrived: list[str] = field(default_factory=list)  # those of the launches that have ended
    # The rest is about the last run.
    last_said: int = 0  # a checksum, since an answer is both in its ask's record and in the run's end
    is_suspended: bool = False
    wait_ends: float | None = None
    waits_for: list[str] = field(default_factory=list)
    remind_at: float | None = None
    deadlines: dict[str, float] = field(default_factory=dict)  # by the keys of pending calls
    unnotified: list[str] = field(default_factory=list)  # the same keys
    started: bool = False
    ended: Literal["completed", "closed"] | None = None
    stopped: Literal["shutdown", "cancelled", "failed"] | None = None
    damage: str | None = None
    open_calls: list[str] = field(default_factory=list)  # the keys of calls that have a start and no result
    at_risk: dict[str, dict[str, Any]] = field(default_factory=dict)  # by key, those that a crash would put in doubt
    pending: dict[str, str] = field(default_factory=dict)  # a pending record's own JSON, by its key
    pending_keys: dict[str, str] = field(default_factory=dict)  # by call id
    settled: dict[str, dict[str, bool]] = field(default_factory=dict)  # by key, the settlements since it was put up
    failed: list[str] = field(default_factory=list)  # the keys of pending calls with a failure, which may be voided

    def to_json(self) -> str:
        """The text to store. `fold` needs the `data` only of `READ_KINDS`, and of the last record."""
        stored = {name: value for name, value in vars(self).items() if value or value == ""}
        stored["usage"] = {name: amount for name in USAGE_FIELDS if (amount := getattr(self.usage, name))}
        if self.run_id:  # JSON alone would join two surrogates into one character, and so into another id
            stored["run_id"] = self.run_id.encode("unicode_escape").decode()
        return _encode(stored)

    @classmethod
    def from_json(cls, text: str | bytes | None) -> Self:
        """An empty summary if there is none or it cannot be read, since the records can always make it again."""
        try:
            stored = json.loads(text) if text else {}
            summary = cls(**stored | {"usage": upgrade.usage(**stored.get("usage", {}))})
            summary.run_id = summary.run_id and summary.run_id.encode().decode("unicode_escape")
        except MALFORMED:
            return cls()
        return summary

    def fold(self, records: Iterable[Record], said: Said | None = None) -> Self:
        """Take in the records that come next. A damaged one raises nothing here: it spoils its run's `info`.

        `said` is given what they add to the session's words, and what they take away.
        """
        unread = None
        for record in records:
            self.position = record.position + 1
            if record.kind in ATTEMPT_KINDS:
                self.stopped = None
                self.is_suspended = False
            if record.kind in READ_KINDS:
                unread = None
                self._read(record, said)
            else:
                unread = record
        if unread:
            self._read(unread, said)
        return self

    def _read(self, record: Record, said: Said | None) -> None:
        try:
            data = _decode(record.data)
            if not 0 < data["at"] < MAX_TIME:
                raise ValueError("it lacks its time")
            self.updated = float(data["at"])
            if record.kind not in READ_KINDS:
                return
            if data.get("format", FORMAT) > FORMAT:
                self.damage = f"has the newer format {data['format']}. Upgrade openagents to open it."
                return
            self._apply(record, data)
            if said and record.kind in SAYING_KINDS:
                self._collect(record.kind, data, said)
            elif said and record.kind == "rewind":
                said.rewind(self.turns)
        except MALFORMED:
            if record.kind == "begin":
                self.turns += 1
            if record.kind in KINDS:
                self.damage = self.damage or f"is corrupt at record {record.position}. Restore a backup."

    def _collect(self, kind: str, data: dict[str, Any], said: Said) -> None:
        try:
            text = text_of(kind, data)
            checksum = crc32(text.encode(errors="surrogatepass"))
        except MALFORMED:  # whether that is damage is for the reader to say, and must not depend on who folds
            return
        if text and checksum != self.last_said and (words := searchable(text)):
            self.last_said = checksum
            said.rows.append((self.turns, words))

    def _entitle(self, begin: dict[str, Any]) -> None:
        try:
            self.title = str(begin.get("title") or title_of(begin))  # `Encrypting` gives one in place of the message
        except MALFORMED:
            return
        self.titled_in = self.turns if self.title else 0

    def _apply(self, record: Record, data: dict[str, Any]) -> None:
        match record.kind:
            case "ask":
                own = data.get("own_usage")  # empty if the reply's cost is in a `spent` record
                self._spend(data["reply"].get("usage", {}) if own is None else own)
            case "spent":
                self._spend(data["usage"])
            case "start":
                self._start(data["key"], data)
            case "result":
                self._finish(data["key"], data)
            case "void" if data.get("start") and data["key"] in self.open_calls:
                self.at_risk.pop(data["key"], None)
                self.open_calls.remove(data["key"])
                self.usage.tool_calls -= 1
            case "void" if not data.get("start") and data["key"] in self.failed:
                self.failed.remove(data["key"])
            case "failure" if data["key"] in self.pending:
                self.failed.append(data["key"])
            case "pending":
                entry = _parse_pending(record.data)
                self.pending[entry.key] = record.data
                self.settled.pop(entry.key, None)
                self.pending_keys[entry.call.id] = entry.key
                if entry.expires_at is not None:
                    self.deadlines[entry.key] = entry.expires_at
                if entry.notifies:
                    self.unnotified.append(entry.key)
            case "decision":
                self.pending.pop(self.pending_keys.pop(data["call_id"], ""), None)
                self._end_doubts(data.get("ends", ()))
            case "settle":
                self._end_doubts([data["call"]["id"]])
                for key in self.pending:
                    self.settled.setdefault(key, {})[data["call"]["id"]] = "result" in data.get("answer", ())
            case "metadata":
                self.metadata = {**data["metadata"]}
            case "closing":
                self.pending = {}
                self.started = True  # so that a recovery finishes it, whoever began the run
            case "stop":
                self.stopped = _why_stopped(data)
            case "handoff" if not data.get("owner"):
                self.agent_id = data["agent_id"]
            case "begin":
                if data.get("metadata") is not None:
                    self.metadata = {**data["metadata"]}
                self._note_owner(data)
                self._turn_to(record.run_id, data["agent_id"], self.turns + 1)
                self.ended = None
                self.started = bool(data.get("started"))
                if not self.title:
                    self._entitle(data)
                if parent := data.get("parent"):
                    self.role = "background"
                    self.parent_id = parent["session_id"]
                    self.call = data["call"]
            case "rewind":
                self._turn_to(data["run_id"], data["agent_id"], int(data["turns"]))
                if self.titled_in > self.turns:
                    self.title = ""
                    self.titled_in = 0
                self._end(data)
            case "end":
                self._end(data)
            case _:
                self._apply_timed(record.kind, data)

    def _apply_timed(self, kind: str, data: dict[str, Any]) -> None:
        match kind:
            case "recovery":
                self.started = True
            case "suspended":
                self.is_suspended = True
                self.wait_ends = _time(data.get("due"))
                self.waits_for = [*data.get("events", ())]
                self.remind_at = _time(data.get("remind_at"))
                self.started |= self._has_waits  # its caller may be gone by the time that it wakes
            case "notified":
                self.unnotified = [key for key in self.unnotified if key != self.pending_keys.get(data["call_id"])]
            case "launch" if data["id"] not in self.launches:
                self.launches.append(data["id"])
            case "arrival":
                self.arrived.append(data["id"])
                self.doubts |= _open_doubts(data.get("doubts", ()))
            case "delivery":
                self._keep_launches([each for each in self.launches if each != data["id"]])
                self._spend(data.get("usage") or {})
                self._end_doubts(data.get("ends", ()))
                self.doubts |= _open_doubts(data.get("doubts", ()))
            case "reported":
                self.is_reported = True
            case "tally" | "slot":
                self.role = "inbox" if kind == "tally" else "schedule"
                self.parent_id = data.get("session_id")
                self.wait_ends = _time(data.get("due"))
                self.ended = "completed"
                self.run_id = ""
            case "shared":
                self.role = "shared"
                self.ended = "completed"
                self.run_id = ""

    def _keep_launches(self, launches: list[str]) -> None:
        self.launches = launches
        self.arrived = [each for each in self.arrived if each in launches]

    def _start(self, key: str, start: dict[str, Any]) -> None:
        if key not in self.open_calls:
            self.open_calls.append(key)
            self.usage.tool_calls += 1
        if start.get("idempotent"):
            self.at_risk.pop(key, None)
        elif start.get("call", {}).get("id"):
            self.at_risk[key] = {"call": start["call"], "asked_as": asked_as(key)}

    def _finish(self, key: str, result: dict[str, Any]) -> None:
        self.pending.pop(key, None)
        if key in self.open_calls:
            self.open_calls.remove(key)
        if doubt := self.at_risk.pop(key, None):
            is_unknown = result["outcome"] == "unknown" if "outcome" in result else upgrade.was_cut_off(result)
            if is_unknown:
                self.doubts[doubt["call"]["id"]] = doubt

    def _end_doubts(self, call_ids: Collection[str]) -> None:
        if call_ids:
            self.doubts = {call_id: doubt for call_id, doubt in self.doubts.items() if call_id not in call_ids}
            self.at_risk = {key: doubt for key, doubt in self.at_risk.items() if doubt["call"]["id"] not in call_ids}

    def _spend(self, usage: dict[str, Any]) -> None:
        figures = {name: amount for name, amount in usage.items() if amount and name in USAGE_FIELDS}
        self.usage.add(upgrade.usage(**figures))

    def _turn_to(self, run_id: str, agent_id: str, turns: int) -> None:
        self.run_id = run_id
        self.agent_id = agent_id
        self.turns = turns
        self.damage = None
        self.last_said = 0
        self._forget_calls()

    def _end(self, end: dict[str, Any]) -> None:
        self.metadata = {**end.get("metadata", self.metadata)}
        self._note_owner(end)
        if end["status"] not in ("completed", "closed"):
            raise ValueError("it has no known status")
        self.ended = end["status"]
        self._forget_calls()
        if self.launches or "launches" in end:
            self._keep_launches([*end.get("launches", ())])
        if (doubts := end.get("doubts")) is not None:
            self.doubts = _open_doubts(doubts)

    def _note_owner(self, boundary: dict[str, Any]) -> None:
        self.user_keys = [*boundary.get("user_keys", ())]
        self.by_operator = bool(boundary.get("by_operator"))

    def _forget_calls(self) -> None:
        self.settled = {}
        if self.at_risk:
            self.doubts |= {doubt["call"]["id"]: doubt for doubt in self.at_risk.values()}
        self.open_calls = []
        self.at_risk = {}
        self.pending = {}
        self.pending_keys = {}
        self.failed = []
        self.deadlines = {}
        self.unnotified = []
        self.wait_ends = None
        self.waits_for = []

    @property
    def is_doubtful(self) -> bool:
        """Whether a call is in doubt, or would be if no process held the session."""
        return bool(self.doubts or self.at_risk)

    def in_doubt(self, running: bool = False) -> list[Doubt]:
        stored = [*self.doubts.values(), *(() if running else self.at_risk.values())]
        try:
            return [*map(decoder(Doubt), stored)]
        except MALFORMED as error:
            raise StoreError("The record of a call in doubt is corrupt. Restore a backup.") from error

    @property
    def is_damaged(self) -> bool:
        return self.damage is not None or self.run_id is None

    @property
    def status(self) -> Status:
        if self.ended:
            return self.ended
        if self.pending and self._undecided(self.pending):
            return "paused"
        return "waiting" if self.is_suspended and self._has_waits else "unfinished"

    def _undecided(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if key in self.pending and key not in self.failed]

    @property
    def _has_waits(self) -> bool:
        return self.wait_ends is not None or bool(self.waits_for)

    @property
    def _waits_stand(self) -> bool:
        """A run that has failed would only fail again, so it is left to a person."""
        return self.status in ("paused", "waiting") and self.stopped != "failed"

    @property
    def wakes_at(self) -> float | None:
        times = [self.deadlines[key] for key in self._undecided(self.deadlines)]
        if self.wait_ends is not None and self._waits_stand:
            times.append(self.wait_ends)
        return min(times, default=None)

    @property
    def due(self) -> float | None:
        """When a worker has something to do for this journal, apart from recovering it."""
        if not (self.role or self.is_suspended or self.pending or self.arrived) or self.is_damaged:
            return None
        if self.role in ("inbox", "schedule"):
            return self.wait_ends
        if self.status not in ("paused", "waiting"):
            is_to_report = self.role == "background" and not self.is_reported
            return self.updated if self.ended and (is_to_report or self.arrived) else None

        times = [self.wakes_at]
        if self._undecided(self.unnotified) and self._waits_stand:
            times.append(self.remind_at if self.is_suspended else self.updated)
        first = min(filter(None, times), default=None)
        # A worker looks most often at what has only just fallen due.
        return first and max(first, self.updated)

    @property
    def wants_recovery(self) -> bool:
        """Whether the run is to be recovered once nobody holds its lease."""
        return self.started and self.status == "unfinished" and self.stopped in (None, "shutdown")

    def _pending_now(self, key: str) -> Pending:
        pending = _parse_pending(self.pending[key])
        for call_id, took_effect in self.settled.get(key, {}).items():
            pending = pending.after_settling(call_id, took_effect=took_effect)
        return pending

    def info(self, session_id: str, running: bool = False) -> SessionInfo:
        """Raises `StoreError` if the last run is damaged. `running` says that a live owner has the lease."""
        if self.damage or self.run_id is None:
            problem = self.damage or "is corrupt: no run begins in it. Restore a backup."
            raise StoreError(f"Session {session_id!r:.200} {problem}")
        waiting = (self._pending_now(key) for key in self.pending if key not in self.failed)
        calls = [pending.shown() for pending in sorted(waiting, key=lambda pending: pending.order)]
        info = SessionInfo(session_id, self.turns, self.status, self.run_id, self.agent_id, self.updated, calls)
        info.metadata = dict(self.metadata)
        info.title = self.title
        info.usage = replace(self.usage)
        info.user_keys = tuple(self.user_keys)
        info.by_operator = self.by_operator
        if info.status == "unfinished":
            info.detail = "running" if running else self.stopped or "crashed"
        info.role = self.role or "chat"
        info.parent_id = self.parent_id
        info.call = decoder(ToolCall)(self.call) if self.call else None
        info.launches = tuple(self.launches)
        info.due = self.due
        info.wakes_at = self.wakes_at
        if self._waits_stand:
            info.waits_for = [*self.waits_for]
        if self.is_doubtful:
            info.in_doubt = [doubt.call for doubt in self.in_doubt(running)]
        return info


def _time(value: Any) -> float | None:
    if not (value is None or 0 < value < MAX_TIME):
        raise ValueError("it is no time")
    return value and float(value)


def _open_doubts(doubts: Iterable[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return {each["call"]["id"]: each for each in doubts if decoder(Doubt)(each).is_open}


def _parse_pending(data: str) -> Pending:
    try:
        return parse(Record(0, 0, "", Pending.kind, data), Pending)
    except StoreError as error:
        raise ValueError("it is no pending call") from error
