"""Tells subscribers and a job's listener of a run as it goes on."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from openagents.concurrency.bus import EventBus
from openagents.events import Event, EventData, EventName
from openagents.journal.failures import as_stop
from openagents.journal.feed import RecordedEvent
from openagents.journal.narrator import Narrated, Narrator
from openagents.journal.reader import RunLog
from openagents.journal.records import Amendment, Begin, Entry
from openagents.messages import unsaid
from openagents.protocols import Job

NO_SUBSCRIBERS = EventBus(1)
NOTHING_AROUND = nullcontext()
STREAMED: tuple[EventName, ...] = ("model.delta", "output.partial", "agent.delta")


class Announcer:
    """A `Journal` has it announce each record once that is stored. Only what has no record is given to `emit`.

    While nobody observes it reads nothing, and it catches up if somebody begins to.
    The listener of a started run is a `Feed`, which is also told each event's place in the journal.
    """

    def __init__(self, bus: EventBus = NO_SUBSCRIBERS) -> None:
        if bus.dormant:
            bus.wake()
        self.marks: dict[str, str] | None = None  # what subscribers made of this attempt, until a record takes them
        self._bus = bus
        self._listener: Callable[[Event], None] | None = None
        self._is_for_feed = False
        self._session_id: str | None = None
        self._run_id = ""
        self._narrator: Narrator | None = None
        self._entries: Sequence[Entry] = ()
        # Counts of those entries: from earlier attempts, stored, announced or passed over, and read by the narrator.
        self._earlier = 0
        self._stored = 0
        self._announced = 0
        self._read = 0
        self._is_held = False
        self._is_in_attempt = False
        self._of_last_turn: Narrated = []
        self._heard: dict[str, list[str]] = {}  # by span, the pieces of a reply that has no record yet
        self._call_starts: dict[str, Event] = {}
        # What was emitted while a record waited to be stored, each with the count of the entries before it.
        self._held_back: list[tuple[int, EventName, EventData, str]] | None = None
        self._held_until = 0  # the count of entries up to that record

    @property
    def is_observed(self) -> bool:
        return bool(self._listener or self._bus.subscriptions)

    @property
    def wants_text(self) -> bool:
        """Whether anybody wants what some request or other may stream."""
        return bool(self._listener) or any(map(self._bus.wants, STREAMED))

    def wants(self, name: EventName) -> bool:
        return bool(self._listener) or self._bus.wants(name)

    # For whoever writes or reads the records.

    def turn_to(self, session_id: str | None, run_id: str, entries: Sequence[Entry], *, holds: bool) -> None:
        """`entries` are the run's so far, and are added to later. It `holds` those until `begin_attempt`."""
        if run_id != self._run_id or not self._entries:
            if self._announced < len(self._entries) and self.is_observed:  # they are stored with the next turn's
                self._of_last_turn += self._narrate(len(self._entries))
            self._narrator = None
            self._is_in_attempt = False
            self._earlier = len(entries)
            self._stored = len(entries)
            self._announced = len(entries)
            self._read = 0
        self._run_id = run_id
        self._entries = entries
        self._is_held = holds
        self.name_session(session_id)

    def name_session(self, session_id: str | None) -> None:
        self._session_id = session_id
        if self._narrator:
            self._narrator.session_id = session_id

    def hold_back(self) -> None:
        """Until the next `announce`, so that nothing is told ahead of a record that is not stored yet."""
        self._held_back = []
        self._held_until = len(self._entries)

    def announce(self, stored: int) -> None:
        """This many of the run's entries are stored. It is negative while some of the turn before are not."""
        if (held_back := self._held_back) is not None:
            self._held_back = None
            if stored >= self._held_until:  # or the store has refused the record
                for count, name, data, key in held_back:
                    self.announce(min(count, stored))
                    self.emit(name, data, key)
        if self._of_last_turn and stored >= 0:
            self._deliver(self._of_last_turn)
            self._of_last_turn = []
        self._stored = stored
        if self._is_held or stored <= self._announced:
            return
        if self._listener or self._bus.subscriptions:
            self._deliver(self._narrate(stored))
        else:
            self._announced = stored

    def finish(self, error: BaseException | None) -> None:
        """An attempt that failed is told of even if that could not be recorded. Followers hear only what was."""
        if not (error and self._is_in_attempt and self.is_observed) or self._caught_up().has_ended:
            return
        if self._is_for_feed:
            self._listener = None
        narrator = self._caught_up()
        for entry in self._entries[self._announced :]:
            narrator.ledger.read(entry)
        stop = as_stop(error)
        stop.at = time.time()
        self._deliver(narrator.read(stop))

    # For the run.

    def join_attempt(self, job: Job) -> None:
        """From now on, the job's listener is told too."""
        self._listener = job.listener
        self._is_for_feed = job.detached
        self._is_held = False
        self._is_in_attempt = True

    def begin_attempt(self, job: Job) -> None:
        """Nothing is told of an attempt before this, since until now it may yet be refused."""
        self.join_attempt(job)
        if self._bus.markers:
            self._mark(job)
        if self._earlier and self.is_observed:
            narrator = self._caught_up()
            narrator.metadata = {**narrator.metadata, **job.metadata}
            self._deliver(narrator.resume(time.time()))
        self.announce(self._stored)

    def emit(self, name: EventName, data: EventData, key: str) -> Event | None:
        """An event that no record stands for, of the effect or the agent with this key."""
        if not (self._listener or self._bus.subscriptions):
            return None
        if self._held_back is not None:
            self._held_back.append((len(self._entries), name, data, key))
            return None
        event = self._caught_up().event(name, data, key)
        if name == "model.delta":
            self._heard.setdefault(event.span_id, []).append(data["text"])
        elif name == "model.restarted":
            self._heard.pop(event.span_id, None)
        self._publish(event)
        if self._listener:
            self._listener(event)
        return event

    def emit_for_sub_agent(self, name: EventName, data: EventData, key: str) -> None:
        if self.is_observed:
            self.emit(name, data | self._caught_up().call_around(key), key)

    def answer(self, text: str, output: Any) -> None:
        """Say the rest of the answer, which need not wait for memories to be written. `output` is its typed form."""
        if not self.is_observed:
            return
        narrator = self._caught_up()
        narrator.output_of = lambda _: output
        # Only a follower has heard the earlier attempts.
        is_said_earlier = bool(narrator.said) and not narrator.said_in_this_attempt
        if rest := unsaid(text, "" if is_said_earlier else narrator.said):
            event = narrator.event("model.delta", {"text": rest}, "")
            self._publish(event)
            if self._listener and not (self._is_for_feed and is_said_earlier):
                self._listener(event)

    def pause(self) -> None:
        if self.is_observed:
            self._deliver(self._caught_up().pause())

    def around(self, event: Event | None) -> AbstractContextManager[None]:
        """Let subscribers enclose the request or the call that this event began."""
        return self._bus.around(event) if event and self._bus.surrounders else NOTHING_AROUND

    def around_call(self, call_id: str) -> AbstractContextManager[None]:
        return self.around(self._call_starts.pop(call_id, None)) if self._call_starts else NOTHING_AROUND

    # For what is done to a session from outside.

    def announce_amendment(self, amendment: Amendment, session_id: str, metadata: Mapping[str, str]) -> None:
        """One that was made between attempts belongs to no run."""
        if told := amendment.event():
            name, data = told
            self._publish(Event(name, session_id, "", data, metadata=metadata))

    def repeat_answer(self, job: Job, log: RunLog, output: Any) -> None:
        """For a job whose run had completed already. Subscribers were told then, and followers read the journal."""
        if job.listener is None or job.detached or log.end is None:
            return
        narrator = Narrator(log.begin, job.session_id, log.run_id)
        narrator.output_of = lambda _: output
        ending = [event for entry in log.entries for _, event in narrator.read(entry)][-1:]
        if log.end.messages and (text := log.end.messages[-1].text):
            ending.insert(0, narrator.event("model.delta", {"text": text}, ""))
        for event in ending:
            event.sequence = self._bus.next_sequence()
            job.listener(event)

    def _mark(self, job: Job) -> None:
        event = self._caught_up().event("run.started", {"resumed": bool(self._earlier)}, "")
        event.time = time.time()
        event.metadata = {**event.metadata, **job.metadata}
        earlier = next((entry.marks for entry in reversed(self._entries) if entry.marks), {})
        self.marks = self._bus.mark(event, earlier)

    def _caught_up(self) -> Narrator:
        """The narrator, once it has read in silence whatever was passed over."""
        if self._narrator is None:
            begin = self._entries[0]
            assert isinstance(begin, Begin)
            self._narrator = Narrator(begin, self._session_id, self._run_id)
        while self._read < self._announced:
            self._narrator.read(self._entries[self._read])
            self._read += 1
            if self._read == self._earlier:
                self._narrator.pause()
        return self._narrator

    def _narrate(self, count: int) -> Narrated:
        narrated: Narrated = []
        if isinstance(self._entries[0], Begin):  # or the turn is a rewind's
            narrator = self._caught_up()
            for entry in self._entries[self._announced : count]:
                narrated += narrator.read(entry)
            self._read = count
        self._announced = count
        return narrated

    def _deliver(self, narrated: Narrated) -> None:
        for place, event in narrated:
            is_news = event.name != "model.delta" or self._is_unheard(event)
            if is_news:
                self._publish(event)
            if self._bus.surrounders and event.name == "tool.started":
                self._call_starts[event.data["call_id"]] = event
            if self._listener and self._is_for_feed:
                self._listener(RecordedEvent.at(place, event))
            elif self._listener and is_news:
                self._listener(event)

    def _is_unheard(self, recorded: Event) -> bool:
        """Whether a reply was held back until its record. The rest of the answer is never: `answer` has said it."""
        if recorded.parent_span_id is None:
            return False
        heard = "".join(self._heard.pop(recorded.span_id, ()))
        return heard != recorded.data["text"] and not heard.strip()

    def _publish(self, event: Event) -> None:
        event.sequence = self._bus.next_sequence()
        event.time = time.time()
        if self._bus.subscriptions:
            self._bus.publish(event)
