"""No key reaches an event or the journal by way of a provider's failure, and no error shows one that was sent."""

import json
from traceback import format_exception

import httpx
import pytest

from openagents import Agent, ProviderError
from tests.providers.helpers import Answer, Fake, llm, refuses

pytestmark = pytest.mark.anyio
KEY = "sk-0123456789/abc+def"


async def told(config):
    """The error with its causes, and all that the events and the journal hold."""
    events, error = [], ""
    async with Agent(llm=config) as agent:
        agent.events.subscribe("*", events.append)
        try:
            await agent.run("hi", session_id="s")
        except ProviderError as raised:
            error = "".join(format_exception(raised))
        records = await agent.runtime.records("s")
    return error, str([[event.data for event in events], [record.data for record in records]])


def failing(request):
    raise RuntimeError(f"GET https://models.example/?key={KEY} failed")


async def test_a_foreign_exception_is_quoted_only_to_the_caller():
    error, public = await told({"provider": failing})
    assert KEY in error and KEY not in public and "RuntimeError" in public


async def test_a_foreign_exception_that_a_fallback_makes_good_is_logged(caplog):
    _, public = await told({"provider": failing, "fallbacks": ["mock"]})
    assert KEY in caplog.text and KEY not in public and "RuntimeError" in public


@pytest.mark.parametrize("option", ["api_key", "api_key_env"])
async def test_a_configured_key_is_masked_whoever_raises(option, monkeypatch):
    class Own:
        def __init__(self, api_key=None, api_key_env=None):
            pass

        def complete(self, request):
            raise ProviderError(f"Bad key {KEY}", status=401)

    monkeypatch.setenv("OURS", KEY)
    error, public = await told({"provider": Own, option: KEY if option == "api_key" else "OURS"})
    assert "Bad key ***" in error and KEY not in error + public


@pytest.mark.parametrize(
    "options",
    [
        {"headers": {"x-api-key": KEY}},
        {"headers": {"cookie": f"session={KEY}; theme=dark"}},
        {"query": {"key": KEY}},
        {"body": {"mcp_servers": [{"authorization_token": KEY}]}},
        {"api_base": "http://me:sk-0123456789%2Fabc+def@localhost/v1"},
    ],
    ids=["header", "cookie", "query", "body", "password"],
)
async def test_a_secret_that_was_sent_is_masked_however_it_comes_back(options):
    def broken(request):
        raise RuntimeError(f"Cannot send {KEY}")

    escaped = json.dumps({"sent": KEY}).replace("/", "\\/")
    cut = "<br>" * 996 + f"Bad {KEY}"
    servers = [Fake(refuses(f"Bad {KEY}")), Fake(refuses(escaped)), Fake(Answer(cut, 400)), httpx.MockTransport(broken)]
    for transport in servers:
        error, public = await told(llm("chat", transport, **options))
        assert error and "0123456" not in error + public
