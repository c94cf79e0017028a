"""The clouds get from us what their official clients send.

Each test imports its client, or every run of the suite would spend two seconds on that as it collects.
"""

import pytest

from tests.providers.helpers import Fake, ask, llm, says, streams

pytestmark = [pytest.mark.anyio, pytest.mark.real]
HI = [{"role": "user", "content": "hi"}]
TOKEN = "eyJ0eXAiOiJKV1QifQ.eyJhdWQiOiJ4In0.c2ln"


def form_of(seen, *fields):
    headers = [seen.headers.get(name) for name in ("authorization", "api-key", "x-api-key")]
    return seen.url, headers, [seen.body.get(name) for name in fields]


@pytest.mark.parametrize("stream", [False, True])
async def test_vertex(serve, stream):
    import anthropic

    server = serve(streams("messages", "ok") if stream else says("messages", "ok"))
    model = "claude-sonnet-4-5@20250929"
    base = f"{server.url}/v1"
    with anthropic.AnthropicVertex(region="us-east5", project_id="p", access_token=TOKEN, base_url=base) as client:
        list(client.messages.create(model=model, max_tokens=9, messages=HI, **{"stream": True} if stream else {}))
    base += "/projects/p/locations/us-east5"
    await ask(llm("messages", server, model=model, api_base=base, api_key=lambda: TOKEN, stream=stream))
    theirs, ours = (form_of(seen, "model", "stream") for seen in server.requests)
    assert ours == theirs
    # Its client asks for a later version of the API than the one that we write.
    assert all("anthropic_version" in body for body in server.bodies)


async def test_azure_with_an_entra_token(serve):
    import openai

    server = serve(says("chat", "ok"))
    options = {"azure_endpoint": server.url, "api_version": "2024-10-21", "azure_ad_token_provider": lambda: TOKEN}
    with openai.AzureOpenAI(**options) as client:
        client.chat.completions.create(model="m", messages=HI)
    fake = Fake(says("chat", "ok"))
    host = "https://mine.openai.azure.com"
    query = {"api-version": "2024-10-21"}
    await ask(llm("chat", fake, api_base=f"{host}/openai/deployments/m", query=query, api_key=lambda: TOKEN))
    path, *rest = form_of(server.requests[0], "model", "messages")
    assert form_of(fake.requests[0], "model", "messages") == (host + path, *rest)
