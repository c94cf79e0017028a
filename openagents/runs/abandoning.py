"""Closes an unfinished run from outside it, with its tools if that needs them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from openagents.engine.unfinished import unfinished_run
from openagents.errors import (
    RunClosed,
)
from openagents.journal.acts import closed_error
from openagents.journal.reader import RunLog
from openagents.journal.records import FORMAT, Closing
from openagents.journal.writer import Journal
from openagents.messages import StandingCalls
from openagents.protocols import Job
from openagents.runs.sessions import Sessions, checked_id, checked_name


async def close(sessions: Sessions, session_id: str, run_id: str | None, undo: bool, deps: Any, by: str) -> bool:
    """False if the session has no unfinished run, or if that is not the one named."""
    with closing_in(sessions, session_id):
        async with sessions.held(session_id) as journal:
            log = await unfinished_run(journal)
            if log is None or run_id not in (None, log.run_id):
                return False
            due = await begin_closing(sessions, journal, log, new_closing(sessions, undo, by), deps)
        if due:
            await finish_closing(sessions, session_id, due, deps)
    return True


@contextmanager
def closing_in(sessions: Sessions, session_id: str) -> Iterator[None]:
    """Nobody holds the lease between the wish and its job, which a handle must not take for a crash."""
    sessions.being_closed[checked_id(session_id)] += 1
    try:
        yield
    finally:
        sessions.being_closed[session_id] -= 1
        if not sessions.being_closed[session_id]:
            del sessions.being_closed[session_id]


async def begin_closing(sessions: Sessions, journal: Journal, log: RunLog, closing: Closing, deps: Any) -> str | None:
    """Close the run here if that needs none of its tools. Otherwise returns its id, for `finish_closing`."""
    job = Job(session_id=journal.session_id, deps=deps)
    if not (closing.undo or await sessions.closer.needs_tools(journal, log)):
        await sessions.closer.close(journal, log, job)
        return None
    if log.closing is None or (closing.undo and not log.closing.undo):
        await sessions.closer.foresee(journal, log, closing, job)
        await sessions.closer.ask_for(journal, log, closing)
    return log.run_id


async def finish_closing(sessions: Sessions, session_id: str, run_id: str, deps: Any) -> StandingCalls:
    """As a job, so that the tools run where the runner has them run."""
    with suppress(RunClosed):
        await sessions.submit(Job(session_id=session_id, run_id=run_id, deps=deps))
    log = await sessions.log(session_id, run_id)
    return closed_error(log).calls if log else StandingCalls()


def new_closing(sessions: Sessions, undo: bool, by: str = "", rewind_to: int | None = None) -> Closing:
    return Closing(format=FORMAT, undo=bool(undo), by_user=sessions.is_user, by=checked_name(by), rewind_to=rewind_to)


async def foresee_undo(sessions: Sessions, session_id: str, run_id: str, job: Job | None) -> StandingCalls:
    """Raises if this caller may not undo that run, or with a `job` if that could not."""

    async def read(journal: Journal) -> StandingCalls:
        log = await unfinished_run(journal)
        if log is None or log.run_id != run_id:
            return StandingCalls()
        return await sessions.closer.foresee(journal, log, new_closing(sessions, undo=True), job)

    return await sessions.reading(session_id, read)
