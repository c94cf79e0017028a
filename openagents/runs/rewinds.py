"""Drops a session's last turns, or copies its first ones to a new session."""

from typing import Any

from openagents.engine import rewinding
from openagents.engine.closing import owes_undo
from openagents.engine.unfinished import unfinished_run
from openagents.errors import (
    NoSuchSession,
    SessionError,
)
from openagents.journal.reader import parse
from openagents.journal.records import End, Rewind, Settlement
from openagents.journal.writer import Journal
from openagents.messages import StandingCalls, ToolCall
from openagents.protocols import Job
from openagents.records import Record
from openagents.runs.abandoning import begin_closing, closing_in, finish_closing, new_closing
from openagents.runs.sessions import Sessions


async def rewind(
    sessions: Sessions, session_id: str, turn: int, undo: bool, deps: Any, by: str, last_run_id: str | None
) -> StandingCalls:
    with closing_in(sessions, session_id):
        return await _rewind(sessions, session_id, turn, undo, deps, by, last_run_id)


async def _rewind(
    sessions: Sessions, session_id: str, turn: int, undo: bool, deps: Any, by: str, last_run_id: str | None
) -> StandingCalls:
    calls = StandingCalls()
    due: str | None
    while True:
        async with sessions.held(session_id) as journal:
            rewinding.check_last_run(journal, last_run_id)
            _, turns = await rewinding.turns_of(journal)
            drops_turns = rewinding.check_turn(turn, len(turns)) < len(turns)
            log = await unfinished_run(journal)
            # An unfinished run that is kept, or is being closed for another reason, is closed first.
            closes_first = log and (not drops_turns or (log.closing and log.closing.rewind_to != turn))
            if is_undoing := undo and not closes_first:
                closing = new_closing(sessions, undo, by, turn)
                foreseen = await sessions.closer.foresee(journal, log, closing, Job(deps=deps))
                if not (drops_turns or foreseen or foreseen.undone):
                    return calls
                # If a run was asked for this already and cut off, it goes on.
                due = log.run_id if log and log.closing else await sessions.closer.ask_for(journal, log, closing)
            else:
                due = (
                    await begin_closing(sessions, journal, log, new_closing(sessions, False, by), deps) if log else None
                )
            if due is None:
                return _combined(calls, await _drop(sessions, journal, turn) if drops_turns else StandingCalls())
        calls = _combined(calls, await finish_closing(sessions, session_id, due, deps))
        if is_undoing:
            return calls


async def _drop(sessions: Sessions, journal: Journal, turn: int) -> StandingCalls:
    parted = await sessions.closer.drop(journal, await rewinding.cut(journal, turn, sessions.agents))
    await journal.flush()
    return parted.calls


async def rewind_dry_run(
    sessions: Sessions, session_id: str, turn: int, undo: bool, last_run_id: str | None
) -> StandingCalls:
    """What `rewind` would return now, if every undo worked. It neither waits nor writes."""

    async def read(journal: Journal) -> StandingCalls:
        if journal.last is None:
            raise NoSuchSession(session_id)
        rewinding.check_last_run(journal, last_run_id)
        _, turns = await rewinding.turns_of(journal)
        drops_turns = rewinding.check_turn(turn, len(turns)) < len(turns)
        log = await unfinished_run(journal)
        owed = StandingCalls()
        if log and owes_undo(log):
            owed = await sessions.closer.foresee(journal, log, log.closing or new_closing(sessions, undo=False), None)
        if not drops_turns and (log or not undo):
            return owed
        if undo:
            closing = new_closing(sessions, undo, rewind_to=turn)
            return _combined(owed, await sessions.closer.foresee(journal, log, closing, None))
        return _combined(owed, (await rewinding.cut(journal, turn, sessions.agents)).calls)

    return await sessions.reading(session_id, read)


async def fork(
    sessions: Sessions, session_id: str, new_session_id: str, turn: int | None, last_run_id: str | None
) -> list[ToolCall]:
    async def read(source: Journal) -> tuple[rewinding.Cut, list[Record], list[Settlement]]:
        if source.last is None:
            raise NoSuchSession(session_id)
        rewinding.check_last_run(source, last_run_id)
        _, turns = await rewinding.turns_of(source)
        ended = len(turns) - (source.last.kind not in (End.kind, Rewind.kind))
        kept = ended if turn is None else rewinding.check_turn(turn, ended)
        parted = await rewinding.cut(source, kept, sessions.agents)
        later = await source.read(turns=range(parted.last_kept + 1, source.next_turn), kind=Settlement.kind)
        settled = {doubt.call.id for doubt in parted.rewind.doubts or () if doubt.answer}
        settlements = [each for record in later if (each := parse(record, Settlement)).call.id in settled]
        return parted, await source.read(turns=range(parted.last_kept + 1)), settlements

    async def check_free(target: Journal) -> None:
        if target.last:
            raise SessionError(f"Session {new_session_id!r} exists. Fork to a new id.")

    parted, records, settlements = await sessions.reading(session_id, read)
    await sessions.reading(new_session_id, check_free)  # so as not to wait for its runs
    async with sessions.held(new_session_id) as target:
        await check_free(target)
        target.copy(records)
        parted.rewind.is_fork = True
        rewinding.record(target, parted, settlements)  # or its turns would read back as still in doubt
        await target.flush()
    return parted.calls


def _combined(first: StandingCalls, then: StandingCalls) -> StandingCalls:
    """What a rewind leaves, if it first had to close a run, which may have undone some calls."""
    undone = {call.id: call for call in [*first.undone, *then.undone]}
    left = [*then, *(call for call in first if call.id in first.reasons)]
    standing = {call.id: call for call in left if call.id not in undone}
    reasons = {call_id: reason for call_id, reason in (first.reasons | then.reasons).items() if call_id in standing}
    return StandingCalls(standing.values(), undone.values(), reasons, first.notes | then.notes)
