"""Learns of changes in place to messages, without going through those that have not changed.

A watched object is given a subclass that tells of each assignment, and that passes for its own class in all else.
Only `type` shows it, so look a message up by its `__class__`.
Lists and dicts cannot be treated so. They are few, and are compared with shallow copies at the speed of C.
"""

from collections import deque
from collections.abc import Callable
from itertools import compress, count
from operator import attrgetter, ne
from typing import Any

from openagents.messages import Attachment, Citation, Message, ToolCall, Turn

PARTS_OF: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    Message: attrgetter("tool_calls", "attachments", "citations", "native"),
    ToolCall: lambda call: (call.params,),
    Turn: lambda turn: (turn.messages,),
    Attachment: lambda file: (),
    Citation: lambda citation: (),
}
IMMUTABLE = (str, int, float, bytes)
UNSET = object()
_set_class = vars(object)["__class__"].__set__


class EditWatch:
    """`is_blind` once it has been given something in which it would miss a change."""

    def __init__(self) -> None:
        self.is_blind = False
        self._classes: dict[type, type] = {}
        self._labels: dict[int, int] = {}  # by the id of each object and container
        self._objects: list[Any] = []
        self._containers: list[Any] = []
        self._copies: list[Any] = []
        self._assigned: list[int] = []

    def __contains__(self, value: object) -> bool:
        return id(value) in self._labels

    def add(self, value: object, label: int = 0) -> None:
        """Watch it and all that it holds."""
        due: list[Any] = [value]
        for each in due:
            kind = each.__class__
            if kind is tuple:
                due += each
            elif each is None or id(each) in self._labels or isinstance(each, IMMUTABLE):
                continue
            elif kind in PARTS_OF:
                self._labels[id(each)] = label
                self._objects.append(each)
                if kind not in self._classes:
                    self._classes[kind] = _telling(kind, self._labels, self._assigned)
                each.__class__ = self._classes[kind]  # any other watch that had it takes this for a change
                due += PARTS_OF[kind](each)
            elif kind in (list, dict, deque):
                self._labels[id(each)] = label
                self._containers.append(each)
                self._copies.append(each.copy())
                due += each.values() if kind is dict else each
            else:
                self.is_blind = True

    def changed(self, *, in_containers: bool = True) -> list[int]:
        """The labels of what has changed since the last call. A list or dict that has is watched no further."""
        labels = []
        while self._assigned:  # a tool's thread may add to it meanwhile
            labels.append(self._assigned.pop())
        if not in_containers:
            return labels
        try:
            is_same = self._containers == self._copies
            differing = [] if is_same else [*compress(count(), map(ne, self._containers, self._copies))]
        except Exception:  # one now holds something like an array, which cannot be compared
            differing = [*range(len(self._containers))]
        for index in differing:
            self._copies[index] = self._containers[index]
            labels.append(self._labels[id(self._containers[index])])
        return labels

    def close(self) -> None:
        for each in self._objects:
            if type(each) is self._classes[each.__class__]:
                _set_class(each, each.__class__)
        for kept in (self._labels, self._objects, self._containers, self._copies):
            kept.clear()


def _telling(kind: Any, labels: dict[int, int], assigned: list[int]) -> type:
    """It holds only numbers, since a message may outlive a watch that is never closed."""

    def assign(self: object, name: str, value: object) -> None:
        try:
            before = object.__getattribute__(self, name)  # `getattr` would read a file's data from the store
        except AttributeError:
            before = UNSET
        object.__setattr__(self, name, value)
        is_change = value is not before and (name in kind.__dataclass_fields__ or name == "__class__")
        if is_change and (label := labels.get(id(self))) is not None:
            assigned.append(label)

    def reduce(self: object, protocol: int) -> tuple[Any, ...]:
        recipe = object.__reduce_ex__(self, 2)
        return recipe[0], (kind,), *recipe[2:]

    members = {
        "__slots__": (),
        "__module__": kind.__module__,
        "__dataclass_fields__": kind.__dataclass_fields__,  # some serializers do not look in a base
        "__class__": property(lambda self: kind, _set_class),
        "__setattr__": assign,
        "__reduce_ex__": reduce,
    }
    return type(kind.__name__, (kind,), members)
