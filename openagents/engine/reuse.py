"""Spares each request the work that the one before it did, so that a long run costs no more for each step.

That is sound only while no message is changed in place. Comparing lists then compares little but pointers.
"""

from collections.abc import Sequence
from typing import Any

from openagents.attachments import all_inline
from openagents.config.build import Model
from openagents.messages import Message, Request, well_formed
from openagents.send import NamedTurn
from openagents.tokens import estimate_tokens

MIN_MESSAGES = 16  # fewer are not worth remembering


class Series:
    """Unlike a bare object, it can be a weak key."""


class Reuse:
    """For one agent's conversation.

    Attributes:
        is_off: For good, once a user's pattern, memory, hook or tool could have changed a message in place.
        earlier: The history that the memories chose, and the turns that were made of it.
    """

    __slots__ = ("_formed", "_given", "_model", "_models_series", "_series", "_sized", "earlier", "is_off")

    def __init__(self) -> None:
        self.is_off = False
        self.release()

    def release(self) -> None:
        self.earlier: tuple[Sequence[Any] | None, list[NamedTurn]] | None = None
        self._given: list[Message] = []
        self._formed: list[Message] = []
        self._sized: list[tuple[list[Message], float]] = []
        self._model: Model | None = None
        self._series: Series | None = None
        self._models_series: Series | None = None

    def formed(self, messages: list[Message]) -> list[Message]:
        """Well formed, and with their text files inline."""
        if self.is_off or len(messages) < MIN_MESSAGES:
            return all_inline(well_formed(messages))
        known = len(self._given) if _begins_with(messages, self._given) else 0
        news = messages[known:]
        mended = well_formed(news)
        formed = self._formed[:known] + all_inline(mended)
        if mended == news:  # so no call is open, and what follows can be formed by itself
            self._given = messages[:]
            self._formed = formed[:]
        return formed

    def tokens(self, request: Request, *, may_miss_edits: bool = False) -> float:
        """As `estimate_tokens`. It remembers two lists, since one may have text files that the other has inline."""
        messages = request.messages
        if (self.is_off and not may_miss_edits) or len(messages) < MIN_MESSAGES:
            return estimate_tokens(messages, request.tools)
        known: list[Message] = []
        tokens = 0.0
        for index, sized in enumerate(self._sized):
            if _begins_with(messages, sized[0]):
                known, tokens = self._sized.pop(index)
                break
        tokens += estimate_tokens(messages[len(known) :])
        self._sized = [(messages[:], tokens), *self._sized[:1]]
        return tokens + estimate_tokens((), request.tools)

    def series(self, messages: list[Message]) -> Series | None:
        """That of a request as the builtin hooks get it."""
        if self.is_off or len(messages) < MIN_MESSAGES:
            return None
        self._series = self._series or Series()
        return self._series

    def series_for(self, model: Model) -> Series | None:
        """As a provider gets it. A user's gets none, since it may edit messages and pass them to a builtin one."""
        if self.is_off:
            return None
        if model is not self._model:
            self._model = model
            self._models_series = Series() if model.is_builtin else None
        return self._models_series


def _begins_with(messages: list[Message], start: list[Message]) -> bool:
    return messages[: len(start)] == start
