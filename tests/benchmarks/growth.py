"""Whether a turn's time and memory stop growing once the window is full, with the default memory, over HTTP.

uv run python -m tests.benchmarks.growth
"""

import asyncio
import multiprocessing
import random
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import mean

from openagents import Agent, Attachment
from tests.benchmarks import bill_server
from tests.benchmarks.bill_server import INSTRUCTIONS, Workload, answer, question

RESULT_CHARS = 2000


async def read_page(number: int) -> str:
    """Read a page of the book."""
    return bill_server.page(number, RESULT_CHARS)


def agent_on(url, store, folder):
    session = {"type": "sqlite", "config": {"path": f"{folder}/sessions.db"}} if store == "SQLite" else None
    llm = {"provider": "openai_compatible", "model": "bench", "api_base": url}
    return Agent(llm=llm, instructions=INSTRUCTIONS, tools=[read_page], session=session)


async def turn_times(agent):
    """Means of 200 turns, since a turn's cost rises and falls between compactions."""
    spent = []
    for turn in range(2100):
        started = time.process_time()
        assert await agent.run(question(turn), session_id="s") == answer(turn)
        spent.append((time.process_time() - started) * 1000)
    return f"CPU for a turn at turns 200 and 2,000: {mean(spent[100:300]):.1f} and {mean(spent[1900:]):.1f} ms"


async def image_peaks(agent):
    peaks = []
    for turn in range(150):
        image = Attachment.from_bytes(b"\x89PNG\r\n\x1a\n" + random.Random(turn).randbytes(2**20), "image/png")
        assert await agent.run(question(turn), attachments=[image], session_id="s") == answer(turn)
        peaks.append(int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024)
    return f"peak memory after 50 and 150 turns with a 1 MB image each: {peaks[49]:.0f} and {peaks[149]:.0f} MB"


def client(probe, url, store):
    async def main(folder):
        async with agent_on(url, store, folder) as agent:
            return await probe(agent)

    with tempfile.TemporaryDirectory() as folder:
        return asyncio.run(main(folder))


def measure(probe, store):
    """The client has a new process, so that neither the server nor an earlier probe is counted."""
    workload = Workload(turns=0, calls_per_turn=int(probe is turn_times), result_chars=RESULT_CHARS)
    with (
        bill_server.serving(bill_server.Model(workload)) as url,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        return process.submit(client, probe, url, store).result()


if __name__ == "__main__":
    for probe in (turn_times, image_peaks):
        for store in ("SQLite", "in memory"):
            print(f"{store}, {measure(probe, store)}", flush=True)
