"""Applies a trim. Between two compactions, each request has only its new messages to go through."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from openagents import Message, NamedTurn
from openagents.builtins.hooks.window.trim import KeyedMessage, Trim, remaining, remaining_in, shown, size_of


class Applied(NamedTuple):
    """`keyed` are the messages of `turns` that the trim leaves, and `messages` the same as `origin` gets them."""

    trim: Trim
    origin: str
    turns: Sequence[NamedTurn]
    keyed: list[KeyedMessage]
    messages: list[Message]
    size: int

    def is_start_of(self, turns: Sequence[NamedTurn]) -> bool:
        own = self.turns[-1]
        has_same_start = turns[-1].name == own.name and turns[-1].messages[: len(own.messages)] == own.messages
        return has_same_start and turns[:-1] == self.turns[:-1]


_latest: WeakKeyDictionary[Any, Applied] = WeakKeyDictionary()  # by a request's `series`, which ends with its run


def apply(trim: Trim, origin: str, turns: Sequence[NamedTurn], series: object) -> Applied:
    before = None if series is None else _latest.get(series)
    if before and (before.trim, before.origin) == (trim, origin) and before.is_start_of(turns):
        keyed = remaining_in(turns[-1], trim, len(before.turns[-1].messages))
    else:
        before = Applied(trim, origin, turns, [], [], 0)
        keyed = remaining(turns, trim)
    repairs = {*trim.repairs.get(origin, ())}
    news = [shown(each, trim.cuts.get(each.key), repairs) for each in keyed]
    applied = Applied(trim, origin, turns, before.keyed + keyed, before.messages + news, before.size + size_of(news))
    if series is not None:
        _latest[series] = applied
    return applied
