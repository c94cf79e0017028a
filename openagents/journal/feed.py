"""The events of a started run, for those who follow it in its own runtime."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import NamedTuple

from openagents.events import Event
from openagents.journal.narrator import Place

BACKLOG = 1000  # events kept for a follower who comes late. Of those before, it gets what the journal has
ENDS_OF_REPLY = ("model.completed", "model.failed", "model.restarted")

values_of = attrgetter(*(each.name for each in fields(Event)))


@dataclass(slots=True)
class RecordedEvent(Event):
    """One that any reader of the journal makes too, at the same `place`."""

    place: Place = (-1, 0)

    @classmethod
    def at(cls, place: Place, event: Event) -> "RecordedEvent":
        recorded = cls(*values_of(event))
        recorded.place = place
        return recorded


class FeedItem(NamedTuple):
    """An event that is live only has the `place` of the last recorded one, and `live` counts those since.

    `offset` is how much of its reply came before a delta.
    """

    event: Event
    place: Place
    live: int
    offset: int


class Feed:
    """One attempt's events, as its announcer gives them.

    Attributes:
        backlog: The latest ones. The first is always a recorded one.
        is_tentative: True while a resume may yet end without a record, and so be no part of the run.
        receivers: Are given each item.
        watchers: Are called when it ends, or is no longer tentative.
    """

    def __init__(self) -> None:
        self.is_over = False
        self.is_tentative = False
        self.backlog: deque[FeedItem] = deque()
        self.receivers: set[Callable[[FeedItem], None]] = set()
        self.watchers: set[Callable[[], None]] = set()
        self._place: Place | None = None
        self._live_count = 0
        self._speaker = ""  # the span of the reply that is being streamed
        self._chars = 0

    def put(self, event: Event) -> None:
        if isinstance(event, RecordedEvent):
            if self._place is None:
                self.is_tentative = bool(event.data.get("resumed"))
            self._place = event.place
            self._live_count = 0
            self._trim()
        elif self._place is None:
            return  # a runner of the user's has relayed it, so followers have only the journal to go by
        else:
            self._live_count += 1

        offset = self._offset_of(event)
        if offset is None:
            return
        item = FeedItem(event, self._place, self._live_count, offset)
        self.backlog.append(item)
        for receive in self.receivers.copy():
            receive(item)

        if self.is_tentative:
            has_record = item.place[0] > self.backlog[0].place[0]
            if has_record or event.name == "model.started":
                self.is_tentative = False
                self._wake()

    def end(self) -> None:
        self.is_over = True
        self._wake()

    def _wake(self) -> None:
        for wake in self.watchers.copy():
            wake()

    def _trim(self) -> None:
        """Never in the middle of a reply, so that a late follower gets all of it so far."""
        backlog = self.backlog
        while backlog and (len(backlog) > BACKLOG or backlog[0].live):
            backlog.popleft()

    def _offset_of(self, event: Event) -> int | None:
        """None for a second reply at once. A cursor can be inside only one, so that one comes whole with its record."""
        if event.name in ENDS_OF_REPLY and event.span_id == self._speaker:
            self._speaker = ""
            self._chars = 0
        if event.name != "model.delta" or not self._live_count or event.parent_span_id is None:
            return 0
        if self._speaker not in ("", event.span_id):
            return None
        offset = self._chars
        self._speaker = event.span_id
        self._chars += len(event.data["text"])
        return offset
