"""Keeps a conversation's guesses at hand, in this process alone, in case its server refuses it again.

To make them anew in every turn would cost refused requests, summaries and the server's cache. The memo says only
that the last answer took a guess, and under what random key that is on standby. So a rewind leaves it behind.
"""

from dataclasses import dataclass
from secrets import token_hex

from openagents.builtins.hooks.window.fitting import Fitter
from openagents.builtins.hooks.window.trim import Trim

MAX_CONVERSATIONS = 256
"""Conversations whose repairs a process keeps at hand, for when their server refuses them again."""


@dataclass
class Standby:
    """`trim` is the journaled `base` with the guesses that got an answer.

    Attributes:
        window: The stated window that it was made for, if it holds no other guess.
        held_by: The id of the run whose asks start from it. Any other must be refused first.
    """

    base: Trim
    trim: Trim
    window: int
    held_by: str | None
    compaction: object


Standbys = dict[str, Standby]


class Guesses:
    """Those of one conversation, for one model."""

    def __init__(self, fitter: Fitter, standbys: Standbys) -> None:
        self._fitter = fitter
        self._standbys = standbys
        self._memo = fitter.send.memo
        self._name = f"{fitter.model} apart" if fitter.parts.is_apart else fitter.model

    def _noted(self) -> tuple[int | None, str]:
        tokens, key = self._memo.get("guesses", {}).get(self._name, (None, ""))
        return tokens, key

    @property
    def suspected(self) -> int | None:
        """None unless the last answer took a guess. Then the tokens that seemed too many, or 0."""
        return self._noted()[0]

    def standby(self) -> Standby | None:
        if self._fitter.parts.must_be_whole:  # a standby may hold cuts
            return None
        standby = self._standbys.get(self._noted()[1])
        if standby and standby.base == self._fitter.recorded and standby.compaction == self._fitter.send.compaction:
            return standby
        return None

    def set_aside(self, suspected: int, window: int, *, is_held: bool) -> None:
        """Put the fitter's trim on standby."""
        fitter = self._fitter
        key = self._noted()[1]
        earlier = self._standbys.pop(key, None)
        if earlier is None or earlier.trim != fitter.trim:
            key = token_hex(8)
        held_by = fitter.context.run_id if is_held else None
        self._standbys[key] = Standby(fitter.recorded, fitter.trim, window, held_by, fitter.send.compaction)
        for oldest in [*self._standbys][:-MAX_CONVERSATIONS]:
            self._standbys.pop(oldest, None)
        self._memo.setdefault("guesses", {})[self._name] = [suspected, key]

    def forget(self) -> None:
        suspected, key = self._noted()
        if suspected is None:
            return
        self._standbys.pop(key, None)
        del self._memo["guesses"][self._name]
        if not self._memo["guesses"]:
            del self._memo["guesses"]
