"""A report's rows as CSV and JSONL."""

import csv
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO

from pydantic_core import to_jsonable_python

from openagents import ConfigError
from openagents.journal.records import as_text

FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def checked_suffix(path: Path) -> str:
    if (suffix := path.suffix.lower()) not in (".html", ".csv", ".jsonl"):
        raise ConfigError(f"{path}: a report is saved as .html, .csv or .jsonl. End the name with one of those.")
    return suffix


def write_json_lines(rows: Sequence[dict[str, Any]], file: TextIO) -> None:
    for row in rows:
        plain = row | {"scores": json.loads(json.dumps(row["scores"]), parse_constant=lambda _: None)}  # NaN
        print(json.dumps(plain, ensure_ascii=False, default=to_jsonable_python), file=file)


def write_csv(rows: Sequence[dict[str, Any]], file: TextIO) -> None:
    """Each score and each count of usage has a column."""
    checks = {name: None for row in rows for name in row["scores"]}
    # Quoted, so that a spreadsheet which splits on ";" finds no cell inside a text.
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    for index, row in enumerate(rows):
        cells = {name: value for name, value in row.items() if name not in ("scores", "usage")}
        cells |= {f"scores.{name}": row["scores"].get(name) for name in checks}
        cells |= {f"usage.{name}": amount for name, amount in asdict(row["usage"]).items()}
        if index == 0:
            writer.writerow(map(_cell, cells))
        writer.writerow(map(_cell, cells.values()))


def _cell(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    text = as_text(value)
    return f"'{text}" if text.startswith(("\t", "\r")) or text.lstrip().startswith(FORMULA_STARTS) else text
