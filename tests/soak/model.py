"""A model that follows the plan in each message under any builtin pattern, and repeats every call of unknown outcome.

It knows only what its request says. It may reword the arguments in the call's own turn, and not in a later one.
"""

import json
import re
from collections import defaultdict
from typing import NamedTuple

from openagents import Reply, ToolCall
from tests.promises.world import labelled, plan_in, settled_in

SCRIPT = """\
import asyncio
async def said(call):
    try:
        return await call
    except RuntimeError as error:
        return str(error)
await asyncio.gather(*[said({{{functions}}}[tool](**params)) for tool, params in
{calls}])"""
GIVING_UP = "FAILED: a call's outcome is unknown."


class Attempt(NamedTuple):
    """A call, and what the model is told of it."""

    tool: str
    params: dict
    text: str

    @property
    def is_unknown(self):
        return "unknown" in self.text

    @property
    def has_run(self):
        return "before it ran" not in self.text and "denied" not in self.text


def attempts_in(messages):
    """By label, oldest first. The calls of a script count like any others."""
    calls = {call.id: call for message in messages for call in message.tool_calls}
    attempts = defaultdict(list)
    for message in messages:
        if call := calls.get(message.call_id):
            for attempt in _in_script(call, message) if "code" in call.params else [_plain(call, message)]:
                attempts[attempt.params["label"]].append(attempt)
    return dict(attempts)


def _plain(call, result):
    return Attempt(call.tool, call.params, result.text)


def _in_script(script, result):
    calls = json.loads(script.params["code"].rpartition("\n")[2].removesuffix("])"))
    if not result.is_error:
        texts = json.loads(result.text.rpartition("\n")[2])
        return [Attempt(tool, params, text) for (tool, params), text in zip(calls, texts, strict=True)]
    return [Attempt(tool, params, _in_report(params["label"], result.text)) for tool, params in calls]


def _in_report(label, report):
    """What the report of a script that did not reach its end says of one call."""
    for sentence in re.split(r"\n|\. (?=These calls failed|The outcome of these)", report):
        if f'"{label}"' in sentence and not sentence.startswith("[The approver"):
            return f"finished {label}" if "whose effects stand" in sentence else sentence
    return "The script ended before it ran."


def outstanding(messages):
    """The calls to make next, as (tool, params), and whether they are repeats."""
    start = max(index for index, message in enumerate(messages) if plan_in(message))
    plan, settled = plan_in(messages[start]), settled_in(messages)
    of_this_turn, repeats = attempts_in(messages[start:]), []
    for label, attempts in attempts_in(messages).items():
        ran, own = [each for each in attempts if each.has_run], of_this_turn.get(label, [])
        was_denied = any("denied" in each.text for each in own)
        if ran and ran[-1].is_unknown and label not in settled and not was_denied:
            tool, params, _ = ran[-1]
            # An idempotent tool's service knows a repeat by its key, which only an equal call has.
            if plan["rewords"] and tool != "reserve" and any(each.has_run for each in own):
                params = params | {"memo": f"attempt {len(attempts) + 1}"}
            repeats.append((tool, params))
    if repeats:
        return repeats, True
    for calls in labelled(plan):
        if calls[0][1] not in of_this_turn:
            return [(tool, {"label": label}) for tool, label in calls], False
    return [], False


def reply_to(request, pattern):
    messages = request.messages
    plan = [plan for message in messages if (plan := plan_in(message))][-1]
    calls, are_repeats = outstanding(messages)
    if request.output_schema and pattern == "plan_execute":
        return Reply(json.dumps({"steps": ["Make the calls.", "Check them."]}))
    if request.output_schema:
        return Reply(json.dumps({"passed": not calls, "feedback": "Calls are left to make."}))
    if not (calls and request.tools):
        return Reply(f"answer to {plan['id']}")

    # Once in a turn, it leaves its repeats to the pattern's next plan or attempt.
    may_give_up = plan["gives_up"] and pattern in ("plan_execute", "reflexion")
    if are_repeats and may_give_up and all(message.text != GIVING_UP for message in messages):
        return Reply(GIVING_UP)
    if pattern == "code_act":
        functions = ", ".join(f'"{tool}": {tool}' for tool in sorted({tool for tool, _ in calls}))
        calls = [("run_code", {"code": SCRIPT.format(functions=functions, calls=json.dumps(calls))})]
    return Reply(tool_calls=[ToolCall(tool, params) for tool, params in calls])
