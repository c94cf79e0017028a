"""Reads a run's records as any process writes them."""

from collections.abc import Callable
from functools import partial

import anyio

from openagents.concurrency.threads import call_store, loop_caller
from openagents.errors import SessionError
from openagents.journal.feed import Feed
from openagents.journal.reader import KINDS, RunLog, parse
from openagents.journal.records import Amendment, Begin, End, Entry
from openagents.journal.store import SessionStore, StoreWrapper
from openagents.records import Record

POLL_S = 0.1
WATCHED_POLL_S = 60  # a store that can be watched is asked only in case it lost its connection


def no_such_run(session_id: str, run_id: str) -> SessionError:
    return SessionError(f"Session {session_id!r} has no run {run_id!r}. Was it deleted?")


class Tail:
    """A run's entries as they are written. It is `settled` once the run has ended, or no process holds it.

    With `skips_past`, it begins at the run's latest entry. With a `nonce`, it follows no other run of that id.
    """

    def __init__(
        self,
        store: SessionStore,
        session_id: str,
        run_id: str,
        feed: Feed | None = None,
        *,
        skips_past: bool = False,
        nonce: str | None = None,
    ) -> None:
        self.store = StoreWrapper(store)
        self.session_id = session_id
        self.run_id = run_id
        self.feed = feed
        self._skips_past = skips_past
        self._nonce = nonce
        self._newest: Record | None = None
        self.last: Entry | None = None
        self.is_settled = False
        self._changed = anyio.Event()
        self._call_soon = loop_caller()
        self._unwatch: Callable[[], None] | None = None

    def __enter__(self) -> "Tail":
        self._unwatch = self.store.watch(self.session_id, self.wake)
        if self.feed:
            self.feed.watchers.add(self.wake)
        return self

    def __exit__(self, *_: object) -> None:
        if self.feed:
            self.feed.watchers.discard(self.wake)
        if self._unwatch:
            self._unwatch()

    def wake(self) -> None:
        self._call_soon(lambda: self._changed.set())

    async def wait(self) -> None:
        with anyio.move_on_after(WATCHED_POLL_S if self._unwatch else POLL_S):
            await self._changed.wait()
        self._changed = anyio.Event()

    async def settle(self) -> None:
        await self.read()
        while not self.is_settled:
            await self.wait()
            await self.read()

    async def read(self) -> list[Entry]:
        await anyio.lowlevel.checkpoint_if_cancelled()  # not after the read, whose entries would be lost
        return await call_store(self.store, self._read)

    async def check(self) -> None:
        """Raise if the run is gone, without reading it."""
        read = partial(self.store.read, self.session_id, run_id=self.run_id, kind=Begin.kind)
        begins = await call_store(self.store, read)
        if not (begins and self._has_nonce(begins[0])):
            raise no_such_run(self.session_id, self.run_id)

    def _read(self) -> list[Entry]:
        # The lease is looked at first: whoever has let go has written all that it will.
        is_held = bool(self.feed and not self.feed.is_over) or self.store.is_held(self.session_id)
        if self._newest:
            # The newest is read again, to show that the session has not been deleted and begun anew.
            later = self.store.read_after(self.session_id, self._newest.position - 1)
            again = [record for record in later if record.run_id == self.run_id]
            is_same_run = again[:1] == [self._newest]
            records = again[1:]
        else:
            records = self._first_records()
            is_same_run = bool(records) and self._has_nonce(records[0])
        if not is_same_run:
            raise no_such_run(self.session_id, self.run_id)
        if records and records[0].kind == Begin.kind:
            entries = RunLog(records).entries  # which fills in what older formats leave unsaid
        else:
            entries = [parse(record, Entry) for record in records]
        if records:
            self._newest = records[-1]
            self.last = next((entry for entry in reversed(entries) if not isinstance(entry, Amendment)), self.last)
        self.is_settled = isinstance(self.last, End) or not is_held
        return entries

    def _has_nonce(self, first: Record) -> bool:
        if self._nonce is None:
            return True
        begins = [first]
        if first.kind != Begin.kind:
            begins = self.store.read(self.session_id, run_id=self.run_id, kind=Begin.kind)
        return any(parse(record, Begin).nonce == self._nonce for record in begins)

    def _first_records(self) -> list[Record]:
        if not self._skips_past:
            return self.store.read(self.session_id, run_id=self.run_id)
        if (last := self.store.last(self.session_id)) and last.run_id == self.run_id:
            is_amendment = issubclass(KINDS.get(last.kind, Entry), Amendment)
            return self.store.read(self.session_id, run_id=self.run_id) if is_amendment else [last]
        return self.store.read(self.session_id, run_id=self.run_id, kind=End.kind)
