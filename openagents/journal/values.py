"""Values as records hold them, and as effect keys hash them."""

import json
from binascii import b2a_base64
from collections.abc import Callable
from decimal import Decimal
from functools import cache
from hashlib import blake2b
from typing import Any

from pydantic_core import to_jsonable_python

from openagents.messages import Attachment, Citation, Message, Reply, ToolCall, Turn, Usage
from openagents.tables import in_full, towards_json

MAX_DEPTH = 200
"""Levels of nesting in a call's arguments or result."""
MAX_INT_BITS = 14_000  # Python reads no longer integer back from JSON
ALPHANUMERIC = bytes.maketrans(b"+/", b"xy")
# Stored keys hash these fields of an effect's arguments, so a new field must stay out unless it is empty by default.
HASHED_FIELDS: dict[type, tuple[str, ...]] = {
    Message: (
        "role",
        "text",
        "tool_calls",
        "attachments",
        "call_id",
        "is_error",
        "reasoning",
        "origin",
        "native",
        "citations",
    ),
    ToolCall: ("tool", "params", "id", "provider_id", "malformed"),
    Attachment: ("media_type", "data", "url", "name"),
    Reply: (
        "text",
        "tool_calls",
        "finish_reason",
        "usage",
        "reasoning",
        "origin",
        "native",
        "output",
        "attachments",
        "citations",
    ),
    Citation: ("url", "title", "text", "start", "end"),
    Usage: (
        "input_tokens",
        "output_tokens",
        "cached_tokens",
        "cache_write_tokens",
        "reasoning_tokens",
        "total_tokens",
        "model_calls",
        "tool_calls",
        "cost",
    ),
    Turn: ("input", "output", "messages", "run_id", "agent_id", "status"),
}
KEPT_EMPTY = ("tool", "malformed", "media_type")


def plain(value: Any) -> Any:
    """One step towards JSON. Effect keys hash this form of messages, so it must never change."""
    if names := HASHED_FIELDS.get(value.__class__):  # `type` would tell a watched message from any other
        items = {name: getattr(value, name) for name in names}
        if value.__class__ in (Turn, Citation):
            return items
        return {name: x for name, x in items.items() if x or (x == "" and name in KEPT_EMPTY)}
    return to_jsonable_python(in_full(value), fallback=towards_json)


def through_json(value: Any, depth: int = 0, step: Callable[[Any], Any] = plain) -> Any:
    """The value as it will be read back from a journal. What JSON has no form for becomes its `str`."""
    if value is None or type(value) in (str, float, bool):
        return value
    if isinstance(value, int):
        return int(value) if value.bit_length() < MAX_INT_BITS else str(Decimal(value))
    if depth > MAX_DEPTH:
        raise ValueError(f"it nests more than {MAX_DEPTH} levels, or contains itself")
    if isinstance(value, dict):
        return {_key(key, step): through_json(item, depth + 1, step) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [through_json(item, depth + 1, step) for item in value]
    if isinstance(value, str | float):
        return json.loads(json.dumps(value))
    return through_json(step(value), depth + 1, step)


def _key(key: Any, step: Callable[[Any], Any]) -> str:
    if type(key) is str:
        return key
    is_scalar = key is None or isinstance(key, str | int | float)
    return str(*(json.loads(json.dumps({key: 0})) if is_scalar else step({key: 0})))


def canonical(value: Any, step: Callable[[Any], Any] = plain) -> str:
    """JSON with sorted keys, such as a cache can be keyed by."""
    return _encoder(step).encode(value)


@cache
def _encoder(step: Callable[[Any], Any]) -> json.JSONEncoder:
    return json.JSONEncoder(separators=(",", ":"), default=step, sort_keys=True)


_readable = json.JSONEncoder(ensure_ascii=False, default=plain).encode


def as_text(value: Any) -> str:
    """A JSON value as a model should read it."""
    return value if isinstance(value, str) else _readable(value)


def digest(text: str, length: int) -> str:
    """Letters and digits only, since Mistral takes nothing else in a call's id."""
    hashed = blake2b(text.encode(errors="surrogatepass"), digest_size=24).digest()
    return b2a_base64(hashed)[:length].translate(ALPHANUMERIC).decode()


def minted(nonce: str, key: str) -> str:
    """An id for what the run with this nonce makes under this key."""
    return digest(nonce + key, 9)
