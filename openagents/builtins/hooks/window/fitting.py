"""Fits one ask's requests to one model: applies the trim, and compacts before the window is full."""

import logging
import math
from dataclasses import replace

from openagents import Context, Message, OutputError, PluginError, ProviderError, Reply, Request, Send
from openagents.builtins.hooks.window.choosing import chosen_trim, is_choosing
from openagents.builtins.hooks.window.planning import CutPlanner
from openagents.builtins.hooks.window.trim import (
    GONE,
    LEFT_OUT,
    SIZE_OF_TOKEN,
    KeyedMessage,
    Trim,
    needed_later,
    pruned,
    remaining,
    shown,
    size_of,
)
from openagents.builtins.providers import forms
from openagents.builtins.summarizing import summarize, with_summary

KEEP = 0.3  # of the room, after a compaction: rare and deep is what keeps the server's cache useful
MAX_REPLY_ROOM = 8192
MIN_SUMMARY_CHARS = 400
TOO_LARGE = (
    "The instructions, the tools, the input and the prompt do not fit in llm.context_window ({} tokens). Send less."
)
# The estimate is linear, so those of two requests turn any size into tokens, and back.
EMPTY = Request([])
YARDSTICK = Request([Message("user")])
YARDSTICK_SIZE = size_of(YARDSTICK.messages)
log = logging.getLogger("openagents")


class Fitter:
    """One ask's conversation, as one model is sent it.

    Attributes:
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
        self.may_compact = self.parts.is_apart or not is_choosing(send)
        self.trim = Trim.read(send.memo)
        if send.compaction == "off":
            self.may_compact = False
            self.trim = Trim(repairs=self.trim.repairs)
        self.opening = self.trim
        self.recorded = self.trim

        self._request = request
        self._tools_size = size_of([], self.parts.tools)
        self._hooks_size = 0  # what `before_model` adds
        self._applied: tuple[Trim, list[KeyedMessage], list[Message]] | None = None

    # The request

    @property
    def repairs(self) -> list[str]:
        return self.trim.repairs.get(self.send.origin, [])

    def _apply(self) -> tuple[Trim, list[KeyedMessage], list[Message]]:
        trim = self.trim
        if self._applied is None or self._applied[0] is not trim:
            keyed = remaining(self.parts.turns, trim)
            repairs = {*self.repairs}
            self._applied = trim, keyed, [shown(each, trim.cuts.get(each.key), repairs) for each in keyed]
        return self._applied

    def keyed(self) -> list[KeyedMessage]:
        """The messages that the trim leaves."""
        return self._apply()[1]

    def messages(self) -> list[Message]:
        """The same, as the model gets them."""
        return self._apply()[2]

    def _system(self) -> list[Message]:
        """The system message, which tells of the messages that are gone."""
        parts = self.parts
        own = self.keyed()
        if self.trim.added:
            own = [each for each in own if each.follows is None]
        is_shorter = parts.unread or len(own) < sum(len(turn.messages) for turn in parts.turns)
        summary = self.trim.summary if parts.unread or not parts.is_apart else ""
        summary_says_so = summary and not (parts.is_apart or callable(self.send.compaction))

        text = parts.system
        if is_shorter and not summary_says_so:
            text = f"{text}\n\n{LEFT_OUT}" if text else LEFT_OUT
        text = with_summary(text, summary)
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
        return self._overhead() + size_of(self.messages())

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

    def _window_key(self) -> str:
        """A server can be given a larger window, so what the session met lapses when the configured one changes."""
        configured = self.send.llm.context_window
        return f"{self.send.origin} {configured}" if configured else self.send.origin

    def known_window(self) -> int | None:
        return min(filter(None, [self.send.window, self.trim.windows.get(self._window_key())]), default=None)

    def learn_window(self, tokens: int) -> None:
        self.trim = replace(self.trim, windows=self.trim.windows | {self._window_key(): tokens})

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

    async def _make_room(self) -> bool:
        """Compact if the request would not fit the known window. False if that changes nothing."""
        window = self.known_window()
        if window is None or not self.may_compact or self.size() <= self.room(window):
            return False
        if self.is_hopeless(window):
            if window == self.send.llm.context_window:
                raise ProviderError(TOO_LARGE.format(window), context_overflow=True)
            return False
        is_changed = await self.compact(self.room(window), KEEP, must_fit=True)
        await self.record()
        return is_changed

    async def compact(self, room: float, keep: float, *, must_fit: bool = False) -> bool:
        """Leave the older messages `keep` of the room that they could have. False if that changes nothing."""
        compaction = "clear" if self.parts.is_apart else self.send.compaction
        trim = None
        if callable(compaction):
            trim = await self._chosen(room, keep, must_fit)
        elif compaction == "summarize":
            trim = await self._summarized(room, keep)
        if trim is None:
            planner = self.planner()
            planner.fit(room - self._overhead(), keep, clear=True)
            trim = replace(self.trim, cuts=planner.cuts)

        if trim == self.trim:
            return False
        self.trim = pruned(trim, self.parts.turns)
        return True

    async def _summarized(self, room: float, keep: float) -> Trim | None:
        """The summary's request begins as the last one did, so that the server's cache covers it."""
        planner = self.planner()
        planner.fit(room - self._overhead(), keep, clear=False)
        if not planner.dropped:
            return replace(self.trim, cuts=planner.cuts)
        going = self.messages()[: self.keyed().index(planner.dropped[-1]) + 1]
        max_chars = max(int(room * KEEP / 2), MIN_SUMMARY_CHARS)
        try:
            summary = await summarize(self._ask_aside, [*self._system(), *going], max_chars)
        except (ProviderError, OutputError) as error:
            log.warning("The conversation could not be summarized, so it is cleared instead: %s", error)
            return None
        return replace(self.trim, cuts=planner.cuts, summary=summary)

    async def _ask_aside(self, messages: list[Message]) -> Reply:
        options = {name: x for name, x in self._request.options.items() if name not in ("tool_choice", "max_tokens")}
        request = Request(messages, self._request.tools, None, options)
        llm = None
        for following in self.send.fallbacks:
            try:
                return await self.send(self._with_fixes(request), llm=llm, aside=True)
            except ProviderError as error:
                await self.send.announce_fallback(following, error)
            llm = following
        return await self.send(self._with_fixes(request), llm=llm, aside=True)

    async def _chosen(self, room: float, keep: float, must_fit: bool) -> Trim:
        """The function is offered as much as a builtin compaction would leave, so that it is called as rarely."""
        room -= self._overhead()
        planner = self.planner()
        spare = planner.cut_oversized(room, keep, clear=False)
        offered = planner.total([*planner.asked, *planner.unseen]) + spare * keep
        corrections = self.keyed()[len(self.keyed()) - self.parts.corrections :]
        must_stay = {each.key for each in [*planner.asked, *corrections] if each.follows is None}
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
        if not self.may_compact:
            replace(Trim.read(self.send.memo), repairs=trim.repairs).write(self.send.memo)
            return
        trim.write(self.send.memo)
        if not self.parts.is_apart:
            self.send.keep_only(needed_later(self.parts.turns, trim))
        if trim is not self.opening:
            await self.announce_cuts(before)

    async def announce_cuts(self, before: Trim) -> None:
        cuts = self.trim.cuts
        if cuts != before.cuts or self.trim.added != before.added:
            gone = [turn.name for turn in self.parts.turns if cuts.get(turn.name) == GONE]
            await self.send.announce_trim(sum(before.cuts.get(name) != GONE for name in gone))
