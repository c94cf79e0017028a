"""A session's `state`, and what has changed in it since it was last journaled."""

import json
from contextlib import suppress
from typing import Any

from openagents.errors import StoreError
from openagents.records import encode_strictly


class State:
    def __init__(self, opening: dict[str, Any]) -> None:
        self.live = opening
        self.changed = False
        self.fault: StoreError | None = None
        self._committed = {key: encode_strictly(value) for key, value in opening.items()}

    def __bool__(self) -> bool:
        return bool(self.live or self._committed)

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

    def mark(self) -> None:
        """Have the next commit include what the pattern has changed, even if a tool changes it back."""
        for key in {*self.live.copy(), *self._committed}:
            with suppress(KeyError, TypeError, ValueError, RecursionError):  # the commit reports it
                if key not in self.live or self._committed.get(key) != encode_strictly(self.live[key]):
                    self._committed[key] = ""

    def apply(self, change: dict[str, Any]) -> None:
        self.changed = True
        for key, value in change.get("set", {}).items():
            text = self._committed[key] = encode_strictly(value)
            # In place where possible, since the pattern may hold the object.
            held = self.live.get(key, ...)
            if held == value and type(held) is type(value):
                continue
            if type(held) is type(value) is list:
                held[:] = json.loads(text)
            elif type(held) is type(value) is dict:
                held.clear()
                held.update(json.loads(text))
            else:
                self.live[key] = json.loads(text)
        for key in change.get("removed", ()):
            self.live.pop(key, None)
            self._committed.pop(key, None)
