import json
import socket
from argparse import ArgumentParser

import anyio
import httpx
import pytest

from openagents import Agent, ConfigError, Runtime, load_config
from openagents.server import arguments, commands, create_app
from tests.server.helpers import chat, client, client_of, listening

pytestmark = pytest.mark.anyio


@pytest.mark.real
async def test_a_key_from_the_env_file_is_demanded_everywhere_but_the_probes(tmp_path):
    (tmp_path / ".env").write_text("OPENAGENTS_API_KEY=right\n")
    (tmp_path / "agent.json").write_text('{"llm": "mock"}')
    http = client_of(create_app(Runtime.from_config(tmp_path / "agent.json")))
    paths = (await http.get("/openapi.json", headers={"Authorization": "bearer right"})).json()["paths"]
    for path, methods in {**paths, "/openapi.json": ["get"]}.items():
        for given in (b"", b"Bearer", b"Bearer wrong", b"Basic right", b"right", b"Bearer \xff"):
            response = await http.request(
                *methods, path.replace("{session_id}", "health"), headers={"Authorization": given}
            )
            assert response.status_code == (200 if path in ("/health", "/ready") else 401)


@pytest.mark.parametrize("key", [None, "k"])
async def test_loopback_answers_only_its_own_names(key):
    http = client(app={"api_key": key, "allowed_hosts": ["Chat.example"]})
    for header, value, status in [
        ("Host", "localhost:8000", 200),
        ("Host", "[::1]:8000", 200),
        ("Host", "chat.example", 200),
        ("Origin", "http://localhost:3000", 200),
        ("Origin", "https://chat.example", 200),
        ("Host", "other.example", 403),
        ("Host", "localhost.other.example", 403),
        ("Host", "other.example@localhost", 403),
        ("Host", "[", 403),
        ("Origin", "https://other.example", 403),
        ("Origin", "null", 403),
    ]:
        response = await http.get("/v1/models", headers={header: value, "Authorization": "Bearer k"})
        assert response.status_code == status, value


async def test_a_mounted_app_on_another_interface_needs_a_key_or_an_allowed_name():
    async def status(host, **options):
        http = client_of(create_app(Agent(llm="mock"), **options), "http://192.0.2.1")
        return (await http.get("/v1/models", headers={"Host": host, "Authorization": "Bearer k"})).status_code

    assert [await status("192.0.2.1"), await status("localhost")] == [403, 403]
    assert [await status("a.example", api_key="k"), await status("a.example", allowed_hosts=["a.example"])] == [
        200,
        200,
    ]


@pytest.mark.parametrize("command", ["serve", "mcp"])
def test_another_interface_is_refused_without_a_key(command, monkeypatch):
    asked = []

    def record_and_fail(address, **_):
        asked.append(address)
        raise OSError("the port is taken")

    def start(host):
        getattr(arguments, f"add_{command}_arguments")(parser := ArgumentParser())
        getattr(commands, command)(load_config({"llm": "mock"}), parser.parse_args(["--host", host, "--port", "1"]))

    monkeypatch.setattr(socket, "create_server", record_and_fail)
    monkeypatch.setenv("OPENAGENTS_API_KEY", " ")
    for host in ("0.0.0.0", "::", "", "0", "192.0.2.1", "localhost.example"):
        with pytest.raises(ConfigError, match="OPENAGENTS_API_KEY"):
            start(host)
    assert asked == []
    monkeypatch.setenv("OPENAGENTS_API_KEY", "k")
    with pytest.raises(ConfigError, match="the port is taken"):
        start("192.0.2.1")
    assert asked == [("192.0.2.1", 1)]


async def test_a_large_body_gets_its_413_over_a_real_socket():
    async def chunks():
        for _ in range(50):
            yield b" " * 65536

    async with listening(create_app(Agent(llm="mock"), max_body_bytes=100)) as port:
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", verify=False) as http:
            fitting = b'{"input_text": "Hi"}'.ljust(100)
            bodies = (fitting + b" ", b" " * 3_000_000, chunks(), fitting)
            assert [(await http.post("/v1/runs", content=body)).status_code for body in bodies] == [413, 413, 413, 200]
        async with await anyio.connect_tcp("127.0.0.1", port) as stream:
            await stream.send(b"POST /v1/runs HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999999999\r\n\r\n")
            assert (await stream.receive()).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize("stream", [False, True])
async def test_a_run_holds_its_place_until_its_client_leaves_which_cancels_it(stream):
    started, cancelled = anyio.Event(), anyio.Event()

    async def wait() -> None:
        started.set()
        try:
            await anyio.sleep_forever()
        finally:
            cancelled.set()

    app = create_app(Agent(llm="mock", tools=[wait]), max_runs=1)
    http, body = client_of(app), json.dumps(chat("/tool wait", stream=stream))
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nX-Session-Id: s\r\nContent-Length: {len(body)}"
    with anyio.fail_after(20):
        async with listening(app) as port, await anyio.connect_tcp("127.0.0.1", port) as connection:
            await connection.send(f"{head}\r\n\r\n{body}".encode())
            await started.wait()
            busy = await http.post("/v1/runs", json={"input_text": "Hi"})
            assert (busy.status_code, busy.headers["retry-after"]) == (429, "1")
            assert (await http.get("/ready")).status_code == 200
            await connection.aclose()
            await cancelled.wait()
    assert (await http.get("/v1/sessions/s")).json()["status"] == "unfinished"
    assert (await http.post("/v1/runs", json={"input_text": "Hi"})).status_code == 200
