"""On asyncio, httpx's own transport and that of `speedups` behave alike, however a server behaves."""

import asyncio
import base64
import gzip
import json
import re
import select
import shutil
import socket
import ssl
import struct
import subprocess
import sys
import threading
import traceback
from contextlib import nullcontext, suppress

import anyio
import psutil
import pytest

from openagents import Agent, Message, ProviderError
from openagents.builtins.providers import http_exchange, transport
from tests.providers.helpers import Answer, Fake, ask, llm, says, streams

aiohttp = pytest.importorskip("aiohttp")
httpx_aiohttp = pytest.importorskip("httpx_aiohttp")
pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("error")]

OK = json.dumps(says("chat", "ok")).encode()
CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
KEY = "sk-" + "secret" * 3


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True, params=["speedups", "httpx"])
def speedups(request, monkeypatch, caplog):
    monkeypatch.setenv("OPENAGENTS_NO_SPEEDUPS", "" if request.param == "speedups" else "1")
    yield request.param == "speedups"
    assert [record for record in caplog.get_records("call") if record.name.startswith(("asyncio", "aiohttp"))] == []


def whole(body=OK, status=b"200 OK", headers=b""):
    return b"HTTP/1.1 %s\r\n%scontent-length: %d\r\n\r\n%s" % (status, headers, len(body), body)


def framed(*chunks):
    return b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks)


def read_head(connection):
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        head += connection.recv(1) or b"\r\n\r\n"
    return head.decode()


def read_request(connection):
    length = re.search(r"content-length: (\d+)", read_head(connection), re.IGNORECASE)
    left = int(length[1]) if length else 0
    while left and (piece := connection.recv(left)):
        left -= len(piece)


class RawServer:
    """Hands each connection to a function, and then closes it. For bytes, it reads a request and sends them."""

    def __init__(self, behaviour, tls):
        self.behaviour, self.tls = behaviour, tls
        self.over, self.hung_up = threading.Event(), threading.Semaphore(0)
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=128)
        self.port = self.listener.getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.thread = threading.Thread(target=self.accept, daemon=True)
        self.thread.start()

    def accept(self):
        with self.listener:
            while (connection := self.listener.accept()[0]) and not self.over.is_set():
                threading.Thread(target=self.handle, args=[connection], daemon=True).start()
            connection.close()

    def handle(self, plain):
        with suppress(OSError), self.tls.wrap_socket(plain, server_side=True) if self.tls else plain as connection:
            if callable(self.behaviour):
                self.behaviour(connection)
            else:
                read_request(connection)
                connection.sendall(self.behaviour)
        self.hung_up.release()

    def stop(self):
        self.over.set()
        socket.create_connection(("127.0.0.1", self.port)).close()
        self.thread.join()

    def llm(self, **options):
        return llm("chat", None, api_base=self.url, **options)

    def has_clients(self):
        process = psutil.Process()
        connections = getattr(process, "net_connections", None) or process.connections  # its name before psutil 6
        return any(x.raddr and x.raddr.port == self.port for x in connections("tcp4"))


@pytest.fixture
def raw():
    servers = []

    def start(behaviour, tls=None):
        servers.append(RawServer(behaviour, tls))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key -out cert"
    command += " -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
def tls(certificate, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate / "cert"))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate / "cert", certificate / "key")
    return context


@pytest.fixture(params=["http", "https"])
def any_tls(request):
    return request.getfixturevalue("tls") if request.param == "https" else None


def test_speedups_serve_asyncio_unless_turned_off_or_outranked(serve, speedups, monkeypatch):
    sent, send = [], httpx_aiohttp.AiohttpTransport.handle_async_request
    monkeypatch.setattr(
        httpx_aiohttp.AiohttpTransport, "handle_async_request", lambda *given: sent.append(given) or send(*given)
    )
    server = serve(says("chat", "ok"))
    anyio.run(ask, llm("chat", server), backend="trio")
    anyio.run(ask, llm("chat", Fake(says("chat", "ok"))))
    assert not sent
    anyio.run(ask, llm("chat", server))
    assert len(sent) == speedups


@pytest.mark.real
@pytest.mark.parametrize(
    "lack", ["sys.modules['httpx_aiohttp'] = None", "importlib.metadata.version = lambda name: '0.1.8'"]
)
def test_httpx_serves_when_the_extra_is_missing_or_too_old(serve, lack):
    program = f"""
import asyncio, importlib.metadata, sys
from openagents import Agent
{lack}
assert asyncio.run(Agent(llm={llm("chat", serve(says("chat", "ok")))}).run("hi")) == "ok"
assert "httpcore" in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


async def test_a_request_has_only_its_own_headers_and_no_cookie_or_netrc_login(serve, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login me password word\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    server = serve(Answer(says("chat", "ok"), headers={"set-cookie": "tenant=first"}))
    base = server.url.replace("127.0.0.1", "localhost")  # a cookie jar ignores bare addresses
    async with Agent(llm=llm("chat", None, api_base=base, api_key=KEY)) as first:
        await first.run("hi")
        await ask(llm("chat", None, api_base=f"{base}/a%2Fb", query={"q": "a b&ü"}))
    second = server.requests[1]
    assert sorted(second.headers) == ["content-length", "content-type", "host", "user-agent"]
    assert (second.url, server.opened) == ("/a%2Fb/chat/completions?q=a+b%26%C3%BC", 1)


async def test_a_header_is_sent_in_utf8(raw):
    heads = []
    server = raw(
        lambda connection: (heads.append(read_head(connection)), connection.sendall(whole()), server.over.wait())
    )
    await ask(server.llm(headers={"x-city": "北京"}))
    assert "x-city: 北京\r\n" in heads[0]


async def test_a_redirect_is_not_followed(serve):
    elsewhere = serve(says("chat", "ok"))
    with pytest.raises(ProviderError, match="answered 307"):
        await ask(llm("chat", serve(Answer("", 307, {"location": elsewhere.url}))))
    assert not elsewhere.opened


STREAM = "".join(streams("chat", "o", "k")).encode()
ODD_BUT_WHOLE = {
    "a reason in Latin-1": whole(status=b"200 Tr\xe8s bien"),
    "no reason": whole(status=b"200"),
    "a header in Latin-1": whole(headers=b"server: caf\xe9\r\n"),
    "a long header": whole(headers=b"x-trace: %s\r\n" % (b"a" * 50_000)),
    "many headers": whole(headers=b"x-hop: a\r\n" * 500),
    "repeated headers": whole(headers=b"content-type: application/json\r\nserver: a\r\n" * 2),
    "bare line feeds": whole().replace(b"\r\n", b"\n"),
    "early hints": b"HTTP/1.1 103 Early Hints\r\n\r\n" + whole(),
    "ended by hanging up": b"HTTP/1.0 200 OK\r\n\r\n" + OK,
    "compressed": whole(gzip.compress(OK), headers=b"content-encoding: gzip\r\n"),
    "no last chunk": CHUNKED + framed(STREAM),
    "no last chunk after many": CHUNKED + framed(*[b": wait\n\n"] * 9000, STREAM),
    "a long line": CHUNKED + framed(b": %s\n\n" % (b"a" * 2**20), STREAM, b""),
}


@pytest.mark.parametrize("name", ODD_BUT_WHOLE)
async def test_an_odd_but_whole_response_is_read(raw, name):
    assert (await ask(raw(ODD_BUT_WHOLE[name]).llm(timeout_ms=5000))).text == "ok"


BROKEN = {
    "nothing": (b"", "the request failed.*RemoteProtocolError"),
    "not HTTP": (b"SSH-2.0-OpenSSH\r\n\r\n", "the request failed.*RemoteProtocolError"),
    "half a head": (b"HTTP/1.1 200 OK\r\nserv", "the request failed.*RemoteProtocolError"),
    "an endless header": (b"HTTP/1.1 200 OK\r\nx: " + b"a" * 2**18, "the request failed"),
    "half a body": (whole()[:-9], "cut off"),
    "half a chunk": (CHUNKED + framed(OK)[:-9], "cut off"),
    "a bad chunk": (CHUNKED + framed(OK[:9]) + b"zz\r\n", "cut off|the request failed"),
    "half an error": (whole(b"busy now", b"503 Busy")[:-4], "answered 503: busy"),
}


@pytest.mark.parametrize("name", BROKEN)
async def test_a_broken_response_is_worth_retrying_and_shows_no_key(raw, name):
    response, words = BROKEN[name]
    with pytest.raises(ProviderError, match=words) as caught:
        await ask(raw(response).llm(api_key=KEY, query={"key": KEY}, timeout_ms=5000))
    error = caught.value
    assert error.retryable
    assert KEY not in "".join(traceback.format_exception(error)) + repr(error.__cause__)


async def test_a_key_that_comes_back_in_place_of_a_response_is_in_no_traceback(raw):
    echo = raw(lambda connection: (connection.sendall(read_head(connection).encode()), echo.over.wait()))
    with pytest.raises(ProviderError, match=r"status line.*key=\*\*\*") as caught:
        await ask(echo.llm(query={"key": KEY}))
    assert KEY not in "".join(traceback.format_exception(caught.value))


async def test_framing_that_only_httpx_forgives_is_refused_with_the_way_out(raw, speedups):
    server = raw(whole(framed(OK, b""), headers=b"transfer-encoding: chunked\r\n"))
    with pytest.raises(ProviderError, match="OPENAGENTS_NO_SPEEDUPS=1") if speedups else nullcontext():
        assert (await ask(server.llm())).text == "ok"


@pytest.mark.parametrize("compiled", [True, False])
async def test_a_bad_chunk_in_mid_stream_fails_at_once(raw, monkeypatch, compiled):
    if not compiled:  # as on a platform for which aiohttp has no wheel
        monkeypatch.setattr(aiohttp.client_proto, "HttpResponseParser", aiohttp.http_parser.HttpResponseParserPy)
    heard = threading.Event()

    def stumble(connection):
        read_request(connection)
        connection.sendall(CHUNKED + framed(streams("chat", "a")[0].encode()))
        heard.wait(5)
        connection.sendall(b"zz\r\n")
        server.over.wait()

    server = raw(stumble)
    async with Agent(llm=server.llm(timeout_ms=5000)) as agent:
        agent.events.subscribe("model.delta", lambda event: heard.set())
        with pytest.raises(ProviderError, match="cut off"):
            await agent.run("hi")


async def test_the_limit_on_size_holds_as_sent_and_unpacked(raw, monkeypatch):
    monkeypatch.setattr(http_exchange, "MAX_REPLY_BYTES", 2**20)
    body = b"{" * 2**21
    for response in (whole(body), whole(gzip.compress(body), headers=b"content-encoding: gzip\r\n")):
        with pytest.raises(ProviderError, match="limit of 1 MiB"):
            await ask(raw(response).llm())


async def test_a_large_request_is_sent_whole(serve):
    server, text = serve(says("chat", "ok")), "long " * 2**18
    await ask(llm("chat", server), [Message("user", text)])
    assert server.bodies[0]["messages"][-1]["content"] == text


@pytest.mark.parametrize("head", [b"", b"connection: close\r\n", None])
async def test_a_large_reply_is_read_whole_though_the_server_hangs_up_at_once(raw, any_tls, head):
    text = "long " * 2**18
    body = json.dumps(says("chat", text)).encode()
    server = raw(b"HTTP/1.0 200 OK\r\n\r\n" + body if head is None else whole(body, headers=head), any_tls)
    assert (await ask(server.llm())).text == text


@pytest.mark.parametrize("start", [None, b"", CHUNKED], ids=["unread", "unanswered", "unfinished"])
async def test_silence_ends_the_request_and_frees_its_socket(raw, any_tls, start):
    def fall_silent(connection):
        read_request(connection)
        connection.sendall(whole())
        if start is not None:
            read_request(connection)
            connection.sendall(start)
        server.over.wait()

    server = raw(fall_silent, any_tls)
    async with Agent(llm=server.llm()) as patient:
        await patient.run("hi")  # opens the connection, which on a busy machine takes longer than the limit below
        with pytest.raises(ProviderError, match="of silence") as caught:
            await ask(server.llm(timeout_ms=50, body={"padding": "a" * (2**23 if start is None else 1)}))
        assert caught.value.retryable and not server.has_clients()


async def test_a_cancelled_task_frees_its_socket(raw, any_tls):
    asked = threading.Event()
    server = raw(lambda connection: (read_request(connection), asked.set(), server.over.wait()), any_tls)
    task = asyncio.create_task(Agent(llm=server.llm()).run("hi"))
    await asyncio.to_thread(asked.wait, 5)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not server.has_clients()


async def test_connecting_and_the_handshake_are_given_up(raw, tls, monkeypatch):
    monkeypatch.setattr(transport, "CONNECT_S", 0.05)
    mute = raw(lambda connection: mute.over.wait())
    with socket.create_server(("127.0.0.1", 0), backlog=0) as deaf, socket.create_connection(deaf.getsockname()):
        for base in (f"http://127.0.0.1:{deaf.getsockname()[1]}", f"https://127.0.0.1:{mute.port}"):
            with pytest.raises(ProviderError, match="trying to connect") as caught:
                await ask(llm("chat", None, api_base=base))
            assert caught.value.retryable
    assert not mute.has_clients()


async def test_looking_up_a_name_is_given_up(raw, monkeypatch):
    def stall(*given, **options):
        server.over.wait(5)
        raise socket.gaierror

    server = raw(whole())
    monkeypatch.setattr(transport, "CONNECT_S", 0.05)
    with monkeypatch.context() as patch, pytest.raises(ProviderError, match="trying to connect"):
        patch.setattr(socket, "getaddrinfo", stall)
        await ask(llm("chat", None, api_base=f"http://localhost:{server.port}", timeout_ms=2000))
    server.over.set()  # or the loop would wait for that thread as it ends


@pytest.mark.parametrize("farewell", [b"", whole(b"", b"408 Timeout")], ids=["silently", "with a 408"])
@pytest.mark.parametrize("loop_runs", [False, True])
async def test_a_connection_that_the_server_has_ended_is_not_used_again(raw, any_tls, farewell, loop_runs):
    idle = threading.Event()

    def answer_once(connection):
        read_request(connection)
        connection.sendall(whole())
        idle.wait(5)
        connection.sendall(farewell)

    server = raw(answer_once, any_tls)
    async with Agent(llm=server.llm()) as agent:
        await agent.run("hi")
        idle.set()
        assert await asyncio.to_thread(server.hung_up.acquire) if loop_runs else server.hung_up.acquire()
        idle.clear()
        assert await agent.run("hi") == "ok"
    idle.set()


async def test_a_reset_is_worth_retrying(raw, any_tls):
    def reset(connection):
        read_request(connection)
        connection.sendall(CHUNKED)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    with pytest.raises(ProviderError, match=r"cut off|the request failed") as caught:
        await ask(raw(reset, any_tls).llm())
    assert caught.value.retryable


async def test_a_tls_connection_is_kept(serve, tls):
    server = serve(says("chat", "ok"), streams("chat", "ok"), tls=tls)
    async with Agent(llm=llm("chat", server)) as agent:
        assert [await agent.run("hi") for _ in range(3)] == ["ok"] * 3
    assert server.opened == 1 and server.all_closed()


async def test_a_certificate_for_another_name_is_refused(serve, tls):
    server = serve(says("chat", "ok"), tls=tls)
    with pytest.raises(ProviderError, match="certificate is not trusted") as caught:
        await ask(llm("chat", None, api_base=server.url.replace("127.0.0.1", "localhost")))
    assert not caught.value.retryable


async def test_a_tunnel_gives_the_login_to_the_proxy_and_the_key_to_the_server(serve, raw, tls, any_tls, monkeypatch):
    server, heads = serve(says("chat", "ok"), tls=tls), []

    def tunnel(client):
        heads.append(read_head(client))
        if base64.b64encode(b"me:p@ss word").decode() not in heads[-1]:
            return client.sendall(whole(b"", b"407 Log In"))
        with socket.create_connection(server.listener.server_address) as upstream:
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            while data := (source := select.select([client, upstream], [], [])[0][0]).recv(2**16):
                (upstream if source is client else client).sendall(data)

    proxy = raw(tunnel, any_tls)
    monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("//", "//me:p%40ss%20word@"))
    async with Agent(llm=llm("chat", server, api_key=KEY)) as agent:
        assert [await agent.run("hi") for _ in range(2)] == ["ok"] * 2
    [head] = heads
    assert head.startswith(f"CONNECT {server.url.removeprefix('https://')} ") and KEY not in head
    assert not any("proxy-authorization" in request.headers for request in server.requests)

    monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("//", f"//me:{KEY}@"))
    with pytest.raises(ProviderError, match=r"ProxyError: 407 Log In.*NO_PROXY") as caught:
        await ask(llm("chat", server))
    assert KEY not in "".join(traceback.format_exception(caught.value))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert (await ask(llm("chat", server))).text == "ok" and len(heads) == 2


@pytest.mark.real
async def test_more_than_a_hundred_requests_are_in_flight_at_once(raw):
    together = threading.Barrier(101, timeout=30)
    server = raw(lambda connection: (read_request(connection), together.wait(), connection.sendall(whole())))
    async with Agent(llm=server.llm()) as agent:
        assert await asyncio.gather(*[agent.run("hi") for _ in range(101)]) == ["ok"] * 101


def test_loops_in_turn_free_their_sockets_without_aclose(raw, any_tls):
    server = raw(
        lambda connection: (read_request(connection), connection.sendall(whole()), server.over.wait()), any_tls
    )
    agent = Agent(llm=server.llm())
    for _ in range(2):
        assert asyncio.run(agent.run("hi")) == "ok"
        assert not server.has_clients()


@pytest.mark.real
def test_a_loop_that_is_closed_by_hand_or_never_logs_nothing(serve):
    program = f"""
import asyncio, gc
from openagents import Agent
agent = Agent(llm={llm("chat", serve(says("chat", "ok")))})
for closes in (True, True, False):
    loop = asyncio.new_event_loop()
    assert loop.run_until_complete(agent.run("hi")) == "ok"
    if closes:
        loop.close()
    gc.collect()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
