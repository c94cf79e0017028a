"""Fits one ask's requests to one model: applies the run's `Trim`, and compacts before the window is full."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import lru_cache

from openagents.config.build import Model
from openagents.engine import window
from openagents.engine.memory import ASIDE, Shown
from openagents.engine.models import Exchange, generated
from openagents.engine.refusals import MIN_WINDOW
from openagents.engine.run import AgentRun
from openagents.engine.window import GONE, Line, Plan
from openagents.errors import ProviderError
from openagents.journal.reader import parse
from openagents.journal.records import FORMAT, Ask, Sample, Trim
from openagents.journal.values import digest
from openagents.messages import Message, Reply, Request

Summarizer = Callable[[list[Message], str], Awaitable[str]]

KEEP = 0.3  # of the room, after a compaction: rare and deep is what keeps the server's cache useful
MAX_REPLY_ROOM, MIN_SUMMARY_CHARS = 8192, 400
TURNS_SEARCHED = 8  # for a model's last answer, since a turn may have none
LEFT_OUT = "[Earlier messages of this conversation are left out.]"
TOO_LARGE = (
    "The instructions, the tools, the input and the prompt do not fit in llm.context_window ({} tokens). Send less."
)


@dataclass(eq=False)
class Fitting:
    """One ask's conversation, as one model is sent it.

    Attributes:
        trim: What the next request is made with.
        system: The system message, without the `preface`.
        corrections: How many of the last messages are about a reply that could not be used.
        fixed: The size of the system message and the tools, and `added` that of what hooks add.
        cap: The most tokens that the reply may have.
        is_summary: Whether the ask is for a compaction's summary.
        is_guess: Whether `trim` has a change that a refusal only suggested. It is then not journaled.
    """

    exchange: Exchange
    model: Model
    system: str
    turns: list[Shown]
    corrections: int
    fixed: int
    cap: int | None
    summarize: Summarizer | None
    is_summary: bool

    def __post_init__(self) -> None:
        self.run = self.exchange.run
        self.added = 0
        self.is_guess = False
        self.is_aside = self.turns[-1].name.startswith(ASIDE)
        self.may_compact = self.run.setup.limits.compaction != "off"
        trim = self.run.trim
        if not (trim and self.may_compact):
            trim = Trim(format=FORMAT, owner=self.run.key, repairs=trim.repairs if trim else {})
        self.trim = self.opening = self.recorded = trim
        self._applied: tuple[Trim, list[Message]] | None = None

    @property
    def repairs(self) -> list[str]:
        return self.trim.repairs.get(self.model.origin, [])

    def lines(self) -> list[Line]:
        return window.lines_of(self.turns, self.trim.cuts)

    def plan(self) -> Plan:
        return Plan(self.lines(), self.trim, self.corrections)

    def messages(self) -> list[Message]:
        """They are measured and then sent, so they are kept until `trim` is replaced."""
        if not (self._applied and self._applied[0] is self.trim):
            cuts, repairs = self.trim.cuts, {*self.repairs}
            self._applied = self.trim, [window.shown(line, cuts.get(line.key), repairs) for line in self.lines()]
        return self._applied[1]

    @property
    def preface(self) -> str:
        """What joins the system message, in place of the messages that are gone."""
        if not self.is_aside and (told := in_place_of_unread(self.trim)):
            return told
        is_shorter = len(self.messages()) < sum(len(turn.messages) for turn in self.turns)
        return LEFT_OUT if is_shorter else ""

    @property
    def _overhead(self) -> int:
        return self.fixed + self.added + window.bytes_in(self.preface)

    def size(self) -> int:
        return self._overhead + sum(map(window.size_of, self.messages()))

    def least_size(self) -> int:
        """What no compaction takes away."""
        plan = self.plan()
        return self._overhead + plan.total(plan.asked)

    def measure(self, request: Request) -> bool:
        """Allow for what hooks did to this request. False if there are none."""
        if "before_model" not in self.run.hooks:
            return False
        self.added = max(self.added + window.size_of_request(request) - self.size(), 0)
        self.cap = request.options.get("max_tokens") or self.cap
        return True

    @property
    def _window_key(self) -> str:
        """A server can be given a larger window, so what the session met lapses when the configured one changes."""
        configured = self.model.config.context_window
        return f"{self.model.origin} {configured}" if configured else self.model.origin

    def known_window(self) -> int | None:
        return min(filter(None, [self.model.window, self.trim.windows.get(self._window_key)]), default=None)

    def learn_window(self, tokens: int) -> None:
        self.trim = replace(self.trim, windows=self.trim.windows | {self._window_key: tokens})

    def room(self, tokens: int) -> float:
        """The bytes that a request may take, and leave room for the reply."""
        for_reply = min(self.cap, tokens / 2) if self.cap else min(MAX_REPLY_ROOM, tokens / 8)
        return window.size_for(tokens - for_reply, self.run.sample)

    def is_hopeless(self, tokens: int) -> bool:
        """An estimate may be too high, so only what is well over the window is never tried."""
        return window.tokens_in(self.least_size(), self.run.sample) > 1.25 * tokens

    async def make_room(self) -> bool:
        """Compact if the request would not fit the known window. False if that changes nothing."""
        tokens = self.known_window()
        if tokens is None or not self.may_compact or self.size() <= self.room(tokens):
            return False
        if self.is_hopeless(tokens):
            if tokens == self.model.config.context_window:
                raise ProviderError(TOO_LARGE.format(tokens), context_overflow=True)
            return False
        is_changed = await self.compact(self.room(tokens), KEEP)
        await self.record()
        return is_changed

    async def compact(self, room: float, keep: float) -> bool:
        """False if it changes nothing."""
        plan, summary = self.plan(), self.trim.summary
        plan.fit(room - self._overhead, keep, clear=not self.summarize)
        if self.summarize and plan.dropped:
            going = self.messages()[: self.lines().index(plan.dropped[-1]) + 1]
            if written := await self.summarize(going, self.preface):
                summary = window.clipped(written, max(int(room * KEEP / 2), MIN_SUMMARY_CHARS))
            else:
                plan = self.plan()
                plan.fit(room - self._overhead, keep, clear=True)
        if plan.cuts == self.trim.cuts:
            return False
        self.trim = window.pruned(replace(self.trim, cuts=plan.cuts, summary=summary), self.turns)
        return True

    async def record(self) -> None:
        """Journal `trim`, so that later asks, turns and resumes start from it."""
        trim, before = self.trim, self.recorded
        if trim is before or self.is_guess:
            return
        self.run.trim = self.recorded = trim
        self.run.journal.add(replace(trim, position=0))
        await self.run.replay.flush()
        if trim is not self.opening:
            self.announce_cuts(before)

    def announce_cuts(self, before: Trim) -> None:
        cuts = self.trim.cuts
        if cuts != before.cuts:
            gone = [x for x in self.turns if cuts.get(x.name) == GONE and before.cuts.get(x.name) != GONE]
            self.exchange.emit("model.trimmed", {"count": len(gone)})


def in_place_of_unread(trim: Trim) -> str:
    """What the model is told of the stored turns that are no longer read."""
    if trim.summary:
        return f"[Summary of the earlier conversation]\n{trim.summary}"
    return LEFT_OUT if trim.first_turn > 0 else ""


def joined(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def with_system(system: str, messages: list[Message]) -> list[Message]:
    return [Message("system", system), *messages] if system else messages


def drop_old_guesses(run: AgentRun) -> None:
    """Format 2 journaled guesses, and did not mark them. So its trim is made anew, wherever that costs nothing."""
    trim = run.trim
    if trim is None or trim.format > 2:
        return
    knows_window = bool(trim.windows or run.setup.models[0].window)
    knew_window = run.sample is not None  # format 2 took samples only then
    if trim.summary and (knows_window or knew_window):
        return  # what it covers may be more than one request can summarize
    if trim.cuts and knew_window and not knows_window:
        return  # it was made for a window that is no longer known
    run.opening_trim = None
    run.trim = Trim(format=FORMAT)
    run.journal.add(replace(run.trim))


def short_name(model: Model) -> str:
    """For a `Sample`, which every ask's record holds."""
    return _short_digest(model.origin)


@lru_cache
def _short_digest(text: str) -> str:
    return digest(text, 6)


async def largest_answered(run: AgentRun, model: Model) -> int:
    """In tokens. Older formats kept no such figure, so the usage of their last answers stands in."""
    if run.sample and run.sample.largest:
        return run.sample.largest.get(short_name(model), 0)
    turns = () if run.key or run.journal.session_id is None else range(run.journal.turn + 1)[-TURNS_SEARCHED:]
    asks = [parse(record, Ask) for turn in turns for record in await run.journal.read(turn, kind=Ask.kind)]
    usages = [
        x.own_usage or x.reply.usage for x in asks if (x.provider, x.model) == (model.provider, model.config.model)
    ]
    largest = max((usage.total_tokens - generated(usage) for usage in usages), default=0)
    run.sample = replace(run.sample or Sample(0, 0), largest={short_name(model): largest})
    return largest


def sampled(before: Sample | None, model: Model, request: Request, reply: Reply, *, is_fitted: bool) -> Sample:
    """What is known once this request has been answered.

    Sizing takes time. So until requests have to be fitted, one that was counted is sized only when it has doubled.
    """
    before = before or Sample(0, 0)
    sample = Sample(before.size, before.tokens, before.largest, before.suspected)
    tokens = reply.usage.total_tokens - generated(reply.usage)
    if not tokens:
        tokens = round(window.tokens_in(window.size_of_request(request), sample))
    elif is_fitted or tokens > max(2 * sample.tokens, MIN_WINDOW / 2):
        sample.size = window.size_of_request(request)
        tokens = max(min(tokens, sample.size + 1000), sample.size // 8)
        sample.tokens = tokens
    name = short_name(model)
    if tokens > sample.largest.get(name, 0):
        sample.largest = sample.largest | {name: tokens}
    return sample
