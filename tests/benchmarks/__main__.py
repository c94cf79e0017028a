"""Client CPU for each model call, against a bare loop and the peers.

uv run --group peers --extra speedups python -m tests.benchmarks

Each contestant runs in its own process, with compiled bytecode, five typed async tools and its own defaults (step
limits raised, telemetry off), against one loopback Chat Completions server. Every answer and tool result is checked,
every tool call is counted, and on SQLite every run is looked for in the file. `--against PATH` adds another checkout of
the project to the race.

Each OpenAgents run has a session, while the bare loops and the peers that are not on SQLite store nothing. DBOS stores
the outcome of each step, and no record that a tool has started. The subscriber takes every event but the deltas: with
nobody listening, events are not built. On rush and crowd, the bare loop has a client for each request in flight, which
suits httpx best.

`serve`, `worker` and the other commands tune the garbage collector of their process. "With the commands' collector"
calls the function with which they do so, and then runs the agent directly, as the others do: it serves no HTTP.

All contestants share one environment, in which the peers bring `genai-prices`. That turns on the `prices` extra, which
adds about 0.05 s to the start of OpenAgents.
"""

import argparse
import json
from pathlib import Path
from statistics import median

from tests.benchmarks import report
from tests.benchmarks.race import CONTESTANTS, WORKLOADS, race


def collect(options):
    """Every sample, by contestant and column. Each is printed, and saved, as it comes."""
    names = [name for name in options.only or CONTESTANTS if options.against or not CONTESTANTS[name].other_checkout]
    samples = {}
    for number, name, figures in race(names, options.workloads, options.rounds, options.against):
        print(f"Round {number}, {name}:", ", ".join(f"{key} {value:.3g}" for key, value in figures.items()), flush=True)
        for column, value in figures.items():
            samples.setdefault(name, {}).setdefault(column, []).append(value)
        if options.save:
            options.save.write_text(json.dumps(samples, indent=1))
    return samples


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, help="these contestants alone")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--against", type=Path, metavar="PATH", help="race another checkout of the project too")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write every sample to this JSON file")
    parser.add_argument("--load", type=Path, metavar="FILE", help="report saved samples, and measure nothing")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the chart to this file")
    options = parser.parse_args()
    if not options.load:
        report.print_versions()
    samples = json.loads(options.load.read_text()) if options.load else collect(options)
    medians = {name: {column: median(values) for column, values in row.items()} for name, row in samples.items()}
    report.print_figures(medians)
    report.print_ratios(medians)
    if options.chart:
        report.draw_chart(medians, options.chart)
