"""Client CPU for each model call, against a bare loop and the peers; then how the product scales.

uv run --group peers python -m tests.benchmarks
"""

import argparse
import compileall
import json
import os
import platform
import subprocess
import sys
import sysconfig
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parents[2]
PEERS = {
    "agno": "with_agno", "openai-agents": "with_openai_agents", "LangGraph": "with_langgraph",
    "pydantic-ai": "with_pydantic_ai",
}  # fmt: skip
CONTESTANTS = {
    "OpenAgents": "ours", "with a subscriber": "ours:observed", "on trio": "ours:trio", "on SQLite": "ours:sqlite",
    "raw socket": "raw_socket", "bare httpx": "bare", "bare httpx, small pools": "bare:pools", **PEERS,
}  # fmt: skip
WORKLOADS = ["short", "long", "stream", "crowd", "start"]
# workload: (at most this times the bare loop, at least this many times below the best peer)
TARGETS = {
    "short": (1, 3),
    "long": (1, 8),
    "stream": (1, 6),
    "crowd": (1.2, 4),
    "start": (None, 2.5),
    "peak_mb": (None, 1 / 0.75),
}
QUIET = {"AGNO_TELEMETRY": "false", "OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}


def python(*arguments):
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | QUIET, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def race(names, workloads, rounds):
    """Medians, of rounds in which the contestants take turns so that they share any noise."""
    samples = defaultdict(list)
    with subprocess.Popen(
        [sys.executable, "-m", "tests.benchmarks.server"], cwd=ROOT, stdout=subprocess.PIPE
    ) as server:
        try:
            url = f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
            for _ in range(rounds):
                for workload in workloads:
                    for name in names:
                        if (name, workload) != ("raw socket", "stream"):
                            printed = python("tests.benchmarks.client", CONTESTANTS[name], workload, url)
                            figures = json.loads(printed.splitlines()[-1])
                            samples[name, workload].append(figures["cpu"])
                            if workload == "short":
                                samples[name, "peak_mb"].append(figures["peak_mb"])
        finally:
            server.terminate()
    return {key: median(values) for key, values in samples.items()}


def report(figures, names):
    columns = [column for column in TARGETS if (names[0], column) in figures]
    print("|", " | ".join(["", *columns]), "|\n" + "|---" * (len(columns) + 1) + "|")
    for name in names:
        print(
            "|",
            " | ".join(
                [name, *(f"{figures[name, column]:.3g}" if (name, column) in figures else "" for column in columns)]
            ),
            "|",
        )
    if set(names) != set(CONTESTANTS):
        return
    for column in columns:
        ours, (of_bare, below_peer) = figures["OpenAgents", column], TARGETS[column]
        bare = figures["bare httpx, small pools" if column == "crowd" else "bare httpx", column]
        peer = min(figures[name, column] for name in PEERS)
        print(f"{column}: {ours / bare:.2f}x bare (target {of_bare}); {peer / ours:.1f}x below the best peer", end=" ")
        print(f"(target {below_peer:.3g}); trio {figures['on trio', column] / ours:.2f}x asyncio")
    packages = ["httpx", "anyio", "pydantic", "trio", "agno", "openai-agents", "langgraph", "pydantic-ai-slim"]
    print(f"Python {platform.python_version()},", ", ".join(f"{name} {version(name)}" for name in packages))


def chart(figures, path):
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    names = [*reversed(PEERS), "bare httpx", "OpenAgents"]
    figure, panels = plt.subplots(1, 4, figsize=(11, 2.6), sharey=True, layout="constrained")
    for panel, workload in zip(panels, WORKLOADS, strict=False):
        bars = panel.barh(names, [figures[name, workload] for name in names], color=["#aab"] * 5 + ["#26c"])
        panel.bar_label(bars, fmt="%.3g", padding=2)
        panel.set(title=workload, xticks=[])
        panel.margins(x=0.2)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("client CPU for each model call, ms (lower is better)", fontsize=10)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, help="these contestants, and no scaling figures")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--chart", type=Path, help="draw the chart to this file")
    options = parser.parse_args()
    for folder in (ROOT / "openagents", ROOT / "tests/benchmarks", sysconfig.get_path("purelib")):
        compileall.compile_dir(folder, quiet=2)
    names = options.only or list(CONTESTANTS)
    figures = race(names, options.workloads, options.rounds)
    report(figures, names)
    if options.chart:
        chart(figures, options.chart)
    if not options.only:
        for probe in ("in_flight", "flat_memory", "long_session", "search", "vector"):
            print(python("tests.benchmarks.scaling", probe), end="")
