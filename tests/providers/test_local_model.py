"""All three protocols against a real llama.cpp server, and the example configured by .env alone."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel

from openagents import Agent, Final, ProviderError, tool
from tests.providers.helpers import PROVIDERS, ask, listen, texts
from tests.providers.local_model import llama_server

pytestmark = [pytest.mark.real, pytest.mark.anyio]

FORECAST = "It is sunny. " * 25  # 100 tokens, which the server's count shows it to have read
# The model is tiny, and calls a tool reliably only when nudged towards an opening "<".
NUDGE = {"logit_bias": [[44, 4]], "stop": ["</tool_call>"]}


@pytest.fixture(scope="module")
def llama(shared):
    with llama_server(shared) as api_base:
        yield api_base


def local(api, llama, **options):
    return {
        "provider": PROVIDERS[api],
        "model": "smol",
        "api_base": llama,
        "temperature": 0,
        "max_retries": 0,
        "max_tokens": 64,
    } | options


async def test_streams(api, llama):
    events = []
    async with Agent(llm=local(api, llama)) as agent:
        await listen(agent, events, "What is the capital of France? Answer in one sentence.")
    [completed] = [event.data for event in events if event.name == "model.completed"]
    assert len(texts(events)) > 2
    assert "".join(texts(events)) == completed["text"]
    assert "Paris" in completed["text"]
    assert completed["usage"].total_tokens > completed["usage"].output_tokens > 2


class Capital(BaseModel):
    city: Literal["Paris", "Rome"]
    is_large: bool


async def test_typed_output_validates(api, llama):
    async with Agent(llm=local(api, llama)) as agent:
        assert await agent.run("Is Paris in France?", output_type=bool) in (True, False)
        assert isinstance(await agent.run("What is the capital of France?", output_type=Capital), Capital)


@pytest.mark.parametrize("stream", [False, True])
async def test_the_model_calls_a_decorated_function_and_is_given_its_result(llama, stream):
    cities = []

    @tool
    def weather(city: str) -> str:
        """Get the weather in a city."""
        cities.append(city)
        return FORECAST

    async def nudged(context):
        reply = await context.ask(tool_choice="required", body=NUDGE)
        yield reply.tool_calls
        after = await context.ask(body={"max_tokens": 1})
        yield Final(after.usage.input_tokens - reply.usage.input_tokens)

    async with Agent(llm=local("chat", llama, stream=stream), tools=[weather], pattern=nudged) as agent:
        more_tokens = await agent.run("What is the weather in Paris?")
    assert cities == ["Paris"]
    assert more_tokens > 100


async def test_tool_history_is_accepted_and_read(api, llama):
    history = [
        {"role": "user", "content": "What is the weather in Paris?"},
        {"role": "assistant", "tool_calls": [{"tool": "weather", "params": {"city": "Paris"}, "id": "a1"}]},
        {"role": "tool", "content": FORECAST, "call_id": "a1"},
    ]
    usage = (await ask(local(api, llama, max_tokens=4), history)).usage
    assert usage.total_tokens - usage.output_tokens > 100


async def test_a_reply_cut_at_the_limit_is_marked(api, llama):
    assert (await ask(local(api, llama, max_tokens=2), "Tell me a long story.")).finish_reason == "length"


async def test_overflow_is_recognised(api, llama):
    with pytest.raises(ProviderError) as caught:
        async with Agent(llm=local(api, llama)) as agent:
            await agent.run("word " * 6000)
    assert caught.value.context_overflow


def test_the_example_runs_by_its_env_file_alone(llama, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[2] / "examples" / "openai_compatible", tmp_path / "my example")
    template = (folder / ".env.example").read_text()
    (folder / ".env").write_text(template.replace("https://api.openai.com/v1", llama))
    done = subprocess.run([sys.executable, folder / "run_demo.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Paris" in done.stdout
