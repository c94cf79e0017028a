"""What a client is told of a failure.

An error is `{"error": {"message": ..., "type": ...}}`. In a stream, it is the last event. The cause of a 5xx goes only
to the server's log.

- 400: the request is malformed, or too long for the model.
- 401: the key is wrong, or the caller is unknown, which has the code `not_signed_in`.
- 403: the Host or Origin is not allowed, a hook refused, or a user asked for what only an operator may do.
- 404: there is no such agent or session, or it is not the caller's.
- 408, 413, 429: a limit of the server was passed, or the session's queue is full.
- 429 with the code `insufficient_quota`: a budget or another shared limit is spent, until `resets_at`, even if a tool
  had started. A stream gets this status too, unless it had begun. A detached run is accepted, and then fails.
- 409: the session is paused or waiting, a decision is late or cannot be taken, or a key was used for another request.
- 422: the run passed one of the agent's limits, or its answer did not fit the schema.
- 424: the run failed after it had started a tool that is not idempotent. The type `RunWaiting` is no failure: the
  run waits, on a route that can give only an answer. It has `session_id`, `wakes_at` and `waits_for`.
- 500, 502, 503: a plugin failed, the model's provider failed, or the store failed or the server is draining.
"""

import logging
import math
import time
from collections.abc import Sequence
from datetime import UTC
from http import HTTPStatus
from typing import Any

from openagents import (
    ApprovalRequired,
    LeaseLost,
    LimitExceeded,
    NoSuchSession,
    NotAllowed,
    OpenAgentsError,
    OutputError,
    ProviderError,
    Refused,
    ReplayError,
    RuntimeClosed,
    SessionError,
    SessionPaused,
    StoreError,
    ToolCall,
    ToolError,
)
from openagents.display import question, waiting_for
from openagents.toolkit import public_text

log = logging.getLogger("openagents")

OVER_BUDGET = "insufficient_quota"  # the code that OpenAI's clients know for it
STATUSES: dict[type, int] = {
    Refused: 403,
    NotAllowed: 403,
    ApprovalRequired: 409,
    SessionError: 409,
    ReplayError: 409,
    LeaseLost: 409,
    LimitExceeded: 422,
    OutputError: 422,
    ToolError: 422,
    ProviderError: 502,
    RuntimeClosed: 503,
    StoreError: 503,
}


class HTTPError(Exception):
    """`body` has the shape of OpenAI's errors, on every route."""

    def __init__(self, status: int, message: str, kind: str = "", **details: Any) -> None:
        super().__init__(message)
        self.status = status
        kind = kind or HTTPStatus(status).phrase.title().replace(" ", "")
        self.body: dict[str, Any] = {"error": {"message": message, "type": kind, **details}}
        self.headers: dict[str, str] = {"www-authenticate": "Bearer"} if status == 401 else {}
        if status == 429:
            self.headers["retry-after"] = "1"
        else:  # OpenAI's clients would send it again unasked, and repeat what its tools did
            self.headers["x-should-retry"] = "false"

    @property
    def body_in_stream(self) -> dict[str, Any]:
        """The status is 200 by then, and the Vercel AI SDK takes the real one from `code`."""
        return {"error": self.body["error"] | {"code": "424"}} if self.status == 424 else self.body


def after_side_effects(error: HTTPError) -> HTTPError:
    """Stock clients retry 408, 409, 429 and 5xx unasked, and some ignore x-should-retry."""
    details = dict(error.body["error"])
    if details.get("code") == OVER_BUDGET:  # the budget refuses a retry too
        advice = "A tool had already started, so resume the session then, and do not send this again."
        refusal = HTTPError(429, f"{details.pop('message')} {advice}", details.pop("type"), **details)
        refusal.headers = error.headers
        return refusal
    message = f"{details.pop('message')} A tool had already started: check what it did before you send this again."
    # LangChain JS retries even a 424, unless it has this code.
    return HTTPError(424, message, details.pop("type"), **details | {"code": "ECONNABORTED"})


def _awaited(calls: Sequence[ToolCall]) -> str:
    gated = ", ".join(f"{call.tool} (id {call.id})" for call in calls if not call.external)
    awaited = [f"approves or denies {gated}"] if gated else []
    for call in calls:
        if asked := question(call):
            choices = f"; choices: {', '.join(asked[1])}" if asked[1] else ""
            awaited.append(f'answers "{asked[0]}" (id {call.id}{choices})')
        elif call.external:
            awaited.append(f"gives the result of {call.tool} (id {call.id})")
    return ", and ".join(awaited)


def _refused_while_waiting(error: SessionPaused) -> HTTPError:
    message = (
        f"Session {error.session_id!r} takes no new message while its run waits "
        f"{waiting_for(error.wakes_at, error.waits_for, UTC)}. Send it afterwards, or stop the run."
    )
    details = {"calls": [], "wakes_at": error.wakes_at, "waits_for": error.waits_for}
    return HTTPError(409, message, "SessionPaused", session_id=error.session_id, **details)


def _over_budget(error: LimitExceeded) -> HTTPError:
    refusal = HTTPError(429, public_text(error), "LimitExceeded", code=OVER_BUDGET, resets_at=error.resets_at)
    refusal.headers = {"x-should-retry": "false"}  # they would not wait that long, and try again at once
    if error.resets_at is not None:
        refusal.headers["retry-after"] = str(max(math.ceil(error.resets_at - time.time()), 1))
    return refusal


def public(error: Exception) -> HTTPError:
    """The server's own faults are logged and not shown, since their text is not written for clients."""
    if isinstance(error, HTTPError):
        return error
    kind = type(error).__name__ if isinstance(error, OpenAgentsError) else ""
    status = next((STATUSES[base] for base in type(error).__mro__ if base in STATUSES), 500)
    if isinstance(error, NoSuchSession):
        return HTTPError(404, public_text(error))
    if isinstance(error, SessionPaused) and not error.calls:
        return _refused_while_waiting(error)
    if isinstance(error, ApprovalRequired | SessionPaused):
        reasons = dict.fromkeys(call.reason for call in error.calls if call.reason)
        message = " ".join([f"Session {error.session_id!r} is paused until someone {_awaited(error.calls)}.", *reasons])
        return HTTPError(status, message, kind, session_id=error.session_id, calls=error.calls)
    if isinstance(error, LimitExceeded) and error.limit == "session_queue_size":
        return HTTPError(429, public_text(error), kind)
    if isinstance(error, LimitExceeded) and error.is_shared:
        return _over_budget(error)
    if isinstance(error, ProviderError) and error.context_overflow:
        message = "The messages are too long for the model. Shorten them."
        return HTTPError(400, message, kind, code="context_length_exceeded")
    if status < 500 or isinstance(error, RuntimeClosed):
        return HTTPError(status, public_text(error), kind)
    log.error("A request failed: %s", error, exc_info=error if status == 500 else None)
    upstream = f" (HTTP {error.status})" if isinstance(error, ProviderError) and error.status else ""
    part = {502: f"The model's provider failed{upstream}", 503: "The session store failed"}.get(status, "This failed")
    return HTTPError(status, f"{part}. The server's log says why.", kind)
