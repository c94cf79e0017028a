"""Every effect goes through `Scope.perform`: served from the journal if it is there, or else done and recorded."""

import json
import math
import sys
import time
from binascii import b2a_base64
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from hashlib import blake2b
from typing import Any, Literal, NoReturn, TypeVar, cast

import anyio
import sniffio
from anyio.lowlevel import cancel_shielded_checkpoint, checkpoint

from openagents.engine.divergence import divergence
from openagents.engine.failures import as_error, as_failure
from openagents.engine.watching import watch_of
from openagents.errors import OpenAgentsError, Pause, StoreError, ToolError, sole
from openagents.journal import upgrade
from openagents.journal.doubts import Doubts
from openagents.journal.reader import RunLog, parent_keys
from openagents.journal.records import (
    Cancelled,
    Decision,
    Effect,
    Failure,
    Finish,
    Part,
    Start,
    Void,
    canonical,
    plain,
    through_json,
)
from openagents.journal.writer import Journal
from openagents.messages import Reply, ToolCall

F = TypeVar("F", bound=Finish)
# How long a replay waits, without progress, for a pattern's other tasks to reach their recorded effects.
PATIENCE_S = 5.0
strict = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
ALPHANUMERIC = bytes.maketrans(b"+/", b"xy")


def digest(text: str, length: int) -> str:
    """Letters and digits only, since Mistral takes nothing else in a call's id."""
    hashed = blake2b(text.encode(errors="surrogatepass"), digest_size=24).digest()
    return b2a_base64(hashed)[:length].translate(ALPHANUMERIC).decode()


def since(started: float) -> float:
    return int((time.perf_counter() - started) * 1e6) / 1000


def task_getter() -> Callable[[], object]:
    home = "trio.lowlevel" if sniffio.current_async_library() == "trio" else "asyncio"
    return cast("Callable[[], object]", sys.modules[home].current_task)


def spawn_order() -> int | None:
    """On trio, which runs new tasks in a random order, a number that rises with each task spawned."""
    try:
        return cast(int, sys.modules["trio"].lowlevel.current_task()._counter)
    except (KeyError, RuntimeError, AttributeError):
        return None


class State:
    """A session's `state`. Its changes are recorded with each effect's outcome, and applied again in a replay."""

    def __init__(self, opening: dict[str, Any]) -> None:
        self.value = opening
        self.changed = False
        self.fault: StoreError | None = None
        self._recorded = {key: strict(value) for key, value in opening.items()}

    @property
    def is_empty(self) -> bool:
        return not (self.value or self._recorded)

    @property
    def snapshot(self) -> dict[str, Any] | None:
        """What the end of the turn must store."""
        return self.value if self.changed else None

    def commit(self) -> dict[str, Any] | None:
        """The top-level keys set and removed since the last commit. One that is not JSON becomes `fault`."""
        change: dict[str, Any] = {}
        for key, value in self.value.copy().items():  # a sibling tool may be changing it on its thread
            try:
                if not isinstance(key, str):
                    raise TypeError("keys must be strings")
                if self._recorded.get(key) != (text := strict(value)):
                    change.setdefault("set", {})[key] = through_json(json.loads(text))
                    self._recorded[key] = text
            except (TypeError, ValueError, RecursionError) as error:
                self.fault = StoreError(
                    f"context.state[{key!r}] is not JSON ({error}), so it was not stored. "
                    "Convert it, or keep it in context.scratch."
                )
        for key in self._recorded.keys() - self.value.keys():
            del self._recorded[key]
            change.setdefault("removed", []).append(key)
        self.changed |= bool(change)
        return change or None

    def mark(self) -> None:
        """Have the next commit include what the pattern has changed, even if a tool changes it back."""
        fault, change = self.fault, self.commit() or {}
        self._recorded |= dict.fromkeys([*change.get("set", ()), *change.get("removed", ())], "")
        self.fault = fault

    def apply(self, change: dict[str, Any]) -> None:
        self.changed = True
        for key, value in change.get("set", {}).items():
            text = self._recorded[key] = strict(value)
            # In place where possible, since the pattern may hold the object.
            held = self.value.get(key, ...)
            if held == value and type(held) is type(value):
                continue
            if type(held) is type(value) is list:
                held[:] = json.loads(text)
            elif type(held) is type(value) is dict:
                held.clear()
                held.update(json.loads(text))
            else:
                self.value[key] = json.loads(text)
        for key in change.get("removed", ()):
            self.value.pop(key, None)
            self._recorded.pop(key, None)


class Replay:
    """How far an attempt has come through what earlier attempts recorded. A new run has nothing to replay.

    Attributes:
        expected: Recorded effects that have not been asked for again. Nothing new starts until it is empty.
        plain: How the arguments of its effects become JSON, which is as when the run began.
        halted: An error that stops the run even if a plugin catches it.
        caught: The failures that were journaled because the pattern went on after them.
        waiting: The calls that await a decision, by their order in the run.
        new_decisions: Those given for this attempt. They are stored once no call is `unchecked`.
        working: The keys of the tools that a stop waits for: those that have started, and are no sub-agent.
        stop_deadline: When the grace of a stop ends.
        may_act: False if its journal will not be stored, so that only tools that change nothing may run.
        preparing: How many toolsets are being listed, which may take longer than a replay's patience.
    """

    def __init__(self, journal: Journal, state: State, log: RunLog | None, doubts: Doubts) -> None:
        self.journal, self.state, self.log = journal, state, log
        self.doubts = doubts
        self.may_act = True
        # Looked up once, since anyio's own look-ups would be a tenth of a call's cost.
        self.backend, self.current_task = anyio.lowlevel.current_token().backend_class, task_getter()
        self.watch = watch_of(journal.session_id)
        self.recorded = log.effects if log else {}
        self.plain = upgrade.hashed_form(log.begin) if log else plain
        self.decisions = log.decisions.copy() if log else {}
        self.new_decisions: list[Decision] = []
        self.unchecked: set[str] = set()
        self.waiting: dict[int, ToolCall] = {}
        self.halted: OpenAgentsError | None = None
        self.caught: dict[str, BaseException] = {}
        self.preparing = self.count = 0
        self.working: set[str] = set()
        self.stop_deadline = math.inf
        self._stop: Callable[[], None] | None = None
        self._changes = deque(each for each in (log.of(Finish) if log else ()) if each.state)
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

    @property
    def pending_calls(self) -> list[ToolCall]:
        return [call for _, call in sorted(self.waiting.items())]

    def halt(self, error: OpenAgentsError) -> NoReturn:
        self.halted = self.halted or error
        self.advance()
        raise self.halted

    def stop_when_idle(self, stop: Callable[[], None], deadline: float) -> None:
        self._stop, self.stop_deadline = stop, deadline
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
        part.key, part.label, part.forked = effect.key, effect.label, effect.forked
        effect.add(part)
        self.journal.add(part)

    async def flush(self) -> None:
        try:
            await self.journal.flush()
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
        """Whether something that was recorded before that position has yet to happen again."""
        unasked = next((effect.position for effect in self.expected.values()), math.inf)
        return min(unasked, next(iter(self._unserved.values()), math.inf)) < position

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


class Scope:
    """Whoever asks for effects: a pattern, a memory or a tool call. Their keys are paths below `key`.

    `span` is the parent of their events. `can_pause` is false inside a tool that must not be entered twice.
    `streaks` are those of its last list of calls. `asks` counts those made in it, towards `max_model_calls`.
    `latest_reply` is set for the hooks round an ask, once they have seen one.
    """

    def __init__(
        self, replay: Replay, key: str, role: Literal["pattern", "memory", "tool"], span: str, can_pause: bool
    ) -> None:
        self.replay, self.key, self.role, self.span, self.can_pause = replay, key, role, span, can_pause
        self.paused = False
        self.counts: dict[str, int] = {}
        self.streaks: list[Any] = []
        self.asks = 0
        self.latest_reply: Reply | None = None
        self._forks: set[int] = set()
        self._arrived: dict[int, Sequence[tuple[str, Any]]] = {}
        self._keyed: dict[int, list[Effect]] = {}
        self._task = id(replay.current_task())
        self._failures: list[tuple[BaseException, Effect, Part]] = []
        self._active = 0
        self._idle: anyio.Event | None = None

    def check(self) -> None:
        if self.replay.halted:
            raise self.replay.halted
        if self.paused:
            raise Pause

    def record_failures(self) -> None:
        """Going on after a failure shows that it was survived, so only now is it journaled."""
        self.check()
        while self._failures:
            error, effect, part = self._failures.pop()
            self.replay.add(effect, part)
            self.replay.caught[effect.key] = error

    async def effects(self, *wanted: tuple[str, Any]) -> list[Effect]:
        """Key each (label, arguments) by its parent, its hash and how often that has occurred."""
        self.record_failures()
        forked = id(self.replay.current_task()) != self._task
        if not forked or (order := spawn_order()) is None or order in self._forks:
            return self._key(wanted, forked)
        # Tasks that start together are keyed in the order of their spawning, by the first of them to wake.
        self._forks.add(order)
        self._arrived[order] = wanted
        await cancel_shielded_checkpoint()
        for each in sorted(self._arrived):
            self._keyed[each] = self._key(self._arrived.pop(each), forked)
        return self._keyed.pop(order)

    def _key(self, wanted: Sequence[tuple[str, Any]], forked: bool) -> list[Effect]:
        replay, effects = self.replay, []
        for label, arguments in wanted:
            name = digest(label if arguments is None else canonical([label, arguments], replay.plain), 12)
            self.counts[name] = self.counts.get(name, -1) + 1
            key = f"{self.key}/{name}.{self.counts[name]}"
            effects.append(effect := replay.recorded.get(key) or Effect(key, label, forked))
            effect.forked, effect.order = forked, replay.count + 1
            replay.count += 1
            if replay.expected.pop(key, None):
                replay.advance()
            elif replay.expected:
                effect.arguments = arguments
        if replay.expected and not forked and (new := next((each for each in effects if not each.parts), None)):
            # This task cannot reach its own recorded effects while it waits, so there is no need to.
            self.expect_nothing(new, from_forks=False)
        return effects

    def skip_if_passed(self, label: str) -> bool:
        """Whether the journal goes on without this effect. If so it keeps its number, so that later ones do too."""
        name = digest(label, 12)
        count = self.counts.get(name, -1) + 1
        goes_on = any(key.rpartition("/")[0] == self.key for key in self.replay.expected)
        if is_passed := goes_on and f"{self.key}/{name}.{count}" not in self.replay.recorded:
            self.counts[name] = count
        return is_passed

    def expect_nothing(self, instead: Effect | str, *, from_forks: bool) -> None:
        for key, effect in self.replay.expected.items():
            if key.rpartition("/")[0] == self.key and (from_forks or not effect.forked):
                self.replay.diverge(effect, instead)

    async def perform(
        self,
        effect: Effect,
        kind: type[F],
        live: Callable[[], Awaitable[F]],
        *,
        reenter: bool = False,
        may_change_state: bool = True,
    ) -> F:
        """The effect's outcome. With `reenter`, an unfinished one replays the effects inside it."""
        replay = self.replay
        if replay.watch:
            await replay.watch.before_effect(replay, effect, live)
        if effect.outcome:
            await replay.serve(effect.outcome)
            if isinstance(effect.outcome, Failure):
                raise replay.caught.setdefault(effect.key, as_error(effect.outcome))
            return cast(F, effect.outcome)
        await replay.backend.checkpoint_if_cancelled()
        cancelled = effect.get(Cancelled)
        if replay.expected and (cancelled or not reenter):
            replay.skip_inside(effect)
        if cancelled:  # by the pattern itself, which should do so again
            await anyio.sleep(cancelled.ms / 1000 + PATIENCE_S)
        self._active += 1
        started = replay.backend.current_time()
        try:
            replays_inside = replay.expected and replay.inside(effect)
            if replay.recorded and not replays_inside:
                await replay.catch_up(effect)
            if replay.halted:
                raise replay.halted
            if may_change_state and not replay.state.is_empty:
                replay.state.mark()
            outcome = await live()
            if replays_inside:
                replay.skip_inside(effect)
                await replay.catch_up(effect)
        except Exception as error:
            replay.caught = {key: old for key, old in replay.caught.items() if old is not error}  # raised anew
            self._failures.append((error, effect, as_failure(error)))
            raise
        except anyio.get_cancelled_exc_class() as error:
            self._failures.append((error, effect, Cancelled(ms=(replay.backend.current_time() - started) * 1000)))
            raise
        else:
            outcome.state = replay.state.commit() if may_change_state and not replay.state.is_empty else None
            outcome.ms = outcome.ms or round((replay.backend.current_time() - started) * 1000, 3)
            replay.add(effect, outcome)
            await replay.flush()
            if replay.state.fault:
                replay.halt(replay.state.fault)
            return outcome
        finally:
            self._active -= 1
            if self._idle and not self._active:
                self._idle.set()

    async def pause(self) -> NoReturn:
        """Unwind for a decision, once whatever else this scope has under way is done."""
        await checkpoint()
        while self._active:
            if self._idle is None or self._idle.is_set():
                self._idle = anyio.Event()
            await self._idle.wait()
        self.paused = True
        raise Pause
