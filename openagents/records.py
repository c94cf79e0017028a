"""The journal's records, their JSON, and what a caller is told of runs and sessions."""

import json
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from pydantic import ConfigDict, TypeAdapter, with_config
from pydantic_core import to_jsonable_python
from typing_extensions import TypedDict

from openagents.messages import Attachment, Message, Reply, ToolCall, Turn, Usage

FORMAT = 1
T = TypeVar("T")
KEPT_EMPTY = ("tool", "malformed", "media_type")
SCALARS = {str, int, float, bool, type(None)}


class Record(NamedTuple):
    """One row of a session's journal. `position` and `turn` count from 0; `data` is a JSON object."""

    position: int
    turn: int
    run_id: str
    kind: str
    data: str


@dataclass(slots=True)
class RunResult(Generic[T]):
    """How a run ended. When it is paused, `calls` await a decision and `output` is None."""

    output: T
    status: Literal["completed", "paused"]
    usage: Usage
    messages: list[Message] = field(repr=False)
    run_id: str
    session_id: str | None = None
    calls: list[ToolCall] = field(default_factory=list)
    records: list[Record] = field(default_factory=list, repr=False)

    def _repr_html_(self) -> str:
        return str(import_module("openagents.display").result_html(self))


@dataclass(slots=True)
class SessionInfo:
    """A session, and the state of its last run. `calls` await a decision."""

    session_id: str
    turns: int
    status: Literal["completed", "closed", "paused", "unfinished"]
    run_id: str
    agent_id: str
    updated: float
    calls: list[ToolCall]


def _plain(value: Any) -> Any:
    if type(value) in (Message, ToolCall, Attachment, Reply, Usage):
        # Empty fields are left out, apart from the few that have no default or in which "" has a meaning.
        return {name: x for name in value.__slots__ if (x := getattr(value, name)) or (x == "" and name in KEPT_EMPTY)}
    if type(value) is Turn:
        return {name: getattr(value, name) for name in value.__slots__}
    return to_jsonable_python(value, fallback=_as_last_resort)


def _as_last_resort(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)  # the str of an array leaves out its middle


# The standard encoder's ASCII escapes carry any string, lone surrogates included, through any database.
encode = json.JSONEncoder(separators=(",", ":"), default=_plain, check_circular=False).encode
encode_sorted = json.JSONEncoder(separators=(",", ":"), default=_plain, check_circular=False, sort_keys=True).encode
encode_strictly = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


@with_config(ConfigDict(extra="allow"))
class _Data(TypedDict, total=False):
    call: ToolCall
    reply: Reply
    message: Message
    messages: list[Message]
    usage: Usage


@cache
def _data() -> TypeAdapter[Any]:
    # Only a union takes a config that reaches the extra keys.
    return TypeAdapter(_Data | None, config=ConfigDict(ser_json_inf_nan="constants"))


def encode_record(data: Any) -> str:
    """The same JSON as `encode`, in half the time: this is the engine's largest cost."""
    try:
        return _data().serializer.to_json(data, exclude_defaults=True, ensure_ascii=True, warnings=False).decode()
    except ValueError:  # pydantic refuses a lone surrogate
        return encode(data)


def through_json(value: Any) -> Any:
    """The value as it will be read back from a journal. What JSON has no form for becomes its `str`."""
    if type(value) in SCALARS:
        return value
    if type(value) is dict and {*map(type, value)} <= {str} and {*map(type, value.values())} <= SCALARS:
        return value.copy()  # as most tool arguments are
    try:
        return json.loads(encode(value))
    except TypeError:  # keys such as dates, which only pydantic can convert
        return to_jsonable_python(value, fallback=_as_last_resort)


def as_text(value: Any) -> str:
    """A JSON value as a model should read it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_plain)


def parse_reply(data: dict[str, Any]) -> Reply:
    calls = [ToolCall(**call) for call in data.get("tool_calls", ())]
    return Reply(**{**data, "tool_calls": calls, "usage": Usage(**data.get("usage", {}))})
