"""The memos of one conversation's hooks: read when its run opens, and journaled when they change."""

import json
from copy import deepcopy
from dataclasses import replace
from typing import Any

from openagents.engine.state import strict
from openagents.errors import PluginError
from openagents.journal import upgrade
from openagents.journal.reader import RunLog, parse
from openagents.journal.records import FORMAT, Begin, Kept, Memo
from openagents.journal.writer import Journal

MAX_CHARS = 10_000_000
"""Characters of a hook's memo, as JSON."""
EMPTY = "{}"


class Memos:
    """Each is found by its hook's `memo_name`. `owner` is the key of the sub-agent whose conversation it is.

    Attributes:
        opening: As the earlier turns left them.
    """

    def __init__(self, journal: Journal, owner: str, log: RunLog | None) -> None:
        self.opening: dict[str, Memo] = {}
        self._journal = journal
        self._owner = owner
        self._stored: dict[str, Memo] = {}  # the latest record of each that this run has changed
        self._values: dict[str, dict[str, Any]] = {}  # those that hooks have been given
        self._texts: dict[str, str] = {}  # the same as JSON, when they were last stored
        self._histories: dict[str, dict[str, Any]] = {}  # the fields that `set_history` gave, until they are stored
        if log:
            self.go_back_to([*log.of(Memo)])

    async def open(self, begin: Begin, has_window: bool) -> None:
        """Read those of the session. `has_window` says whether the run's model has a known context window."""
        for name, turn in (begin.memo_turns or {}).items():
            memo = await self._last_in(turn, name)
            if memo and upgrade.may_hold_guesses(memo, begin, has_window):
                if name not in self._stored:
                    self._add(Memo(format=FORMAT, hook=name, value=upgrade.as_doubtful(memo)))
            elif memo:
                self.opening[name] = memo
        if memos := [*self.opening.values(), *(x for x in self._journal.entries if isinstance(x, Memo))]:
            await self._journal.adopt_files([message for memo in memos for message in memo.messages()])

    async def _last_in(self, turn: int, name: str) -> Memo | None:
        for kind in (Memo.kind, upgrade.TRIM):
            for record in reversed(await self._journal.read(turn, kind=kind)):
                memo = parse(record, Memo)
                if memo.hook == name and not memo.owner:
                    return memo
        return None

    def go_back_to(self, records: list[Memo]) -> None:
        """Have the memos as these records of the run left them."""
        self._stored = {memo.hook: memo for memo in records if memo.owner == self._owner}
        self._values = {}

    def value(self, name: str) -> dict[str, Any]:
        value = self._values.get(name)
        if value is None:
            latest = self._latest(name)
            text = strict(latest.value) if latest else EMPTY
            value = json.loads(text) if latest else {}
            self._values[name] = value
            self._texts[name] = text
        return value

    def set_history(self, name: str, first_turn: int, turns: list[Kept], spared_for: str) -> None:
        self.value(name)
        latest = self._latest(name)
        self._histories.pop(name, None)
        if not latest or (latest.first_turn, [*latest.turns], latest.spared_for) != (first_turn, turns, spared_for):
            self._histories[name] = {"first_turn": first_turn, "turns": turns, "spared_for": spared_for}

    def commit(self) -> bool:
        """Add a record for each that has changed, and say whether any has."""
        has_changed = False
        for name, value in self._values.items():
            if value or self._texts[name] != EMPTY or name in self._histories:
                has_changed |= self._commit(name, value)
        return has_changed

    def _commit(self, name: str, value: dict[str, Any]) -> bool:
        """Texts are compared, since dicts are equal in any order."""
        history = self._histories.pop(name, {})
        try:
            text = _as_json(name, value)
        except PluginError:
            del self._values[name]
            raise
        if text == self._texts[name] and not history:
            return False

        self._texts[name] = text
        stored = json.loads(text)
        if stored != value:  # it has a tuple, say, and must be now what a later run will read
            _conformed(value, stored)
        latest = self._latest(name) or Memo(format=FORMAT, hook=name, owner=self._owner)
        self._add(replace(latest, format=FORMAT, value=stored, position=0, **history))
        return True

    def _add(self, memo: Memo) -> None:
        memo.resumed = False
        self._stored[memo.hook] = memo
        self._journal.add(memo)

    def _latest(self, name: str) -> Memo | None:
        return self._stored.get(name) or self.opening.get(name)


def _conformed(value: Any, stored: Any) -> Any:
    """The value made equal to its stored form. Its lists and dicts are changed in place, since a hook may hold one."""
    if isinstance(value, dict):
        if len(value) == len(stored):
            pairs = zip(stored, value.values(), strict=True)
            fields = {key: _conformed(item, stored[key]) for key, item in pairs}
        else:  # as 1 and "1" become one key
            fields = deepcopy(stored)
        value.clear()
        value.update(fields)
        return value
    if isinstance(value, list):
        value[:] = map(_conformed, value, stored)
        return value
    return [*map(_conformed, value, stored)] if isinstance(value, tuple) else stored


def _as_json(name: str, value: dict[str, Any]) -> str:
    try:
        text = strict(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise PluginError(
            f'The memo of hook "{name}" is not JSON ({error}), so its change was not stored. Convert the value.'
        ) from None
    if len(text) > MAX_CHARS:
        raise PluginError(
            f'The memo of hook "{name}" takes {len(text):,} characters as JSON, and the limit is {MAX_CHARS:,}. '
            "Its change was not stored. Keep less in it."
        )
    return text
