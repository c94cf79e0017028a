"""Corrects what a session says, under its lease: the outcome of a call in doubt, or its metadata."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from openagents.engine import rewinding
from openagents.engine.decisions import as_plain
from openagents.engine.shaping import checked_metadata
from openagents.engine.unfinished import unfinished_run
from openagents.errors import ConfigError, NoSuchSession, NotAllowed, SessionError, list_calls
from openagents.journal import background
from openagents.journal.doubts import with_settlements
from openagents.journal.reader import parse
from openagents.journal.records import FORMAT, Amendment, Metadata, Reported, Rewind, Settlement
from openagents.journal.values import canonical
from openagents.journal.writer import Journal
from openagents.messages import ToolCall
from openagents.runs.sessions import Sessions

FORMS = '{"result": ...} if it took effect, or {"error": "..."} if it did not. Either may also have "by", a string'


async def settle(sessions: Sessions, session_id: str, outcomes: Mapping[str, Mapping[str, Any]], by: str) -> None:
    if sessions.is_user:
        await sessions.check_owner(session_id)
        raise NotAllowed("Only an operator may settle a call in doubt.")
    async with sessions.held(session_id) as journal:
        settlements = await _settle(journal, outcomes, by)
        if journal.last and journal.last.kind == Rewind.kind:  # an unfinished run tells of its own records
            metadata = (await journal.boundary()).metadata or {}
            for settlement in settlements:
                journal.events.announce_amendment(settlement, session_id, metadata)


async def set_metadata(sessions: Sessions, session_id: str, values: Mapping[str, str | None]) -> None:
    if sessions.is_user:
        await sessions.check_owner(session_id)
        raise NotAllowed("Only an operator may change a session's metadata.")
    async with sessions.held(session_id) as journal:
        await _set_metadata(journal, values)
        launches = await background.launches_in(journal)
    for launch in launches:  # or the session's old owner could still decide on them
        async with sessions.as_anybody().held(background.session_of(session_id, launch.id)) as theirs:
            if theirs.last:
                await _set_metadata(theirs, values)


async def mark_reported(sessions: Sessions, session_id: str) -> None:
    async with sessions.held(session_id) as journal:
        if journal.last and not await journal.read(kind=Reported.kind):
            await _amend(journal, [Reported(format=FORMAT)])


async def _settle(journal: Journal, outcomes: Mapping[str, Mapping[str, Any]], by: str) -> list[Settlement]:
    """Returns those that are new. All are checked before any is stored."""
    if not isinstance(outcomes, Mapping):
        raise ConfigError(f"settle takes a mapping from the id of a call to {FORMS}.")
    if journal.last is None:
        raise NoSuchSession(journal.session_id)
    in_doubt = {doubt.call.id: doubt for doubt in await rewinding.doubts_now(journal) if doubt.is_open}
    earlier = {}
    if not outcomes.keys() <= in_doubt.keys():
        settlements = [parse(record, Settlement) for record in await journal.read(kind=Settlement.kind)]
        earlier = {settlement.call.id: settlement for settlement in settlements}

    new = []
    for call_id, outcome in outcomes.items():
        if call_id in in_doubt:
            new.append(replace(_parse(outcome, in_doubt[call_id].call, by), asked=in_doubt[call_id].asked))
        elif call_id not in earlier:
            listed = list_calls([doubt.call for doubt in in_doubt.values()]) or "none"
            raise SessionError(f"No call {call_id!r} is in doubt in this session. In doubt: {listed}.")
        elif canonical(_parse(outcome, earlier[call_id].call, by).answer) != canonical(earlier[call_id].answer):
            raise SessionError(
                f"Call {call_id!r} was already settled otherwise. To correct that, tell the model in a message."
            )
    await _amend(journal, new)
    return new


def _parse(outcome: object, call: ToolCall, by: str) -> Settlement:
    answer = as_plain(call.id, outcome) if isinstance(outcome, Mapping) else {}
    match answer.pop("by", by), answer:
        case (str() as name, {"result": _, **rest} | {"error": str(), **rest}) if not rest:
            return Settlement(format=FORMAT, call=call, answer=answer, by=name)
    raise SessionError(f"The outcome of call {call.id!r} must be {FORMS}.")


async def _set_metadata(journal: Journal, values: Mapping[str, str | None]) -> None:
    if not isinstance(values, Mapping):
        raise ConfigError('set_metadata takes a mapping, as in {"tenant": "acme"}. A value of None removes its key.')
    if journal.last is None:
        raise NoSuchSession(journal.session_id)
    before = (await journal.boundary()).metadata or {}
    after = checked_metadata({key: value for key, value in {**before, **values}.items() if value is not None})
    if after != before:
        await _amend(journal, [Metadata(format=FORMAT, metadata=after)])


async def _amend(journal: Journal, amendments: Sequence[Amendment]) -> None:
    """They join an unfinished run. An ended one takes no more records, so they go with a rewind that drops nothing."""
    if not amendments:
        return
    if log := await unfinished_run(journal):
        journal.continue_turn(log, resumed=False)
        for amendment in amendments:
            journal.add(amendment)
    else:
        _, turns = await rewinding.turns_of(journal)
        parted = await rewinding.cut(journal, len(turns), {})
        settlements = [each for each in amendments if isinstance(each, Settlement)]
        parted.rewind.doubts = with_settlements(parted.rewind.doubts or (), settlements)
        for change in (each for each in amendments if isinstance(each, Metadata)):
            parted.rewind.metadata = change.metadata or None
        rewinding.record(journal, parted, amendments)
    await journal.flush()
