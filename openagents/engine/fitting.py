"""Fits one ask's requests to one model: applies the run's `Trim`, and compacts before the window is full."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from openagents.engine import reshaping, window
from openagents.engine.memory import ASIDE, Shown
from openagents.engine.models import Exchange, generated
from openagents.engine.window import GONE, Line, Plan
from openagents.errors import ProviderError
from openagents.journal.records import FORMAT, Sample, Trim
from openagents.messages import Message, Reply, Request

Summarizer = Callable[[list[Message], str], Awaitable[str]]

KEEP = 0.3  # of the room, after a compaction: rare and deep is what keeps the server's cache useful
MAX_REPLY_ROOM, MIN_SUMMARY_CHARS = 8192, 400


class Fitting:
    """`trim` is what the next request is made with. `fixed` is the size of its system message and tools,
    and `cap` the most tokens that the reply may have.
    """

    def __init__(
        self, exchange: Exchange, turns: list[Shown], fixed: int, cap: int | None, summarize: Summarizer | None
    ):
        self.exchange, self.run, self.model = exchange, exchange.run, exchange.model
        self.turns, self.fixed, self.cap, self.summarize = turns, fixed, cap, summarize
        self.is_aside = turns[-1].name.startswith(ASIDE)
        self.may_compact = self.run.setup.limits.compaction != "off"
        trim = self.run.trim
        if not (trim and self.may_compact):
            trim = Trim(format=FORMAT, owner=self.run.key, repairs=trim.repairs if trim else {})
        self.trim = self.opening = self._recorded = trim
        self._applied: tuple[Trim, int, list[Message]] | None = None

    @property
    def repairs(self) -> list[str]:
        return self.trim.repairs.get(self.model.origin, [])

    def lines(self) -> list[Line]:
        return window.lines_of(self.turns, self.trim.cuts)

    def messages(self) -> list[Message]:
        """They are measured and then sent, so they are kept until `trim` is replaced or turns are dropped."""
        if not (self._applied and self._applied[0] is self.trim and self._applied[1] == len(self.turns)):
            cuts, repairs = self.trim.cuts, {*self.repairs}
            shown = [window.shown(line, cuts.get(line.key), repairs) for line in self.lines()]
            self._applied = self.trim, len(self.turns), shown
        return self._applied[2]

    @property
    def _overhead(self) -> int:
        return self.fixed + (0 if self.is_aside else window.bytes_in(self.trim.summary))

    def size(self) -> int:
        return self._overhead + sum(map(window.size_of, self.messages()))

    def least_size(self) -> int:
        """What no compaction takes away."""
        plan = Plan(self.lines(), self.trim)
        return self._overhead + plan.total(plan.input)

    def _window(self) -> int | None:
        """What the session once met gives way to a configured window, since a server can be given a larger one."""
        met = None if self.model.config.context_window else self.trim.windows.get(self.model.origin)
        return min(filter(None, [self.run.window_of(self.model), met]), default=None)

    def room(self, tokens: int) -> float:
        """The bytes that a request may take, and leave room for the reply."""
        for_reply = min(self.cap, tokens / 2) if self.cap else min(MAX_REPLY_ROOM, tokens / 8)
        return window.size_for(tokens - for_reply, self.run.sample)

    def is_hopeless(self, tokens: int) -> bool:
        """An estimate may be too high, so only what is well over the window is never tried."""
        return window.tokens_in(self.least_size(), self.run.sample) > 1.25 * tokens

    async def make_room(self) -> None:
        """Compact if the request would not fit the known window."""
        tokens = self._window()
        if tokens is None or not self.may_compact or self.size() <= self.room(tokens):
            return
        if not self.is_hopeless(tokens):
            await self.compact(self.room(tokens), KEEP)
            await self.record()
        elif tokens == self.model.config.context_window:
            why = f"The input, instructions and tools do not fit in llm.context_window ({tokens} tokens). Send less."
            raise ProviderError(why, context_overflow=True)

    async def accept(self, request: Request, reply: Reply) -> None:
        """The server answered: keep what that took, learn from its count, and undo any renaming of keys."""
        if "keys" in self.repairs:
            names = {plain: key for key, plain in reshaping.plain_names(request).items()}
            reply.tool_calls = [replace(x, params=reshaping.renamed(x.params, names)) for x in reply.tool_calls]
        await self.record()
        if (tokens := reply.usage.total_tokens - generated(reply.usage)) and self._window():
            size = sum(map(window.size_of, request.messages)) + window.size_of_tools(request.tools)
            self.run.sample = Sample(size, max(min(tokens, size + 1000), size // 8))

    async def compact(self, room: float, keep: float) -> bool:
        """False if it changes nothing."""
        lines, summary = self.lines(), self.trim.summary
        (plan := Plan(lines, self.trim)).fit(room - self._overhead, keep, clear=not self.summarize)
        if self.summarize and plan.dropped:
            going = self.messages()[: lines.index(plan.dropped[-1]) + 1]
            if written := await self.summarize(going, summary):
                summary = written[: max(int(room * KEEP / 2), MIN_SUMMARY_CHARS)]
            else:
                (plan := Plan(lines, self.trim)).fit(room - self._overhead, keep, clear=True)
        if plan.cuts == self.trim.cuts:
            return False
        self.trim = window.pruned(replace(self.trim, cuts=plan.cuts, summary=summary), self.turns)
        return True

    async def record(self) -> None:
        """Journal `trim`, so that later asks, turns and resumes start from it."""
        trim, before = self.trim, self._recorded
        if trim is before:
            return
        self.run.trim = self._recorded = trim
        self.run.journal.add(replace(trim, position=0))
        await self.run.replay.flush()
        if trim is not self.opening and trim.cuts != before.cuts:
            gone = [x for x in self.turns if trim.cuts.get(x.name) == GONE and before.cuts.get(x.name) != GONE]
            self.exchange.emit("model.trimmed", {"count": len(gone)})
