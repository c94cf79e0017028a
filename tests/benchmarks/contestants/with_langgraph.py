from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from tests.benchmarks.task import INSTRUCTIONS, TOOLS


def build(url, option):
    agent = create_agent(ChatOpenAI(model="bench", base_url=url, api_key="unused"), TOOLS, system_prompt=INSTRUCTIONS)

    async def run(text):
        return (await agent.ainvoke({"messages": [("user", text)]}, {"recursion_limit": 500}))["messages"][-1].content

    async def stream(text):
        chunks = agent.astream({"messages": [("user", text)]}, stream_mode="messages")
        return "".join([chunk.content async for chunk, _ in chunks])

    return run, stream
