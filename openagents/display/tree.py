"""A run's records as a tree of spans, for every view of a trace."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Any

from openagents import Record, Usage
from openagents.display.text import arguments, count, duration

# An effect's label reads 'a model call', 'the tool "calc"' or 'once("clock")'.
LABEL = re.compile(r'(?:a |the )?(\w*)[^"]*(?:"(.*)")?', re.DOTALL)


@dataclass(slots=True)
class Span:
    """`start` and `end` are milliseconds into the run, not counting the time for which it stood still."""

    kind: str
    name: str
    start: float
    end: float
    status: str = "unfinished"
    note: str = ""
    summary: Any = ""
    details: dict[str, Any] = field(default_factory=dict)
    usage: Usage = field(default_factory=Usage)
    children: list["Span"] = field(default_factory=list)

    def walk(self, guide: str = "", indent: str = "") -> Iterator[tuple[str, "Span"]]:
        """This span and those below it, each with the lines that draw its place."""
        yield guide, self
        for child in self.children:
            branch, below = ("└─ ", "   ") if child is self.children[-1] else ("├─ ", "│  ")
            yield from child.walk(indent + branch, indent + below)


@dataclass(slots=True)
class Trace:
    """`began` is a Unix time, and `idle_ms` how long the run waited for decisions or to be resumed."""

    run_id: str
    pattern: str
    began: float
    root: Span
    idle_ms: float = 0


def traces(records: Sequence[Record]) -> list[Trace]:
    """One for each run among the records."""
    return [_Builder([*run]).trace for _, run in groupby(records, lambda record: record.turn)]


class _Builder:
    def __init__(self, records: list[Record]) -> None:
        entries = [(record.kind, json.loads(record.data)) for record in records if record.kind != "state"]
        begin = entries[0][1]
        self.root = Span("run", begin["agent_id"], 0, 0, details=_given(begin["message"]))
        self.trace = Trace(records[0].run_id, begin["pattern"], begin["at"], self.root)
        self.by_key: dict[str, Span] = {}
        self.gated: dict[str, tuple[Span, float]] = {}
        self.placed: list[tuple[str, Span]] = []
        self.partial = ""
        for (earlier_kind, earlier), (kind, data) in pairwise(entries):
            took = data.get("ms", 0)
            if earlier_kind == "stop" or self._resumes(kind, data):
                self.trace.idle_ms += max((data["at"] - earlier["at"]) * 1000 - took, 0)
            self.root.end = now = max((data["at"] - begin["at"]) * 1000 - self.trace.idle_ms, self.root.end)
            if "key" in data:
                self._effect(kind, data, max(now - took, 0), now)
            else:
                self._milestone(kind, data, now)
        for key, span in self.placed:  # only now, as an effect may be recorded after those inside it
            self._parent(key).children.append(span)
        _sum_up(self.root)
        if entries[-1][0] == "stop" and self.root.status == "unfinished":
            self.root.details["Error"] = self.root.children[-1].summary

    def _resumes(self, kind: str, data: dict[str, Any]) -> bool:
        """Whether this record shows that the run stood still since the one before."""
        if kind in ("start", "result") and (span := self.by_key.get(data["key"])) and span.status == "unfinished":
            return kind == "start" or "finished" not in data  # a call that was cut off is taken up again
        return kind == "decision" or (kind == "end" and data["status"] == "closed")

    def _parent(self, key: str) -> Span:
        while key := key.rpartition("/")[0]:
            if key in self.by_key:
                return self.by_key[key]
        return self.root

    def _effect(self, kind: str, data: dict[str, Any], start: float, end: float) -> None:
        key = data["key"]
        if kind == "void":
            if data.get("start"):  # the tool never ran after all
                self.by_key[key].usage.tool_calls = 0
            elif (voided := self.by_key.pop(key, None)) and voided.status == "completed":
                voided.status = "discarded"
            return
        if (span := self.by_key.get(key)) is None:
            what, name = LABEL.findall(data["label"])[0]
            span = self.by_key[key] = Span(what, name, start, end)
            self.placed.append((key, span))
        span.start = start if span.status in ("paused", "approved", "denied") else min(span.start, start)
        span.end, was_denied = end, span.status == "denied"
        span.status = "unfinished" if kind in ("start", "agent") else "completed"
        match kind:
            case "ask":
                _describe_ask(span, data)
            case "pending" | "start" | "result":
                _describe_call(span, data)
                if kind == "pending":
                    span.status, self.gated[data["call"]["id"]] = "paused", (span, data["at"])
                elif kind == "start":
                    span.usage.tool_calls = 1
                elif data["error"] is not None:
                    span.status = "denied" if was_denied else "failed"
            case "inject":
                _describe_memory(span, data)
            case "once":
                span.summary = span.details["Value"] = data["value"]
            case "agent":
                span.summary = span.details["Input"] = data["input"]
            case "answer":
                span.details["Output"] = data["output"]
            case "failure":
                span.status = "failed"
                span.summary = span.details["Error"] = data["message"]
            case "cancelled":
                span.status = "cancelled"

    def _milestone(self, kind: str, data: dict[str, Any], now: float) -> None:
        match kind:
            case "decision":
                span, asked = self.gated[data["call_id"]]
                span.status = "approved" if data["approved"] else "denied"
                span.details["Decision"] = f"{span.status} after {duration((data['at'] - asked) * 1000)}"
                span.note = "approved" if data["approved"] else ""
            case "partial":
                self.partial = data["text"]
            case "stop":
                cancelled = data["error"] == "cancelled"
                error = "The run was cancelled." if cancelled else f"{data['error_type']}: {data['error']}"
                details = {"Error": error} | ({"Streamed so far": self.partial} if self.partial else {})
                stop = Span("stop", "", now, now, "cancelled" if cancelled else "failed", "", error, details)
                self.placed.append(("", stop))
                self.partial = ""
            case "end":
                self.root.status = data["status"]
                if data["status"] == "completed":
                    self.root.details["Output"] = data["output"]


def _given(message: dict[str, Any]) -> dict[str, Any]:
    return {"Input": message.get("text", ""), **_attached(message)}


def _attached(data: dict[str, Any]) -> dict[str, str]:
    names = [
        f"{item.get('name') or item.get('url', '')} ({item['media_type']})" for item in data.get("attachments", ())
    ]
    return {"Attachments": "\n".join(map(str.strip, names))} if names else {}


def _describe_ask(span: Span, data: dict[str, Any]) -> None:
    reply = data["reply"]
    calls = reply.get("tool_calls", ())
    span.name, span.usage = data["model"] or data["provider"], Usage(**reply.get("usage", {}))
    span.summary = reply.get("text") or ("calls " + ", ".join(call["tool"] for call in calls) if calls else "")
    span.note = {"length": "cut short", "refusal": "refused"}.get(reply.get("finish_reason"), "")
    details = {
        "Prompt": "\n".join(message.get("text", "") for message in data.get("prompt", ())),
        "Reasoning": reply.get("reasoning"),
        "Reply": reply.get("text"),
        "Calls": "\n".join(f"{call['tool']}({arguments(call.get('params', {}))})" for call in calls),
        "Provider": data["provider"],
    }
    span.details = {label: text for label, text in details.items() if text}


def _describe_call(span: Span, data: dict[str, Any]) -> None:
    call = data["call"]
    span.name, span.summary = call["tool"], f"({arguments(call.get('params', {}))})"
    span.details |= {"Call id": call["id"], "Arguments": call.get("malformed", call.get("params", {}))}
    if "result" in data:
        label = "Result" if data["error"] is None else "Error"
        span.details |= {label: data[label.lower()], **_attached(data)}


def _describe_memory(span: Span, data: dict[str, Any]) -> None:
    notes = {name: note for name, note in data["view"].items() if name != "history" or "history" not in data}
    # Stored turns are journaled as ranges, and anything else as itself.
    parts = data.get("history", ())
    turns = sum(part[2] - part[1] if len(part) == 3 else part[0] != "message" for part in parts)
    messages = sum(part[0] == "message" for part in parts)
    shown = [count(turns, "earlier turn"), *([count(messages, "message")] if messages else []), *notes]
    span.summary, span.details = ", ".join(shown), {"History": shown[0], **notes}


def _sum_up(span: Span) -> None:
    for child in span.children:
        _sum_up(child)
        span.usage.add(child.usage)
        span.start, span.end = min(span.start, child.start), max(span.end, child.end)
        if span.status == "unfinished" and child.status == "paused":
            span.status = "paused"
