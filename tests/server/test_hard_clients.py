import json

import anyio
import pytest

from openagents import Agent, Reply
from openagents.server import create_app, guard
from openagents.testing import scripted
from tests.server.helpers import chat, client, client_of, listening

pytestmark = pytest.mark.anyio

CARD = "4111111111111111"


@pytest.mark.real
@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_never_reads_gives_up_its_place(monkeypatch, stream):
    monkeypatch.setattr(guard, "WRITE_TIMEOUT_S", 0.2, raising=False)
    answer = "x" * 8_000_000
    app = create_app(Agent(llm=scripted(answer, "y" * 200_000)), max_runs=1)
    body = json.dumps(chat("Hi", stream=stream)).encode()
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
    with anyio.fail_after(10):
        async with listening(app) as port, await anyio.connect_tcp("127.0.0.1", port) as stalled:
            await stalled.send(head + body)
            assert await stalled.receive(12) == b"HTTP/1.1 200"
            while (response := await client_of(app).post("/v1/runs", json={"input_text": "Hi"})).status_code == 429:
                await anyio.sleep(0.05)
    assert response.json()["output"] == "y" * 200_000


@pytest.mark.real
async def test_schemas_that_could_not_be_checked_in_time_are_refused():
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}", "$dynamicRef": f"#/$defs/d{n + 1}"} for n in range(40)}
    start = {"unevaluatedProperties": False, "$ref": "#/$defs/d0"}
    for schema, fault in [
        ({"$ref": "#/$defs/start", "$defs": links | {"d40": {}, "start": start}}, "steps in all"),
        ({"patternProperties": {"(a+)+$": {}}, "unevaluatedProperties": False}, "cannot go with"),
        ({"pattern": "a" * 1_000_001}, "characters at most"),
        ({"pattern": "("}, "$.pattern"),
    ]:
        response = await client().post("/v1/runs", json={"input_text": "Hi", "output_schema": schema})
        assert response.status_code == 400 and fault in response.json()["error"]["message"]


def on_output(output):
    return output.replace(CARD, "****")


@pytest.mark.parametrize("stream", [False, True])
async def test_errors_and_traces_hold_no_text_that_a_hook_would_mask(stream):
    llm = scripted(f"It is {CARD}.", Reply(f"It is {CARD}", finish_reason="length"), *[f'"{CARD}"'] * 9)
    http, typed = client(llm, hooks=[on_output]), {"response_format": {"type": "json_object"}}
    seen = []
    for session, fields in (("answered", {}), ("cut", {}), ("mistyped", typed)):
        body = chat("Card?", stream=stream, **fields)
        seen.append((await http.post("/v1/chat/completions", json=body, headers={"X-Session-Id": session})).text)
        seen.append((await http.get(f"/v1/traces/{session}")).text)
    assert "It is ****." in seen[0] and "It is ****." in seen[1] and '"length"' in seen[2] and "OutputError" in seen[4]
    assert [CARD in text for text in seen] == [False] * 6
