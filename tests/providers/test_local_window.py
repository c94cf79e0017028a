"""A run that outgrows the window of a real llama.cpp server, which the agent is not told of."""

import pytest

from openagents import Agent, Final, ToolCall
from tests.providers.local_model import llama_server

WINDOW, PAGES = 2048, 11


@pytest.mark.real
def test_a_run_that_overflows_the_window_answers_and_reuses_the_servers_cache(shared):
    usages, trims = [], []

    def read_page(number: int) -> str:
        """Read a page."""
        return f"Page {number} says that the capital of France is Paris. " * 16

    async def reader(context):  # the model is too small to make the calls itself
        for number in range(PAGES):
            yield ToolCall("read_page", {"number": number})
            usages.append((await context.ask(tools=[], keep=False, body={"max_tokens": 1})).usage)
        yield Final((await context.ask("What is the capital of France? Say one word.", tools=[], keep=True)).text)

    with llama_server(shared, "135M", "-c", str(WINDOW), "-t", "1") as api_base:
        llm = {"provider": "openai_compatible", "model": "smol", "api_base": api_base, "temperature": 0}
        agent = Agent(llm=llm | {"max_tokens": 32}, tools=[read_page], pattern=reader)
        agent.events.subscribe("model.trimmed", trims.append)
        assert "Paris" in agent.run_sync("Read the book.")

    sizes = [usage.total_tokens - usage.output_tokens for usage in usages]
    assert PAGES * (sizes[1] - sizes[0]) > WINDOW
    assert len(trims) == 1
    # The server may read the last few tokens of a prompt again.
    reused = [usage.cached_tokens >= before - 10 for before, usage in zip(sizes, usages[1:], strict=False)]
    assert reused.count(False) == 1  # the request after the compaction
