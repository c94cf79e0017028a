"""A run that was paused goes on with the values that it had, however they would be made today."""

import json

import pytest

from openagents import Record, registry
from tests.released import values

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("name", "amount"), [("scripts", 102), ("union", len("Approve")), pytest.param("tables", 4, marks=pytest.mark.real)]
)
async def test_it_resumes(name, amount):
    store = registry.get("session_store", "in_memory").target()
    store.acquire("s", "test")
    store.append("s", "test", [Record(*row) for row in json.loads(values.RECORDS.read_text())[name]], False)
    store.release("s", "test")
    agent = values.agent_for(name, store)
    values.DID.clear()
    [waiting] = (await agent.run_detailed(session_id="s")).calls
    assert await agent.resume("s", {waiting.id: True}) == "paid"
    assert [amount] == values.DID
