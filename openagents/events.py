"""What observers are told while a run goes on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from openagents.errors import Outcome
from openagents.messages import Message, ToolCall, Usage

EventName = Literal[
    "run.started",
    "run.completed",
    "run.paused",
    "run.failed",
    "run.cancelled",
    "run.handed_off",
    "run.steered",
    "step.started",
    "step.completed",
    "model.started",
    "model.delta",
    "model.reasoning_delta",
    "model.tool_call_delta",
    "model.restarted",
    "model.retry",
    "model.fallback",
    "model.trimmed",
    "model.completed",
    "model.failed",
    "tool.started",
    "tool.progress",
    "tool.retry",
    "tool.completed",
    "tool.failed",
    "tool.reconciled",
    "memory.injected",
    "memory.written",
    "memory.failed",
    "approval.requested",
    "approval.decided",
    "doubt.settled",
    "undo.started",
    "undo.completed",
    "shutdown.started",
    "shutdown.completed",
    "events.dropped",
]


class EventData(TypedDict, total=False):
    """Every key of `Event.data`. docs/events.md says which event has which."""

    input: str
    output: Any
    resumed: bool
    step: int
    provider: str
    model: str
    vendor: str
    messages: list[Message]
    text: str
    tool_calls: list[ToolCall]
    finish_reason: str
    usage: Usage
    attempt: int
    delay_ms: float
    call_id: str
    tool: str
    params: dict[str, Any]
    idempotent: bool
    progress: Any
    result: Any
    outcome: Outcome
    interrupted: bool
    approved: bool
    reason: str
    by: str
    external: bool
    approver: str
    from_agent: str
    to_agent: str
    calls: list[ToolCall]
    undone: list[ToolCall]
    reasons: dict[str, str]
    undoes: str
    memory: str
    count: int
    duration_ms: float
    error: str
    error_type: str


@dataclass(slots=True)
class Event:
    """`sequence` orders a runtime's events. Those of one run, ask or call share a `span_id`."""

    name: EventName
    session_id: str | None
    run_id: str
    data: EventData
    sequence: int = 0
    time: float = 0.0
    agent_id: str = ""
    span_id: str = ""
    parent_span_id: str | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    cursor: str = ""
