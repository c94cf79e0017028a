"""What the extra `prices` knows of a model: what it costs, and its context window."""

from functools import lru_cache
from importlib.util import find_spec
from typing import Any

from openagents.messages import Usage

IS_INSTALLED = find_spec("genai_prices") is not None
NEEDS_PRICES = (
    'runtime.max_cost needs "prices": {"input": ..., "output": ...}, for a million tokens, '
    'unless the extra "prices" is installed and knows the model.'
)
VENDORS = {
    "gemini": "google",
    "gcp.gemini": "google",
    "azure.ai.openai": "azure",
    "mistral_ai": "mistral",
    "x_ai": "x-ai",
}


class Listing:
    def __init__(self, provider: Any, model: Any) -> None:
        self._provider, self._model = provider, model
        self.context_window: int | None = model.context_window

    def cost(self, usage: Usage, generated: int) -> float:
        import genai_prices

        read = max(usage.total_tokens - generated, usage.cached_tokens + usage.cache_write_tokens)
        counted = genai_prices.Usage(
            input_tokens=int(read), output_tokens=int(generated),
            cache_read_tokens=int(usage.cached_tokens), cache_write_tokens=int(usage.cache_write_tokens),
        )  # fmt: skip
        return float(self._model.calc_price(counted, self._provider).total_price)


@lru_cache(1024)
def listing(model: str | None, vendor: str) -> Listing | None:
    """By the vendor's own list, or else by the model's name. The first call takes most of a second."""
    if not (IS_INSTALLED and model) or vendor == "ollama":  # a local model is free, and its window is the server's
        return None
    from genai_prices.data_snapshot import get_snapshot

    for provider_id in (VENDORS.get(vendor, vendor) or None, None):
        try:
            return Listing(*get_snapshot().find_provider_model(model, None, provider_id, None))
        except LookupError:
            continue
    return None
