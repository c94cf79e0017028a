"""The transport of the `speedups` extra: httpx-aiohttp's, set up to behave as httpx's own does."""

import asyncio
import re
import select
import ssl
import weakref
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import cache, partial
from importlib.metadata import version
from typing import Any, cast

import aiohttp
import httpx
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError
from httpx_aiohttp import AiohttpTransport

MAX_HEAD_BYTES = 100 * 1024  # httpx's limit on a response's headers
MAX_HEADERS = 1024
MAX_WHOLE_BODY_BYTES = 2**20  # aiohttp warns of a larger one, unless it comes as a stream
KEEP_S = 86_400  # in effect for ever: asyncio would hold on to every cancelled timer that is due after this one
OLDEST = {"httpx-aiohttp": (0, 3), "aiohttp": (3, 14)}

for name, oldest in OLDEST.items():  # another package may have brought them, without the extra's lower bounds
    if tuple(map(int, re.findall(r"\d+", version(name)))) < oldest:
        raise ImportError(f"{name} is too old")


class FastPool(AiohttpTransport):
    """Serves one request at a time."""

    def __init__(self, trust: ssl.SSLContext, proxy: httpx.Proxy | None) -> None:
        self._connector = _OneConnection(
            ssl=trust,
            keepalive_timeout=KEEP_S,
            use_dns_cache=False,
            resolver=aiohttp.ThreadedResolver(),  # the system's, even where aiodns is installed
        )
        session = aiohttp.ClientSession(
            connector=self._connector,
            cookie_jar=aiohttp.DummyCookieJar(),  # agents with different keys share connections
            middlewares=[self._connector.watch],
            max_line_size=MAX_HEAD_BYTES,
            max_field_size=MAX_HEAD_BYTES,
            max_headers=MAX_HEADERS,
        )
        # A loop that is closed by hand gives no notice, and aiohttp would log each session as an error.
        weakref.finalize(self, session.detach)
        super().__init__(trust, proxy=proxy, client=session)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if sum(map(len, cast(httpx.ByteStream, request.stream))) <= MAX_WHOLE_BODY_BYTES:
            request.read()
        try:
            response = await super().handle_async_request(request)
        except (httpx.TransportError, aiohttp.ClientError) as error:
            # Without its cause, which quotes the URL and holds the headers.
            raise _as_httpx_says(error.__cause__ if isinstance(error, httpx.TransportError) else error) from None
        assert self._connector.response
        response.stream = _Body(self._connector.response)
        return response

    async def aclose(self) -> None:
        self._connector.hang_up()
        await super().aclose()
        await asyncio.sleep(0)  # asyncio closes a socket on the loop's next pass


class _Body(httpx.AsyncByteStream):
    """httpx-aiohttp's lets the errors of aiohttp's uncompiled parser through."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            while chunk := await self._response.content.readany():
                yield chunk
        except (aiohttp.ClientError, HttpProcessingError) as error:
            raise _as_httpx_says(error) from None

    async def aclose(self) -> None:
        self._response.release()
        await self._response.wait_for_close()


class _OneConnection(aiohttp.TCPConnector):
    _wire: asyncio.Transport | None = None
    response: aiohttp.ClientResponse | None = None  # the latest on it

    async def connect(self, req: aiohttp.ClientRequest, traces: Any, timeout: aiohttp.ClientTimeout) -> Connection:
        # aiohttp misses that the server has hung up if the loop has not run since, as after a blocking input().
        if self._wire and (self._wire.is_closing() or _is_readable(self._wire)):
            self.hang_up()
        connection = await super().connect(req, traces, _time_to_connect(timeout.sock_connect or 0))
        if connection.transport is not self._wire:
            self._wire = connection.transport
            self.response = None
            if connection.protocol is not None and (lost := connection.protocol.closed):
                lost.add_done_callback(partial(self._on_lost, self._wire))
        return connection

    async def watch(self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
        self.response = response = await send(request)
        response.reason = None  # httpx-aiohttp fails on one that is not UTF-8
        return response

    def _on_lost(self, wire: asyncio.Transport | None, lost: asyncio.Future[None]) -> None:
        """After a chunk that it cannot parse, aiohttp hangs up and leaves the body's reader waiting."""
        if not lost.cancelled():
            lost.exception()  # or asyncio would log it
        body = self.response.content if self.response and wire is self._wire else None
        if body and not body.is_eof() and not body.exception():
            body.set_exception(aiohttp.ClientPayloadError("the body is not valid HTTP"))

    def hang_up(self) -> None:
        """aiohttp's own way waits for the server, to read what is unsent and to end TLS."""
        wire = self._wire
        self._wire = None
        if wire:
            with suppress(AttributeError):  # from a TLS connection that is over already
                wire.abort()

    def __del__(self, _warnings: Any = None) -> None:
        """Logs nothing, for the same reason as the session. asyncio closes the socket as it is freed."""


@cache
def _time_to_connect(step_s: float) -> aiohttp.ClientTimeout:
    """As in httpx, the whole may take twice as long as one step. Only that limit covers the name's look-up."""
    return aiohttp.ClientTimeout(connect=2 * step_s, sock_connect=step_s)


def _is_readable(wire: asyncio.Transport) -> bool:
    socket = wire.get_extra_info("socket")
    if not hasattr(select, "poll"):  # on Windows. Elsewhere, select fails once many files are open
        return bool(select.select([socket], [], [], 0)[0])
    poll = select.poll()
    poll.register(socket, select.POLLIN)
    return bool(poll.poll(0))


def _as_httpx_says(error: BaseException | None) -> httpx.TransportError:
    match error:
        case aiohttp.ConnectionTimeoutError():
            return httpx.ConnectTimeout("timed out")
        case aiohttp.ClientConnectorError():
            return httpx.ConnectError(str(error.__cause__ or error))
        case aiohttp.ClientHttpProxyError():
            return httpx.ProxyError(f"{error.status} {error.message}")
        case aiohttp.ClientResponseError():
            fault = " ".join(error.message.split()) or "the response is not HTTP"
            return httpx.RemoteProtocolError(f"{fault}; OPENAGENTS_NO_SPEEDUPS=1 selects a more lenient parser")
        case aiohttp.ServerDisconnectedError():
            return httpx.RemoteProtocolError("Server disconnected without sending a response.")
        case aiohttp.InvalidURL():
            return httpx.LocalProtocolError("the address is not valid")
    cause = getattr(error, "__cause__", None) or error
    words = cause.message if isinstance(cause, HttpProcessingError) else str(cause)
    return httpx.ReadError(words.strip() or "the connection was lost")
