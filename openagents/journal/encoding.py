"""Turns entries into the text of their records."""

import json
from dataclasses import fields
from functools import cache
from typing import Any

from pydantic import ConfigDict, TypeAdapter

from openagents.journal.reader import KINDS
from openagents.journal.records import Entry
from openagents.journal.records.places import FilePlace, stored_data, with_places
from openagents.journal.values import plain
from openagents.messages import Attachment


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind | None, config=ConfigDict(ser_json_inf_nan="constants"))  # only a union takes a config


def encode(entry: Entry) -> str:
    """The `data` of its record. ASCII escapes carry any string through any database."""
    return as_json(with_places(entry, _place_as_parsed))


def _place_as_parsed(file: Attachment) -> FilePlace | None:
    stored = stored_data(file)
    return stored.place if stored and not stored.fetch else None


def as_json(entry: Entry) -> str:
    try:
        to_json = _adapter(KINDS[entry.kind]).serializer.to_json
        return to_json(entry, exclude_defaults=True, ensure_ascii=True, warnings=False).decode()
    except ValueError:  # pydantic refuses a lone surrogate
        given = [x.name for x in fields(entry) if x.default != getattr(entry, x.name)]
        return json.dumps({name: getattr(entry, name) for name in given}, separators=(",", ":"), default=plain)
