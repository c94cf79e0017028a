"""What an experiment found."""

import json
import math
import os
import tempfile
import weakref
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from numbers import Integral
from pathlib import Path
from statistics import fmean
from typing import Any

from openagents import ConfigError, Record, Usage
from openagents.display import Findings, Runs
from openagents.evals import estimates, files
from openagents.toolkit import did_you_mean

Row = dict[str, Any]


class Traces:
    """Each row's runs, in a temporary file, so that memory holds only the rows."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it lasts as long as the report
        self._places: dict[int, tuple[int, int]] = {}
        weakref.finalize(self, self._file.close)

    def add(self, row_index: int, runs: Sequence[Sequence[Record]]) -> None:
        start = self._file.seek(0, os.SEEK_END)
        self._places[row_index] = start, self._file.write(zlib.compress(json.dumps(runs).encode(), 1))

    def get(self, row_index: int) -> list[list[Record]]:
        start, size = self._places[row_index]
        self._file.seek(start)
        return [[Record(*each) for each in run] for run in json.loads(zlib.decompress(self._file.read(size)))]


class Report:
    """What an experiment found. Print it, or end a notebook's cell with it.

    Intervals are 95%, over cases. A rate has Wilson's, and a difference has Agresti and Min's.

    Attributes:
        rows: Dicts of `variant`, `case`, `repeat`, `output`, `error`, `scores`, `passed`, `usage` and `seconds`.
        summary: By variant, its `pass_rate`, `interval`, mean `scores`, `usage` and `pass_hat_k`, which is the chance
            that k repeats all pass.
        warnings: Why a rate may mislead.
        reused: By variant, how many rows came whole from the store.
        other_usage: What judges and simulated users spent.
    """

    def __init__(
        self,
        rows: list[Row],
        traces: Traces,
        other_usage: Usage,
        *,
        cases: Mapping[Any, Mapping[str, Any]],
        reused: dict[str, int],
        warnings: list[str],
    ) -> None:
        self.rows, self.other_usage, self.reused, self.warnings = rows, other_usage, reused, warnings
        self._traces, self._cases = traces, cases
        self._in_order = rows[:]  # the user may sort `rows`
        by_variant: dict[str, list[Row]] = {}
        for row in rows:
            by_variant.setdefault(row["variant"], []).append(row)
        self._repeats = rows[-1]["repeat"] + 1
        self._passes = {name: _passes_by_case(own) for name, own in by_variant.items()}
        self.summary = {name: self._summarize(own, [*self._passes[name].values()]) for name, own in by_variant.items()}

    def _summarize(self, rows: list[Row], passes: list[int]) -> dict[str, Any]:
        names = {name: None for row in rows for name in row["scores"]}
        return {
            "pass_rate": sum(passes) / len(rows),
            "interval": estimates.rate_interval([count / self._repeats for count in passes], self._repeats),
            "pass_hat_k": estimates.pass_hat_k(passes, self._repeats),
            "scores": {name: _mean([row["scores"].get(name) for row in rows]) for name in names},
            "usage": sum((row["usage"] for row in rows), Usage()),
        }

    def compare(self, baseline: str | None = None, variant: str | None = None) -> dict[str, Any]:
        """The variant's pass rate less the baseline's, paired by case. By default, the second less the first.

        `better` and `worse` are the ids of the cases that passed more and less often under the variant.

        The result also has the `difference` and its `interval`.
        """
        baseline = next(iter(self.summary)) if baseline is None else baseline
        variant = next((name for name in self.summary if name != baseline), None) if variant is None else variant
        if variant is None:
            raise ConfigError("This report has one variant. To compare, give evaluate a mapping of two.")
        for name in {baseline, variant} - self.summary.keys():
            raise ConfigError(f'This report has no variant "{name}". {did_you_mean(name, map(str, self.summary))}')
        before, after = self._passes[baseline], self._passes[variant]
        changes = {case: (after[case] - before[case]) / self._repeats for case in before}
        return {
            "baseline": baseline,
            "variant": variant,
            "difference": fmean(changes.values()),
            "interval": estimates.difference_interval([*changes.values()]),
            "better": [case for case, change in changes.items() if change > 0],
            "worse": [case for case, change in changes.items() if change < 0],
        }

    def table(self) -> list[Row]:
        """The rows made flat, with a column for each score, each count of usage and each field of the cases."""
        checks = {name: None for row in self.rows for name in row["scores"]}
        fields = {name: None for case in self._cases.values() for name in case}
        return [
            {name: value for name, value in row.items() if name not in ("scores", "usage")}
            | {f"scores.{name}": row["scores"].get(name) for name in checks}
            | {f"usage.{name}": amount for name, amount in asdict(row["usage"]).items()}
            | {f"case.{name}": self._cases[row["case"]].get(name) for name in fields}
            for row in self.rows
        ]

    def trace(self, row: Row | int) -> Runs:
        """The runs behind a row, given as itself or as its index in `rows`."""
        row = self.rows[int(row)] if isinstance(row, int | Integral) else row  # a data frame's index is no int
        for index, each in enumerate(self._in_order):
            if all(each[name] == row[name] for name in ("variant", "case", "repeat")):
                return Runs(self._traces.get(index))
        raise ConfigError("That row is not in this report. Give one of report.rows.")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a page with every trace (.html), or the rows (.csv, .jsonl)."""
        target = Path(path).expanduser()
        suffix = files.checked_suffix(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        encoding = "utf-8-sig" if suffix == ".csv" else "utf-8"  # without the mark, Excel misreads UTF-8
        with target.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
            if suffix == ".html":
                file.writelines(self._findings().as_page(self._traces.get))
            elif suffix == ".csv":
                files.write_csv(self.table(), file)
            else:
                files.write_json_lines(self.rows, file)

    def _findings(self) -> Findings:
        comparisons = [self.compare(variant=name) for name in [*self.summary][1:]]
        return Findings(
            self._in_order, self.summary, comparisons, self.other_usage, self._cases, self.reused, self.warnings
        )

    def __repr__(self) -> str:
        return self._findings().as_text()

    def _repr_html_(self) -> str:
        return self._findings().as_html(self._traces.get)


def _passes_by_case(rows: list[Row]) -> Counter[Any]:
    passes = Counter[Any]()
    for row in rows:
        passes[row["case"]] += row["passed"]
    return passes


def _mean(scores: list[Any]) -> float | None:
    """A row with no score counts against a check that gives bools, and is left out of one that gives numbers."""
    given = [score for score in scores if score is not None]
    if all(isinstance(score, bool) for score in given):
        return sum(given) / len(scores)
    numbers = [score for score in given if not math.isnan(score)]
    return sum(numbers) / len(numbers) if numbers else None
