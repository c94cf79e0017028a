import json
import shutil
from pathlib import Path

import anyio
import httpx
import pytest

from openagents import Agent, ProviderError, Reply, Runtime, tool
from openagents.server import create_app
from openagents.testing import call, scripted
from tests.server.helpers import chat, client, client_of, events, listening

pytestmark = pytest.mark.anyio

CHAT = "/v1/chat/completions"
ROUTES = [(CHAT, chat("Pay")), ("/v1/runs", {"input_text": "Pay"})]


def paying(paid, then=None, **options):
    """An agent's fields: its model calls `pay`, and then awaits `then` or fails."""

    async def model(request):
        if request.messages[-1].role != "tool":
            return Reply("", [call("pay")])
        if then:
            return await then()
        raise ProviderError("down", status=500)

    return {"llm": model, "tools": [tool(lambda: paid.append(1), name="pay", **options)]}


@pytest.mark.parametrize(("path", "body"), ROUTES)
async def test_a_failure_after_a_side_effect_is_424(path, body):
    http = client(**paying(paid := []))
    whole, streamed, retried = [await http.post(path, json=body | {"stream": each}) for each in (False, True, False)]
    error = whole.json()["error"]
    assert (whole.status_code, error["type"], error["code"]) == (424, "ProviderError", "ECONNABORTED")
    assert events(streamed)[-1][1] == {"error": error | {"code": "424"}}
    assert (retried.status_code, paid) == (424, [1, 1])
    await http.post(path, json=body | {"stream": False}, headers={"Idempotency-Key": "anew"})
    assert paid == [1, 1, 1]


async def test_a_whole_answer_does_not_make_the_model_stream():
    llm = scripted("Hello")
    await client(llm).post(CHAT, json=chat("Hi"))
    assert llm.requests[0].on_delta is None


async def test_a_sub_agents_side_effect_counts():
    child = {"id": "child", **paying([], then=lambda: anyio.to_thread.run_sync(str, "Paid."))}
    llm = scripted(call("child", task="Pay"), ProviderError("down", status=500))
    parent = {
        "id": "assistant",
        "llm": llm,
        "tools": [{"id": "child", "type": "agent", "config": {"agent_id": "child"}}],
    }
    http = client_of(create_app(Runtime({"agents": [parent, child]})))
    assert (await http.post(CHAT, json=chat("Pay"))).status_code == 424


async def test_a_run_stays_424_through_a_pause_a_resume_and_a_keyed_retry():
    paid, down = [], ProviderError("down", status=500)
    tools = [tool(lambda: paid.append(1), name="pay"), tool(lambda: 1, name="look", approval=True, idempotent=True)]
    http = client(scripted(call("pay"), call("look"), down, down), tools=tools)
    headers = {"Idempotency-Key": "k"}
    paused = await http.post(CHAT, json=chat("Pay"), headers=headers)
    error = paused.json()["error"]
    decisions = {error["calls"][0]["id"]: True}
    resumed = await http.post(f"/v1/sessions/{error['session_id']}/resume", json={"decisions": decisions})
    retried = await http.post(CHAT, json=chat("Pay"), headers=headers)
    assert [each.status_code for each in (paused, resumed, retried)] == [424] * 3
    assert (error["type"], paid) == ("ApprovalRequired", [1])


async def test_a_shutdown_after_a_side_effect_is_424():
    async def close():
        tasks.start_soon(agent.aclose, 0)
        await anyio.sleep_forever()

    agent = Agent(**paying([], close))
    async with anyio.create_task_group() as tasks:
        response = await client_of(create_app(agent)).post(CHAT, json=chat("Pay"))
    assert (response.status_code, response.json()["error"]["type"]) == (424, "RuntimeClosed")


async def test_the_retry_of_a_client_that_gave_up_waiting_is_refused_once():
    paid, gone = [], anyio.Event()

    async def stall():
        if len(paid) > 1:
            return "Paid."
        try:
            patience.cancel()
            await anyio.sleep_forever()
        finally:
            gone.set()

    async with listening(create_app(Agent(**paying(paid, stall)))) as port, httpx.AsyncClient(verify=False) as http:
        url = f"http://127.0.0.1:{port}{CHAT}"
        with anyio.CancelScope() as patience:
            await http.post(url, json=chat("Pay"))
        await gone.wait()
        await anyio.sleep(0.1)  # a client's backoff
        assert ((await http.post(url, json=chat("Pay"))).status_code, paid) == (424, [1])
        assert ((await http.post(url, json=chat("Pay"))).status_code, paid) == (200, [1, 1])
        marked = await http.post(url, json=chat("Pay"), headers={"X-Stainless-Retry-Count": "1"})
        assert (marked.status_code, paid) == (424, [1, 1])


@pytest.mark.real
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_stock_javascript_clients_pay_once(anyio_backend):
    modules = Path(shutil.which("pyright") or "/").parent.parent
    if not all((modules / name).is_dir() for name in ("ai", "@ai-sdk/openai-compatible", "@langchain/openai")):
        pytest.skip("the npm packages ai, @ai-sdk/* and @langchain/openai are not beside pyright; see .ci/programs")
    paid = []

    async def model(request):
        if request.messages[-1].role == "user" and request.messages[-1].text != "control":
            return Reply("", [call("pay", client=request.messages[-1].text)])
        paid.extend(["control"] * (request.messages[-1].text == "control"))
        raise ProviderError("down", status=500)

    def pay(client: str) -> None:
        paid.append(client)

    script = Path(__file__).with_name("stock_clients.mjs").read_bytes()
    async with listening(create_app(Agent(llm=model, tools=[pay]))) as port:
        with anyio.fail_after(50):
            command = ["node", "--input-type=module", "-", f"http://127.0.0.1:{port}/v1"]
            done = await anyio.run_process(command, input=script, cwd=modules.parent, check=False)
    assert done.returncode == 0, done.stderr.decode()
    errors = json.loads(done.stdout)
    assert "provider failed" in errors.pop("control") and paid.count("control") == 3  # they do retry a 502
    assert len(errors) == 6 and all(
        "provider failed (HTTP 500). The server's log says why. A tool had" in error for error in errors.values()
    ), errors
    assert sorted(client for client in paid if client != "control") == sorted(errors)
