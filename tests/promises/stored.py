"""The agents behind tests/fixtures/journal-v1.db, and the command that wrote it.

`python -m tests.promises.stored FILE` writes a new one. Once a format is released, its fixture never changes.
"""

import shutil
import sys
from pathlib import Path

import anyio

from openagents import Agent, Attachment, Final, Reply, ToolCall, Usage, tool

PHOTO = Attachment.from_bytes(b"\x89PNG", "image/png", "照片.png")


def build(path, ran, interrupt=None):
    """The model calls the tools that a message names, and then answers with their results."""

    async def model(request):
        asked = max(index for index, message in enumerate(request.messages) if message.role == "user")
        if results := [message.text for message in request.messages[asked:] if message.role == "tool"]:
            return Reply(" | ".join(results), usage=Usage(20, 5))
        names = request.messages[asked].text.split()
        calls = [ToolCall(name, {"task": "count refund"} if name == "deputy" else {}) for name in names]
        return Reply(tool_calls=calls, usage=Usage(10, 5))

    async def count(context):
        ran.append("count")
        context.state["count"] = context.state.get("count", 0) + 1
        return context.state["count"]

    async def photo():
        return ["a photo", PHOTO]

    async def hang():
        ran.append("hang")
        await anyio.sleep(0.2)  # while its siblings finish
        interrupt()
        await anyio.sleep_forever()

    @tool(idempotent=True)
    async def fetch(context):
        ran.append("fetch")
        if interrupt:
            await anyio.sleep_forever()
        return "fetched"

    @tool(approval=True)
    async def refund():
        ran.append("refund")
        return "refunded"

    async def careful(context):
        def fail():
            ran.append("fail")
            raise KeyError("survived")

        try:
            await context.once("fail", fail)
        except KeyError:
            await context.ask("photo", tools=["photo"])
        while (reply := await context.ask()).tool_calls:
            yield reply.tool_calls
        yield Final(reply.text)

    deputy = Agent(id="deputy", llm=model, tools=[count, refund])
    store = {"type": "sqlite", "config": {"path": path}}
    return Agent(llm=model, pattern=careful, tools=[count, photo, hang, fetch, refund, deputy], session=store)


async def write(path):
    async with build(path, [], interrupt=lambda: scope.cancel()) as agent:
        await agent.run("count photo", session_id="completed", run_id="first", attachments=[PHOTO])
        await agent.run("count", session_id="paused")
        await agent.run_detailed("photo deputy", session_id="paused")
        for session_id in ("closed", "unfinished 会话"):
            with anyio.CancelScope() as scope:
                await agent.run("count hang fetch", session_id=session_id, run_id="first")
        await agent.abandon("closed")
    shutil.rmtree(f"{path}-seats")


if __name__ == "__main__":
    Path(sys.argv[1]).unlink(missing_ok=True)
    anyio.run(write, sys.argv[1])
