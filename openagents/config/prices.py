"""What a request costs: by the config's table, by the server's word, or by what the adapters know of the model."""

import logging
import math
from dataclasses import replace
from functools import lru_cache
from typing import Any, SupportsFloat

from openagents import registry
from openagents.adapters import Adapters, first_answer, named_by
from openagents.concurrency.threads import blame
from openagents.config.models import Prices
from openagents.errors import ConfigError, PluginError
from openagents.messages import Charge

# Over the price of input, at the vendors that charge for them.
CACHE_WRITE_FACTOR = 1.25
HOUR_WRITE_FACTOR = 2
IN_TABLES = ("cache_write_1h_tokens", "web_searches", "storage_searches")
DISCOUNTED_TIERS = ("flex", "batch")  # no vendor charges more for them, so the standard rate is a bound
log = logging.getLogger("openagents")


class Listing:
    def __init__(self, model: str, listed: Any) -> None:
        self._model = model
        self._cost = listed.cost
        self._takes_charge = bool(named_by(listed.cost, {"charge": None}))
        self.context_window: int | None = getattr(listed, "context_window", None)

    def cost(self, charge: Charge) -> float:
        usage = replace(charge.usage)
        with blame("adapter that prices the model"):
            cost = self._cost(usage, charge=charge) if self._takes_charge else self._cost(usage)
            is_valid = isinstance(cost, SupportsFloat) and 0 <= float(cost) < math.inf
        if not is_valid:  # NaN would pass any budget
            raise PluginError(
                f'The adapter that prices "{self._model}" gave the cost {cost!r:.50}. Return a number, zero or more.'
            )
        return float(cost)


def needs_prices(model: str, vendor: str) -> str:
    return (
        'runtime.max_cost needs "prices": {"input": ..., "output": ...}, for a million tokens, '
        f'since no adapter answers price_model("{model}", "{vendor}"). '
        'The extra "prices" has one that knows many models.'
    )


def needs_tier(model: str, tier: str) -> str:
    return (
        f'"{model}" was served in the tier "{tier:.100}", whose price is not known, so its cost may be too low for any '
        f'cap to hold. Give its llm "prices" with the factor for that tier, as in "tiers": {{"{tier:.100}": 2}}.'
    )


def listing(names: tuple[str | None, ...], vendor: str, origin: str) -> Listing | None:
    """That of the first adapter which knows the model by any of its `names`."""
    return _listing(registry.adapters(), names, vendor, origin) if any(names) else None


@lru_cache(1024)
def _listing(adapters: Adapters, names: tuple[str | None, ...], vendor: str, origin: str) -> Listing | None:
    address = origin.rpartition("@")[2]
    for adapter in adapters:
        for name in dict.fromkeys(filter(None, names)):
            if (listed := first_answer((adapter,), "price_model", name, vendor, address=address)) is None:
                continue
            if not callable(getattr(listed, "cost", None)):
                raise ConfigError(
                    f'price_model gave {listed!r:.100} for "{name}". Give an object with cost(usage), or None.'
                )
            return Listing(name, listed)
    return None


def cost_of(charge: Charge, prices: Prices | None, names: tuple[str | None, ...], vendor: str) -> float | None:
    """None if nothing prices it. `names` are those of the model that was asked."""
    if charge.by_tool and (own := listing((charge.model,), vendor, charge.origin)):
        return own.cost(charge)
    names = (charge.model, *names)
    if prices:
        return _by_table(charge, prices, names, vendor)
    if charge.is_priced or charge.usage.cost:
        return charge.usage.cost
    listed = listing(names, vendor, charge.origin)
    return listed.cost(charge) if listed else None


def unpriced_tier(charge: Charge, prices: Prices | None, names: tuple[str | None, ...], vendor: str) -> str | None:
    """One that `cost_of` has to count at the standard rate, though it may cost more."""
    is_stated = not prices and (charge.is_priced or charge.usage.cost)
    if is_stated or not cost_of(charge, prices, names, vendor):
        return None
    for name, tier in charge.terms.items():
        is_known = tier in DISCOUNTED_TIERS or (prices and tier in prices.tiers)
        if not (is_known or _is_listed_apart(charge, name, (charge.model, *names), vendor)):
            _warn(needs_tier(names[-1] or "", tier))
            return tier
    return None


def _is_listed_apart(charge: Charge, term: str, names: tuple[str | None, ...], vendor: str) -> bool:
    """A list gives its standard price for a tier that it does not know."""
    listed = listing(names, vendor, charge.origin)
    plain = Charge(charge.usage)
    return listed is not None and listed.cost(replace(plain, terms={term: charge.terms[term]})) != listed.cost(plain)


def _by_table(charge: Charge, prices: Prices, names: tuple[str | None, ...], vendor: str) -> float:
    usage = charge.usage
    counts = charge.counts
    for_an_hour = min(counts.get("cache_write_1h_tokens", 0), usage.cache_write_tokens)
    millionths = (usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens) * prices.input
    millionths += usage.cached_tokens * _or(prices.cached_input, prices.input)
    millionths += (usage.cache_write_tokens - for_an_hour) * _or(prices.cache_write, prices.input * CACHE_WRITE_FACTOR)
    millionths += for_an_hour * _or(prices.cache_write_1h, prices.input * HOUR_WRITE_FACTOR)
    millionths += usage.output_tokens * prices.output

    cost = millionths / 1e6
    if cost and (charge.terms or counts.keys() - IN_TABLES):
        cost *= _surcharge(charge, prices, names, vendor)
    cost += counts.get("web_searches", 0) * prices.web_search + counts.get("storage_searches", 0) * prices.file_search
    if usage.cost > 1.01 * cost:  # the table still counts, since it may have a discount or another currency
        _warn(f'The server charges more for "{names[-1]}" than llm.prices says. Without prices, its figure counts.')
    return cost


def _surcharge(charge: Charge, prices: Prices, names: tuple[str | None, ...], vendor: str) -> float:
    """By what a tier or audio multiplies the price of tokens: as the table says, or else as they do the listed one."""
    factor = math.prod(prices.tiers.get(tier, 1.0) for tier in charge.terms.values())
    terms = {name: tier for name, tier in charge.terms.items() if tier not in prices.tiers}
    counts = {name: amount for name, amount in charge.counts.items() if name not in IN_TABLES}
    listed = listing(names, vendor, charge.origin) if terms or counts else None
    if listed and (plain := listed.cost(Charge(charge.usage))):
        return factor * listed.cost(Charge(charge.usage, counts=counts, terms=terms)) / plain
    return factor


def _or(price: float | None, default: float) -> float:
    return default if price is None else price


@lru_cache(256)
def _warn(message: str) -> None:
    """Once in a process."""
    log.warning("%s", message)
