"""Turns a second on PostgreSQL, and the CPU of both sides: python -m tests.benchmarks.postgres [--against PATH]

It is the PostgreSQL row of tests.fleet.throughput. Checkouts take turns, each time with a new process and database.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from statistics import median

import anyio

from openagents import Runtime
from tests.benchmarks.race import ROOT, python, with_our_tests
from tests.benchmarks.report import print_table
from tests.fleet.plugins import config
from tests.fleet.servers import postgres_server, sql
from tests.fleet.throughput import TURNS, converse, cpu_seconds

SESSIONS, REPEATS = 50, 3
HEADER = "", "Turns a second: median (range)", "Our CPU, ms a turn", "The server's CPU, ms a turn"


async def measure(dsn):
    turns = SESSIONS * TURNS * REPEATS
    async with Runtime.from_config(config(dsn)) as runtime:
        await converse(runtime, SESSIONS, 0)  # it opens the connections
        pids = [pid for (pid,) in sql(dsn, "SELECT pid FROM pg_stat_activity WHERE pid <> pg_backend_pid()")]
        started, ours, theirs = time.perf_counter(), time.process_time(), server_seconds(pids)
        for _ in range(REPEATS):
            await converse(runtime, SESSIONS, 0)
        rate = turns / (time.perf_counter() - started)
        return rate, (time.process_time() - ours) * 1000 / turns, (server_seconds(pids) - theirs) * 1000 / turns


def server_seconds(pids):
    return cpu_seconds(pid for pid in pids if os.path.exists(f"/proc/{pid}"))


def compare(rounds, against):
    with tempfile.TemporaryDirectory() as scratch, postgres_server() as server:
        checkouts = {"OpenAgents": ROOT}
        if against:
            checkouts["other checkout"] = with_our_tests(against, Path(scratch))
        samples = {name: [] for name in checkouts}
        for number in range(rounds):
            for name, folder in checkouts.items():
                printed = python("tests.benchmarks.postgres", "--client", server.new_database(), cwd=folder)
                samples[name].append(json.loads(printed))
                print(f"Round {number + 1}, {name}: {samples[name][-1][0]:.0f} turns a second", flush=True)
    rows = []
    for name, figures in samples.items():
        rates, ours, theirs = zip(*figures, strict=True)
        rate = f"{median(rates):.0f} ({min(rates):.0f} to {max(rates):.0f})"
        rows.append([name, rate, f"{median(ours):.1f}", f"{median(theirs):.1f}"])
    print_table(HEADER, rows)
    if against:
        ratios = [ours[0] / other[0] for ours, other in zip(*samples.values(), strict=True)]
        print(f"\n{median(ratios):.2f} times the other's rate (by round, {min(ratios):.2f} to {max(ratios):.2f}).")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--against", type=Path, metavar="PATH", help="measure another checkout of the project too")
    parser.add_argument("--client", metavar="DSN", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.client:
        print(json.dumps(anyio.run(measure, options.client)))
    else:
        compare(options.rounds, options.against)
