"""Reads a session's turns, less what a hook has said that it no longer needs."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from openagents.engine.run import AgentRun
from openagents.journal.records import Kept, Memo
from openagents.messages import Turn
from openagents.send import NamedTurn


async def read_history(run: AgentRun) -> list[Turn]:
    history = run.context.history
    journal = run.journal
    memos = _memos_in_force(run)
    if not memos:
        return await history.read()

    for memo in memos:
        for kept in memo.turns:
            journal.shortened[kept.number] = kept.turn
            journal.notes[kept.number] = kept.note
    turns = []
    for is_shortened, group in groupby(range(unread_turns(run), len(history)), journal.shortened.__contains__):
        numbers = [*group]
        if is_shortened:
            turns += [journal.shortened[number] for number in numbers]
        else:
            turns += await history.read(numbers[0], numbers[-1] + 1)
    return turns


def unread_turns(run: AgentRun) -> int:
    """How many of the first turns `read_history` skips."""
    return max((memo.first_turn for memo in _memos_in_force(run)), default=0)


def is_as_read(run: AgentRun, turns: Sequence[Any]) -> bool:
    """Whether these are just what `read_history` gave, and that was less than the whole."""
    if not _memos_in_force(run):
        return False
    journal = run.journal
    numbers = range(unread_turns(run), len(run.context.history))
    read = [journal.shortened.get(number) or journal.loaded.get(number) for number in numbers]
    return [*map(id, turns)] == [*map(id, read)]


def keep_only(run: AgentRun, memo_name: str, given: list[NamedTurn], left: Sequence[NamedTurn]) -> None:
    """Note with a hook's memo that later runs need only `left` of the turns that it was `given`."""
    whole = {turn.number: turn.messages for turn in given if turn.number is not None}
    if not whole or [*whole] != [*range(unread_turns(run), len(run.context.history))]:
        return  # a memory chose other turns than `read_history` gives, so this says nothing of those
    journal = run.journal
    first_turn = max(whole) + 1
    shortened = []
    for turn in left:
        if turn.number is None:
            continue
        if turn.number not in whole:
            raise ValueError(f"keep_only takes the turns that split gave, and turn {turn.number} is not one")
        first_turn = min(first_turn, turn.number)
        if turn.number in journal.shortened or turn.messages != whole[turn.number]:
            stored = journal.shortened.get(turn.number) or journal.loaded[turn.number]
            said = turn.messages[0].text if turn.messages else ""
            said = stored.input if said.endswith(stored.input) else said
            shortened.append(Kept(turn.number, replace(stored, input=said, messages=[*turn.messages])))
    run.memos.set_history(memo_name, first_turn, shortened)


def _memos_in_force(run: AgentRun) -> list[Memo]:
    """Only the hook that left something out can tell the model so."""
    if not run.memos.opening or run.setup.limits.compaction == "off":
        return []
    hooks = [*run.hooks.get("around_model", ()), *run.agent.default_hooks.values()]
    names = {hook.memo_name for hook in hooks}
    return [memo for name, memo in run.memos.opening.items() if name in names and (memo.first_turn or memo.turns)]
