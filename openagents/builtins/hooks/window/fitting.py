"""Fits one ask's requests to one model: applies the trim, and compacts before the window is full."""

import logging
import math
from dataclasses import replace
from itertools import takewhile
from operator import attrgetter

from openagents import Context, Message, OutputError, PluginError, ProviderError, Reply, Request, Retry, Send
from openagents.builtins.hooks.fallback import ask_in_turn
from openagents.builtins.hooks.window.applying import Applied, apply
from openagents.builtins.hooks.window.choosing import chosen_trim, is_choosing
from openagents.builtins.hooks.window.keeping import keepsakes
from openagents.builtins.hooks.window.planning import CutPlanner
from openagents.builtins.hooks.window.stored import StoredTrims
from openagents.builtins.hooks.window.trim import (
    LEFT_OUT,
    SIZE_OF_TOKEN,
    KeyedMessage,
    Trim,
    needed_later,
    pruned,
    remaining,
    shown,
    size_of,
    with_ranges,
    with_stretches,
)
from openagents.builtins.providers import forms
from openagents.builtins.summarizing import summarize, with_summary

# Of the room, after a compaction. What is kept misses the server's cache, which adds keep / (1 - keep) to the bill.
MIN_KEEP = 0.15
MAX_KEEP = 0.3
ENOUGH_TOKENS = 2000  # of the latest messages, for a model to follow the thread
SUMMARY_SHARE = 0.15  # of the room, at most
MAX_REPLY_ROOM = 8192
MIN_SUMMARY_CHARS = 400
TOO_LARGE = (
    "The instructions, the tools, the input and the prompt do not fit in llm.context_window ({} tokens). Send less."
)
# The estimate is linear, so those of two requests turn any size into tokens, and back.
EMPTY = Request([])
YARDSTICK = Request([Message("user")])
YARDSTICK_SIZE = size_of(YARDSTICK.messages)
_what_is_cut = attrgetter("cuts", "gone", "stretches", "added")
log = logging.getLogger("openagents")


class Fitter:
    """One ask's conversation, as one model is sent it.

    Attributes:
        model: Names it with its configured window. A server can be given a larger one, and what was met then lapses.
        trim: What the next request is made with. `opening` is what the ask began with, and `recorded` the memo's.
        is_guess: Whether `trim` has a change that a refusal only suggested. It is then not journaled.
        sent: The latest request, as the model got it.
        cap: The most tokens that the reply may have.
    """

    def __init__(self, request: Request, send: Send, context: Context) -> None:
        self.send = send
        self.context = context
        self.parts = send.split(request)
        self.sent = request
        self.cap: int | None = request.options.get("max_tokens") or send.llm.max_tokens
        self.is_guess = False
        self.may_compact = send.compaction != "off" and not (self.parts.must_be_whole or is_choosing(send))
        configured = send.llm.context_window
        self.model = f"{send.origin} {configured}" if configured else send.origin
        self._stored = StoredTrims(send.memo, self.parts, self.model)
        self.trim = self._stored.opening() if self.may_compact else self._stored.uncut()
        self.opening = self.trim
        self.recorded = self.trim

        self._request = request
        self._tools_size = size_of([], self.parts.tools)
        self._hooks_size = 0  # what `before_model` adds
        self._applied: Applied | None = None

    # The request

    @property
    def repairs(self) -> list[str]:
        return self.trim.repairs.get(self.send.origin, [])

    def _apply(self) -> Applied:
        if self._applied is None or self._applied.trim is not self.trim:
            self._applied = apply(self.trim, self.send.origin, self.parts.turns, self._request.series)
        return self._applied

    def keyed(self) -> list[KeyedMessage]:
        """The messages that the trim leaves."""
        return self._apply().keyed

    def messages(self) -> list[Message]:
        """The same, as the model gets them."""
        return self._apply().messages

    def _count_left(self) -> int:
        """Of the conversation's own messages."""
        return sum(each.follows is None for each in self.keyed()) if self.trim.added else len(self.keyed())

    def _system(self) -> list[Message]:
        """The system message, which tells of the messages that are gone."""
        parts = self.parts
        is_shorter = parts.unread or self._count_left() < sum(len(turn.messages) for turn in parts.turns)
        summary_says_so = self.trim.summary and not self.trim.has_gap

        text = parts.system
        if is_shorter and not summary_says_so:
            text = f"{text}\n\n{LEFT_OUT}" if text else LEFT_OUT
        text = with_summary(text, self.trim.summary)
        return [Message("system", text)] if text else []

    async def attempt(self) -> Reply | ProviderError:
        """Make the request fit, and send it."""
        await self._make_room()
        while True:
            request = replace(self._request, messages=[*self._system(), *self.messages()])
            # Only a request that has passed `before_model` shows what that adds, so it may have to be made again.
            was_changed = await self.measure(self._with_fixes(request))
            if not (was_changed and await self._make_room()):
                break
        try:
            reply = await self.send(self._with_fixes(request))
        except ProviderError as error:
            return error
        return forms.restored(reply, request, self.fixes()) if self.fixes() else reply

    def fixes(self) -> list[str]:
        return [repair for repair in self.repairs if repair in forms.FIXES]

    def _with_fixes(self, request: Request) -> Request:
        """A builtin provider makes the fixes of form itself, after `before_model`. Any other is given them made."""
        fixes = self.fixes()
        if not fixes:
            return request
        if self.send.llm.entry.is_builtin:
            return replace(request, options={**request.options, "fixes": fixes})
        return forms.fixed(request, fixes)

    # Sizes

    async def measure(self, request: Request) -> bool:
        """Allow for what `before_model` does to this request. False if it does nothing."""
        sent = await self.send.preview(request)
        self.sent = sent
        if (sent.messages, sent.tools, sent.options) == (request.messages, self.parts.tools, request.options):
            self._hooks_size = 0
            return False
        self._hooks_size = max(size_of(sent.messages, sent.tools) - size_of(request.messages, self.parts.tools), 0)
        self.cap = sent.options.get("max_tokens") or self.cap
        return True

    def _overhead(self) -> int:
        return size_of(self._system()) + self._tools_size + self._hooks_size

    def size(self) -> int:
        return self._overhead() + self._apply().size

    def least_size(self) -> int:
        """What no compaction takes away."""
        planner = self.planner()
        return self._overhead() + planner.total(planner.asked)

    def _scale(self) -> tuple[float, float]:
        """The tokens of an empty request, and those that one more of size adds."""
        empty = self.send.estimate(EMPTY)
        return empty, (self.send.estimate(YARDSTICK) - empty) / YARDSTICK_SIZE

    def tokens_in(self, size: float) -> float:
        empty, rate = self._scale()
        return empty + size * rate

    def size_for(self, tokens: float) -> float:
        empty, rate = self._scale()
        return (tokens - empty) / rate

    # The window

    def known_window(self) -> int | None:
        return min(filter(None, [self.send.window, self.trim.windows.get(self.model)]), default=None)

    def learn_window(self, tokens: int) -> None:
        self.trim = replace(self.trim, windows=self.trim.windows | {self.model: tokens})

    def room(self, window: int) -> float:
        """The size that a request may have, and leave room for the reply."""
        for_reply = min(self.cap, window / 2) if self.cap else min(MAX_REPLY_ROOM, window / 8)
        return self.size_for(window - for_reply)

    def is_hopeless(self, window: int) -> bool:
        """An estimate may be too high, so only what is well over the window is never tried."""
        return self.tokens_in(self.least_size()) > 1.25 * window

    # Compaction

    def planner(self) -> CutPlanner:
        return CutPlanner(self.keyed(), self.trim, self.parts.corrections)

    def _sparing_planner(self) -> CutPlanner:
        to_spare = keepsakes(self.keyed(), self.trim, self.context.tools)
        return CutPlanner(self.keyed(), self.trim, self.parts.corrections, to_spare)

    async def _make_room(self) -> bool:
        """Compact if the request would not fit the known window. False if that changes nothing."""
        window = self.known_window()
        if window is None or self.send.compaction == "off" or self.size() <= self.room(window):
            return False
        if not self.may_compact:  # the answer may replace these messages, so it must not miss what a cut would hide
            if self.size() > self.least_size() or self.is_hopeless(window):
                raise ProviderError(f"The request does not fit the window of {window} tokens.", context_overflow=True)
            return False
        if self.is_hopeless(window):
            if window == self.send.llm.context_window:
                raise ProviderError(TOO_LARGE.format(window), context_overflow=True)
            return False
        is_changed = await self.compact(self.room(window), must_fit=True)
        await self.record()
        return is_changed

    def _usual_keep(self, room: float) -> float:
        """A small room keeps a larger share, which costs few tokens."""
        tokens = max(self.tokens_in(room - self._overhead()), 1)
        return min(max(ENOUGH_TOKENS / tokens, MIN_KEEP), MAX_KEEP)

    async def compact(self, room: float, keep: float | None = None, *, must_fit: bool = False) -> bool:
        """Leave the older messages `keep` of the room that they could have. False if that changes nothing."""
        before = self.trim
        if keep is None:
            keep = self._usual_keep(room)
        if must_fit and not self.parts.is_apart:
            self._take_over(room, keep)
        if self.trim is before or self.size() > room:
            await self._cut(room, keep, must_fit)
        if self.trim == before:
            self.trim = before
            return False

        turns = self.parts.turns
        if not self.parts.is_apart:
            self.trim = with_stretches(self.trim, turns[-1])
        self.trim = pruned(self.trim, turns, self.send.origin)
        stored_count = self.parts.unread + sum(turn.number is not None for turn in turns)
        if stored_count == len(self.context.history):  # or a memory chooses the turns, and may bring one back
            self.trim = with_ranges(self.trim, turns)
        return True

    def _plan(self, room: float, keep: float, *, clear: bool) -> CutPlanner:
        planner = self._sparing_planner()
        planner.fit(room - self._overhead(), keep, clear=clear)
        return planner

    def _take_over(self, room: float, keep: float) -> None:
        """Go on from stored cuts that are not this model's, where to start afresh would lose more."""
        if doubtful := self._stored.doubtful(self.trim):
            afresh = self._plan(room, keep, clear=True)
            earlier = CutPlanner(remaining(self.parts.turns, doubtful), doubtful, self.parts.corrections)
            if earlier.total(earlier.older) >= afresh.total(afresh.older) - afresh.total(afresh.dropped):
                self.trim = doubtful
        if self.send.compaction == "clear":
            return
        for other in self._stored.of_other_models(self.trim):
            if (other.summary or other.added) and len(remaining(self.parts.turns, other)) < len(self.keyed()):
                planner = self._plan(room, keep, clear=False)
                if planner.total(planner.dropped) <= room - self._overhead():  # one request can summarize them
                    return
                self.trim = other

    async def _cut(self, room: float, keep: float, must_fit: bool) -> None:
        compaction = "clear" if self.parts.is_apart else self.send.compaction
        if compaction == "summarize" and (trim := await self._summarized(room, keep)):
            self.trim = trim
            return
        count = self._count_left()
        if callable(compaction):
            self.trim = await self._chosen(room, keep, must_fit)
        else:
            self.trim = replace(self.trim, cuts=self._plan(room, keep, clear=True).cuts)
        if self._count_left() < count and not self.parts.is_apart:
            self.trim = replace(self.trim, has_gap=True)

    async def _summarized(self, room: float, keep: float) -> Trim | None:
        """The summary's request begins as the last one did, so that the server's cache covers it."""
        planner = self._plan(room, keep, clear=False)
        if not planner.dropped:
            return replace(self.trim, cuts=planner.cuts)
        going = self.messages()[: self.keyed().index(planner.dropped[-1]) + 1]
        going += takewhile(lambda message: message.role == "tool", self.messages()[len(going) :])  # kept results
        max_chars = max(int(room * SUMMARY_SHARE), MIN_SUMMARY_CHARS)
        try:
            summary = await summarize(self._ask_aside, [*self._system(), *going], max_chars)
        except (ProviderError, OutputError, Retry) as error:
            log.warning("The conversation could not be summarized, so it is cleared instead: %s", error)
            return None
        return replace(self.trim, cuts=planner.cuts, summary=summary)

    async def _ask_aside(self, messages: list[Message]) -> Reply:
        options = {name: x for name, x in self._request.options.items() if name not in ("tool_choice", "max_tokens")}
        request = Request(messages, self._request.tools, None, options)
        return await ask_in_turn(self._with_fixes(request), self.send, aside=True)

    async def _chosen(self, room: float, keep: float, must_fit: bool) -> Trim:
        """The function is offered as much as a builtin compaction would leave, so that it is called as rarely."""
        room -= self._overhead()
        planner = self._sparing_planner()
        spare = planner.cut_oversized(room, keep, clear=False)
        offered = planner.total([*planner.asked, *planner.unseen]) + spare * keep
        corrections = self.keyed()[len(self.keyed()) - self.parts.corrections :]
        must_stay = {each.key for each in [*planner.asked, *planner.kept, *corrections] if each.follows is None}
        turns = self.parts.turns
        before = replace(self.trim, cuts=planner.cuts)
        tokens = math.ceil(offered / SIZE_OF_TOKEN)
        trim = await chosen_trim(self.send, self.context, turns, before, must_stay, tokens)

        size = size_of([shown(each, trim.cuts.get(each.key)) for each in remaining(turns, trim)])
        size += size_of([Message("system", trim.summary)]) - size_of([Message("system", before.summary)])
        if must_fit and size > max(room, offered) + size_of([Message("user", LEFT_OUT)]):
            raise PluginError(
                f"The compaction function kept about {size // SIZE_OF_TOKEN:,} tokens, which do not fit the model's "
                f"window. Keep at most its argument room, here {tokens:,}, by toolkit.estimate_tokens."
            )
        return trim

    # The memo

    async def record(self) -> None:
        """Put `trim` in the memo, so that later asks, turns and resumes start from it."""
        trim = self.trim
        before = self.recorded
        if trim is before or self.is_guess:
            return
        self.recorded = trim
        self._stored.write_lessons(before, trim, self.send.origin)
        if self._stored.write_cuts(before, trim) and not self.parts.is_apart:
            self.send.keep_only(needed_later(self.parts.turns, trim))
        if trim is not self.opening:
            await self.announce_cuts(before)

    async def announce_cuts(self, before: Trim) -> None:
        trim = self.trim
        if _what_is_cut(trim) != _what_is_cut(before):
            await self.send.announce_trim(sum(trim.drops(turn) and not before.drops(turn) for turn in self.parts.turns))
