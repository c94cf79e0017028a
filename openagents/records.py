"""A row of the journal, and what a caller is told of runs and sessions."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Generic, Literal, NamedTuple, TypeVar

from openagents.messages import Message, ToolCall, Usage

T = TypeVar("T")


class Record(NamedTuple):
    """One row of a session's journal. `position` and `turn` count from 0; `data` is a JSON object."""

    position: int
    turn: int
    """The turn that it belongs to. It never goes down."""
    run_id: str
    kind: str
    """A short word, such as "begin". A store must accept any."""
    data: str
    """ASCII text, which may take megabytes. A store must give it back as it was, so use no JSON column."""


@dataclass(slots=True)
class RunResult(Generic[T]):
    """How a run ended. When it is paused, `calls` await a decision and `output` is None."""

    output: T
    status: Literal["completed", "paused"]
    """"completed" or "paused"."""
    usage: Usage
    messages: list[Message] = field(repr=False)
    run_id: str
    session_id: str | None = None
    calls: list[ToolCall] = field(default_factory=list)
    records: list[Record] = field(default_factory=list, repr=False)
    """The run's journal, which no hook has filtered."""
    agent_id: str = ""
    """The agent that answered."""

    def _repr_html_(self) -> str:
        return str(import_module("openagents.display").result_html(self))


@dataclass(slots=True)
class SessionInfo:
    """A session, and the state of its last run. `calls` await a decision, and those `in_doubt` await `settle`."""

    session_id: str
    turns: int
    status: Literal["completed", "closed", "paused", "unfinished"]
    run_id: str
    agent_id: str
    updated: float
    """The time of its last record, in Unix seconds."""
    calls: list[ToolCall]
    metadata: dict[str, str] = field(default_factory=dict)
    detail: Literal["running", "crashed", "shutdown", "cancelled", "failed"] | None = None
    """Why it is unfinished. "crashed" means that its process died, and "shutdown" that its runtime or event loop ended.
    `recover` takes those two.
    """
    usage: Usage = field(default_factory=Usage)
    """All that the session has spent, rewound turns included."""
    in_doubt: list[ToolCall] = field(default_factory=list)
    # Whose it is among a server's callers, as in the journal's `Boundary`.
    user_keys: Sequence[str] = field(default=(), repr=False)
    by_operator: bool = field(default=False, repr=False)
