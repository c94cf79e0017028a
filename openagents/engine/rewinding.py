"""Goes back in a session, or copies its start to another. `engine/closing.py` undoes what the tools did."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from openagents.config.build import BuiltAgent
from openagents.engine.earlier_calls import ToolFinder
from openagents.engine.unfinished import read_acts
from openagents.errors import ConfigError, NoSuchSession, SessionError
from openagents.journal import background
from openagents.journal.doubts import Doubts, with_settlements
from openagents.journal.reader import RunLog, parse
from openagents.journal.records import (
    FORMAT,
    MAX_TOLD,
    Amendment,
    Begin,
    Boundary,
    Doubt,
    End,
    Rewind,
    Settlement,
)
from openagents.journal.writer import Journal
from openagents.messages import StandingCalls, ToolCall


class Cut(NamedTuple):
    """A session, parted at a turn. `calls` are those of the later turns that changed the world, or may have.

    `launches` are the ids of their background calls that the session has not been told the end of.
    """

    rewind: Rewind
    last_kept: int
    run_ids: list[str]
    calls: StandingCalls
    launches: list[str]


async def turns_of(journal: Journal) -> tuple[Boundary, list[int]]:
    """The session's latest boundary, and the `Record.turn` of each turn that has not been dropped."""
    if journal.last is None:
        raise NoSuchSession(journal.session_id)
    boundary = await journal.boundary()
    return boundary, boundary.stored_turns(range(boundary.turns_before(journal.last.turn + 1)))


async def doubts_now(journal: Journal) -> list[Doubt]:
    """With the calls that an unfinished run has left without a result."""
    assert journal.last
    boundary = await journal.boundary()
    doubts = await journal.doubts_at(boundary)
    if isinstance(boundary, Begin):
        return Doubts(doubts, RunLog(await journal.read(journal.last.turn))).left(was_told=False)
    return doubts


async def turn_of_run(journal: Journal, run_id: str) -> int:
    """Its index in the transcript."""
    _, turns = await turns_of(journal)
    for record in await journal.read(run_id=run_id, kind=Begin.kind):
        if record.turn in turns:
            return turns.index(record.turn)
    raise SessionError(f"Run {run_id!r} is not in this conversation, or no longer. Read the session again.")


def last_run_id(journal: Journal) -> str:
    """That of the last run which no rewind has dropped, or "" if there is none."""
    if journal.last is None:
        return ""
    return parse(journal.last, Rewind).run_id if journal.last.kind == Rewind.kind else journal.last.run_id


def check_last_run(journal: Journal, seen: str | None) -> None:
    """Refuses what a caller asks for, if they have not seen the session as it is."""
    if seen is not None and seen != last_run_id(journal):
        what = "has changed" if journal.last else "has been deleted"
        raise SessionError(
            f"Session {journal.session_id!r} {what} since you read it, so nothing was done. Read it again."
        )


def check_turn(turn: object, count: int) -> int:
    if type(turn) is not int:
        raise ConfigError(f"turn must be a whole number, not {turn!r:.50}.")
    if not 0 <= turn <= count:
        raise SessionError(f"There is no turn {turn}: give one from 0 to {count}, by its index in the transcript.")
    return turn


async def cut(journal: Journal, turn: int, agents: Mapping[str, BuiltAgent], *, is_undoing: bool = False) -> Cut:
    """`is_undoing` says that the calls since the last kept turn have just been undone, as far as they could be."""
    now, turns = await turns_of(journal)
    rewind = Rewind(format=FORMAT, state_turn=None, turns=turn, status="closed", run_id="", agent_id="")
    last_kept = turns[turn - 1] if turn else -1
    if turn:
        [record] = await journal.read(last_kept, kind=End.kind)
        end = parse(record, End)
        vars(rewind).update(end.handed_on(), status=end.status, run_id=record.run_id, agent_id=end.agent_id)
    rewind.format = FORMAT
    rewind.metadata = now.metadata
    rewind.user_keys = now.user_keys
    rewind.session_nonce = now.session_nonce
    rewind.by_operator = now.by_operator
    rewind.parent = now.parent
    latest = await journal.boundary_now()
    rewind.joined_marks = latest.joined_marks
    launches = [launch for launch in latest.launches if launch not in rewind.launches]

    going = turns[turn:]
    since_kept = range(max(last_kept, 0), journal.next_turn)
    settlements = [parse(record, Settlement) for record in await journal.read(turns=since_kept, kind=Settlement.kind)]
    since_going = range(min(going, default=journal.next_turn), journal.next_turn)
    acts = await read_acts(journal, since_kept if settlements or is_undoing else since_going)
    # The turns that told the model of a settlement may be gone, so it is told again.
    news = [each for each in settlements if acts.is_news(each)]
    rewind.doubts = with_settlements(await doubts_now(journal), news)
    unheard = set(launches).difference(await background.arrived(journal)) if launches else ()
    for launch, log in (await background.runs_of(journal, sorted(unheard))).items():
        rewind.doubts += background.doubts_left(launch, log)

    logs = [acts.logs[number] for number in going]
    later = range(last_kept + 1, journal.next_turn) if is_undoing else going
    dropped = ToolFinder(agents).acting(act for act in acts.made if act.is_in(later))
    # With no undo, whoever looks into the calls is also shown those whose tools raised.
    standing = [act for act in dropped if act.may_stand or (act.outcome == "failed" and not is_undoing)]
    undone = [act.told for act in reversed(dropped) if act.is_undone]
    untold = [rewind, *(log.begin for log in logs), now]
    told = [*(call for each in untold for call in each.standing), *(act.told for act in standing)]
    rewind.standing = _latest([call for call in told if not acts.is_undone(call.id)])
    tried = {call_id for each in untold for call_id in each.half_undone} | {act.call.id for act in standing if act.undo}
    rewind.half_undone = [call.id for call in rewind.standing if call.id in tried] or ()
    rewind.undone = _latest([*(call for each in untold for call in each.undone), *undone])
    return Cut(rewind, last_kept, [log.run_id for log in logs], StandingCalls(act.call for act in standing), launches)


def _latest(calls: list[ToolCall]) -> list[ToolCall]:
    return [*{call.id: call for call in calls}.values()][-MAX_TOLD:]


def record(journal: Journal, parted: Cut, amendments: Sequence[Amendment] = ()) -> None:
    """The record has a turn of its own, which is dropped along with those after the last kept one."""
    rewind = parted.rewind
    journal.begin_turn(os.urandom(12).hex())
    rewind.dropped = [*rewind.dropped, [parted.last_kept + 1, journal.turn + 1]]
    rewind.keep_doubts(rewind.doubts or [], journal.turn)
    for entry in [*amendments, rewind]:
        journal.add(entry)
