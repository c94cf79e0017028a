"""What the routes promise that rests on the engine's events and checks."""

import pytest

from openagents import Final, Reply
from openagents.testing import scripted
from tests.server.bank import Bank, ag_ui, ai_sdk
from tests.server.helpers import chat, client
from tests.server.test_hard_clients import CARD, on_output
from tests.server.test_retries import CHAT, paying

pytestmark = pytest.mark.anyio


async def test_a_failure_after_only_idempotent_tools_may_be_retried():
    http = client(**paying(looked := [], idempotent=True))
    assert [(await http.post(CHAT, json=chat("Pay"))).status_code for _ in range(2)] == [502, 502]
    assert looked == [1, 1]


@pytest.mark.parametrize("place", ["tool", "pattern", "before_tool", "on_input", "on_output"])
async def test_only_the_log_has_the_text_of_a_foreign_exception(place, caplog):
    def fail(at):
        if at == place:
            raise OSError("https://bank.example/?api_key=SECRET")

    async def fetch() -> str:
        fail("tool")
        return "fetched"

    async def pattern(context):
        fail("pattern")
        yield Final(await context.call_tool("fetch", {}))

    class Guard:
        async def before_tool(self, call):
            fail("before_tool")

        async def on_input(self, text):
            fail("on_input")

        async def on_output(self, output):
            fail("on_output")
            return output

    http = Bank({"tools": [fetch], "pattern": pattern, "hooks": [Guard]}).client("operator")
    run = {"input_text": "Go", "agent_id": "front", "session_id": "s"}
    answers = [
        await http.post("/v1/runs", json=run),
        await http.post("/v1/runs", json=run | {"input_text": "Again", "stream": True}),
        await http.post("/v1/chat/completions", json=chat("Go", model="front", stream=True)),
        await http.post("/v1/ag-ui/front", json=ag_ui("Go")),
        await http.post("/v1/ai-sdk/front", json=ai_sdk("Go", message_id="next")),
        *[await http.get(f"/v1/{route}/s") for route in ("events", "sessions", "traces")],
    ]
    assert [answer.url.path for answer in answers if "SECRET" in answer.text] == []
    assert answers[0].is_error and "SECRET" in caplog.text


def after_model(reply):
    reply.text = on_output(reply.text)
    return reply


@pytest.mark.parametrize("hook", [after_model, on_output])
async def test_masked_text_is_in_no_stream_transcript_or_trace(hook):
    http = client(scripted(Reply(f"It is {CARD}.")), hooks=[hook])
    seen = [await http.post("/v1/runs", json={"input_text": "Card?", "session_id": "s", "stream": True})]
    seen += [await http.get(f"/v1/{route}/s") for route in ("sessions", "traces")]
    assert [(CARD in each.text, "It is ****." in each.text) for each in seen] == [(False, True)] * 3


@pytest.mark.real
@pytest.mark.parametrize(("pattern", "status"), [("(a+)+$", 422), ("^(a|a)*$", 422), ("((a{999}){999}){999}", 400)])
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_catastrophic_pattern_fails_only_its_own_request(pattern, status, anyio_backend):
    http = client(scripted(f'"{"a" * 60}!"', "Hello"), runtime={"output_retries": 0})
    schema = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "pattern": pattern}}}
    assert (await http.post(CHAT, json=chat("Say a", response_format=schema))).status_code == status
    assert (await http.post(CHAT, json=chat("Hi"))).status_code == 200
