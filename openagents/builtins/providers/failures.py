"""Turns what a server says of a failure into a `ProviderError` that hooks can act on."""

import json
import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from openagents import ProviderError

# The server refused what the model wrote, and the model may do better next time.
BAD_GENERATION = re.compile(
    r"tool_use_failed|output_parse_failed|json_validate_failed|malformed_function_call|failed to call a function"
    r"|(error parsing|failed to parse) (the )?tool.call|tool call validation failed|model produced invalid",
    re.IGNORECASE,
)
WAIT_IN_WORDS = re.compile(r"(?:try again|retry) (?:in|after) (\d+(?:\.\d+)?) ?(ms|s|seconds?)\b", re.IGNORECASE)
WINDOW_FIELDS = ("n_ctx", "context_length", "context_window", "max_context_length", "max_model_len")
EXCERPT_CHARS = 4000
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
    if (delay := _delay_in_headers(headers)) is not None:
        error.retry_after = delay
    return error


def from_payload(payload: Any, status: int | None = None) -> ProviderError:
    """Without a `status` the error came inside a successful response, and its own code decides."""
    from openagents.builtins.providers.overflow import is_overflow  # its patterns are slow to compile

    if isinstance(payload, list) and payload:
        payload = payload[0]
    if isinstance(payload, dict) and payload.get("error"):
        payload = payload if isinstance(payload["error"], str) and payload.get("message") else payload["error"]
    fields = payload if isinstance(payload, dict) else {"message": payload}
    codes = [fields.get("code"), fields.get("type"), _inner(fields, "details", "error_code")]
    kind = " ".join(code for code in codes if isinstance(code, str))
    parts = [fields.get("message") or fields.get("detail") or fields, _inner(fields, "metadata", "raw")]
    message = " ".join(_as_text(part) for part in parts if part)

    numbers = [str(fields.get(name)) for name in ("status_code", "code", "status")]
    status = status or next((int(number) for number in numbers if re.fullmatch(r"[45]\d\d", number)), None)
    generation = fields.get("failed_generation")
    is_bad_generation = bool(generation or BAD_GENERATION.search(f"{kind} {message}"))
    overflow = not is_bad_generation and is_overflow(status, kind, message)
    passing = (status in (408, 409, 429) or status >= 500) if status else not PERMANENT_KINDS.search(kind)
    retryable = (passing or is_bad_generation) and not overflow and not any(code in OUT_OF_CREDIT for code in codes)
    delay = _delay_in_body(fields, message)

    window = next((fields[name] for name in WINDOW_FIELDS if isinstance(fields.get(name), int)), None)
    if overflow and window and not re.search(rf"\b{window}\b", message):
        message += f" (context length {window} tokens)"
    if generation:
        message += f" The model wrote: {_as_text(generation)}"
    limit = window if overflow else None
    return ProviderError(message, retryable=retryable, retry_after=delay, context_overflow=overflow, token_limit=limit)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def cut_short() -> ProviderError:
    return ProviderError("the reply was cut off before its end.", retryable=True)


def excerpt(text: str) -> str:
    """The words of a body that is not JSON, such as a gateway's HTML page."""
    words = re.sub(r"<[^<>]*>", " ", text[:EXCERPT_CHARS]).split()
    if len(text) > EXCERPT_CHARS and len(words) > 1:
        words.pop()  # it may be half of a key, which could not be masked
    return " ".join(words)


def _inner(fields: dict[str, Any], outer: str, name: str) -> Any:
    return fields[outer].get(name) if isinstance(fields.get(outer), dict) else None


def _delay_in_body(fields: dict[str, Any], message: str) -> float | None:
    details = fields.get("details")
    for detail in details if isinstance(details, list) else ():
        delay = str(detail.get("retryDelay")) if isinstance(detail, dict) else ""  # Gemini's
        if re.fullmatch(r"\d+(\.\d+)?s", delay):
            return float(delay.removesuffix("s"))
    if said := WAIT_IN_WORDS.search(message):
        return float(said[1]) / (1000 if said[2].lower() == "ms" else 1)
    return None


def _delay_in_headers(headers: httpx.Headers) -> float | None:
    for name, scale in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if (seconds := float(headers[name]) / scale) >= 0:
                return seconds
    with suppress(KeyError, ValueError, OverflowError):
        return max(parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(), 0)
    return None
