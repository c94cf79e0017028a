"""A run costs what its user is charged: for searches, caches and tiers, and for requests that break off."""

import anyio
import pytest

from openagents import Agent, Charge, ConfigError, Host, LimitExceeded, ProviderError, Reply, Usage, hook, registry
from tests.providers.helpers import (
    Answer,
    Fake,
    ask,
    block_events,
    chunk,
    completion,
    listen,
    llm,
    message,
    output_text,
    refuses,
    response,
    says,
    sse,
    streams,
)

pytest.importorskip("genai_prices")
pytestmark = [pytest.mark.anyio, pytest.mark.real]
SONNET = "claude-sonnet-4-5"
TABLE = {"input": 3, "output": 15}
CHAT = {"prompt_tokens": 1000, "completion_tokens": 100}
RESPONSES = {"input_tokens": 1000, "output_tokens": 100}
SEARCHED = message("ok", input_tokens=5000, server_tool_use={"web_search_requests": 10})
FOR_AN_HOUR = message("ok", cache_creation_input_tokens=30_000, cache_creation={"ephemeral_1h_input_tokens": 20_000})
PRIORITY = completion(usage=CHAT, content="ok") | {"service_tier": "priority"}
GPT_5 = 0.00125 + 0.001
ADVICE = {"type": "advisor_message", "model": "claude-opus-4-5", "input_tokens": 1000, "output_tokens": 100}
LOOKUPS = [
    {"type": "web_search_call", "action": {"type": "search"}},
    {"type": "web_search_call", "action": {"type": "open_page"}},
    {"type": "file_search_call"},
]
DRAWING = {"image_gen": {"input_tokens": 100, "output_tokens": 4000, "total_tokens": 4100}}


def chat(**usage):
    return completion(usage=CHAT | usage, content="ok")


CASES = {
    "searches": ("messages", SONNET, SEARCHED, {}, 0.115),
    "searches by a table": ("messages", "m", SEARCHED, {"prices": TABLE}, 0.115),
    "searches at one's own price": ("messages", "m", SEARCHED, {"prices": TABLE | {"web_search": 0.002}}, 0.035),
    "an hour's cache": ("messages", SONNET, FOR_AN_HOUR, {}, 0.12 + 0.0375),
    "an hour's cache by a table": ("messages", "m", FOR_AN_HOUR, {"prices": TABLE}, 0.12 + 0.0375),
    "priority": ("chat", "gpt-5", PRIORITY, {}, 2 * GPT_5),
    "priority, streamed": (
        "chat",
        "gpt-5",
        sse(chunk("stop", content="ok") | {"service_tier": "priority"}, {"usage": CHAT}, "[DONE]"),
        {},
        2 * GPT_5,
    ),
    "priority by a table": ("chat", "gpt-5", PRIORITY, {"prices": TABLE}, 2 * 0.0045),
    "a table's own tier": ("chat", "m", PRIORITY, {"prices": TABLE | {"tiers": {"priority": 3}}}, 3 * 0.0045),
    "flex": ("responses", "gpt-5", response(output_text("ok"), usage=RESPONSES, service_tier="flex"), {}, GPT_5 / 2),
    "only in the US": ("messages", SONNET, message("ok", input_tokens=1000, inference_geo="us"), {}, 0.0033),
    "an advisor": ("messages", SONNET, message("ok", input_tokens=1000, iterations=[ADVICE]), {}, 0.003 + 0.0075),
    "OpenAI's searches": (
        "responses",
        "gpt-5",
        response(*LOOKUPS, output_text("ok"), usage=RESPONSES),
        {},
        GPT_5 + 0.0125,
    ),
    "a drawing": (
        "responses",
        "gpt-5",
        response(output_text("ok"), usage=RESPONSES, tool_usage=DRAWING),
        {},
        GPT_5 + 0.1605,
    ),
    "the model behind a deployment": ("chat", "mine", chat() | {"model": "gpt-5-2025-08-07"}, {}, GPT_5),
    "a router's figure": ("chat", "gpt-5", chat(cost=2), {}, 2),
    "a router's figure above a table's": ("chat", "m", chat(cost=2), {"prices": TABLE}, 0.0045),
    "a router's figure below a table's": ("chat", "m", chat(cost=0.001), {"prices": TABLE}, 0.0045),
    "a router's free reply": ("chat", "gpt-5", chat(cost=0), {}, 0),
    "a router with one's own key": (
        "chat",
        "m",
        chat(cost=0.01, is_byok=True, cost_details={"upstream_inference_cost": 0.2}),
        {},
        0.21,
    ),
    "a router's figure for Messages": ("messages", SONNET, message("ok", input_tokens=9, cost=0.5), {}, 0.5),
    "xAI's figure": ("chat", "m", chat(cost_in_usd_ticks=5 * 10**9), {}, 0.5),
    "Perplexity's figure": ("chat", "m", chat(cost={"total_cost": 0.5}), {}, 0.5),
    "LiteLLM's figure": ("chat", "m", Answer(chat(), headers={"x-litellm-response-cost": "2.5e-05"}), {}, 0.000025),
    "more audio than input": ("chat", "gpt-5", chat(prompt_tokens_details={"audio_tokens": 5000}), {}, GPT_5),
}


@pytest.mark.parametrize(("api", "model", "answer", "options", "cost"), CASES.values(), ids=CASES)
async def test_cost(serve, api, model, answer, options, cost):
    assert (await ask(llm(api, serve(answer), model=model, **options))).usage.cost == pytest.approx(cost)


@pytest.mark.parametrize("prices", [{"input": 10}, {"output": 10}, {"web_search": 0.002}])
def test_half_a_table_makes_no_token_free(prices):
    with pytest.raises(ConfigError, match=r"prices.*0 for tokens that are free"):
        Agent(llm=llm("chat", Fake(chat()), prices=prices))


async def test_a_host_has_its_own_rates():
    config = llm("chat", Fake(chat()), model="gpt-oss-120b", api_base="https://api.cerebras.ai/v1", api_key="k")
    assert (await ask(config)).usage.cost == pytest.approx((1000 * 0.35 + 100 * 0.75) / 1e6)


async def test_a_table_below_the_servers_figure_says_so(caplog, anyio_backend_name):
    await ask(llm("chat", Fake(chat(cost=1)), model=f"low-{anyio_backend_name}", prices=TABLE))
    assert "charges more" in caplog.text


async def test_one_tenants_unpriced_tier_stops_no_other():
    fake = Fake(chat() | {"service_tier": "gold"}, chat())
    budget = {"type": "budget", "config": {"max_cost": 9, "by": ["tenant"]}}
    async with Agent(llm=llm("chat", fake, model="m", prices=TABLE), hooks=[budget]) as agent:
        with pytest.raises(ConfigError, match='"tiers"'):
            await agent.run("hi", metadata={"tenant": "gold"})
        assert (await agent.run_detailed("hi", metadata={"tenant": "plain"})).usage.cost == pytest.approx(0.0045)


CAPS = [{"runtime": {"max_cost": 9}}, {"hooks": [{"type": "budget", "config": {"max_cost": 9}}]}]


@pytest.mark.parametrize("cap", CAPS)
@pytest.mark.parametrize("pricing", [{"model": "m", "prices": TABLE}, {"model": "gpt-5"}])
async def test_no_cap_goes_on_in_a_tier_that_nothing_prices(cap, pricing):
    fake = Fake(chat() | {"service_tier": "gold"})
    async with Agent(llm=llm("chat", fake, **pricing), **cap) as agent:
        for _ in range(2):
            with pytest.raises(ConfigError, match='"tiers"'):
                await agent.run("hi")
    assert len(fake.requests) == (1 if "hooks" in cap else 2)


@pytest.mark.parametrize("cap", CAPS)
@pytest.mark.parametrize(
    ("tier", "pricing", "stated", "cost"),
    [
        ("gold", {"model": "m", "prices": TABLE | {"tiers": {"gold": 1}}}, {}, 0.0045),
        ("gold", {"model": "gpt-5"}, {"cost": 0.5}, 0.5),
        ("flex", {"model": "m", "prices": TABLE}, {}, 0.0045),
        ("priority", {"model": "gpt-5"}, {}, 2 * GPT_5),
    ],
)
async def test_a_cap_goes_on_in_a_tier_whose_price_is_bounded(cap, tier, pricing, stated, cost):
    async with Agent(llm=llm("chat", Fake(chat(**stated) | {"service_tier": tier}), **pricing), **cap) as agent:
        assert (await agent.run_detailed("hi")).usage.cost == pytest.approx(cost)


@pytest.mark.parametrize("provider", ["openai_compatible", "openai"])
@pytest.mark.parametrize(
    "model", ["deepseek-r1-distill-qwen-7b", "mistral-7b", "gpt-oss-20b", "claude-3-7-sonnet-reasoning-gemma3-12b"]
)
async def test_a_local_model_has_neither_the_hosted_price_nor_window(serve, provider, model):
    windows = []

    @hook
    async def around_model(request, send):
        windows.append(send.window)
        return await send(request)

    config = llm("chat", serve(chat() | {"model": model}), provider=provider, model=model)
    async with Agent(llm=config, hooks=[around_model]) as agent:
        assert ((await agent.run_detailed("hi")).usage.cost, windows) == (0, [None])
    with pytest.raises(ConfigError, match="prices"):
        Agent(llm=config, runtime={"max_cost": 1})


@pytest.mark.parametrize("api", ["chat", "responses"])
async def test_claude_is_cached_through_openrouter(api):
    async def marks(model, *answers, **options):
        fake = Fake(*answers, says(api, "ok"))
        await ask(llm(api, fake, model=model, api_base="https://openrouter.ai/api/v1", api_key="k", **options))
        return [body.get("cache_control") for body in fake.bodies]

    mark = {"type": "ephemeral"}
    assert await marks("anthropic/claude-sonnet-4.5") == [mark]
    assert await marks("anthropic/claude-sonnet-4.5", body={"cache_control": None}) == [None]
    assert await marks("openai/gpt-5") == [None]
    pinned = refuses("No endpoints found that support automatic caching (top-level cache_control).", 404)
    assert await marks("anthropic/claude-sonnet-4.5", pinned) == [mark, None]


STATED = sse(
    {"type": "message_start", "message": message(stop=None, input_tokens=80_000, output_tokens=1)},
    *block_events(0, {"type": "text", "text": ""}, {"type": "text_delta", "text": "word " * 80})[:2],
)


def wrapped(config):
    class Wrapper:
        def __init__(self, host: Host):
            self.inner = registry.get("provider", "anthropic").target(host, SONNET, config["api_base"])

        async def complete(self, request):
            return await self.inner.complete(request)

        async def aclose(self):
            await self.inner.aclose()

    return Wrapper


@pytest.mark.parametrize(("limits", "written"), [({}, 1), ({"max_cost": 9}, 100)])
@pytest.mark.parametrize("wrap", [dict, wrapped])
async def test_a_stream_that_is_stopped_is_counted(serve, limits, written, wrap):
    server = serve()
    server.answers = [[*STATED, server.hang]]
    async with Agent(llm=wrap(llm("messages", server, model=SONNET)), runtime=limits) as agent:
        async with agent.stream(input_text="hi", session_id="s") as stream:
            async for event in stream:
                if event.name == "model.delta":
                    break
        usage = (await agent.runtime.session("s")).usage
    assert (usage.input_tokens, usage.output_tokens) == (80_000, written)
    assert usage.cost == pytest.approx(0.24 + written * 15e-6)


FAILING = {
    "messages": Answer(STATED, drop=True),
    "chat": sse({"error": {"message": "upstream failed", "code": 502}, "usage": {"prompt_tokens": 80_000}}),
    "responses": sse(
        {"type": "response.failed", "response": {"error": {"code": "server_error"}, "usage": {"input_tokens": 80_000}}}
    ),
}


async def test_a_stream_that_fails_is_counted(serve, api):
    events = []
    async with Agent(llm=llm(api, serve(FAILING[api]), prices={"input": 1, "output": 0})) as agent:
        with pytest.raises(ProviderError) as caught:
            await listen(agent, events, session_id="s")
        assert caught.value.usage.cost == (await agent.runtime.session("s")).usage.cost == pytest.approx(0.08)
    ends = [event for event in events if event.name in ("model.failed", "model.completed")]
    assert [(event.name, event.data["usage"].input_tokens) for event in ends] == [("model.failed", 80_000)]


async def test_failed_attempts_count_towards_the_run_and_its_limit(serve):
    def config(*answers):
        failing = llm("messages", serve(FAILING["messages"]), prices={"input": 1, "output": 0})
        return failing | {"fallbacks": [llm("chat", serve(*answers), prices={"input": 1, "output": 0})]}

    async with Agent(llm=config(chat())) as agent:
        result = await agent.run_detailed("hi", session_id="s")
        assert result.usage == (await agent.runtime.session("s")).usage
        assert (result.usage.input_tokens, result.usage.model_calls) == (81_000, 1)
    async with Agent(llm=config(refuses("never asked")), runtime={"max_cost": 0.05}) as agent:
        with pytest.raises(LimitExceeded):
            await agent.run("hi")


@pytest.mark.parametrize("api", ["chat", "responses"])
async def test_under_a_limit_a_stream_that_stated_nothing_is_estimated(serve, api):
    server = serve(Answer(streams(api, "word " * 80)[:-1], drop=True))
    async with Agent(llm=llm(api, server), runtime={"max_total_tokens": 9000}) as agent:
        with pytest.raises(ProviderError) as caught:
            await agent.run("word " * 800)
    assert (caught.value.usage.input_tokens, caught.value.usage.output_tokens) == (1004, 100)


async def test_a_request_that_a_hook_cancels_is_journaled():
    async def complete(request):
        try:
            scope.cancel()
            await anyio.sleep_forever()
        finally:
            request.on_charge(Charge(Usage(500, cost=0.25)))

    @hook
    async def around_model(request, send):
        with scope:
            await send(request)
        return Reply("my own")

    scope = anyio.CancelScope()
    async with Agent(llm=complete, hooks=[around_model]) as agent:
        result = await agent.run_detailed("hi", session_id="s")
        assert result.usage == (await agent.runtime.session("s")).usage == Usage(500, cost=0.25)
