"""What a trace shows of reconciliations and undos."""

from collections.abc import Sequence

from openagents import ToolCall
from openagents.display.spans import Span
from openagents.display.text import FINDINGS, arguments, brief
from openagents.journal import records as kinds
from openagents.journal.reader import RunLog


def reconcile_span(record: kinds.Reconciled, start: float, end: float) -> Span:
    finding = FINDINGS[record.outcome]
    details = {"Call id": record.call.id, "Arguments": record.call.params, "Finding": finding}
    if record.error:
        details["Error"] = record.error
    summary = f"{finding}: {record.error}" if record.error else finding
    status = "failed" if record.outcome == "unknown" else "completed"
    return Span("reconcile", record.call.tool, start, end, status, summary=summary, details=details)


def describe_undoing(span: Span, report: kinds.UndoReport) -> None:
    span.summary = f"{len(report.undone)} undone, {len(report.standing)} standing"
    span.details["Undone"] = "\n".join(map(_spelled, report.undone)) or "none"
    if report.standing:
        span.status = "incomplete"
        span.details["Standing"] = "\n".join(f"{_spelled(x)}: {report.reasons.get(x.id, '')}" for x in report.standing)


def mark_undos(log: RunLog, root: Span, by_key: dict[str, Span], reports: Sequence[kinds.UndoReport]) -> None:
    """`reports` may be those of later rewinds. An undoing that was cut off has none, but its undos still count."""
    starts = {start.call.id: start for start in log.of(kinds.Start)}
    spans = {call_id: by_key[x.key] for call_id, x in starts.items() if x.key in by_key}
    calls = {call_id: start.call for call_id, start in starts.items()}
    calls |= {call_id: pending.call for call_id, pending in log.gated.items() if call_id not in calls}
    for report in log.of(kinds.UndoReport):
        calls |= {call.id: call for call in [*report.undone, *report.standing]}

    undone = {call.id for report in reports for call in report.undone}
    for call_id, span in spans.items():
        if original := starts[call_id].undoes:
            _add_note(span, f"undoes {brief(calls[original].tool, 60)}" if original in calls else "an undo")
            span.details["Undoes"] = f"the call {original}"
            if span.status == "completed":
                undone.add(original)
    reasons = {call_id: reason for report in reports for call_id, reason in report.reasons.items()}

    lines: dict[str, list[str]] = {"Undone": [], "Standing": []}
    for call_id, call in calls.items():
        if call_id in undone:
            lines["Undone"].append(_spelled(call))
            if call_id in spans:
                _add_note(spans[call_id], "undone")
        elif call_id in reasons:
            lines["Standing"].append(f"{_spelled(call)}: {reasons[call_id]}")
            if call_id in spans:
                _add_note(spans[call_id], "stands")
                spans[call_id].details["Not undone"] = reasons[call_id]
    root.details |= {label: "\n".join(each) for label, each in lines.items() if each}


def _spelled(call: ToolCall) -> str:
    return f"{call.tool}({arguments(call.params)})"


def _add_note(span: Span, note: str) -> None:
    span.note = f"{span.note}, {note}" if span.note else note
