"""On SQLite it has a thread for each run, and its default durability: a step starts while the last is being stored."""

import itertools

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from tests.benchmarks.task import INSTRUCTIONS, TOOLS

STORED_ANSWERS = "SELECT count(DISTINCT thread_id) FROM checkpoints WHERE instr(checkpoint, CAST(? AS BLOB))"


def open_database(path):
    import aiosqlite
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    return AsyncSqliteSaver(aiosqlite.connect(path))


def build(url, option, database):
    model = ChatOpenAI(model="bench", base_url=url, api_key="unused")
    checkpointer = open_database(database) if database else None
    agent = create_agent(model, TOOLS, system_prompt=INSTRUCTIONS, checkpointer=checkpointer)
    threads = ({"configurable": {"thread_id": f"session-{n}"}} if database else {} for n in itertools.count())

    async def run(text):
        config = {"recursion_limit": 500, **next(threads)}
        return (await agent.ainvoke({"messages": [("user", text)]}, config))["messages"][-1].content

    async def stream(text):
        chunks = agent.astream({"messages": [("user", text)]}, stream_mode="messages")
        return "".join([chunk.content async for chunk, _ in chunks])

    return run, stream
