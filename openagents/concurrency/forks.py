"""A forked child inherits locks and queues, but not the threads that would release and empty them."""

import os
import weakref
from typing import Any

_living: "weakref.WeakSet[PerProcess]" = weakref.WeakSet()
_inherited: list[dict[str, Any]] = []


class PerProcess:
    """What `_start_afresh` sets belongs to one process, and is set again in a forked child."""

    def __init__(self) -> None:
        self._start_afresh()
        _living.add(self)

    def _start_afresh(self) -> None:
        raise NotImplementedError


def _in_child() -> None:
    for each in list(_living):
        _inherited.append(vars(each).copy())  # collecting the parent's tasks would run their cleanup here too
        each._start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
