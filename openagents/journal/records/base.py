"""What all records have, and the parts of an effect."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, TypeVar

from openagents.events import EventData, EventName
from openagents.messages import Attachment

FORMAT = 3
CIPHERTEXT = "encrypted"  # the first field of what an encrypting store keeps
ENCRYPTED_PREFIX = f'{{"{CIPHERTEXT}": "'
MAX_BRIEFINGS = 16
MAX_TOLD = 50
"""Calls of rewound turns that the model is told of."""
# Stored keys hash an effect's label, so these must never change.
LABELS = {
    "model": "a model call",
    "memory": "the memory",
    "tool": 'the tool "{}"',
    "agent": 'the agent "{}"',
    "once": 'once("{}")',
    "handoff": 'the handoff to "{}"',
    "undo": "the undoing",
    "sleep": "a sleep",
    "event": 'the event "{}"',
}

CLOSING_KEY = "/undo"  # that of the undoing which closes a run
NOTICE_KEY = "/notice"  # what `on_pending` asks for is below it, since a replay need not ask for that again

Announcement = tuple[EventName, EventData]


def parent_keys(key: str) -> Iterator[str]:
    """The keys above this one, nearest first."""
    while key := key.rpartition("/")[0]:
        yield key


def asked_as(key: str) -> str:
    """The part of an effect's key that hashes its label and arguments."""
    return key.rpartition("/")[2].rpartition(".")[0]


@dataclass
class Delay:
    """Time that no record stands for: in a hook, in a memory, or in the queue of the hook `name`. It began `at`."""

    kind: Literal["hook", "memory", "queue"]
    name: str
    agent_id: str
    at: float
    ms: float


@dataclass(kw_only=True, repr=False, eq=False)
class Entry:
    """What a `Record` holds. `resumed` marks the first one of each attempt after the first.

    The first that follows an attempt's beginning has the `marks` that subscribers made of it, by their names.
    `delays` are those that have ended since the record before.
    """

    kind: ClassVar[str]
    durable: ClassVar[bool] = False  # something follows that cannot be taken back, so it must survive a power cut
    opens_span: ClassVar[bool] = False  # the events of the effects below its key nest under its own
    at: float = 0
    position: int = 0
    resumed: bool = False
    marks: dict[str, str] | None = None
    delays: list[Delay] | None = None

    # These two serve every kind. To generate them for each would add 20 ms to every start of a process.
    def __repr__(self) -> str:
        shown = ", ".join(f"{each.name}={getattr(self, each.name)!r}" for each in fields(self))
        return f"{type(self).__qualname__}({shown})"

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        names = [each.name for each in fields(self)]
        return [getattr(self, name) for name in names] == [getattr(other, name) for name in names]

    @property
    def is_outermost(self) -> bool:
        """False for what happens inside a tool, a memory or a sub-agent."""
        return not getattr(self, "owner", "") and getattr(self, "key", "").count("/") < 2

    @property
    def is_closing(self) -> bool:
        """Whether it shows that the run will not go on."""
        return False

    @property
    def span(self) -> str:
        """The key of the effect or the agent that its event belongs to. The run's own is empty."""
        return getattr(self, "key", "")

    def files(self) -> Sequence[Attachment]:
        """Those that it brings into the conversation. Other records name them by their places in this list."""
        return ()

    def hand_on(self, boundary: Any) -> None:
        """Put in a `Boundary` what later turns must know of this."""

    def event(self) -> Announcement | None:
        """What observers are told once it is stored, whether they watch the run or read its journal."""
        return None


@dataclass(kw_only=True, repr=False, eq=False)
class Amendment(Entry):
    """What is said of a session or of an earlier call. It leaves the run's status as it was."""

    durable = True
    format: int

    @property
    def is_by_run(self) -> bool:
        """Whether the run itself wrote it, so that its event is among the run's."""
        return False


@dataclass(kw_only=True, repr=False, eq=False)
class Part(Entry):
    """A record of an effect. `key` is a path below its parent's; `forked` says that another task asked for it."""

    key: str = ""
    label: str = ""
    forked: bool = False

    @property
    def subject(self) -> tuple[str, str]:
        """The kind of effect, as a key of `LABELS`, and its name."""
        for kind, form in LABELS.items():
            before, _, after = form.partition("{}")
            if self.label.startswith(before):
                return kind, self.label.removeprefix(before).removesuffix(after)
        return "effect", self.label


@dataclass(kw_only=True, repr=False, eq=False)
class Cancelled(Part):
    """The pattern cancelled the effect after `ms`, and went on."""

    kind = "cancelled"
    ms: float


@dataclass(kw_only=True, repr=False, eq=False)
class Finish(Part):
    """The outcome of an effect, which a replay serves. `state` has the keys that were set and removed."""

    ms: float = 0
    state: dict[str, Any] | None = None


@dataclass(kw_only=True, repr=False, eq=False)
class Failure(Finish):
    """An exception that the pattern survived: its classes from the nearest up, its arguments and its attributes.

    `typed_fields` has those that JSON would change, such as a set or a date, each with the name of its type.
    """

    kind = "failure"
    types: list[str]
    args: list[Any]
    fields: dict[str, Any]
    message: str
    typed_fields: dict[str, Any] | None = None


@dataclass(kw_only=True, repr=False, eq=False)
class Void(Entry):
    """Takes back an effect's failure or cut reply, or a start that did not happen, so that a resume tries again."""

    kind = "void"
    key: str
    start: bool = False
    asks: bool = False  # the call started, and stopped to ask the user before it acted


P = TypeVar("P", bound=Part)


@dataclass(slots=True)
class Effect:
    """An ask, a tool call, a sub-agent, a `once` or the memory's choice, with its records so far."""

    key: str
    label: str
    forked: bool
    order: int = 0
    parts: dict[type[Part], Any] = field(default_factory=dict)
    outcome: Finish | None = None
    arguments: Any = None  # what its key hashes, kept only if a replay did not expect it

    def get(self, kind: type[P]) -> P | None:
        return self.parts.get(kind)

    def add(self, part: Part) -> None:
        self.parts[type(part)] = part
        if isinstance(part, Finish):
            self.outcome = part

    @property
    def position(self) -> int:
        return int(next(iter(self.parts.values())).position)
