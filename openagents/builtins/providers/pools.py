"""Connections, kept between requests for the event loop that opened them.

An httpx pool rescans all its connections for every request, so each request in flight has a pool to itself.
"""

import time
from collections.abc import AsyncGenerator, Iterable

import anyio
import httpx

from openagents.builtins.providers.routes import Route
from openagents.toolkit import reset_after_fork

IDLE_S = 30
"""Seconds for which an idle connection is used again."""


class IdlePools:
    """One loop's idle pools, each with the time when it was last used."""

    def __init__(self, loop: object) -> None:
        self._idle: dict[Route, list[tuple[float, httpx.AsyncBaseTransport]]] = {}
        self._swept = time.monotonic()
        self.closer = self._until_the_end_of(loop)
        reset_after_fork(self, IdlePools._leave_to_the_parent)

    async def take(self, route: Route) -> httpx.AsyncBaseTransport:
        now = time.monotonic()
        idle = self._idle.get(route)
        is_latest_stale = idle and now > idle[-1][0] + IDLE_S
        if is_latest_stale or now > self._swept + IDLE_S:
            self._swept = now
            await self.close([*self._idle], used_before=now - IDLE_S)
        idle = self._idle.get(route)
        return idle.pop()[1] if idle else route.new_pool()

    def put(self, route: Route, pool: httpx.AsyncBaseTransport) -> None:
        self._idle.setdefault(route, []).append((time.monotonic(), pool))

    async def close(self, routes: Iterable[Route], used_before: float = float("inf")) -> None:
        closing = []
        for route in routes:
            idle = self._idle.pop(route, [])
            closing += [pool for used, pool in idle if used < used_before]
            if kept := [(used, pool) for used, pool in idle if used >= used_before]:
                self._idle[route] = kept
        with anyio.CancelScope(shield=True):
            for pool in closing:
                await pool.aclose()

    def _leave_to_the_parent(self) -> None:
        """A forked child must not use its parent's connections. Nor may it free them, which would end their TLS."""
        _inherited.append((self, self._idle))
        self._idle = {}
        _by_loop.clear()

    async def _until_the_end_of(self, loop: object) -> AsyncGenerator[None, None]:
        # asyncio and trio close suspended generators as they finish: the only notice that a loop gives.
        try:
            yield
        finally:
            _by_loop.pop(loop, None)
            await self.close([*self._idle])


_by_loop: dict[object, IdlePools] = {}
_inherited: list[object] = []


async def idle_pools(token: anyio.lowlevel.EventLoopToken) -> IdlePools:
    loop = token.native_token
    if (pools := _by_loop.get(loop)) is None:
        for other in [*_by_loop]:
            if hasattr(other, "is_closed") and other.is_closed():  # closed by hand, without that notice
                _by_loop.pop(other, None)
        pools = _by_loop[loop] = IdlePools(loop)
        await anext(pools.closer)
    return pools
