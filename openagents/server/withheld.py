"""Keeps from clients the drafts that a hook would mask. Journals and errors hold them, for the operator."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from openagents import OutputError, Record, Runtime

WITHHELD = "[withheld, since hooks check this agent's text]"
ERROR_FIELDS = {"stop": "error", "failure": "message"}


@contextmanager
def without_drafts(runtime: Runtime) -> Iterator[None]:
    """An `OutputError` quotes an answer that never reached `on_output`."""
    try:
        yield
    except OutputError as error:
        if not (points := _masking_points(runtime)):
            raise
        raise OutputError(
            "The model's answer was refused, cut short, or not of the output type.",
            text="" if "on_output" in points else error.text,
            finish_reason=error.finish_reason,
        ) from error


def shown_records(runtime: Runtime, records: Sequence[Record]) -> list[Record]:
    """A run's records, for its trace."""
    if not (points := _masking_points(runtime)):
        return [*records]
    shown = []
    for record in records:
        data = json.loads(record.data)
        if record.kind == "partial":
            data["text"] = WITHHELD
        elif record.kind == "ask" and "on_output" in points:  # a recorded reply has passed only `after_model`
            for message in (data["reply"], *data.get("prompt", ())):
                _blank(message, "text", "reasoning")
        elif record.kind in ERROR_FIELDS and data.get("error") != "cancelled":
            _blank(data, ERROR_FIELDS[record.kind])
        shown.append(record._replace(data=json.dumps(data)))
    return shown


def _blank(data: dict[str, Any], *names: str) -> None:
    data |= {name: WITHHELD for name in names if data.get(name)}


def _masking_points(runtime: Runtime) -> set[str]:
    """Of any agent, since one may call another."""
    return {point for agent in runtime._agents.values() for point in agent.hooks} & {"after_model", "on_output"}
