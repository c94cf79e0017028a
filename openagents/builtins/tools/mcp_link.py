"""An MCP server across its deaths and hangs. Everything here but `doubt` runs on the background loop."""

from typing import Any

import anyio
import httpx
import httpx2
from mcp import MCPError, types
from mcp.shared.dispatcher import ProgressFnT
from mcp.shared.exceptions import SessionNotFoundError

from openagents import Host, PluginError, ToolError
from openagents.builtins.providers.routes import Route, is_loopback
from openagents.builtins.tools.mcp_connection import HTTPFailure, MCPConnection
from openagents.builtins.tools.mcp_results import tool_result
from openagents.builtins.tools.outcomes import CAUTION

REFUSALS = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)


class MCPLink:
    """Connects on first use, and again on the first use after a connection ends or is found to hang."""

    def __init__(self, host: Host, label: str, address: dict[str, Any], timeout_s: float) -> None:
        self._host, self._address, self._timeout_s = host, address, timeout_s
        self._route = _route(httpx.URL(address["url"]), host) if "url" in address else None
        self._server = f"The MCP server {label}"
        self._connections: list[MCPConnection] = []

    def doubt(self) -> None:
        """A caller gave up waiting, so the server must show that it lives before it is used again."""
        for connection in self._connections[-1:]:
            connection.is_doubted = True

    async def tools(self, again: bool = True) -> list[types.Tool]:
        connection = await self._connected()
        try:
            with anyio.fail_after(self._timeout_s):
                return await connection.tools()
        except TimeoutError:
            if not (again and connection.has_listed):  # one that did list them before has hung since
                connection.retire()
                raise PluginError(f"{self._server} did not list its tools in time. Raise connect_timeout_ms.") from None
        except Exception as error:
            is_lost = _never_ran(error) or (isinstance(error, MCPError) and error.code == types.CONNECTION_CLOSED)
            if not (again and is_lost):
                raise PluginError(f"{self._server} did not list its tools: {connection.explain(error)}.") from None
        connection.retire()
        return await self.tools(again=False)

    async def call(self, name: str, params: dict[str, Any], report: ProgressFnT, again: bool = True) -> Any:
        try:
            connection = await self._connected()
        except PluginError as error:
            raise ToolError(f"This call did not run. {error}", outcome="failed") from None
        try:
            result = await connection.call(name, params, report)
        except Exception as error:
            fault = connection.explain(error)
            if _is_refusal(error):
                raise ToolError(f"{self._server} refused this call: {fault}", outcome="failed") from None
            if not _never_ran(error):
                raise ToolError(f"{self._server} gave no result ({fault}). {CAUTION}", outcome="unknown") from None
            if not again:
                text = f"This call did not run. {self._server} did not take it: {fault}."
                raise ToolError(text, outcome="failed") from None
            connection.retire()
            return await self.call(name, params, report, again=False)
        return tool_result(result)

    async def aclose(self) -> None:
        for connection in self._connections:
            connection.cut()
        for connection in self._connections:
            await connection.closed.wait()

    async def _connected(self) -> MCPConnection:
        if self._connections:
            await self._connections[-1].retire_if_hung()
        if not self._connections or self._connections[-1].is_retired:
            self._connections = [each for each in self._connections if not each.closed.is_set()]
            self._connections.append(MCPConnection(self._address, self._route, self._timeout_s))
            with anyio.CancelScope(shield=True):  # a portal takes tasks only from other threads
                await anyio.to_thread.run_sync(self._host.portal.start_task_soon, self._connections[-1].own)
        connection = self._connections[-1]
        await connection.settled.wait()
        if connection.fault:
            check = '"url" and "headers"' if "url" in self._address else '"command", "args", "cwd" and its stderr'
            raise PluginError(f"{self._server} could not be reached: {connection.fault}. Check {check}.")
        return connection


def _route(url: httpx.URL, host: Host) -> Route:
    route = Route.to(url, host.env, host.folder)
    return route._replace(proxy=None) if is_loopback(url.host) else route


def _is_refusal(error: Exception) -> bool:
    if isinstance(error, HTTPFailure):
        return error.is_turned_away
    return isinstance(error, MCPError) and error.code in REFUSALS


def _never_ran(error: Exception) -> bool:
    """Whether the request was turned away or never left, which alone makes sending it again safe."""
    cause = error.__cause__
    # A failed GET is an attempt to hear the rest of a call that the server had already taken.
    is_unsent = isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout) and cause.request.method == "POST"
    return is_unsent or isinstance(error, SessionNotFoundError)
