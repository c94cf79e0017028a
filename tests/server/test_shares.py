"""No user can take all of a server's runs."""

from contextlib import ExitStack

import anyio
import httpx
import pytest

from openagents import Agent
from openagents.server import Operator, create_app
from tests.server.helpers import chat, client_of, serving

pytestmark = [pytest.mark.anyio, pytest.mark.real]

CALLERS = {
    "ada": {"org": "acme", "member": "ada"},
    "bob": {"org": "acme", "member": "bob"},
    "acme": {"org": "acme"},
    "staff": Operator("staff"),
}
MESSAGE = {"id": "m", "role": "user"}
PROTOCOLS = {
    "/v1/runs": {"input_text": "Hi"},
    "/v1/chat/completions": chat("Hi"),
    "/v1/ag-ui/assistant": {"threadId": "a", "runId": "r", "messages": [MESSAGE | {"content": "Hi"}]},
    "/v1/ai-sdk/assistant": {"id": "b", "messages": [MESSAGE | {"parts": [{"type": "text", "text": "Hi"}]}]},
}


class Server:
    """It takes eight runs, so a user has two."""

    def __init__(self, has_users=True):
        self.gate = anyio.Event()

        async def wait() -> str:
            await self.gate.wait()
            return "arrived"

        agent = Agent(llm="mock", tools=[wait])
        self.runtime = agent.runtime
        who = (lambda request: CALLERS[request.headers["x-caller"]]) if has_users else None
        self.http = client_of(create_app(agent, max_runs=8, authenticate=who))

    async def post(self, caller, path="/v1/runs", **body):
        return await self.http.post(path, json=body, headers={"x-caller": caller})

    async def start(self, caller, session_id):
        return await self.post(caller, input_text="/tool wait", session_id=session_id, detach=True)


async def test_a_user_at_their_share_is_refused_on_every_protocol_and_others_are_served():
    server = Server()
    async with server.runtime:
        assert [(await server.start("ada", name)).status_code for name in "xyz"] == [202, 202, 429]
        for path, body in PROTOCOLS.items():
            refused = await server.post("ada", path, **body)
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            assert "one user's limit of 2 runs" in refused.json()["error"]["message"]
            assert (await server.post("bob", path, **body)).status_code == 200
        assert (await server.post("acme", input_text="Hi")).status_code == 200
        assert (await server.post("ada", "/v1/sessions/x/stop", grace_s=0)).json() == {"stopped": True}
        assert (await server.post("ada", input_text="Hi")).status_code == 200
        server.gate.set()


async def test_queued_messages_count_towards_the_share():
    server = Server()
    statuses = []
    refused_all = anyio.Event()

    async def send():
        statuses.append((await server.post("ada", input_text="Hi", session_id="x")).status_code)
        if len(statuses) == 7:
            refused_all.set()

    await server.start("ada", "x")
    with anyio.fail_after(20):
        async with anyio.create_task_group() as tasks:
            for _ in range(8):
                tasks.start_soon(send)
            await refused_all.wait()
            assert (await server.post("bob", input_text="Hi")).status_code == 200
            server.gate.set()
    assert statuses == [429] * 7 + [200]


@pytest.mark.parametrize("has_users", [True, False])
async def test_an_operator_may_fill_the_server(has_users):
    server = Server(has_users)
    async with server.runtime:
        assert [(await server.start("staff", str(n))).status_code for n in range(8)] == [202] * 8
        assert "The server is at its limit of 8 runs" in (await server.start("ada", "x")).text
        server.gate.set()


DESK = """
import anyio

running = []

def who(request):
    return dict(request.query_params)

async def model(request):
    if request.messages[-1].text == "wait":
        running.append(1)
        try:
            await anyio.sleep(60)
        finally:
            running.pop()
    return f"{len(running)} running"
"""


@pytest.mark.parametrize("protocol", ["2025-06-18", "2026-07-28"])
def test_mcp_has_the_share_and_no_run_outlasts_its_place_in_it(tmp_path, protocol):
    (tmp_path / "agent.json").write_text('{"llm": {"provider": "desk:model"}}')
    (tmp_path / "desk.py").write_text(DESK)
    headers = {"accept": "application/json, text/event-stream", "mcp-protocol-version": protocol}
    headers |= {"mcp-method": "tools/call", "mcp-name": "assistant"}
    meta = {"progressToken": 1, "io.modelcontextprotocol/protocolVersion": protocol}
    meta["io.modelcontextprotocol/clientCapabilities"] = {}

    def asking(user, text):
        params = {"name": "assistant", "arguments": {"input_text": text}, "_meta": meta}
        body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        return {"method": "POST", "url": url, "params": {"u": user}, "json": body, "headers": headers}

    def sees(user, words):
        return any(words in http.request(**asking(user, "Hi")).text for _ in range(100))

    options = "--authenticate", "desk:who", "--max-runs", "8"
    with serving("mcp", *options, config=tmp_path / "agent.json") as (_, url), httpx.Client() as http:
        with ExitStack() as held:
            for _ in range(2):
                assert held.enter_context(http.stream(**asking("ada", "wait"))).status_code == 200
            assert sees("bob", "2 running")
            refused = http.request(**asking("ada", "Hi"))
            assert refused.status_code == 429 and "one user's limit of 2 runs" in refused.text
        assert sees("ada", "0 running")
