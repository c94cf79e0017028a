"""Turns what a server says of a failure into a `ProviderError` that the engine can act on."""

import json
import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from openagents import ProviderError

OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|prompt (is )?too long|input is too long|maximum context length"
    r"|exceeds? the (available )?context|exceeds the maximum number of tokens|exceed context limit"
    r"|reduce the length of the messages|maximum prompt length",
    re.IGNORECASE,
)
THROTTLED = re.compile(r"rate.?limit|throttl|too many requests|tokens per (min|day)", re.IGNORECASE)
OUT_OF_CREDIT = ("insufficient_quota", "enforced_spend_limit_reached")
PERMANENT_KINDS = re.compile(r"invalid|auth|permission|not_found|billing|policy|filter|too_large|unsupported")


def from_status(status: int, headers: httpx.Headers, body: bytes) -> ProviderError:
    text = body.decode(errors="replace")
    try:
        error = from_payload(json.loads(text), status)
    except (ValueError, RecursionError):
        error = from_payload(excerpt(text) or httpx.codes.get_reason_phrase(status), status)
    if (override := headers.get("x-should-retry")) in ("true", "false"):
        error.retryable = override == "true"
    error.retry_after = _delay(headers)
    return error


def from_payload(payload: Any, status: int | None = None) -> ProviderError:
    """Without a `status` the error came inside a successful response, and its own code decides."""
    if isinstance(payload, list) and payload:
        payload = payload[0]
    if isinstance(payload, dict) and payload.get("error"):
        payload = payload if isinstance(payload["error"], str) and payload.get("message") else payload["error"]
    fields = payload if isinstance(payload, dict) else {"message": payload}
    codes = [fields.get("code"), fields.get("type"), _inner(fields, "details", "error_code")]
    kind = " ".join(code for code in codes if isinstance(code, str))
    parts = [fields.get("message") or fields.get("detail") or fields, _inner(fields, "metadata", "raw")]
    parts.append(fields.get("failed_generation") and f"The model wrote: {fields['failed_generation']}")
    message = " ".join(x if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for x in parts if x)

    numbers = [str(fields.get(name)) for name in ("status_code", "code", "status")]
    status = status or next((int(number) for number in numbers if re.fullmatch(r"[45]\d\d", number)), None)
    throttled = status == 429 or THROTTLED.search(f"{kind} {message}")
    overflow = not throttled and bool(OVERFLOW.search(f"{kind} {message}"))
    passing = (status in (408, 409, 429) or status >= 500) if status else not PERMANENT_KINDS.search(kind)
    retryable = passing and not overflow and not any(code in OUT_OF_CREDIT for code in codes)
    return ProviderError(message, retryable=retryable, context_overflow=overflow)


def cut_short() -> ProviderError:
    return ProviderError("the reply was cut off before its end.", retryable=True)


def excerpt(text: str) -> str:
    """The words of a body that is not JSON, such as a gateway's HTML page."""
    return " ".join(re.sub(r"<[^<>]*>", " ", text[:4000]).split())


def _inner(fields: dict[str, Any], outer: str, name: str) -> Any:
    return fields[outer].get(name) if isinstance(fields.get(outer), dict) else None


def _delay(headers: httpx.Headers) -> float | None:
    for name, scale in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if (seconds := float(headers[name]) / scale) >= 0:
                return seconds
    with suppress(KeyError, ValueError, OverflowError):
        return max(parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(), 0)
    return None
