"""Writes one session's journal, under its lease."""

import logging
import os
import threading
import time
from operator import attrgetter
from typing import Any

import anyio

from openagents.concurrency.threads import call_store
from openagents.errors import StoreError
from openagents.protocols import SessionStore
from openagents.records import Record, encode_record

# After these, something happens that cannot be taken back, so they must survive a power cut.
DURABLE = {"start", "pending", "decision", "end"}
KIND = attrgetter("kind")


class Journal:
    """`add` fixes a record's place at once and `flush` stores it, so no cancellation can split the two.

    Without a session id, records stay in `records` alone.
    """

    def __init__(self, store: SessionStore, session_id: str | None) -> None:
        self.store, self.session_id = store, session_id
        self.records: list[Record] = []
        self.turn, self.run_id = 0, ""
        self._owner = os.urandom(12).hex()
        self._position = 0
        self._unstored: list[Record] = []
        self._lock = threading.Lock()
        self._closed = False
        self._blocking = getattr(store, "blocking", True)
        self._in_order: anyio.Lock | None = None

    async def open(self) -> Record | None:
        """Wait for the lease, and return the session's last record."""
        if (session_id := self.session_id) is None:
            return None

        def acquire() -> tuple[bool, Record | None]:
            with self._lock:
                if self._closed or not self.store.acquire(session_id, self._owner):
                    return False, None
                return True, self.store.last(session_id)

        delay = 0.002
        while not (outcome := await call_store(self.store, acquire))[0]:
            await anyio.sleep(delay := min(delay * 1.5, 0.05))
        if last := outcome[1]:
            self._position = last.position + 1
        return last

    async def read(self, **filters: Any) -> list[Record]:
        if (session_id := self.session_id) is None:
            return []
        return await call_store(self.store, lambda: self.store.read(session_id, **filters))

    def point_at(self, turn: int, run_id: str, earlier: list[Record]) -> None:
        self.turn, self.run_id, self.records = turn, run_id, earlier

    def add(self, kind: str, data: dict[str, Any]) -> None:
        if self.records and self.records[-1].kind == "end":
            return  # from a task that outlived its pattern
        data["at"] = int(time.time() * 1e4) / 1e4
        record = Record(self._position, self.turn, self.run_id, kind, encode_record(data))
        self._position += 1
        self.records.append(record)
        self._unstored.append(record)

    async def flush(self) -> None:
        """Callers return in the order of their records, which is the order in which a replay serves them."""
        if self.session_id is None or not self._blocking:
            return self._store()
        self._in_order = self._in_order or anyio.Lock(fast_acquire=True)
        with anyio.CancelScope(shield=True):
            async with self._in_order:
                if self._unstored:
                    await call_store(self.store, self._store)

    def _store(self) -> None:
        with self._lock:
            if self.session_id is not None and (batch := self._unstored[:]):
                self.store.append(self.session_id, self._owner, batch, not DURABLE.isdisjoint(map(KIND, batch)))
                del self._unstored[: len(batch)]

    async def delete(self) -> None:
        await call_store(self.store, lambda: self.store.delete(self.session_id or "", self._owner))

    async def close(self) -> None:
        """Store what is left and give up the lease."""
        if self.session_id is not None:
            try:
                await call_store(self.store, self._close)
            except BaseException:  # asyncio's own cancellation passes through shields
                threading.Thread(target=self._close).start()
                raise

    def _close(self) -> None:
        for step in (self._store, self._release):
            try:
                step()
            except StoreError as error:  # the caller is already getting the run's own outcome
                logging.getLogger("openagents").info("Closing session %r: %s", self.session_id, error)

    def _release(self) -> None:
        with self._lock:
            self._closed = True
            self.store.release(self.session_id or "", self._owner)
