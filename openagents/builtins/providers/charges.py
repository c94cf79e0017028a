"""Reads what a server says that a request used, and on what terms."""

import math
from typing import Any

from openagents import Charge, Usage

OTHER_CACHE_COUNTS = {"prompt_cache_hit_tokens", "cached_tokens", "num_cached_tokens", "cache_read_input_tokens"}
TERMS = ("service_tier", "speed", "inference_geo")
STANDARD = (None, "", "default", "standard", "auto", "on_demand", "global", "not_available")
TICKS = 1e10  # of xAI's, to a dollar


def count(usage: Any, name: str) -> int:
    number = usage.get(name) if type(usage) is dict else None
    return int(number) if number and isinstance(number, (int, float)) and 0 < number < math.inf else 0


def _counts_in(usage: Any) -> dict[str, int]:
    """What `count` gives for each name, where that is not 0."""
    if type(usage) is not dict:
        return {}
    return {name: int(x) for name, x in usage.items() if x and isinstance(x, (int, float)) and 0 < x < math.inf}


def openai_charge(usage: dict[str, Any], envelope: dict[str, Any], inward: str, outward: str) -> Charge:
    """Chat Completions and Responses differ only in their words for the two directions."""
    totals = _counts_in(usage)
    details = _counts_in(usage.get(f"{inward}_details"))
    written_details = _counts_in(usage.get(f"{outward}_details"))
    read = totals.get(inward, 0)
    written = totals.get(outward, 0)
    cached = details.get("cached_tokens", 0)
    for name in totals.keys() & OTHER_CACHE_COUNTS:
        cached = cached or totals[name]
    cache_write = details.get("cache_write_tokens") or totals.get("cache_creation_input_tokens", 0)
    reasoning = written_details.get("reasoning_tokens", 0)
    unlisted = max(totals.get("total_tokens", 0) - read - written, 0)
    if cached + cache_write > read or (unlisted == cached + cache_write and unlisted != reasoning):
        read += cached + cache_write  # a gateway has passed on Anthropic's way of counting
        unlisted = max(unlisted - cached - cache_write, 0)
    if read and usage.get(outward) is not None:
        # Gemini and xAI count thinking only in the total, and bill it as output. A reply may be all thinking.
        written += unlisted
        reasoning = reasoning or unlisted
    elif read:
        written = unlisted
    else:
        read = unlisted

    counts = {
        "input_audio_tokens": details.get("audio_tokens", 0),
        "output_audio_tokens": written_details.get("audio_tokens", 0),
        "output_image_tokens": written_details.get("image_tokens", 0),
    }
    return _charge(Usage(read, written, cached, cache_write, reasoning), usage, envelope, counts)


def anthropic_charge(usage: dict[str, Any], envelope: dict[str, Any]) -> Charge:
    cached = count(usage, "cache_read_input_tokens")
    cache_write = count(usage, "cache_creation_input_tokens")
    read = count(usage, "input_tokens") + cached + cache_write
    reasoning = count(usage.get("output_tokens_details"), "thinking_tokens")
    return _charge(Usage(read, count(usage, "output_tokens"), cached, cache_write, reasoning), usage, envelope, {})


def _charge(usage: Usage, raw: dict[str, Any], envelope: dict[str, Any], counts: dict[str, int]) -> Charge:
    # Gateways pass these on in any protocol.
    counts["cache_write_1h_tokens"] = count(raw.get("cache_creation"), "ephemeral_1h_input_tokens")
    counts["web_searches"] = count(raw.get("server_tool_use"), "web_search_requests")

    model = envelope.get("model")
    charge = Charge(usage, model if isinstance(model, str) else "", raw=raw)
    if any(counts.values()):
        charge.counts = {name: amount for name, amount in counts.items() if amount}
    for name in TERMS:
        if (term := raw.get(name) or envelope.get(name)) not in STANDARD:
            charge.terms[name] = str(term)
    if (cost := _stated_cost(raw)) is not None:
        usage.cost = cost
        charge.is_priced = True
    return charge


def _stated_cost(usage: dict[str, Any]) -> float | None:
    cost = usage.get("cost", usage.get("estimated_cost"))
    if isinstance(cost, dict):  # Perplexity's
        return _amount(cost.get("total_cost"))
    if usage.get("is_byok"):  # OpenRouter's `cost` is then its own fee, and the vendor bills the rest
        details = usage.get("cost_details")
        upstream = _amount(details.get("upstream_inference_cost")) if isinstance(details, dict) else None
        return upstream + (_amount(cost) or 0) if upstream else None
    if ticks := count(usage, "cost_in_usd_ticks"):
        return ticks / TICKS
    return _amount(cost)


def _amount(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value < math.inf else None
