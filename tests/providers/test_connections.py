"""Connections are reused, belong to one loop and are released; proxy and CA variables are honoured."""

import gc
import shutil
import socket
import ssl
import subprocess
import threading
from types import SimpleNamespace

import anyio
import pytest

from openagents import Agent, ProviderError
from openagents.builtins.providers import pools
from openagents.builtins.providers.transport import Endpoint
from tests.providers.helpers import ask, llm, refuses, says, sse, streams

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("error")]


async def test_one_connection_serves_every_kind_of_reply_until_aclose(api, serve):
    server = serve(streams(api, "ok"), refuses("busy", 503, {"retry-after": "0"}), says(api, "ok"))
    async with Agent(llm=llm(api, server, max_retries=1)) as agent:
        assert [await agent.run("hi") for _ in range(3)] == ["ok"] * 3
    assert server.opened == 1 and server.all_closed()


async def test_a_connection_is_replaced_once_it_has_been_idle_for_30_seconds(serve, monkeypatch):
    first, other, opened = serve(says("chat", "ok")), serve(says("chat", "ok")), []
    async with Agent(llm="inherit") as agent:
        for second, server in ((0, first), (10, first), (31, other), (45, first), (74, first)):
            monkeypatch.setattr(pools, "time", SimpleNamespace(monotonic=lambda now=second: now))
            await agent.run("hi", llm=llm("chat", server))
            opened.append(first.opened)
    assert opened == [1, 1, 1, 2, 2]


async def test_requests_in_flight_have_a_connection_each_and_keep_it(serve):
    together = threading.Barrier(8, timeout=30)
    server = serve([together.wait, says("chat", "ok")])
    async with Agent(llm=llm("chat", server)) as agent:
        for _ in range(2):
            async with anyio.create_task_group() as tasks:
                for _ in range(8):
                    tasks.start_soon(agent.run, "hi")
    assert server.opened == 8 and server.all_closed()


def test_each_loop_releases_its_connections_as_it_ends(serve):
    server = serve(says("chat", "ok"))
    agent = Agent(llm=llm("chat", server))
    for backend in ("asyncio", "trio") * 2:
        assert anyio.run(agent.run, "hi", backend=backend) == "ok"
        assert server.all_closed()


async def test_a_stream_that_is_left_or_fails_midway_closes_cleanly(serve):
    server = serve()
    start = streams("chat", "a")[:1]
    server.answers = [[*start, server.hang], [*start, *sse({"error": "broken"}), server.hang]]
    async with Agent(llm=llm("chat", server)) as agent:
        async with agent.stream(input_text="hi") as events:
            async for event in events:
                if event.name == "model.delta":
                    break
        with pytest.raises(ProviderError, match="broken"):
            await agent.run("hi")
    gc.collect(1)
    server.over.set()
    assert server.all_closed()


async def test_a_server_that_is_down_is_worth_retrying():
    with socket.socket() as deaf, pytest.raises(ProviderError, match="ConnectError") as caught:
        deaf.bind(("127.0.0.1", 0))
        await ask(llm("chat", None, api_base=f"http://127.0.0.1:{deaf.getsockname()[1]}"))
    assert (caught.value.retryable, caught.value.status) == (True, None)


async def test_proxy_variables(serve, monkeypatch):
    proxy, server = serve(says("chat", "proxied")), serve(says("chat", "direct"))
    monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("http://", "me:word@"))
    assert (await ask(llm("chat", server))).text == "proxied"
    assert proxy.requests[0].url == f"{server.url}/v1/chat/completions"
    assert "proxy-authorization" in proxy.requests[0].headers
    monkeypatch.setenv("no_proxy", "example.com, 127.0.0.1")
    assert (await ask(llm("chat", server))).text == "direct"


@pytest.mark.real
async def test_tls_trusts_the_named_certificate_and_tunnels_through_a_proxy(serve, monkeypatch, tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    server = serve(says("chat", "ok"), tls=tls)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with pytest.raises(ProviderError, match="CERTIFICATE_VERIFY_FAILED") as caught:
        await ask(llm("chat", server))
    assert not caught.value.retryable
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing"))
    with pytest.raises(ProviderError, match="SSL_CERT_FILE"):
        await ask(llm("chat", server))
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    assert (await ask(llm("chat", server))).text == "ok"
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("https_proxy", serve().url)  # it knows no CONNECT, and says so
    with pytest.raises(ProviderError, match="ProxyError: 501"):
        await ask(llm("chat", server))


async def test_an_endpoint_posts_any_json(serve):
    server = serve({"data": [1]})
    endpoint = Endpoint({"KEY": "k"}, server.url, "embeddings", api_key_env="KEY")
    assert await endpoint.post_json({"input": "天气"}) == {"data": [1]}
    await endpoint.aclose()
    assert (server.requests[0].url, server.bodies) == ("/embeddings", [{"input": "天气"}])
