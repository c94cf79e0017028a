"""The SDK's values as JSON for clients."""

import json
import math
from dataclasses import fields
from typing import Any

from pydantic_core import to_jsonable_python

from openagents import Attachment, Event, Message, RunResult, SessionInfo, ToolCall, Turn, Usage

# Clients see the fields that a repr shows. The rest are bulky, or a provider's own.
SHOWN: dict[type, list[str]] = {
    kind: [field.name for field in fields(kind) if field.repr]
    for kind in (Attachment, Event, Message, RunResult, SessionInfo, ToolCall, Turn, Usage)
}
# A call that awaits a decision has these too.
PENDING_FIELDS = ["agent_id", "external", "approver", "reason", "repeats", "requested_at", "expires_at"]


def plain(value: Any) -> Any:
    if names := SHOWN.get(value.__class__):
        if isinstance(value, ToolCall) and value.agent_id:
            names = [*names, *PENDING_FIELDS]
        shown = {name: plain(getattr(value, name)) for name in names}
        if isinstance(value, RunResult):
            shown["citations"] = plain(value.citations)
            shown["attachments"] = [plain(file) | {"data": file.data} for file in value.attachments]
        return shown
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else plain(to_jsonable_python(value, fallback=str))


def encode(value: Any) -> str:
    """One line of ASCII, so that no character of a model's can end an event early."""
    return json.dumps(plain(value), separators=(",", ":"))


def as_text(output: Any) -> str:
    return output if isinstance(output, str) else json.dumps(plain(output), ensure_ascii=False)
