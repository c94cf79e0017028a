"""What one attempt of a run shares among its agents and tools, and how far it has come through the journal."""

import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NoReturn, cast

import anyio
import sniffio
from anyio.lowlevel import checkpoint

from openagents.concurrency.threads import HomeLoop
from openagents.config.build import BuiltAgent
from openagents.engine.divergence import divergence
from openagents.engine.state import State
from openagents.engine.watching import watch_of
from openagents.errors import OpenAgentsError, StoreError, ToolError, sole
from openagents.journal import upgrade
from openagents.journal.acts import ActReader, Acts, RunFacts
from openagents.journal.doubts import Doubts
from openagents.journal.ledger import Ledger
from openagents.journal.reader import RunLog, parse
from openagents.journal.records import (
    Begin,
    Boundary,
    Decision,
    Delivery,
    Effect,
    Entry,
    Finish,
    Launch,
    Part,
    Pending,
    Start,
    Undoing,
    UndoReport,
    Void,
    Wait,
    parent_keys,
)
from openagents.journal.values import plain
from openagents.journal.writer import Journal
from openagents.messages import ToolCall

# How long a replay waits, without progress, for a pattern's other tasks to reach their recorded effects.
PATIENCE_S = 5.0
"""Seconds that a resume waits for a pattern's other tasks, before it raises `ReplayError`."""


def since(started: float) -> float:
    return int((time.perf_counter() - started) * 1e6) / 1000


def task_getter() -> Callable[[], object]:
    home = "trio.lowlevel" if sniffio.current_async_library() == "trio" else "asyncio"
    return cast("Callable[[], object]", sys.modules[home].current_task)


class Replay:
    """How far an attempt has come through what earlier attempts recorded. A new run has nothing to replay.

    Attributes:
        expected: Recorded effects that have not been asked for again. Nothing new starts until it is empty.
        plain: How the arguments of its effects become JSON, which is as when the run began.
        halted: An error that stops the run even if a plugin catches it.
        caught: The failures that were journaled because the pattern went on after them.
        waiting: The calls that await a decision, by their order in the run.
        waits: The sleeps and waits for events that have paused it, by their effects' keys.
        ending_waits: By key, when each wait that is being looked at is over, and its order. At first that is 0.
        failing: Since when its model has failed and with what error, if it is pausing to ask again.
        claimed_events: The numbers of the events that its waits have taken.
        launches: The ids of the session's background calls that are under way. The value is true for this run's own.
        always: The tools that need no more approval.
        new_decisions: Those given for this attempt. They are stored once no call is `unchecked`.
        questions: What tools and toolsets have asked the user, in order.
        working: The keys of the tools that a stop waits for: those that have started, and are no sub-agent.
        under_way: The keys of all the calls that this attempt has started or taken up again, and that have not ended.
        undoings: The effects of `context.undo`, by their keys.
        undone_by: By the key of each undo of this attempt, the id of the call that it takes back.
        sub_agents: Those that this attempt has reached, by their effects' keys.
        is_copy: Whether this is only a check of a stored run, so that no `reconcile` is asked and no wait ends.
        stop_deadline: When the grace of a stop ends.
        may_act: False if its journal will not be stored, so that only tools that change nothing may run.
        preparing: How many toolsets are being listed, which may take longer than a replay's patience.
        timers: The `Timer` of each step, hook, memory and tool that is at work.
    """

    def __init__(self, journal: Journal, state: State, log: RunLog | None, doubts: Doubts) -> None:
        self.journal = journal
        self.state = state
        self.log = log
        self.doubts = doubts
        self.ledger = Ledger(log.entries if log else ())
        self.may_act = True
        # Looked up once, since anyio's own look-ups would be a tenth of a call's cost.
        self.backend = anyio.lowlevel.current_token().backend_class
        self.current_task = task_getter()
        self.watch = watch_of(journal.session_id)
        self.recorded = log.effects if log else {}
        self.plain = upgrade.hashed_form(log.begin) if log else plain
        self.decisions = log.decisions.copy() if log else {}
        self.new_decisions: list[Decision] = []
        self.unchecked: set[str] = set()
        self.waiting: dict[int, ToolCall] = {}
        self.waits: dict[str, Wait] = {}
        self.wait_count = 0
        self.ending_waits: dict[str, tuple[float, int]] = {}
        self.failing: tuple[float, str] | None = None
        self.claimed_events: set[int] = set()
        self.launches: dict[str, bool] = {}
        self.always: set[str] = set()
        self._take_over(log.boundary() if log else journal.entries[0], log)
        self.halted: OpenAgentsError | None = None
        self.caught: dict[str, BaseException] = {}
        self.preparing = self.count = 0
        self.questions = [each for each in log.of(Pending) if each.question] if log else []
        self.timers: set[Any] = set()
        self.working: set[str] = set()
        self.under_way: set[str] = set()
        self.undone_by: dict[str, str] = {}
        self.sub_agents: dict[str, BuiltAgent] = {}
        self.undoings = {key: effect for key, effect in self.recorded.items() if effect.get(Undoing)}
        self.undo_reports = [*log.of(UndoReport)] if log else []
        self.is_copy = bool(self.watch and self.watch.is_copy)
        self.stop_deadline = math.inf
        self._stop: Callable[[], None] | None = None
        self._changes = deque(x for x in (log.entries if log else ()) if isinstance(x, Finish | Delivery) and x.state)
        self._progress: anyio.Event | None = None
        self._in_order = True
        # What a finished effect did inside is never asked for again, unless its code runs again.
        finished = {key for key, effect in self.recorded.items() if effect.outcome}
        finished -= {start.key for start in (log.of(Start) if log else ()) if start.reruns}
        self.expected = {
            key: effect
            for key, effect in self.recorded.items()
            if log and key not in log.optional and finished.isdisjoint(parent_keys(key))
        }
        outcomes = sorted((x.outcome.position, key) for key, x in self.expected.items() if x.outcome)
        self._unserved = {key: position for position, key in outcomes}

    def _take_over(self, boundary: Entry, log: RunLog | None) -> None:
        assert isinstance(boundary, Boundary)
        if boundary.launches or boundary.always:
            own = {launch.id for launch in log.of(Launch)} if log else ()
            self.launches = {launch: launch in own for launch in boundary.launches}
            self.always = {*boundary.always}

    @property
    def acts(self) -> Acts:
        """This run's calls so far."""
        return self._act_reader.catch_up(self.journal.entries)

    @cached_property
    def _act_reader(self) -> ActReader:
        journal = self.journal
        return ActReader(Acts(()), RunFacts(parse(journal.records[0], Begin), journal.turn, journal.run_id))

    def forget_waits(self, effects: Iterable[Effect]) -> None:
        """These, and those inside them."""
        prefixes = tuple(f"{effect.key}/" for effect in effects)
        self.waits = {key: wait for key, wait in self.waits.items() if not f"{key}/".startswith(prefixes)}

    def count_background_acts(self, runs: Mapping[str, RunLog]) -> None:
        """From now on, `acts` has those of these background calls, which have ended."""
        vars(self).pop("_act_reader", None)
        self._act_reader.acts.background.update(runs)

    @cached_property
    def one_undoing(self) -> anyio.Lock:
        return anyio.Lock()

    @cached_property
    def loop(self) -> HomeLoop:
        """Events are emitted on it, while a tool or a provider may be on a thread."""
        return HomeLoop()

    @property
    def pending_calls(self) -> list[ToolCall]:
        return [call for _, call in sorted(self.waiting.items())]

    def take_decisions(self, decisions: list[Decision]) -> None:
        """Those given for this attempt."""
        assert self.log
        self.new_decisions = decisions
        self.decisions |= {decision.call_id: decision for decision in decisions}
        self.unchecked = {each.call_id for each in decisions if self.log.gated[each.call_id].key in self.expected}

    def halt(self, error: OpenAgentsError) -> NoReturn:
        self.halted = self.halted or error
        self.advance()
        raise self.halted

    def before_memory(self) -> None:
        """A memory's own calls are not all journaled, so this is where a check of a stored run holds them back."""

    def stop_when_idle(self, stop: Callable[[], None], deadline: float) -> None:
        self._stop = stop
        self.stop_deadline = deadline
        self.finish_work("")

    def finish_work(self, key: str) -> None:
        self.working.discard(key)
        if self._stop and not self.working:
            self._stop()
            self.advance()

    @property
    def is_past_grace(self) -> bool:
        return self.backend.current_time() >= self.stop_deadline

    async def stop_now(self) -> None:
        """Cancel a run that is being stopped. Only code that is shielded gets past this."""
        assert self._stop
        self._stop()
        await checkpoint()

    async def hold_if_stopping(self, key: str) -> None:
        """A run that is being stopped starts no tool, unless one that is at work needs it, or a shielded clean-up."""
        if self._stop and self.working.isdisjoint(parent_keys(key)):
            with anyio.CancelScope(deadline=self.stop_deadline):
                while self.working:
                    await self.wait_while(lambda: self.working)
            await self.stop_now()
            if self.is_past_grace:
                raise ToolError("The run was stopped and its grace is over, so this call did not run.")

    def diverge(self, recorded: Effect, instead: Effect | str) -> NoReturn:
        self.halt(divergence(self.journal.run_id, recorded, instead))

    def add(self, effect: Effect, part: Part) -> None:
        part.key = effect.key
        part.label = effect.label
        part.forked = effect.forked
        effect.add(part)
        self.journal.add(part)

    async def flush(self) -> None:
        try:  # as `using_store` does, for less
            await self.journal.flush()
        except StoreError as error:
            self.halt(error)

    @contextmanager
    def using_store(self) -> Iterator[None]:
        """The store's failure ends the attempt. It is not the outcome of the effect that met it."""
        try:
            yield
        except StoreError as error:
            self.halt(error)

    def advance(self) -> None:
        if self._progress:
            self._progress.set()
            self._progress = None

    async def wait_while(self, is_behind: Callable[[], object]) -> bool:
        """False if the replay stops making progress first."""
        while is_behind():
            progress = self._progress = self._progress or anyio.Event()
            with anyio.move_on_after(PATIENCE_S):
                await progress.wait()
            if not progress.is_set() and not self.preparing:
                return False
        return True

    def _is_before(self, position: float) -> bool:
        """Whether something that was recorded before that position has yet to happen again, and still may."""
        unasked = next((effect.position for effect in self.expected.values()), math.inf)
        return not self.halted and min(unasked, next(iter(self._unserved.values()), math.inf)) < position

    def skip_rest(self) -> None:
        """For a replay that is being cancelled, so that no effect waits its turn behind one that will not come."""
        self.expected.clear()
        self._unserved.clear()
        self.advance()

    def inside(self, effect: Effect) -> list[str]:
        return [key for key in self.expected if key.startswith(effect.key + "/")]

    def skip_inside(self, effect: Effect) -> None:
        for key in self.inside(effect):
            del self.expected[key]
            self._unserved.pop(key, None)
            self.advance()

    def apply_changes(self, until: float = math.inf) -> None:
        while self._changes and self._changes[0].position <= until:
            self.state.apply(self._changes.popleft().state or {})

    async def serve(self, outcome: Finish) -> None:
        """Concurrent tasks get their outcomes, and the state its changes, in the order of the first time."""
        try:
            with anyio.CancelScope(shield=True):  # a recorded outcome was delivered, whatever was cancelled
                self._in_order = self._in_order and await self.wait_while(lambda: self._is_before(outcome.position))
            self.apply_changes(until=outcome.position)
        finally:
            self._unserved.pop(outcome.key, None)
            self.advance()

    async def catch_up(self, effect: Effect) -> None:
        """Hold a new effect until all the recorded ones have been asked for again."""
        if not await self.wait_while(lambda: self._is_before(math.inf)) and self.expected:
            self.diverge(next(iter(self.expected.values())), effect)
        self.apply_changes()

    def void_failure(self, error: BaseException) -> None:
        """A failure that ends the run was not survived after all, so resuming should try its effect again."""
        for key, failure in self.caught.items():
            if failure in (sole(error), error.__cause__):
                self.journal.add(Void(key=key))
