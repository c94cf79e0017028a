"""Reads a session's turns, less what a hook has said that it no longer needs."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from openagents.config.build import HookMethod, Model
from openagents.engine.run import AgentRun
from openagents.journal.records import Kept, Memo
from openagents.journal.values import digest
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
    for is_shortened, group in groupby(_numbers_to_read(run), journal.shortened.__contains__):
        numbers = [*group]
        if is_shortened:
            turns += [journal.shortened[number] for number in numbers]
        else:
            turns += await history.read(numbers[0], numbers[-1] + 1)
    return turns


def _numbers_to_read(run: AgentRun) -> list[int]:
    """Those of the turns that every hook still needs."""
    memos = _memos_in_force(run)
    first = max((memo.first_turn for memo in memos), default=0)
    early = {kept.number for memo in memos for kept in memo.turns if kept.number < first}
    for memo in memos:
        listed = {kept.number for kept in memo.turns}
        early = {number for number in early if number >= memo.first_turn or number in listed}
    return [*sorted(early), *range(first, len(run.context.history))]


def unread_turns(run: AgentRun) -> int:
    """How many turns `read_history` skips."""
    return len(run.context.history) - len(_numbers_to_read(run)) if run.memos.opening else 0


def is_as_read(run: AgentRun, turns: Sequence[Any]) -> bool:
    """Whether these are just what `read_history` gave, and that was less than the whole."""
    if not _memos_in_force(run):
        return False
    journal = run.journal
    read = [journal.shortened.get(number) or journal.loaded.get(number) for number in _numbers_to_read(run)]
    return [*map(id, turns)] == [*map(id, read)]


def keep_only(
    run: AgentRun,
    hook: HookMethod,
    model: Model,
    read: list[NamedTurn],
    given: list[NamedTurn],
    left: Sequence[NamedTurn],
) -> None:
    """Note with a hook's memo that later runs need only `left` of its turns.

    `read` has those as the memories chose them, and `given` as the hooks before this one left them.
    """
    spared_for = _spared_for(hook, model)
    if spared_for != _spared_for(hook, run.setup.models[0]):
        return  # the run's own model may have room for them
    whole = {turn.number: turn.messages for turn in given if turn.number is not None}
    if not whole or [*whole] != _numbers_to_read(run):
        return  # a memory or a hook chose other turns than `read_history` gives, so this says nothing of those
    needed = {turn.number: turn.messages for turn in left if turn.number is not None}
    for number in needed.keys() - whole.keys():
        raise ValueError(f"keep_only takes the turns that split gave, and turn {number} is not one")

    first_turn = len(run.context.history)
    while first_turn - 1 in needed:
        first_turn -= 1
    journal = run.journal
    kept = []
    for turn in read:
        if turn.number is None or turn.number not in needed:
            continue
        # A hook that edits a turn must get it as before: it would edit twice, or miss a secret that a cut has split.
        messages = needed[turn.number] if whole[turn.number] == turn.messages else turn.messages
        if turn.number < first_turn or turn.number in journal.shortened or messages != turn.messages:
            stored = journal.shortened.get(turn.number) or journal.loaded[turn.number]
            said = messages[0].text if messages else ""
            said = stored.input if said.endswith(stored.input) else said
            kept.append(Kept(turn.number, replace(stored, input=said, messages=[*messages])))
    run.memos.set_history(hook.memo_name, first_turn, kept, spared_for)


def _spared_for(hook: HookMethod, model: Model) -> str:
    """Another hook may take this one's name, and another model its place."""
    code = getattr(hook.method, "__qualname__", "")
    return digest(f"{hook.recipe.entry.module} {code} {model.origin} {model.config.context_window}", 9)


def _memos_in_force(run: AgentRun) -> list[Memo]:
    """Only the hook that left something out can tell the model so."""
    if not run.memos.opening or run.setup.limits.compaction == "off":
        return []
    memos = []
    for hook in [*run.hooks.get("around_model", ()), *run.agent.default_hooks.values()]:
        memo = run.memos.opening.get(hook.memo_name)
        if memo and (memo.first_turn or memo.turns) and memo.spared_for in ("", _spared_for(hook, run.setup.models[0])):
            memos.append(memo)
    return memos
