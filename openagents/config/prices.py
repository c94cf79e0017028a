"""What the adapters know of a model: what it costs, and its context window."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

from openagents import registry
from openagents.adapters import Adapters, first_answer
from openagents.concurrency.threads import blame
from openagents.errors import ConfigError
from openagents.messages import Usage

NEEDS_PRICES = (
    'runtime.max_cost needs "prices": {"input": ..., "output": ...}, for a million tokens, '
    'unless the extra "prices" is installed and knows the model.'
)


class Listing:
    def __init__(self, listed: Any) -> None:
        self._cost = listed.cost
        self.context_window: int | None = getattr(listed, "context_window", None)

    def cost(self, usage: Usage, generated: int) -> float:
        """Vendors count differently, so an adapter is told all that was read as input, and all written as output."""
        read = max(usage.total_tokens - generated, usage.cached_tokens + usage.cache_write_tokens)
        with blame("adapter that prices the model"):
            return float(self._cost(replace(usage, input_tokens=read, output_tokens=generated)))


def listing(model: str | None, vendor: str) -> Listing | None:
    return _listing(registry.adapters(), model, vendor)


@lru_cache(1024)
def _listing(adapters: Adapters, model: str | None, vendor: str) -> Listing | None:
    listed = first_answer(adapters, "price_model", model, vendor) if model else None
    if listed is None:
        return None
    if not callable(getattr(listed, "cost", None)):
        raise ConfigError(f'price_model gave {listed!r:.100} for "{model}". Give an object with cost(usage), or None.')
    return Listing(listed)
