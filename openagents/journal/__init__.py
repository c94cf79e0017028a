"""A session's append-only history, for stores, runners and whatever else reads runs. The submodules are internal."""

from openagents.journal.encoding import encode
from openagents.journal.encrypting import Encrypting
from openagents.journal.failures import error_from_json, error_to_json
from openagents.journal.query import Query
from openagents.journal.reader import RunLog, parse
from openagents.journal.records import (
    Ask,
    Begin,
    Decision,
    Delay,
    Delivery,
    End,
    Entry,
    Failure,
    Launch,
    Partial,
    Pending,
    Result,
    Setback,
    Start,
    Steer,
    Stop,
    Suspended,
    Undoing,
    UndoReport,
)
from openagents.journal.relay import EventRelay
from openagents.journal.retelling import TurnEvents
from openagents.journal.said import Said
from openagents.journal.shared import SharedState
from openagents.journal.store import RESERVED_PREFIX, StoreWrapper, read_summaries
from openagents.journal.summary import READ_KINDS, Summary
from openagents.journal.tail import Tail
from openagents.journal.values import as_text, canonical, through_json

__all__ = [
    # writing a store
    "StoreWrapper",
    "Encrypting",
    "Summary",
    "Query",
    "read_summaries",
    "Said",
    "READ_KINDS",
    "RESERVED_PREFIX",
    # reading a run
    "RunLog",
    "parse",
    "encode",
    "Entry",
    "Delay",
    "Begin",
    "Ask",
    "Partial",
    "Pending",
    "Decision",
    "Delivery",
    "Start",
    "Steer",
    "Result",
    "Undoing",
    "UndoReport",
    "Failure",
    "Launch",
    "Setback",
    "Stop",
    "Suspended",
    "End",
    "Tail",
    "TurnEvents",
    # state that belongs to no session
    "SharedState",
    # writing a runner
    "EventRelay",
    "error_to_json",
    "error_from_json",
    # values as they are stored
    "through_json",
    "canonical",
    "as_text",
]
