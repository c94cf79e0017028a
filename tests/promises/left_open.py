"""Runs left paused or cut off. As a program, this writes them to a file: the first release made the fixture."""

import sys

import anyio

from openagents import Agent, Reply, ToolCall, Usage, tool

CASES = [
    (pattern, place, ending)
    for pattern in ("react", "plan_execute", "reflexion")
    for place in ("alone", "inside")
    for ending in ("paused", "cut")
]


class Model:
    """Calls each of its tools once, in order, and then answers. It notes its requests in `done`."""

    def __init__(self, tools, done):
        self.tools, self.done = tools, done

    async def complete(self, request):
        self.done.append("ask")
        fields = (request.output_schema or {}).get("properties", {})
        if "steps" in fields or "passed" in fields:
            text = '{"steps": ["Do it."]}' if "steps" in fields else '{"passed": true, "feedback": ""}'
            return Reply(text, usage=Usage(10, 1))
        left = self.tools[sum(message.role == "tool" for message in request.messages) :] if request.tools else []
        calls = [ToolCall(name, {"task": "go"} if name == "clerk" else {}) for name in left[:1]]
        return Reply("" if calls else "Done.", calls, usage=Usage(10, 1))


def build(path, pattern, place, ending, done, cut_off=None):
    async def reserve():
        done.append("reserve")

    @tool(approval=ending == "paused")
    async def pay():
        done.append("pay")
        if cut_off:
            cut_off()
            await anyio.sleep_forever()

    session = {"type": "sqlite", "config": {"path": str(path)}}
    clerk = {"id": "clerk", "llm": Model(["reserve", "pay"], done), "tools": [reserve, pay], "pattern": pattern}
    if place == "alone":
        return Agent(**clerk, session=session)
    return Agent(llm=Model(["clerk"], done), tools=[Agent(**clerk)], session=session)


async def write(path):
    for case in CASES:
        scope = anyio.CancelScope()
        async with build(path, *case, [], scope.cancel) as agent:
            with scope:
                await agent.run_detailed("go", session_id="-".join(case))


if __name__ == "__main__":
    anyio.run(write, sys.argv[1])
