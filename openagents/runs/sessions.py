"""The stored sessions that one caller may see: it lists them, and lends their journals to read or to change."""

from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

from openagents.concurrency.bus import EventBus
from openagents.concurrency.queueing import Admission
from openagents.concurrency.threads import call_store
from openagents.config.build import BuiltAgent
from openagents.engine import rewinding
from openagents.engine.closing import Closer
from openagents.engine.unfinished import last_run
from openagents.errors import (
    ConfigError,
    NoSuchSession,
    SessionError,
)
from openagents.journal.ownership import admits_user
from openagents.journal.query import Query
from openagents.journal.reader import RunLog, parse
from openagents.journal.records import Begin
from openagents.journal.store import RESERVED_PREFIX, SessionStore, StoreWrapper
from openagents.journal.writer import Journal
from openagents.protocols import Job
from openagents.records import Record, SessionInfo
from openagents.runs.listing import list_sessions

T = TypeVar("T")


class Sessions:
    """With an `owner`, a session whose metadata lacks any of it does not exist, and its id cannot be taken."""

    owner: Mapping[str, str] | None = None
    is_user = False

    def __init__(
        self,
        store: SessionStore,
        admission: Admission,
        agents: Mapping[str, BuiltAgent],
        plugins: Sequence[Any],
        bus: EventBus,
        closer: Closer,
        submit: Callable[[Job], Awaitable[object]],
    ) -> None:
        self.store = store
        self.with_defaults = StoreWrapper(store)
        self._admission = admission
        self.agents = agents
        self.plugins = plugins
        self.bus = bus
        self.closer = closer
        self.submit = submit
        self.being_closed: Counter[str] = Counter()  # the sessions whose `Closing` this process is about to take up

    @asynccontextmanager
    async def held(self, session_id: str) -> AsyncIterator[Journal]:
        """It waits its turn like a run."""
        queue_size = next(iter(self.agents.values())).config.runtime.session_queue_size
        await self.check_owner(session_id)
        journal = Journal(self.store, checked_id(session_id), self.bus)
        async with self._admission.admit(session_id, queue_size), journal:
            if not await journal.belongs_to(self.owner, self.is_user):
                raise NoSuchSession(session_id)
            yield journal

    async def check_owner(self, session_id: str) -> None:
        """Before waiting for a session, so that another's is not even seen to be busy. The lease checks again."""

        async def is_hidden(journal: Journal) -> bool:
            return journal.session_id is None

        if not self.owner:
            return
        if await self.reading(session_id, is_hidden):
            raise NoSuchSession(session_id)

    async def reading(self, session_id: str, read: Callable[[Journal], Awaitable[T]]) -> T:
        """Read without the lease, and again if the session was deleted meanwhile, so that no result is a mixture."""
        while True:
            journal = Journal(self.store, checked_id(session_id))
            journal.last = await call_store(self.store, partial(self.store.last, session_id))
            try:
                is_visible = await journal.belongs_to(self.owner, self.is_user)
                result = await read(journal if is_visible else Journal(self.store, None))
            except Exception:
                if await journal.is_intact():
                    raise
            else:
                if await journal.is_intact():
                    return result

    async def infos(
        self, query: Query, terms: Sequence[str] | None = None, *, only_by_calls: bool = False
    ) -> list[SessionInfo]:
        if self.owner:
            if any(self.owner.get(key, value) != value for key, value in (query.where or {}).items()):
                return []
            query = replace(query, where={**(query.where or {}), **self.owner})
        return await call_store(
            self.store, partial(list_sessions, self.with_defaults, query, self.shows, terms, only_by_calls)
        )

    def shows(self, info: SessionInfo) -> bool:
        is_owners = (self.owner or {}).items() <= info.metadata.items()
        return is_owners and (not self.is_user or admits_user(info, self.owner or {}))

    async def own_info(self, session_id: str) -> SessionInfo | None:
        """Whoever's it is, and without its background calls."""
        found = await call_store(self.store, partial(self.with_defaults.summaries, session_id=session_id))
        return found[0] if found else None

    async def log(self, session_id: str, run_id: str | None) -> RunLog | None:
        async def read(journal: Journal) -> RunLog | None:
            if run_id is None or journal.last is None:
                return await last_run(journal)
            return RunLog(records) if (records := await journal.read(run_id=run_id)) else None

        return await self.reading(session_id, read)

    async def identify(self, session_id: str, wanted: str | None) -> tuple[str, str]:
        """The id and nonce of the last run, or of the wanted one if the session has it."""
        if not isinstance(wanted, str | None):
            raise ConfigError(f"run_id must be a string, not {type(wanted).__name__}.")

        async def read(journal: Journal) -> tuple[str, str]:
            run_id = rewinding.last_run_id(journal) if wanted is None else wanted
            if journal.last:
                for record in await journal.read(run_id=run_id, kind=Begin.kind):
                    return run_id, parse(record, Begin).nonce
            named = "run" if wanted is None else f"run {wanted!r}"
            raise SessionError(f"Session {session_id!r} has no {named} to attach to. Check the id and the store.")

        return await self.reading(session_id, read)

    async def records(self, session_id: str, kind: str | None) -> list[Record]:
        async def read(journal: Journal) -> list[Record]:
            return await journal.read(kind=kind) if journal.last else []

        return await self.reading(session_id, read)

    def as_anybody(self) -> Self:
        """For the sessions of background calls, whose parent has been found to be the caller's."""
        anybody = copy(self)
        anybody.owner = None
        return anybody


def checked_name(by: object) -> str:
    if not isinstance(by, str):
        raise ConfigError(f"by must be a string, not {type(by).__name__}.")
    return by


def checked_id(session_id: object) -> str:
    if not isinstance(session_id, str):
        raise ConfigError(f"session_id must be a string, not {type(session_id).__name__}.")
    if session_id.startswith(RESERVED_PREFIX):
        raise ConfigError(f'Session ids that begin with "{RESERVED_PREFIX}" are reserved. Choose another.')
    return session_id
