"""What runs have done to the world: each call that may have changed it, and whether it still stands."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from openagents.errors import RunClosed
from openagents.journal.reader import RunLog
from openagents.journal.records import (
    Decision,
    Handoff,
    Reconciled,
    Result,
    Saved,
    Settlement,
    Start,
    SubAgent,
    Void,
    parent_keys,
)
from openagents.messages import ToolCall


@dataclass(eq=False)
class Act:
    """One call. The attempts of an idempotent tool that had the same key are one act.

    Attributes:
        seed: What its idempotency key is made of.
        route: The handoffs and sub-agents that led from its run's first agent to the one that made it.
        start: None for an external call, which its answerer made.
        outcome: "failed" is the tool's own word, and "absent" that of whoever looked afterwards.
        saved: The first that any of its attempts made, since a later one may have seen its effect.
        undo: The latest attempt to take it back. That in turn `undoes` this.
        earlier_turns: Those of its attempts before the latest.
    """

    call: ToolCall
    log: RunLog
    key: str
    seed: str
    route: list[SubAgent | Handoff]
    start: Start | None
    position: int
    outcome: Literal["succeeded", "failed", "absent", "unknown"] = "unknown"
    result: Any = None
    error: str = ""
    saved: Saved | None = None
    undo: "Act | None" = None
    undo_count: int = 0
    undoes: "Act | None" = None
    earlier_turns: list[int] = field(default_factory=list)

    @property
    def is_undone(self) -> bool:
        return self.undo is not None and self.undo.outcome == "succeeded"

    @property
    def may_stand(self) -> bool:
        return self.outcome in ("succeeded", "unknown") and not self.is_undone

    @property
    def no_undo(self) -> str:
        return self.saved.no_undo if self.saved else ""

    def is_in(self, turns: Collection[int]) -> bool:
        return any(turn in turns for turn in (self.log.turn, *self.earlier_turns))

    def settle(self, settlement: Settlement) -> None:
        self.outcome = "absent" if "error" in settlement.answer else "succeeded"
        self.result = (settlement.unscreened or settlement.answer).get("result")

    def finish(self, result: Result) -> None:
        if self.outcome != "unknown":  # it was settled first, and this record only passes that on
            return
        self.error = result.error or ""
        self.result = result.unscreened["result"] if result.unscreened else result.result
        if result.outcome in ("succeeded", "withheld"):
            self.outcome = "succeeded"
        elif result.outcome != "unknown":
            self.outcome = "failed"


class Acts:
    """Those of some runs, which are read in order. `made` leaves out the undos, and what they called."""

    def __init__(self, logs: Iterable[RunLog], settlements: Iterable[Settlement] = ()) -> None:
        self.by_id: dict[str, Act] = {}
        self.logs = {log.turn: log for log in logs}
        self._by_seed: dict[str, Act] = {}
        for log in self.logs.values():
            self._read(log)
        for settlement in settlements:
            if (act := self.by_id.get(settlement.call.id)) and act.outcome == "unknown":
                act.settle(settlement)

    @property
    def made(self) -> list[Act]:
        """The oldest first."""
        return [*self._by_seed.values()]

    def is_taken_back(self, call_id: str) -> bool:
        """Whether that call has been undone, or was an attempt to undo one that has."""
        act = self.by_id.get(call_id)
        return act is not None and (act.undoes or act).is_undone

    def _read(self, log: RunLog) -> None:
        turnings: dict[str, list[SubAgent | Handoff]] = {}  # by the key of the agent that they lead to
        by_key: dict[str, Act] = {}
        lent: dict[str, str] = {}
        undo_keys: set[str] = set()
        voided = {void.key for void in log.of(Void) if void.start}
        for entry in log.entries:
            match entry:
                case SubAgent():
                    turnings[entry.key] = [entry]
                case Handoff():
                    turnings.setdefault(entry.owner, []).append(entry)
                case Start() if entry.key in voided and not _is_kept(entry, log):
                    pass
                case Start():
                    if entry.lent_seed:
                        lent[entry.key] = entry.lent_seed
                    if entry.undoes:
                        undo_keys.add(entry.key)
                    if not (entry.read_only or entry.reruns):
                        seed = seed_of(entry.key, log.begin.nonce, lent)
                        act = Act(entry.call, log, entry.key, seed, _route(entry.key, turnings), entry, entry.position)
                        by_key[entry.key] = act
                        self._add(act, is_made=undo_keys.isdisjoint([entry.key, *parent_keys(entry.key)]))
                case Decision() if entry.answer and (pending := log.gated[entry.call_id]).external:
                    seed = log.begin.nonce + pending.key
                    act = Act(pending.call, log, pending.key, seed, _route(pending.key, turnings), None, entry.position)
                    act.outcome = "succeeded" if "result" in entry.answer else "failed"
                    self._add(act, is_made=True)
                case Saved() if entry.call_key in by_key:
                    by_key[entry.call_key].saved = by_key[entry.call_key].saved or entry
                case Result() if entry.call.id in self.by_id:
                    self.by_id[entry.call.id].finish(entry)
                case Reconciled(outcome="failed") if entry.call.id in self.by_id:
                    self.by_id[entry.call.id].outcome = "absent"
                case Settlement() if entry.call.id in self.by_id:
                    self.by_id[entry.call.id].settle(entry)

    def _add(self, act: Act, *, is_made: bool) -> None:
        self.by_id[act.call.id] = act
        if act.start and (undone := self.by_id.get(act.start.undoes)):
            act.undoes = undone
            undone.undo = act
            undone.undo_count += 1
        if is_made:
            if earlier := self._by_seed.pop(act.seed, None):
                act.saved = earlier.saved
                act.earlier_turns = [*earlier.earlier_turns, earlier.log.turn]
            self._by_seed[act.seed] = act


def _is_kept(start: Start, log: RunLog) -> bool:
    return start.key in log.effects and log.effects[start.key].get(Start) is start


def _route(key: str, turnings: dict[str, list[SubAgent | Handoff]]) -> list[SubAgent | Handoff]:
    owners = ["", *reversed([*parent_keys(key)])]
    return [turning for owner in owners for turning in turnings.get(owner, ())]


def seed_of(key: str, nonce: str, lent: dict[str, str]) -> str:
    """What an effect's idempotency key is made of. Inside a call that was lent one, it is as it was that time."""
    for above in (key, *parent_keys(key)) if lent else ():
        if above in lent:
            return lent[above] + key.removeprefix(above)
    return nonce + key


def closed_error(log: RunLog) -> RunClosed:
    """What a caller who asks for this run is told, once it has been closed."""
    acts = Acts([log])
    unknown = [act.call for act in acts.made if act.outcome == "unknown"]
    unknown += [act.undo.call for act in acts.made if act.undo and act.undo.outcome == "unknown"]
    if report := log.closing_report:
        return RunClosed(log.run_id, report.calls(), unknown, was_undone=True)

    finished = {result.call.id: result.call for result in log.of(Result) if result.finished}
    finished |= {act.call.id: act.call for act in acts.made if act.start and act.outcome == "succeeded"}
    standing = {act.call.id for act in acts.made if not act.is_undone}
    calls = [call for call in finished.values() if call.id in standing or call.id not in acts.by_id]
    return RunClosed(log.run_id, calls, unknown)
