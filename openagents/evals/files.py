"""A report's rows as CSV and JSONL."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

from pydantic_core import to_jsonable_python

from openagents import ConfigError
from openagents.journal import as_text

FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def checked_suffix(path: Path) -> str:
    if (suffix := path.suffix.lower()) not in (".html", ".csv", ".jsonl"):
        raise ConfigError(f"{path}: a report is saved as .html, .csv or .jsonl. End the name with one of those.")
    return suffix


def write_json_lines(rows: Sequence[dict[str, Any]], file: TextIO) -> None:
    for row in rows:
        plain = row | {"scores": json.loads(json.dumps(row["scores"]), parse_constant=lambda _: None)}  # NaN
        print(json.dumps(plain, ensure_ascii=False, default=to_jsonable_python), file=file)


def write_csv(table: Sequence[dict[str, Any]], file: TextIO) -> None:
    # Quoted, so that a spreadsheet which splits on ";" finds no cell inside a text.
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    columns = {name: None for row in table for name in row}
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(name)) for name in columns] for row in table)


def _cell(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    text = as_text(value)
    return f"'{text}" if text.startswith(("\t", "\r")) or text.lstrip().startswith(FORMULA_STARTS) else text
