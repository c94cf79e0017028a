"""Goes back in a session, or copies its start to another. Neither undoes what the tools did."""

import os
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from openagents.config.build import BuiltAgent, handed_to
from openagents.errors import ConfigError, NoSuchSession, SessionError
from openagents.journal.doubts import Doubts, with_settlements
from openagents.journal.reader import RunLog, parse
from openagents.journal.records import (
    FORMAT,
    Amendment,
    Begin,
    Boundary,
    Doubt,
    End,
    Pending,
    Rewind,
    Settlement,
    Start,
)
from openagents.journal.writer import Journal
from openagents.messages import ToolCall

MAX_UNDONE = 50  # the latest calls that the model is told of


class Cut(NamedTuple):
    """A session, parted at a turn. `calls` are those of the later turns that changed the world, or may have."""

    rewind: Rewind
    last_kept: int
    run_ids: list[str]
    calls: list[ToolCall]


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


def check_turn(turn: object, count: int) -> int:
    if type(turn) is not int:
        raise ConfigError(f"turn must be a whole number, not {turn!r:.50}.")
    if not 0 <= turn <= count:
        raise SessionError(f"There is no turn {turn}: give one from 0 to {count}, by its index in the transcript.")
    return turn


async def cut(journal: Journal, turn: int, harmless: Collection[str]) -> Cut:
    """`harmless` names the tools that change nothing themselves: sub-agents, and those that are read-only today."""
    now, turns = await turns_of(journal)
    rewind = Rewind(format=FORMAT, state_turn=None, turns=turn, status="closed", run_id="", agent_id="")
    if turn:
        [record] = await journal.read(turns[turn - 1], kind=End.kind)
        end = parse(record, End)
        vars(rewind).update(end.handed_on(), status=end.status, run_id=record.run_id, agent_id=end.agent_id)
    undone, run_ids, calls = [*rewind.undone], [], []
    for number in turns[turn:]:
        log = RunLog(await journal.read(number))
        run_ids.append(log.run_id)
        calls += (own := _effects_on_the_world(log, harmless))
        undone += [*log.begin.undone, *own]
    undone += now.undone
    last_kept = turns[turn - 1] if turn else -1
    rewind.format, rewind.metadata, rewind.user_keys = FORMAT, now.metadata, now.user_keys
    rewind.session_nonce = now.session_nonce
    rewind.by_operator = now.by_operator
    # The turns that told the model of a settlement may be gone, so it is told again.
    assert journal.last
    since = await journal.read(turns=range(max(last_kept, 0), journal.last.turn + 1), kind=Settlement.kind)
    rewind.doubts = with_settlements(await doubts_now(journal), [parse(record, Settlement) for record in since])
    rewind.undone = [*{call.id: call for call in undone}.values()][-MAX_UNDONE:]
    return Cut(rewind, last_kept, run_ids, calls)


def harmless_tools(agents: Iterable[BuiltAgent]) -> set[str]:
    """A name that is also that of a tool which acts is left out."""
    harmless, acting = set[str](), set[str]()
    unseen, seen = handed_to(agents), set[int]()
    while unseen:
        if id(agent := unseen.pop()) not in seen:
            seen.add(id(agent))
            unseen += handed_to(agent.sub_agents)
            for name, tool in agent.tools.items():
                (harmless if tool.read_only or name in agent.delegating else acting).add(name)
    return harmless - acting


def _effects_on_the_world(log: RunLog, harmless: Collection[str]) -> list[ToolCall]:
    """A script does nothing itself: the calls inside it do. An external call is run by its answerer."""
    calls = []
    for effect in log.effects.values():
        if start := effect.get(Start):
            if not (start.read_only or start.reruns):
                calls.append(start.call)
        elif (pending := effect.get(Pending)) and (decision := log.decisions.get(pending.call.id)):
            calls += [pending.call] if pending.external and decision.answer else []
    return [call for call in calls if call.tool not in harmless]


def record(journal: Journal, parted: Cut, amendments: Sequence[Amendment] = ()) -> None:
    """The record has a turn of its own, which is dropped along with those after the last kept one."""
    rewind = parted.rewind
    journal.begin_turn(os.urandom(12).hex())
    rewind.dropped = [*rewind.dropped, [parted.last_kept + 1, journal.turn + 1]]
    rewind.keep_doubts(rewind.doubts or [], journal.turn)
    for entry in [*amendments, rewind]:
        journal.add(entry)
