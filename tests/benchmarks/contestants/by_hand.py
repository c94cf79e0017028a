"""The loop that one writes without a framework: no validation, history, retries or events."""

import json

from tests.benchmarks.task import INSTRUCTIONS, TOOLS

PROPERTIES = {
    "add": {"a": {"type": "integer"}, "b": {"type": "integer"}},
    "weather": {"city": {"type": "string"}, "unit": {"enum": ["c", "f"], "type": "string"}},
    "order_status": {"order_id": {"type": "integer"}},
    "convert": {"amount": {"type": "number"}, "currency": {"type": "string"}},
    "tag": {"labels": {"type": "array", "items": {"type": "string"}}},
}
FUNCTIONS = {tool.__name__: tool for tool in TOOLS}
SCHEMAS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": FUNCTIONS[name].__doc__,
            "parameters": {"type": "object", "properties": properties, "required": list(properties)},
        },
    }
    for name, properties in PROPERTIES.items()
]


def opening(text):
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": text}]
    return {"model": "bench", "messages": messages, "tools": SCHEMAS}


async def converse(post, text):
    body = opening(text)
    while (message := (await post(body))["choices"][0]["message"]).get("tool_calls"):
        body["messages"].append(message)
        for call in message["tool_calls"]:
            result = await FUNCTIONS[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
            body["messages"].append({"role": "tool", "tool_call_id": call["id"], "content": str(result)})
    return message["content"]


def delta(line):
    choices = line.startswith("data: {") and json.loads(line[6:])["choices"]
    return (choices and choices[0]["delta"].get("content")) or ""
