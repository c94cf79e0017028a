"""Reads a session's turns and runs, without its lease."""

from dataclasses import replace
from functools import partial

from openagents.attachments import checked_attachment
from openagents.concurrency.threads import call_store
from openagents.engine.beginning import input_hash, is_retry
from openagents.engine.decisions import new_decisions
from openagents.engine.requests.rebuilding import rebuilt
from openagents.engine.shaping import with_metadata
from openagents.engine.unfinished import last_run
from openagents.errors import (
    ConfigError,
)
from openagents.journal import background
from openagents.journal.reader import RunLog, as_turn, parse
from openagents.journal.records import Begin, Settlement, Steer, UndoReport
from openagents.journal.retelling import TurnEvents, retell
from openagents.journal.writer import Journal
from openagents.messages import Message, Turn
from openagents.protocols import Job
from openagents.records import Record, SentRequest
from openagents.runs.sessions import Sessions


async def transcript(sessions: Sessions, session_id: str, start: int | None, stop: int | None) -> list[Turn]:
    """A slice of the transcript. No other ended turn is read."""
    _check_slice(start, stop)

    async def read(journal: Journal) -> list[Turn]:
        if (log := await last_run(journal)) is None:
            return []
        journal.stored_turns = log.begin.stored_turns
        last = log.begin.turns_before(log.turn)
        wanted = range(last + 1)[start:stop]
        earlier = range(wanted.start, min(wanted.stop, last))
        ends = await call_store(sessions.store, lambda: [*journal.ends_now(earlier)])
        turns = [as_turn(run_id, end) for _, run_id, end in ends]
        if last in wanted:
            turns.append(log.as_turn())
        return turns

    return await sessions.reading(session_id, read)


async def turn_events(sessions: Sessions, session_id: str, start: int | None, stop: int | None) -> list[TurnEvents]:
    _check_slice(start, stop)

    async def read(journal: Journal) -> list[TurnEvents]:
        if journal.last is None:
            return []
        boundary = await journal.boundary()
        wanted = range(boundary.turns_before(journal.next_turn))[start:stop]
        indexes = dict(zip(boundary.stored_turns(wanted), wanted, strict=True))
        work = partial(retell, sessions.with_defaults, session_id, indexes, sessions.bus.next_sequence)
        return await call_store(sessions.store, work)

    return await sessions.reading(session_id, read)


async def requests(sessions: Sessions, session_id: str, run_id: str | None) -> list[SentRequest]:
    if (log := await sessions.log(session_id, run_id)) is None:
        return []
    return await call_store(sessions.store, partial(rebuilt, log, partial(sessions.store.read, session_id)))


async def with_settlements(sessions: Sessions, session_id: str, run: list[Record]) -> list[Record]:
    """A run's records, and those that have settled or undone calls since it ended, for its trace."""
    news = [*await sessions.records(session_id, Settlement.kind), *await sessions.records(session_id, UndoReport.kind)]
    return run + sorted(record for record in news if run and record.turn > run[-1].turn)


async def began_with(sessions: Sessions, session_id: str, run_id: str, message: Message) -> bool:
    """Whether that is the run's message, either as it was sent or as `on_input` let it through."""
    message = replace(message, attachments=[*map(checked_attachment, message.attachments)] or ())
    if (log := await sessions.log(session_id, run_id)) is None:
        steers = [parse(record, Steer) for record in await sessions.records(session_id, Steer.kind)]
        digest = input_hash(Job(input_text=message.text, attachments=message.attachments), run_id)
        return any(steer.ends_waits and steer.input_hash == digest for steer in steers)
    begin = log.begin
    if (begin.message.text, [*begin.message.attachments]) == (message.text, [*message.attachments]):
        return True
    sent = Job(begin.addressed or begin.agent_id, session_id, message.text, attachments=message.attachments)
    if begin.message_hash:
        return begin.message_hash == input_hash(sent, begin.nonce)
    return is_retry(replace(sent, history=begin.history), log)


async def repeated_run(sessions: Sessions, job: Job) -> RunLog | None:
    """A run that some process is executing now, if the job would add nothing to it."""
    if not await call_store(sessions.store, partial(sessions.with_defaults.is_held, job.session_id or "")):
        return None
    log = await sessions.log(job.session_id or "", job.run_id)
    if not (log and log.status == "unfinished" and (job.input_text is None or is_retry(job, log))):
        return None
    with_metadata(log.boundary().metadata or {}, job.metadata)
    is_decided = log.decisions.keys() >= (job.decisions or {}).keys() and not new_decisions(job, log)
    return log if is_decided else None


async def background_session(sessions: Sessions, session_id: str, run_id: str) -> str | None:
    """That of the session's background call whose run has this id."""

    async def read(journal: Journal) -> str | None:
        for launch in reversed(await background.launches_in(journal) if journal.last else []):
            theirs = Journal(sessions.store, background.session_of(session_id, launch.id))
            if await theirs.read(run_id=run_id, kind=Begin.kind):
                return theirs.session_id
        return None

    return await sessions.reading(session_id, read)


def _check_slice(start: object, stop: object) -> None:
    if not (isinstance(start, int | None) and isinstance(stop, int | None)):
        raise ConfigError("start and stop must be indexes of turns, as in a slice.")
