"""The one response of server-sent events. What is said in it is up to a route."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any
from weakref import WeakValueDictionary

import anyio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from openagents import Event
from openagents.server.encoding import encode

KEEP_ALIVE_S = 15
"""Quiet seconds after which a stream gets a comment."""
HOLD_S = 2
"""Seconds that a stream's status waits to see whether a budget refuses its run's first request."""
OPENING_EVENTS = ("run.started", "step.started", "memory.injected", "run.failed")
HEARTBEAT = ": waiting\n\n"  # or a proxy would close the stream during a slow tool
HEADERS = {"content-type": "text/event-stream", "cache-control": "no-store", "x-accel-buffering": "no"}
PIECE_BYTES = 64 * 1024


@dataclass
class SharedBytes:
    """Bytes that can be referred to weakly."""

    data: bytes


_pieces: WeakValueDictionary[bytes, SharedBytes] = WeakValueDictionary()


def _in_pieces(text: str) -> list[SharedBytes]:
    """Streams that wait to send the same long event hold one copy. What differs, such as `sequence`, is at its end."""
    data = text.encode()
    if len(data) <= PIECE_BYTES:
        return [SharedBytes(data)] if data else []
    parts = pairwise([0, *_starts_of_long_lines(data), len(data)])
    pieces = (data[at : min(at + PIECE_BYTES, end)] for start, end in parts for at in range(start, end, PIECE_BYTES))
    return [_pieces.setdefault(piece, SharedBytes(piece)) for piece in pieces]


def _starts_of_long_lines(data: bytes) -> Iterator[int]:
    start = 0
    while (end := data.find(b"\n", start)) >= 0:
        if end - start > PIECE_BYTES:
            yield start
        start = end + 1


def sse(data: Any, name: str = "", cursor: str = "") -> str:
    lines = []
    if name:
        lines.append(f"event: {name}\n")
    if cursor:
        lines.append(f"id: {cursor}\n")
    lines.append(f"data: {encode(data)}\n\n")
    return "".join(lines)


class SSEWriter:
    """The status and headers go out with the first write, even of nothing.

    Until then, a route may `refuse` with another response. If it `holds`, what is written is kept back until the run
    has got past its opening, so that a budget's refusal still gets its status.
    """

    def __init__(self, send: Send, headers: Mapping[str, str], holds: bool) -> None:
        self.has_begun = False
        self._holds = holds
        self._held: list[list[SharedBytes]] = []
        self.instead: Response | None = None
        self.lock = anyio.Lock(fast_acquire=True)
        self._send = send
        self._headers = headers
        self._last_write = anyio.current_time()

    def write(self, text: str = "") -> Awaitable[None]:
        """It lets go of `text` before it waits, and so should its caller."""
        return self.write_pieces(_in_pieces(text), is_last=False)

    async def write_pieces(self, pieces: list[SharedBytes], *, is_last: bool) -> None:
        if self._holds and not is_last:
            return self._held.append(pieces)
        async with self.lock:
            if self._held:
                pieces = [piece for each in (*self._held, pieces) for piece in each]
                self._held.clear()
            if not self.has_begun:
                self.has_begun = True
                headers = [(name.encode(), value.encode()) for name, value in self._headers.items()]
                await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            if is_last and not pieces:
                pieces = [SharedBytes(b"")]
            for number, piece in enumerate(pieces, 1):
                has_more = not is_last or number < len(pieces)
                await self._send({"type": "http.response.body", "body": piece.data, "more_body": has_more})
                self._last_write = anyio.current_time()

    async def see(self, event: Event) -> None:
        if self._holds and event.name not in OPENING_EVENTS:
            await self._let_go()

    def refuse(self, response: Response) -> None:
        """Answer with this in place of the stream, if that is still possible."""
        if not self._held or response.status_code == 429:
            self.instead = response

    async def _let_go(self) -> None:
        self._holds = False
        if self._held:
            await self.write()

    async def keep_alive(self) -> None:
        if self._holds:
            await anyio.sleep(HOLD_S)
            await self._let_go()
        while True:
            last_write = self._last_write
            await anyio.sleep_until(last_write + KEEP_ALIVE_S)
            if self._last_write == last_write:
                await self.write(HEARTBEAT)


class SSEResponse(Response):
    """`tell` writes the events, and returns the last one. With `owns_run`, a client that goes away cancels a run."""

    def __init__(
        self,
        tell: Callable[[SSEWriter], Awaitable[str]],
        headers: Mapping[str, str] | None = None,
        *,
        owns_run: bool = False,
    ) -> None:
        super().__init__()
        self.owns_run = owns_run
        self._tell = tell
        self._own_headers = {**HEADERS, **(headers or {})}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer = SSEWriter(send, self._own_headers, holds=scope["method"] == "POST" and scope["app"].state.may_refuse)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(writer.keep_alive)
            ending = _in_pieces(await self._tell(writer))
            async with writer.lock:  # so that no heartbeat is cut in half
                tasks.cancel_scope.cancel()
        if writer.instead and not writer.has_begun:
            await writer.instead(scope, receive, send)
        else:
            await writer.write_pieces(ending, is_last=True)
