"""Addresses, keys and each vendor's habits. Every request here goes to a fake transport."""

import httpx
import pytest

from openagents import Agent, ConfigError, Message, ProviderError, Runtime, ToolCall, ToolSpec
from tests.providers.helpers import Fake, ask, refuses, says

pytestmark = pytest.mark.anyio

KEYS = {"OPENAI_API_KEY": "openai-key", "ANTHROPIC_API_KEY": "anthropic-key", "GROQ_API_KEY": "groq-key"}
KEYS |= {f"{name}_API_KEY": "other-key" for name in ("AZURE_OPENAI", "MISTRAL", "DEEPSEEK", "GEMINI")}
OPENAI, ANTHROPIC = {"authorization": "Bearer openai-key"}, {"x-api-key": "anthropic-key"}
CHAT = "/chat/completions"
AZURE = "https://r.openai.azure.com/openai/deployments/d"


@pytest.fixture
def keys(monkeypatch):
    for name, value in KEYS.items():
        monkeypatch.setenv(name, value)


async def sent(provider, api_base=None, *, asking=None, **options):
    fake = Fake(says({"anthropic": "messages", "openai_responses": "responses"}.get(provider, "chat"), "ok"))
    await ask({"provider": provider, "model": "m", "api_base": api_base, "transport": fake, **options}, **asking or {})
    return fake.requests[0]


def key_headers(seen):
    return {name: value for name, value in seen.headers.items() if name in ("authorization", "api-key", "x-api-key")}


ROUTES = [
    ("openai", None, f"https://api.openai.com/v1{CHAT}", OPENAI),
    ("openai_responses", None, "https://api.openai.com/v1/responses", OPENAI),
    ("anthropic", None, "https://api.anthropic.com/v1/messages", ANTHROPIC),
    ("anthropic", "http://localhost:1/v1/", "http://localhost:1/v1/messages", ANTHROPIC),
    ("anthropic", "http://localhost:1/v1/messages", "http://localhost:1/v1/messages", ANTHROPIC),
    ("anthropic", "https://example.com/anthropic", "https://example.com/anthropic/v1/messages", {}),
    ("ollama", None, f"http://127.0.0.1:11434/v1{CHAT}", {}),
    ("openai", "https://api.groq.com", f"https://api.groq.com{CHAT}", {"authorization": "Bearer groq-key"}),
    ("openai", "https://api.openai.com.example.com", f"https://api.openai.com.example.com{CHAT}", {}),
    ("openai_compatible", "https://api.openai.com/v1/", f"https://api.openai.com/v1{CHAT}", OPENAI),
    ("openai_compatible", f"http://[::1]:1/v1{CHAT}", f"http://[::1]:1/v1{CHAT}", {}),
    ("openai_compatible", "http://a:b@box/x%2Fy", f"http://box/x%2Fy{CHAT}", {"authorization": "Basic YTpi"}),
    ("openai_compatible", f"{AZURE}?api-version=1", f"{AZURE}{CHAT}?api-version=1", {"api-key": "other-key"}),
]


async def test_each_host_is_sent_its_own_key_and_no_other(keys):
    for provider, api_base, url, headers in ROUTES:
        seen = await sent(provider, api_base)
        assert (seen.url, key_headers(seen)) == (url, headers)
    assert (await sent("anthropic")).headers["anthropic-version"] == "2023-06-01"


async def test_variables_give_the_address(keys, monkeypatch):
    for provider, variable, value, url, headers in [
        ("openai", "OPENAI_BASE_URL", "https://Example.com:443/v1", f"https://example.com/v1{CHAT}", OPENAI),
        ("anthropic", "ANTHROPIC_BASE_URL", "https://example.com", "https://example.com/v1/messages", ANTHROPIC),
        ("ollama", "OLLAMA_HOST", "0.0.0.0", f"http://127.0.0.1:11434/v1{CHAT}", {}),
        ("ollama", "OLLAMA_HOST", "box:1", f"http://box:1/v1{CHAT}", {}),
        ("ollama", "OLLAMA_HOST", "http://box:1/v1/", f"http://box:1/v1{CHAT}", {}),
    ]:
        monkeypatch.setenv(variable, value)
        seen = await sent(provider)
        assert (seen.url.replace(":443", ""), key_headers(seen)) == (url, headers)


async def test_a_shorthand_works_by_an_env_file_alone(serve, tmp_path):
    server = serve(says("chat", "ok"))
    (tmp_path / "agent.json").write_text('{"llm": "openai:llama3:8b"}')
    (tmp_path / ".env").write_text(f"OPENAI_BASE_URL={server.url}/v1\nOPENAI_API_KEY=from-the-file\n")
    async with Runtime.from_config(tmp_path / "agent.json") as runtime:
        assert await runtime.run(input_text="hi") == "ok"
    assert (server.bodies[0]["model"], server.requests[0].headers["authorization"]) == (
        "llama3:8b",
        "Bearer from-the-file",
    )


def compatible(**options):
    return {"provider": "openai_compatible", "model": "m", "api_base": "https://example.com/v1", **options}


def test_mistakes_are_named_when_the_agent_is_built(monkeypatch):
    monkeypatch.setenv("BROKEN_KEY", "secret\nsecret")
    for config, words in [
        ("openai:m", "OPENAI_API_KEY"),
        ("anthropic:m", "ANTHROPIC_API_KEY"),
        ("openai", "model"),
        ("openai_compatible:m", "api_base"),
        (compatible(api_key_env="MY_KEY"), "MY_KEY"),
        (compatible(api_key_env="sk-secret"), "not the key itself"),
        (compatible(api_key_env="BROKEN_KEY"), "BROKEN_KEY"),
        (compatible(api_base="localhost:8080"), "must be a URL"),
        (compatible(headers={"x-a": "secret\r\nx-b: 1"}), "x-a"),
    ]:
        with pytest.raises(ConfigError, match=words) as caught:
            Agent(llm=config)
        assert "secret" not in str(caught.value)


def test_a_local_server_needs_no_key():
    for host in ("localhost", "127.0.0.1", "[::1]", "192.168.1.5", "vllm", "host.docker.internal"):
        assert Agent(llm=compatible(api_base=f"http://{host}:1/v1", api_key_env="UNSET_KEY"))


async def test_a_local_server_that_wants_a_key_has_its_variable_named():
    for variable, words in [("UNSET_KEY", "UNSET_KEY is not set"), ("sk-secret", "not the key"), (None, "api_key_env")]:
        config = compatible(api_base="http://localhost/v1", api_key_env=variable, transport=Fake(refuses("No.", 401)))
        with pytest.raises(ProviderError, match=words) as caught:
            await ask(config)
        assert "secret" not in str(caught.value)


async def test_no_key_reaches_an_error(keys):
    fake = Fake(refuses("Refused: openai-key, header-secret and query-secret.", 401))
    secrets = {"headers": {"X-Token": "header-secret"}, "query": {"key": "query-secret"}}
    with pytest.raises(ProviderError, match=r"401: Refused: \*\*\*, \*\*\* and \*\*\*\.$"):
        await ask(compatible(api_key_env="OPENAI_API_KEY", transport=fake, **secrets))


async def test_httpxs_own_mock_transport_works():
    transport = httpx.MockTransport(lambda request: httpx.Response(200, json=says("chat", request.url.host)))
    assert (await ask(compatible(transport=transport))).text == "example.com"


async def test_the_output_cap_has_each_servers_name(keys):
    for provider, api_base, name in [
        ("openai", None, "max_completion_tokens"),
        ("openai_compatible", AZURE, "max_completion_tokens"),
        ("openai_compatible", "https://api.mistral.ai/v1", "max_tokens"),
        ("ollama", None, "max_tokens"),
        ("openai_responses", None, "max_output_tokens"),
        ("anthropic", None, "max_tokens"),
    ]:
        body = (await sent(provider, api_base, max_tokens=5)).body
        assert {key: value for key, value in body.items() if key.startswith("max_")} == {name: 5}


async def test_another_models_calls_are_dressed_for_each_vendor(keys):
    call = Message("assistant", tool_calls=[ToolCall("t", id="call_1")])
    tools = [ToolSpec("t", "", {"type": "object", "additionalProperties": False})]
    asking = {"messages": [Message("user", "hi"), call, Message("user", "and?")], "tools": tools}

    async def body(host):
        return (await sent("openai_compatible", f"https://{host}/v1", asking=asking, stream=True)).body

    mistral = await body("api.mistral.ai")
    assert [item["role"] for item in mistral["messages"]] == ["user", "assistant", "tool", "assistant", "user"]
    assert len(mistral["messages"][2]["tool_call_id"]) == 9 and "stream_options" not in mistral
    assert (await body("api.deepseek.com"))["messages"][1]["reasoning_content"] == ""
    assert "reasoning_content" not in str(await body("api.groq.com"))
    gemini = str(await body("generativelanguage.googleapis.com"))
    assert "thought_signature" in gemini and "additionalProperties" not in gemini
