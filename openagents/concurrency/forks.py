"""A forked child inherits locks, queues and leases, but not the threads that would release and empty them."""

import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_resets: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()
_inherited: list[dict[str, Any]] = []


def reset_after_fork(target: T, reset: Callable[[T], None]) -> None:
    """Call `reset(target)` in every forked child, for as long as `target` lives."""
    _resets[target] = reset


class PerProcess:
    """What `_start_afresh` sets belongs to one process, and is set again in a forked child."""

    def __init__(self) -> None:
        self._start_afresh()
        reset_after_fork(self, PerProcess._leave_to_the_parent)

    def _start_afresh(self) -> None:
        raise NotImplementedError

    def _leave_to_the_parent(self) -> None:
        _inherited.append(vars(self).copy())  # collecting the parent's tasks would run their cleanup here too
        self._start_afresh()


def _in_child() -> None:
    for target, reset in list(_resets.items()):
        reset(target)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
