"""Goes back in a session, or copies its start to another. Neither undoes what the tools did."""

import os
from collections.abc import Collection
from typing import NamedTuple

from openagents.errors import ConfigError, NoSuchSession, SessionError
from openagents.journal.reader import RunLog, parse
from openagents.journal.records import FORMAT, Boundary, End, Pending, Rewind, Start, SubAgent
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


def check_turn(turn: object, count: int) -> int:
    if type(turn) is not int:
        raise ConfigError(f"turn must be a whole number, not {turn!r:.50}.")
    if not 0 <= turn <= count:
        raise SessionError(f"There is no turn {turn}: give one from 0 to {count}, by its index in the transcript.")
    return turn


async def cut(journal: Journal, turn: int, read_only: Collection[str]) -> Cut:
    """`read_only` names today's such tools, since the first release did not record it."""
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
        calls += (own := _effects_on_the_world(log, read_only))
        undone += [*log.begin.undone, *own]
    undone += now.undone
    rewind.format, rewind.metadata = FORMAT, now.metadata
    rewind.session_nonce = now.session_nonce
    rewind.undone = [*{call.id: call for call in undone}.values()][-MAX_UNDONE:]
    return Cut(rewind, turns[turn - 1] if turn else -1, run_ids, calls)


def _effects_on_the_world(log: RunLog, read_only: Collection[str]) -> list[ToolCall]:
    """A sub-agent or a script does nothing itself: the calls inside it do. An external call is run by its answerer."""
    wrappers, calls = {each.key.rpartition("/")[0] for each in log.of(SubAgent)}, []
    for effect in log.effects.values():
        if start := effect.get(Start):
            if not (start.read_only or start.reruns or (start.idempotent and start.key in wrappers)):
                calls.append(start.call)
        elif (pending := effect.get(Pending)) and (decision := log.decisions.get(pending.call.id)):
            calls += [pending.call] if pending.external and decision.answer else []
    return [call for call in calls if call.tool not in read_only]


async def record(journal: Journal, parted: Cut) -> None:
    """The record has a turn of its own, which is dropped along with those after the last kept one."""
    journal.begin_turn(os.urandom(12).hex())
    parted.rewind.dropped = [*parted.rewind.dropped, [parted.last_kept + 1, journal.turn + 1]]
    journal.add(parted.rewind)
    await journal.flush()
