"""Turns a second at each stage of deployment: python -m tests.fleet.throughput

The caller, the workers, PostgreSQL and Temporal's development server all share this machine.

It runs 50 sessions of 3 turns at once, three times over. CPU is that of the processes that execute the runs.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from statistics import median

import anyio

from openagents import Runtime
from tests.fleet.plugins import ask, config, temporal_config
from tests.fleet.servers import Workers, postgres_server, sql, temporal_server

TURNS = 3
SIZE = "SELECT pg_total_relation_size('openagents_records') + pg_total_relation_size('openagents_sessions')"


async def converse(runtime, sessions, tool_s):
    """Every session at once. A turn is two calls of an instant model, with one tool call between them."""

    async def session(name):
        for _ in range(TURNS):
            assert await runtime.run(ask("charge", log=os.devnull, seconds=tool_s), session_id=name) == "charged"

    async with anyio.create_task_group() as tasks:
        for _ in range(sessions):
            tasks.start_soon(session, os.urandom(8).hex())


def cpu_seconds(pids):
    ticks = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13] for pid in pids)
    return sum(int(tick) for pair in ticks for tick in pair) / os.sysconf("SC_CLK_TCK")


async def measure(label, settings, options, tool_s=0, pids=None):
    """`pids` are the processes that execute the runs."""
    pids, turns, rates = pids or [os.getpid()], options.sessions * TURNS, []
    async with Runtime.from_config(settings) as runtime:
        await converse(runtime, 10, 0)
        cpu = cpu_seconds(pids)
        for _ in range(options.rounds):
            started = time.perf_counter()
            await converse(runtime, options.sessions, tool_s)
            rates.append(turns / (time.perf_counter() - started))
        cpu_ms = (cpu_seconds(pids) - cpu) / (turns * options.rounds) * 1000
        started = time.perf_counter()
        for _ in range(5):
            await converse(runtime, 1, 0)
        alone_ms = (time.perf_counter() - started) / (5 * TURNS) * 1000
    print(f"| {label} | {median(rates):.0f} ({min(rates):.0f} to {max(rates):.0f}) | {cpu_ms:.1f} | {alone_ms:.0f} |")


async def pollers(address, queue):
    from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
    from temporalio.client import Client

    request = DescribeTaskQueueRequest(namespace="default", task_queue={"name": queue})
    return (await (await Client.connect(address)).workflow_service.describe_task_queue(request)).pollers


async def main(options, folder, postgres):
    print("| Stage | Turns a second: median (range) | CPU ms a turn | One turn alone, ms |\n|---|---|---|---|")
    dsn = postgres.new_database()
    sqlite = {"type": "sqlite", "config": {"path": str(folder / "sessions.db")}}
    await measure("One process, in memory", config(dsn) | {"session": "in_memory"}, options)
    await measure("One process, SQLite", config(dsn) | {"session": sqlite}, options)
    await measure("One process, PostgreSQL", config(dsn), options)
    [(size, turns)] = sql(dsn, f"{SIZE}, count(*) FROM openagents_records WHERE kind = 'end'")
    for tool_s, slots, note in (0, 100, ""), (1, 10, ", 1 s tool, 10 runs a worker"):
        for count in 1, 2:
            with temporal_server() as address:
                settings = temporal_config(postgres.new_database(), address, options={"max_concurrent_runs": slots})
                with Workers(settings, folder) as workers:
                    pids = [workers.start().pid for _ in range(count)]
                    while len(await pollers(address, settings["runner"]["config"]["task_queue"])) < count:
                        await anyio.sleep(0.2)
                    label = f"Temporal, {count} worker{'s' * (count > 1)}{note}"
                    await measure(label, settings, options, tool_s, pids)
    print(f"\nPostgreSQL holds {size / turns:.0f} bytes a turn, with indexes. Load average: {os.getloadavg()[1]:.1f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as scratch, postgres_server() as server:
        anyio.run(main, parser.parse_args(), Path(scratch), server)
