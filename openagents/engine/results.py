"""What a model is shown of a result that is more than JSON: tables with their labels, and images.

Values are known by the methods that notebooks use, so none of their libraries is imported.
"""

import csv
import io
from base64 import b64decode
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, fields, is_dataclass
from itertools import islice
from typing import Any

from pydantic import BaseModel

from openagents.attachments import labelled
from openagents.concurrency.figures import note_returned
from openagents.journal.records import Result
from openagents.journal.values import MAX_DEPTH, as_text, through_json
from openagents.media import sniffed_type
from openagents.messages import Attachment, ToolCall
from openagents.tables import is_series, is_table, towards_json

MAX_ROWS = 100
"""Rows of a table that the model is shown."""
MAX_COLUMNS = 50
"""Columns of such a table."""
MAX_CELL_CHARS = 200
"""Characters of each of its cells."""
MAX_TABLE_CHARS = 20_000
"""Characters of it in all."""
MAX_IMAGES = 20
"""Images in a tool's result."""
MAX_IMAGE_BYTES = 5_000_000
"""Bytes of each such image."""
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


@dataclass
class Gallery:
    """A result's attachments. `figures` has the text that stands for each figure, which many parts may share."""

    attachments: list[Attachment]
    figures: dict[Any, str | None] = field(default_factory=dict)


def as_result(call: ToolCall, value: Any) -> Result:
    """Raises `ValueError` only if the value nests without end."""
    parts = value if isinstance(value, list | tuple) else [value]
    if attachments := [part for part in parts if isinstance(part, Attachment)]:
        rest = [part for part in parts if not isinstance(part, Attachment)]
        value = rest[0] if len(rest) == 1 else rest or "The result is attached."
    result, shown = _forms(value, Gallery(attachments), 0)
    text = None if shown is result else as_text(shown)
    files = [*map(labelled, attachments)]
    return Result(call=call, result=result, error=None, attachments=files or (), shown=text)


def _forms(value: Any, gallery: Gallery, depth: int) -> tuple[Any, Any]:
    """The value as JSON for the pattern, and for the model. They are one object if they do not differ."""
    result: Any
    shown: Any
    if value is None or isinstance(value, str | int | float):
        return (result := through_json(value)), result
    if depth > MAX_DEPTH:
        raise ValueError(f"it nests more than {MAX_DEPTH} levels, or contains itself")
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        pairs = [_forms(item, gallery, depth + 1) for item in items]
        result = [pair[0] for pair in pairs]
        shown = [pair[1] for pair in pairs]
        if isinstance(value, dict):
            keys = [key if type(key) is str else _key(key) for key in value]
            result = dict(zip(keys, result, strict=True))
            shown = dict(zip(keys, shown, strict=True))
        return result, result if all(pair[0] is pair[1] for pair in pairs) else shown
    try:
        if _holds_figures(value):
            return _forms(towards_json(value), gallery, depth + 1)
        shown = _view(value, gallery)
    except Exception:  # it only looked like a table or an image
        shown = None
    try:
        result = through_json(value, depth)
    except Exception:
        if shown is None and (inside := _fields(value)) is not None:
            return _forms(inside, gallery, depth + 1)
        if is_table(value) or is_series(value):  # one odd cell must not cost the others
            with suppress(Exception):
                return _forms(towards_json(value), Gallery([]), depth + 1)[0], shown or _stand_in(value)
        result = shown or _stand_in(value)
    else:
        if shown is None and isinstance(result, dict) and (inside := _fields(value)):
            # Only those that it serialises, since it may keep others to itself.
            odd = {key: _forms(inside[key], gallery, depth + 1) for key in result if key in inside}
            views = {key: view for key, (own, view) in odd.items() if view is not own and own == result[key]}
            shown = result | views if views else None
    return result, result if shown is None else shown


def _key(key: Any) -> str:
    try:
        return str(*through_json({key: 0}))
    except Exception:
        return repr(key)


def _fields(value: Any) -> dict[str, Any] | None:
    if isinstance(value, BaseModel):
        return {name: getattr(value, name) for name, each in type(value).model_fields.items() if not each.exclude}
    if is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in fields(value)}
    return None


def _stand_in(value: Any) -> str:
    if isinstance(value, bytes | bytearray):
        return f"[{len(value)} bytes, in hex: {value[:64].hex()}{'...' if len(value) > 64 else ''}]"
    return f"[a {type(value).__name__} that cannot be shown]"


def _figure(value: Any) -> Any:
    """The figure that it is, or is a part of."""
    figure = value if hasattr(value, "savefig") else getattr(value, "figure", None)
    return figure if hasattr(figure, "savefig") else None


def _holds_figures(value: Any) -> bool:
    """Whether it is an array or a Series of axes, as `df.hist()` gives."""
    if not hasattr(type(value), "dtype") or getattr(value.dtype, "kind", None) != "O":
        return False
    return any(_figure(item) is not None or _holds_figures(item) for item in islice(value, 1))


def _view(value: Any, gallery: Gallery) -> str | None:
    """The text that stands for a table or an image, and None for anything else."""
    if is_series(value):
        return _table(value.to_frame())
    if is_table(value):
        return _table(value)
    if isinstance(value, Attachment):
        return _attach(value, gallery.attachments)
    if (figure := _figure(value)) is None:
        return _attach_image(_image(value), gallery.attachments)
    if figure not in gallery.figures:
        note_returned(getattr(figure, "figure", figure))  # a grid of seaborn's has one
        figure.savefig(file := io.BytesIO(), format="png", bbox_inches="tight")
        gallery.figures[figure] = _attach_image(file.getvalue(), gallery.attachments)
    return gallery.figures[figure]


def _attach_image(content: bytes, attachments: list[Attachment]) -> str | None:
    media_type = sniffed_type(content)
    if media_type not in IMAGE_TYPES:
        return None
    if len(content) > MAX_IMAGE_BYTES:
        return f"[an image of {len(content)} bytes, left out: the limit is {MAX_IMAGE_BYTES}]"
    return _attach(Attachment.from_bytes(content, media_type), attachments)


def _attach(attachment: Attachment, attachments: list[Attachment]) -> str:
    if len(attachments) >= MAX_IMAGES:
        return f"[left out: a result may have {MAX_IMAGES} attachments]"
    attachments.append(attachment)
    return f"[attachment {len(attachments)}: {attachment.name or attachment.media_type}]"


def _image(value: Any) -> bytes:
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    for method in ("_repr_png_", "_repr_jpeg_"):
        drawn = getattr(value, method)() if hasattr(value, method) else None
        if content := drawn[0] if isinstance(drawn, tuple) else drawn:  # metadata may come second
            return b64decode(content) if isinstance(content, str) else bytes(content)
    return b""


def _table(table: Any) -> str:
    """CSV, under a line that gives the table's size and what is left out."""
    height, width = table.shape
    if hasattr(type(table), "iloc"):
        part = table.iloc[:MAX_ROWS, :MAX_COLUMNS]
        header = [*(name or "" for name in part.index.names), *part.columns]
        labels = (label if part.index.nlevels > 1 else [label] for label in part.index)
        rows = [[*label, *row[1:]] for label, row in zip(labels, part.itertuples(name=None), strict=True)]
    else:
        header = table.columns[:MAX_COLUMNS]
        rows = [row[:MAX_COLUMNS] for row in table.head(MAX_ROWS).iter_rows()]
    lines = [_line(header)]
    size = 0
    for line in map(_line, rows):
        if (size := size + len(line)) > MAX_TABLE_CHARS:
            break
        lines.append(line)
    note = f"A table of {height} rows and {width} columns."
    if hidden := height - len(lines) + 1:
        note += f" The last {hidden} rows are left out."
    if width > MAX_COLUMNS:
        note += f" The last {width - MAX_COLUMNS} columns are left out: {_cell(_line(table.columns[MAX_COLUMNS:]))}"
    return "\n".join([note, *lines])


def _line(cells: Iterable[Any]) -> str:
    csv.writer(text := io.StringIO()).writerow(map(_cell, cells))
    return text.getvalue().removesuffix("\r\n")


def _cell(value: Any) -> str:
    text = "" if value is None else str(value)
    left_out = len(text) - MAX_CELL_CHARS
    return f"{text[:MAX_CELL_CHARS]}[{left_out} more characters]" if left_out > 0 else text
