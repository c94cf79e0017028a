"""Every effect goes through here: served from the journal if it is recorded, or else performed and recorded."""

import time
from binascii import b2a_base64
from collections.abc import Awaitable, Callable
from hashlib import blake2b
from typing import Any, NoReturn

import anyio
from anyio.lowlevel import checkpoint

from openagents.engine.failures import Pause, freeze, thaw
from openagents.engine.ledger import PATIENCE_S, Effect, Ledger, first, outcome_of
from openagents.records import encode_sorted

ALPHANUMERIC = bytes.maketrans(b"+/", b"xy")


def digest(text: str, length: int) -> str:
    """Letters and digits only, since Mistral takes nothing else in a call's id."""
    hashed = blake2b(text.encode(errors="surrogatepass"), digest_size=24).digest()
    return b2a_base64(hashed)[:length].translate(ALPHANUMERIC).decode()


class Scope:
    """The effects that one pattern, memory or tool call asks for."""

    def __init__(self, ledger: Ledger, key: str) -> None:
        self.ledger, self.key = ledger, key
        self._task = ledger.backend.get_current_task().id
        self.counts: dict[str, int] = {}
        self._failures: list[tuple[BaseException, str, Effect, dict[str, Any]]] = []
        self._active = 0
        self._idle: anyio.Event | None = None
        self.paused = False

    def check(self) -> None:
        if self.ledger.halted:
            raise self.ledger.halted
        if self.paused:
            raise Pause

    def carry_on(self) -> None:
        """Going on after a failure shows that it was survived, so only now is it journaled."""
        self.check()
        while self._failures:
            error, kind, effect, data = self._failures.pop()
            self.ledger.note(kind, effect, data)
            self.ledger.survived[effect.key] = error

    def claim(self, *wanted: tuple[str, Any]) -> list[Effect]:
        """Key each (label, arguments) by its parent, its hash and how often that has occurred."""
        self.carry_on()
        ledger, effects = self.ledger, []
        forked = ledger.backend.get_current_task().id != self._task
        for label, arguments in wanted:
            name = digest(label if arguments is None else encode_sorted([label, arguments]), 12)
            count = self.counts[name] = self.counts.get(name, -1) + 1
            key = f"{self.key}/{name}.{count}"
            ledger.claims += 1
            effects.append(Effect(key, label, forked, ledger.effects.get(key, {}), ledger.claims))
            if ledger.awaited.pop(key, None):
                ledger.advance()
        if ledger.awaited and not forked and (new := next((e for e in effects if not e.records), None)):
            # This task cannot reach its own recorded effects while it waits, so there is no need to.
            self.expect_nothing(f"asked for {new.label}", from_forks=False)
        return effects

    def expect_nothing(self, what: str, *, from_forks: bool) -> None:
        for key, records in self.ledger.awaited.items():
            if key.rpartition("/")[0] == self.key and (from_forks or not first(records).get("forked")):
                self.ledger.diverged(what, records)

    async def perform(
        self, effect: Effect, kind: str, live: Callable[[], Awaitable[dict[str, Any]]], *, reenter: bool = False
    ) -> dict[str, Any]:
        """The effect's outcome. With `reenter`, an unfinished one replays the effects inside it."""
        ledger = self.ledger
        if effect.records and (recorded := outcome_of(effect.records)):
            await ledger.serve(effect, recorded)
            if kind not in effect.records:
                raise ledger.survived.setdefault(effect.key, thaw(recorded))
            return recorded
        await ledger.backend.checkpoint_if_cancelled()
        if ledger.awaited and (not reenter or "cancelled" in effect.records):
            ledger.skip_inside(effect)
        if cancelled := effect.records.get("cancelled"):  # by the pattern itself, which should do so again
            await anyio.sleep(cancelled["ms"] / 1000 + PATIENCE_S)
        self._active += 1
        started, on_the_loops_clock = time.perf_counter(), ledger.backend.current_time()
        try:
            replays_inside = ledger.awaited and ledger.inside(effect)
            if ledger.effects and not replays_inside:
                await ledger.caught_up(effect)
            if ledger.halted:
                raise ledger.halted
            if kind != "ask" and ledger.state:
                ledger.state.mark()
            outcome = await live()
            if replays_inside:
                ledger.skip_inside(effect)
                await ledger.caught_up(effect)
        except Exception as error:
            ledger.survived = {key: old for key, old in ledger.survived.items() if old is not error}  # raised anew
            self._failures.append((error, "failure", effect, freeze(error)))
            raise
        except anyio.get_cancelled_exc_class() as error:
            waited = anyio.current_time() - on_the_loops_clock
            self._failures.append((error, "cancelled", effect, {"ms": waited * 1000}))
            raise
        else:
            if kind != "ask" and ledger.state and (change := ledger.state.commit()):
                outcome["state"] = change
            outcome["ms"] = since(started)
            ledger.note(kind, effect, outcome)
            await ledger.flush()
            if ledger.state.fault:
                ledger.halt(ledger.state.fault)
            return outcome
        finally:
            self._active -= 1
            if self._idle and not self._active:
                self._idle.set()

    async def pause(self) -> NoReturn:
        """Unwind for approval, once whatever else this scope has under way is done."""
        await checkpoint()
        while self._active:
            if self._idle is None or self._idle.is_set():
                self._idle = anyio.Event()
            await self._idle.wait()
        self.paused = True
        raise Pause


def since(started: float) -> float:
    return int((time.perf_counter() - started) * 1e6) / 1000
