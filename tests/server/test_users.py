import json

import httpx
import pytest

from openagents import Agent, ConfigError, tool, toolset
from openagents.server import create_app
from tests.server.helpers import chat, client, client_of, events, serving

pytestmark = pytest.mark.anyio


async def by_header(request):
    return {"user": name} if (name := request.headers.get("x-user")) else {}


def users(paid):
    def pay(payee: str) -> str:
        paid.append(payee)
        return "paid"

    agent = Agent(llm="mock", tools=[tool(pay, approval=True, approver="user")])
    app = create_app(agent, authenticate=by_header)
    ada, bob = client_of(app), client_of(app)
    ada.headers["x-user"], bob.headers["x-user"] = "ada", "bob"
    return agent.runtime, ada, bob


async def test_a_second_user_learns_and_changes_nothing_on_any_route():
    runtime, ada, bob = users(paid := [])
    paused = (await ada.post("/v1/runs", json={"input_text": "/tool pay secret", "session_id": "hers"})).json()
    await bob.post("/v1/runs", json={"input_text": "Hi", "session_id": "his"})
    before = await runtime.records("hers")
    message = {"id": "m", "role": "user"}
    bodies = {
        "completions": chat("Hi"),
        "runs": {"input_text": "Hi", "session_id": "hers"},
        "resume": {"decisions": {paused["calls"][0]["id"]: True}},
        "stop": {},
        "abandon": {},
        "steer": {"text": "Hi"},
        "rewind": {"turn": 0},
        "fork": {"session_id": "copy"},
        "settle": {"outcomes": {"x": {"result": 1}}},
        "events": {},
        "regenerate": {"run_id": "r"},
        "ag-ui": {"threadId": "hers", "runId": "r", "messages": [message | {"content": "Hi"}]},
        "ai-sdk": {"id": "hers", "messages": [message | {"parts": [{"type": "text", "text": "Hi"}]}]},
    }
    for path, methods in (await bob.get("/openapi.json")).json()["paths"].items():
        url = path.replace("{session_id}", "hers").replace("{id}", "hers")
        url = "/".join("assistant" if part.startswith("{") else part for part in url.split("/"))
        for method in methods:
            body = next(bodies[part] for part in path.split("/") if part in bodies) if method == "post" else None
            answer = await bob.request(method, url, json=body, headers={"X-Session-Id": "hers"})
            assert "secret" not in answer.text and paused["run_id"] not in answer.text, path
            if method == "post":
                assert answer.status_code == (403 if "settle" in path or "events" in path else 404), (path, answer.text)
            if "hers" in url:
                absent = await bob.request(method, url.replace("hers", "none"), json=body)
                assert (answer.status_code, answer.text) == (absent.status_code, absent.text.replace("none", "hers"))
            stranger = await bob.request(method, url, json=body, headers={"x-user": ""})
            assert stranger.status_code == (200 if path in ("/health", "/ready") else 401), path
    assert (await bob.post("/v1/sessions/his/fork", json={"session_id": "hers"})).status_code == 404
    assert (await bob.post("/v1/runs", json=bodies["runs"] | {"detach": True})).status_code == 404
    assert await runtime.records("hers") == before and paid == []
    assert {x.session_id: x.metadata["user"] for x in await runtime.sessions()} == {"hers": "ada", "his": "bob"}
    assert [info["session_id"] for info in (await ada.get("/v1/approvals")).json()] == ["hers"]


async def test_a_search_finds_only_the_callers_own_sessions():
    _, ada, bob = users([])
    for http, name, text in (ada, "a1", "退款 one"), (ada, "a2", "退款 two"), (bob, "b", "退款"), (ada, "a3", "Hi"):
        await http.post("/v1/runs", json={"input_text": text, "session_id": name})

    async def rows(http, **params):
        return (await http.get("/v1/sessions", params=params)).json()

    [latest] = await rows(ada, search="退款", limit=1)
    [earlier] = await rows(ada, search="退款", before=f"{latest['updated']}:{latest['session_id']}")
    assert (latest["title"], earlier["title"]) == ("退款 two", "退款 one")
    assert await rows(bob, search="two") == await rows(ada, search="two", status="paused") == []
    assert len(await rows(ada, search="")) == 3
    too_long = await ada.get("/v1/sessions", params={"search": " ".join(map(str, range(65)))})
    assert too_long.status_code == 400 and "the most is 64" in too_long.text


async def test_a_body_cannot_speak_for_another_and_a_key_is_the_callers_own():
    _, ada, bob = users(paid := [])
    run = {"json": {"input_text": "/tool pay x"}, "headers": {"Idempotency-Key": "k"}}
    first, again, other = [(await http.post("/v1/runs", **run)).json() for http in (ada, ada, bob)]
    assert first["session_id"] == again["session_id"] != other["session_id"]
    assert (await bob.post("/v1/runs", json={"input_text": "Hi", "metadata": {"user": "ada"}})).status_code == 400
    resume, call_id = f"/v1/sessions/{first['session_id']}/resume", first["calls"][0]["id"]
    assert (await ada.post(resume, json={"decisions": {call_id: {"approved": True, "by": "bob"}}})).status_code == 400
    stream = await ada.post(resume, json={"decisions": {call_id: True}, "stream": True})
    assert dict(events(stream))["approval.decided"]["data"]["by"] == "ada" and paid == ["x"]


@pytest.mark.parametrize("authenticate", [lambda request: {}["secret"], lambda request: {"user": ["secret"]}])
async def test_a_broken_authenticate_lets_nobody_in_and_shows_nothing(authenticate):
    http = client(app={"authenticate": authenticate})
    answer = await http.get("/v1/sessions")
    assert answer.status_code == 500 and "secret" not in answer.text
    assert (await http.get("/")).status_code == 200


async def test_only_listed_origins_get_cors_headers():
    page, header = {"Origin": "https://app.example"}, "access-control-allow-origin"
    http = client(app={"cors_origins": ["https://app.example"], "authenticate": by_header})
    preflight = await http.options("/v1/runs", headers=page | {"Access-Control-Request-Method": "POST"})
    refused = await http.get("/v1/agents", headers=page)
    assert [(x.status_code, x.headers[header]) for x in (preflight, refused)] == [
        (status, page["Origin"]) for status in (200, 401)
    ]
    for each in (http, client()):
        answer = await each.get("/v1/agents", headers={"Origin": "https://other.example"})
        assert answer.status_code == 403 and header not in answer.headers
    for origin in ("*", "app.example", "https://app.example/chat"):
        with pytest.raises(ConfigError, match="CORS"):
            client(app={"cors_origins": [origin]})


async def test_metadata_that_is_too_large_once_merged_is_the_clients_fault():
    http, statuses = client(), []
    for prefix in "ab":
        metadata = {f"{prefix}{number}": "" for number in range(20)}
        answer = await http.post("/v1/runs", json={"input_text": "Hi", "session_id": "s", "metadata": metadata})
        statuses.append(answer.status_code)
    assert statuses == [200, 400]


async def test_a_client_tool_that_clashes_with_a_toolsets_is_the_clients_fault():
    class Cart:
        def add(self, item: str) -> str:
            return item

    http = client(tools=[toolset(Cart())])
    answer = await http.post("/v1/runs", json={"input_text": "Hi", "tools": [{"name": "add"}]})
    assert answer.status_code == 400 and "already has add" in answer.text


@pytest.mark.real
def test_mcp_over_http_has_the_same_users(tmp_path):
    (tmp_path / "agent.json").write_text('{"llm": "mock"}')
    (tmp_path / "login.py").write_text("def who(request):\n    return dict(request.query_params)\n")
    params = {"name": "assistant", "arguments": {"input_text": "Hi", "session_id": "s"}}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    with serving("mcp", "--authenticate", "login:who", config=tmp_path / "agent.json") as (_, url):
        headers = {"accept": "application/json, text/event-stream"}
        nobody, ada, bob = [httpx.post(url + who, json=body, headers=headers) for who in ("", "?u=ada", "?u=bob")]
    assert nobody.status_code == 401 and "Echo: Hi" in ada.text
    assert "There is no session" in json.dumps(bob.text)


async def test_a_stored_session_says_which_arguments_ran():
    _, ada, _ = users(paid := [])
    paused = (await ada.post("/v1/runs", json={"input_text": "/tool pay x", "session_id": "s"})).json()
    call_id, edit = paused["calls"][0]["id"], {"payee": "y"}
    await ada.post("/v1/sessions/s/resume", json={"decisions": {call_id: {"approved": True, "params": edit}}})
    assert (await ada.get("/v1/sessions/s")).json()["edits"] == {paused["run_id"]: {call_id: edit}} and paid == ["y"]


async def test_a_served_trace_leaves_out_the_instructions():
    agent = Agent(llm="mock", instructions="The floor price is 40.")
    async with client_of(create_app(agent)) as http:
        await http.post("/v1/runs", json={"input_text": "Hello there", "session_id": "s"})
        page = (await http.get("/v1/traces/s")).text
    assert "Hello there" in page and "floor price" not in page
    assert any("floor price" in record.data for record in await agent.runtime.records("s"))
