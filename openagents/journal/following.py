"""Follows a run's journal from any process, and gives its events with cursors."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from zlib import crc32

import anyio

from openagents.concurrency.threads import call_store, loop_caller
from openagents.errors import ConfigError, SessionError
from openagents.events import Event
from openagents.journal.narrator import Narrator
from openagents.journal.reader import KINDS, parse
from openagents.journal.records import Amendment, Begin, End, Entry
from openagents.journal.store import SessionStore, StoreWrapper
from openagents.records import Record

POLL_S, WATCHED_POLL_S = 0.1, 60  # a store that can be watched is asked only in case it lost its connection
JOURNALED = (
    "run.",
    "approval.",
    "model.completed",
    "tool.started",
    "tool.completed",
    "tool.failed",
    "tool.reconciled",
    "undo.",
)
ENDS_OF_REPLY = ("model.completed", "model.failed", "model.restarted")


def no_such_run(session_id: str, run_id: str) -> SessionError:
    return SessionError(f"Session {session_id!r} has no run {run_id!r}. Was it deleted?")


class Feed:
    """The live events of a run that this process executes. `said` is the reply so far, for a follower who is late."""

    def __init__(self) -> None:
        self.is_over = False
        self.followers: set[Follower] = set()
        self.tails: set[Tail] = set()
        self.said: tuple[Event, list[str]] | None = None
        self._chars, self._completed = 0, ""

    def put(self, event: Event) -> None:
        offset = 0
        if event.name == "model.delta" and event.parent_span_id:  # the rest of a final answer has no parent
            if event.span_id == self._completed or (self.said and self.said[0].span_id != event.span_id):
                return  # a reply that was held back, or a second one at once, reaches followers from the journal
            if self.said is None:
                self.said, self._chars = (event, []), 0
            self.said[1].append(event.data["text"])
            offset, self._chars = self._chars, self._chars + len(event.data["text"])
        elif event.name in ("model.started", *ENDS_OF_REPLY):
            self._completed = event.span_id if event.name == "model.completed" else ""
            self.said = None if self.said and self.said[0].span_id == event.span_id else self.said
        for follower in self.followers.copy():
            follower.receive(event, offset)

    def end(self) -> None:
        self.is_over, self.said = True, None
        for tail in self.tails.copy():
            tail.wake()


class Tail:
    """A run's entries as they are written. It is `settled` once the run has ended, or no process holds it.

    With `skips_past`, it begins at the run's latest entry. With a `nonce`, it follows no other run of that id.
    """

    def __init__(
        self,
        store: SessionStore,
        session_id: str,
        run_id: str,
        feed: Feed | None = None,
        *,
        skips_past: bool = False,
        nonce: str | None = None,
    ) -> None:
        self.store = StoreWrapper(store)
        self.session_id = session_id
        self.run_id = run_id
        self.feed = feed
        self._skips_past, self._nonce = skips_past, nonce
        self._newest: Record | None = None
        self.last: Entry | None = None
        self.is_settled = False
        self._changed, self._call_soon = anyio.Event(), loop_caller()
        self._unwatch: Callable[[], None] | None = None

    def __enter__(self) -> "Tail":
        self._unwatch = self.store.watch(self.session_id, self.wake)
        if self.feed:
            self.feed.tails.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        if self.feed:
            self.feed.tails.discard(self)
        if self._unwatch:
            self._unwatch()

    def wake(self) -> None:
        self._call_soon(lambda: self._changed.set())

    async def wait(self) -> None:
        with anyio.move_on_after(WATCHED_POLL_S if self._unwatch else POLL_S):
            await self._changed.wait()
        self._changed = anyio.Event()

    async def settle(self) -> None:
        await self.read()
        while not self.is_settled:
            await self.wait()
            await self.read()

    async def read(self) -> list[Entry]:
        await anyio.lowlevel.checkpoint_if_cancelled()  # not after the read, whose entries would be lost
        return await call_store(self.store, self._read)

    def _read(self) -> list[Entry]:
        # The lease is looked at first: whoever has let go has written all that it will.
        is_held = bool(self.feed and not self.feed.is_over) or self.store.is_held(self.session_id)
        if self._newest:
            # The newest is read again, to show that the session has not been deleted and begun anew.
            later = self.store.read_after(self.session_id, self._newest.position - 1)
            again = [record for record in later if record.run_id == self.run_id]
            is_same_run, records = again[:1] == [self._newest], again[1:]
        else:
            records = self._first_records()
            is_same_run = bool(records) and self._has_nonce(records[0])
        if not is_same_run:
            raise no_such_run(self.session_id, self.run_id)
        entries = [parse(record, Entry) for record in records]
        if records:
            self._newest = records[-1]
            self.last = next((entry for entry in reversed(entries) if not isinstance(entry, Amendment)), self.last)
        self.is_settled = isinstance(self.last, End) or not is_held
        return entries

    def _has_nonce(self, first: Record) -> bool:
        if self._nonce is None:
            return True
        begins = (
            [first]
            if first.kind == Begin.kind
            else self.store.read(self.session_id, run_id=self.run_id, kind=Begin.kind)
        )
        return any(parse(record, Begin).nonce == self._nonce for record in begins)

    def _first_records(self) -> list[Record]:
        if not self._skips_past:
            return self.store.read(self.session_id, run_id=self.run_id)
        if (last := self.store.last(self.session_id)) and last.run_id == self.run_id:
            is_amendment = issubclass(KINDS.get(last.kind, Entry), Amendment)
            return self.store.read(self.session_id, run_id=self.run_id) if is_amendment else [last]
        return self.store.read(self.session_id, run_id=self.run_id, kind=End.kind)


@dataclass
class Cursor:
    """Past `count` events of the record at `position`, and then `chars` of the next reply, whose checksum is `crc`.

    `session` is a checksum of the session's id, since a position means nothing in another journal.
    """

    session: int
    position: int = -1
    count: int = 0
    chars: int = 0
    crc: int = 0

    @classmethod
    def parse(cls, text: str | None, session_id: str) -> "Cursor":
        session = _checksum(session_id)
        if text and not (isinstance(text, str) and re.fullmatch(rf"{session}\.-?\d{{1,18}}(\.\d{{1,18}}){{3}}", text)):
            raise ConfigError(
                f"{text!r:.100} is no cursor of session {session_id!r:.200}. "
                "Give one of its events' own, or none to start from the beginning."
            )
        return cls(*map(int, text.split("."))) if text else cls(session)

    def __str__(self) -> str:
        return f"{self.session}.{self.position}.{self.count}.{self.chars}.{self.crc}"


def _checksum(text: str, start: int = 0) -> int:
    return crc32(text.encode(errors="surrogatepass"), start)


class Follower:
    """What the journal holds is always taken from it, so a cursor means the same in every process.

    A feed adds the events that are live only, and lets text arrive before its reply is recorded.
    """

    def __init__(self, tail: Tail, after: str | None) -> None:
        self._tail, self._cursor = tail, Cursor.parse(after, tail.session_id)
        self._narrator: Narrator | None = None
        self._place = (-1, 0)
        self._recorded_replies: set[str] = set()
        self._live: deque[tuple[Event, int]] = deque()
        self._ready: deque[Event] = deque()
        self._is_over = False

    def __enter__(self) -> "Follower":
        self._tail.__enter__()
        if feed := self._tail.feed:
            feed.followers.add(self)
            if said := feed.said:
                self._live.appendleft((replace(said[0], data={"text": "".join(said[1])}), 0))
        return self

    def __exit__(self, *_: object) -> None:
        self._tail.__exit__()
        if feed := self._tail.feed:
            feed.followers.discard(self)

    def receive(self, event: Event, offset: int) -> None:
        self._live.append((event, offset))
        if len(self._live) == 1:
            self._tail.wake()

    def __aiter__(self) -> "Follower":
        return self

    async def __anext__(self) -> Event:
        while not self._ready:
            if self._is_over:
                raise StopAsyncIteration
            if self._narrator and not self._live:
                await self._tail.wait()
            if self._narrator and self._live and not self._live[0][0].name.startswith(JOURNALED):
                self._take_live(*self._live.popleft())
            else:
                await self._take_journal()
        return self._ready.popleft()

    async def _take_journal(self) -> None:
        while self._narrator and self._live and self._live[0][0].name.startswith(JOURNALED):
            self._live.popleft()  # they only say that there is more to read
        for entry in await self._tail.read():
            if isinstance(entry, Begin):
                self._narrator = Narrator(entry, self._tail.session_id, self._tail.run_id, for_follower=True)
            self._take(self._narrator.read(entry) if self._narrator else iter(()))
        if self._tail.is_settled and self._narrator:
            self._take(self._narrator.pause())
            self._is_over = True

    def _take(self, events: Iterator[tuple[int, Event]]) -> None:
        cursor = self._cursor
        for position, event in events:
            self._place = position, self._place[1] + 1 if position == self._place[0] else 1
            if is_new := self._place > (cursor.position, cursor.count):
                self._take_live_before(event)
            if event.name == "model.delta":
                self._recorded_replies.add(event.span_id)
            if not is_new:
                continue
            is_new_attempt = event.name == "run.started" and event.parent_span_id is None
            if event.name == "model.delta":
                event.data = {"text": self._unheard(event, event.data["text"])}
                cursor.chars = cursor.crc = 0
            elif is_new_attempt and cursor.chars:
                self._restart(event)
            cursor.position, cursor.count = self._place
            if event.name != "model.delta" or event.data["text"]:
                self._give(event)

    def _take_live_before(self, recorded: Event) -> None:
        """The journal may be read ahead of the feed, whose events keep their places all the same."""
        name = "model.completed" if recorded.name == "model.delta" else recorded.name
        for index, (twin, _) in enumerate(self._live.copy()):
            if (twin.name, twin.span_id) == (name, recorded.span_id):
                for event, offset in [self._live.popleft() for _ in range(index)]:
                    is_other_text = event.name in ("model.delta", "model.restarted") and event.span_id != twin.span_id
                    if not (is_other_text or event.name.startswith(JOURNALED)):
                        self._take_live(event, offset)
                return

    def _take_live(self, event: Event, offset: int) -> None:
        cursor = self._cursor
        if event.name == "model.restarted":
            if cursor.chars:
                self._restart(event)
        elif event.name != "model.delta":
            self._give(event)
        elif event.parent_span_id and event.span_id not in self._recorded_replies and offset <= cursor.chars:
            text = event.data["text"]
            if text := text[cursor.chars - offset :] if offset else self._unheard(event, text):
                cursor.chars, cursor.crc = cursor.chars + len(text), _checksum(text, cursor.crc)
                self._give(replace(event, data={"text": text}))

    def _unheard(self, event: Event, text: str) -> str:
        """The rest of a reply. If what was heard is not its start, it is another reply."""
        if self._cursor.chars and _checksum(text[: self._cursor.chars]) != self._cursor.crc:
            self._restart(event)
        return text[self._cursor.chars :]

    def _restart(self, event: Event) -> None:
        self._cursor.chars = self._cursor.crc = 0
        self._give(replace(event, name="model.restarted", data={}))

    def _give(self, event: Event) -> None:
        self._ready.append(replace(event, cursor=str(self._cursor)))
