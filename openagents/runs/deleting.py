"""Deletes sessions, with their background calls, their inboxes and what memories keep of them."""

import logging
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

from openagents.concurrency.threads import call_store
from openagents.engine import rewinding
from openagents.engine.closing import owes_undo
from openagents.engine.shaping import checked_metadata
from openagents.engine.unfinished import unfinished_run
from openagents.errors import (
    ConfigError,
    NoSuchSession,
    SessionError,
    StoreError,
    list_calls,
)
from openagents.journal import background
from openagents.journal.acts import Acts
from openagents.journal.inbox import Inbox
from openagents.journal.query import Query
from openagents.journal.reader import parse
from openagents.journal.records import Begin, Launch
from openagents.journal.writer import Journal
from openagents.records import SessionInfo
from openagents.runs.abandoning import begin_closing, finish_closing, new_closing
from openagents.runs.forgetting import tell_memories
from openagents.runs.sessions import Sessions


async def delete(sessions: Sessions, session_id: str) -> None:
    while True:
        async with sessions.held(session_id) as journal:
            due = await _delete(sessions, session_id, journal)
        if due is None:
            return
        await _undo_to_delete(sessions, session_id, due)


async def _undo_to_delete(sessions: Sessions, session_id: str, run_id: str) -> None:
    """Raises if an undo failed or could not be tried, since deleting would lose the only record of that."""
    calls = await finish_closing(sessions, session_id, run_id, None)
    log = await sessions.log(session_id, run_id)
    acts = [act for act in Acts([log] if log else []).made if act.may_stand]
    if failed := [act.call for act in acts if act.undo or act.outcome == "unknown"]:
        raise SessionError(
            f"Session {session_id!r} was not deleted, since these calls of its last run could not be undone: "
            f"{list_calls(failed)}. Rewind it with undo to try again, or delete it again to give them up."
        )
    if calls.reasons:  # soon no record will say so
        warning = "Deleting session %.200r, in which these calls have no undo: %s"
        logging.getLogger("openagents").warning(warning, session_id, list_calls(calls))


async def _delete(sessions: Sessions, session_id: str, journal: Journal) -> str | None:
    """If a run is yet to be undone, nothing is deleted, and its id is returned for `finish_closing`."""
    with suppress(StoreError):  # a damaged session can still be deleted
        if (log := await unfinished_run(journal)) and owes_undo(log):
            return await begin_closing(sessions, journal, log, new_closing(sessions, undo=False), None)
        doubts = await rewinding.doubts_now(journal) if journal.last else []
        if calls := [doubt.call for doubt in doubts if doubt.is_open]:
            warning = "Deleting session %.200r, in which these calls are still in doubt: %s"
            logging.getLogger("openagents").warning(warning, session_id, list_calls(calls))
    # First, so that a failure can be put right by deleting again.
    await _delete_background_calls(sessions, journal)
    run_ids = [record.run_id for record in await journal.read(kind=Begin.kind)]
    await sessions.closer.forget(session_id, run_ids)
    await tell_memories(sessions.plugins, "erase_session", session_id, run_ids)
    async with Inbox(sessions.store, session_id) as inbox:
        if inbox.journal.last:
            await inbox.journal.delete()
        await journal.delete()
    return None


async def _delete_background_calls(sessions: Sessions, journal: Journal) -> None:
    launches = []
    for record in await journal.read(kind=Launch.kind):
        with suppress(StoreError):
            launches.append(parse(record, Launch).id)
    with suppress(StoreError):
        await sessions.closer.stop_calls(journal, launches)
    for launch in launches:
        await delete(sessions.as_anybody(), background.session_of(journal.session_id or "", launch))


async def erase(sessions: Sessions, where: Mapping[str, str] | None, older_than: timedelta | None) -> int:
    if not (older_than is None or (isinstance(older_than, timedelta) and older_than >= timedelta())):
        raise ConfigError("older_than must be a timedelta of zero or more, as in timedelta(days=90).")
    if not (where or (where is None and older_than is not None)):
        raise ConfigError('erase needs where={"key": "value"} with at least one key, older_than, or both.')
    query = Query(where=checked_metadata(where) if where else None)
    latest = math.inf if older_than is None else time.time() - older_than.total_seconds()
    count = 0
    refusals = []
    for listed in await sessions.infos(query):
        try:
            if listed.updated <= latest:
                count += await _erase_one(sessions, replace(query, session_id=listed.session_id), latest)
        except NoSuchSession:
            continue
        except SessionError as refusal:  # one that cannot be undone must not keep the others
            refusals.append(refusal)
    if query.where and older_than is None:
        await tell_memories(sessions.plugins, "forget_users", {**query.where, **(sessions.owner or {})})
    try:
        await call_store(sessions.store, sessions.with_defaults.scrub)  # even if none matched, so that a retry finishes
    except StoreError as error:
        problem = f"{count} sessions are deleted, but the store may still hold pieces of them."
        raise StoreError(f"{problem} {error} Then erase again.") from error
    if refusals:
        raise SessionError(f"{count} sessions were erased, and {len(refusals)} not. The first: {refusals[0]}")
    return count


async def _erase_one(sessions: Sessions, query: Query, latest: float) -> bool:
    session_id = query.session_id or ""
    async with sessions.held(session_id) as journal:
        now = await sessions.infos(query)  # it may have been used, moved or deleted since it was listed
        if not (now and _last_use(now[0]) <= latest):
            return False
        due = await _delete(sessions, session_id, journal)
    if due:
        await _undo_to_delete(sessions, session_id, due)
        await delete(sessions, session_id)
    return True


def _last_use(info: SessionInfo) -> float:
    """A session that is to wake is not idle."""
    return max(max(each.updated, each.wakes_at or 0) for each in [info, *info.background])
