"""Tells which exceptions mean "sent and not answered", so that the call that raised one may have taken effect."""

import sys
from collections.abc import Container
from typing import Any, NamedTuple

from openagents.errors import OpenAgentsError, ToolError
from openagents.statuses import SAFE_METHODS, is_turned_away

TRY_LATER = (401, 403, 408, 409, 425, 429, 503)  # a server gives these before it looks up an idempotency key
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
CLIENT_PACKAGES = (
    "aiohappyeyeballs",
    "aiohttp",
    "anyio",
    "httpcore",
    "httpcore2",
    "httpx",
    "httpx2",
    "httpx_aiohttp",
    "requests",
    "trio",
    "urllib3",
)
STATUS_ERRORS = (("httpx", "HTTPStatusError"), ("httpx2", "HTTPStatusError"), ("requests", "HTTPError"))


class HTTPAnswer(NamedTuple):
    method: str
    status: int
    headers: Container[str]


def is_unanswered(error: BaseException, earlier: BaseException | None) -> bool:
    """Looks through its causes too, as far as `earlier`, which was being handled before the call began."""
    unseen = [(error, False)]
    seen = {id(earlier)}
    while unseen:
        each, is_below_verdict = unseen.pop()
        if id(each) in seen:
            continue
        seen.add(id(each))
        # A client's "could not connect" has a timeout of its own inside. One that the tool was handling still counts.
        verdict = None if is_below_verdict and _was_caught_by_library(each) else _verdict(each)
        if verdict:
            return True
        if verdict is None or not isinstance(each, OpenAgentsError):
            unseen += [(cause, is_below_verdict or verdict is False) for cause in _causes(each)]
    return False


def was_not_taken_up(error: BaseException) -> bool:
    """Whether the service never looked at the request. Such a failure says nothing of an attempt before it."""
    unseen = [error]
    seen = set[int]()
    while unseen:
        if id(each := unseen.pop()) not in seen:
            seen.add(id(each))
            answer = _http_answer(each)
            if answer.status in TRY_LATER if answer else _is_one_of(each, NEVER_SENT):
                return True
            unseen += _causes(each)
    return False


def _causes(error: BaseException) -> list[BaseException]:
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return [cause for cause in (*members, error.__cause__, error.__context__) if cause is not None]


def _was_caught_by_library(error: BaseException) -> bool:
    if error.__traceback__ is None:  # it was never raised, only given as a cause
        return True
    package = error.__traceback__.tb_frame.f_globals.get("__name__", "").partition(".")[0]
    return package in CLIENT_PACKAGES or package in sys.stdlib_module_names


def _verdict(error: BaseException) -> bool | None:
    """None if only its causes can tell."""
    if isinstance(error, ToolError):
        is_stated = "outcome" in vars(error) or error.outcome != "failed"
        return error.outcome == "unknown" if is_stated else None
    if isinstance(error, OpenAgentsError):  # a model that timed out, say, has changed nothing
        return False
    if answer := _http_answer(error):
        is_open = answer.status >= 500 and not is_turned_away(answer.status, answer.headers)
        return is_open and answer.method not in SAFE_METHODS
    for name in ("httpx", "httpx2"):
        httpx = sys.modules.get(name)
        if httpx and isinstance(error, httpx.HTTPError):
            return _may_have_been_acted_on(httpx, error)
    if _is_one_of(error, NEVER_SENT):
        return False
    return True if _is_one_of(error, UNANSWERED) else None


def _http_answer(error: Any) -> HTTPAnswer | None:
    """The response for whose status a client raised this."""
    if _is_one_of(error, STATUS_ERRORS) and error.response is not None:
        return HTTPAnswer(getattr(error.request, "method", ""), error.response.status_code, error.response.headers)
    if _is_one_of(error, (("urllib.error", "HTTPError"),)):
        return HTTPAnswer("", error.code, error.headers or ())
    if _is_one_of(error, (("aiohttp", "ClientResponseError"),)):
        return HTTPAnswer(getattr(error.request_info, "method", ""), error.status, error.headers or ())
    return None


def _is_one_of(error: BaseException, classes: tuple[tuple[str, str], ...]) -> bool:
    return any(isinstance(error, getattr(sys.modules.get(module), name, ())) for module, name in classes)


def _may_have_been_acted_on(httpx: Any, error: Any) -> bool:
    try:
        if error.request.method in SAFE_METHODS:
            return False
    except RuntimeError:  # it was raised without a request
        pass
    cut_off = httpx.ReadError, httpx.ReadTimeout, httpx.WriteError, httpx.WriteTimeout
    return isinstance(error, (*cut_off, httpx.RemoteProtocolError, httpx.DecodingError))
