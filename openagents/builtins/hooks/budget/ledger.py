"""What the store keeps for one key of a budget."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, NamedTuple, Self

from openagents import Usage
from openagents.builtins.hooks.budget.forecast import Forecast, Precedent
from openagents.builtins.hooks.budget.periods import Period

STATE_NAME = "budget"
ERASED = "(erased)"
MAX_MODELS = 32  # whose precedents are kept
DIGITS = 10  # so that ten times 0.1 reaches a cap of 1


class Account(NamedTuple):
    """Which ledger it is."""

    name: str
    by: dict[str, str]
    period: Period

    @property
    def key(self) -> str:
        """A hash, since it outlasts an erased user."""
        return blake2b(json.dumps(self).encode(), digest_size=16).hexdigest()


class Reservation(NamedTuple):
    """For a request under way. `resets_at` tells its period, and `is_sent` whether it may have reached its server."""

    at_most: float | None
    likely: float
    model: str
    resets_at: float | None
    is_sent: bool


@dataclass
class BudgetLedger:
    """One period's spend.

    Attributes:
        account: For those who read the ledger, as is the latest request's `max_cost`.
        known: What requests have cost.
        assumed: What is counted for those whose process died.
        reservations: By the token of each request's presence, oldest first.
        precedents: By model. They outlast the period.
        unsized: By model, what was assumed of each request that died before the model had a precedent.
    """

    account: Account
    max_cost: float = 0
    resets_at: float | None = None
    known: float = 0
    assumed: float = 0
    reservations: dict[str, Reservation] = field(default_factory=dict)
    precedents: dict[str, Precedent] = field(default_factory=dict)
    unsized: dict[str, list[float]] = field(default_factory=dict)

    @classmethod
    def at(cls, now: float, stored: dict[str, Any]) -> Self:
        """If the stored period is over, a new one has begun, whose `resets_at` is not set yet."""
        ledger = cls(**stored)
        ledger.account = Account(*ledger.account)
        ledger.reservations = {token: Reservation(*each) for token, each in ledger.reservations.items()}
        ledger.precedents = {model: Precedent(*each) for model, each in ledger.precedents.items()}
        if ledger.resets_at is not None and now >= ledger.resets_at:
            return cls(ledger.account, ledger.max_cost, reservations=ledger.reservations, precedents=ledger.precedents)
        return ledger

    @property
    def spent(self) -> float:
        return round(self.known + self.assumed, DIGITS)

    def has_room(self, max_cost: float) -> bool:
        """Whether money would be left even if every request under way cost all that it may."""
        amounts = [each.at_most for each in self.reservations.values()]
        return None not in amounts and round(self.spent + sum(filter(None, amounts)), DIGITS) < max_cost

    def reserve(self, token: str, forecast: Forecast, is_sent: bool) -> Reservation:
        precedent = self.precedents.get(forecast.model)
        reservation = Reservation(
            forecast.at_most(precedent), forecast.likely(precedent), forecast.model, self.resets_at, is_sent
        )
        self.reservations[token] = reservation
        return reservation

    def settle(self, token: str, reservation: Reservation, cost: float) -> None:
        was_taken_for_dead = self.reservations.pop(token, None) is None  # as a process that stalls is
        if was_taken_for_dead and self._counts(reservation):
            self.assumed = max(self.assumed - reservation.likely, 0)
            if reservation.likely in (unsized := self.unsized.get(reservation.model, [])):
                unsized.remove(reservation.likely)
        self.known += cost

    def learn(self, forecast: Forecast, usage: Usage) -> None:
        self.precedents[forecast.model] = forecast.with_outcome(self.precedents.pop(forecast.model, None), usage)
        self.precedents = dict([*self.precedents.items()][-MAX_MODELS:])
        self.assumed += sum(max(usage.cost - assumed, 0) for assumed in self.unsized.pop(forecast.model, ()))

    def lapse(self, tokens: Iterable[str]) -> None:
        """Their processes have died. Those that were sent may have been billed all the same."""
        for token in tokens:
            reservation = self.reservations.pop(token, None)
            if reservation is None or not self._counts(reservation):
                continue
            if precedent := self.precedents.get(reservation.model):
                self.assumed += max(reservation.likely, precedent.beyond_input)
            else:
                self.assumed += reservation.likely
                self.unsized.setdefault(reservation.model, []).append(reservation.likely)

    def _counts(self, reservation: Reservation) -> bool:
        return reservation.is_sent and reservation.resets_at == self.resets_at
