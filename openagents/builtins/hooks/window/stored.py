"""Reads and writes the trims in the hook's memo, which has these keys:

- "trims": by model, its cuts of the conversation, the latest last. "apart" has those of asks with their own messages.
- "windows" and "repairs": as in `Trim`.
- "doubtful": cuts that an earlier release may have made on a guess.
"""

from dataclasses import replace
from typing import Any

from openagents import RequestParts
from openagents.builtins.hooks.window.trim import Trim, remaining

ANY_MODEL = ""  # earlier releases did not say which model needed their cuts
OF_ONE_MODEL = ("cuts", "gone", "stretches", "added", "summary", "has_gap")


class StoredTrims:
    """As one ask of one model sees them. Other asks may write meanwhile, so it writes only what it has changed."""

    def __init__(self, memo: dict[str, Any], parts: RequestParts, model: str) -> None:
        self._memo = memo
        self._parts = parts
        self._model = model
        self._section = "apart" if parts.is_apart else "trims"
        self._own: dict[str, Any] = memo.get(self._section, {}).get(model, {})

    def uncut(self) -> Trim:
        return Trim(windows=self._memo.get("windows", {}), repairs=self._memo.get("repairs", {}))

    def opening(self) -> Trim:
        """The model's own, unless turns that it would be sent were not read. Then only another's can tell of those."""
        uncut = self.uncut()
        stored = self._own or self._memo.get("trims", {}).get(ANY_MODEL, {})
        if self._parts.is_apart:
            return replace(uncut, cuts=stored.get("cuts", {}))
        own = replace(uncut, **stored)
        if own.accounts_for(self._parts):
            return own
        return next(iter(self.of_other_models(uncut)), own)

    def of_other_models(self, trim: Trim) -> list[Trim]:
        """This trim with the cuts of each in place of its own. That which leaves most comes first."""
        others = [_with_cuts(trim, cuts) for model, cuts in self._memo.get("trims", {}).items() if model != self._model]
        usable = [other for other in others if other.accounts_for(self._parts)]
        return sorted(usable, key=lambda other: -len(remaining(self._parts.turns, other)))

    def doubtful(self, trim: Trim) -> Trim | None:
        if "doubtful" not in self._memo or _cuts_of(trim):
            return None
        return _with_cuts(trim, self._memo["doubtful"])

    def write_lessons(self, before: Trim, trim: Trim, origin: str) -> None:
        """Store the change to `windows` and `repairs`."""
        if trim.windows.get(self._model) != before.windows.get(self._model):
            self._put("windows", self._model, trim.windows.get(self._model))
        old = before.repairs.get(origin, [])
        new = trim.repairs.get(origin, [])
        if new != old:
            taken_back = {*old} - {*new}
            stored = self._memo.get("repairs", {}).get(origin, [])
            self._put("repairs", origin, [repair for repair in dict.fromkeys(stored + new) if repair not in taken_back])

    def write_cuts(self, before: Trim, trim: Trim) -> bool:
        """False if they are unchanged, or if another ask has stored its own since these were read."""
        cuts = _cuts_of(trim)
        if cuts == _cuts_of(before) or self._memo.get(self._section, {}).get(self._model, {}) != self._own:
            return False
        self._own = cuts
        self._put(self._section, self._model, cuts)
        return True

    def _put(self, section: str, key: str, value: object) -> None:
        """Trims share the memo's dicts, so none is changed in place."""
        entries = {name: entry for name, entry in self._memo.get(section, {}).items() if name != key}
        if value:
            entries[key] = value
        if entries:
            self._memo[section] = entries
        else:
            self._memo.pop(section, None)


def _cuts_of(trim: Trim) -> dict[str, Any]:
    return {name: getattr(trim, name) for name in OF_ONE_MODEL if getattr(trim, name)}


def _with_cuts(trim: Trim, cuts: dict[str, Any]) -> Trim:
    return Trim(**cuts, windows=trim.windows, repairs=trim.repairs)
