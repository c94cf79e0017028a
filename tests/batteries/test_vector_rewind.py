import pytest

from openagents import Agent
from tests.batteries.helpers import Listener

pytestmark = pytest.mark.anyio


async def test_a_rewound_turn_is_not_recalled(server, tmp_path):
    config = {"api_base": server.url, "path": tmp_path / "vector.db", "window_size": 0}
    async with Agent(llm=(llm := Listener()), memory={"type": "vector", "config": config}) as agent:
        for text in ("my dog is called Rex", "my dog is called Max"):
            await agent.run(text, session_id="s")
        await agent.runtime.rewind("s", turn=1)
        await agent.run("what is my dog called", session_id="s")
    assert llm.recalled == ["User: my dog is called Rex\nAssistant: Noted."]


async def test_a_sub_agent_with_a_store_of_its_own_forgets_only_the_rewound_turn(server, tmp_path):
    config = {"api_base": server.url, "path": tmp_path / "vector.db", "window_size": 0}
    vet = Agent(id="vet", llm=(llm := Listener()), memory={"type": "vector", "config": config})
    async with Agent(llm="mock", tools=[vet]) as agent:
        for text in ("my dog is called Rex", "my dog is called Max"):
            await agent.run(f"/tool vet {text}", session_id="s")
        await agent.runtime.rewind("s", turn=1)
        await agent.run("/tool vet what is my dog called", session_id="s")
    assert llm.recalled == ["User: my dog is called Rex\nAssistant: Noted."]
