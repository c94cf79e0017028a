"""Who sent a request, on a server that has users."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any

from openagents import Runtime
from openagents.concurrency.threads import call
from openagents.server.errors import HTTPError

if TYPE_CHECKING:
    from starlette.requests import Request

Caller = Mapping[str, str]
Authenticate = Callable[["Request"], Caller | Awaitable[Caller | None] | None]

SCOPE_KEY = "openagents.caller"
log = logging.getLogger("openagents")


async def identify(authenticate: Authenticate, runtime: Runtime, request: "Request") -> None:
    """Note the caller on the request, or refuse it. The function's own errors may quote a token, so none is shown."""
    from starlette.exceptions import HTTPException

    try:
        if caller := await call(authenticate, request):
            request.scope[SCOPE_KEY] = runtime._for_caller(caller)._sessions.owner
            return
    except HTTPError:  # from reading the body
        raise
    except Exception as error:
        status = error.status_code if isinstance(error, HTTPException) else 500
        if status == 403:
            raise HTTPError(403, "You may not use this server.") from None
        if status != 401:
            log.exception("authenticate failed. It must return a mapping of strings to strings, or None.")
            raise HTTPError(500, "The caller could not be checked. The server's log says why.") from None
    raise HTTPError(401, "This server does not know who you are. Sign in, or send your credentials.")


def caller_of(request: "Request") -> Caller:
    """Empty on a server that has no users."""
    return dict(sorted(request.scope.get(SCOPE_KEY, {}).items()))


def runtime_for(runtime: Runtime, request: "Request") -> Runtime:
    return runtime._for_caller(caller) if (caller := caller_of(request)) else runtime


def in_callers_name(request: "Request", options: dict[str, Any]) -> dict[str, Any]:
    """A run's options, with each decision signed. A caller cannot speak for another."""
    if not (caller := caller_of(request)):
        return options
    if options.get("metadata"):
        raise HTTPError(400, "metadata: this server sets it from who you are. Leave it out.")
    return options | {"decisions": signed(options.get("decisions") or {}, caller) or None}


def signed(decisions: Mapping[str, Any], caller: Caller | None) -> dict[str, Any]:
    if not caller:
        return {**decisions}
    name = ", ".join(value if len(caller) == 1 else f"{key}={value}" for key, value in sorted(caller.items()))
    return {call_id: _signed(each, name) for call_id, each in decisions.items()}


def _signed(decision: bool | str | Mapping[str, Any], name: str) -> dict[str, Any]:
    if isinstance(decision, bool):
        return {"approved": decision, "by": name}
    if isinstance(decision, str):
        return {"approved": False, "reason": decision, "by": name}
    if "by" in decision:
        raise HTTPError(400, 'decisions: this server sets "by" from who you are. Leave it out.')
    return {**decision, "by": name}
