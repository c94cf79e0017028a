"""A forked child inherits locks and leases, but not the threads that would release them."""

import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_resets: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def reset_after_fork(target: T, reset: Callable[[T], None]) -> None:
    """Call `reset(target)` in every forked child, for as long as `target` lives."""
    _resets[target] = reset


def _in_child() -> None:
    for target, reset in list(_resets.items()):
        reset(target)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
