"""Reads journals back: one run's records, and a session's earlier turns."""

import json
from collections.abc import Iterator
from typing import Any

from openagents.concurrency.threads import call_store
from openagents.errors import StoreError
from openagents.messages import Attachment, Message, ToolCall, Turn, Usage, well_formed
from openagents.protocols import SessionStore
from openagents.records import FORMAT, Record, SessionInfo, as_text, parse_reply

UNKNOWN = "This call was interrupted after it started: its outcome is unknown. Check before you repeat it."
INTERRUPTED = "[This turn was interrupted before it finished.]"


def parse(record: Record) -> dict[str, Any]:
    try:
        data = dict(json.loads(record.data))
        is_newer = data.get("format", FORMAT) > FORMAT
        if not is_newer and "at" not in data:
            raise ValueError("every record has a time")
    except (ValueError, TypeError) as error:
        raise StoreError(f"Record {record.position} of this session is corrupt. Restore a backup.") from error
    if is_newer:
        raise StoreError(f"This session has the newer format {data['format']}. Upgrade openagents to open it.")
    return data


def result_message(call_id: str, result: dict[str, Any], limit: int) -> Message:
    failed = result["error"] is not None
    text = result["error"] if failed else as_text(result["result"])
    if len(text) > limit:
        text = f"{text[:limit]}\n[truncated: {len(text) - limit} of {len(text)} characters are not shown]"
    attachments = [Attachment(**item) for item in result.get("attachments", ())]
    return Message("tool", text, (), attachments, call_id, failed)


def calls_inside(records: list[Record], key: str) -> str:
    """A sentence on the calls that an unfinished tool or sub-agent made, lest the model repeat them."""
    starts = [parse(record) for record in records if record.kind == "start" and f"{key}/" in record.data]
    calls = [ToolCall(**start["call"]) for start in starts if start["key"].startswith(f"{key}/")]
    listing = ", ".join(f"{call.tool}({as_text(call.params):.300})" for call in calls)
    return listing and f" It had already made these calls, whose effects stand: {listing}"


class RecordedRun:
    """`effects` maps each effect's key to its records by kind. A key is a path below its parent's."""

    def __init__(self, records: list[Record]) -> None:
        self.records = records
        self.turn, self.run_id = records[0].turn, records[0].run_id
        self.entries: list[tuple[str, dict[str, Any]]] = [
            (record.kind, parse(record) | {"position": record.position}) for record in records
        ]
        self.begin = self.entries[0][1]
        self.end = self.entries[-1][1] if records[-1].kind == "end" else None
        self.decisions = {data["call_id"]: data for data in self.of("decision")}
        pending = sorted(self.of("pending"), key=lambda data: data["order"])
        self.gated = {data["call"]["id"]: ToolCall(**data["call"]) for data in pending}
        self.effects: dict[str, dict[str, Any]] = {}
        self.optional: set[str] = set()
        for kind, data in self.entries:
            if kind == "void":
                self._void(data["key"], {"start"} if data.get("start") else {"ask", "failure", "cancelled"})
            elif "key" in data:
                self.effects.setdefault(data["key"], {})[kind] = data

    def _void(self, key: str, kinds: set[str]) -> None:
        """Forget a start that did not happen, a failure or a cut reply, after which the path may differ."""
        records = self.effects.get(key, {})
        for kind in records.keys() & kinds:
            position = records.pop(kind)["position"]
            for other, its in self.effects.items():
                if its and kind != "start" and min(data["position"] for data in its.values()) > position:
                    self.optional.add(other)
        if not records:
            self.effects.pop(key, None)

    def of(self, kind: str) -> Iterator[dict[str, Any]]:
        return (data for its_kind, data in self.entries if its_kind == kind)

    @property
    def undecided(self) -> list[ToolCall]:
        return [] if self.end else [call for key, call in self.gated.items() if key not in self.decisions]

    @property
    def finished_calls(self) -> list[ToolCall]:
        return [ToolCall(**data["call"]) for data in self.of("result") if data.get("finished")]

    def usage(self, below: str = "") -> Usage:
        usage = Usage(tool_calls=sum("start" in its and key.startswith(below) for key, its in self.effects.items()))
        for data in self.of("ask"):
            if data["key"].startswith(below):
                usage.add(Usage(**data["reply"].get("usage", {})))
        return usage

    def info(self, session_id: str) -> SessionInfo:
        status = self.end["status"] if self.end else "paused" if self.undecided else "unfinished"
        agent_id, updated = self.begin["agent_id"], self.entries[-1][1]["at"]
        return SessionInfo(session_id, self.turn + 1, status, self.run_id, agent_id, updated, self.undecided)  # type: ignore[arg-type]

    def salvage(self) -> list[Message]:
        """An unfinished run's messages, well formed, without running its pattern."""
        messages = [Message.parse(self.begin["message"])]
        announced: set[str] = set()
        partial = ""
        for kind, data in self.entries:
            key = data.get("key", "")
            if kind == "partial":
                partial = data["text"] + "\n"
            elif key.count("/") != 1 or key not in self.effects:
                continue
            elif kind == "ask" and data.get("kept") and self.effects[key].get("ask") is data:
                messages += map(Message.parse, data.get("prompt", ()))
                messages.append(parse_reply(data["reply"]).as_message())
                announced |= {call.id for call in messages[-1].tool_calls}
                partial = ""
            elif kind in ("pending", "start", "result"):
                call = ToolCall(**data["call"])
                if call.id not in announced:
                    announced.add(call.id)
                    messages.append(Message("assistant", tool_calls=[call]))
                if kind == "result":
                    messages.append(result_message(call.id, data, self.begin["result_chars"]))
                elif kind == "start" and self.effects[key].keys() & {"start", "result"} == {"start"}:
                    messages.append(
                        Message("tool", UNKNOWN + calls_inside(self.records, key), call_id=call.id, is_error=True)
                    )
        if [data["error_type"] for data in self.of("stop")][-1:] == ["Refused"]:
            # What a guardrail refused must not reach the model later, as history.
            acts = [m for m in messages[1:] if m.tool_calls or m.role == "tool"]
            messages, partial = [messages[0], *acts] if acts else [], ""
        elif messages[-1].role == "assistant" and not messages[-1].tool_calls:
            partial = f"{messages.pop().text}\n{partial}"
        return well_formed([*messages, Message("assistant", partial + INTERRUPTED)]) if messages else []


def as_turn(run_id: str, end: dict[str, Any]) -> Turn:
    messages = [Message.parse(message) for message in end["messages"]]
    return Turn(end["input"], end["output"], messages, run_id, end["agent_id"], end["status"])


class Turns:
    """Reads each wanted turn once, from its `end` record."""

    def __init__(self, store: SessionStore, session_id: str | None) -> None:
        self._store, self._session_id = store, session_id or ""
        self.loaded: dict[int, Turn] = {}

    def turns_now(self, wanted: range) -> list[Turn]:
        if missing := [turn for turn in wanted if turn not in self.loaded]:
            span = range(min(missing), max(missing) + 1)
            for record in self._store.read(self._session_id, turns=span, kind="end"):
                self.loaded.setdefault(record.turn, as_turn(record.run_id, parse(record)))
            if not all(turn in self.loaded for turn in missing):
                raise StoreError(f"Session {self._session_id!r} lacks some of its turns. Restore a backup.")
        return [self.loaded[turn] for turn in wanted]

    async def turns(self, wanted: range) -> list[Turn]:
        return await call_store(self._store, lambda: self.turns_now(wanted)) if wanted else []
