"""A runner sends an error to another process as the journal stores it."""

import json
from dataclasses import astuple

from openagents import LimitExceeded, RunClosed, SessionPaused, StandingCalls, ToolCall, Usage
from openagents.journal import error_from_json, error_to_json


def sent(error):
    return error_from_json(json.loads(json.dumps(error_to_json(error))))


def test_calls_and_usage_keep_their_types():
    pending = ToolCall("pay", {"cents": 1}, "a", agent_id="clerk", approver="user", reason="Again.", repeats=("b",))
    [call] = sent(SessionPaused("s", [pending])).calls
    assert astuple(call) == astuple(pending)

    standing = StandingCalls([ToolCall("mail", {}, "a")], [ToolCall("pay", {}, "b")], {"a": "Its tool has no undo."})
    closed = sent(RunClosed("r", standing, was_undone=True))
    assert (closed.calls, closed.calls.undone, closed.calls.reasons) == (standing, standing.undone, standing.reasons)

    exceeded = sent(LimitExceeded("Too much.", limit="max_cost", usage=Usage(3, 4, cost=0.5)))
    assert (str(exceeded), exceeded.limit, exceeded.usage) == ("Too much.", "max_cost", Usage(3, 4, cost=0.5))


def test_the_words_of_a_foreign_exception_stay_behind():
    error = KeyError("sk-secret")
    assert "secret" not in json.dumps(error_to_json(error)) and type(sent(error)) is KeyError
