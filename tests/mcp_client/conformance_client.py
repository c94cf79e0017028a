"""What the conformance suite runs: an agent that calls each tool of the server at the given URL."""

import sys

from openagents import Agent, Reply, ToolCall


def call_each_tool(request):
    if request.messages[-1].role == "tool" or not request.tools:
        assert not request.messages[-1].is_error, request.messages[-1].text
        return Reply("done")
    calls = [ToolCall(tool.name, dict.fromkeys(tool.parameters["properties"], 2)) for tool in request.tools]
    return Reply(tool_calls=calls, finish_reason="tool_calls")


if __name__ == "__main__":
    agent = Agent(llm=call_each_tool, tools=[{"type": "mcp", "config": {"url": sys.argv[1]}}])
    agent.run_sync("Go")
