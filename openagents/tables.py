"""The JSON form of tables, series and arrays, whose `str` leaves out their middle.

They are known by their methods, so none of their libraries is imported.
"""

import math
import sys
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any

MAX_CELLS = 1_000_000
"""Cells of a table that a pattern or script gets. A larger one becomes `{"left_out": ...}`."""
FINER_THAN_DATETIME = ("[ns]", "[ps]", "[fs]", "[as]")


def is_table(value: Any) -> bool:
    kind = type(value)  # a table's own attributes include its columns
    return hasattr(kind, "columns") and (hasattr(kind, "iloc") or hasattr(kind, "iter_rows"))


def is_series(value: Any) -> bool:
    return hasattr(type(value), "to_frame") and hasattr(type(value), "dtype")


def towards_json(value: Any) -> Any:
    """Lists and dicts for what pydantic has no form for, or else its `str`."""
    kind = type(value)
    if value is getattr(sys.modules.get("pandas"), "NA", None):
        return None
    if (is_table(value) or is_series(value)) and (cells := math.prod(value.shape)) > MAX_CELLS:
        return {"left_out": f"A table of {cells} cells. The limit is {MAX_CELLS}: filter it, or take it in parts."}
    if hasattr(kind, "iloc") and is_table(value):
        return _records(value)
    if hasattr(kind, "iloc") and is_series(value):
        return _series(value)
    if hasattr(kind, "dtype") and hasattr(kind, "tolist"):
        return _array(value)
    for method in ("tolist", "to_dicts", "to_pylist", "to_list"):
        if hasattr(value, method):
            return getattr(value, method)()
    return str(value)


def _records(table: Any) -> list[dict[str, Any]]:
    """A pandas table's rows. Its index gives columns too, unless it only numbers them."""
    columns = [_cells(table.iloc[:, number]) for number in range(table.shape[1])]
    names = _unique(map(_name, table.columns))
    if _has_labels(table):
        levels = range(table.index.nlevels)
        level_names = ["index" if name is None else _name(name) for name in table.index.names]
        columns = [_cells(table.index.get_level_values(level)) for level in levels] + columns
        names = _unique([*names, *level_names])[len(names) :] + names
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _series(series: Any) -> Any:
    """A pandas Series as a mapping by its labels, with a level for each of the index's. With no labels, a list."""
    if not _has_labels(series):
        return _cells(series)
    levels = [_cells(series.index.get_level_values(level)) for level in range(series.index.nlevels)]
    whole: dict[str, Any] = {}
    for cell, *labels in zip(_cells(series), *levels, strict=True):
        *path, last = map(_name, labels)
        part = whole
        for key in path:
            part = part.setdefault(key, {})
        if last in part:  # a mapping would lose one of the two
            return _records(series.to_frame("value" if series.name is None else series.name))
        part[last] = cell
    return whole


def _has_labels(data: Any) -> bool:
    """Integers with no name are row numbers, which a filter or a sort leaves in any order."""
    index = data.index
    return index.nlevels > 1 or index.name is not None or index.dtype.kind not in "iu"


def _cells(column: Any) -> list[Any]:
    """Each kind of missing value is None."""
    cells = zip(column.tolist(), column.isna().tolist(), strict=True)
    return [None if is_missing else in_full(cell) for cell, is_missing in cells]


def in_full(value: Any) -> Any:
    """The times of pandas pass for a `datetime` or a `timedelta`, which has no nanoseconds and is never missing."""
    if not isinstance(value, datetime | timedelta):
        return value
    time: Any = value
    if time != time:
        return None
    has_nanoseconds = getattr(time, "nanosecond", 0) or getattr(time, "nanoseconds", 0)
    return time.isoformat() if has_nanoseconds else time


def _name(label: Any) -> str:
    if isinstance(label, tuple):
        return ",".join(filter(None, map(_name, label)))
    return str(label.isoformat() if hasattr(label, "isoformat") else label)


def _unique(names: Iterable[str]) -> list[str]:
    unique: dict[str, None] = {}
    for name in names:
        usable, count = name, 0
        while usable in unique:
            count += 1
            usable = f"{name}.{count}"
        unique[usable] = None
    return [*unique]


def _array(array: Any) -> Any:
    """For a time that `datetime` cannot hold, numpy's `tolist` gives a bare count of its units."""
    fields = getattr(array.dtype, "names", None)
    if not (fields or getattr(array.dtype, "kind", None) in ("M", "m")):
        return array.tolist()
    if array.ndim:
        return [*map(in_full, array)]
    if fields:
        return [array[name] for name in fields]
    if array.dtype.name.endswith(FINER_THAN_DATETIME):
        coarser = array.astype(f"{array.dtype.kind}8[us]")
        if coarser == array:
            array = coarser
    native = array.tolist()
    return str(array) if isinstance(native, int) else native
