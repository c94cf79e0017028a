"""What the SQLite and PostgreSQL stores share: one writer, one poller, and listing by index."""

import json
import math
import time
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from hashlib import blake2b
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

from openagents import Record, SessionInfo, SessionStore, StoreError
from openagents.builtins.stores.group_commit import Change, Wake, Writer, settle
from openagents.builtins.stores.leases import Lease, Leases
from openagents.builtins.stores.rows import to_bytes, to_records
from openagents.builtins.stores.watchers import Mark, Poller, Watcher
from openagents.journal import Query, Said, Summary, read_summaries

Kept = TypeVar("Kept")  # what a store keeps of the summary of a session that it writes to

# A session is listed under one state: its status, or one of these two.
RECOVERABLE, DAMAGED = "recoverable", "damaged"
STATES = {
    "completed": "completed",
    "closed": "closed",
    "paused": "paused",
    "waiting": "waiting",
    "unfinished": "unfinished",
    RECOVERABLE: "unfinished",
}
EVERY_SESSION = b""  # the tag that all have, beside one for each pair of their metadata
IN_DOUBT = b"in doubt"  # the tag of those whose summary `is_doubtful`
BACKGROUND = b"background"  # the only tag of a background call's session
# What is due has one more row, with a state and a tag of its own. Its time is negated, so the earliest come first.
DUE_STATE, DUE = "due", b"due"
PREFIX_BYTES = 200  # as much of an id as an index holds
CATCH_UP_SESSIONS = 200  # in one transaction, so that runs can write between two
CATCH_UP_S = 5  # for a worker, which asks all the time. Only an upgrade or an edit by hand hides a session from it
# A search looks into this many sessions, latest first, before it reads all the store's words in one pass instead.
RECENT_SESSIONS = 2000
# That pass is quicker for each session, but it reads other tenants' too. So a tenant this small is never given it.
TENANT_SESSIONS = 10_000
SAMPLE_ROWS = 2000  # from which it judges which of its terms is the rarest


class ReadOnly(StoreError):
    """The database may be read, and not written."""


class Behind(StoreError):
    """The summaries of these sessions lag, and cannot be stored just now."""

    def __init__(self, session_ids: Collection[str]) -> None:
        super().__init__("The index of sessions is behind.")
        self.session_ids = {*session_ids}


class Page(NamedTuple):
    """The latest `limit` sessions in a state that have all the `tags`, and come after a time and id.

    None is older than `since`, and all the `terms` were said in each.
    """

    state: str
    tags: list[bytes]
    limit: int | None = None
    before: tuple[float, bytes] = (math.inf, b"")
    since: float = -math.inf
    terms: Sequence[str] = ()


class DatabaseStore(SessionStore, Generic[Kept]):
    """A summary that lags its records, as in mid-run or after an upgrade, catches up before it is read."""

    def __init__(self, renew_ms: int) -> None:
        self._leases = Leases(self._renew, renew_ms)
        self._writer = Writer(self._commit)
        self._poller = Poller(self._clock, self._sent_signals, self._marks)
        self._next_catch_up = -math.inf
        self._summaries: dict[Lease, Kept] = {}  # so that an append need not read its session's

    def acquire(self, session_id: str, owner: str) -> bool:
        taken, _ = self.submit("acquire", session_id, owner).result()
        return bool(taken)

    def release(self, session_id: str, owner: str) -> None:
        self.submit("release", session_id, owner).result()

    def append(self, session_id: str, owner: str, records: Sequence[Record], durable: bool) -> None:
        self.submit("append", session_id, owner, records, durable).result()

    def submit(
        self,
        method: str,
        session_id: str,
        owner: str,
        records: Sequence[Record] = (),
        durable: bool = False,
        *,
        wake: Wake | None = None,
    ) -> Future[Any]:
        """Queue a call of `acquire`, `release` or `append`, without waiting. `SessionStore` has the rules."""
        change = Change(method, session_id, owner, [Record(*record) for record in records], durable, wake)
        if method == "release":
            self._summaries.pop((session_id, owner), None)
            if (session_id, owner) not in self._leases:
                settle([(change, None)])
                return change.future
            self._leases.discard(session_id, owner)
        self._writer.submit(change)
        return change.future

    def summaries(self, **filters: Any) -> list[SessionInfo]:
        query = Query(**filters)
        wanted = _pages(query) if query.session_id is None else query.session_id
        is_a_workers = query.due or (query.recoverable and not query.in_doubt)
        if is_a_workers and time.monotonic() < self._next_catch_up:
            found = self._select(query, wanted)
            if query.due or not found:  # the summary of a run that has crashed may lack its last steps
                return found
        try:
            self._catch_up(query.session_id)
        except Behind as behind:  # those that lag are folded from their records, so a listing waits for no writer
            lagging = behind.session_ids
            return _merged(query, self._select(query, wanted, lagging), read_summaries(self, query, lagging))
        if is_a_workers:
            self._next_catch_up = time.monotonic() + CATCH_UP_S
        return self._select(query, wanted)

    def search_summaries(self, terms: Sequence[str], **filters: Any) -> list[SessionInfo]:
        query = Query(**filters)
        if query.session_id is not None or query.due or query.recoverable or query.background:
            return super().search_summaries(terms, **filters)
        try:
            self._catch_up(None)
        except Behind as behind:
            lagging = read_summaries(self, replace(query, limit=None), behind.session_ids)
            found = islice((info for info in lagging if self._were_said(terms, info.session_id)), query.limit)
            return _merged(query, self._search(query, terms, behind.session_ids), found)
        return self._search(query, terms)

    def _were_said(self, terms: Sequence[str], session_id: str) -> bool:
        said = Said()
        Summary().fold(self.read(session_id), said)
        return said.has_all(terms)

    def _search(self, query: Query, terms: Sequence[str], without: Collection[str] = ()) -> list[SessionInfo]:
        pages = [page for page in _pages(query) if page.state != DAMAGED]
        if not pages:
            return []

        terms = sorted(terms, key=len, reverse=True)
        if len(terms) > 1:
            terms = sorted(terms, key=self._frequency)
        since = self._time_after(pages, RECENT_SESSIONS)
        is_small_tenant = query.where and self._time_after(pages, TENANT_SESSIONS) is None
        if since is None or is_small_tenant or not terms:
            return self._select(query, [page._replace(terms=terms) for page in pages], without)
        if query.limit is not None:
            recent = self._select(query, [page._replace(terms=terms, since=since) for page in pages], without)
            if len(recent) == query.limit:
                return recent
        return self._select(query, [page._replace(terms=terms[1:]) for page in pages], without, scan_for=terms[0])

    def _select(
        self, query: Query, wanted: list[Page] | str, without: Collection[str] = (), scan_for: str = ""
    ) -> list[SessionInfo]:
        if without and not isinstance(wanted, str):
            wanted = [page._replace(limit=page.limit and page.limit + len(without)) for page in wanted]
        rows = self._listed(wanted, scan_for) if wanted != [] else ()
        return query.select((name, Summary.from_json(text), held) for name, text, held in rows if name not in without)

    def is_held(self, session_id: str) -> bool:
        return self._marks([session_id]).get(session_id, Mark()).is_held

    def watch(self, session_id: str, wake: Callable[[], None]) -> Callable[[], None]:
        return self._poller.add(Watcher(session_id, wake, signals_only=False))

    def watch_signals(self, session_id: str, wake: Callable[[], None]) -> Callable[[], None]:
        return self._poller.add(Watcher(session_id, wake, signals_only=True))

    def aclose(self) -> None:
        self._poller.close()
        self._writer.close()
        self._leases.close()
        self._summaries.clear()

    @abstractmethod
    def _commit(self, batch: list[Change]) -> list[Any]: ...

    @abstractmethod
    def _renew(self, leases: list[Lease]) -> None: ...

    @abstractmethod
    def _catch_up(self, session_id: str | None) -> None:
        """Fold in the records that the summary of this session, or of any, has not seen. Raises `Behind`."""

    @abstractmethod
    def _listed(self, wanted: list[Page] | str, scan_for: str) -> Iterable[tuple[str, str | bytes, bool]]:
        """For the sessions of these pages, or the one of this id: the id, the summary, and whether it is held.

        With `scan_for`, they have only sessions in which that term was said, which one pass over all words finds.
        """

    @abstractmethod
    def _time_after(self, pages: list[Page], count: int) -> float | None:
        """The latest time at which one of the pages has passed this many sessions. None if all have fewer."""

    @abstractmethod
    def _frequency(self, term: str) -> int:
        """How many of `SAMPLE_ROWS` rows have it."""

    @abstractmethod
    def _clock(self) -> object: ...

    @abstractmethod
    def _sent_signals(self) -> Mapping[str, object]: ...

    @abstractmethod
    def _marks(self, session_ids: Collection[str]) -> Mapping[str, Mark]: ...


def _merged(query: Query, indexed: list[SessionInfo], lagging: Iterable[SessionInfo]) -> list[SessionInfo]:
    return sorted([*indexed, *lagging], key=query.place, reverse=True)[: query.limit]


def _pages(query: Query) -> list[Page]:
    before = None
    if query.before:
        moment, session_id = query.place(query.before)
        before = moment, to_bytes(session_id)
    if query.due:
        earliest, latest = query.due
        return [Page(DUE_STATE, [DUE], query.limit, before or (math.nextafter(-earliest, math.inf), b""), -latest)]

    states = [state for state, status in STATES.items() if query.status is None or status in query.status]
    tags = [_tag(pair) for pair in (query.where or {}).items()]
    if query.in_doubt:
        tags.insert(0, IN_DOUBT)  # the first is looked up, so it should be the rarest
    if query.background:
        return [Page(state, [BACKGROUND]) for state in states]
    pages = []
    if query.recoverable:
        states = [state for state in states if state == RECOVERABLE]
        pages += [Page(state, [BACKGROUND]) for state in states]
    for state in states:
        # Those that are running have yet to be taken out, which would leave a page with a limit short.
        is_sifted = query.recoverable or (query.in_doubt and state not in ("completed", "closed"))
        pages.append(Page(state, tags or [EVERY_SESSION], None if is_sifted else query.limit))
    if before:
        pages = [page._replace(before=before) for page in pages]
    return pages if query.recoverable else [*pages, Page(DAMAGED, [EVERY_SESSION], query.limit)]


def state_of(summary: Summary) -> str:
    if summary.is_damaged:
        return DAMAGED
    return RECOVERABLE if summary.wants_recovery else summary.status


def tags_of(summary: Summary) -> list[bytes]:
    """All but `DUE`."""
    if summary.role:
        return [BACKGROUND] if summary.role == "background" else []
    tags = [EVERY_SESSION, *map(_tag, summary.metadata.items())]
    if summary.is_doubtful:
        tags.append(IN_DOUBT)
    return tags


def _tag(pair: tuple[str, str]) -> bytes:
    return blake2b(json.dumps(pair).encode(), digest_size=16).digest()


def fold_rows(summary: Summary, rows: Iterable[Sequence[Any]], next_position: int, said: Said | None) -> None:
    """Fold a database's rows one at a time, so that nothing of a long session is held in memory but its words."""
    if said and not summary.position:  # the summary may have been lost, and its words not
        said.rewind(0)
    try:
        summary.fold((record for row in rows for record in to_records([row], "", "")), said)
    except StoreError:
        summary.damage = f"is corrupt at record {summary.position}. Restore a backup."
    summary.position = next_position


def in_use_by_older_release(place: object) -> str:
    return (
        f"The session store in {place} needs an upgrade, which would cut off the runs that an older release of "
        "openagents is executing on it. Stop that release's processes, and try again."
    )


def quoting(kind: type[StoreError], what: str, fault: object, advice: str) -> StoreError:
    """A driver's words may name a host or hold a row, so the error's summary leaves them out."""
    error = kind(f"{what}: {str(fault).rstrip('.')}. {advice}")
    error.summary = f"{what}. {advice}"
    return error
