"""What has been read of a run, which all its tails on one event loop share."""

import threading
from collections.abc import Hashable
from typing import NamedTuple
from weakref import WeakValueDictionary

import anyio
from anyio.lowlevel import RunVar

from openagents.concurrency.threads import call_store
from openagents.errors import SessionError
from openagents.journal.feed import Feed
from openagents.journal.reader import KINDS, RunLog, parse
from openagents.journal.records import Amendment, Begin, End, Entry
from openagents.journal.records.places import fill_in
from openagents.journal.store import StoreWrapper
from openagents.records import Record

_copies: RunVar[WeakValueDictionary[Hashable, "RunCopy"]] = RunVar("run copies")


def no_such_run(session_id: str, run_id: str) -> SessionError:
    return SessionError(f"Session {session_id!r} has no run {run_id!r}. Was it deleted?")


class ReadSoFar(NamedTuple):
    """How a read found the run: how many entries it had, and the last that is no amendment."""

    length: int = 0
    last: Entry | None = None
    is_settled: bool = False


class RunCopy:
    """`entries` only grows. The arguments are a tail's."""

    def __init__(
        self, store: StoreWrapper, session_id: str, run_id: str, feed: Feed | None, skips_past: bool, nonce: str | None
    ) -> None:
        self.entries: list[Entry] = []
        self._store = store
        self._session_id = session_id
        self._run_id = run_id
        self._feed = feed
        self._skips_past = skips_past
        self._nonce = nonce
        self._newest: Record | None = None
        self._progress = ReadSoFar()
        self._reads_begun = 0
        self._latest_read = 0  # the number of the one that gave `_progress`
        self._turn = anyio.Lock(fast_acquire=True)
        self._reading = threading.Lock()  # asyncio's own cancellation gives the turn up while the thread goes on

    def shared(self) -> "RunCopy":
        """An equal one that is in use, or else this. Only a nonce says that two are of the same run."""
        if self._skips_past or not self._nonce:
            return self
        if (copies := _copies.get(None)) is None:
            _copies.set(copies := WeakValueDictionary())
        key = id(self._store.inner), self._session_id, self._run_id, self._nonce, id(self._feed)
        return copies.setdefault(key, self)

    async def refresh(self) -> ReadSoFar:
        """One read serves all who asked before it began."""
        too_old = self._reads_begun
        async with self._turn:
            if self._latest_read <= too_old:
                await call_store(self._store, self._read_in_turn)
            return self._progress

    def _read_in_turn(self) -> None:
        with self._reading:
            self._reads_begun += 1
            self._progress = self._read()
            self._latest_read = self._reads_begun

    def _read(self) -> ReadSoFar:
        # The lease is looked at first: whoever has let go has written all that it will.
        is_held = bool(self._feed and not self._feed.is_over) or self._store.is_held(self._session_id)
        if self._newest:
            # The newest is read again, to show that the session has not been deleted and begun anew.
            later = self._store.read_after(self._session_id, self._newest.position - 1)
            again = [record for record in later if record.run_id == self._run_id]
            is_same_run = again[:1] == [self._newest]
            records = again[1:]
        else:
            records = self._first_records()
            is_same_run = bool(records) and self.has_nonce(records[0])
        if not is_same_run:
            raise no_such_run(self._session_id, self._run_id)
        if records and records[0].kind == Begin.kind:
            entries = RunLog(records).entries  # which fills in what older formats leave unsaid
        else:
            entries = [parse(record, Entry) for record in records]
        if records:
            self._newest = records[-1]
        for entry in entries:
            if isinstance(entry, End):
                fill_in(entry.messages, [*self.entries, *entries])
        self.entries += entries
        last = next((entry for entry in reversed(entries) if not isinstance(entry, Amendment)), self._progress.last)
        return ReadSoFar(len(self.entries), last, isinstance(last, End) or not is_held)

    def has_nonce(self, first: Record) -> bool:
        if self._nonce is None:
            return True
        begins = [first]
        if first.kind != Begin.kind:
            begins = self._store.read(self._session_id, run_id=self._run_id, kind=Begin.kind)
        return any(parse(record, Begin).nonce == self._nonce for record in begins)

    def _first_records(self) -> list[Record]:
        if not self._skips_past:
            return self._store.read(self._session_id, run_id=self._run_id)
        if (last := self._store.last(self._session_id)) and last.run_id == self._run_id:
            is_amendment = issubclass(KINDS.get(last.kind, Entry), Amendment)
            return self._store.read(self._session_id, run_id=self._run_id) if is_amendment else [last]
        return self._store.read(self._session_id, run_id=self._run_id, kind=End.kind)
