"""The list of the extra `prices`."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from openagents import Charge, Usage, adapter
from openagents.builtins.adapters.rates import Counts, Rates, unshared
from openagents.builtins.providers.keys import is_local
from openagents.builtins.providers.vendors import ANTHROPIC, BY_HOST, OPENAI

VENDORS = {
    "gemini": "google",
    "gcp.gemini": "google",
    "gcp.vertex_ai": "google",
    "azure.ai.openai": "azure",
    "mistral_ai": "mistral",
    "x_ai": "x-ai",
}
# A provider that is named after one of these reaches that vendor, whatever its address.
ALWAYS_HOSTED = {vendor.name for vendor in BY_HOST.values() if vendor not in (OPENAI, ANTHROPIC)}
# Nobody else can run their models, so a local server that offers one is a gateway.
CLOSED_MAKERS = ("anthropic", "openai", "google", "x-ai")
THEIR_OPEN_MODELS = ("gpt-oss", "gemma")
RELEASE_WORDS = ("latest", "preview", "exp", "v")
WORD = re.compile(r"[a-z]+")
API_FLAVORS = ("default", "chat", "responses", "anthropic")
# Where the list has no price for these.
WEB_SEARCH = 0.01
US_ONLY_FACTOR = 1.1  # Anthropic's `inference_geo`


class ListedModel:
    def __init__(self, provider: Any, model: Any) -> None:
        self._provider = provider
        self._model = model
        self.context_window: int | None = model.context_window
        self._rates: dict[object, Rates] = {}

    def cost(self, usage: Usage, charge: Charge | None = None) -> float:
        charge = charge or Charge(usage)
        tokens: dict[str, float] = {
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "cache_read_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        }
        counts = tokens | charge.counts
        for name, amount in self._extracted(charge.raw).items():
            counts[name] = max(amount, counts.get(name, 0))
        searches = counts.pop("web_searches", 0)
        now = datetime.now(UTC)
        try:
            cost = float(self._total(counts, charge.terms, now))
        except ValueError:  # the server's details contradict its totals
            cost = float(self._total(tokens, charge.terms, now))

        is_us_only = charge.terms.get("inference_geo") == "us"
        if is_us_only and not any("inference_geo" in each.when for each in self._model.price_variants or ()):
            cost *= US_ONLY_FACTOR
        if searches:
            for_a_thousand = self._priced({}, charge.terms, now).model_price.web_searches_kcount
            cost += searches * (WEB_SEARCH if for_a_thousand is None else float(for_a_thousand) / 1000)
        return cost

    def _extracted(self, raw: Any) -> dict[str, float]:
        """What the library reads in a server's own usage. It knows units that only one vendor has."""
        for extractor in (self._provider.extractors or ()) if raw else ():
            if extractor.api_flavor in API_FLAVORS:
                with suppress(ValueError):
                    return {
                        name: amount for name, amount in vars(extractor.extract({"usage": raw})[1]).items() if amount
                    }
        return {}

    def _total(self, counts: Counts, terms: dict[str, str], now: datetime) -> Decimal:
        own = unshared(counts)
        if own is None:
            return self._listed_total(terms, now, counts)
        # Prices change with the date, the hour and the terms. A model that a provider only resells has the plain ones.
        prices = [*vars(self._model.get_prices(now)).items()]
        if terms:
            prices += vars(self._model.get_prices(now, terms)).items()
        tiers = [tier.start + 1 for _, price in prices for tier in getattr(price, "tiers", ())]
        least_input = max((start for start in tiers if start <= counts["input_tokens"]), default=0)
        key = (least_input, *((name, id(price)) for name, price in prices))  # the model keeps them alive
        if key not in self._rates:
            self._rates[key] = Rates(partial(self._listed_total, dict(terms), now), least_input)
        return self._rates[key].cost(own)

    def _listed_total(self, terms: dict[str, str], now: datetime, counts: Counts) -> Decimal:
        return Decimal(self._priced(counts, terms, now).total_price)

    def _priced(self, counts: Counts, terms: dict[str, str], now: datetime) -> Any:
        import genai_prices

        usage = genai_prices.Usage(**counts)
        return self._model.calc_price(usage, self._provider, genai_request_timestamp=now, price_context=terms)


@adapter(name="prices")
def price_model(model: str, vendor: str, address: str = "") -> ListedModel | None:
    """With the extra `prices`, find a model's cost and context window: by its server, its vendor, or else its name.

    A model at a local address has neither, unless only its maker can run it, as with GPT, Claude, Gemini and Grok.
    """
    if vendor == "ollama" or find_spec("genai_prices") is None:
        return None
    from genai_prices.data_snapshot import get_snapshot

    host = urlsplit(address).hostname
    is_nearby = host and is_local(host)
    may_be_own = is_nearby and vendor not in ALWAYS_HOSTED
    hosted_at = None if is_nearby else address or None  # to miss every vendor's address takes 10 ms
    for provider_id, url in ((None, hosted_at), (VENDORS.get(vendor, vendor) or None, None)):
        if provider_id or url:
            with suppress(LookupError):
                provider, listed = get_snapshot().find_provider_model(model, None, provider_id, url)
                break
    else:
        try:
            provider, listed = get_snapshot().find_provider_model(model, None, None, None)
        except LookupError:
            return None
    return None if may_be_own and not _is_closed(model.lower(), provider, listed) else ListedModel(provider, listed)


def _is_closed(name: str, provider: Any, listed: Any) -> bool:
    """The list also matches by a name's start, and open models are often named after the one that taught them."""
    if provider.id not in CLOSED_MAKERS or listed.id.startswith(THEIR_OPEN_MODELS):
        return False
    is_exact = not listed.is_match(f"{name}-other")
    return is_exact or {*WORD.findall(name)} <= {*WORD.findall(f"{provider.id} {listed.id}"), *RELEASE_WORDS}
