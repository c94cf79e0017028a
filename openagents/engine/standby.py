"""Keeps a conversation's guesses at hand, in this process alone, in case its server refuses it again.

To make them anew in every turn would cost refused requests, summaries and the server's cache.
"""

from dataclasses import dataclass, replace

from openagents.engine.run import AgentRun
from openagents.journal.records import Trim

MAX_CONVERSATIONS = 256


@dataclass
class Standby:
    """`trim` is the journaled `base` with the guesses that got an answer.

    Attributes:
        window: The stated window that it was made for, if it holds no other guess.
        held_by: The nonce of the run whose asks start from it. Any other must be refused first.
    """

    base: Trim
    trim: Trim
    window: int
    held_by: str


class Slot:
    """The place of one conversation's standby for one model. A rewind leaves it behind, as turns are renumbered."""

    def __init__(self, run: AgentRun, name: str) -> None:
        begin = run.begin
        is_sessions = bool(run.journal.session_id) and not run.key
        owner = (run.journal.session_id, begin.session_nonce, str(begin.dropped)) if is_sessions else begin.nonce
        self._key = owner, run.key, name, run.setup.limits.compaction
        self._all = run.agent.hosts[0]._standbys

    def get(self, base: Trim) -> Standby | None:
        standby: Standby | None = self._all.get(self._key)
        return standby if standby and _content(standby.base) == _content(base) else None

    def put(self, standby: Standby) -> None:
        self.clear()
        self._all[self._key] = standby
        if len(self._all) > MAX_CONVERSATIONS:
            self._all.popitem(last=False)

    def clear(self) -> None:
        self._all.pop(self._key, None)


def _content(trim: Trim) -> Trim:
    return replace(trim, at=0, position=0, resumed=False, turns=())
