"""Reads one response within the limits on its size and on silence, and leaves its connection in order."""

import re
import zlib
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import anyio
import httpx

from openagents import ProviderError
from openagents.builtins.providers.compression import TooLarge, layers_of, unpacked
from openagents.builtins.providers.failures import from_status
from openagents.builtins.providers.reading import Reader

CONNECT_S = 5
"""Seconds to connect, and as many for the TLS handshake. With `speedups`, the two share them."""
MAX_REPLY_BYTES = 64 * 2**20
"""Bytes of a reply, both as it is sent and unpacked."""
MAX_ERROR_BYTES = 2**20
"""Bytes that are read of an error's body."""
COST_HEADER = "x-litellm-response-cost"
AMOUNT = re.compile(r"[0-9]{1,9}(\.[0-9]+)?(e-[0-9]+)?")
LINGER_S = 0.25  # how long the end of a body is awaited after its last event, in order to keep the connection


class HTTPExchange:
    """One request and its response, under one deadline that moves whenever the server is heard."""

    def __init__(self, reader: Reader, silence_s: float) -> None:
        self.reader = reader
        self.silence_s = silence_s
        self.status: int | None = None
        self.read_to_the_end = False
        self.loop = anyio.lowlevel.current_token()  # once, since each of anyio's own look-ups is slow
        self._clock = self.loop.backend_class.current_time
        # Moving a deadline costs more than reading a delta, so it is moved in steps.
        self._slack = silence_s / 20
        self._next_extension = self._clock() + self._slack
        self._response: httpx.Response | None = None
        self._error_body: list[bytes] | None = None

    async def make(self, transport: httpx.AsyncBaseTransport, request: httpx.Request) -> None:
        broken: Exception | None = None
        try:
            with self.loop.backend_class.create_cancel_scope(deadline=self._next_extension + self.silence_s) as scope:
                response = await transport.handle_async_request(request)
                self._response = response
                self.status = response.status_code
                response.headers.encoding = "latin-1"  # as in HTTP, or httpx would try others on every header
                self.reader.server = response.headers.get("server", "")
                if (cost := response.headers.get(COST_HEADER)) and AMOUNT.fullmatch(cost):
                    self.reader.stated_cost = float(cost)
                self._error_body = None if 200 <= self.status < 300 else []
                await self._read(response, scope, isinstance(transport, httpx.AsyncHTTPTransport))
        except (httpx.RequestError, OSError, zlib.error) as error:
            broken = error
        if self._response is not None and self._error_body is not None:
            raise from_status(self._response.status_code, self._response.headers, b"".join(self._error_body))
        if self.read_to_the_end or self.reader.is_complete or self.reader.ended:
            self.reader.close()
        elif broken:
            raise _network_failure(broken, had_response=self.status is not None) from broken
        else:
            raise ProviderError(
                f"timed out after {self.silence_s * 1000:.0f} ms of silence. Raise llm.timeout_ms if it needs longer.",
                retryable=True,
            )

    def _extend_deadline(self, scope: anyio.CancelScope) -> None:
        if (now := self._clock()) > self._next_extension:
            self._next_extension = now + self._slack
            scope.deadline = self._next_extension + self.silence_s

    async def _read(self, response: httpx.Response, scope: anyio.CancelScope, from_socket: bool) -> None:
        reader = self.reader
        error_body = self._error_body
        feed = reader.feed if error_body is None else error_body.append
        room = MAX_REPLY_BYTES if error_body is None else MAX_ERROR_BYTES
        body: Any = response.stream  # as it was sent: httpx would unpack it without a limit
        chunks: AsyncIterator[bytes] = aiter(body)
        lingering = False
        self._extend_deadline(scope)
        try:
            layers = layers_of(response.headers.get("content-encoding", ""), room)
            async for chunk in chunks:
                if layers:
                    for piece in unpacked(chunk, layers):
                        feed(piece)
                        await anyio.lowlevel.checkpoint()  # a small chunk can hold much work
                else:
                    feed(chunk[:room])
                if (room := room - len(chunk)) < 0:
                    raise TooLarge
                if not reader.ended:
                    self._extend_deadline(scope)
                elif not lingering:
                    scope.deadline = self._clock() + LINGER_S
                    lingering = True
            self.read_to_the_end = True
        except TooLarge:
            if error_body is None:
                raise ProviderError(f"the reply is larger than the limit of {MAX_REPLY_BYTES >> 20} MiB.") from None
        finally:
            if self.read_to_the_end:
                await response.aclose()
            else:
                await _close_unfinished(response, chunks, from_socket)


async def _close_unfinished(response: httpx.Response, chunks: AsyncIterator[bytes], from_socket: bool) -> None:
    with anyio.CancelScope(shield=True), suppress(Exception):
        await response.aclose()
        if from_socket:
            # httpx's nested generators do not close each other, but all unwind when the closed socket fails a read.
            async for _ in chunks:
                pass
        elif close := getattr(chunks, "aclose", None):
            await close()


def _network_failure(error: Exception, had_response: bool) -> ProviderError:
    why = f"{type(error).__name__}: {_first_words(error)}".removesuffix(": ")
    if "CERTIFICATE_VERIFY_FAILED" in why:
        return ProviderError(
            f"the server's certificate is not trusted ({why}). If a private authority signed it, "
            "set SSL_CERT_FILE to that authority's PEM file, in the environment or in .env."
        )
    if isinstance(error, httpx.ConnectTimeout):
        return ProviderError(f"timed out after {CONNECT_S} s of trying to connect. Check api_base.", retryable=True)
    what = "the reply was cut off" if had_response else "the request failed"
    return ProviderError(f"{what} ({why}).", retryable=not isinstance(error, httpx.LocalProtocolError))


def _first_words(error: BaseException | None) -> str:
    """On trio, the reason is some way down a chain of exceptions that say nothing."""
    return "" if error is None else str(error) or _first_words(error.__cause__ or error.__context__)
