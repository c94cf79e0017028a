"""A store's optional methods, with a slower way for a store that lacks them. All of these block."""

import inspect
import logging
import os
from collections.abc import Callable
from typing import Any, TypeVar

from openagents.errors import StoreError
from openagents.journal.summary import Query, Summary
from openagents.protocols import SessionStore
from openagents.records import Record, SessionInfo

T = TypeVar("T")


def optional(store: SessionStore, method: str, otherwise: Callable[[], T], /, *args: Any, **options: Any) -> T:
    """A store may have the method and raise `NotImplementedError`, as a read-only database does."""
    if own := getattr(store, method, None):
        try:
            result: T = own(*args, **options)
            return result
        except NotImplementedError:
            pass
    return otherwise()


def is_held(store: SessionStore, session_id: str) -> bool:
    def probe() -> bool:
        if is_free := store.acquire(session_id, owner := os.urandom(12).hex()):
            store.release(session_id, owner)
        return not is_free

    return optional(store, "is_held", probe, session_id)


def read_after(store: SessionStore, session_id: str, position: int, run_id: str) -> list[Record]:
    """The run's records past a position."""
    records = optional(store, "read_after", lambda: store.read(session_id, run_id=run_id), session_id, position)
    return [record for record in records if record.position > position and record.run_id == run_id]


def knows_format_3(own_summaries: Callable[..., Any]) -> bool:
    """A store's index says so by naming `in_doubt`. An older one misses calls in doubt and changes of metadata."""
    return "in_doubt" in inspect.signature(own_summaries).parameters


def summaries(store: SessionStore, query: Query) -> list[SessionInfo]:
    def candidate(session_id: str) -> list[tuple[str, Summary, bool]]:
        try:
            summary = Summary().fold(store.read(session_id))
        except StoreError as error:
            if query.session_id is not None:
                raise
            logging.getLogger("openagents").warning("Skipping session %.200r: %s", session_id, error)
            return []
        is_running = summary.position and summary.status == "unfinished" and is_held(store, session_id)
        return [(session_id, summary, bool(is_running))] if summary.position else []

    def fold(session_ids: list[str]) -> list[SessionInfo]:
        return query.select(each for session_id in session_ids for each in candidate(session_id))

    def scan() -> list[SessionInfo]:
        return fold(store.sessions() if query.session_id is None else [query.session_id])

    own = getattr(store, "summaries", None)
    if own is None or knows_format_3(own):
        return optional(store, "summaries", scan, **vars(query))
    # At most, an older index can say which sessions to read.
    if query.in_doubt or query.where or query.session_id is not None:
        return scan()
    try:
        page = own(status=query.status, limit=query.limit, before=query.before, recoverable=query.recoverable)
    except NotImplementedError:
        return scan()
    return fold([info.session_id for info in page])
