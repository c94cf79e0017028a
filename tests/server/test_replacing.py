"""An edit or a regenerate drops its turns only as its own run begins."""

import anyio
import pytest

from openagents import Refused, Runtime
from openagents.server import create_app
from tests.server.bank import Bank, ag_ui, ai_sdk
from tests.server.helpers import client_of

pytestmark = pytest.mark.anyio
REPLACEMENTS = [
    ("/v1/ai-sdk/front", ai_sdk("One", trigger="regenerate-message")),
    ("/v1/ai-sdk/front", ai_sdk("Edited", messageId="m")),
    ("/v1/ag-ui/front", ag_ui("Edited")),
]


@pytest.mark.parametrize(("url", "body"), REPLACEMENTS)
async def test_one_that_cannot_begin_drops_no_turn_and_no_waiting_call(url, body):
    faults = []

    async def prepare(job):
        if faults:
            raise faults.pop()

    bank = Bank(config={"prepare": prepare})
    http = bank.client("user")
    await http.post("/v1/ai-sdk/front", json=ai_sdk("One"))
    await bank.paused_at("refund")
    before = await bank.stored()
    faults.append(ConnectionError("postgres://app:SECRET@db"))
    failed = await http.post(url, json=body)
    assert failed.status_code == 500 and "SECRET" not in failed.text
    assert await bank.stored() == before
    assert "history=0" in (await http.post(url, json=body)).text
    assert len(await bank.inputs()) == 1


async def test_a_message_that_a_hook_rewrote_is_not_taken_for_an_edit_when_it_comes_again():
    async def on_input(text):
        if "forbidden" in text:
            raise Refused("Not that.")
        return text.replace("4111", "****")

    bank = Bank({"hooks": [on_input]})
    http = bank.client("user")
    for url, form, session_id in (("/v1/ag-ui/front", ag_ui, "a"), ("/v1/ai-sdk/front", ai_sdk, "b")):
        first, again = [await http.post(url, json=form("Card 4111", session_id)) for _ in range(2)]
        assert "Echo: Card ****" in first.text and "Echo: Card ****" in again.text
        edit = form("forbidden", session_id, messageId="m", runId="another")
        assert (await http.post(url, json=edit)).status_code == 403
        assert await bank.inputs(session_id) == ["Card ****"]


@pytest.mark.real
@pytest.mark.parametrize(("url", "body"), REPLACEMENTS[1:])
async def test_one_that_two_servers_get_at_once_runs_once(url, body, tmp_path):
    asked, answers = [], []

    async def model(request):
        asked.append(request.messages[-1].text)
        return f"Answer {len(asked)}"

    async def send(runtime):
        answers.append(await client_of(create_app(runtime)).post(url, json=body))

    store = {"type": "sqlite", "config": {"path": str(tmp_path / "sessions.db")}}
    config = {"agents": [{"id": "front", "llm": model}], "session": store}
    async with Runtime.from_config(config) as first, Runtime.from_config(config) as second:
        await client_of(create_app(first)).post("/v1/ai-sdk/front", json=ai_sdk("One"))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(send, first)
            tasks.start_soon(send, second)
        assert [turn.output for turn in await first.transcript("s")] == ["Answer 2"]
    assert asked == ["One", "Edited"]
    assert ["Answer 2" in answer.text for answer in answers] == [True, True]
