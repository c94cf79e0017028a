"""Runs agents on the experiment's store, so that their own get none of its sessions."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from itertools import count
from typing import Any

import anyio

from openagents import Runtime
from openagents.evals.conversation import Conversation
from openagents.evals.playback import Playback
from openagents.evals.variants import Subject
from openagents.toolkit import Comparer, call_without_blocking


async def close(owned: Any) -> None:
    with anyio.CancelScope(shield=True):
        await call_without_blocking(owned.aclose)


async def current_session(key: str, is_current: Callable[[str], Awaitable[bool]]) -> str:
    """Outdated sessions are kept, so that taking an edit back costs nothing."""
    editions = count()
    while not await is_current(session_id := f"{key}-{next(editions)}"):
        pass
    return session_id


class Clones:
    """They last until `closing` ends. Unless it `is_stored`, the store holds no earlier experiment."""

    def __init__(self, store: Any, is_stored: bool, closing: AsyncExitStack) -> None:
        self._store = store
        self._is_stored = is_stored
        self._closing = closing
        self._runtimes: dict[tuple[Runtime, bool], Runtime] = {}
        self._comparers: dict[tuple[Runtime, bool], Comparer] = {}

    def open(
        self, subject: Subject, session_id: str, metadata: Mapping[str, str], playback: Playback | None = None
    ) -> Conversation:
        clone = self._clone(subject.runtime, side_effects=playback is None)
        return Conversation(Subject(clone, subject.agent_id), session_id, metadata, playback, self._is_stored)

    async def is_current(self, subject: Subject, session_id: str, side_effects: bool = True) -> bool:
        """Whether the session is new, or has only requests that the agent would send today."""
        records = await call_without_blocking(self._store.read, session_id) if self._is_stored else []
        return not records or await self._comparer(subject.runtime, side_effects).is_current(session_id, records)

    def _clone(self, runtime: Runtime, side_effects: bool) -> Runtime:
        if (runtime, side_effects) not in self._runtimes:
            clone = runtime.clone(self._store, side_effects=side_effects)
            self._closing.push_async_callback(close, clone)
            self._runtimes[runtime, side_effects] = clone
        return self._runtimes[runtime, side_effects]

    def _comparer(self, runtime: Runtime, side_effects: bool) -> Comparer:
        if (runtime, side_effects) not in self._comparers:
            comparer = Comparer(runtime, side_effects)
            self._closing.push_async_callback(close, comparer.runtime)
            self._comparers[runtime, side_effects] = comparer
        return self._comparers[runtime, side_effects]
