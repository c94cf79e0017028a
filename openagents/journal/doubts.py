"""A session's calls of unknown outcome: which they are, and how one turn hands them to the next."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from openagents.journal.reader import RunLog
from openagents.journal.records import Ask, Decision, Doubt, Result, Settlement, Start, Void, asked_as


class Doubts:
    """Those that a run began with, and what it has made of them.

    Attributes:
        of_this_run: The ids of the calls that this run made.
        unheard: The ids of those settled since the model was last asked, so that a repeat was made unawares.
        screened: By id, what hooks let the model read of a settlement.
    """

    def __init__(self, opening: Sequence[Doubt] = (), log: RunLog | None = None) -> None:
        self.opening = opening
        self.by_id = {doubt.call.id: doubt for doubt in opening}
        self.of_this_run: set[str] = set()
        self.unheard: set[str] = set()
        self.screened: dict[str, dict[str, Any]] = {}
        if log:
            self._read(log)

    def _read(self, log: RunLog) -> None:
        starts: dict[str, Start] = {}
        for entry in log.entries:
            match entry:
                case Start():
                    starts[entry.key] = entry
                    self.by_id.pop(entry.call.id, None)
                    self.add(entry)
                case Void(start=True) if entry.key in starts:
                    self.by_id.pop(starts[entry.key].call.id, None)
                case Result() if entry.key in starts and entry.outcome != "unknown":
                    self.finish(starts[entry.key])
                case Decision():
                    self.decide(entry)
                case Settlement():
                    self.settle(entry)
                case Ask():
                    self.hear(entry)

    def add(self, start: Start) -> None:
        """The call has started, and nobody knows how it ended."""
        if start.idempotency_key or not start.idempotent:
            self.by_id[start.call.id] = Doubt(start.call, asked_as(start.key), start.idempotency_key)
            self.of_this_run.add(start.call.id)

    def finish(self, start: Start) -> None:
        """The call has ended in a known way, and so has every attempt that had its key."""
        self.by_id.pop(start.call.id, None)
        if key := start.idempotency_key:
            self.by_id = {call_id: doubt for call_id, doubt in self.by_id.items() if doubt.idempotency_key != key}

    def decide(self, decision: Decision) -> None:
        for call_id in decision.ends:
            self.unheard.discard(call_id)
            # A settlement stays until a turn's input has it, since the repeat that gets its result may be cut off.
            if call_id in self.by_id and self.by_id[call_id].is_open:
                del self.by_id[call_id]

    def settle(self, settlement: Settlement) -> None:
        if doubt := self.by_id.get(settlement.call.id):
            self.by_id[settlement.call.id] = replace(doubt, answer=settlement.answer)
            self.unheard.add(settlement.call.id)

    def hear(self, ask: Ask) -> None:
        """The run's own model has read the settlements. A sub-agent's, or an aside, does not speak for it."""
        if ask.is_outermost and ask.kept:
            self.unheard.clear()

    def answer_of(self, call_id: str) -> dict[str, object] | None:
        """The `result` or `error` that a call was settled with, until the model has been told."""
        return self.by_id[call_id].answer if call_id in self.by_id else None

    def may_have_acted(self, doubt: Doubt) -> bool:
        """Whether a repeat could do the same thing twice, without its maker's knowing."""
        return doubt.is_open or (doubt.call.id in self.unheard and "result" in (doubt.answer or ()))

    def left(self, *, was_told: bool) -> list[Doubt]:
        """For the next turn. `was_told` says that this one's input had the settlements that it began with."""
        told = {doubt.call.id for doubt in self.opening if doubt.answer and was_told}
        return [doubt for call_id, doubt in self.by_id.items() if call_id not in told]


def with_settlements(doubts: Iterable[Doubt], settlements: Iterable[Settlement]) -> list[Doubt]:
    settled = {each.call.id: Doubt(each.call, answer=each.answer) for each in settlements}
    return [*({doubt.call.id: doubt for doubt in doubts} | settled).values()]
