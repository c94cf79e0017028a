"""Spares each request the work that the one before it did, so that a long run costs no more for each step.

That is sound only while no message is changed in place. Comparing lists then compares little but pointers.
Builtins change none. Where the user's code can reach them, an `EditWatch` tells when it has.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from openagents.attachments import all_inline
from openagents.config.build import Model
from openagents.context import History, as_messages
from openagents.engine.edit_watch import EditWatch
from openagents.engine.lending import Loan
from openagents.messages import Message, Request, well_formed
from openagents.send import NamedTurn
from openagents.tokens import estimate_tokens

MIN_MESSAGES = 16  # fewer are not worth remembering
MIN_WATCHED_ASKS = 4  # a watch that ends sooner has cost more than it saved


class Series:
    """Unlike a bare object, it can be a weak key."""


class Reuse:
    """For one agent's conversation. What it remembers serves only the requests that have its present `series`.

    Attributes:
        is_exposed: For good, once a user's pattern, memory, hook or tool could change a message in place.
        earlier: The history that the memories chose, and the turns that were made of it.
    """

    __slots__ = (
        "_asks",
        "_formed",
        "_given",
        "_loans",
        "_model",
        "_models_series",
        "_own",
        "_parsed",
        "_pause",
        "_roughly_sized",
        "_series",
        "_sized",
        "_watch",
        "earlier",
        "is_exposed",
    )

    def __init__(self) -> None:
        self.is_exposed = False
        self._watch: EditWatch | None = None
        self._loans: dict[Hashable, Loan] = {}
        self._asks = 0  # since a watch began or ended
        self._pause = 0  # asks between one watch and the next
        self.release()

    def release(self) -> None:
        if self._watch:
            self._watch.close()
            self._watch = None
            while self._loans:
                self._loans.popitem()[1].close()
        self.earlier: tuple[Sequence[Any] | None, list[NamedTurn]] | None = None
        self._own: list[Any] = []
        self._parsed: list[Message] = []
        self._given: list[Message] = []
        self._formed: list[Message] = []
        self._sized: list[tuple[list[Message], float]] = []
        self._roughly_sized = 0, 0.0  # a number of messages, and their tokens
        self._model: Model | None = None
        self._series: Series | None = None
        self._models_series: Series | None = None

    # Changes in place

    @property
    def is_off(self) -> bool:
        return self.is_exposed and self._watch is None

    def follow(self, own: list[Any], history: Sequence[Any] | None, callers: Sequence[Message]) -> list[Message]:
        """Call it as an ask of an exposed conversation begins. It gives the run's `own` messages, parsed."""
        if self._watch and not (self.earlier and self.earlier[0] is history and _begins_with(own, self._own)):
            self._end_watch()
        self.look_for_changes()
        self._asks += 1
        if self._watch is None:
            if len(own) < MIN_MESSAGES or self._asks <= self._pause:
                return as_messages(own)
            self.release()
            self._asks = 0
            self._watch = EditWatch()
            self._watch.add((tuple(history) if isinstance(history, History) else history, callers))

        news = own[len(self._own) :]
        self._parsed += as_messages(news)
        self._own += news
        self._watch.add(tuple(news))
        parsed = self._parsed
        if self._watch.is_blind:
            self._end_watch()
        return parsed

    def watch(self, value: object) -> None:
        if self._watch:
            self._watch.add(value)

    def look_for_changes(self, *, in_containers: bool = True) -> None:
        if self._watch and (self._watch.is_blind or self._watch.changed(in_containers=in_containers)):
            self._end_watch()

    def _end_watch(self) -> None:
        self._pause = 2 * self._pause + 1 if self._asks < MIN_WATCHED_ASKS else 0
        self._asks = 0
        self.release()

    @contextmanager
    def loan(self, borrower: Hashable, request: Request) -> Iterator[Loan | None]:
        """None if the request must be copied whole. Two asks at once must not share their copies."""
        loan = None
        if self._watch and self.covers(request):
            loan = self._loans.get(borrower) or self._loans.setdefault(borrower, Loan(self._watch))
        if loan is None or loan.is_out:
            yield None
            return
        loan.is_out = True
        try:
            yield loan
        finally:
            loan.is_out = False

    # What is remembered

    def series(self, messages: list[Message], *, is_apart: bool) -> Series | None:
        """That of a request as the builtin hooks get it. The messages that an ask brings itself are not watched."""
        if len(messages) < MIN_MESSAGES or self.is_off or (is_apart and self.is_exposed):
            return None
        self._series = self._series or Series()
        return self._series

    def covers(self, request: Request) -> bool:
        return request.series is not None and request.series is self._series and not self.is_off

    def series_for(self, model: Model, request: Request) -> Series | None:
        """As a provider gets it. A user's gets none, since it may edit messages and pass them to a builtin one."""
        if not self.covers(request):
            return None
        if model is not self._model:
            self._model = model
            self._models_series = Series() if model.is_builtin else None
        return self._models_series

    def formed(self, request: Request) -> list[Message]:
        """Its messages, well formed and with their text files inline."""
        messages = request.messages
        if not self.covers(request):
            return all_inline(well_formed(messages))
        known = len(self._given) if _begins_with(messages, self._given) else 0
        news = messages[known:]
        mended = well_formed(news)
        formed = self._formed[:known] + all_inline(mended)
        if mended == news:  # so no call is open, and what follows can be formed by itself
            self._given[known:] = news
            self._formed[known:] = formed[known:]
        return formed

    def tokens(self, request: Request, *, may_miss_edits: bool = False) -> float:
        """As `estimate_tokens`. It remembers two lists, since one may have text files that the other has inline."""
        messages = request.messages
        if len(messages) < MIN_MESSAGES:
            return estimate_tokens(messages, request.tools)
        if not self.covers(request):
            count, tokens = self._roughly_sized
            if not may_miss_edits or count > len(messages):
                count = tokens = 0
            tokens += estimate_tokens(messages[count:])
            self._roughly_sized = len(messages), tokens
            return tokens + estimate_tokens((), request.tools)

        known: list[Message] = []
        tokens = 0.0
        for index, sized in enumerate(self._sized):
            if _begins_with(messages, sized[0]):
                known, tokens = self._sized.pop(index)
                break
        news = messages[len(known) :]
        tokens += estimate_tokens(news)
        known += news
        self._sized = [(known, tokens), *self._sized[:1]]
        return tokens + estimate_tokens((), request.tools)


def _begins_with(messages: list[Message], start: list[Message]) -> bool:
    """It lengthens `start` for a moment, since a slice of `messages` would touch each of them twice."""
    length = len(start)
    start += messages[length:]
    try:
        return start == messages
    finally:
        del start[length:]
