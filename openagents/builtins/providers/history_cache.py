"""Keeps the JSON of long conversations, so that each request encodes only what is new."""

import threading
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

from openagents import Message, ToolCall

MIN_MESSAGES = 12
MAX_CONVERSATIONS = 512
"""Conversations that a provider keeps encoded between requests."""
MAX_BYTES = 16 * 2**20
"""Bytes of those conversations."""

# (messages, the call ids used so far, whether these are the request's last messages) -> JSON without brackets
Encode = Callable[[list[Message], set[str], bool], bytes]
_content = attrgetter(
    "role", "text", "call_id", "is_error", "reasoning", "origin", "citations", "tool_calls", "attachments", "native"
)


@dataclass(slots=True)
class Prefix:
    """`contents` are copies of what its `messages` held. `series` is that of the request which they came in."""

    messages: list[Message] = field(default_factory=list)
    series: object = None
    contents: list[tuple[Any, ...]] = field(default_factory=list)
    used_ids: set[str] = field(default_factory=set)
    json: bytes = b""

    def is_start_of(self, messages: list[Message], series: object) -> bool:
        start = messages[: len(self.contents)]
        if series is not None and series is self.series:
            return start == self.messages
        return [*map(_content, start)] == self.contents


@dataclass(slots=True)
class KeptJson:
    """By the id of their first call, the least recently used first. `size` is the bytes of their JSON."""

    prefixes: dict[str, Prefix] = field(default_factory=dict)
    size: int = 0

    def take(self, key: str) -> Prefix:
        prefix = self.prefixes.pop(key, None) or Prefix()
        self.size -= len(prefix.json)
        return prefix

    def put(self, key: str, prefix: Prefix) -> None:
        if len(prefix.json) <= MAX_BYTES:
            self.prefixes[key] = prefix
            self.size += len(prefix.json)
        while self.size > MAX_BYTES or len(self.prefixes) > MAX_CONVERSATIONS:
            self.take(next(iter(self.prefixes)))


_kept: WeakKeyDictionary["HistoryCache", KeptJson] = WeakKeyDictionary()


def forget_conversations() -> None:
    """Those of every provider in this process, since none knows which session a request belongs to."""
    global _kept
    _kept = WeakKeyDictionary()


class HistoryCache:
    """A kept prefix is compared with the messages before each use, since a pattern may have edited them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def json(self, messages: list[Message], series: object, encode: Encode) -> bytes:
        cut = _last_step(messages) if len(messages) >= MIN_MESSAGES else 0
        # Never wait for the lock: in a forked child, the thread that held it no longer exists.
        if cut < 2 or not self._lock.acquire(blocking=False):
            return encode(messages, set(), True)
        try:
            return self._with_prefix(messages, series, cut, encode)
        finally:
            self._lock.release()

    def _with_prefix(self, messages: list[Message], series: object, cut: int, encode: Encode) -> bytes:
        # A call's id names the conversation in every turn, though each turn reads its messages anew.
        key = next(message.tool_calls[0].id for message in messages if message.tool_calls)
        kept = _kept.get(self) or _kept.setdefault(self, KeptJson())
        prefix = kept.take(key)
        known = len(prefix.contents)
        if known > cut or not prefix.is_start_of(messages, series) or not _starts_step(messages, known):
            prefix = Prefix()
            known = 0
        if fresh := messages[known:cut]:
            prefix.json = b",".join(filter(None, [prefix.json, encode(fresh, prefix.used_ids, False)]))
            prefix.contents += map(_snapshot, fresh)
        prefix.series = series
        prefix.messages = [] if series is None else messages[:cut]
        whole = b",".join(filter(None, [prefix.json, encode(messages[cut:], {*prefix.used_ids}, True)]))
        kept.put(key, prefix)
        return whole


def _starts_step(messages: list[Message], index: int) -> bool:
    """Whether no protocol would merge this message with the one before."""
    return bool(messages[index].tool_calls) and messages[index - 1].role in ("user", "tool")


def _last_step(messages: list[Message]) -> int:
    return next((index for index in range(len(messages) - 1, 0, -1) if _starts_step(messages, index)), 0)


def _snapshot(message: Message) -> tuple[Any, ...]:
    *fixed, citations, calls, attachments, native = _content(message)
    if calls:
        calls = type(calls)([ToolCall(x.tool, _copy(x.params), x.id, x.provider_id, x.malformed) for x in calls])
    citations = deepcopy(citations) if citations else citations[:]
    return (*fixed, citations, calls[:], deepcopy(attachments) if attachments else attachments[:], _copy(native))


def _copy(value: Any) -> Any:
    """For JSON, on which deepcopy is slow."""
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    return [*map(_copy, value)] if isinstance(value, list) else value
