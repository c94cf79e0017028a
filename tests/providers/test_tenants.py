"""A key given as a value, and providers that are built for one run and dropped."""

import gc
import weakref

import pytest

from openagents import Agent, ConfigError, Host, Message, ProviderError, Request, load_config, registry
from tests.providers.helpers import PROVIDERS, Fake, ask, llm, refuses, says

pytestmark = pytest.mark.anyio

HELLO = Request([Message("user", "hi")])


@pytest.fixture
def build():
    host = Host(load_config({"llm": "mock"}))
    return lambda name, **options: registry.get("provider", name).target(host, model="m", **options)


async def test_api_key_outranks_the_variable_and_shows_nowhere(api, monkeypatch):
    monkeypatch.setenv("OURS", "operators-key")
    for key in ("sk-tenants-key", "tiny"):
        fake = Fake(refuses(f"Wrong key: {key}.", 401))
        with pytest.raises(ProviderError, match=r"Wrong key: \*\*\*\.$"):
            await ask(llm(api, fake, api_key=key, api_key_env="OURS"))
        headers = fake.requests[0].headers
        assert headers.get("x-api-key", headers.get("authorization")).removeprefix("Bearer ") == key


def test_an_unusable_key_is_refused_and_never_replaced_by_the_operators(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "operators-key")
    for key, words in [("", "api_key is empty"), ("secret\nsecret", "api_key holds")]:
        with pytest.raises(ConfigError, match=words) as caught:
            Agent(llm={"provider": "openai", "model": "m", "api_key": key})
        assert "secret" not in str(caught.value)


@pytest.mark.real
async def test_tenants_share_a_connection_and_what_was_learned_and_leave_nothing(build, serve):
    server = serve(lambda seen: refuses("stream_options") if "stream_options" in seen.body else says("chat", "ok"))
    dropped = []
    for tenant in range(100):
        provider = build("openai_compatible", api_base=server.url, api_key=f"key-{tenant}", stream=True)
        assert (await provider.complete(HELLO)).text == "ok"
        dropped.append(weakref.ref(provider))
    assert [seen.headers["authorization"] for seen in server.requests[1:]] == [f"Bearer key-{n}" for n in range(100)]
    assert server.opened == 1
    await provider.aclose()
    del provider
    gc.collect()
    assert not any(reference() for reference in dropped)


def test_a_provider_says_who_serves_it_and_not_with_what_key(build):
    for name, api_base, vendor_name in [
        ("openai", None, "openai"),
        ("openai_responses", None, "openai"),
        ("anthropic", None, "anthropic"),
        ("gemini", None, "gcp.gemini"),
        ("mistral", "http://localhost:1", "mistral_ai"),
        ("ollama", None, "ollama"),
        ("openai", "https://api.groq.com/openai/v1", "groq"),
        ("anthropic", "https://api.deepseek.com/anthropic", "deepseek"),
        ("openai_compatible", "https://r.openai.azure.com/openai/v1", "azure.ai.openai"),
        *((name, "http://me:secret@localhost:1/v1?key=secret", "") for name in PROVIDERS.values()),
    ]:
        provider = build(name, api_base=api_base, api_key="secret")
        assert provider.vendor_name == vendor_name
        assert provider.origin.startswith("m@http") and "secret" not in f"{provider.origin} {provider!r}"


@pytest.mark.parametrize("is_quoted", [True, False], ids=["quoted from the first request", "after an answer"])
@pytest.mark.parametrize(
    ("api", "words"),
    [
        ("chat", "stream_options"),
        ("chat", "max_completion_tokens"),
        ("chat", "Use the Responses API."),
        ("responses", "include"),
        ("messages", "cache_control"),
    ],
)
async def test_one_sessions_refusal_changes_no_other_sessions_requests(api, words, is_quoted):
    def server(seen):
        return says("responses" if seen.url.endswith("responses") else api, "ok")

    troubled = Fake(*[server] * (not is_quoted), refuses(f"Invalid: {words}"), server)
    well = Fake(server)
    for fake in (troubled, well):
        async with Agent(llm=llm(api, fake, stream=True, max_tokens=5)) as agent:
            for text in [words] if is_quoted else ["hi", "hi"]:
                await agent.run(text)
            await agent.run("hi")
    assert troubled.bodies[-1] == well.bodies[-1]


async def test_a_vague_refusal_does_not_turn_off_an_output_format():
    fake = Fake(refuses("Provider returned error"), says("chat", '{"a": 1}'))
    async with Agent(llm=llm("chat", fake)) as agent:
        for _ in range(2):
            await agent.run("hi", output_type=dict[str, int])
    assert "response_format" in fake.bodies[-1]
