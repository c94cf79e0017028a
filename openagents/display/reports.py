"""An evaluation as text, and as HTML that needs no script."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rich.cells import cell_len

from openagents import Record, RunResult, Usage
from openagents.display.markup import badge, card, escape, facts, header
from openagents.display.text import brief, count, duration, exact, tokens
from openagents.display.timeline import PAGE, result_html
from openagents.display.tree import traces

NOTEBOOK_ROWS = 50
"""Rows of an evaluation's report that a notebook shows."""
LISTED_CASES = 20
LISTED_ERRORS = 3
RunsOf = Callable[[int], list[list[Record]]]


class Findings(NamedTuple):
    """What an evaluation found. `runs_of` gives the runs of the row with an index."""

    rows: list[dict[str, Any]]
    summary: dict[str, dict[str, Any]]
    comparisons: list[dict[str, Any]]
    other_usage: Usage
    cases: Mapping[Any, Mapping[str, Any]]
    reused: Mapping[str, int]
    warnings: Sequence[str]

    def as_text(self) -> str:
        return _text(self)

    def as_html(self, runs_of: RunsOf) -> str:
        """For a notebook, so with only the first rows."""
        return "".join(_fragment(self, runs_of, NOTEBOOK_ROWS))

    def as_page(self, runs_of: RunsOf) -> Iterator[str]:
        """A whole HTML page, in pieces."""
        return _page(self, runs_of)


@dataclass
class Runs:
    """The records of several runs, which show as their traces."""

    runs: list[list[Record]]

    def __repr__(self) -> str:
        return _runs_text(self.runs)

    def _repr_html_(self) -> str:
        return _runs_html(self.runs)


def _table(findings: Findings) -> list[list[str]]:
    checks = {name: None for figures in findings.summary.values() for name in figures["scores"]}
    repeats = findings.rows[-1]["repeat"] + 1
    ks = [repeats] if repeats > 1 else []
    errors = Counter(row["variant"] for row in findings.rows if row["error"])
    numeric = {name for row in findings.rows for name, x in row["scores"].items() if not isinstance(x, bool | None)}

    def mean(name: str, value: float | None) -> str:
        if value is None:
            return ""
        return format(value, ".4g" if name in numeric else ".1%")

    table = [["variant", "passed", "95% interval", *(f"pass^{k}" for k in ks), *checks, "errors", "tokens"]]
    for name, figures in findings.summary.items():
        low, high = figures["interval"]
        row = [str(name), f"{figures['pass_rate']:.1%}", f"{low:.1%} to {high:.1%}"]
        row += [f"{figures['pass_hat_k'][k]:.1%}" for k in ks]
        row += [mean(check, figures["scores"].get(check)) for check in checks]
        row += [str(errors[name]), tokens(figures["usage"]) or "0"]
        table.append(row)
    return table


def _size(findings: Findings) -> str:
    repeats = findings.rows[-1]["repeat"] + 1
    return f"{count(len(findings.rows) // repeats // len(findings.summary), 'case')}, {count(repeats, 'repeat')}"


def _notes(findings: Findings) -> Iterator[tuple[str, str]]:
    for warning in findings.warnings:
        yield "Warning", warning
    for each in findings.comparisons:
        low, high = each["interval"]
        doubt = ", so it may be chance" if low <= 0 <= high else ""
        points = f"{each['difference'] * 100:+.1f} points"
        interval = f"95% interval {low * 100:+.1f} to {high * 100:+.1f}{doubt}"
        yield "Difference", f"{each['variant']} against {each['baseline']}: {points} ({interval})"
        for label, cases in (("Better", each["better"]), ("Worse", each["worse"])):
            more = f" and {len(cases) - LISTED_CASES:,} more" if len(cases) > LISTED_CASES else ""
            if cases:
                yield label, f"{count(len(cases), 'case')}: {', '.join(map(str, cases[:LISTED_CASES]))}{more}"
    errors = Counter(brief(row["error"], 300) for row in findings.rows if row["error"])
    for error, times in errors.most_common(LISTED_ERRORS):
        yield "Error", f"{count(times, 'row')}: {error}"
    if any(findings.reused.values()):
        each_has = count(len(findings.rows) // len(findings.summary), "row")
        yield "Reused", ", ".join(f"{rows:,} of {each_has} of {name}" for name, rows in findings.reused.items())
    if spent := tokens(findings.other_usage):
        yield "Other tokens", f"{spent}, by judges and simulated users"


def _text(findings: Findings) -> str:
    table = [[*map(exact, row)] for row in _table(findings)]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(x + " " * (width - cell_len(x)) for x, width in zip(row, widths, strict=True)) for row in table]
    notes = [exact(f"{label}: {note}") for label, note in _notes(findings)]
    return "\n".join([_size(findings), *map(str.rstrip, lines), *notes])


def _runs_text(runs: Sequence[list[Record]]) -> str:
    lines = []
    for trace in (trace for run in runs for trace in traces(run)):
        for guide, span in trace.root.walk():
            words = [span.kind, span.name, span.status if span.status != "completed" else "", span.summary]
            lines.append(guide + "  ".join(brief(word) for word in words if word))
            if span.kind == "tool":
                lines[-1] += "".join(f" → {brief(span.details[x])}" for x in ("Result", "Error") if x in span.details)
        lines += [f"{label}: {brief(value, 500)}" for label, value in trace.root.details.items()]
    return "\n".join(lines)


def _runs_html(runs: Sequence[list[Record]]) -> str:
    return "".join(result_html(RunResult(None, "completed", Usage(), [], "", records=run)) for run in runs)


def _page(findings: Findings, runs_of: RunsOf) -> Iterator[str]:
    before, _, after = PAGE.partition("{body}")
    yield before.format(title=escape(brief("Evaluation of " + ", ".join(map(str, findings.summary)))))
    yield from _fragment(findings, runs_of, len(findings.rows))
    yield after


def _fragment(findings: Findings, runs_of: RunsOf, most_rows: int) -> Iterator[str]:
    """In pieces, since a page may hold thousands of traces."""
    shared_style = card().partition("<div")[0]
    yield f"<style>{Path(__file__).with_name('reports.css').read_text(encoding='utf-8')}</style>"
    notes = "".join(facts({label: note}) for label, note in _notes(findings))
    yield card(
        header("evaluation of", ", ".join(map(str, findings.summary)), aside=_size(findings)),
        _table_html(findings),
        notes and f'<div class="oa-notes">{notes}</div>',
    )
    rows = _in_reading_order(findings)
    aside = f"the first {most_rows} of {len(rows):,}: save() writes them all" if len(rows) > most_rows else ""
    yield card(header("rows", "", aside=aside)).removeprefix(shared_style).removesuffix("</div>")
    for index, row in rows[:most_rows]:
        yield _row_html(row, findings.cases[row["case"]], _runs_html(runs_of(index)).replace(shared_style, ""))
    yield "</div>"


def _in_reading_order(findings: Findings) -> list[tuple[int, dict[str, Any]]]:
    """A case's rows stand together. Cases that got worse come first, then better, then the others that failed."""
    worse, better = ({case for each in findings.comparisons for case in each[way]} for way in ("worse", "better"))
    failed = {row["case"] for row in findings.rows if not row["passed"]}
    ranks = {
        case: (case not in worse, case not in better, case not in failed, position)
        for position, case in enumerate(findings.cases)
    }
    return sorted(enumerate(findings.rows), key=lambda pair: ranks[pair[1]["case"]])


def _table_html(findings: Findings) -> str:
    head, *body = _table(findings)
    lines = ["".join(f"<th>{escape(cell)}</th>" for cell in (head[0], "0 to 100%", *head[1:]))]
    for (name, *cells), figures in zip(body, findings.summary.values(), strict=True):
        low, high = figures["interval"]
        chart = (
            f'<div class="oa-chart" role="img" aria-label="{cells[0]} passed; interval {cells[1]}">'
            f'<span style="width:{figures["pass_rate"]:.2%}"></span>'
            f'<i style="left:{low:.2%};width:{high - low:.2%}"></i></div>'
        )
        lines.append("".join(f"<td>{cell}</td>" for cell in (f"<b>{escape(name)}</b>", chart, *map(escape, cells))))
    return f'<div class="oa-summary"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'


def _row_html(row: dict[str, Any], case: Mapping[str, Any], trace: str) -> str:
    details = {label: value for label, value in (("Error", row["error"]), ("Scores", row["scores"])) if value}
    unmet = ", ".join(str(name) for name, score in row["scores"].items() if score is False or score is None)
    return (
        f'<details class="oa-trial"><summary><span class="oa-what">{badge("passed" if row["passed"] else "failed")}'
        f"<b>{escape(row['variant'])}</b><b>case {escape(row['case'])}</b>"
        f'<span class="oa-dim oa-kind">repeat {row["repeat"]} · {duration(row["seconds"] * 1000)}'
        f"{unmet and f' · failed {escape(unmet)}'}</span>"
        f'<span class="oa-dim">{escape(brief(row["error"] or row["output"]))}</span></span></summary>'
        f"{facts(details)}{facts(case)}{trace}</details>"
    )
