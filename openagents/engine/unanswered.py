"""Tells which exceptions mean "sent and not answered", so that the call that raised one may have taken effect."""

import sys
from collections.abc import Callable
from typing import Any

from openagents.errors import OpenAgentsError, ToolError

SAFE_METHODS = ("GET", "HEAD", "OPTIONS", "TRACE")
GATEWAY_LOST_THE_ANSWER = (502, 504)
# By module and name, since a library that has not been imported cannot have raised.
NEVER_SENT = (
    ("builtins", "ConnectionRefusedError"),
    ("aiohttp", "ClientConnectorError"),
    ("aiohttp", "ConnectionTimeoutError"),
    ("httpx", "ConnectError"),
    ("httpx", "ConnectTimeout"),
    ("httpx", "PoolTimeout"),
    ("httpx2", "ConnectError"),
    ("httpx2", "ConnectTimeout"),
    ("httpx2", "PoolTimeout"),
    ("requests", "ConnectTimeout"),
    ("socket", "gaierror"),
)
UNANSWERED = (
    ("builtins", "TimeoutError"),
    ("builtins", "ConnectionError"),
    ("aiohttp", "ClientOSError"),
    ("aiohttp", "ClientPayloadError"),
    ("aiohttp", "ServerConnectionError"),
    ("anyio", "BrokenResourceError"),
    ("anyio", "EndOfStream"),
    ("anyio", "IncompleteRead"),
    ("asyncio", "IncompleteReadError"),
    ("http.client", "IncompleteRead"),
    ("requests", "ReadTimeout"),
    ("ssl", "SSLEOFError"),
    ("subprocess", "TimeoutExpired"),
    ("trio", "BrokenResourceError"),
    ("trio", "TooSlowError"),
)


def is_unanswered(error: BaseException, earlier: BaseException | None) -> bool:
    """Looks through its causes too, as far as `earlier`, which was being handled before the call began."""
    return _any_cause(error, earlier, _verdict)


def never_connected(error: BaseException, earlier: BaseException | None) -> bool:
    """Such a failure says nothing of an attempt before it."""
    return _any_cause(error, earlier, lambda each: _is_one_of(each, NEVER_SENT) or None)


def _any_cause(
    error: BaseException, earlier: BaseException | None, judge: Callable[[BaseException], bool | None]
) -> bool:
    """The causes of an exception count only if `judge` gives None for it."""
    unseen, seen = [error], {id(earlier)}
    while unseen:
        each = unseen.pop()
        if id(each) in seen:
            continue
        seen.add(id(each))
        verdict = judge(each)
        if verdict:
            return True
        if verdict is None:
            unseen += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
            unseen += [cause for cause in (each.__cause__, each.__context__) if cause is not None]
    return False


def _verdict(error: BaseException) -> bool | None:
    """None if only its causes can tell."""
    if isinstance(error, ToolError):
        is_stated = "outcome" in vars(error) or error.outcome != "failed"
        return error.outcome == "unknown" if is_stated else None
    if isinstance(error, OpenAgentsError):  # a model that timed out, say, has changed nothing
        return False
    for name in ("httpx", "httpx2"):
        httpx = sys.modules.get(name)
        if httpx and isinstance(error, httpx.HTTPError):
            return _may_have_been_acted_on(httpx, error)
    if _is_one_of(error, NEVER_SENT):
        return False
    return True if _is_one_of(error, UNANSWERED) else None


def _is_one_of(error: BaseException, classes: tuple[tuple[str, str], ...]) -> bool:
    return any(isinstance(error, getattr(sys.modules.get(module), name, ())) for module, name in classes)


def _may_have_been_acted_on(httpx: Any, error: Any) -> bool:
    try:
        if error.request.method in SAFE_METHODS:
            return False
    except RuntimeError:  # it was raised without a request
        pass
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in GATEWAY_LOST_THE_ANSWER
    cut_off = httpx.ReadError, httpx.ReadTimeout, httpx.WriteError, httpx.WriteTimeout
    return isinstance(error, (*cut_off, httpx.RemoteProtocolError, httpx.DecodingError))
