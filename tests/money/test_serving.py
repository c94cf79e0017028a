import json
from datetime import UTC, datetime

import pytest

from openagents import Agent, LimitExceeded, load_config, tool
from openagents.cli import main
from openagents.server import Operator, create_app
from openagents.testing import FakeClock, call, scripted
from tests.money.parts import Charging, budget, paid
from tests.server.helpers import chat, client_of, events

pytestmark = pytest.mark.anyio
NOW = datetime(2031, 1, 31, 23, tzinfo=UTC)
UNTIL = "until 2031-02-01 00:00 UTC"
HOOKS = [budget(1, by=[], period="month")]


def requests(name):
    native = {"input_text": "hi", "session_id": name}
    message = {"id": "m", "role": "user"}
    return {
        "native": ("/v1/runs", native),
        "native stream": ("/v1/runs", native | {"stream": True}),
        "followed": ("/v1/runs", native | {"stream": True, "detach": True}),
        "chat": ("/v1/chat/completions", chat("hi")),
        "chat stream": ("/v1/chat/completions", chat("hi", stream=True)),
        "ag-ui": ("/v1/ag-ui/assistant", {"threadId": name, "runId": "r", "messages": [message | {"content": "hi"}]}),
        "ai-sdk": (
            "/v1/ai-sdk/assistant",
            {"id": name, "messages": [message | {"parts": [{"type": "text", "text": "hi"}]}]},
        ),
    }


@pytest.mark.parametrize("protocol", requests(""))
async def test_a_spent_budget_is_429_until_the_period_ends(protocol):
    with FakeClock(NOW):
        async with client_of(create_app(Agent(llm=Charging(), hooks=HOOKS))) as http:
            first, second = [await http.post(url, json=body) for url, body in (requests(x)[protocol] for x in "ab")]
    assert first.status_code == 200 and '"ok"' in first.text
    assert second.status_code == 429 and 3500 < int(second.headers["retry-after"]) <= 3600
    error = second.json()["error"]
    assert UNTIL in error["message"] and error["resets_at"] == NOW.timestamp() + 3600


async def test_a_stream_that_has_begun_ends_with_the_refusal():
    agent = Agent(llm=scripted(paid(tool_calls=[call("calc", expression="1")])), tools=["calc"], hooks=HOOKS)
    with FakeClock(NOW):
        async with client_of(create_app(agent)) as http:
            told = events(await http.post("/v1/runs", json={"input_text": "hi", "stream": True}))
    assert told[0][0] == "run.started" and UNTIL in told[-1][1]["error"]["message"]


async def test_a_run_whose_tool_has_acted_gets_429_and_is_told_to_resume():
    @tool
    def pay() -> str:
        return "paid"

    agent = Agent(llm=scripted(paid(tool_calls=[call("pay")])), tools=[pay], hooks=HOOKS)
    with FakeClock(NOW):
        async with client_of(create_app(agent)) as http:
            answer = await http.post("/v1/runs", json={"input_text": "hi", "session_id": "s"})
    assert (answer.status_code, answer.headers["x-should-retry"]) == (429, "false") and "retry-after" in answer.headers
    assert UNTIL in answer.text and "resume the session" in answer.text


@pytest.mark.parametrize(("where", "status", "told"), [({}, 403, "Operator's where"), ({"tenant": "a"}, 200, "ok")])
async def test_an_operator_spends_from_the_budget_of_their_where(where, status, told):
    app = create_app(Agent(llm=Charging(), hooks=[budget()]), authenticate=lambda request: Operator("staff", where))
    async with client_of(app) as http:
        answer = await http.post("/v1/runs", json={"input_text": "hi"})
    assert answer.status_code == status and told in answer.text


@pytest.mark.real
async def test_an_mcp_client_is_told_until_when():
    from mcp import Client

    from openagents.server.mcp import Offer

    with FakeClock(NOW):
        async with Client(Offer(load_config({"llm": Charging(), "hooks": HOOKS}), ()).server) as client:
            first, second = [await client.call_tool("assistant", {"input_text": "hi"}) for _ in range(2)]
    assert not first.is_error and second.is_error and UNTIL in second.content[0].text


def test_the_command_shows_each_keys_spend(tmp_path, capsys):
    session = {"type": "sqlite", "config": {"path": str(tmp_path / "s.db")}}
    config = tmp_path / "agent.json"
    config.write_text(json.dumps({"session": session}))
    assert main(["budgets", str(config)]) == 0 and "No budget" in capsys.readouterr().err

    agent = Agent(llm=Charging(0.25), hooks=[budget(3)], session=session)
    for tenant in ("acme", "acme", "禅\x1b[2J"):
        agent.run_sync("hi", metadata={"tenant": tenant})
    main(["budgets", str(config)])
    shown = capsys.readouterr().out
    assert shown.splitlines()[1].split() == ["tenant=acme", "none", "0.5000", "3", "-"]
    assert "禅" in shown and "\x1b" not in shown
    main(["budgets", str(config), "--json", "--metadata", "tenant=acme"])
    assert [(each["by"], each["spent"]) for each in json.loads(capsys.readouterr().out)] == [({"tenant": "acme"}, 0.5)]


@pytest.mark.parametrize(("is_shared", "status", "history"), [(True, 429, []), (False, 422, ["first"])])
async def test_a_hook_of_ones_own_can_have_a_shared_limit(is_shared, status, history):
    async def around_model(request, send, context):
        if context.input_text == "first":
            raise LimitExceeded("No questions are left today.", limit="questions", is_shared=is_shared)
        return await send(request)

    llm = scripted("ok")
    async with client_of(create_app(Agent(llm=llm, hooks=[around_model]))) as http:
        refused = await http.post("/v1/runs", json={"input_text": "first", "session_id": "s"})
        await http.post("/v1/runs", json={"input_text": "second", "session_id": "s"})
    assert refused.status_code == status
    assert [each.text for each in llm.requests[0].messages if each.role == "user"] == [*history, "second"]
