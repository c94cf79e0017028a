"""A run's account of its effects: which are on record, and how far a replay has come through them."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Any, NoReturn

import anyio

from openagents.engine.failures import sole
from openagents.engine.journal import Journal
from openagents.engine.recorded import RecordedRun
from openagents.engine.state import State
from openagents.errors import OpenAgentsError, ReplayError, StoreError

OUTCOMES = ("ask", "result", "once", "inject", "answer", "failure")
# How long a replay waits, without progress, for a pattern's other tasks to reach their recorded effects.
PATIENCE_S = 5.0


@dataclass(slots=True)
class Effect:
    key: str
    label: str
    forked: bool
    records: dict[str, Any]
    order: int


class Ledger:
    """`awaited` holds the recorded effects not yet asked for again: nothing new starts until it is empty.

    `halted` is an error that stops the run even if a plugin catches it, and `survived` the journaled failures.
    `preparing` counts toolsets being listed, which may take longer than a replay's patience.
    """

    def __init__(self, journal: Journal, state: State, recorded: RecordedRun | None) -> None:
        self.journal, self.state = journal, state
        self.backend = anyio.lowlevel.current_token().backend_class  # anyio would look it up for every call
        self.effects = recorded.effects if recorded else {}
        self.halted: OpenAgentsError | None = None
        self.preparing = self.claims = 0
        self.survived: dict[str, BaseException] = {}
        self._changes = deque(data for _, data in (recorded.entries if recorded else ()) if data.get("state"))
        self._progress: anyio.Event | None = None
        self._in_order = True
        # What a finished effect did inside is never asked for again.
        expected = [key for key in self.effects if recorded and key not in recorded.optional]
        self.awaited = {key: self.effects[key] for key in expected if not self._inside_finished(key)}
        outcomes = [(data["position"], key) for key in self.awaited for data in [outcome_of(self.effects[key])] if data]
        self._unserved = {key: position for position, key in sorted(outcomes)}

    def _inside_finished(self, key: str) -> bool:
        while key := key.rpartition("/")[0]:
            if outcome_of(self.effects.get(key, {})):
                return True
        return False

    def halt(self, error: OpenAgentsError) -> NoReturn:
        self.halted = self.halted or error
        raise self.halted

    def diverged(self, what: str, recorded: dict[str, Any]) -> NoReturn:
        self.halt(ReplayError(
            f"Run {self.journal.run_id!r} left its recorded path: it {what} before it asked again for "
            f"{first(recorded)['label']}. Restore the pattern (wrap clocks, random numbers and I/O "
            "in context.once) and resume, or abandon the run."
        ))  # fmt: skip

    def note(self, kind: str, effect: Effect, data: dict[str, Any]) -> None:
        data["key"], data["label"] = effect.key, effect.label
        if effect.forked:
            data["forked"] = True
        effect.records[kind] = data
        self.journal.add(kind, data)

    async def flush(self) -> None:
        try:
            await self.journal.flush()
        except StoreError as error:
            self.halt(error)

    def advance(self) -> None:
        if self._progress:
            self._progress.set()
            self._progress = None

    def inside(self, effect: Effect) -> list[str]:
        return [key for key in self.awaited if key.startswith(effect.key + "/")] if self.awaited else []

    def skip_inside(self, effect: Effect) -> None:
        for key in self.inside(effect):
            del self.awaited[key]
            self._unserved.pop(key, None)
            self.advance()

    def apply_changes(self, until: float = math.inf) -> None:
        while self._changes and self._changes[0]["position"] <= until:
            self.state.apply(self._changes.popleft()["state"])

    async def _replayed(self, before: float) -> bool:
        """Wait for what was recorded before that position to happen again. False if progress stops."""
        while (self.awaited and first(next(iter(self.awaited.values())))["position"] < before) or (
            self._unserved and next(iter(self._unserved.values())) < before
        ):
            progress = self._progress = self._progress or anyio.Event()
            with anyio.move_on_after(PATIENCE_S):
                await progress.wait()
            if not progress.is_set() and not self.preparing:
                return False
        return True

    async def serve(self, effect: Effect, record: dict[str, Any]) -> None:
        """Concurrent tasks get their outcomes, and the state its changes, in the order of the first time."""
        try:
            with anyio.CancelScope(shield=True):  # a recorded outcome was delivered, whatever was cancelled
                self._in_order = self._in_order and await self._replayed(before=record["position"])
            self.apply_changes(until=record["position"])
        finally:
            self._unserved.pop(effect.key, None)
            self.advance()

    async def caught_up(self, effect: Effect) -> None:
        """Hold a new effect until all the recorded ones have been asked for again."""
        if not await self._replayed(before=math.inf) and self.awaited:
            self.diverged(f"asked for {effect.label}", next(iter(self.awaited.values())))
        self.apply_changes()

    def stop(self, error: BaseException) -> None:
        """A failure that ends the run was not survived after all, so resuming should try its effect again."""
        for key, failure in self.survived.items():
            if failure in (sole(error), error.__cause__):
                self.journal.add("void", {"key": key})


def outcome_of(records: dict[str, dict[str, Any]]) -> dict[str, Any] | None:
    return next((records[kind] for kind in OUTCOMES if kind in records), None)


def first(records: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return next(iter(records.values()))
