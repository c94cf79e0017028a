"""How a model reads its request: the plan in a message, what it is told of each call, and what it calls next.

A message is a JSON plan: `{"id": ..., "rounds": [[tool, ...], ...]}`. The model calls each round's tools together,
repeats every call of unknown outcome, and then answers. A call and its repeats are followed by the label they share.
With `rewords`, a repeat in the call's own turn has other arguments. `again` has calls to make before the first round.
"""

import json
import re
from collections import defaultdict
from typing import NamedTuple

SCRIPT = """\
import asyncio
async def said(call):
    try:
        return await call
    except RuntimeError as error:
        return str(error)
await asyncio.gather(*[said({{{functions}}}[tool](**params)) for tool, params in
{calls}])"""


def labelled(plan):
    """The plan's rounds, as (tool, label) pairs."""
    rounds = enumerate(plan["rounds"])
    return [[(tool, f"{plan['id']}.{i}.{j}") for j, tool in enumerate(tools)] for i, tools in rounds]


def plan_in(message):
    """None unless the message begins a turn. After a rewind or a settlement, a note comes before the plan."""
    last_line = message.text.rpartition("\n")[2]
    return json.loads(last_line) if message.role == "user" and last_line.startswith('{"id"') else None


def faults_of(messages):
    """Why a model's server would refuse these messages."""
    faults, waiting, seen = [], [], set()
    for message in messages:
        if message.role == "tool":
            if message.call_id not in waiting:
                faults.append(f"a result for no open call: {message}")
            waiting = [call_id for call_id in waiting if call_id != message.call_id]
            continue
        faults += [f"no result for {call_id}" for call_id in waiting]
        waiting = [call.id for call in message.tool_calls]
        faults += [f"the id {call_id!r} is empty or reused" for call_id in waiting if not call_id or call_id in seen]
        seen.update(waiting)
    return faults + [f"no result for {call_id}" for call_id in waiting]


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


def as_script(calls):
    functions = ", ".join(f'"{tool}": {tool}' for tool in sorted({tool for tool, _ in calls}))
    return SCRIPT.format(functions=functions, calls=json.dumps(calls))


def noted_in(messages):
    """The labels of the calls that notes say took effect: those settled so, and those that a rewind left standing."""
    notes = "\n".join(message.text for message in messages if message.role == "user")
    settled = re.findall(r"It did take effect, with this result: did ([\w.]+)", notes)
    rewinds = "".join(re.findall(r"The conversation was rewound.*", notes))
    return {*settled}, {*re.findall(r'"label": "(.+?)"', rewinds)}


def outstanding(messages, tools):
    """The calls to make next, as (tool, params), and whether they are repeats. Only those of `tools` are repeated."""
    start = max(index for index, message in enumerate(messages) if plan_in(message))
    plan, of_this_turn = plan_in(messages[start]), attempts_in(messages[start:])
    settled, rewound = noted_in(messages)
    repeats = []
    for label, attempts in attempts_in(messages).items():
        ran, own = [each for each in attempts if each.has_run], of_this_turn.get(label, [])
        is_dealt_with = label in settled | rewound or any("denied" in each.text for each in own)
        if ran and ran[-1].is_unknown and ran[-1].tool in tools and not is_dealt_with:
            tool, params, _ = ran[-1]
            # An idempotent tool's service knows a repeat by its key, which only an equal call has.
            if plan["rewords"] and not tools[tool].get("idempotent") and any(each.has_run for each in own):
                params = params | {"memo": f"attempt {len(attempts) + 1}"}
            repeats.append((tool, params))
    if repeats:
        return repeats, True
    if again := [call for call in plan.get("again", ()) if call[1]["label"] not in {*settled, *of_this_turn}]:
        return again, True
    for calls in labelled(plan):
        if calls[0][1] not in of_this_turn:
            return [(tool, {"label": label}) for tool, label in calls], False
    return [], False
