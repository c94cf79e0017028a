"""What a session store must do, and the defaults of what it may leave out."""

import inspect
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from openagents.errors import StoreError
from openagents.journal.query import Query
from openagents.journal.said import Said
from openagents.journal.summary import Summary
from openagents.journal.values import digest
from openagents.records import Record, Role, SessionInfo

T = TypeVar("T")
Callback = Callable[[], None]
RESERVED_PREFIX = "~openagents~"  # no caller may name a journal that is no session


def side_journal_id(role: Role, name: str) -> str:
    return f"{RESERVED_PREFIX}{role}~{digest(name, 32)}"


class SessionStore(ABC):
    """Append-only journals with one owner each. Methods are synchronous and thread-safe, and fail with `StoreError`.

    They run in worker threads unless `blocking` is false. The optional ones have defaults that use only the others.

    An id is any string, and may hold a NUL or a lone surrogate. If your database is strict about text, store
    `id.encode(errors="surrogatepass")`.

    The methods from `summaries` on are optional. A store also gets the default if its own raises `NotImplementedError`,
    or if it replaces both `append` and `read` of the store whose index it inherits.

    To let writes share a commit, define `submit(method, session_id, owner, records=(), durable=False, *, wake=None)`.
    It queues a call of "acquire", "release" or "append", and returns a `concurrent.futures.Future` at once. The result
    of "acquire" is a pair: whether the lease was taken, and if so what `last` returns or raises. `wake` is a pair too:
    once the future is done, call its first item with its second. `submit` is used only if the same class defines those
    three methods.

    Such a store may also define `at_once(method, session_id, owner, records=())`, which is tried first for a call that
    is not durable. It runs on the event loop, and returns what the future would hold. If it might have to wait for
    anything, it writes nothing and raises `BlockingIOError`. A subclass with its own `submit` does not inherit it.
    """

    blocking = True
    private_paths: Collection[Path] = ()  # its files, which the builtin tools keep from the model

    @abstractmethod
    def acquire(self, session_id: str, owner: str) -> bool:
        """Take the lease if it is free, without waiting, and keep it alive until `release`."""

    @abstractmethod
    def release(self, session_id: str, owner: str) -> None:
        """Give the lease up, if `owner` still has it."""

    @abstractmethod
    def append(self, session_id: str, owner: str, records: Sequence[Record], durable: bool) -> None:
        """Add all the records or none; if `durable`, they are on disk when this returns.

        Raises `LeaseLost` unless `owner` has the lease and the first position is the next one.
        """

    @abstractmethod
    def read(
        self, session_id: str, *, turns: range | None = None, kind: str | None = None, run_id: str | None = None
    ) -> list[Record]:
        """The records that match every filter given, in order. `turns` and `run_id` must not scan."""

    @abstractmethod
    def last(self, session_id: str) -> Record | None:
        """The newest record."""

    @abstractmethod
    def sessions(self) -> list[str]:
        """The ids of the sessions that have records."""

    @abstractmethod
    def delete(self, session_id: str, owner: str) -> None:
        """Remove the session's records. Raises `LeaseLost` unless `owner` has the lease."""

    def summaries(
        self,
        *,
        session_id: str | None = None,
        status: Collection[str] | None = None,
        where: Mapping[str, str] | None = None,
        limit: int | None = None,
        before: SessionInfo | None = None,
        recoverable: bool = False,
        in_doubt: bool = False,
        background: bool = False,
        due: tuple[float, float] | None = None,
    ) -> list[SessionInfo]:
        """The sessions that match, latest first. By default, every session is read.

        The order is by `updated` and then by id, both descending. To index them, keep a `journal.Summary` for each
        session. Skip a damaged session with a warning, unless it is asked for by its id.

        The store also holds journals for background calls, events, schedules and shared state. `Query.select` leaves
        those out, unless they are asked for.

        Args:
            status: Keeps those with any of these.
            where: Keeps those whose metadata has all of it. The builtin stores look up its first pair, so put the
                rarest first.
            before: The last of the page before.
            recoverable: Keeps the started runs whose `detail` is "crashed" or "shutdown".
            in_doubt: Keeps those with a call in doubt.
            background: Gives the sessions of background calls instead.
            due: Gives instead every journal whose `Summary.due` is within these two times, earliest first. A worker
                asks for that four times a second, so index it.
        """
        query = Query(session_id, status, where, limit, before, recoverable, in_doubt, background, due)
        return read_summaries(self, query, self.sessions() if session_id is None else [session_id])

    def search_summaries(self, terms: Sequence[str], **filters: Any) -> list[SessionInfo]:
        """What `summaries` gives for these filters, among the sessions in which all the `terms` were said.

        By default, the sessions that pass the filters are read until enough are found. To spare that, give a
        `journal.Said` to `Summary.fold`, and keep its rows. Each term must be a substring of one of the session's rows.
        """
        listed = StoreWrapper(self).summaries(**filters | {"limit": None})
        found = (info for info in listed if _read_said(self, info.session_id).has_all(terms))
        return [*islice(found, filters.get("limit"))]

    def scrub(self) -> None:
        """Remove any copies that `delete` has left, as in a file's free space. `erase` calls it once, at its end."""
        return

    def is_held(self, session_id: str) -> bool:
        """Whether a live owner has the lease. By default, this tries to take it."""
        owner = os.urandom(12).hex()
        if not self.acquire(session_id, owner):
            return True
        self.release(session_id, owner)
        return False

    def read_after(self, session_id: str, position: int) -> list[Record]:
        """The records with a greater position. By default, the latest turn is read, and all if that is too little."""
        last = self.last(session_id)
        if last is None or last.position <= position:
            return []
        records = self.read(session_id, turns=range(last.turn, last.turn + 1))
        if not records or records[0].position > position + 1:
            records = self.read(session_id)
        return [record for record in records if record.position > position]

    def send_signal(self, session_id: str, run_id: str, data: str) -> None:
        """Store `data` durably for that run. By default, a run can be signalled only from its own process."""
        raise NotImplementedError("This session store carries no signals.")

    def signals(self, session_id: str, run_id: str) -> list[str]:
        """All that was sent to that run, in order.

        Remove them when the run's `end` record is appended, or its session is deleted.
        """
        return []

    def watch(self, session_id: str, wake: Callback) -> Callback | None:
        """Call `wake` when the session changes, until the result is called. The default, None, has followers poll.

        A change is a record, a signal, a released lease or its owner's death, in any process. Call `wake` within about
        100 ms, from any thread. This runs on the event loop, so it must do no I/O.
        """
        return None

    def watch_signals(self, session_id: str, wake: Callback) -> Callback:
        """Call `wake` when the session gets a signal, until the result is called.

        Every run calls it, so it must cost next to nothing.
        """
        return lambda: None


FILTERS = dict.fromkeys(vars(Query()))


class StoreWrapper(SessionStore):
    """Passes every call on to `inner`, which may be any object that has a store's seven required methods.

    Where `inner` leaves an optional method out, or raises `NotImplementedError` from it, the default answers.
    """

    def __init__(self, inner: Any) -> None:
        self.inner: SessionStore = inner
        self.blocking = getattr(inner, "blocking", True)
        self.private_paths = getattr(inner, "private_paths", ())

    def acquire(self, session_id: str, owner: str) -> bool:
        return self.inner.acquire(session_id, owner)

    def release(self, session_id: str, owner: str) -> None:
        self.inner.release(session_id, owner)

    def append(self, session_id: str, owner: str, records: Sequence[Record], durable: bool) -> None:
        self.inner.append(session_id, owner, records, durable)

    def read(self, session_id: str, **filters: Any) -> list[Record]:
        return self.inner.read(session_id, **filters)

    def last(self, session_id: str) -> Record | None:
        return self.inner.last(session_id)

    def sessions(self) -> list[str]:
        return self.inner.sessions()

    def delete(self, session_id: str, owner: str) -> None:
        self.inner.delete(session_id, owner)

    def summaries(self, **filters: Any) -> list[SessionInfo]:
        return self._own_or(super().summaries, **filters)

    def search_summaries(self, terms: Sequence[str], **filters: Any) -> list[SessionInfo]:
        return self._own_or(super().search_summaries, terms, **filters)

    def scrub(self) -> None:
        self._own_or(super().scrub)

    def is_held(self, session_id: str) -> bool:
        return self._own_or(super().is_held, session_id)

    def read_after(self, session_id: str, position: int) -> list[Record]:
        return self._own_or(super().read_after, session_id, position)

    def send_signal(self, session_id: str, run_id: str, data: str) -> None:
        self._own_or(super().send_signal, session_id, run_id, data)

    def signals(self, session_id: str, run_id: str) -> list[str]:
        return self._own_or(super().signals, session_id, run_id)

    def watch(self, session_id: str, wake: Callback) -> Callback | None:
        return self._own_or(super().watch, session_id, wake)

    def watch_signals(self, session_id: str, wake: Callback) -> Callback:
        return self._own_or(super().watch_signals, session_id, wake)

    def aclose(self) -> object:
        """Returns what is to be awaited, if the inner store closes asynchronously."""
        close = getattr(self.inner, "aclose", None)
        return close() if close else None

    def _own_or(self, default: Callable[..., T], /, *args: Any, **options: Any) -> T:
        if own := own_method(self.inner, default.__name__):
            with suppress(NotImplementedError):
                result: T = own(*args, **options)
                return result
        return default(*args, **options)


def own_method(store: object, name: str) -> Callable[..., Any] | None:
    """The store's optional method, unless it lacks it or the method could give a wrong answer."""
    method: Callable[..., Any] | None = getattr(store, name, None)
    if method and name == "at_once" and _goes_round(method, store, "submit"):
        return None
    if method is None or name not in ("summaries", "search_summaries", "read_after"):
        return method
    # Whatever replaces both of these may store records in another form than the one that it gives back.
    if _goes_round(method, store, "append") and _goes_round(method, store, "read"):
        return None
    return method if name != "summaries" or takes_every_filter(method) else None


def takes_every_filter(summaries: Callable[..., Any]) -> bool:
    """Otherwise its index lacks whatever the missing filter asks about."""
    try:
        inspect.signature(summaries).bind(**FILTERS)
    except TypeError:
        return False
    return True


def _goes_round(method: Callable[..., Any], store: object, name: str) -> bool:
    """Whether a subclass or a wrapper has replaced the method `name` of the class that `method` comes from."""
    if not inspect.ismethod(method):
        return False
    other = getattr(store, name)
    if getattr(other, "__self__", None) is not method.__self__:
        return True
    for kind in type(method.__self__).__mro__:
        if method.__func__ in vars(kind).values():
            return False
        if name in vars(kind):
            return True
    return False


def read_summaries(store: SessionStore, query: Query, session_ids: Iterable[str]) -> list[SessionInfo]:
    """Those of the sessions that match, each folded from all its records."""
    candidates = []
    for session_id in session_ids:
        try:
            summary = Summary().fold(store.read(session_id))
        except StoreError as error:
            if query.session_id is not None:
                raise
            logging.getLogger("openagents").warning("Skipping session %.200r: %s", session_id, error)
            continue
        if summary.position:
            lease_matters = summary.status == "unfinished" or bool(summary.at_risk)
            is_running = lease_matters and store.is_held(session_id)
            candidates.append((session_id, summary, is_running))
    return query.select(candidates)


def _read_said(store: SessionStore, session_id: str) -> Said:
    said = Said()
    try:
        Summary().fold(store.read(session_id), said)
    except StoreError as error:
        logging.getLogger("openagents").warning("Skipping session %.200r: %s", session_id, error)
    return said
