"""A plain agent on a real model that decides for itself to call a tool."""

import anyio
import pytest

from openagents import Agent
from tests.providers.helpers import PROVIDERS
from tests.providers.local_model import llama_server

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def llama(shared):
    with llama_server(shared, "1.7B") as api_base:
        yield api_base


def test_a_plain_agent_answers_through_a_tool(api, llama):
    cities = []

    def weather(city: str) -> str:
        """Get the current weather in a city."""
        cities.append(city)
        return f"It is 23 degrees and foggy in {city}."

    llm = {"provider": PROVIDERS[api], "model": "smol", "api_base": llama, "temperature": 0, "max_tokens": 96}
    answer = anyio.run(Agent(llm=llm, tools=[weather]).run, "What is the weather in Paris?")  # slow, so on one backend
    assert cities == ["Paris"]
    assert "23" in answer
