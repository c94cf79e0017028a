from pydantic_ai import Agent, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.benchmarks.task import INSTRUCTIONS, TOOLS


def build(url, option, database):
    model = OpenAIChatModel("bench", provider=OpenAIProvider(base_url=url, api_key="unused"))
    agent = Agent(model, instructions=INSTRUCTIONS, tools=TOOLS)

    async def run(text):
        return (await agent.run(text, usage_limits=UsageLimits(request_limit=200))).output

    async def stream(text):
        async with agent.run_stream(text) as result:
            return "".join([delta async for delta in result.stream_text(delta=True, debounce_by=None)])

    return run, stream
