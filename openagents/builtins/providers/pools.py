"""Connections, kept between requests for the event loop that opened them.

An httpx pool rescans all its connections for every request, so each request in flight has a pool to itself.
"""

import ssl
import time
from collections.abc import AsyncGenerator, Iterable, Mapping
from functools import cache
from typing import NamedTuple
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import anyio
import httpx

IDLE_S = 30


class Route(NamedTuple):
    """How a server is reached. Requests with the same route share connections."""

    scheme: str
    server: bytes
    proxy: str | None
    ca_file: str | None
    ca_folder: str | None

    @classmethod
    def to(cls, url: httpx.URL, env: Mapping[str, str]) -> "Route":
        def variable(name: str) -> str:
            return env.get(f"{name}_proxy", env.get(f"{name.upper()}_PROXY", "")).strip()

        proxy, exempt = variable(url.scheme) or variable("all"), variable("no")
        if "*" in exempt.replace(" ", "").split(",") or any(
            proxy_bypass_environment(name, {"no": exempt}) for name in (url.host, url.netloc.decode())
        ):
            proxy = ""
        address = proxy if "://" in proxy else proxy and f"http://{proxy}"
        return cls(url.scheme, url.netloc, address or None, env.get("SSL_CERT_FILE"), env.get("SSL_CERT_DIR"))

    def new_pool(self) -> httpx.AsyncHTTPTransport:
        proxy = None
        if self.proxy:
            trust = _trusting(self.ca_file, self.ca_folder) if self.proxy.startswith("https:") else None
            proxy = httpx.Proxy(self.proxy, ssl_context=trust)
        verify = _trusting(self.ca_file, self.ca_folder) if self.scheme == "https" else _trusting_nobody()
        return httpx.AsyncHTTPTransport(verify, proxy=proxy, limits=httpx.Limits(keepalive_expiry=IDLE_S))


@cache
def _trusting(ca_file: str | None, ca_folder: str | None) -> ssl.SSLContext:
    if ca_file:
        return ssl.create_default_context(cafile=ca_file)
    return ssl.create_default_context(capath=ca_folder) if ca_folder else httpx.create_ssl_context(trust_env=False)


@cache
def _trusting_nobody() -> ssl.SSLContext:
    """httpx wants a context even for plain HTTP, and loading certificates costs as much as twenty requests."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class Shelf:
    """One loop's idle pools, each with the time when it was last used."""

    def __init__(self, loop: object) -> None:
        self._idle: dict[Route, list[tuple[float, httpx.AsyncBaseTransport]]] = {}
        self._swept = time.monotonic()
        self.keeper = self._until_the_end_of(loop)

    async def take(self, route: Route) -> httpx.AsyncBaseTransport:
        if (now := time.monotonic()) > self._swept + IDLE_S:
            self._swept = now
            await self.release([*self._idle], used_before=now - IDLE_S)
        idle = self._idle.get(route)
        return idle.pop()[1] if idle else route.new_pool()

    def put(self, route: Route, pool: httpx.AsyncBaseTransport) -> None:
        self._idle.setdefault(route, []).append((time.monotonic(), pool))

    async def release(self, routes: Iterable[Route], used_before: float = float("inf")) -> None:
        closing = []
        for route in routes:
            idle = self._idle.pop(route, [])
            closing += [pool for used, pool in idle if used < used_before]
            if kept := [(used, pool) for used, pool in idle if used >= used_before]:
                self._idle[route] = kept
        with anyio.CancelScope(shield=True):
            for pool in closing:
                await pool.aclose()

    async def _until_the_end_of(self, loop: object) -> AsyncGenerator[None, None]:
        # asyncio and trio close suspended generators as they finish: the only notice that a loop gives.
        try:
            yield
        finally:
            _shelves.pop(loop, None)
            await self.release([*self._idle])


_shelves: dict[object, Shelf] = {}


async def current_shelf() -> Shelf:
    loop = anyio.lowlevel.current_token().native_token
    if (shelf := _shelves.get(loop)) is None:
        for other in [*_shelves]:
            if hasattr(other, "is_closed") and other.is_closed():  # closed by hand, without that notice
                _shelves.pop(other, None)
        shelf = _shelves[loop] = Shelf(loop)
        await anext(shelf.keeper)
    return shelf
