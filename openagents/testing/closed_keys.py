"""Compares two readings of a world that may show the keys which its service has closed."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import asdict, is_dataclass
from operator import eq
from typing import Any


class ClosedKeys:
    """A safe service refuses a key once it has said that it never saw it. Noting that key is no change."""

    def __init__(self) -> None:
        self.keys: set[str] = set()

    def is_same(self, earlier: Any, later: Any) -> bool:
        """Whether `later` at most adds entries that name a closed key."""
        if earlier == later:
            return True
        if not self.keys or type(earlier) is not type(later):
            return False
        if isinstance(later, Mapping):
            keeps_all = all(key in later and self.is_same(earlier[key], later[key]) for key in earlier)
            return keeps_all and self._are_closings(item for item in later.items() if item[0] not in earlier)
        if isinstance(later, Set):
            return bool(earlier <= later) and self._are_closings(later - earlier)
        if isinstance(later, str | bytes):
            return self._has_same_items(earlier.splitlines(keepends=True), later.splitlines(keepends=True), eq)
        if isinstance(later, Sequence):
            return self._has_same_items(earlier, later, self.is_same)
        if is_dataclass(later) and not isinstance(later, type):
            return self.is_same(asdict(earlier), asdict(later))
        return False

    def _has_same_items(self, earlier: Sequence[Any], later: Sequence[Any], match: Callable[[Any, Any], bool]) -> bool:
        matched = 0
        added = []
        for item in later:
            if matched < len(earlier) and match(earlier[matched], item):
                matched += 1
            else:
                added.append(item)
        return matched == len(earlier) and self._are_closings(added)

    def _are_closings(self, entries: Iterable[Any]) -> bool:
        return all(any(key in repr(entry) for key in self.keys) for entry in entries)
