"""A race's medians as a table, as ratios beside their targets, and as a chart."""

import platform
import re
import tomllib
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import NamedTuple

from tests.benchmarks.race import CONTESTANTS, PEERS, PEERS_ON_SQLITE, ROOT, WORKLOADS

COLUMNS = (*WORKLOADS, "start", "peak_mb")
PACKAGES = (
    "httpx",
    "anyio",
    "pydantic",
    "trio",
    "agno",
    "openai-agents",
    "langgraph",
    "langgraph-checkpoint-sqlite",
    "pydantic-ai-slim",
    "dbos",
)


class Ratio(NamedTuple):
    """Ours over the cheapest of the others, or the inverse for a target of `times_below`."""

    column: str
    ours: str
    others: list[str]
    at_most: float | None = None
    times_below: float | None = None


OURS = "OpenAgents", "without speedups"
OURS_ON_SQLITE = "OpenAgents on SQLite", "on SQLite, without speedups"
BELOW_PEERS = {"short": 2.5, "long": 6, "stream": 9, "crowd": 3, "start": 2.5, "peak_mb": 1.5}
RATIOS = [
    *(Ratio("rush", disk, [memory], at_most=1.8) for disk, memory in zip(OURS_ON_SQLITE, OURS, strict=True)),
    Ratio("rush", "OpenAgents on SQLite", ["agno on SQLite"], times_below=2.5),
    Ratio("rush", "on SQLite, with the commands' collector", ["agno on SQLite"], times_below=3),
    Ratio("short", "OpenAgents on SQLite", ["agno on SQLite"], times_below=1.7),
    Ratio("rush", "OpenAgents on SQLite", ["pydantic-ai with DBOS on SQLite"]),
    Ratio("short", "OpenAgents on SQLite", ["pydantic-ai with DBOS on SQLite"], times_below=7),
    *(Ratio(column, "OpenAgents on SQLite", ["other checkout on SQLite"], at_most=1) for column in COLUMNS),
    Ratio("short", "OpenAgents", ["bare httpx"], at_most=1),
    *(Ratio(column, "OpenAgents", [*PEERS], times_below=target) for column, target in BELOW_PEERS.items()),
    *(Ratio(column, "OpenAgents", ["other checkout"], at_most=1) for column in COLUMNS),
    Ratio("short", "over TLS", ["bare httpx over TLS"]),
    Ratio("short", "on trio", ["without speedups"]),
]


def print_table(header, rows):
    print()
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")


def print_figures(medians):
    columns = [column for column in COLUMNS if any(column in row for row in medians.values())]
    rows = [
        [name, *(f"{medians[name][column]:.3g}" if column in medians[name] else "" for column in columns)]
        for name in CONTESTANTS
        if name in medians
    ]
    print_table(["", *columns], rows)
    print("\nWorkloads are in ms of CPU for each model call, and start in CPU seconds from import to first answer.")


def print_ratios(medians):
    rows = []
    for column, ours, others, at_most, times_below in RATIOS:
        if all(column in medians.get(name, ()) for name in (ours, *others)):
            best = min(others, key=lambda name: medians[name][column])
            ratio = medians[ours][column] / medians[best][column]
            if times_below:
                cells = f"{1 / ratio:.2f} times below {best}", f"at least {times_below}", 1 / ratio >= times_below
            else:
                cells = f"{ratio:.2f} times {best}", f"at most {at_most}" if at_most else "", ratio <= (at_most or 0)
            figure, target, is_met = cells
            rows.append([column, ours, figure, target, target and ("met" if is_met else "MISSED")])
    print_table(["Workload", "Ours", "Ratio", "Target", ""], rows)


def speedups_packages():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    return [re.match(r"[\w.-]+", requirement)[0] for requirement in extras.get("speedups", ())]


def installed(packages):
    versions = {}
    for name in packages:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def print_versions():
    speedups = speedups_packages()
    versions = installed([*PACKAGES, *speedups])
    print(f"Python {platform.python_version()},", ", ".join(" ".join(each) for each in versions.items()))
    if not speedups or not versions.keys() >= {*speedups}:
        print("The extra `speedups` is NOT INSTALLED, so every row is without it.")


def draw_chart(medians, path):
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure = plt.figure(figsize=(11, 5), layout="constrained")
    parts = [
        ("Sessions on SQLite", WORKLOADS[:2], ["OpenAgents on SQLite", *PEERS_ON_SQLITE]),
        ("In memory", WORKLOADS[1:], ["OpenAgents", "bare httpx", *PEERS]),
    ]
    for part, (title, workloads, names) in zip(figure.subfigures(2, height_ratios=[4, 5]), parts, strict=True):
        part.suptitle(title, x=0.01, ha="left", weight="bold")
        labels = [name.removesuffix(" on SQLite") for name in names]
        for panel, workload in zip(part.subplots(1, len(workloads), sharey=True), workloads, strict=True):
            # Under a crowd, the fair bare loop is the one with small pools.
            rows = ["bare httpx, small pools" if (x, workload) == ("bare httpx", "crowd") else x for x in names]
            colors = ["#26c"] + ["#aab"] * (len(names) - 1)
            bars = panel.barh(labels, [medians[name][workload] for name in rows], color=colors)
            panel.bar_label(bars, fmt="%.3g", padding=2)
            panel.set(title=workload, xticks=[], ylim=(len(names) - 0.4, -0.6))
            panel.margins(x=0.2)
            panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("client CPU for each model call, ms (lower is better)", fontsize=10)
    figure.savefig(path, metadata={"Date": None})
