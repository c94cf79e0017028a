"""A session's `state`, and what has changed in it since it was last journaled."""

import json
from typing import Any

from openagents.errors import StoreError
from openagents.records import encode_strictly


class State:
    def __init__(self, opening: dict[str, Any]) -> None:
        self.live = opening
        self.changed = False
        self.fault: StoreError | None = None
        self._committed = {key: encode_strictly(value) for key, value in opening.items()}

    def commit(self) -> dict[str, Any]:
        """The top-level keys set and removed since the last commit. One that is not JSON becomes `fault`."""
        change: dict[str, Any] = {}
        for key, value in self.live.copy().items():  # a sibling tool may be changing it on its thread
            try:
                if not isinstance(key, str):
                    raise TypeError("keys must be strings")
                text = encode_strictly(value)
            except (TypeError, ValueError, RecursionError) as error:
                self.fault = StoreError(
                    f"context.state[{key!r}] is not JSON ({error}), so it was not stored. "
                    "Convert it, or keep it in context.scratch."
                )
                continue
            if self._committed.get(key) != text:
                self._committed[key] = text
                change.setdefault("set", {})[key] = json.loads(text)
        for key in self._committed.keys() - self.live.keys():
            del self._committed[key]
            change.setdefault("removed", []).append(key)
        self.changed |= bool(change)
        return change

    def apply(self, change: dict[str, Any]) -> None:
        self.changed = True
        for key, value in change.get("set", {}).items():
            text = self._committed[key] = encode_strictly(value)
            # If the pattern made this change itself, it may still hold the object.
            if self.live.get(key, ...) != value:
                self.live[key] = json.loads(text)
        for key in change.get("removed", ()):
            self.live.pop(key, None)
            self._committed.pop(key, None)
