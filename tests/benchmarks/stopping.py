"""How long a stop from another process takes: python -m tests.benchmarks.stopping"""

import multiprocessing
import random
import tempfile
import time
from statistics import median

import anyio

from openagents import Agent
from tests.fleet.servers import postgres_server

RUNS, STOPS = 1000, 40


def hold_runs(store, ready):
    async def model(request):
        await anyio.sleep_forever()

    async def main():
        agent = Agent(llm=model, session=store)
        for number in range(RUNS):
            await agent.start("Wait.", session_id=f"s{number}")
        ready.set()
        await anyio.sleep_forever()

    anyio.run(main)


async def time_stops(store):
    """From the call of `stop` until it has seen the run closed."""
    times = []
    async with Agent(llm="mock", session=store) as agent:
        for number in range(STOPS):
            run = await agent.attach(f"s{number}")
            await anyio.sleep(random.uniform(0, 0.05))  # out of step with the stores' watchers
            started = time.perf_counter()
            assert await run.stop()
            times.append((time.perf_counter() - started) * 1000)
    return times


if __name__ == "__main__":
    processes = multiprocessing.get_context("spawn")
    print(f"| Stopping one of another process's {RUNS:,} runs, ms | Median | Slowest of {STOPS} |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, postgres_server() as server:
        for kind, config in ("sqlite", {"path": f"{folder}/s.db"}), ("postgres", {"dsn": server.new_database()}):
            store = {"type": kind, "config": config}
            holder = processes.Process(target=hold_runs, args=(store, ready := processes.Event()))
            holder.start()
            try:
                assert ready.wait(300)
                times = anyio.run(time_stops, store)
            finally:
                holder.kill()
            print(f"| {kind} | {median(times):.0f} | {max(times):.0f} |", flush=True)
