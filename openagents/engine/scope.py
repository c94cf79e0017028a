"""Every effect goes through `Scope.perform`: served from the journal if it is there, or else done and recorded."""

import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, NoReturn, TypeVar, cast

import anyio
from anyio.lowlevel import cancel_shielded_checkpoint, checkpoint

from openagents.engine.replay import PATIENCE_S, Replay
from openagents.errors import Pause
from openagents.journal.failures import as_error, as_failure
from openagents.journal.records import Cancelled, Effect, Failure, Finish, Part
from openagents.journal.values import canonical, digest
from openagents.messages import Reply

F = TypeVar("F", bound=Finish)
QUIET_TURNS = 16  # of the loop: enough for the winner of a race to cancel a task that was about to pause


def spawn_order() -> int | None:
    """On trio, which runs new tasks in a random order, a number that rises with each task spawned."""
    try:
        return cast(int, sys.modules["trio"].lowlevel.current_task()._counter)
    except (KeyError, RuntimeError, AttributeError):
        return None


class Scope:
    """Whoever asks for effects: a pattern, a memory or a tool call. Their keys are paths below `key`.

    `can_pause` is false inside a tool that must not be entered twice.
    `streaks` are those of its last list of calls. `asks` counts those made in it, towards `max_model_calls`.
    `latest_reply` is set for the hooks round an ask, once they have seen one.
    """

    def __init__(self, replay: Replay, key: str, role: Literal["pattern", "memory", "tool"], can_pause: bool) -> None:
        self.replay = replay
        self.key = key
        self.role = role
        self.can_pause = can_pause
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
        replay = self.replay
        effects = []
        for label, arguments in wanted:
            name = digest(label if arguments is None else canonical([label, arguments], replay.plain), 12)
            self.counts[name] = self.counts.get(name, -1) + 1
            key = f"{self.key}/{name}.{self.counts[name]}"
            effects.append(effect := replay.recorded.get(key) or Effect(key, label, forked))
            effect.forked = forked
            effect.order = replay.count + 1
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
        do_work: Callable[[], Awaitable[F]],
        *,
        reenter: bool = False,
        may_change_state: bool = True,
        may_defer: Callable[[F], bool] | None = None,
    ) -> F:
        """The effect's outcome. With `reenter`, an unfinished one replays the effects inside it.

        `may_defer` says of a new outcome whether nothing can act on it before the next flush, which then stores it.
        """
        replay = self.replay
        if replay.watch:
            await replay.watch.before_effect(replay, effect, do_work)
        if effect.outcome:
            await replay.serve(effect.outcome)
            if isinstance(effect.outcome, Failure):
                raise replay.caught.setdefault(effect.key, as_error(effect.outcome))
            return cast(F, effect.outcome)
        try:
            await replay.backend.checkpoint_if_cancelled()
        except BaseException:
            replay.skip_inside(effect)  # or the effects beside it would wait their turn behind those
            raise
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
            outcome = await do_work()
            if replays_inside:
                replay.skip_inside(effect)
                await replay.catch_up(effect)
        except Exception as error:
            replay.caught = {key: old for key, old in replay.caught.items() if old is not error}  # raised anew
            self._failures.append((error, effect, as_failure(error)))
            raise
        except anyio.get_cancelled_exc_class() as error:
            replay.skip_inside(effect)
            self._failures.append((error, effect, Cancelled(ms=(replay.backend.current_time() - started) * 1000)))
            raise
        else:
            outcome.state = replay.state.commit() if may_change_state and not replay.state.is_empty else None
            outcome.ms = outcome.ms or round((replay.backend.current_time() - started) * 1000, 3)
            replay.add(effect, outcome)
            if not (may_defer and may_defer(outcome) and replay.journal.defer_flush()):
                await replay.flush()
            if replay.state.fault:
                replay.halt(replay.state.fault)
            return outcome
        finally:
            self._active -= 1
            if self._idle and not self._active:
                self._idle.set()

    async def pause(self, *held: Effect) -> NoReturn:
        """Unwind for these effects, once all else that this scope has under way is done."""
        try:
            await self._until_quiet()
        except anyio.get_cancelled_exc_class():
            if not self.paused:  # the pattern has cancelled them, as the losers of a race
                self.replay.forget_waits(held)
            raise
        self.paused = True
        raise Pause

    async def _until_quiet(self) -> None:
        quiet_turns = 0
        while quiet_turns < QUIET_TURNS:
            await checkpoint()
            quiet_turns += 1
            while self._active:
                quiet_turns = 0
                if self._idle is None or self._idle.is_set():
                    self._idle = anyio.Event()
                await self._idle.wait()
