"""Spots the ordinary request: the one before it, the reply to that, and the results of the reply's calls.

Such a request is named by its records' positions. No message is read, hashed or copied for it.
"""

from operator import attrgetter
from typing import TYPE_CHECKING

from openagents.engine.briefings import forget_if_changed
from openagents.engine.reuse import Reuse
from openagents.journal.records import FIRST, Ask, Result
from openagents.messages import Message, Request
from openagents.send import NamedTurn

if TYPE_CHECKING:
    from openagents.engine.run import AgentRun

_number_of = attrgetter("number")


class Growth:
    """Follows one agent's conversation, and what the window has left of it.

    It takes each message to be as it was stored. Where `Reuse` cannot vouch for that, the `Outliner` compares them.
    It `is_marked` once an outline has said that the messages are watched, which holds for those that extend it.
    """

    __slots__ = ("_asked", "_conversation", "_latest", "_news", "_positions", "_reuse", "is_marked")

    def __init__(self, reuse: Reuse) -> None:
        self._reuse = reuse
        self.release()

    def release(self) -> None:
        self._asked: tuple[Request, list[Message]] | None = None  # the latest to be looked at, with its conversation
        self._latest: Request | None = None
        self._conversation: list[Message] = []
        self._news: list[Message] = []
        self._positions: list[int] = []
        self.is_marked = False

    def add_reply(self, record: Ask, request: Request | None, message: Message) -> None:
        """`request` is the one that the record rebuilds, if it does so exactly."""
        self._latest = None
        if self._asked and self._asked[0] is request:
            self._latest, self._conversation = self._asked
            self._reuse.watch(message)
            self._news = [message]
            self._positions = [record.position]
            if outline := record.outline:
                self.is_marked = bool(outline.sources) and (self.is_marked or outline.known > 0)

    def add_result(self, record: Result, message: Message) -> None:
        if self._latest:
            self._reuse.watch(message)
            self._news.append(message)
            self._positions.append(record.position)

    def sources(
        self, run: "AgentRun", request: Request, conversation: list[Message], turns: list[NamedTurn] | None
    ) -> list[int] | None:
        """Its `Outline.sources`, or None if it is no ordinary one. It has nothing but any `turns` and instructions."""
        reuse = self._reuse
        if request.options or (reuse.is_exposed and not reuse.covers(request)):
            return None
        self._asked = request, conversation
        if reuse.is_exposed:
            reuse.watch(request.output_schema)
            forget_if_changed(request.tools)
            if not (self._latest and reuse.covers(self._latest)):
                return None
        if latest := self._latest:
            news = self._news
            has_grown = conversation == self._conversation + news and request.messages == latest.messages + news
            is_cut_as_stored = run.setup.limits.max_tool_result_chars == run.begin.result_chars
            has_same_form = is_cut_as_stored and request.output_schema is latest.output_schema
            return self._positions[:] if has_grown and has_same_form else None

        if not turns or run.key or run.is_resumed or run.memos.opening or request.output_schema is not None:
            return None
        *earlier, own = turns
        start = (earlier and earlier[0].number) or 0
        stop = start + len(earlier)
        if own.messages != [run.begin.message] or [*map(_number_of, earlier)] != [*range(start, stop)]:
            return None
        return [FIRST, start, stop]
