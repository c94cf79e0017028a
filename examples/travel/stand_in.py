"""A few rules that play the model, so that no key is needed. Like a model, it sees only the request."""

from openagents import Message, Reply, Request, ToolCall, provider


@provider
async def stand_in(request: Request) -> Reply:
    turn: list[Message] = []
    for message in request.messages:
        is_answer = message.role == "assistant" and not message.tool_calls
        turn = [] if is_answer or message.role == "system" else [*turn, message]
    city = turn[0].text.rpartition("a trip to ")[2]
    tools = {call.id: call.tool for message in turn for call in message.tool_calls}
    results = {tools[message.call_id]: message for message in turn if message.call_id in tools}

    if "give_up" in results:
        return Reply(f"I could not book {city}. {results['give_up'].text}")
    for tool, params in ("pay", {"euros": 420}), ("book_flight", {"city": city}), ("book_hotel", {"city": city}):
        if tool not in results or "never arrived" in results[tool].text:
            return Reply(tool_calls=[ToolCall(tool, params)])
        if results[tool].is_error:
            return Reply(tool_calls=[ToolCall("give_up", {})])
    return Reply(f"Your trip to {city} is booked.")
