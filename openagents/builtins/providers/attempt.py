"""Reads one response within the limits on its size and on silence, and leaves its connection in order."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import anyio
import httpx

from openagents import ProviderError
from openagents.builtins.providers.failures import from_status
from openagents.builtins.providers.reading import Reader

MAX_REPLY_BYTES = 64 * 2**20
MAX_ERROR_BYTES = 2**20
LINGER_S = 0.25  # how long the end of a body is awaited after its last event, in order to keep the connection


class Attempt:
    """One request and its response, under one deadline that moves whenever the server is heard."""

    def __init__(self, reader: Reader, silence_s: float) -> None:
        self.reader, self.silence_s = reader, silence_s
        self.status: int | None = None
        self.read_to_the_end = False
        self._clock = anyio.lowlevel.current_token().backend_class.current_time
        # Moving a deadline costs more than reading a delta, so it is moved in steps.
        self._step = silence_s / 20
        self._next_move = self._clock() + self._step
        self._response: httpx.Response | None = None
        self._error_body: list[bytes] | None = None

    async def make(self, transport: httpx.AsyncBaseTransport, request: httpx.Request) -> None:
        broken: Exception | None = None
        try:
            with anyio.CancelScope(deadline=self._next_move + self.silence_s) as scope:
                self._response = response = await transport.handle_async_request(request)
                self._headers = {name.lower(): value for name, value in response.headers.raw}  # httpx's look-up is slow
                self.status, self.reader.server = (
                    response.status_code,
                    self._headers.get(b"server", b"").decode("latin-1"),
                )
                self._error_body = None if 200 <= self.status < 300 else []
                await self._read(response, scope, isinstance(transport, httpx.AsyncHTTPTransport))
        except (httpx.RequestError, OSError) as error:
            broken = error
        if self._response is not None and self._error_body is not None:
            raise from_status(self._response.status_code, self._response.headers, b"".join(self._error_body))
        if self.read_to_the_end or self.reader.whole or self.reader.ended:
            self.reader.close()
        elif broken:
            what = "the reply was cut off" if self.status else "the request failed"
            why = f"{type(broken).__name__}: {_first_words(broken)}".removesuffix(": ")
            will_recur = isinstance(broken, httpx.LocalProtocolError) or "CERTIFICATE_VERIFY_FAILED" in why
            raise ProviderError(f"{what} ({why}).", retryable=not will_recur) from broken
        else:
            raise ProviderError(
                f"timed out after {self.silence_s * 1000:.0f} ms of silence. Raise llm.timeout_ms if it needs longer.",
                retryable=True,
            )

    def _move(self, scope: anyio.CancelScope) -> None:
        if (now := self._clock()) > self._next_move:
            self._next_move = now + self._step
            scope.deadline = self._next_move + self.silence_s

    async def _read(self, response: httpx.Response, scope: anyio.CancelScope, from_socket: bool) -> None:
        reader, error_body = self.reader, self._error_body
        feed = reader.feed if error_body is None else error_body.append
        room = MAX_REPLY_BYTES if error_body is None else MAX_ERROR_BYTES
        # The raw stream spares three layers of generators for each delta.
        source: Any = response.aiter_bytes() if b"content-encoding" in self._headers else response.stream
        chunks: AsyncIterator[bytes] = aiter(source)
        clock, lingering = self._clock, False
        self._move(scope)
        try:
            async for chunk in chunks:
                if (room := room - len(chunk)) < 0:
                    if error_body is not None:
                        error_body.append(chunk[:room])
                        return
                    raise ProviderError(f"the reply is larger than the limit of {MAX_REPLY_BYTES >> 20} MiB.")
                feed(chunk)
                if reader.ended:
                    if not lingering:
                        scope.deadline, lingering = clock() + LINGER_S, True
                elif clock() > self._next_move:
                    self._move(scope)
            self.read_to_the_end = True
        finally:
            if self.read_to_the_end:
                await response.aclose()
            else:
                await _abandon(response, chunks, from_socket)


async def _abandon(response: httpx.Response, chunks: AsyncIterator[bytes], from_socket: bool) -> None:
    with anyio.CancelScope(shield=True), suppress(Exception):
        await response.aclose()
        if from_socket:
            # httpx's nested generators do not close each other, but all unwind when the closed socket fails a read.
            async for _ in chunks:
                pass
        elif close := getattr(chunks, "aclose", None):
            await close()


def _first_words(error: BaseException | None) -> str:
    """On trio, the reason is some way down a chain of exceptions that say nothing."""
    return "" if error is None else str(error) or _first_words(error.__cause__ or error.__context__)
