"""Every effect goes through here: served from the journal if it is recorded, or else performed and recorded."""

import math
import time
from base64 import b64encode
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, NoReturn

import anyio
from anyio.lowlevel import checkpoint

from openagents.engine.failures import Pause, freeze, sole, thaw
from openagents.engine.journal import Journal
from openagents.engine.recorded import RecordedRun
from openagents.engine.state import State
from openagents.errors import OpenAgentsError, ReplayError, StoreError
from openagents.records import encode_sorted

OUTCOMES = ("ask", "result", "once", "inject", "answer", "failure")
# How long a replay waits, without progress, for a pattern's other tasks to reach their recorded effects.
PATIENCE_S = 5.0


def digest(text: str, length: int) -> str:
    """Letters and digits only, since Mistral takes nothing else in a call's id."""
    return b64encode(blake2b(text.encode(errors="surrogatepass"), digest_size=24).digest(), b"xy").decode()[:length]


@dataclass(slots=True)
class Effect:
    key: str
    label: str
    forked: bool
    records: dict[str, Any]
    order: int


class Ledger:
    """A run's effects. `halted` is an error that stops the run even if a plugin catches it."""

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


class Scope:
    """The effects that one pattern, memory or tool call asks for."""

    def __init__(self, ledger: Ledger, key: str) -> None:
        self.ledger, self.key = ledger, key
        self._task = ledger.backend.get_current_task().id
        self._counts: dict[str, int] = {}
        self._failures: list[tuple[BaseException, str, Effect, dict[str, Any]]] = []
        self._active = 0
        self._idle: anyio.Event | None = None
        self.paused = False

    def check(self) -> None:
        if self.ledger.halted:
            raise self.ledger.halted
        if self.paused:
            raise Pause

    def carry_on(self) -> None:
        """Going on after a failure shows that it was survived, so only now is it journaled."""
        self.check()
        while self._failures:
            error, kind, effect, data = self._failures.pop()
            self.ledger.note(kind, effect, data)
            self.ledger.survived[effect.key] = error

    def claim(self, *wanted: tuple[str, Any]) -> list[Effect]:
        """Key each (label, arguments) by its parent, its hash and how often that has occurred."""
        self.carry_on()
        ledger, effects = self.ledger, []
        forked = ledger.backend.get_current_task().id != self._task
        for label, arguments in wanted:
            name = digest(label if arguments is None else encode_sorted([label, arguments]), 12)
            count = self._counts[name] = self._counts.get(name, -1) + 1
            key = f"{self.key}/{name}.{count}"
            ledger.claims += 1
            effects.append(Effect(key, label, forked, ledger.effects.get(key, {}), ledger.claims))
            if ledger.awaited.pop(key, None):
                ledger.advance()
        if ledger.awaited and not forked and (new := next((e for e in effects if not e.records), None)):
            # This task cannot reach its own recorded effects while it waits, so there is no need to.
            self.expect_nothing(f"asked for {new.label}", from_forks=False)
        return effects

    def expect_nothing(self, what: str, *, from_forks: bool) -> None:
        for key, records in self.ledger.awaited.items():
            if key.rpartition("/")[0] == self.key and (from_forks or not first(records).get("forked")):
                self.ledger.diverged(what, records)

    async def perform(
        self, effect: Effect, kind: str, live: Callable[[], Awaitable[dict[str, Any]]], *, reenter: bool = False
    ) -> dict[str, Any]:
        """The effect's outcome. With `reenter`, an unfinished one replays the effects inside it."""
        ledger = self.ledger
        if effect.records and (recorded := outcome_of(effect.records)):
            await ledger.serve(effect, recorded)
            if kind not in effect.records:
                raise ledger.survived.setdefault(effect.key, thaw(recorded))
            return recorded
        await ledger.backend.checkpoint_if_cancelled()
        if ledger.awaited and (not reenter or "cancelled" in effect.records):
            ledger.skip_inside(effect)
        if cancelled := effect.records.get("cancelled"):  # by the pattern itself, which should do so again
            await anyio.sleep(cancelled["ms"] / 1000 + PATIENCE_S)
        self._active += 1
        started, on_the_loops_clock = time.perf_counter(), ledger.backend.current_time()
        try:
            replays_inside = ledger.awaited and ledger.inside(effect)
            if ledger.effects and not replays_inside:
                await ledger.caught_up(effect)
            if ledger.halted:
                raise ledger.halted
            if kind != "ask" and ledger.state:
                ledger.state.mark()
            outcome = await live()
            if replays_inside:
                ledger.skip_inside(effect)
                await ledger.caught_up(effect)
        except Exception as error:
            ledger.survived = {key: old for key, old in ledger.survived.items() if old is not error}  # raised anew
            self._failures.append((error, "failure", effect, freeze(error)))
            raise
        except anyio.get_cancelled_exc_class() as error:
            waited = anyio.current_time() - on_the_loops_clock
            self._failures.append((error, "cancelled", effect, {"ms": waited * 1000}))
            raise
        else:
            if kind != "ask" and ledger.state and (change := ledger.state.commit()):
                outcome["state"] = change
            outcome["ms"] = since(started)
            ledger.note(kind, effect, outcome)
            await ledger.flush()
            if ledger.state.fault:
                ledger.halt(ledger.state.fault)
            return outcome
        finally:
            self._active -= 1
            if self._idle and not self._active:
                self._idle.set()

    async def pause(self) -> NoReturn:
        """Unwind for approval, once whatever else this scope has under way is done."""
        await checkpoint()
        while self._active:
            if self._idle is None or self._idle.is_set():
                self._idle = anyio.Event()
            await self._idle.wait()
        self.paused = True
        raise Pause


def since(started: float) -> float:
    return int((time.perf_counter() - started) * 1e6) / 1000
