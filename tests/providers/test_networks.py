"""Silent servers, proxies, certificates, compressed replies and forks."""

import gzip
import json
import shutil
import socket
import ssl
import subprocess
import sys
import tracemalloc
import zlib

import pytest

from openagents import ProviderError, Runtime
from tests.providers.helpers import Answer, Fake, ask, llm, says, streams

pytestmark = pytest.mark.anyio


def test_a_server_that_never_accepts_is_given_up_in_seconds():
    import trio.testing

    async def seconds_to_fail(api_base):
        with pytest.raises(ProviderError, match="trying to connect") as caught:
            await ask(llm("chat", None, api_base=api_base))
        assert caught.value.retryable
        return trio.current_time()

    with socket.create_server(("127.0.0.1", 0), backlog=0) as deaf, socket.create_connection(deaf.getsockname()):
        clock = trio.testing.MockClock(autojump_threshold=0.1)
        assert trio.run(seconds_to_fail, f"http://127.0.0.1:{deaf.getsockname()[1]}", clock=clock) == 5


async def test_no_proxy_takes_ranges_and_any_name_of_this_machine(serve, monkeypatch):
    proxy, server = serve(says("chat", "proxied")), serve(says("chat", "direct"))
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    for exempt, route in [
        ("10.0.0.0/8, 127.0.0.0/8", "direct"),
        ("localhost", "direct"),
        ("example.com [::1]", "direct"),
        ("10.0.0.0/8,not/a/range", "proxied"),
    ]:
        monkeypatch.setenv("NO_PROXY", exempt)
        assert (await ask(llm("chat", server))).text == route, exempt


async def test_loopback_is_direct_for_ollama_and_past_any_proxy_that_is_not_on_this_machine(serve, monkeypatch):
    proxy, server = serve(says("chat", "proxied")), serve(says("chat", "direct"))
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    assert (await ask(llm("chat", server, provider="ollama"))).text == "direct"
    monkeypatch.setenv("HTTP_PROXY", "http://elsewhere:no-port")
    assert (await ask(llm("chat", server))).text == "direct"


async def test_an_error_through_a_proxy_names_it_without_its_login(serve, monkeypatch):
    server, proxy = serve(says("chat", "direct")), serve(Answer("", 502), Answer("", 0, drop=True))
    address = proxy.url.removeprefix("http://")
    monkeypatch.setenv("HTTP_PROXY", f"me:secret@{address}")
    for _ in range(2):
        with pytest.raises(ProviderError, match=f"the proxy {address}.*NO_PROXY") as caught:
            await ask(llm("chat", server))
        assert "secret" not in str(caught.value)


async def test_a_certificate_error_says_what_to_set_and_the_env_file_sets_it(serve, tmp_path, monkeypatch):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", "our ca.pem"], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "our ca.pem", tmp_path / "key")
    config = llm("chat", serve(says("chat", "ok"), tls=tls))
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    with pytest.raises(ProviderError, match=r"certificate is not trusted.*SSL_CERT_FILE"):
        await ask(config)
    (tmp_path / "agent.json").write_text(json.dumps({"llm": config}))
    (tmp_path / ".env").write_text('SSL_CERT_FILE="our ca.pem"\r\n')
    async with Runtime.from_config(tmp_path / "agent.json") as runtime:
        assert await runtime.run(input_text="hi") == "ok"


async def test_a_compressed_stream_is_read_in_any_split():
    text = "long " * 40_000
    packed = gzip.compress(zlib.compress("".join(streams("chat", text)).encode()))
    for chunks in ([packed], [bytes([byte]) for byte in packed]):
        answer = Answer(chunks, headers={"content-encoding": "deflate, gzip"})
        assert (await ask(llm("chat", Fake(answer)))).text == text
    for encoding, words in [("gzip", "cut off"), ("br", "encoding"), ("gzip," * 4, "encoding")]:
        with pytest.raises(ProviderError, match=words):
            await ask(llm("chat", Fake(Answer("not packed", headers={"content-encoding": encoding}))))


@pytest.fixture(scope="module")
def gigabyte_gzipped_twice():
    packer = zlib.compressobj(wbits=31)
    start, repeated = (packer.compress(b"{" * 2**20) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return gzip.compress(start + repeated * 1024)


@pytest.mark.real
@pytest.mark.parametrize(("status", "words"), [(200, "64 MiB"), (500, "answered 500")])
async def test_a_small_body_that_unpacks_to_a_gigabyte_stays_within_the_limit(gigabyte_gzipped_twice, status, words):
    async def be_refused():
        fake = Fake(Answer(gigabyte_gzipped_twice, status, {"content-encoding": "gzip, gzip"}))
        with pytest.raises(ProviderError, match=words):
            await ask(llm("chat", fake))

    await be_refused()  # so that what a first request imports is not counted
    tracemalloc.start()
    try:
        await be_refused()
        assert tracemalloc.get_traced_memory()[1] < 80 * 2**20
    finally:
        tracemalloc.stop()


FORKS = """
import gc, json, os, signal, sys
from concurrent.futures import ThreadPoolExecutor
import anyio
from openagents import Agent

agent = Agent(llm=json.loads(sys.argv[1]))

def child():
    signal.alarm(20)
    failed = ThreadPoolExecutor().submit(anyio.run, agent.run, "child", backend=sys.argv[2]).result() != "ok"
    gc.collect()
    os._exit(failed)

async def main():
    await agent.run("before")
    if not (pid := os.fork()):
        child()
    assert os.waitpid(pid, 0)[1] == 0
    await agent.run("after")

anyio.run(main, backend=sys.argv[2])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="there is no fork")
@pytest.mark.real
def test_a_forked_child_opens_its_own_connection_and_leaves_its_parents_whole(serve, anyio_backend_name):
    server = serve(says("chat", "ok"))
    subprocess.run([sys.executable, "-c", FORKS, json.dumps(llm("chat", server)), anyio_backend_name], check=True)
    assert (len(server.requests), server.opened) == (3, 2)
