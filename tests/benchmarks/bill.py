"""The token bill of long work: uncached input tokens, as a multiple of sending each message once.

uv run --group peers python -m tests.benchmarks.bill

The server speaks Chat Completions on loopback and has a window of 32,000 tokens, at 4 characters of a message's JSON to
a token. It refuses more in OpenAI's words, at no charge, and counts as cached the longest prefix of whole messages that
it has seen with the same tools. A summary is 1,000 characters. Requests for one are billed, and left out of the mean
use. Every answer is checked.

- OpenAgents: The defaults. It is not told the window, and learns it from two refusals. The second workload uses the
  memories `summary` and `vector`.
- LangChain 1.7.1: A checkpointer and `SummarizationMiddleware`, told to act at 24,000 tokens. By default it keeps 20
  messages, and summarizes at most 4,000 tokens of the rest. In the long run it drops the rest without asking for a
  summary.
- agno 3.1.10: History on SQLite and `Compaction`, told to act at 24,000 tokens and on a refusal. The long run adds a
  `CompressionManager` at the same size, and fails when the compressed results fill the window. Without that it fails
  after call 21.

For recall, the benchmark puts the five nearest earlier exchanges before each message to a peer, as `vector` does.
"""

import argparse
import asyncio
import math
import os
import sys
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from tests.benchmarks import bill_server
from tests.benchmarks.bill_server import INSTRUCTIONS, RECALLED, WINDOW, WORKLOADS, answer, embedding, question
from tests.benchmarks.race import QUIET

SUMMARIZE_AT = 24_000
STEPS = 1000  # every contestant's limit on the steps of a run is raised, where it has one


@asynccontextmanager
async def openagents(url, tool, workload, folder):
    from openagents import Agent

    summary = {"type": "summary", "config": {"max_tokens": SUMMARIZE_AT}}
    vector = {"type": "vector", "config": {"api_base": url, "path": folder / "vector.db"}}
    options = {"memory": [summary, vector]} if workload.recalls else {}
    llm = {"provider": "openai_compatible", "model": "bench", "api_base": url}
    async with Agent(
        llm=llm, instructions=INSTRUCTIONS, tools=[tool], runtime={"max_steps": STEPS}, **options
    ) as agent:
        yield lambda text: agent.run(text, session_id="s")


class Exchanges(list):
    """For the peers, what `vector` does: finds the earlier exchanges that are nearest to the input."""

    def nearest(self, query):
        wanted = embedding(query)
        return sorted(self, key=lambda text: math.dist(wanted, embedding(text)))[:RECALLED]


@asynccontextmanager
async def langchain(url, tool, workload, folder):
    from langchain.agents import create_agent
    from langchain.agents.middleware import SummarizationMiddleware
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.memory import InMemorySaver

    model, earlier = ChatOpenAI(model="bench", base_url=url, api_key="unused"), Exchanges()
    middleware = [SummarizationMiddleware(model, trigger=("tokens", SUMMARIZE_AT))]
    agent = create_agent(model, [tool], system_prompt=INSTRUCTIONS, middleware=middleware, checkpointer=InMemorySaver())
    config = {"configurable": {"thread_id": "s"}, "recursion_limit": STEPS}

    async def say(text):
        said = "\n".join([*earlier.nearest(text), text]) if workload.recalls else text
        output = (await agent.ainvoke({"messages": [("user", said)]}, config))["messages"][-1].content
        earlier.append(f"{text}\n{output}")
        return output

    yield say


@asynccontextmanager
async def agno(url, tool, workload, folder):
    from agno.agent import Agent
    from agno.compaction import Compaction
    from agno.compression.manager import CompressionManager
    from agno.db.sqlite import SqliteDb
    from agno.models.openai import OpenAIChat
    from agno.utils import tokens

    # It would download a tokenizer. Without one it counts 4 characters a token, as the server does.
    tokens._select_tokenizer = lambda model_id: ("none", None)
    earlier = Exchanges()
    # Its compaction folds earlier runs only, so one long run needs its results compressed.
    compression = CompressionManager(compress_token_limit=SUMMARIZE_AT) if workload.turns == 1 else None
    agent = Agent(
        model=OpenAIChat(id="bench", base_url=url, api_key="unused"),
        instructions=INSTRUCTIONS,
        tools=[tool],
        db=SqliteDb(db_file=str(folder / "agno.db")),
        add_history_to_context=True,
        compaction=Compaction(compact_at_tokens=SUMMARIZE_AT, on_context_overflow=True),
        compress_tool_results=compression is not None,
        compression_manager=compression,
        telemetry=False,
    )

    async def say(text):
        said = "\n".join([*earlier.nearest(text), text]) if workload.recalls else text
        output = (await agent.arun(said, session_id="s")).content
        earlier.append(f"{text}\n{output}")
        return output

    yield say


CONTESTANTS = {"OpenAgents": openagents, "LangChain": langchain, "agno": agno}


class Bill(NamedTuple):
    """`window_use` is the mean over the accepted requests, apart from those for a summary."""

    times_floor: float
    refusals: int
    window_use: float
    summaries: int
    calls: int
    results_seen: int
    failure: str | None


async def measure(contestant, workload):
    async def read_page(number: int) -> str:
        """Read a page of the book."""
        return bill_server.page(number, workload.result_chars)

    model, failure = bill_server.Model(workload), None
    with bill_server.serving(model) as url, tempfile.TemporaryDirectory() as folder:
        async with contestant(url, read_page, workload, Path(folder)) as say:
            try:
                for turn in range(workload.turns):
                    output = await say(question(turn))
                    assert output == answer(turn), output
            except Exception as error:
                failure = repr(error)
    times, use = model.uncached / bill_server.floor(workload), mean(model.sizes or [0]) / WINDOW
    return Bill(times, model.refusals, use, model.summaries, model.calls, model.results_seen, failure)


async def report(names, workloads):
    print("| Workload | | Times the floor | Refusals | Use of the window | Summaries | Results seen whole |")
    print("|---" * 7 + "|")
    for workload in workloads:
        for name in names:
            bill = await measure(CONTESTANTS[name], WORKLOADS[workload])
            times = f"Fails after call {bill.calls}" if bill.failure else f"{bill.times_floor:.2f}"
            cells = [workload, name, times, bill.refusals, f"{bill.window_use:.0%}", bill.summaries, bill.results_seen]
            print("|", " | ".join(map(str, cells)), "|", flush=True)
            if bill.failure:
                print(bill.failure, file=sys.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=CONTESTANTS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    options = parser.parse_args()
    os.environ |= QUIET
    asyncio.run(report(options.only, options.workloads))
