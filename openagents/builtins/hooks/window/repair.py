"""Repairs a request that a server refused, or whose reply the window cut. Every repair is a change to the trim.

A refusal may pass by itself, so an answer to a changed request does not prove that the change was needed. A change
that takes something from the model is therefore a guess. It is never journaled, and each turn begins without it.
The one guess that can be proven is a credible window: it is believed when the server states it in a second ask.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from openagents import Message, ProviderError, Reply
from openagents.builtins.hooks.window.fitting import MAX_KEEP, Fitter
from openagents.builtins.hooks.window.guesses import Guesses, Standby
from openagents.builtins.hooks.window.trim import (
    GONE,
    NO_ATTACHMENTS,
    NO_REASONING,
    STUB,
    KeyedMessage,
    Trim,
    shown,
    size_of,
)
from openagents.builtins.providers import forms
from openagents.builtins.providers.refusals import read_refusal

# For each refusal of size in one ask: the part of the refused size to aim below, and the part of that to keep.
SHRINKING = [(1.0, 0.6), (0.7, 0.4), (0.35, MAX_KEEP), (0.15, MAX_KEEP), (0.05, MAX_KEEP), (0.01, 0)]
GUESSED_SHRINKING = [(1.0, 0.6), (0.35, MAX_KEEP), (0.05, MAX_KEEP), (0.005, 0)]
# These take nothing from the conversation, so a server's word is enough.
HARMLESS = ("keys", "enums", "no tools", "roles", "reasoning")
FIRST_GUESSES = ("keys", "roles", "reasoning", "attachments")
LAST_GUESSES = ("keywords", "system role", "tool roles")  # a server that does not need them is the worse for them
MIN_GUESSED_SIZE = 2000
HUGE_INPUT_SIZE = 1_000_000
"""Bytes of a refused input from which on later turns show a note in its place, if no window is known."""


class Repairer:
    """Changes the trim of one ask's fitter. A method that says whether it changed anything returns False if not."""

    def __init__(self, fitter: Fitter, guesses: Guesses) -> None:
        self._fitter = fitter
        self._guesses = guesses
        self._shrinks = 0
        self._was_resent = False
        self._stated = 0  # a credible window that this ask was refused for
        self._too_many = 0  # the tokens of the latest request that it shrank
        self._made_for = 0  # as `Standby.window`
        self._unguessed = fitter.trim  # before this ask's own guesses
        self._announced = fitter.trim  # as observers know it
        self._uncut: Trim | None = None  # the guesses so far, before any of them took text away
        self._turn_cuts: Iterator[dict[str, int]] = iter(())
        self._is_last_resort = False

        standby = guesses.standby()
        if standby and standby.held_by == fitter.context.run_id:
            self._adopt(standby)
            self._announced = fitter.trim

    # After an answer

    async def accept(self, reply: Reply) -> None:
        """Keep what the answer proves, and set the other changes aside."""
        fitter = self._fitter
        suspected = self._guesses.suspected
        if made := [fix for fix in reply.fixes if fix not in fitter.repairs]:  # by the provider, on the server's word
            self._add_repairs(made)
            if not {*made}.issubset(HARMLESS):
                self._guessed(True)

        stated = 0 if self._shrinks else self._stated
        if stated and stated == suspected:
            if self._made_for != stated:
                fitter.trim = fitter.recorded
            fitter.learn_window(stated)
            fitter.is_guess = False
        if fitter.is_guess:
            # One refusal may be the only one, so the next ask goes whole. But that would confirm a stated window.
            is_held = bool(stated) or suspected is not None
            await self._set_aside(stated or self._too_many or suspected or 0, is_held=is_held)
        else:
            self._guesses.forget()
            await fitter.record()
        self._was_resent = False
        self._stated = 0
        self._too_many = 0

    async def _set_aside(self, suspected: int, *, is_held: bool) -> None:
        self._guesses.set_aside(suspected, self._made_for, is_held=is_held)
        await self._fitter.announce_cuts(self._announced)
        self._announced = self._fitter.trim

    async def repair_cut_reply(self, reply: Reply) -> bool:
        """Make room for a reply that met the end of the window, and not a cap."""
        fitter = self._fitter
        total = reply.usage.total_tokens
        if not fitter.may_compact or self._shrinks > 2 or not self._met_window(reply):
            return False
        self._shrinks += 1
        if not await fitter.compact(fitter.room(total)):
            return False
        if total != fitter.known_window():
            self._guessed(True)
        if fitter.is_guess and fitter.send.was_heard:  # the ask fails, and its resume needs the room
            await self._set_aside(self._guesses.suspected or 0, is_held=True)
        await fitter.record()
        return True

    def _met_window(self, reply: Reply) -> bool:
        """Servers do not say which limit cut a reply. But caps and windows are both round numbers."""
        fitter = self._fitter
        written = reply.usage.output_tokens
        total = reply.usage.total_tokens
        bodies = [getattr(fitter.send.llm, "body", None) or {}, fitter.sent.options.get("body") or {}]
        met_cap = any(written in body.values() for body in bodies) or written >= min(fitter.cap or total, total / 2)
        if met_cap or not total:
            return False
        if total == fitter.known_window():
            return True
        is_total_round = total % 512 in (0, 511) or total % 1000 in (0, 999)
        return is_total_round and written % 50 != 0 and written % 64 != 0

    # After a refusal

    async def repair(self, error: ProviderError) -> bool:
        """Change the trim so that the server may take the request. False if nothing is left to try."""
        fitter = self._fitter
        read_refusal(error, fitter.sent)  # a provider of the user's may have given only the words
        if fitter.send.was_heard or not error.is_refusal:
            return False
        if error.context_overflow:
            return fitter.may_compact and await self._repair_size(error)

        are_too_many = "too many attachments" in error.refused
        blamed = [*error.refused, "attachments"] if are_too_many else error.refused
        named = next((kind for kind in blamed if self._repairs_for(kind)), None)
        if named in HARMLESS:
            return self._try([named])
        if self._use_standby():
            return True
        if named:
            return self._guessed(self._try([named], oldest_first=are_too_many))

        blames_input = "attachments" in blamed and any(_has_media(each.message) for each in fitter.keyed()[-1:])
        if blames_input or "content" not in blamed:
            return False
        has_guess = any(self._repairs_for(kind) for kind in FIRST_GUESSES) or self._has_lasted()
        if not (has_guess or fitter.is_guess or self._is_worth_shrinking()):
            return False
        return self._resend() or self._guessed(await self._next_guess())

    async def give_up(self, error: ProviderError) -> None:
        """Take back what did not help. If the run's input can never be sent, later turns must not carry it."""
        fitter = self._fitter
        if not error.is_refusal:
            return
        fitter.trim = fitter.opening
        fitter.is_guess = False
        await fitter.record()
        if fitter.parts.is_apart or not (error.context_overflow or "content" in error.refused):
            return
        size = size_of([Message("user", fitter.context.input_text)])
        window = fitter.known_window()
        is_too_large = fitter.tokens_in(size) > window if window else size > HUGE_INPUT_SIZE
        if is_too_large:
            fitter.send.leave_out_input()

    def _adopt(self, standby: Standby) -> None:
        self._fitter.trim = standby.trim
        self._fitter.is_guess = True
        self._unguessed = standby.trim
        self._made_for = standby.window

    def _use_standby(self) -> bool:
        """Use the guesses that were answered last time."""
        fitter = self._fitter
        standby = self._guesses.standby()
        if fitter.is_guess or standby is None:
            return False
        before = fitter.messages(), fitter.repairs
        self._adopt(standby)
        return before != (fitter.messages(), fitter.repairs)

    def _resend(self) -> bool:
        """Whether to send the request once more as it is, before the first guess."""
        if self._fitter.is_guess or self._was_resent:
            return False
        self._was_resent = True
        return True

    def _guessed(self, is_changed: bool) -> bool:
        self._fitter.is_guess |= is_changed
        self._made_for = 0
        return is_changed

    # A refusal for size

    async def _repair_size(self, error: ProviderError) -> bool:
        fitter = self._fitter
        limit = error.token_limit
        if limit and not (self._shrinks or self._stated) and await self._is_credible(limit, error.per_minute):
            if fitter.is_hopeless(limit):
                return False
            if await self._fit_stated(limit):
                return True
        if self._use_standby():
            return True
        is_doubtful = (limit or fitter.send.llm.context_window) and self._guesses.suspected is None
        if is_doubtful and fitter.size() > fitter.least_size() and self._resend():
            return True
        sizes = [*map(_attached_bytes, self._with_attachments(fitter.keyed()))]
        is_bulky = not limit and sum(sizes) > fitter.size()  # so the limit is more likely on bytes than on tokens
        if is_bulky and self._try(["attachments"], oldest_first=2 * sizes[-1] <= sum(sizes)):
            return self._guessed(True)
        return self._guessed(await self._shrink(SHRINKING))

    async def _is_credible(self, limit: int, per_minute: bool) -> bool:
        """A window is not below the configured one, or a request that was answered. It explains why this was not."""
        fitter = self._fitter
        if limit < (fitter.send.llm.context_window or 0) and not per_minute:
            return False
        return fitter.size() > fitter.room(limit) and limit >= await fitter.send.largest_answered()

    async def _fit_stated(self, window: int) -> bool:
        fitter = self._fitter
        is_changed = self._use_standby()
        if fitter.size() > fitter.room(window):
            is_changed |= await fitter.compact(fitter.room(window), must_fit=True)
        if is_changed:
            self._stated = window
            if not fitter.is_guess:
                self._made_for = window
            fitter.is_guess = True
        return is_changed

    async def _shrink(self, steps: list[tuple[float, float]]) -> bool:
        """Compact for a window that is smaller than this request, by an unknown amount."""
        fitter = self._fitter
        size = fitter.size()
        least = fitter.least_size()
        suspected = self._guesses.suspected
        if suspected and not self._shrinks:  # start from what was too much last time
            size = min(size, max(int(fitter.size_for(suspected)), 2 * least))
        self._too_many = int(fitter.tokens_in(size))
        if size - least < least / 4:  # little can be gained, so it is not worth several uploads
            self._shrinks = max(self._shrinks, len(steps) - 1)
        while self._shrinks < len(steps):
            part, keep = steps[self._shrinks]
            self._shrinks += 1
            if await fitter.compact(least + (size - least) * part, keep):
                return True
        return False

    # A refusal that names no cause

    async def _next_guess(self) -> bool:
        """In order: `FIRST_GUESSES`, the turns that did not finish, a smaller request, and `LAST_GUESSES`.

        Guesses at the form add up. Each guess that takes something away is undone before the next kind.
        """
        fitter = self._fitter
        if self._uncut is None:
            if self._try(FIRST_GUESSES):
                return True
            self._uncut = fitter.trim
            self._turn_cuts = self._cuts_of_closed_turns()

        if not self._is_last_resort:
            if not self._shrinks:
                fitter.trim = self._without_guessed_attachments(self._uncut)
                if cuts := next(self._turn_cuts, None):
                    fitter.trim = replace(fitter.trim, cuts=fitter.trim.cuts | cuts, has_gap=True)
                    return True
            if (self._shrinks or self._is_worth_shrinking()) and await self._shrink(GUESSED_SHRINKING):
                return True
            fitter.trim = self._uncut
            self._is_last_resort = True
        return self._has_lasted() and self._try(LAST_GUESSES)

    def _without_guessed_attachments(self, trim: Trim) -> Trim:
        origin = self._fitter.send.origin
        earlier = self._unguessed.repairs.get(origin, [])
        kept = [x for x in trim.repairs.get(origin, []) if x in earlier or not x.startswith(NO_ATTACHMENTS)]
        return replace(trim, repairs=trim.repairs | {origin: kept})

    def _has_lasted(self) -> bool:
        """Whether the refusals may go on from before: the last turn did not finish, or the last ask needed a guess."""
        return self._guesses.suspected is not None or any(turn.is_closed for turn in self._fitter.parts.turns[-2:-1])

    def _is_worth_shrinking(self) -> bool:
        fitter = self._fitter
        if fitter.send.llm.context_window and not self._has_lasted():  # the request was made to fit it
            return False
        return fitter.may_compact and fitter.size() >= MIN_GUESSED_SIZE and fitter.size() > fitter.least_size()

    def _cuts_of_closed_turns(self) -> Iterator[dict[str, int]]:
        """Ever deeper cuts to the turns that did not finish."""
        earlier = self._fitter.parts.turns[:-1]
        closed = [index for index, turn in enumerate(earlier) if turn.is_closed]
        if not (closed and self._fitter.may_compact and self._has_lasted()):
            return
        start = closed[-1]
        while start - 1 in closed:
            start -= 1
        latest = [turn.name for turn in earlier[start : closed[-1] + 1]]

        told = [each for each in self._fitter.keyed() if each.turn in latest and each.message.role != "assistant"]
        yield {each.key: STUB for each in told}
        yield dict.fromkeys(latest, GONE)
        if start > 0:  # the answer before them may be the cause
            yield dict.fromkeys([*latest, earlier[start - 1].name], GONE)
        if closed[0] < start:
            yield {turn.name: GONE for index, turn in enumerate(earlier) if index in closed or index + 1 in closed}

    # Repairs other than cuts

    def _try(self, kinds: Sequence[str], *, oldest_first: bool = False) -> bool:
        """Make the first of these repairs that changes the request."""
        for kind in kinds:
            if repairs := self._repairs_for(kind, oldest_first):
                self._add_repairs(repairs)
                return True
        return False

    def _add_repairs(self, repairs: list[str]) -> None:
        fitter = self._fitter
        fitter.trim = replace(fitter.trim, repairs=fitter.trim.repairs | {fitter.send.origin: fitter.repairs + repairs})

    def _repairs_for(self, kind: str, oldest_first: bool = False) -> list[str]:
        fitter = self._fitter
        if kind == "attachments":
            return [NO_ATTACHMENTS + each.key for each in self._suspects(oldest_first)]
        if kind == "reasoning":  # a block is bound to all that precedes it, so every one goes
            pairs = zip(fitter.keyed(), fitter.messages(), strict=True)
            return [NO_REASONING + each.key for each, message in pairs if message.native or message.reasoning]
        return [kind] if forms.would_change(fitter.sent, fitter.fixes(), kind) else []

    def _suspects(self, oldest_first: bool) -> list[KeyedMessage]:
        """Whose attachments go next: the older half, or else the likeliest and then twice as many."""
        fitter = self._fitter
        planner = fitter.planner()
        latest = planner.unseen + planner.asked[1:]  # only the attachments of the run's input must stay
        if oldest_first:
            suspects = self._with_attachments(planner.older) or self._with_attachments(latest)
            return suspects[: (len(suspects) + 1) // 2]
        likeliest_first = [*sorted(latest, key=_attached_bytes, reverse=True), *reversed(planner.older)]
        guessed = fitter.repairs[len(self._unguessed.repairs.get(fitter.send.origin, ())) :]
        count = sum(repair.startswith(NO_ATTACHMENTS) for repair in guessed)
        return self._with_attachments(likeliest_first)[: max(count, 1)]

    def _with_attachments(self, messages: Iterable[KeyedMessage]) -> list[KeyedMessage]:
        fitter = self._fitter
        return [x for x in messages if _has_media(shown(x, fitter.trim.cuts.get(x.key), fitter.repairs))]


def _attached_bytes(keyed: KeyedMessage) -> int:
    return sum(len(attachment.data) for attachment in keyed.message.attachments if not attachment.is_text)


def _has_media(message: Message) -> bool:
    """A server is sent text files as text, so it cannot have refused them as attachments."""
    return not all(attachment.is_text for attachment in message.attachments)
