"""Decides, under the lease, whether a run is to be taken over."""

import logging

from openagents.engine.unfinished import unfinished_run
from openagents.errors import LimitExceeded, SessionError
from openagents.journal.failures import as_stop
from openagents.journal.reader import RunLog
from openagents.journal.records import FORMAT, Closing, Finish, Recovery, Stop
from openagents.journal.writer import Journal
from openagents.protocols import Job

MAX_FRUITLESS = 3
"""Recoveries of a run in which no effect finishes. It then fails, and waits for `resume` or `abandon`."""


class NothingToRecover(SessionError):
    """Another process came first."""


async def recoverable_run(journal: Journal, job: Job) -> RunLog:
    log = await unfinished_run(journal) if journal.is_held else None
    last = log and log.latest
    if not log or log.run_id != job.run_id or log.undecided or (isinstance(last, Stop) and not last.shutdown):
        raise NothingToRecover("It is no longer waiting for that.")
    return log


def log_not_recovered(session_id: str, error: Exception) -> None:
    is_busy = isinstance(error, LimitExceeded) and error.limit == "session_queue_size"
    level = logging.DEBUG if is_busy or isinstance(error, NothingToRecover) else logging.WARNING
    logging.getLogger("openagents").log(level, "The run of session %r was not recovered: %s", session_id, error)


async def count_recovery(journal: Journal, log: RunLog) -> None:
    """Count this attempt before it does anything, since what it does may kill the process again."""
    fruitless = 0
    for entry in log.entries:
        if isinstance(entry, Finish | Closing):
            fruitless = 0
        elif isinstance(entry, Recovery):
            fruitless += 1
    if fruitless < MAX_FRUITLESS:
        journal.add(Recovery(format=FORMAT))
        return await journal.flush()
    error = SessionError(f"The run was recovered {MAX_FRUITLESS} times and finished nothing. Resume or abandon it.")
    journal.add(as_stop(error))
    await journal.flush()
    raise error
