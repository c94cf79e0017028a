"""CodeAct: the model writes calls in a fenced block, and is shown what they gave."""

import ast
import re

from openagents import Final, Message, ToolCall

FENCE = re.compile(r"```python\n(.*?)```", re.DOTALL)


def calls_in(code):
    calls = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            params = {keyword.arg: ast.literal_eval(keyword.value) for keyword in node.keywords if keyword.arg}
            calls.append(ToolCall(node.func.id, params))
    return calls


async def solve(context):
    context.memory_view["functions"] = f"In a python block, call {', '.join(context.tools)} with keywords."
    for _ in range(4):
        reply = await context.ask(tools=[])
        block = FENCE.search(reply.text)
        if block is None:
            yield Final(reply.text)
            return
        try:
            calls = calls_in(block[1])
        except (SyntaxError, ValueError, TypeError) as error:
            context.messages.append(Message("user", f"That cannot run: {type(error).__name__}"))
            continue
        printed = []
        for call in calls:
            result = yield call
            printed.append(result["error"] or str(result["result"]))
        context.messages.append(Message("user", "Output:\n" + "\n".join(printed)))
    yield Final("I ran out of attempts.")
