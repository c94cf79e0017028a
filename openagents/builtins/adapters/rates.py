"""Prices ordinary requests by rates that genai-prices gave once, since it checks its own table anew for each."""

from collections.abc import Callable, Mapping
from decimal import Context, Decimal, localcontext

Counts = Mapping[str, float]
EXACT = Context(prec=60, traps=[])  # the host may have set its own to round to cents
# Each unit, with the wholes that it is a part of, nearest first. No two parts of a whole overlap.
WHOLES = {
    "input_tokens": (),
    "cache_read_tokens": ("input_tokens",),
    "cache_write_tokens": ("input_tokens",),
    "cache_write_5m_tokens": ("cache_write_tokens", "input_tokens"),
    "cache_write_1h_tokens": ("cache_write_tokens", "input_tokens"),
    "output_tokens": (),
    "output_reasoning_tokens": ("output_tokens",),
}


def unshared(counts: Counts) -> dict[str, int] | None:
    """Each count less those of its parts. None if any is of another unit, or the parts exceed their whole."""
    own = dict.fromkeys(WHOLES, 0)
    for unit, amount in counts.items():
        if unit not in WHOLES or not isinstance(amount, int):
            return None
        own[unit] += amount
        if wholes := WHOLES[unit]:
            own[wholes[0]] -= amount
    return own if min(own.values()) >= 0 else None


class Rates:
    """Those of one set of prices, for inputs from `least_input` tokens up to the next tier."""

    def __init__(self, total: Callable[[Counts], Decimal], least_input: int) -> None:
        self._total = total
        self._least_input = least_input
        self._least_cost = total({"input_tokens": least_input})
        self._rates: dict[str, Decimal] = {}

    def cost(self, own: Mapping[str, int]) -> Decimal:
        """`own` is from `unshared`."""
        with localcontext(EXACT):
            cost = self._least_cost - self._least_input * self._rate("input_tokens")
            return sum((amount * self._rate(unit) for unit, amount in own.items() if amount), cost)

    def _rate(self, unit: str) -> Decimal:
        if unit not in self._rates:
            one_more = dict.fromkeys((unit, *WHOLES[unit]), 1)
            one_more["input_tokens"] = one_more.get("input_tokens", 0) + self._least_input
            self._rates[unit] = self._total(one_more) - self._least_cost
        return self._rates[unit]
