"""A front end's request costs the same at any length of session, and is recognised whoever has changed that."""

import pytest

from openagents import Agent, Runtime, tool
from openagents.server import create_app, frontend_index
from tests.runs.searches import Searches
from tests.server.frontend_helpers import chunks
from tests.server.helpers import client_of

pytestmark = [pytest.mark.anyio, pytest.mark.real]


class Chat:
    def __init__(self):
        def pay() -> str:
            return "paid"

        self.store = Searches()
        self.agent = Agent(llm="mock", tools=[tool(pay, approval=True)], session=self.store)
        self.runtime = self.agent.runtime
        self.http = client_of(create_app(self.agent))

    async def grow(self, turns, session_id="s", prefix="old"):
        for number in range(turns):
            await self.agent.run("Hi", session_id=session_id, run_id=f"{prefix}{number}")

    async def ai_sdk(self, message_id, text="Hi", session_id="s", **fields):
        message = {"id": message_id, "role": "user", "parts": [{"type": "text", "text": text}]}
        return await self.http.post("/v1/ai-sdk/assistant", json={"id": session_id, "messages": [message], **fields})

    async def ag_ui(self, message_id, text="Hi", run_id="r", **fields):
        body = {"threadId": "s", "runId": run_id, "messages": [{"id": message_id, "role": "user", "content": text}]}
        return await self.http.post("/v1/ag-ui/assistant", json=body | fields)

    async def message_ids(self, session_id="s"):
        return [turn.run_id.partition("~")[0] for turn in await self.runtime.transcript(session_id)]


@pytest.fixture
def reads(monkeypatch):
    """How many turns or records the server has asked for, each time. To find one kind, a store looks at them all."""
    counts = []

    def count(name, scanned):
        read = getattr(Runtime, name)

        async def counted(*args):
            counts.append(len(await read(*args[:scanned])))
            return await read(*args)

        monkeypatch.setattr(Runtime, name, counted)

    count("transcript", None)
    count("records", None)
    count("session_records", 2)
    return counts


async def test_a_message_or_a_decision_reads_no_more_of_a_longer_session(reads):
    async def cost(turns):
        chat = Chat()
        await chat.grow(turns)
        await chat.ai_sdk("first")
        reads.clear()
        chunks(await chat.ai_sdk("a"))
        chunks(await chat.ai_sdk("a", "Edited", trigger="submit-message", messageId="a"))
        chunks(await chat.ag_ui("b", "/tool pay"))
        [call] = (await chat.runtime.session("s")).calls
        resume = [{"interruptId": call.id, "status": "resolved", "payload": {"approved": True}}]
        chunks(await chat.ag_ui("b", "/tool pay", "r2", resume=resume))
        costs = [*reads]
        assert [turn.output for turn in await chat.runtime.transcript("s", -1)] == ["paid"]
        assert (await chat.message_ids())[turns:] == ["first", "a", "b"]
        return costs

    assert await cost(25) == await cost(75)


async def test_what_others_have_done_to_a_session_is_noticed():
    chat = Chat()
    await chat.grow(6)
    await chat.ai_sdk("a")
    await chat.runtime.rewind("s", 2)
    await chat.grow(8, prefix="new")
    assert (await chat.ai_sdk("old1", "Other")).status_code == 409
    assert (await chat.ai_sdk("new0", "Other")).status_code == 409
    chunks(await chat.ai_sdk("new7"))
    chunks(await chat.ai_sdk("old4", "Other"))
    assert (await chat.message_ids())[-3:] == ["new6", "new7", "old4"]


async def test_a_session_that_is_begun_anew_is_not_taken_for_the_old_one():
    chat = Chat()
    for prefix in ("before", "after"):
        await chat.grow(2, prefix=prefix)
        await chat.grow(2, prefix="same")
        chunks(await chat.ai_sdk(f"{prefix}0"))
        assert await chat.message_ids() == [f"{prefix}0", f"{prefix}1", "same0", "same1"]
        await chat.runtime.delete_session("s")


async def test_the_session_used_longest_ago_drops_out_and_is_read_again(reads, monkeypatch):
    monkeypatch.setattr(frontend_index, "MAX_INDEXED_TURNS", 40)
    chat = Chat()
    costs = []
    for session_id in "st":
        await chat.grow(30, session_id)
    for session_id in "ssts":
        reads.clear()
        chunks(await chat.ai_sdk("old3", session_id=session_id))
        costs.append(sum(reads))
    assert costs[1] < costs[0] / 2 and costs[3] == costs[0]
    assert len(await chat.message_ids()) == 30


async def test_neither_a_resent_decision_nor_a_page_of_turns_searches_the_session():
    chat = Chat()
    await chat.grow(3)
    chunks(await chat.ag_ui("a", "/tool pay"))
    [call] = (await chat.runtime.session("s")).calls
    resume = [{"interruptId": call.id, "status": "resolved", "payload": {"approved": True}}]
    chat.store.searched.clear()
    for _ in range(2):
        chunks(await chat.ag_ui("b", "Thanks", "r2", resume=resume))
    page = (await chat.http.get("/v1/sessions/s?limit=2")).json()["transcript"]
    assert [turn["input"] for turn in page] == ["/tool pay", "Thanks"] and page[0]["output"] == "paid"
    assert chat.store.searched == []
