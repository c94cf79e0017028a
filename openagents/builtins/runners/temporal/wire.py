"""Jobs and outcomes as they pass through Temporal: compressed JSON, which never causes an import."""

import json
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from pydantic_core import to_jsonable_python

from openagents import (
    ApprovalRequired,
    Attachment,
    ConfigError,
    Job,
    LimitExceeded,
    Message,
    OpenAgentsError,
    RunClosed,
    SessionPaused,
    ToolCall,
    ToolSpec,
    Usage,
)
from openagents.journal import through_json
from openagents.toolkit import public_text

FORMAT = 3
MAX_BYTES = 2_000_000  # Temporal refuses a payload above 2 MiB
PLAIN_FIELDS = ("agent_id", "session_id", "input_text", "run_id", "replacing")


def _pack(data: dict[str, Any], convert: Any) -> bytes:
    # Escapes would join two lone surrogates into one character, and so change an id.
    text = json.dumps({"format": FORMAT, **data}, ensure_ascii=False, default=convert)
    return zlib.compress(text.encode(errors="surrogatepass"))


def unpack(payload: bytes) -> dict[str, Any]:
    data: dict[str, Any] = json.loads(zlib.decompress(payload))
    if data["format"] > FORMAT:
        raise ConfigError("Callers and workers run different releases of openagents. Upgrade the older ones.")
    return data


def pack_job(job: Job, schema: dict[str, Any] | None) -> bytes:
    kind = job.output_type
    data: dict[str, Any] = {name: getattr(job, name) for name in PLAIN_FIELDS}
    data |= {
        "attachments": [*job.attachments],
        "history": job.history,
        "schema": schema,
        "type": [kind.__module__, kind.__name__] if isinstance(kind, type) else None,
        "limits": {**(job.limits or {})},
        "metadata": {**job.metadata},
        "tools": [*job.tools],
        "owner": {**(job.owner or {})},
        "is_user": job.is_user,
        "detached": job.detached,
    }
    try:
        data["decisions"] = {
            call_id: through_json({**each}) if isinstance(each, Mapping) else each
            for call_id, each in (job.decisions or {}).items()
        }
        payload = _pack(data, asdict)
    except (TypeError, ValueError) as error:
        raise ConfigError("A run's decisions, limits, history and attachments must be plain data.") from error
    if len(payload) > MAX_BYTES:
        raise LimitExceeded(
            f"This run's input, history and attachments take {len(payload):,} bytes compressed, and Temporal "
            f"carries {MAX_BYTES:,} at most. Give attachments by url, and keep history in a session.",
            limit="temporal_payload",
        )
    return payload


def unpack_job(payload: bytes) -> tuple[Job, Any]:
    """The job, with a schema as its output type; and what this process has under the name of the caller's type."""
    data = unpack(payload)
    module, name = data["type"] or ("", "")
    # A job that an older release queued lacks the newer fields. Its owner, if it has one, is a user.
    job = Job(
        **{name: data.get(name) for name in PLAIN_FIELDS},
        decisions=data["decisions"],
        output_type=data["schema"],
        attachments=[Attachment(**item) for item in data["attachments"]],
        history=[*map(Message.parse, data["history"])],
        limits=data.get("limits") or None,
        metadata=data.get("metadata", {}),
        tools=[ToolSpec(**spec) for spec in data.get("tools", ())],
        owner=data.get("owner") or None,
        is_user=data.get("is_user", bool(data.get("owner"))),
        detached=data.get("detached", False),
    )
    return job, getattr(sys.modules.get(module), "__dict__", {}).get(name)


def pack_outcome(outcome: dict[str, Any]) -> bytes:
    """Outputs and calls are read from the journal. So an outcome that is too big can lose the ends of its texts."""
    payload, longest = _pack(outcome, _plain), 100_000
    while len(payload) > MAX_BYTES:
        payload = _pack(_shortened(unpack(payload), longest), _plain)
        longest //= 2
    return payload


def _plain(value: Any) -> Any:
    if isinstance(value, Message | ToolCall | Attachment | Usage):
        return asdict(value)
    # The repr of an exception, or of a client, may hold a key.
    return to_jsonable_python(value, fallback=lambda odd: type(odd).__name__, bytes_mode="base64")


def _shortened(value: Any, longest: int) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(item, longest) for key, item in [*value.items()][:longest]}
    if isinstance(value, list):
        return [_shortened(item, longest) for item in value[:longest]]
    return f"{value[:longest]} [truncated]" if isinstance(value, str) and len(value) > longest else value


def _name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _family(kind: type[OpenAgentsError]) -> Iterator[type[OpenAgentsError]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)


def from_error(error: OpenAgentsError) -> dict[str, Any]:
    """Temporal's history keeps this, so it quotes no other exception."""
    attributes = {}
    for name, value in vars(error).items():
        with suppress(TypeError, ValueError):  # a user's subclass may hold anything
            attributes[name] = json.loads(json.dumps(value, default=_plain))
    return {"types": [*map(_name, type(error).__mro__)], "message": public_text(error), "attributes": attributes}


def as_error(data: dict[str, Any]) -> OpenAgentsError:
    """The error again, as the nearest of its classes that this process has loaded."""
    loaded = {_name(kind): kind for kind in _family(OpenAgentsError)}
    error: Any = Exception.__new__(next(loaded[name] for name in data["types"] if name in loaded))
    error.args = (data["message"],)
    vars(error).update(data["attributes"])
    if data["attributes"].get("usage"):
        error.usage = Usage(**data["attributes"]["usage"])
    if isinstance(error, ApprovalRequired | SessionPaused | RunClosed):
        error.calls = [ToolCall(**call) for call in data["attributes"].get("calls", ())]
        for call in error.calls:
            call.repeats = tuple(call.repeats)
    assert isinstance(error, OpenAgentsError)
    return error
