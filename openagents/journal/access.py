"""A store's optional methods, with a slower way for a store that lacks them. All of these block."""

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
    """A database that could not be upgraded has the methods, and raises `NotImplementedError`."""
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

    def scan() -> list[SessionInfo]:
        names = store.sessions() if query.session_id is None else [query.session_id]
        return query.select(each for name in names for each in candidate(name))

    return optional(store, "summaries", scan, **vars(query))
