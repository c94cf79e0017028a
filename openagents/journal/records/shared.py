"""The record of state that belongs to no session."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from openagents.journal.records.base import Entry


@dataclass(kw_only=True, repr=False, eq=False)
class StateVersion(Entry):
    """In the journal of a `SharedState`, all of its value after a change."""

    kind = "shared"
    durable = True
    format: int
    name_and_key: Sequence[str]
    value: dict[str, Any]
