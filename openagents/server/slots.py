"""Counts the runs of a server against its limit."""

from collections.abc import AsyncIterator, MutableMapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Protocol

import anyio

from openagents import Runtime
from openagents.server.errors import HTTPError

SCOPE_KEY = "openagents.free_slot"
LET_GO_S = 0.05  # a client can learn that a started run has ended just before its task does


class Holder(Protocol):
    write_deadline: float


class Slots:
    """One is taken by each request that waits for a run, and by each started run that this process executes."""

    def __init__(self, runtime: Runtime, limit: int) -> None:
        self._runtime = runtime
        self._limit = limit
        self._requests: set[Holder] = set()

    @asynccontextmanager
    async def take(self, holder: Holder, scope: MutableMapping[str, Any]) -> AsyncIterator[None]:
        if self._runtime.started_runs and self._is_full():
            await anyio.sleep(LET_GO_S)
        if self._is_full():
            now = anyio.current_time()  # some servers shield a write, so one that has timed out may still be here
            self._requests -= {each for each in self._requests if each.write_deadline < now}
        if self._is_full():
            raise HTTPError(429, f"The server is at its limit of {self._limit} runs. Try again later.")
        self._requests.add(holder)
        scope[SCOPE_KEY] = partial(self._requests.discard, holder)
        try:
            yield
        finally:
            self._requests.discard(holder)

    def _is_full(self) -> bool:
        return len(self._requests) + self._runtime.started_runs >= self._limit


def free_slot(scope: MutableMapping[str, Any]) -> None:
    """For a request that only follows a run from now on."""
    if free := scope.get(SCOPE_KEY):
        free()
