"""The extra `prices` knows what a model costs and how large its window is. Configured values win."""

import decimal
import subprocess
import sys
from datetime import datetime
from itertools import product

import pytest

from openagents import Agent, Charge, ConfigError, Host, LimitExceeded, Usage, registry
from openagents.builtins.adapters.prices import ListedModel
from tests.providers.helpers import Fake, completion, listen, llm, message
from tests.window.vendor import Vendor, trims

pytest.importorskip("genai_prices")
pytestmark = pytest.mark.anyio
OPENAI = {"prompt_tokens": 1000, "completion_tokens": 100, "prompt_tokens_details": {"cached_tokens": 600}}
GEMINI = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1400}
CLAUDE = {"input_tokens": 100, "output_tokens": 100, "cache_read_input_tokens": 600, "cache_creation_input_tokens": 300}


def priced(model, **options):
    if model.startswith("claude"):
        return llm("messages", Fake(message("ok", **CLAUDE)), model=model, **options)
    usage = GEMINI if model.startswith("gemini") else OPENAI
    return llm("chat", Fake(completion(usage=usage, content="ok")), model=model, **options)


@pytest.mark.parametrize(
    ("model", "options", "millionths"),
    [
        ("gpt-4o-mini", {}, 400 * 0.15 + 600 * 0.075 + 100 * 0.6),
        ("claude-haiku-4-5", {}, 100 * 1 + 600 * 0.1 + 300 * 1.25 + 100 * 5),
        ("gemini-2.5-flash", {}, 1000 * 0.3 + 400 * 2.5),
        ("gpt-4o-mini", {"prices": {"input": 1, "output": 2}}, 1000 + 200),
        ("a-model-of-my-own", {}, 0),
    ],
)
async def test_cost(model, options, millionths):
    async with Agent(llm=priced(model, **options)) as agent:
        assert (await agent.run_detailed("hi")).usage.cost == pytest.approx(millionths / 1e6)


async def test_max_cost_needs_a_table_only_for_an_unknown_model():
    with pytest.raises(LimitExceeded, match="max_cost"):
        await Agent(llm=priced("gpt-4o-mini"), runtime={"max_cost": 0.0001}).run("hi")
    with pytest.raises(ConfigError, match="prices"):
        Agent(llm=priced("a-model-of-my-own"), runtime={"max_cost": 1})


def wrapper(model):
    class Limited:
        def __init__(self, host: Host):
            transport = Fake(completion(usage=OPENAI, content="ok"))
            self.inner = registry.get("provider", "openai").target(host, model=model, api_key="k", transport=transport)

        async def complete(self, request):
            return await self.inner.complete(request)

    return Limited


async def test_a_provider_that_wraps_another_keeps_its_cost_and_name():
    events = []
    async with Agent(llm=wrapper("gpt-4o-mini"), runtime={"max_cost": 1}) as agent:
        await listen(agent, events)
    [data] = [event.data for event in events if event.name == "model.completed"]
    assert (data["model"], data["vendor"]) == ("gpt-4o-mini", "openai")
    assert data["usage"].cost == pytest.approx((400 * 0.15 + 600 * 0.075 + 100 * 0.6) / 1e6)
    with pytest.raises(LimitExceeded, match="max_cost"):
        await Agent(llm=wrapper("gpt-4o-mini"), runtime={"max_cost": 0.0001}).run("hi")
    with pytest.raises(ConfigError, match=r"a-model-of-my-own.*prices"):
        await Agent(llm=wrapper("a-model-of-my-own"), runtime={"max_cost": 1}).run("hi")


@pytest.mark.parametrize(("options", "compacts"), [({}, True), ({"context_window": 100_000}, False)])
async def test_the_window_of_a_known_model(options, compacts):
    vendor = Vendor(orders=[20_000] * 5)
    async with vendor.agent(llm={"model": "gpt-3.5-turbo", **options}) as agent:
        await agent.run("go", session_id="s")
        assert bool(await trims(agent)) == compacts


@pytest.mark.real
def test_the_list_is_not_loaded_until_a_model_needs_it():
    code = (
        "import sys, openagents; openagents.Agent(llm='ollama:m'); openagents.Agent(llm='mock').run_sync('hi');"
        "assert 'genai_prices' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def check_against_the_library(provider, model):
    """One listing prices every request, so that its rates are used again: across tiers, terms, dates and hours."""
    import genai_prices
    import time_machine

    listed = ListedModel(provider, model)
    variants = [{}, *(each.when for each in (model.price_variants or ())[:2])]
    moments = ["2024-01-01T03:00Z", "2030-01-01T08:30Z", "2030-01-01T20:00Z"]
    for moment in moments if isinstance(model.prices, list) or model.price_variants else moments[:1]:
        for terms, read in product(variants, (0, 1000, 200_000, 200_001, 300_000)):
            usage = Usage(read, 70, read // 2, read // 4, 30)
            parts = {"cache_write_1h_tokens": read // 8, "output_reasoning_tokens": 30}
            counts = {"cache_read_tokens": read // 2, "cache_write_tokens": read // 4, **parts}
            with time_machine.travel(datetime.fromisoformat(moment), tick=False):
                theirs = genai_prices.Usage(input_tokens=read, output_tokens=70, **counts)
                expected = float(model.calc_price(theirs, provider, price_context=terms).total_price)
                cost = listed.cost(usage, Charge(usage, counts=parts, terms=terms))
            assert cost == pytest.approx(expected, rel=1e-12), (provider.id, model.id, moment, terms, read)


@pytest.mark.parametrize("name", ["gpt-4o", "claude-sonnet-4-5", "gemini-2.5-pro", "deepseek-chat", "o3"])
def test_kept_rates_give_what_the_library_would(name):
    from genai_prices.data_snapshot import get_snapshot

    check_against_the_library(*get_snapshot().find_provider_model(name, None, None, None))


def test_kept_rates_are_not_rounded_as_the_host_rounds_its_own_money():
    from genai_prices.data_snapshot import get_snapshot

    with decimal.localcontext(prec=3, traps=[decimal.Inexact]):
        check_against_the_library(*get_snapshot().find_provider_model("gemini-2.5-pro", None, None, None))


@pytest.mark.real
def test_kept_rates_give_what_the_library_would_for_every_model():
    from genai_prices.data_snapshot import get_snapshot

    for provider in get_snapshot().providers:
        for model in provider.models:
            check_against_the_library(provider, model)
