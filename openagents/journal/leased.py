"""The lease on a session, and the way of its new records to the store."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple, Self

import anyio
from anyio.abc import AsyncBackend
from anyio.lowlevel import RunVar, current_token

from openagents.concurrency.bus import EventBus
from openagents.concurrency.threads import call_store, loop_caller
from openagents.errors import StoreError
from openagents.journal.announcer import Announcer
from openagents.journal.reader import KINDS
from openagents.journal.records import Entry
from openagents.journal.store import SessionStore, own_method
from openagents.records import Record

DURABLE_KINDS = frozenset(name for name, kind in KINDS.items() if kind.durable)
_kind_of = attrgetter("kind")


class _Loop(NamedTuple):
    """What a write needs of its event loop. A store wakes a loop once for all who give it the same `call_soon`."""

    backend: type[AsyncBackend]
    call_soon: Callable[[Callable[[], object]], bool]


_loops = RunVar[_Loop]("loop")


def _is_durable(batch: Sequence[Record]) -> bool:
    return not DURABLE_KINDS.isdisjoint(map(_kind_of, batch))


def _submitter(store: SessionStore) -> Callable[..., Future[Any]] | None:
    """The store's `submit`, unless it would go round a wrapper, or round a method that a subclass has replaced."""
    submit = getattr(store, "submit", None)
    if getattr(submit, "__self__", None) is not store:
        return None
    home = next((vars(kind) for kind in type(store).__mro__ if "submit" in vars(kind)), dict[str, Any]())
    methods = ("acquire", "release", "append")
    return submit if all(getattr(getattr(store, name), "__func__", 0) is home.get(name) for name in methods) else None


def _never_at_once(*_: object) -> None:
    raise BlockingIOError


class LeasedJournal:
    """The half of a `Journal` that talks to the store's writing side."""

    def __init__(self, store: SessionStore, session_id: str | None, bus: EventBus, *, waits: bool) -> None:
        self.events = Announcer(bus)
        self.store = store
        self.session_id = session_id
        self.is_held = False
        self.last: Record | None = None
        self.entries: list[Entry] = []
        self._waits = waits
        self._owner = os.urandom(12).hex()
        self._unstored: list[Record] = []
        self._lock = threading.Lock()
        self._closed = False
        self._in_order: anyio.Lock | None = None
        self._flushes = 0  # those under way
        self._is_blocking = getattr(store, "blocking", True)
        self._submit = _submitter(store) if self._is_blocking else None
        self._at_once = (self._submit and own_method(store, "at_once")) or _never_at_once
        self._submitted: tuple[Future[Any], int] | None = None  # the call in flight, and how many records it has

    async def __aenter__(self) -> Self:
        try:
            await self.acquire()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, kind: object = None, error: BaseException | None = None, trace: object = None) -> None:
        try:
            if self.session_id is not None:
                await (self._submit_close() if self._submit else call_store(self.store, self._close))
        except BaseException:  # asyncio's own cancellation passes through shields
            self._submit = None
            threading.Thread(target=self._close).start()
            raise
        finally:
            self._announce()
            self.events.finish(error)

    async def acquire(self) -> None:
        """Wait for the lease."""

        def try_once() -> bool:
            with self._lock:
                if is_held := not self._closed and self.store.acquire(self.session_id or "", self._owner):
                    self.last = self.store.last(self.session_id or "") or self.last
                return is_held

        async def submit_once() -> bool:
            is_held, last = await self._change_lease("acquire")
            if isinstance(last, StoreError):
                raise last
            self.last = last or self.last
            return bool(is_held)

        delay = 0.002
        while self.session_id is not None:
            is_submitted = self._submit and not self._closed
            self.is_held = await (submit_once() if is_submitted else call_store(self.store, try_once))
            if self.is_held or not self._waits:
                return
            await anyio.sleep(delay := min(delay * 1.5, 0.05))

    @cached_property
    def _loop(self) -> _Loop:
        if (loop := _loops.get(None)) is None:
            _loops.set(loop := _Loop(current_token().backend_class, loop_caller()))
        return loop

    async def _change_lease(self, method: str) -> Any:
        with suppress(BlockingIOError):
            return self._at_once(method, self.session_id, self._owner)
        with anyio.CancelScope(shield=True):
            return await self._through_writer(method)

    async def _through_writer(self, method: str, batch: Sequence[Record] = ()) -> Any:
        """Wait for the store's own writer, which takes no thread of ours. Call it in a shielded scope."""
        assert self._submit
        done = self._loop.backend.create_event()
        wake = self._loop.call_soon, done.set
        future = self._submit(method, self.session_id, self._owner, batch, _is_durable(batch), wake=wake)
        self._submitted = future, len(batch)
        try:
            await done.wait()
        except BaseException:  # asyncio's own cancellation passes through shields. Threads see to the rest.
            self._submit = None
            raise
        if self._submit is not None:
            self._settle()
        return future.result()

    def _settle(self) -> None:
        """Wait for the call in flight, and forget the records that it stored."""
        if self._submitted:
            (future, count) = self._submitted
            self._submitted = None
            if future.exception() is None:
                del self._unstored[:count]

    async def _submit_close(self) -> None:
        with self._closing():
            await self.flush()
        self._closed = True
        with self._closing():
            await (self._change_lease("release") if self._submit else call_store(self.store, self._release))

    def _close(self) -> None:
        for step in (self._store, self._release):
            with self._closing():
                step()

    @contextmanager
    def _closing(self) -> Iterator[None]:
        try:
            yield
        except StoreError as error:  # the caller is already getting the run's own outcome
            logging.getLogger("openagents").info("Closing session %r: %s", self.session_id, error)

    def _release(self) -> None:
        with self._lock:
            self._closed = True
            self.store.release(self.session_id or "", self._owner)

    async def flush(self) -> None:
        """Callers return in the order of their records, which is the order in which a replay serves them."""
        if self.session_id is None or not self._is_blocking:
            self._store()
        elif self._flushes or (self._unstored and not self._store_at_once()):
            await self._store_in_turn()
        self._announce()

    def defer_flush(self) -> bool:
        """Leave the newest record to the next flush, to save a commit. False if it has to be flushed as usual."""
        can_wait = self._is_blocking and self.session_id is not None and len(self._unstored) == 1 and not self._flushes
        if can_wait:
            self.events.hold_back()
        return can_wait

    def _store_at_once(self) -> bool:
        if not self._submit or _is_durable(self._unstored):
            return False
        try:
            self._at_once("append", self.session_id, self._owner, self._unstored)
        except BlockingIOError:
            return False
        except (KeyboardInterrupt, SystemExit):  # a signal that comes during the commit is handled just after it
            with suppress(StoreError):
                if self.store.last(self.session_id or "") == self._unstored[-1]:
                    self._unstored = []
            raise
        self._unstored = []
        return True

    async def _store_in_turn(self) -> None:
        self._in_order = self._in_order or anyio.Lock(fast_acquire=True)
        self._flushes += 1
        try:
            with self._loop.backend.create_cancel_scope(shield=True):
                async with self._in_order:
                    if self._unstored and self._submit:
                        await self._through_writer("append", self._unstored[:])
                    elif self._unstored:
                        await call_store(self.store, self._store)
        finally:
            self._flushes -= 1

    def _announce(self) -> None:
        unstored = 0 if self.session_id is None else len(self._unstored)
        self.events.announce(len(self.entries) - unstored)

    def _store(self) -> None:
        with self._lock:
            if self._submitted:
                self._settle()
            if self.session_id is not None and (batch := self._unstored[:]):
                self.store.append(self.session_id, self._owner, batch, _is_durable(batch))
                del self._unstored[: len(batch)]

    async def keep_as(self, session_id: str) -> None:
        """Store the run so far: in a new session of this id, if it has none."""
        if self.session_id is None:
            self._in_order = self._in_order or anyio.Lock(fast_acquire=True)
            self._in_order.acquire_nowait()  # or another task would store its records before the lease is taken
            self._flushes += 1
            try:
                self.session_id = session_id
                self.events.name_session(session_id)
                with anyio.CancelScope(shield=True):
                    await self.acquire()
            finally:
                self._flushes -= 1
                self._in_order.release()
        await self.flush()

    def copy(self, records: list[Record]) -> None:
        """Start an empty session with another's first records. The next flush stores them."""
        self._unstored += records
        self.last = records[-1] if records else None
