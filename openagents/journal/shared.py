"""State that all the processes of a store share, apart from any session.

It is the newest record of a journal of its own, so any store can keep it. A store cannot drop old records alone, so a
journal that has grown is deleted and begun again. A spare journal holds the state meanwhile.
"""

import json
import os
import random
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import anyio

from openagents.concurrency.forks import PerProcess
from openagents.concurrency.threads import Signal, call_store
from openagents.errors import StoreError
from openagents.journal.encoding import encode
from openagents.journal.reader import parse
from openagents.journal.records import FORMAT, StateVersion
from openagents.journal.store import RESERVED_PREFIX, SessionStore, StoreWrapper
from openagents.journal.values import digest
from openagents.records import Record

T = TypeVar("T")
MAX_VERSIONS = 64
SPARE = "~spare"
PATIENCE_S = 60
"""Seconds that a change of shared state waits for another process's, before it raises `StoreError`."""


class StateChange(NamedTuple):
    apply: Callable[[dict[str, Any]], Any]
    outcome: Future[Any]
    durable: bool
    erase_past: bool


class SharedState:
    """A JSON object that a store keeps under `name` and `key`, for all its processes. Nothing done to a session
    changes it. Each change writes it whole, so keep it small, and give each tenant a `key` of its own.
    """

    def __init__(self, store: SessionStore, name: str, key: str = "") -> None:
        self.store = store
        self._name = name
        self._key = key
        self._id = _prefix(name) + digest(key, 32)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SharedState) and other.store is self.store and other._id == self._id

    def __hash__(self) -> int:
        return hash(self._id)

    @classmethod
    async def all(cls, store: SessionStore, name: str) -> dict[str, dict[str, Any]]:
        """By key, every state of that name. It looks through all the ids in the store."""

        def read() -> dict[str, dict[str, Any]]:
            prefix = _prefix(name)
            ids = {each.removesuffix(SPARE) for each in store.sessions() if each.startswith(prefix)}
            newest = filter(None, (store.last(each) or store.last(each + SPARE) for each in ids))
            return {
                version.name_and_key[1]: version.value for version in (parse(each, StateVersion) for each in newest)
            }

        return await call_store(store, read)

    async def read(self) -> dict[str, Any]:
        """A copy of it, which at first is empty."""
        return await call_store(self.store, lambda: self._value(self.store.last(self._id)))

    async def update(
        self, change: Callable[[dict[str, Any]], T], *, durable: bool = True, erase_past: bool = False
    ) -> T:
        """Have `change` edit it in place while nobody else can, and return its result once that is stored.

        `change` must be quick, and may be called in another thread. If it raises, nothing changes. A cancellation waits
        for the write.

        Args:
            durable: False does not wait for the disk, so a power cut may lose the change.
            erase_past: True also removes its earlier values from the store.
        """
        wanted = StateChange(change, Future(), durable, erase_past)
        if getattr(self.store, "blocking", True):
            done = Signal()
            wanted.outcome.add_done_callback(lambda _: done.set())
            _queues.add(self, wanted)
            with anyio.CancelScope(shield=True):
                await done.wait()
        else:
            self._write([wanted])
        result: T = wanted.outcome.result()
        return result

    @asynccontextmanager
    async def presence(self) -> AsyncIterator[str]:
        """Gives a token that `is_present` until the block ends, or its process dies. Put it on what you reserve."""
        token = os.urandom(8).hex()
        lease = _presence_id(token), token
        try:
            while not await call_store(self.store, partial(self.store.acquire, *lease)):
                await anyio.sleep(0.01)  # a store that is locked refuses even a lease that is free
            yield token
        finally:
            with suppress(StoreError):  # it lapses, then
                await call_store(self.store, partial(self.store.release, *lease))

    async def is_present(self, token: str) -> bool:
        """Whether the `presence` that gave this token still lasts, in any process."""

        def look() -> bool:
            if StoreWrapper(self.store).is_held(lease_id):
                return True
            with suppress(StoreError):  # a dead owner's lease stays in the store until somebody has taken it
                SessionStore.is_held(self.store, lease_id)
            return False

        lease_id = _presence_id(token)
        return await call_store(self.store, look)

    def _value(self, last: Record | None) -> dict[str, Any]:
        newest = last or self.store.last(self._id + SPARE)
        return parse(newest, StateVersion).value if newest else {}

    def _write(self, changes: list[StateChange]) -> None:
        outcomes: list[Callable[[], None]] = []
        try:
            with self._holding(self._id) as owner:
                last = self.store.last(self._id)
                text = before = json.dumps(self._value(last))
                for apply, outcome, *_ in changes:
                    try:
                        result = apply(value := json.loads(text))
                        text = json.dumps(value, allow_nan=False)
                    except Exception as error:
                        outcomes.append(partial(outcome.set_exception, error))
                    else:
                        outcomes.append(partial(outcome.set_result, result))
                if text != before:
                    last = self._append(owner, last, json.loads(text), any(change.durable for change in changes))
                if last and any(change.erase_past for change in changes):
                    self._begin_again(owner, last, last)
        except BaseException as error:
            outcomes = [partial(change.outcome.set_exception, error) for change in changes]
        for tell in outcomes:
            tell()

    def _append(self, owner: str, last: Record | None, value: dict[str, Any], durable: bool) -> Record:
        version = StateVersion(
            at=round(time.time(), 4), format=FORMAT, name_and_key=[self._name, self._key], value=value
        )
        record = Record(last.position + 1 if last else 0, 0, StateVersion.kind, StateVersion.kind, encode(version))
        if last and record.position >= MAX_VERSIONS:
            self._begin_again(owner, last, record)
        else:
            self.store.append(self._id, owner, [record], durable)
        return record

    def _begin_again(self, owner: str, last: Record, first: Record) -> None:
        spare_id = self._id + SPARE
        with self._holding(spare_id) as spare_owner:
            self.store.delete(spare_id, spare_owner)
            self.store.append(spare_id, spare_owner, [last._replace(position=0)], True)
        self.store.delete(self._id, owner)
        self.store.append(self._id, owner, [first._replace(position=0)], True)

    @contextmanager
    def _holding(self, journal_id: str) -> Iterator[str]:
        owner = os.urandom(12).hex()
        deadline = time.monotonic() + PATIENCE_S
        delay = 0.001
        while not self.store.acquire(journal_id, owner):
            if time.monotonic() > deadline:
                raise StoreError(
                    f'Another process has held the state "{self._name}" for {PATIENCE_S} s. End that process.'
                )
            time.sleep(random.uniform(0, delay))
            delay = min(delay * 2, 0.02)
        try:
            yield owner
        finally:
            with suppress(StoreError):  # what was written stands, and the lease lapses
                self.store.release(journal_id, owner)


class Queues(PerProcess):
    """The changes that wait for each state. One thread writes all of them at once, for as long as there are any."""

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[SharedState, list[StateChange]] = {}

    def add(self, state: SharedState, change: StateChange) -> None:
        with self._lock:
            if state not in self._waiting:
                threading.Thread(target=self._work, args=(state,), name="openagents-shared", daemon=True).start()
            self._waiting.setdefault(state, []).append(change)

    def _work(self, state: SharedState) -> None:
        while changes := self._take(state):
            state._write(changes)

    def _take(self, state: SharedState) -> list[StateChange]:
        with self._lock:
            if changes := self._waiting.pop(state):
                self._waiting[state] = []
            return changes


_queues = Queues()


def _prefix(name: str) -> str:
    return f"{RESERVED_PREFIX}shared~{digest(name, 12)}~"


def _presence_id(token: str) -> str:
    return f"{RESERVED_PREFIX}presence~{token}"
