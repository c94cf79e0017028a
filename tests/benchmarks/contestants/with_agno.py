"""On SQLite it has a session for each run, which it stores when the run ends."""

import itertools

from agno.agent import Agent
from agno.models.openai import OpenAIChat

from tests.benchmarks.task import INSTRUCTIONS, TOOLS

STORED_ANSWERS = "SELECT count(DISTINCT session_id) FROM agno_runs WHERE instr(run_data, ?)"


def open_database(path):
    from agno.db.sqlite import SqliteDb  # it costs less CPU than AsyncSqliteDb

    return SqliteDb(db_file=path)


def build(url, option, database):
    model = OpenAIChat(id="bench", base_url=url, api_key="unused")
    storage = {"db": open_database(database), "add_history_to_context": True} if database else {}
    agent = Agent(model=model, instructions=INSTRUCTIONS, tools=TOOLS, telemetry=False, **storage)
    sessions = (f"session-{n}" if database else None for n in itertools.count())

    async def run(text):
        return (await agent.arun(text, session_id=next(sessions))).content

    async def stream(text):
        return "".join([event.content or "" async for event in agent.arun(text, stream=True)])

    return run, stream
