"""JSON responses, and a run as server-sent events."""

from collections.abc import Mapping
from contextlib import aclosing
from typing import Any, Protocol

import anyio
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from openagents import Event, Run, RunResult, Runtime
from openagents.server.attempts import RequestAttempt, explain
from openagents.server.encoding import encode
from openagents.server.errors import HTTPError
from openagents.server.started import Following
from openagents.server.withheld import without_drafts

KEEP_ALIVE_S = 15
HEARTBEAT = ": waiting\n\n"  # or a proxy would close the stream during a slow tool
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, "application/json")


def error_response(error: HTTPError) -> Response:
    return json_response(error.body, error.status, error.headers)


def sse(data: Any, name: str = "", cursor: str = "") -> str:
    return (f"event: {name}\n" if name else "") + (f"id: {cursor}\n" if cursor else "") + f"data: {encode(data)}\n\n"


class Dialect(Protocol):
    """The text to send for each thing that can happen in a run."""

    def event(self, event: Event) -> str: ...
    def result(self, result: RunResult[Any]) -> str: ...
    def error(self, error: Exception, shown: HTTPError) -> str: ...


class RunStream(Response):
    """Begins with the run's first event, so that a run that is turned away gets a status that says so."""

    def __init__(self, attempt: RequestAttempt, dialect: Dialect) -> None:
        super().__init__()
        self._attempt, self._dialect = attempt, dialect
        self._has_begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with self._attempt.stream() as events:
                while (text := await self._next(events)) is not None:
                    await self._write(send, text)
            ending = self._dialect.result(events.result)
        except Exception as error:
            shown = await self._attempt.explain(error)
            if not self._has_begun:
                return await error_response(shown)(scope, receive, send)
            ending = self._dialect.error(error, shown)
        await self._write(send, ending, more=False)

    async def _next(self, events: Any) -> str | None:
        with anyio.move_on_after(KEEP_ALIVE_S):
            if (event := await anext(events, None)) is None:
                return None
            self._attempt.see(event)
            return self._dialect.event(event)
        return HEARTBEAT

    async def _write(self, send: Send, text: str, more: bool = True) -> None:
        if not self._has_begun:
            self._has_begun = True
            await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        if text or not more:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})


class FollowedStream(Response):
    """A run that this request does not own, from a cursor. A client that goes away does nothing to it."""

    def __init__(
        self, runtime: Runtime, request: Request, run: Run[Any], dialect: Dialect, after: str | None = None
    ) -> None:
        super().__init__()
        self._runtime, self._request, self._dialect, self._after = runtime, request, dialect, after
        self._following = Following(runtime, request, run)
        self._writing = anyio.Lock(fast_acquire=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._keep_alive, send)
            ending = await self._follow(send)
            async with self._writing:  # so that no heartbeat is cut in half
                tasks.cancel_scope.cancel()
        await self._write(send, ending, more=False)

    async def _follow(self, send: Send) -> str:
        try:
            async with aclosing(self._following.events(self._after)) as events:
                async for event in events:
                    if text := self._dialect.event(event):
                        await self._write(send, text)
            with without_drafts(self._runtime):
                return self._dialect.result(await self._following.run.result())
        except Exception as error:
            return self._dialect.error(error, await explain(self._request, error))

    async def _keep_alive(self, send: Send) -> None:
        while True:
            await anyio.sleep(KEEP_ALIVE_S)
            await self._write(send, HEARTBEAT)

    async def _write(self, send: Send, text: str, more: bool = True) -> None:
        async with self._writing:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
