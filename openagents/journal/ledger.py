"""Adds up what a run spends."""

from collections.abc import Iterable

from openagents.journal.records import Ask, Entry, Spent, Start, SubAgent, Void, parent_keys
from openagents.messages import Usage

ONE_CALL = Usage(tool_calls=1)
ONE_CALL_LESS = Usage(tool_calls=-1)


class Ledger:
    """The totals of a run and of each of its sub-agents. What a sub-agent spends, all the agents above it do."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.total = Usage()
        self._of_sub_agents: dict[str, Usage] = {}
        self._calls: set[str] = set()  # a call that starts again is still one call
        for entry in entries:
            self.read(entry)

    def of(self, agent_key: str) -> Usage:
        """The running total of the sub-agent with this key, or for an empty one of the run."""
        if not agent_key:
            return self.total
        return self._of_sub_agents.setdefault(agent_key, Usage())

    def add(self, key: str, usage: Usage) -> None:
        """Count what the effect or the agent with this key has spent."""
        self.total.add(usage)
        if self._of_sub_agents:
            for each in (key, *parent_keys(key)):
                if each in self._of_sub_agents:
                    self._of_sub_agents[each].add(usage)

    def read(self, entry: Entry) -> None:
        if isinstance(entry, Ask):
            self.add(entry.key, entry.paid)
        elif isinstance(entry, Spent):
            self.add(entry.ask_key, entry.usage)
        elif isinstance(entry, Start) and entry.key not in self._calls:
            self._calls.add(entry.key)
            self.add(entry.key, ONE_CALL)
        elif isinstance(entry, Void) and entry.start and entry.key in self._calls:
            self._calls.remove(entry.key)
            self.add(entry.key, ONE_CALL_LESS)
        elif isinstance(entry, SubAgent):
            self.of(entry.key)
