"""Repairs a request that a server refused. Every repair is a change to the run's `Trim`.

A refusal's words only say which to try first. Apart from an overflow's, a repair is journaled only once the
server has answered.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from openagents.engine import refusals, reshaping, window
from openagents.engine.fitting import KEEP, Fitting
from openagents.engine.models import generated
from openagents.engine.window import GONE, NO_ATTACHMENTS, NO_REASONING, STUB, Line, Plan
from openagents.errors import ProviderError
from openagents.journal.records import Sample, Trim
from openagents.messages import Reply, Request

# For each refusal of size in one ask: the part of the refused size to aim below, and the part of that to keep.
SHRINKING = [(1.0, 0.6), (0.7, 0.4), (0.35, KEEP), (0.15, KEEP), (0.05, KEEP), (0.01, 0)]
GUESSED_SHRINKING = [(1.0, 0.6), (0.35, KEEP), (0.05, KEEP), (0.005, 0)]
GUESSES = ["keys", "roles", "reasoning", "attachments"]
LAST_GUESSES = ["keywords", "system role", "tool roles"]  # a server that does not need them is the worse for them
MIN_GUESSED_BYTES, HUGE_INPUT_BYTES, MAX_WINDOWS = 2000, 1_000_000, 1024


class Repairing(Fitting):
    _shrinks = 0
    _has_retried = _is_last_resort = False
    _uncut: Trim | None = None  # the guesses so far, before any of them took text away
    _turn_cuts: Iterator[dict[str, int]]

    async def repair(self, request: Request, error: ProviderError) -> bool:
        """Change `trim` so that the server may take the request. False if nothing is left to try."""
        if error.context_overflow:
            return await self._repair_size(request, error)
        hinted = refusals.hinted(error)
        if self._try(hinted, request, oldest_first=refusals.says(error, refusals.TOO_MANY)):
            return True
        if not refusals.invites_guesses(error) or ("attachments" in hinted and self.lines()[-1].message.attachments):
            return False
        if self.trim is self.opening and not self._has_retried:  # a refusal that passes must not cost the history
            has_guess = any(self._needed(kind, request) for kind in GUESSES) or self._closed_turns()
            self._has_retried = bool(has_guess) or self._is_worth_shrinking()
            return self._has_retried
        return await self._guess(request)

    async def give_up(self, error: ProviderError) -> None:
        """Take back what did not help. If the run's input is to blame, later turns must not carry it."""
        if not refusals.is_refusal(error):
            return
        if not (self.run.key or self.is_aside or self.run.last_ask):
            message = self.run.begin.message
            size = window.bytes_in(message.text)
            is_bulk = 2 * size > self.fixed + window.size_of(message)
            if is_bulk and (error.context_overflow or (size > HUGE_INPUT_BYTES and refusals.invites_guesses(error))):
                self.run.input_fault = "size"
            elif message.attachments and (error.context_overflow or "attachments" in refusals.hinted(error)):
                self.run.input_fault = "attachments"
        self.trim = self.opening
        await self.record()

    async def _guess(self, request: Request) -> bool:
        """Guesses at the form add up. Each guess that takes text away is undone before the next kind."""
        if self._uncut is None:
            if self._try(GUESSES, request):
                return True
            self._uncut, self._turn_cuts = self.trim, self._without_closed_turns()
        if not self._is_last_resort:
            if not self._shrinks:
                self.trim = self._uncut
                if cuts := next(self._turn_cuts, None):
                    self.trim = replace(self.trim, cuts=self.trim.cuts | cuts)
                    return True
            # One such refusal may have had another cause, so only a second sets a limit.
            may_shrink = self._shrinks or self._is_worth_shrinking()
            if may_shrink and await self._shrink(GUESSED_SHRINKING, learn=bool(self.opening.cuts)):
                return True
            self.trim, self._is_last_resort = self._uncut, True
        return bool(self._closed_turns()) and self._try(LAST_GUESSES, request)

    def _is_worth_shrinking(self) -> bool:
        return self.may_compact and self.size() >= MIN_GUESSED_BYTES and self.size() > self.least_size()

    def _try(self, kinds: list[str], request: Request, *, oldest_first: bool = False) -> bool:
        """Make the first of these repairs that changes the request."""
        for kind in kinds:
            if added := self._needed(kind, request, oldest_first):
                self.trim = replace(self.trim, repairs=self.trim.repairs | {self.model.origin: self.repairs + added})
                return True
        return False

    def _needed(self, kind: str, request: Request, oldest_first: bool = False) -> list[str]:
        if kind == "attachments":
            return [NO_ATTACHMENTS + line.key for line in self._suspects(oldest_first)]
        if kind == "reasoning":  # a block is bound to all that precedes it, so every one goes
            lines = zip(self.lines(), self.messages(), strict=True)
            return [NO_REASONING + line.key for line, message in lines if message.native or message.reasoning]
        before, after = (reshaping.reshaped(request, [*self.repairs, *more]) for more in ((), [kind]))
        return [kind] if before.messages != after.messages or _schemas(before) != _schemas(after) else []

    def _suspects(self, oldest_first: bool) -> list[Line]:
        """Whose attachments go next: the older half, or else the likeliest and then twice as many."""
        plan = Plan(self.lines(), self.trim)
        if oldest_first:
            held = self._attached(plan.older) or self._attached(plan.unseen)
            return held[: (len(held) + 1) // 2]
        held = self._attached([*sorted(plan.unseen, key=_attached_bytes, reverse=True), *reversed(plan.older)])
        added = self.repairs[len(self.opening.repairs.get(self.model.origin, ())) :]
        return held[: max(sum(each.startswith(NO_ATTACHMENTS) for each in added), 1)]

    def _attached(self, lines: Iterable[Line]) -> list[Line]:
        return [x for x in lines if window.shown(x, self.trim.cuts.get(x.key), self.repairs).attachments]

    def _closed_turns(self) -> int:
        """How many of the turns just before this one did not finish: the refusal may go on from those."""
        earlier = self.turns[:-1]
        return next((index for index, turn in enumerate(reversed(earlier)) if not turn.is_closed), len(earlier))

    def _without_closed_turns(self) -> Iterator[dict[str, int]]:
        """First without what they were told, then without them, then without the answer before them."""
        if self.may_compact and (count := self._closed_turns()):
            earlier = self.turns[:-1]
            names = {turn.name for turn in earlier[-count:]}
            yield {x.key: STUB for x in self.lines() if x.turn in names and x.message.role != "assistant"}
            yield dict.fromkeys(names, GONE)
            if len(earlier) > count:
                yield dict.fromkeys([*names, earlier[-count - 1].name], GONE)

    async def _repair_size(self, request: Request, error: ProviderError) -> bool:
        if not self.may_compact:
            return self._drop_half()
        if tokens := refusals.stated_window(error, request):
            is_changed = await self._fit_stated(tokens)
        else:
            sizes = [*map(_attached_bytes, self._attached(self.lines()))]
            is_bulky = sum(sizes) > self.size()  # so the limit is more likely on bytes than on tokens
            is_changed = is_bulky and self._try(["attachments"], request, oldest_first=2 * sizes[-1] <= sum(sizes))
            is_changed = is_changed or await self._shrink(SHRINKING, learn=True)
        if is_changed:
            await self.record()
        return is_changed

    async def _fit_stated(self, tokens: int) -> bool:
        if len(self.run.windows) >= MAX_WINDOWS:
            self.run.windows.clear()
        self.run.windows[self.model.origin] = tokens
        self._learn(tokens)
        if self.is_hopeless(tokens):
            return False
        if self.size() <= self.room(tokens):  # the estimate was too low
            self.run.sample = Sample(self.size(), int(tokens * 1.05))
        if self._shrinks == 0 and await self.compact(self.room(tokens), KEEP):
            self._shrinks = 1
            return True
        return await self._shrink(SHRINKING, learn=False)

    def _drop_half(self) -> bool:
        """Without compaction, the oldest turns go from this run's requests alone."""
        if (earlier := len(self.turns) - 1) < 1 or self.is_aside:
            return False
        self.run.dropped_turns += (count := max(earlier // 2, 1))
        del self.turns[:count]
        self.exchange.emit("model.trimmed", {"count": count})
        return True

    async def repair_cut(self, request: Request, reply: Reply) -> bool:
        """Make room for a reply that met the end of the window. False if it met a cap, or no room can be made."""
        if not self.may_compact or self._shrinks > 2 or not self._met_window(request, reply):
            return False
        total = reply.usage.total_tokens
        self.run.sample, self._shrinks = Sample(self.size(), total - generated(reply.usage)), self._shrinks + 1
        if not await self.compact(self.room(total), KEEP):
            return False
        self._learn(total)
        await self.record()
        return True

    def _met_window(self, request: Request, reply: Reply) -> bool:
        """Servers do not say which limit cut a reply. But caps and windows are both round numbers."""
        written, total, config = generated(reply.usage), reply.usage.total_tokens, self.model.config
        bodies = getattr(config, "body", None) or {}, request.options.get("body") or {}
        if not total or any(written in body.values() for body in bodies) or written >= (self.cap or total):
            return False
        if total % 512 in (0, 511) or total == config.context_window:
            return written < total / 2
        return written < total / 8 and written % 50 != 0 and written % 64 != 0

    def _learn(self, tokens: int) -> None:
        self.trim = replace(self.trim, windows=self.trim.windows | {self.model.origin: tokens})

    async def _shrink(self, steps: list[tuple[float, float]], *, learn: bool) -> bool:
        """Compact for a window that is smaller than this request, by an unknown amount."""
        size, least = self.size(), self.least_size()
        if size - least < least / 4:  # little can be gained, so it is not worth several uploads
            self._shrinks = max(self._shrinks, len(steps) - 1)
        while self._shrinks < len(steps):
            part, keep = steps[self._shrinks]
            self._shrinks += 1
            if await self.compact(least + (size - least) * part, keep):
                if learn:
                    self._learn(int(window.tokens_in(size, self.run.sample)))
                return True
        return False


def _attached_bytes(line: Line) -> int:
    return sum(len(attachment.data) for attachment in line.message.attachments)


def _schemas(request: Request) -> list[object]:
    return [tool.parameters for tool in request.tools]
