"""The part of the reader that gives a run's events."""

from collections.abc import Iterator
from dataclasses import replace

from openagents.events import Event, EventData
from openagents.journal.reader import RunLog, parent_keys
from openagents.journal.records import (
    Amendment,
    Announcement,
    Answer,
    Ask,
    Begin,
    Closing,
    Decision,
    End,
    Entry,
    Finish,
    Handoff,
    Pending,
    Reconciled,
    Result,
    Snapshot,
    Spent,
    Start,
    Stop,
    SubAgent,
    Void,
)
from openagents.messages import Usage, unsaid


def events(log: RunLog, session_id: str | None) -> Iterator[tuple[int, Event]]:
    """The events that the journal holds, each with the position of its record.

    More records only add to them, except that a `run.paused` at the very end may move on.
    """
    narrator = Narrator(log.begin, session_id, log.run_id)
    for entry in log.entries:
        yield from narrator.read(entry)
    yield from narrator.pause()


def closing(log: RunLog, end: End, session_id: str | None) -> list[Event]:
    """What a follower is told when this unfinished run is closed. It knows already if the run has paused."""
    narrator = Narrator(log.begin, session_id, log.run_id, for_follower=True)
    for entry in log.entries:
        list(narrator.read(entry))
    return [event for _, event in narrator.read(end) if event.name != "run.paused"]


class Narrator:
    """Makes events of entries in one pass, and never looks ahead. `agents` and `usage` are by an agent's key.

    A follower hears every attempt, so it gets the answer once, and each reply's text before its completion.
    """

    def __init__(self, begin: Begin, session_id: str | None, run_id: str, *, for_follower: bool = False) -> None:
        self.for_follower = for_follower
        self.begin, self.ids = begin, (session_id, run_id)
        self.latest: Entry = begin
        self.agents, self.usage = {"": begin.agent_id}, {"": Usage()}
        self.started: set[str] = set()
        self.waiting: dict[str, Pending] = {}
        self.streamed = ""
        self.is_closing = False
        self.heard: set[str] = set()

    def read(self, entry: Entry) -> Iterator[tuple[int, Event]]:
        if isinstance(entry, Reconciled):
            yield entry.position, self._event("", entry.event())[1]
        if isinstance(entry, Snapshot | Amendment) and not entry.resumed:
            return  # these tell of nothing, and must not move a pause that has been told of
        is_closing = isinstance(entry, Closing) or (isinstance(entry, End) and entry.status == "closed")
        is_closing = is_closing and not self.is_closing
        self.is_closing |= is_closing
        if entry.resumed or is_closing:
            yield from self.pause()
            self.streamed = self.streamed if self.for_follower else ""
        had_stopped, self.latest = isinstance(self.latest, Stop), entry
        if is_closing and self.for_follower and not had_stopped:
            yield self._event("", ("run.cancelled", {"error": "closed", "error_type": "RunClosed", **self._totals("")}))
        key = entry.ask_key if isinstance(entry, Spent) else getattr(entry, "key", "")
        self._note(entry, key)
        for span, announcement in self._announcements(entry, key):
            yield self._event(span, announcement)
        if isinstance(entry, Handoff):
            self.agents[entry.owner], self.streamed = entry.agent_id, self.streamed if entry.owner else ""

    def pause(self) -> Iterator[tuple[int, Event]]:
        """A pause has no record: it is an attempt that ends with calls undecided, and with no other ending."""
        if self.waiting and not isinstance(self.latest, Stop | End):
            calls = [each.shown() for each in sorted(self.waiting.values(), key=lambda pending: pending.order)]
            yield self._event("", ("run.paused", {"calls": calls, **self._totals("")}))

    def _note(self, entry: Entry, key: str) -> None:
        match entry:
            case SubAgent():
                self.agents[key] = entry.agent_id
                self.usage.setdefault(key, Usage())
            case Ask():
                self._spend(key, entry.own_usage or entry.reply.usage)
            case Spent():
                self._spend(key, entry.usage)
            case Start() if key not in self.started:
                self.started.add(key)
                self._spend(key, Usage(tool_calls=1))
            case Void(start=True) if key in self.started:
                self.started.remove(key)
                self._spend(key, Usage(tool_calls=-1))
            case Pending():
                self.waiting[entry.call.id] = entry
            case Closing():
                self.waiting.clear()
            case Decision():
                self.waiting.pop(entry.call_id, None)
            case Result():
                self.waiting.pop(entry.call.id, None)

    def _spend(self, key: str, usage: Usage) -> None:
        for above in self.usage.keys() & {*parent_keys(key), ""}:
            self.usage[above].add(usage)

    def _totals(self, key: str) -> EventData:
        ms = self.latest.ms if key and isinstance(self.latest, Finish) else (self.latest.at - self.begin.at) * 1000
        return {"usage": replace(self.usage.get(key, Usage())), "duration_ms": ms}

    def _announcements(self, entry: Entry, key: str) -> Iterator[tuple[str, Announcement]]:
        if entry is self.begin or entry.resumed:
            yield "", ("run.started", {"input": self.begin.message.text, "resumed": entry.resumed})
        if self.for_follower and isinstance(entry, Ask) and entry.spoken:
            if key in self.heard:  # it was cut, and has been asked for again
                yield key, ("model.restarted", {})
            self.heard.update([key] if entry.reply.text else ())
            yield key, ("model.delta", {"text": entry.reply.text})  # even if empty, since it replaces what was heard
        if own := entry.event():
            yield entry.owner if isinstance(entry, Handoff) else key, own
        match entry:
            case Ask(spoken=True):
                self.streamed = "" if entry.reply.tool_calls else entry.reply.text
                if entry.reply.text and not self.for_follower:
                    yield key, ("model.delta", {"text": entry.reply.text})
            case SubAgent():
                yield key, ("run.started", {"input": entry.input, "resumed": False})
            case Answer():
                yield key, ("run.completed", {"output": None if entry.private else entry.output, **self._totals(key)})
            case End(status="completed"):
                if entry.messages and (rest := unsaid(entry.messages[-1].text, self.streamed)):
                    yield "", ("model.delta", {"text": rest})
                yield "", ("run.completed", {"output": entry.output, **self._totals(""), "usage": entry.usage})
            case Stop():
                why: EventData = {"error": entry.error, "error_type": entry.error_type, **self._totals("")}
                yield "", ("run.cancelled" if entry.cancelled else "run.failed", why)

    def _event(self, span: str, announcement: Announcement) -> tuple[int, Event]:
        (name, data), nonce, above = announcement, self.begin.nonce, [*parent_keys(span), ""]
        agent_id = next(self.agents[each] for each in (span, *above) if each in self.agents)
        parent = nonce + next(each for each in above if each in self.agents or each in self.started) if span else None
        return self.latest.position, Event(
            name, *self.ids, data, 0, self.latest.at, agent_id, nonce + span, parent, self.begin.metadata or {}
        )
