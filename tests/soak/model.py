"""A model that follows the plan in each message under any builtin pattern. It knows only what its request says."""

import json

from openagents import Reply, ToolCall
from tests.promises.plans import as_script, outstanding, plan_in

GIVING_UP = "FAILED: a call's outcome is unknown."


def reply_to(request, pattern, tools):
    messages = request.messages
    plan = [plan for message in messages if (plan := plan_in(message))][-1]
    calls, are_repeats = outstanding(messages, tools)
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
        calls = [("run_code", {"code": as_script(calls)})]
    return Reply(tool_calls=[ToolCall(tool, params) for tool, params in calls])
