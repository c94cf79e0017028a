"""One request's claim on a ledger: it waits for room, holds a reservation while it is under way, and settles.

Only a reservation that is marked as sent counts after a crash. The mark is made at the last moment: with the
reservation if the request then goes straight to its model, and otherwise once it has passed the other hooks.
"""

import logging
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from contextvars import ContextVar
from datetime import UTC, datetime, tzinfo
from typing import Any, Self

import anyio

from openagents import LimitExceeded, Send, StoreError, Usage
from openagents.builtins.hooks.budget.forecast import Forecast
from openagents.builtins.hooks.budget.ledger import Account, BudgetLedger, Reservation
from openagents.builtins.hooks.budget.periods import end_of
from openagents.builtins.hooks.lines import line_for
from openagents.journal import SharedState

LONGEST_POLL_S = 0.1
ROLL_CALL_S = 0.5  # between two looks at all the reservations that are in the way
log = logging.getLogger("openagents")

_enclosing: ContextVar[tuple["Claim", ...]] = ContextVar("claims", default=())


class Claim:
    """Inside `async with`, set `usage`, and `is_answered` if that is the usage of a whole reply."""

    def __init__(
        self, state: SharedState, account: Account, max_cost: float, zone: tzinfo | None, forecast: Forecast, send: Send
    ) -> None:
        self.usage = Usage()
        self.is_answered = False
        self.has_precedent = False
        self.state = state
        self.key = account.key
        self.request = forecast.request  # `send.preview` gives all the hooks round one request the same object
        self._account = account
        self._max_cost = max_cost
        self._zone = zone
        self._forecast = forecast
        self._send = send
        self._token = ""
        self._reservation: Reservation | None = None
        self._is_sent = send.is_direct
        self._late_refusal: LimitExceeded | None = None
        self.is_under_way = False
        self._next_roll_call = 0.0
        self._exits = AsyncExitStack()
        self._outer = [claim for claim in _enclosing.get() if claim.is_under_way]

    async def __aenter__(self) -> Self:
        held = [claim for claim in self._outer if claim.request is self.request]
        for twin in held:
            if twin.state == self.state:  # two budgets share the ledger, so the outer one counts the request
                await twin.lower_cap(self._max_cost, held)
                return self
        try:
            await self.take(held)
        except BaseException:
            await self.__aexit__(None, None, None)
            raise
        self.is_under_way = True
        if not self._is_sent:
            self._send.before_sending(self._mark_as_sent)
        self._exits.callback(_enclosing.reset, _enclosing.set((*self._outer, self)))
        return self

    async def __aexit__(self, kind: object, failure: BaseException | None, trace: object) -> None:
        self.is_under_way = False
        async with self._exits:
            try:
                await self.settle()
            except StoreError as error:  # the reply is paid for, and must not be lost
                log.warning("A request was not settled in its budget, which will count its likely cost: %s", error)
        if failure and failure is self._late_refusal:  # a new one counts as this hook's, and not as an inner one's
            raise self._refusal(self._late_refusal.resets_at) from None

    async def lower_cap(self, max_cost: float, held: list["Claim"]) -> None:
        if max_cost < self._max_cost:
            self._max_cost = max_cost
            await self.settle()
            await self.take(held)

    async def take(self, held: list["Claim"]) -> None:
        """Reserve, or raise `LimitExceeded`. `held` are the request's claims so far."""
        line = line_for(self.state)
        # A request that is made inside another, as by a hook, would wait for that one for ever.
        is_nested = any(claim.state == self.state for claim in self._outer)
        if (is_nested or not line.locked()) and await self._try(must_fit=not is_nested):
            return

        # Ledgers are waited for in the order of their keys, so that no two requests wait for each other.
        later = sorted((claim for claim in held if claim.key > self.key), key=lambda claim: claim.key)
        for claim in later:
            await claim.settle()
        with self._send.waiting():
            async with line:
                delay = 0.002
                while not await self._try(must_fit=True):
                    await anyio.sleep(delay := min(2 * delay, LONGEST_POLL_S))
        for claim in later:
            await claim.take([])

    async def _try(self, *, must_fit: bool) -> bool:
        """The ledger is read first, so that a request which is refused or must wait writes nothing."""
        ledger = await self._without_the_dead(self._ledger(await self.state.read()))
        if not self._may_go(ledger, must_fit):
            return False
        self._token = self._token or await self._exits.enter_async_context(self.state.presence())
        await self._reserve(must_fit=must_fit)
        return self._reservation is not None

    async def _mark_as_sent(self) -> None:
        """It has its room, but the money may have gone while it waited."""
        self._is_sent = True
        try:
            await self._reserve(must_fit=False)
        except LimitExceeded as refusal:
            self._late_refusal = refusal
            raise

    async def _reserve(self, *, must_fit: bool) -> None:
        def reserve(ledger: BudgetLedger) -> None:
            if self._may_go(ledger, must_fit):
                ledger.account = self._account
                ledger.max_cost = self._max_cost
                self.has_precedent = self._forecast.model in ledger.precedents
                self._reservation = ledger.reserve(self._token, self._forecast, self._is_sent)

        try:
            if self._is_sent:
                # One at a time, or a crash just after a write would charge a whole burst that had yet to leave.
                with self._send.waiting():
                    async with line_for((self.state, "sending")):
                        await self._update(reserve, durable=True)
            else:
                await self._update(reserve)
        except StoreError:
            self._reservation = None  # if it was stored after all, it lapses
            raise

    def _may_go(self, ledger: BudgetLedger, must_fit: bool) -> bool:
        if ledger.spent >= self._max_cost:
            raise self._refusal(ledger.resets_at if self._max_cost else None)
        return not must_fit or ledger.has_room(self._max_cost)

    async def _without_the_dead(self, ledger: BudgetLedger) -> BudgetLedger:
        """While there is room, it is enough to look at the oldest reservation, which any dead one becomes."""
        tokens = [*ledger.reservations]
        is_roll_call_due = not ledger.has_room(self._max_cost) and time.monotonic() >= self._next_roll_call
        if not tokens or (not is_roll_call_due and await self.state.is_present(tokens[0])):
            return ledger
        dead = [token for token in tokens if not await self.state.is_present(token)]
        self._next_roll_call = time.monotonic() + ROLL_CALL_S
        return await self._update(lambda ledger: ledger.lapse(dead)) if dead else ledger

    async def settle(self) -> None:
        def change(ledger: BudgetLedger) -> None:
            if reservation := self._reservation:
                self._reservation = None
                ledger.settle(self._token, reservation, self.usage.cost)
                if self.is_answered:
                    ledger.learn(self._forecast, self.usage)

        if self._token:  # after asyncio's own cancellation, the reservation may still be on its way
            await self._update(change)

    def _ledger(self, stored: dict[str, Any]) -> BudgetLedger:
        now = time.time()
        ledger = BudgetLedger.at(now, stored or {"account": self._account})
        ledger.resets_at = ledger.resets_at or end_of(self._account.period, now, self._zone)
        return ledger

    async def _update(self, change: Callable[[BudgetLedger], None], *, durable: bool = False) -> BudgetLedger:
        """Only the mark of a sent request need survive a power cut: without its settlement, it counts as a crash's."""

        def apply(stored: dict[str, Any]) -> BudgetLedger:
            change(ledger := self._ledger(stored))
            stored.update(vars(ledger))
            return ledger

        return await self.state.update(apply, durable=durable)

    def _refusal(self, resets_at: float | None) -> LimitExceeded:
        name, by, period = self._account
        title = f'The budget "{name}"' if name else "The budget"
        whose = f" for {', '.join(f'{key}={value}' for key, value in by.items())}" if by else ""
        each = "" if period == "none" else f" per {period}"
        until = "its max_cost is raised"
        if resets_at:
            until = f"{datetime.fromtimestamp(resets_at, self._zone or UTC):%Y-%m-%d %H:%M %Z}"
        message = f"{title}{whose} is spent ({self._max_cost:g}{each}), so no model is asked until {until}."
        return LimitExceeded(message, limit="budget", is_shared=True, resets_at=resets_at)
