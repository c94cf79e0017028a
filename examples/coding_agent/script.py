"""Stands in for a model, so that the example needs no key. Its calls are written out here: it works nothing out."""

import json

from openagents import Reply, Request, ToolCall, provider

RUN_TESTS = ("execute_command", {"command": "python3 -m unittest"})
REPLIES = [
    [RUN_TESTS],
    [("grep_files", {"pattern": "FREE_SHIPPING", "context_lines": 1})],
    [("read_file", {"path": "basket.py", "numbered": True})],
    # Both are sequential, so the tests start when the edit has ended.
    [("edit_file", {"path": "basket.py", "old_text": "goods > FREE", "new_text": "goods >= FREE"}), RUN_TESTS],
]


@provider
def script(request: Request) -> Reply:
    step = sum(message.role == "assistant" for message in request.messages)
    if step < len(REPLIES):
        return Reply(tool_calls=[ToolCall(*call) for call in REPLIES[step]], finish_reason="tool_calls")
    last = request.messages[-1]
    if last.is_error or json.loads(last.text)["exit_code"]:
        return Reply(f"The tests did not pass: {last.text}")
    return Reply("The tests pass. A basket of exactly 50.00 was charged for shipping, and now is not.")
