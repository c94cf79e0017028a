"""Whether a call with no result may have acted, and what the model is told of it."""

import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from openagents import Agent, Final, ToolCall
from tests.mcp_client.helpers import agent_with, use, wire, wire_http
from tests.mcp_client.wire_server import handle

pytestmark = pytest.mark.anyio

KEY = {"Authorization": "Bearer right-key"}


async def together(context):
    yield Final([result.outcome for result in (yield context.deps)])


def caller(config, **entry):
    return Agent(pattern=together, tools=[{"type": "mcp", "config": config, **entry}])


async def test_a_call_is_unknown_unless_the_server_says_that_it_failed(log):
    calls = [
        ToolCall("answer", {"result": {"content": [], "isError": True}}),
        ToolCall("answer", {"error": {"code": -32602, "message": "Bad arguments"}}),
        ToolCall("answer", {"error": {"code": -32603, "message": "Internal error"}}),
    ]
    async with caller(wire(log)) as agent:
        assert await agent.run("go", deps=calls) == ["failed", "failed", "unknown"]
        assert await agent.run("go", deps=[ToolCall("die", {})]) == ["unknown"]


@pytest.mark.real
async def test_calls_that_share_a_connection_are_each_judged_by_their_own_status(log):
    statuses = {401: "failed", 504: "unknown", 429: "failed", 500: "unknown", 403: "failed"}
    with wire_http(log) as port:
        async with caller({"url": f"http://127.0.0.1:{port}/mcp", "headers": KEY}) as agent:
            calls = [ToolCall("pid", {"status": status}) for status in statuses]
            assert await agent.run("go", deps=calls) == [*statuses.values()]
            assert await agent.run("go", deps=[ToolCall("die", {})]) == ["unknown"]


class OlderTransport(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.replies = replies = queue.Queue()
        self.server.streams.append(replies)
        self.send_response_only(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.wfile.write(b"event: endpoint\ndata: /messages\n\n")
        while reply := replies.get():
            self.wfile.write(f"event: message\ndata: {json.dumps(reply)}\n\n".encode())

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        status = request.get("params", {}).get("arguments", {}).get("status")
        if not status and (reply := handle(request, lambda _: None)):
            self.server.replies.put(reply)
        self.send_response_only(status or 202)
        self.end_headers()


@pytest.mark.real
async def test_a_refusal_over_the_older_transport_is_heard(log, monkeypatch):
    monkeypatch.setenv("LOG", str(log))
    with ThreadingHTTPServer(("127.0.0.1", 0), OlderTransport) as server:
        server.streams = []
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        try:
            async with caller({"url": f"http://127.0.0.1:{server.server_port}/sse"}, timeout_ms=5000) as agent:
                assert await agent.run("go", deps=[ToolCall("pid", {"status": 429})]) == ["failed"]
                assert await agent.run("go", deps=[ToolCall("pid", {})]) == ["succeeded"]
        finally:
            for stream in server.streams:
                stream.put(None)
            server.shutdown()


async def test_a_key_that_the_server_quotes_in_an_error_is_redacted(log):
    said = "Bad key sk-0123456789"
    async with agent_with(wire(log, env={"TOKEN": "sk-0123456789"})) as agent:
        failed = await use(agent, "answer", result={"content": [{"type": "text", "text": said}], "isError": True})
        refused = await use(agent, "answer", error={"code": -32602, "message": said})
    assert failed.text.endswith("Bad key [redacted]") and refused.text.endswith("Bad key [redacted]")
