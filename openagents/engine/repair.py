"""Fits one ask's requests to one model: compacts before the window is full, and repairs what the server refuses.

Every repair is a change to the run's `Trim`. A refusal's words only say which to try first. One that the words
do not bear out is a guess, which is journaled only if the server then answers.
"""

import re
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace

from openagents.engine import reshaping, window
from openagents.engine.memory import ASIDE, Shown
from openagents.engine.models import Exchange, generated
from openagents.engine.window import GONE, NO_ATTACHMENTS, NO_REASONING, STUB, Line, Plan
from openagents.errors import ProviderError
from openagents.journal.records import NEWEST_FORMAT, Kept, Sample, Trim
from openagents.messages import Message, Reply, Request

Summarizer = Callable[[list[Message], str], Awaitable[str]]

KEEP = 0.3  # of the room, after a compaction: rare and deep is what keeps the server's cache useful
# For each refusal of size in one ask: the part of the refused size to aim below, and the part of that to keep.
SHRINKING = [(1.0, 0.6), (0.7, 0.4), (0.35, KEEP), (0.15, KEEP), (0.05, KEEP), (0.01, 0)]
GUESSED_SHRINKING = SHRINKING[:1] + SHRINKING[2:5:2]
MIN_GUESSED_BYTES, MAX_REPLY_ROOM, MAX_WINDOWS = 2000, 8192, 1024
REFUSALS = (400, 413, 415, 422)
HINTS = {
    "keys": r"propert(y|ies).{0,40}(key|name)|(key|name)s? .{0,30}match",
    "keywords": r"(unknown|unsupported|not (supported|permitted|allowed)).{0,80}(schema|parameters|function_decl)"
    r"|(schema|parameters).{0,80}(unknown|unsupported|not (supported|permitted|allowed))",
    "roles": r"alternat|\broles?\b",
    "system role": r"alternat|(system|developer) (role|message|instruction|prompt)",
    "tool roles": r"alternat|\broles?\b",
    "reasoning": r"thinking|reasoning|signature|encrypted",
    "attachments": r"image|vision|multi-?modal|\bpdf|document|\bmedia|attachment|\bfile",
}
SETTINGS = r"temperature|top_[pk]|tool_choice|max_\w*tokens|api.key|credit|billing|model.{0,60}(found|exist)"
WINDOW_IN_WORDS = (
    r"> ?(\d[\d,]{2,})",
    r"(?:context[ _](?:length|window|size)|n_ctx|max_model_len|maximum|limit)\D{0,45}?(?<!by )(\d[\d,]{2,})",
    r"(\d[\d,]{2,})[ -]tokens? (?:limit|max|context|window)",
)


def is_refusal(error: ProviderError) -> bool:
    """Whether the fault may lie in what the request holds. A server's chat template refuses with a 500."""
    is_template = error.status == 500 and re.search(HINTS["roles"], str(error).lower())
    return bool(error.context_overflow or is_template or (error.status in REFUSALS and not error.retryable))


class Fitting:
    """`trim` is what the next request is made with. `fixed` is the size of its system message and tools."""

    def __init__(self, exchange: Exchange, turns: list[Shown], fixed: int, summarize: Summarizer | None):
        self.exchange, self.run, self.model = exchange, exchange.run, exchange.model
        self.turns, self.summarize = turns, summarize
        self.trim = self._opening = self._recorded = self.run.trim or Trim(format=NEWEST_FORMAT, owner=self.run.key)
        self._fixed = fixed
        self._shrinks, self._has_retried = 0, False

    @property
    def repairs(self) -> list[str]:
        return self.trim.repairs.get(self.model.origin, [])

    def messages(self) -> list[Message]:
        cuts, repairs = self.trim.cuts, {*self.repairs}
        return [window.shown(line, cuts.get(line.key), repairs) for line in self._lines()]

    def _lines(self) -> list[Line]:
        return window.lines_of(self.turns, self.trim)

    @property
    def _overhead(self) -> int:
        return self._fixed + window.bytes_in(self.trim.summary)

    def size(self) -> int:
        return self._overhead + sum(map(window.size_of, self.messages()))

    def _window(self) -> int | None:
        known = self.run.window_of(self.model), self.trim.windows.get(self.model.origin)
        return min(filter(None, known), default=None)

    def _room(self, tokens: int) -> float:
        """The bytes that a request may take, and leave room for the reply."""
        cap = self.model.config.max_tokens
        return window.size_for(
            tokens - (min(cap, tokens / 2) if cap else min(MAX_REPLY_ROOM, tokens / 8)), self.run.sample
        )

    async def make_room(self) -> None:
        """Compact if the request would not fit the known window."""
        tokens = self._window()
        if tokens is None or self.run.setup.limits.compaction == "off" or self.size() <= self._room(tokens):
            return
        if not self._is_hopeless(tokens):
            await self._compact(self._room(tokens), KEEP)
            await self._record()
        elif self.model.config.context_window:
            why = f"The input, instructions and tools do not fit in llm.context_window ({tokens} tokens). Send less."
            raise ProviderError(why, context_overflow=True)

    def _is_hopeless(self, tokens: int) -> bool:
        """An estimate may be too high, so only what is well over the window is never tried."""
        plan = Plan(self._lines(), self.trim)
        return window.tokens_in(self._overhead + plan.total(plan.input), self.run.sample) > 1.25 * tokens

    async def accept(self, request: Request, reply: Reply) -> None:
        """The server answered: keep what that took, learn from its count, and undo any renaming of keys."""
        if "keys" in self.repairs:
            names = {plain: key for key, plain in reshaping.plain_names(request).items()}
            reply.tool_calls = [replace(x, params=reshaping.renamed(x.params, names)) for x in reply.tool_calls]
        await self._record()
        if (tokens := reply.usage.total_tokens - generated(reply.usage)) and self._window():
            size = sum(map(window.size_of, request.messages)) + window.size_of_tools(request.tools)
            self.run.sample = Sample(size, max(min(tokens, size + 1000), size // 8))

    async def repair(self, request: Request, error: ProviderError) -> bool:
        """Change `trim` so that the server may take the request. False if nothing is left to try."""
        if error.context_overflow:
            return await self._repair_size(request, error)
        words = str(error).lower()
        hinted = [kind for kind, hint in HINTS.items() if re.search(hint, words)]
        if self._try(hinted, request):
            return True
        if error.status not in REFUSALS or re.search(SETTINGS, words):
            return False
        if self._try(["keys", "roles", "reasoning", "attachments", "refused turns"], request):
            return True
        if self.size() < MIN_GUESSED_BYTES or self.run.setup.limits.compaction == "off":
            return False
        if not self._has_retried and self.trim is self._opening:  # a refusal that passes must not cost the history
            self._has_retried = True
            return True
        return await self._shrink(GUESSED_SHRINKING)

    async def give_up(self, error: ProviderError) -> None:
        """Take back what did not help. If the run's input is to blame, later turns must not carry it."""
        if not is_refusal(error):
            return
        if not self.run.key:
            message, words = self.run.begin.message, str(error).lower()
            if error.context_overflow and 2 * window.bytes_in(message.text) > self._fixed + window.size_of(message):
                self.run.input_fault = "size"
            elif message.attachments and (error.context_overflow or re.search(HINTS["attachments"], words)):
                self.run.input_fault = "attachments"
        self.trim = self._opening
        await self._record()

    def _try(self, kinds: list[str], request: Request) -> bool:
        """Make the first of these repairs that changes the request."""
        for kind in kinds:
            if kind == "refused turns":
                if cuts := next((x for x in self._refused_turns() if not x.items() <= self.trim.cuts.items()), None):
                    self.trim = replace(self.trim, cuts=self.trim.cuts | cuts)
                    return True
            elif added := [each for each in self._candidates(kind, request) if each not in self.repairs]:
                self.trim = replace(self.trim, repairs=self.trim.repairs | {self.model.origin: self.repairs + added})
                return True
        return False

    def _candidates(self, kind: str, request: Request) -> list[str]:
        lines = self._lines()
        if kind == "reasoning":  # a block is bound to all that precedes it, so every one goes
            return [NO_REASONING + line.key for line in lines if line.message.native or line.message.reasoning]
        if kind == "attachments":
            plan = Plan(lines, self.trim)
            suspects = [*sorted(plan.unseen, key=_attached_bytes, reverse=True), *reversed(plan.older)]
            held = [x for x in suspects if window.shown(x, self.trim.cuts.get(x.key), self.repairs).attachments]
            opening = self._opening.repairs.get(self.model.origin, ())
            tried = sum(each.startswith(NO_ATTACHMENTS) and each not in opening for each in self.repairs)
            return [NO_ATTACHMENTS + line.key for line in held[: max(tried, 1)]]  # the likeliest, then twice as many
        before, after = (reshaping.reshaped(request, [*self.repairs, *more]) for more in ((), [kind]))
        differs = before.messages != after.messages or _schemas(before) != _schemas(after)
        return [kind] if differs else []

    def _refused_turns(self) -> Iterator[dict[str, int]]:
        """For a refusal that goes on from the turn before: first without what it said, then without the turn."""
        earlier = self.turns[:-1]
        count = next((index for index, turn in enumerate(reversed(earlier)) if not turn.is_closed), len(earlier))
        if count:
            names = {turn.name for turn in earlier[-count:]}
            yield {x.key: STUB for x in self._lines() if x.turn in names and x.message.role != "assistant"}
            yield {turn.name: GONE for turn in earlier[-count:]}
            yield {turn.name: GONE for turn in earlier[-count - 1 :]}

    async def _repair_size(self, request: Request, error: ProviderError) -> bool:
        if self.run.setup.limits.compaction == "off":
            return self._drop_half()
        if tokens := stated_window(error):
            if len(self.run.windows) >= MAX_WINDOWS:
                self.run.windows.clear()
            self.run.windows[self.model.origin] = tokens
            self._learn(tokens)
            if self._is_hopeless(tokens):
                return False
            if self.size() <= self._room(tokens):  # the estimate was too low
                self.run.sample = Sample(self.size(), int(tokens * 1.05))
            is_changed = self._shrinks == 0 and await self._compact(self._room(tokens), KEEP)
            self._shrinks += is_changed
            is_changed = is_changed or await self._shrink(SHRINKING, learn=False)
        else:
            is_bulky = sum(map(_attached_bytes, self._lines())) > self.size()  # a limit on bytes, more likely
            is_changed = (is_bulky and self._try(["attachments"], request)) or await self._shrink(SHRINKING)
        if is_changed:
            await self._record()
        return is_changed

    def _drop_half(self) -> bool:
        """Without compaction, the oldest turns go from this run's requests alone."""
        if (earlier := len(self.turns) - 1) < 1 or self.turns[-1].name.startswith(ASIDE):
            return False
        self.run.dropped_turns += (count := max(earlier // 2, 1))
        del self.turns[:count]
        self.exchange.emit("model.trimmed", {"count": count})
        return True

    async def repair_cut(self, reply: Reply) -> bool:
        """A reply that was cut short of any cap met the end of the window. False if no room can be made."""
        written, total = generated(reply.usage), reply.usage.total_tokens
        is_cap = written >= (self.model.config.max_tokens or total) or written % 50 == 0 or written % 256 == 0
        if is_cap or written >= total / 8 or self.run.setup.limits.compaction == "off" or self._shrinks > 2:
            return False
        self.run.sample, self._shrinks = Sample(self.size(), total - written), self._shrinks + 1
        if not await self._compact(self._room(total), KEEP):
            return False
        self._learn(total)
        await self._record()
        return True

    def _learn(self, tokens: int) -> None:
        self.trim = replace(self.trim, windows=self.trim.windows | {self.model.origin: tokens})

    async def _shrink(self, steps: list[tuple[float, float]], *, learn: bool = True) -> bool:
        """Compact for a window that is smaller than this request, by an unknown amount."""
        size, plan = self.size(), Plan(self._lines(), self.trim)
        fixed = self._overhead + plan.total(plan.input)
        if size - fixed < fixed / 4:  # little can be gained, so it is not worth several uploads
            self._shrinks = max(self._shrinks, len(steps) - 1)
        while self._shrinks < len(steps):
            part, keep = steps[self._shrinks]
            self._shrinks += 1
            if await self._compact(fixed + (size - fixed) * part, keep):
                if learn:
                    self._learn(int(window.tokens_in(size, self.run.sample)))
                return True
        return False

    async def _compact(self, room: float, keep: float) -> bool:
        """False if it changes nothing."""
        lines, summary = self._lines(), self.trim.summary
        (plan := Plan(lines, self.trim)).fit(room - self._overhead, keep, clear=not self.summarize)
        if self.summarize and plan.dropped:
            going = self.messages()[: lines.index(plan.dropped[-1]) + 1]
            if not (summary := await self.summarize(going, summary)):
                summary = self.trim.summary
                (plan := Plan(lines, self.trim)).fit(room - self._overhead, keep, clear=True)
        if plan.cuts == self.trim.cuts:
            return False
        self.trim = self._pruned(replace(self.trim, cuts=plan.cuts, summary=summary[: max(int(room * keep / 2), 400)]))
        self.exchange.emit("model.trimmed", {"count": len({line.turn for line in plan.dropped} - {plan.own})})
        return True

    def _pruned(self, trim: Trim) -> Trim:
        """Without what is no longer in the conversation, and with what later turns need to read little."""
        space = self.turns[-1].name.rpartition("/")[0] + "/"
        names = {turn.name for turn in self.turns}
        kept = [turn for turn in self.turns if trim.cuts.get(turn.name) != GONE]
        keys = names | {line.key for line in window.lines_of(kept, Trim(format=NEWEST_FORMAT))}

        def is_live(key: str) -> bool:
            return key in keys or not key.startswith(space)

        trim.cuts = {key: cut for key, cut in trim.cuts.items() if is_live(key)}
        trim.repairs = {
            origin: [each for each in repairs if is_live(each.partition(":")[2])]
            for origin, repairs in trim.repairs.items()
        }
        if stored := [turn for turn in self.turns if turn.stored]:
            last = stored[-1].number + 1
            trim.first_turn = min((turn.number for turn in kept if turn.stored), default=last)
            trim.turns = [each for turn in kept if (each := _as_kept(turn, trim))]
        return trim

    async def _record(self) -> None:
        if self.trim is not self._recorded:
            self.run.trim = self._recorded = self.trim
            self.run.journal.add(replace(self.trim, position=0))
            await self.run.replay.flush()


def _as_kept(turn: Shown, trim: Trim) -> Kept | None:
    """A stored turn that has been cut, so that its bulk is never read again."""
    lines = window.lines_of([turn], Trim(format=NEWEST_FORMAT))
    if turn.stored is None or not any(line.key in trim.cuts for line in lines):
        return None
    cuts = [max(trim.cuts[line.key], STUB) if line.key in trim.cuts else None for line in lines]
    messages = [
        x.message if cut is None else window.shortened(x.message, cut) for x, cut in zip(lines, cuts, strict=True)
    ]
    short = replace(turn.stored, messages=messages, input=messages[0].text)
    return Kept(turn.number, short, turn.note if cuts[0] is None else "")


def _attached_bytes(line: Line) -> int:
    return sum(len(attachment.data) for attachment in line.message.attachments)


def _schemas(request: Request) -> list[object]:
    return [tool.parameters for tool in request.tools]


def stated_window(error: ProviderError) -> int | None:
    """The token limit in a server's own words."""
    words = str(error).lower()
    for form in WINDOW_IN_WORDS if "token" in words or "context" in words else ():
        for match in re.finditer(form + r"(?![\d,]| ?(bytes|char|[kmg]i?b))", words):
            if (tokens := int(match[1].replace(",", ""))) >= 256:
                return tokens
    return None
