"""One connection to an MCP server, from its start to its end."""

import json
import math
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from typing import Any

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.dispatcher import ProgressFnT
from mcp.shared.exceptions import SessionNotFoundError
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS

from openagents.builtins.providers.routes import Route
from openagents.toolkit import is_turned_away

MAX_EVENT_BYTES = 32 * 1024 * 1024
"""Bytes of one message in an MCP server's event stream."""
MAX_PAGES = 1000
"""Pages of an MCP server's list of tools."""
PROBE_S = 2
"""Seconds that an MCP server has to list its tools after a timeout, before it is replaced."""
CLOSE_S = 10


class HTTPFailure(Exception):
    """The request that carried a call was answered with an HTTP error."""

    def __init__(self, response: httpx2.Response) -> None:
        self.status = response.status_code
        self.is_turned_away = is_turned_away(response.status_code, response.headers)


class MCPCall:
    """Calls share a connection, so each keeps its own `failure`."""

    def __init__(self) -> None:
        self.failure: HTTPFailure | None = None
        self.waiting = anyio.CancelScope()


# The SDK sends each request in the context of the task that made it.
_current_call: ContextVar[MCPCall | None] = ContextVar("current_mcp_call", default=None)


class MCPConnection:
    """`own` is the only task that opens and closes it: the SDK's scopes break if two tasks share that."""

    _client: Client

    def __init__(self, address: dict[str, Any], route: Route | None, timeout_s: float) -> None:
        self._address, self._route = address, route
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + timeout_s)
        self._listed: list[types.Tool] | None = None
        self._changes = self._calls = 0
        self.is_retired = self.is_doubted = self.has_listed = self._was_spared = False
        self._probing = anyio.Lock()
        self._refusal: int | None = None
        self.fault: str | None = "it did not answer in time (connect_timeout_ms)"
        self.settled, self.closed, self._ending = anyio.Event(), anyio.Event(), anyio.Event()

    async def own(self) -> None:
        try:
            with self._scope:
                # A result that strays from its schema is still the result of a call that ran.
                client = Client(self._watched(), message_handler=self._on_message, validate_tool_results=False)
                async with client as self._client:
                    self._scope.deadline, self.fault = math.inf, None
                    self.settled.set()
                    await self._ending.wait()
                    self._scope.deadline = anyio.current_time() + CLOSE_S  # a hung server never says goodbye
        except Exception as error:
            self.fault = self.fault and self.explain(error)
        finally:
            self.is_retired = True
            self.settled.set()
            self.closed.set()

    def retire(self) -> None:
        """Take no more calls, and close once those in flight have learnt their own fate."""
        self.is_retired = True
        if not self._calls:
            self._ending.set()

    def cut(self) -> None:
        self.is_retired = True
        self._scope.cancel()

    async def retire_if_hung(self) -> None:
        """A server that was only slow is kept, since it may hold state. One that answers no call gets one chance."""
        if self.fault or not self.is_doubted:
            return
        async with self._probing:
            if self.is_retired or not self.is_doubted:
                return
            if self._was_spared or not await self._answers():
                self.retire()
            self.is_doubted, self._was_spared = False, True

    async def _answers(self) -> bool:
        with anyio.move_on_after(PROBE_S) as timer, suppress(Exception):  # a refusal is an answer too
            await self._client.session.list_tools()  # the newer protocol has no ping
        return not timer.cancelled_caught

    async def call(self, name: str, params: dict[str, Any], report: ProgressFnT) -> types.CallToolResult:
        """Raises `HTTPFailure` if that is why there is no result, with the SDK's own error as its cause."""
        call = MCPCall()
        token = _current_call.set(call)
        self._calls += 1
        try:
            with call.waiting:
                result = await self._client.call_tool(name, params, progress_callback=report)
                self._was_spared = False
                return result
        except Exception as error:
            if call.failure is None or isinstance(error, SessionNotFoundError):
                raise
            raise call.failure from error
        finally:
            _current_call.reset(token)
            self._calls -= 1
            if self.is_retired:
                self.retire()
        assert call.failure
        raise call.failure

    async def tools(self) -> list[types.Tool]:
        if self._listed is not None:
            return self._listed
        if self._client.server_capabilities.tools is None:
            return []
        listed: dict[str, types.Tool] = {}
        changes, cursor = self._changes, None
        for _ in range(MAX_PAGES):
            page = await self._client.list_tools(cursor=cursor)
            listed |= {tool.name: tool for tool in page.tools}
            if not (cursor := page.next_cursor):
                break
        else:
            raise MCPError(types.INTERNAL_ERROR, f"its list of tools has over {MAX_PAGES} pages")
        self.has_listed = True
        # Older servers announce changes. Newer ones say how long a list keeps, and the SDK caches by that.
        if self._client.protocol_version in HANDSHAKE_PROTOCOL_VERSIONS and changes == self._changes:
            self._listed = [*listed.values()]
        return [*listed.values()]

    def explain(self, error: BaseException) -> str:
        """What went wrong, without the text of a library's exception, which may quote a URL or a header."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        via = f" (through the proxy {self._route.proxy_address})" if self._route and self._route.proxy else ""
        if isinstance(error, HTTPFailure):
            said = f": {error.__cause__.message}" if isinstance(error.__cause__, MCPError) else ""
            return f"it answered HTTP {error.status}{via}{said}"
        if self._refusal:
            return f"it answered HTTP {self._refusal}{via}"
        if distrust := _certificate_error(error):
            return (
                f"its TLS certificate was not accepted ({distrust.verify_message}). "
                "If a private authority signed it, set SSL_CERT_FILE to that authority's certificate"
            )
        if isinstance(error, MCPError):
            return error.message
        return (getattr(error, "strerror", None) or type(error).__name__) + via

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._listed = None
            self._changes += 1

    async def _on_response(self, response: httpx2.Response) -> None:
        if (call := _current_call.get()) and _is_tool_call(response.request):
            call.failure = HTTPFailure(response) if response.is_error else None
            if call.failure and self._address["is_sse"]:  # that transport tells nobody, and sends nothing more
                call.waiting.cancel()
                self.retire()
        elif response.request.method == "POST" or self._address["is_sse"]:
            self._refusal = response.status_code if response.is_error else None
        if response.status_code == 400 and "mcp-session-id" in response.request.headers:
            response.status_code = 404  # what the protocol asks of a server that has forgotten a session

    def _http(self, **_: Any) -> httpx2.AsyncClient:
        timeout = httpx2.Timeout(30, read=None, pool=None)  # the tool's own timeout bounds a call
        hooks = {"response": [self._on_response]}
        assert self._route
        trust, proxy = _trust(self._route), None
        if address := self._route.proxy:
            proxy = httpx2.Proxy(address, ssl_context=trust if address.startswith("https:") else None)
        transport = httpx2.AsyncHTTPTransport(verify=trust, proxy=proxy)
        return httpx2.AsyncClient(
            headers=self._address["headers"], timeout=timeout, event_hooks=hooks, transport=transport
        )

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        url = self._address.get("url")
        if url is None:
            # None inherits the descriptor, where a notebook's sys.stderr may have none.
            async with stdio_client(StdioServerParameters(**self._address), None) as streams:  # type: ignore[arg-type]
                yield streams
        elif self._address["is_sse"]:
            factory: Any = self._http
            async with sse_client(url, httpx_client_factory=factory, max_sse_event_size=MAX_EVENT_BYTES) as streams:
                yield streams
        else:
            async with (
                self._http() as http,
                streamable_http_client(
                    url, http_client=http, max_sse_event_size=MAX_EVENT_BYTES, keep_open_on_network_error=True
                ) as streams,
            ):
                yield streams

    @asynccontextmanager
    async def _watched(self) -> AsyncIterator[Any]:
        """The transport, noting its end: the SDK tells only the next request, which then looks cut short."""
        sink, source = anyio.create_memory_object_stream[Any]()

        async def relay(incoming: Any) -> None:
            with sink:
                async for message in incoming:
                    await sink.send(message)
            self.retire()

        with sink, source:
            async with self._transport() as (incoming, outgoing), anyio.create_task_group() as tasks:
                tasks.start_soon(relay, incoming)
                yield source, outgoing
                tasks.cancel_scope.cancel()


def _is_tool_call(request: httpx2.Request) -> bool:
    return request.method == "POST" and json.loads(request.read()).get("method") == "tools/call"


def _trust(route: Route) -> ssl.SSLContext:
    if not (route.ca_file or route.ca_folder):
        return httpx2.create_ssl_context(trust_env=False)
    try:
        return ssl.create_default_context(cafile=route.ca_file or None, capath=route.ca_folder or None)
    except OSError as error:
        raise OSError(error.errno, f"SSL_CERT_FILE must name a file of PEM certificates ({error.strerror})") from None


def _certificate_error(error: BaseException | None) -> ssl.SSLCertVerificationError | None:
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error
