"""A few rules that play the model, so that the service runs with no key. Like a model, it sees only the request."""

import json
import re

from openagents import Reply, Request, ToolCall


async def stand_in(request: Request) -> Reply:
    offered = {tool.name for tool in request.tools}
    start = max(at for at, message in enumerate(request.messages) if message.role == "user")
    said, turn = request.messages[start].text.lower(), request.messages[start:]
    tools = {call.id: call.tool for message in turn for call in message.tool_calls}
    results = {tools[message.call_id]: message for message in turn if message.call_id in tools}
    order = {"order_id": int(number[0]) if (number := re.search(r"\d+", said)) else 7}

    transfer = "transfer_to_billing" if "refund" in said else "transfer_to_tech"
    if transfer in offered:
        return calling(transfer, {})
    if "refund" in said:
        if "order_status" not in results:
            return calling("order_status", order)
        if "refund" not in results and not results["order_status"].is_error:
            return calling("refund", order | {"cents": json.loads(results["order_status"].text)["paid_cents"]})
    elif "reset" in said:
        if "factory_reset" not in offered:
            return Reply("Only an admin can reset it.")
        if "factory_reset" not in results:
            return calling("factory_reset", order)
    elif "ask_user" not in results:
        return calling("ask_user", {"question": "Is its light on?", "choices": ["yes", "no"]})
    else:
        return Reply("Try another socket." if results["ask_user"].text == "no" else "Descale it, and try again.")
    return Reply(turn[-1].text.splitlines()[-1])


def calling(tool: str, params: dict[str, object]) -> Reply:
    return Reply(tool_calls=[ToolCall(tool, params)], finish_reason="tool_calls")
