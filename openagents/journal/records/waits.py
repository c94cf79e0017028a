"""The records of a run that waits, and of the journals beside a session that wake it or start it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from openagents.journal.records.base import Entry, Finish, Part


@dataclass(kw_only=True, repr=False, eq=False)
class Wait(Part):
    """A sleep or a wait for an event has begun. It lasts until `due`, if that is set."""

    kind = "wait"
    due: float | None = None
    event_name: str | None = None
    interruptible: bool = False


@dataclass(kw_only=True, repr=False, eq=False)
class Woken(Finish):
    """How a wait ended. `number` is that of its event in the session's inbox."""

    kind = "woken"
    durable = True
    cause: Literal["time", "event", "message"]
    number: int | None = None
    data: Any = None


@dataclass(kw_only=True, repr=False, eq=False)
class Suspended(Entry):
    """An attempt has ended, and left these reasons to open the run again. They replace any earlier ones.

    Attributes:
        due: When the first of its waits ends.
        events: The names of those that it waits for.
        interruptible: Whether a new message may end all its waits.
        failing_since: When its model began to fail with `error`, if it waits to ask again.
        remind_at: When to try `on_pending` again.
    """

    kind = "suspended"
    durable = True
    format: int
    due: float | None = None
    events: Sequence[str] = ()
    interruptible: bool = False
    failing_since: float | None = None
    error: str = ""
    remind_at: float | None = None

    @property
    def has_waits(self) -> bool:
        return self.due is not None or bool(self.events)


@dataclass(kw_only=True, repr=False, eq=False)
class Mail(Entry):
    """In a session's inbox, the data of an event."""

    kind = "mail"
    data: Any


@dataclass
class Slip:
    """An event that is kept. Its `Mail` is in the turn `number`. `claim` has the session and run that are taking it."""

    number: int
    name: str
    at: float
    claim: Sequence[str] = ()


@dataclass(kw_only=True, repr=False, eq=False)
class Tally(Entry):
    """In a session's inbox, a change in what is kept. All `count` can be read from the turn `since` on.

    It is `due` while a run may have to be woken for it.
    """

    kind = "tally"
    durable = True
    format: int
    session_id: str
    session_nonce: str
    since: int
    count: int
    changed: Sequence[Slip] = ()
    removed: Sequence[int] = ()
    due: float | None = None


@dataclass(kw_only=True, repr=False, eq=False)
class Slot(Entry):
    """In a schedule's journal, how far it has come.

    Attributes:
        definition: Stands for its cron expression and time zone.
        salt: Makes the ids of its sessions impossible to guess.
        passed: No slot up to this time starts any more, apart from the one that `is_starting`.
        latest_run: The session and the run of the latest slot that was started.
    """

    kind = "slot"
    durable = True
    format: int
    definition: str
    salt: str
    passed: float
    due: float | None
    is_starting: bool = False
    latest_run: Sequence[str] = ()
