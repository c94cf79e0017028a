"""Repairs a request that a server refused. Every repair is a change to the run's `Trim`.

A refusal may pass by itself, so an answer to a changed request does not prove that the change was needed. A change
that takes something from the model is therefore a guess. It is never journaled, and each turn begins without it.
The one guess that can be proven is a credible window: it is believed when the server states it in a second ask.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from openagents.engine import refusals, reshaping, window
from openagents.engine.fitting import KEEP, Fitting, largest_answered, sampled, short_name
from openagents.engine.memory import ASIDE
from openagents.engine.models import generated
from openagents.engine.standby import Slot, Standby
from openagents.engine.window import GONE, NO_ATTACHMENTS, NO_REASONING, STUB, Line
from openagents.errors import ProviderError
from openagents.journal.records import Sample, Trim
from openagents.messages import Reply, Request

# For each refusal of size in one ask: the part of the refused size to aim below, and the part of that to keep.
SHRINKING = [(1.0, 0.6), (0.7, 0.4), (0.35, KEEP), (0.15, KEEP), (0.05, KEEP), (0.01, 0)]
GUESSED_SHRINKING = [(1.0, 0.6), (0.35, KEEP), (0.05, KEEP), (0.005, 0)]
HARMLESS = ("keys", "roles", "reasoning")  # these take nothing from the conversation, so a server's word is enough
GUESSES = ["keys", "roles", "reasoning", "attachments"]
LAST_GUESSES = ["keywords", "system role", "tool roles"]  # a server that does not need them is the worse for them
MIN_GUESSED_BYTES, HUGE_INPUT_BYTES = 2000, 1_000_000


class Repairing(Fitting):
    _shrinks = 0
    _was_resent = _is_last_resort = False
    _stated = 0  # a credible window that this ask was refused for
    _too_many = 0  # the tokens of the latest request that it shrank
    _made_for = 0  # as `Standby.window`
    _uncut: Trim | None = None  # the guesses so far, before any of them took text away
    _turn_cuts: Iterator[dict[str, int]]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._name = short_name(self.model) + ASIDE * self.is_aside
        self._slot = None if self.is_summary else Slot(self.run, self._name)
        self._given = self._announced = self.trim  # before this ask's own guesses, and as observers know it
        if (standby := self._standby()) and standby.held_by == self.run.begin.nonce:
            self._adopt(standby)
            self._announced = self.trim

    @property
    def _suspected(self) -> int | None:
        """None unless the last answer took a guess."""
        return self.run.sample.suspected.get(self._name) if self.run.sample and self._slot else None

    def _standby(self) -> Standby | None:
        return self._slot.get(self.recorded) if self._slot and not self.is_guess else None

    def _adopt(self, standby: Standby) -> None:
        self.trim = self._given = standby.trim
        self.is_guess = True
        self._made_for = standby.window

    def _fall_back(self) -> bool:
        """Use the guesses that were answered last time. False if that changes nothing."""
        before = self.messages(), self.repairs
        if standby := self._standby():
            self._adopt(standby)
        return before != (self.messages(), self.repairs)

    async def repair(self, request: Request, error: ProviderError) -> bool:
        """Change `trim` so that the server may take the request. False if nothing is left to try."""
        self.measure(request)
        if error.context_overflow:
            return self.may_compact and await self._repair_size(request, error)
        hinted = refusals.hinted(error)
        named = next((kind for kind in hinted if self._needed(kind, request)), None)
        if named in HARMLESS:
            return self._try(hinted, request)
        if self._fall_back():
            return True
        if named:
            return self._guessed(self._try(hinted, request, oldest_first=refusals.says(error, refusals.TOO_MANY)))
        if not refusals.invites_guesses(error) or ("attachments" in hinted and self.lines()[-1].message.attachments):
            return False
        has_guess = any(self._needed(kind, request) for kind in GUESSES) or self._has_lasted()
        if not (has_guess or self.is_guess or self._is_worth_shrinking()):
            return False
        return self._resend() or self._guessed(await self._guess(request))

    async def accept(self, request: Request, reply: Reply) -> None:
        """The server answered: keep what is proven, learn from its count, and undo any renaming of keys."""
        if "keys" in self.repairs:
            names = {plain: key for key, plain in reshaping.plain_names(request).items()}
            reply.tool_calls = [replace(x, params=reshaping.renamed(x.params, names)) for x in reply.tool_calls]
        self.run.sample = sampled(self.run.sample, self.model, request, reply, is_fitted=True)
        stated = 0 if self._shrinks else self._stated
        if stated and stated == self._suspected:
            if self._made_for != stated:
                self.trim = self.recorded
            self.learn_window(stated)
            self.is_guess = False
        if self.is_guess:
            # One refusal may be the only one, so the next ask goes whole. But that would confirm a stated window.
            is_held = bool(stated) or self._suspected is not None
            self._set_aside(stated or self._too_many or self._suspected or 0, is_held=is_held)
        else:
            self._suspect(None)
            await self.record()
        self._was_resent = False
        self._stated = self._too_many = 0

    def _set_aside(self, tokens: int, *, is_held: bool) -> None:
        self.announce_cuts(self._announced)
        self._announced = self.trim
        self._suspect(tokens)
        if self._slot:
            self._slot.put(Standby(self.recorded, self.trim, self._made_for, self.run.begin.nonce if is_held else ""))

    def _suspect(self, tokens: int | None) -> None:
        if self._slot is None:
            return
        sample = self.run.sample or Sample(0, 0)
        suspected = {name: each for name, each in sample.suspected.items() if name != self._name}
        if tokens is None:
            self._slot.clear()
        else:
            suspected[self._name] = tokens
        self.run.sample = replace(sample, suspected=suspected)

    async def give_up(self, error: ProviderError) -> None:
        """Take back what did not help. If the run's input can never be sent, later turns must not carry it."""
        if refusals.is_refusal(error):
            self.trim = self.opening
            self.is_guess = False
            await self.record()
            if self._is_input_too_large(error):
                self.run.input_fault = "size"

    def _is_input_too_large(self, error: ProviderError) -> bool:
        if self.run.key or self.is_aside or self.run.last_ask:
            return False
        if not (error.context_overflow or refusals.invites_guesses(error)):
            return False
        size = window.bytes_in(self.run.begin.message.text)
        if tokens := self.known_window():
            return window.tokens_in(size, self.run.sample) > tokens
        return size > HUGE_INPUT_BYTES

    def _resend(self) -> bool:
        """Whether to send the request once more as it is, before the first guess."""
        if self.is_guess or self._was_resent:
            return False
        self._was_resent = True
        return True

    def _guessed(self, is_changed: bool) -> bool:
        self.is_guess |= is_changed
        self._made_for = 0
        return is_changed

    async def _guess(self, request: Request) -> bool:
        """Guesses at the form add up. Each guess that takes something away is undone before the next kind."""
        if self._uncut is None:
            if self._try(GUESSES, request):
                return True
            self._uncut, self._turn_cuts = self.trim, self._without_closed_turns()
        if not self._is_last_resort:
            if not self._shrinks:
                self.trim = self._with_attachments(self._uncut)
                if cuts := next(self._turn_cuts, None):
                    self.trim = replace(self.trim, cuts=self.trim.cuts | cuts)
                    return True
            if (self._shrinks or self._is_worth_shrinking()) and await self._shrink(GUESSED_SHRINKING):
                return True
            self.trim, self._is_last_resort = self._uncut, True
        return self._has_lasted() and self._try(LAST_GUESSES, request)

    def _with_attachments(self, trim: Trim) -> Trim:
        """Without the guesses at attachments, which did not help."""
        origin = self.model.origin
        earlier = self._given.repairs.get(origin, [])
        kept = [x for x in trim.repairs.get(origin, []) if x in earlier or not x.startswith(NO_ATTACHMENTS)]
        return replace(trim, repairs=trim.repairs | {origin: kept})

    def _has_lasted(self) -> bool:
        """Whether the refusals may go on from before: the last turn did not finish, or the last ask needed a guess."""
        return self._suspected is not None or any(turn.is_closed for turn in self.turns[-2:-1])

    def _is_worth_shrinking(self) -> bool:
        if self.model.config.context_window and not self._has_lasted():  # the request was made to fit it
            return False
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
        plan = self.plan()
        plan.unseen += plan.asked[1:]  # only the attachments of the run's input must stay
        if oldest_first:
            held = self._attached(plan.older) or self._attached(plan.unseen)
            return held[: (len(held) + 1) // 2]
        held = self._attached([*sorted(plan.unseen, key=_attached_bytes, reverse=True), *reversed(plan.older)])
        added = self.repairs[len(self._given.repairs.get(self.model.origin, ())) :]
        return held[: max(sum(each.startswith(NO_ATTACHMENTS) for each in added), 1)]

    def _attached(self, lines: Iterable[Line]) -> list[Line]:
        return [x for x in lines if window.shown(x, self.trim.cuts.get(x.key), self.repairs).attachments]

    def _without_closed_turns(self) -> Iterator[dict[str, int]]:
        """The latest turns that did not finish: without what they were told, then without them, then also without
        the answer before them. Last, without any such turn or answer.
        """
        earlier = self.turns[:-1]
        closed = [index for index, turn in enumerate(earlier) if turn.is_closed]
        if not (closed and self.may_compact and self._has_lasted()):
            return
        start = closed[-1]
        while start - 1 in closed:
            start -= 1
        names = [turn.name for turn in earlier[start : closed[-1] + 1]]
        yield {x.key: STUB for x in self.lines() if x.turn in names and x.message.role != "assistant"}
        yield dict.fromkeys(names, GONE)
        if start > 0:
            yield dict.fromkeys([*names, earlier[start - 1].name], GONE)
        if closed[0] < start:
            yield {turn.name: GONE for index, turn in enumerate(earlier) if index in closed or index + 1 in closed}

    async def _repair_size(self, request: Request, error: ProviderError) -> bool:
        tokens = refusals.stated_window(error, request)
        if tokens and not (self._shrinks or self._stated) and await self._is_credible(tokens, error):
            if self.is_hopeless(tokens):
                return False
            if await self._make_room_in(tokens):
                return True
        if self._fall_back():
            return True
        is_doubtful = (tokens or self.model.config.context_window) and self._suspected is None
        if is_doubtful and self.size() > self.least_size() and self._resend():
            return True
        sizes = [*map(_attached_bytes, self._attached(self.lines()))]
        is_bulky = not tokens and sum(sizes) > self.size()  # so the limit is more likely on bytes than on tokens
        if is_bulky and self._try(["attachments"], request, oldest_first=2 * sizes[-1] <= sum(sizes)):
            return self._guessed(True)
        return self._guessed(await self._shrink(SHRINKING))

    async def _is_credible(self, tokens: int, error: ProviderError) -> bool:
        """A window is not below the configured one, or a request that was answered. It explains why this was not."""
        if tokens < (self.model.config.context_window or 0) and not refusals.says(error, refusals.TOKEN_RATE):
            return False
        return self.size() > self.room(tokens) and tokens >= await largest_answered(self.run, self.model)

    async def _make_room_in(self, tokens: int) -> bool:
        """Fit a stated window. False if that changes nothing."""
        is_changed = self._fall_back()
        if self.size() > self.room(tokens):
            is_changed |= await self.compact(self.room(tokens), KEEP)
        if is_changed:
            self._stated = tokens
            if not self.is_guess:
                self._made_for = tokens
            self.is_guess = True
        return is_changed

    async def repair_cut(self, request: Request, reply: Reply) -> bool:
        """Make room for a reply that met the end of the window. False if it met a cap, or no room can be made."""
        total = reply.usage.total_tokens
        if not self.may_compact or self._shrinks > 2 or not self._met_window(request, reply):
            return False
        self._shrinks += 1
        if not await self.compact(self.room(total), KEEP):
            return False
        if total != self.known_window():
            self._guessed(True)
        if self.is_guess and self.exchange.speech.said:  # the ask fails, and its resume needs the room
            self._set_aside(self._suspected or 0, is_held=True)
        await self.record()
        return True

    def _met_window(self, request: Request, reply: Reply) -> bool:
        """Servers do not say which limit cut a reply. But caps and windows are both round numbers."""
        written, total, config = generated(reply.usage), reply.usage.total_tokens, self.model.config
        bodies = getattr(config, "body", None) or {}, request.options.get("body") or {}
        if (
            not total
            or any(written in body.values() for body in bodies)
            or written >= min(self.cap or total, total / 2)
        ):
            return False
        if total == self.known_window():
            return True
        is_total_round = total % 512 in (0, 511) or total % 1000 in (0, 999)
        return is_total_round and written % 50 != 0 and written % 64 != 0

    async def _shrink(self, steps: list[tuple[float, float]]) -> bool:
        """Compact for a window that is smaller than this request, by an unknown amount."""
        size, least = self.size(), self.least_size()
        if self._suspected and not self._shrinks:  # start from what was too much last time
            size = min(size, max(int(window.size_for(self._suspected, self.run.sample)), 2 * least))
        self._too_many = int(window.tokens_in(size, self.run.sample))
        if size - least < least / 4:  # little can be gained, so it is not worth several uploads
            self._shrinks = max(self._shrinks, len(steps) - 1)
        while self._shrinks < len(steps):
            part, keep = steps[self._shrinks]
            self._shrinks += 1
            if await self.compact(least + (size - least) * part, keep):
                return True
        return False


def _attached_bytes(line: Line) -> int:
    return sum(len(attachment.data) for attachment in line.message.attachments)


def _schemas(request: Request) -> list[object]:
    return [tool.parameters for tool in request.tools]
