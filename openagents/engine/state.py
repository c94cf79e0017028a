"""A session's `state`, and how it has changed."""

import json
from typing import Any

from openagents.errors import StoreError
from openagents.journal.values import through_json

strict = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class State:
    """A session's `state`. Its changes are recorded with each effect's outcome, and applied again in a replay."""

    def __init__(self, opening: dict[str, Any]) -> None:
        self.value = opening
        self.changed = False
        self.fault: StoreError | None = None
        self._recorded = {key: strict(value) for key, value in opening.items()}

    @property
    def is_empty(self) -> bool:
        return not (self.value or self._recorded)

    @property
    def snapshot(self) -> dict[str, Any] | None:
        """What the end of the turn must store."""
        return self.value if self.changed else None

    def commit(self) -> dict[str, Any] | None:
        """The top-level keys set and removed since the last commit. One that is not JSON becomes `fault`."""
        change: dict[str, Any] = {}
        for key, value in self.value.copy().items():  # a sibling tool may be changing it on its thread
            try:
                if not isinstance(key, str):
                    raise TypeError("keys must be strings")
                if self._recorded.get(key) != (text := strict(value)):
                    change.setdefault("set", {})[key] = through_json(json.loads(text))
                    self._recorded[key] = text
            except (TypeError, ValueError, RecursionError) as error:
                self.fault = StoreError(
                    f"context.state[{key!r}] is not JSON ({error}), so it was not stored. "
                    "Convert it, or keep it in context.scratch."
                )
        for key in self._recorded.keys() - self.value.keys():
            del self._recorded[key]
            change.setdefault("removed", []).append(key)
        self.changed |= bool(change)
        return change or None

    def mark(self) -> None:
        """Have the next commit include what the pattern has changed, even if a tool changes it back."""
        fault = self.fault
        change = self.commit() or {}
        self._recorded |= dict.fromkeys([*change.get("set", ()), *change.get("removed", ())], "")
        self.fault = fault

    def apply(self, change: dict[str, Any]) -> None:
        self.changed = True
        for key, value in change.get("set", {}).items():
            text = self._recorded[key] = strict(value)
            # In place where possible, since the pattern may hold the object.
            held = self.value.get(key, ...)
            if held == value and type(held) is type(value):
                continue
            if type(held) is type(value) is list:
                held[:] = json.loads(text)
            elif type(held) is type(value) is dict:
                held.clear()
                held.update(json.loads(text))
            else:
                self.value[key] = json.loads(text)
        for key in change.get("removed", ()):
            self.value.pop(key, None)
            self._recorded.pop(key, None)
