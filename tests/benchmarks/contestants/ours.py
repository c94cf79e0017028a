"""Every run has a session of its own, so it is journaled in the store."""

import itertools

from openagents import Agent
from tests.benchmarks.task import INSTRUCTIONS, TOOLS

STORED_ANSWERS = "SELECT count(DISTINCT session) FROM records WHERE kind = 'end' AND instr(data, ?)"


def build(url, option, database):
    if option == "command":
        from openagents.cli.process import tune_collector

        tune_collector()
    session = {"type": "sqlite", "config": {"path": database}} if database else None
    llm = {"provider": "openai_compatible", "model": "bench", "api_base": url}
    agent = Agent(llm=llm, instructions=INSTRUCTIONS, tools=TOOLS, session=session)
    if option == "observed":
        agent.events.subscribe(["*", "!*delta"], lambda event: None)
    sessions = (f"session-{n}" for n in itertools.count())

    async def run(text):
        return await agent.run(text, session_id=next(sessions))

    async def stream(text):
        async with agent.stream(text, session_id=next(sessions)) as events:
            return "".join([event.data["text"] async for event in events if event.name == "model.delta"])

    return run, stream
