from agno.agent import Agent
from agno.models.openai import OpenAIChat

from tests.benchmarks.task import INSTRUCTIONS, TOOLS


def build(url, option):
    model = OpenAIChat(id="bench", base_url=url, api_key="unused")
    agent = Agent(model=model, instructions=INSTRUCTIONS, tools=TOOLS, telemetry=False)

    async def run(text):
        return (await agent.arun(text)).content

    async def stream(text):
        return "".join([event.content or "" async for event in agent.arun(text, stream=True)])

    return run, stream
