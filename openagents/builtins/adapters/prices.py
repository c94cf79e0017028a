"""The list of the extra `prices`."""

from importlib.util import find_spec
from typing import Any

from openagents import Usage, adapter

VENDORS = {
    "gemini": "google",
    "gcp.gemini": "google",
    "azure.ai.openai": "azure",
    "mistral_ai": "mistral",
    "x_ai": "x-ai",
}


class ListedModel:
    def __init__(self, provider: Any, model: Any) -> None:
        self._provider = provider
        self._model = model
        self.context_window: int | None = model.context_window

    def cost(self, usage: Usage) -> float:
        import genai_prices

        counted = genai_prices.Usage(
            input_tokens=int(usage.input_tokens),
            output_tokens=int(usage.output_tokens),
            cache_read_tokens=int(usage.cached_tokens),
            cache_write_tokens=int(usage.cache_write_tokens),
        )
        return float(self._model.calc_price(counted, self._provider).total_price)


@adapter(name="prices")
def price_model(model: str, vendor: str) -> ListedModel | None:
    """With the extra `prices`, find a model's cost and context window: under its vendor, or else by its name."""
    is_local = vendor == "ollama"  # so it is free, and its window is the server's
    if is_local or find_spec("genai_prices") is None:
        return None
    from genai_prices.data_snapshot import get_snapshot  # takes most of a second

    for provider_id in (VENDORS.get(vendor, vendor) or None, None):
        try:
            return ListedModel(*get_snapshot().find_provider_model(model, None, provider_id, None))
        except LookupError:
            continue
    return None
