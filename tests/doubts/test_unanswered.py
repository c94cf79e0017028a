"""Which exceptions leave a call's outcome unknown."""

import socket
import threading
from urllib.error import HTTPError

import httpx
import pytest

from openagents import Agent, Final, ProviderError, ToolCall, ToolError

pytestmark = pytest.mark.anyio


async def outcome_of(work):
    async def once(context):
        result = yield ToolCall("work")
        yield Final(result.outcome)

    return await Agent(llm="mock", tools=[{"id": "work", "impl": work}], pattern=once).run("go")


def caused(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (TimeoutError(), "unknown"),
        (ConnectionResetError(), "unknown"),
        (BrokenPipeError(), "unknown"),
        (httpx.ReadTimeout("no request is attached"), "unknown"),
        (caused(RuntimeError("a library's own"), TimeoutError()), "unknown"),
        (caused(ToolError("The bank is slow."), TimeoutError()), "unknown"),
        (ExceptionGroup("both", [ValueError(), TimeoutError()]), "unknown"),
        (HTTPError("http://bank.test", 504, "", None, None), "unknown"),
        (ConnectionRefusedError(), "failed"),
        (ValueError(), "failed"),
        (caused(httpx.ConnectTimeout("never connected"), TimeoutError()), "failed"),
        (caused(ToolError("Checked: not paid.", outcome="failed"), TimeoutError()), "failed"),
        (caused(ProviderError("A model timed out."), TimeoutError()), "failed"),
    ],
)
async def test_an_exception(error, outcome):
    async def work():
        raise error

    assert await outcome_of(work) == outcome


async def test_a_timeout_that_the_caller_is_handling_is_not_the_tools():
    async def work():
        raise ValueError

    try:
        raise TimeoutError
    except TimeoutError:
        assert await outcome_of(work) == "failed"


@pytest.mark.parametrize(
    ("method", "answer", "outcome"),
    [
        ("POST", b"", "unknown"),
        ("DELETE", b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nhalf", "unknown"),
        ("POST", b"HTTP/1.1 504 Gateway Timeout\r\ncontent-length: 0\r\n\r\n", "unknown"),
        ("POST", b"HTTP/1.1 500 Internal Server Error\r\ncontent-length: 0\r\n\r\n", "unknown"),
        ("POST", b"HTTP/1.1 503 Busy\r\nretry-after: 1\r\ncontent-length: 0\r\n\r\n", "failed"),
        ("GET", b"HTTP/1.1 500 Internal Server Error\r\ncontent-length: 0\r\n\r\n", "failed"),
        ("POST", b"HTTP/1.1 429 Too Many Requests\r\ncontent-length: 0\r\n\r\n", "failed"),
        ("GET", b"", "failed"),
    ],
)
async def test_a_server_that_hangs_up(method, answer, outcome):
    def serve():
        with listener.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(answer)

    async def work():
        async with httpx.AsyncClient(verify=False, trust_env=False) as client:
            (await client.request(method, f"http://127.0.0.1:{listener.getsockname()[1]}")).raise_for_status()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        assert await outcome_of(work) == outcome


@pytest.mark.parametrize(
    ("first", "outcome"), [(TimeoutError(), "unknown"), (httpx.ReadError(""), "unknown"), (ValueError(), "failed")]
)
async def test_a_check_that_cannot_connect_does_not_hide_what_came_before(first, outcome):
    async def work():
        try:
            raise first
        except Exception:
            async with httpx.AsyncClient(verify=False, trust_env=False) as client:
                await client.get(f"http://127.0.0.1:{closed.getsockname()[1]}")

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert await outcome_of(work) == outcome


async def test_a_read_that_times_out_is_a_plain_failure():
    async def work():
        async with httpx.AsyncClient(verify=False, trust_env=False, timeout=0.02) as client:
            await client.get(f"http://127.0.0.1:{silent.getsockname()[1]}")

    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert await outcome_of(work) == "failed"
