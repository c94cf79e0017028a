"""Replays a watched run once, and makes each of its requests again on the way, without sending it."""

from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NoReturn

import anyio
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from openagents.engine.replay import Replay
from openagents.engine.run import AgentRun
from openagents.engine.watching import Watch
from openagents.errors import Refused
from openagents.journal.reader import RunLog
from openagents.journal.records import Ask, Effect, Inject, Memo, Sent, Spent, Start, Stop, SubAgent, parent_keys

__all__ = ["Retrace", "Watch"]

MODEL_FAILURES = ("ProviderError", "OutputError")
SETTLING_S = 0.05  # for the other tasks, when a run was stopped before it had recorded them all


class Retrace(Watch):
    """Watches the resumed copy of a run, in which nothing new may happen. It cancels `scope` once it has a verdict.

    Attributes:
        asks: By key, the requests of each ask that has yet to be compared.
        is_same: The verdict, which is None until then.
    """

    is_copy = True

    def __init__(self, session_id: str, log: RunLog) -> None:
        super().__init__(session_id)
        self.scope = anyio.CancelScope()
        self.is_same: bool | None = None
        self._log = log
        self._entered: dict[str, anyio.CancelScope] = {}
        sent = _requests(log)
        self._known = sent.keys() | log.effects.keys()
        self.asks = {key: requests for key, requests in sent.items() if _has_ended(log, key)}
        # How many of those asks each effect is or holds.
        self._left = Counter(each for key in self.asks for each in (key, *parent_keys(key)))

        paid = {ask.key for ask in log.of(Ask)} | {spent.ask_key for spent in log.of(Spent)}
        if paid - sent.keys() or not all(self._can_reach(key) for key in self.asks):
            self.is_same = False
        elif not self.asks:
            self.is_same = True

    @property
    def last_position(self) -> int:
        """That of the last ask. The copy needs no record from there on."""
        return max(requests[0].position for requests in self.asks.values())

    def _can_reach(self, key: str) -> bool:
        """Whether all that holds the ask may be entered again."""
        for parent in parent_keys(key):
            if holder := self._log.effects.get(parent):
                start = holder.get(Start)
                is_safe = bool(holder.get(SubAgent) or holder.get(Inject) or (start and start.idempotent))
            else:  # a memory's asks are below its number
                above = self._log.effects.get(parent.rpartition("/")[0])
                is_safe = bool(above and above.get(Inject))
            if not is_safe:
                return False
        return True

    async def before_effect(self, replay: Replay, effect: Effect, do_work: Callable[[], Awaitable[Any]]) -> None:
        if self.is_same is None and self._left[effect.key]:
            with anyio.CancelScope() as self._entered[effect.key], suppress(Exception):
                await do_work()
            if self._left[effect.key]:
                self._decide(replay, is_same=False)
            await checkpoint_if_cancelled()
        if effect.outcome:
            return
        if self.is_same is None:
            if effect.key in self._known:
                await anyio.sleep_forever()
            await anyio.sleep(SETTLING_S)
            self._decide(replay, is_same=False)
        await self._hold()

    def before_ask(self, run: AgentRun, key: str) -> None:
        """A resumed run has its latest memos, and this ask had those before it."""
        first = self.asks[key][0]
        run.memos.go_back_to([memo for memo in self._log.of(Memo) if memo.position < first.position])
        run.sample = first.sample

    async def before_request(self, run: AgentRun, sent: Sent) -> None:
        if all(each.digest != sent.digest for each in self.asks.pop(sent.ask_key)):
            self._decide(run.replay, is_same=False)
        elif not self.asks:
            self._decide(run.replay, is_same=True)
        for key in (sent.ask_key, *parent_keys(sent.ask_key)):
            self._left[key] -= 1
            if not self._left[key] and key in self._entered:
                self._entered[key].cancel()
        await self._hold()

    def _decide(self, replay: Replay, *, is_same: bool) -> None:
        if self.is_same is None:
            self.is_same = is_same
        self.scope.cancel()
        replay.skip_rest()

    async def _hold(self) -> NoReturn:
        """Take the cancellation. What outlasts it is a pattern that cleans up under a shield."""
        await checkpoint()
        raise Refused("This run is only being compared with a stored one.")


def _requests(log: RunLog) -> dict[str, list[Sent]]:
    """By an ask's key, those of the last attempt that made it."""
    earlier: dict[str, list[Sent]] = {}
    latest: dict[str, list[Sent]] = {}
    for entry in log.entries:
        if entry.resumed:
            earlier |= latest
            latest = {}
        if isinstance(entry, Sent):
            latest.setdefault(entry.ask_key, []).append(entry)
    return earlier | latest


def _has_ended(log: RunLog, key: str) -> bool:
    """An ask that was only interrupted is made anew when its run goes on, so it need not be the same."""
    if isinstance(log.latest, Stop) and log.latest.error_type in MODEL_FAILURES:
        return True
    return any((effect := log.effects.get(each)) and effect.outcome for each in (key, *parent_keys(key)))
