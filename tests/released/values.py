"""Paused runs whose recorded values today's code would make differently.

`python tests/released/values.py`, with the release that is to be kept on the path, writes their records.
"""

import json
from pathlib import Path

import anyio
from pydantic import BaseModel

from openagents import Agent, Final, Message, Reply, ToolCall, ToolError

RECORDS = Path(__file__).parents[1] / "fixtures" / "paused-values-v2.json"
SCRIPTS = [
    "lost = 1\nfor _ in range(3):\n  try:\n    await wire()\n  except RuntimeError:\n    pass",
    "try:\n  amount = lost\nexcept NameError:\n  amount = len((await sales()).splitlines())\nawait pay(amount)",
]
DID = []


class Approve(BaseModel):
    reason: str


class Reject(BaseModel):
    reason: str


async def wire():
    DID.append("wire")
    raise ToolError("The line went dead.", outcome="unknown")


async def sales():
    import pandas

    return pandas.DataFrame({"v": range(400)})


async def pay(amount: int):
    DID.append(amount)
    return "paid"


async def coder(request):
    told = [message.text for message in request.messages if message.role == "tool"]
    if len(told) == len(SCRIPTS):
        return Reply(told[-1])
    return Reply(tool_calls=[ToolCall("run_code", {"code": SCRIPTS[len(told)]})])


async def judges(context):
    verdict = (await context.ask("Well?", output_type=Approve | Reject)).output
    yield ToolCall("pay", {"amount": len(type(verdict).__name__)})
    yield Final("paid")


async def file(data):
    DID.append(len(data))


async def analyses(context):
    import pandas

    table = pandas.DataFrame({"v": [1, 2]}, index=["a", "b"])
    data = [table, table.v, pandas.Timestamp("2030-01-01 00:00:00.000000001"), pandas.NA]
    example = [Message("assistant", tool_calls=[ToolCall("file", {"data": data}, "1")]), Message("user", "Well?")]
    await context.ask(example)
    yield ToolCall("file", {"data": data})
    yield Final("paid")


def agent_for(name, store="in_memory"):
    if name == "tables":
        return Agent(llm="mock", pattern=analyses, tools=[{"impl": file, "approval": True}], session=store)
    tools = [wire, sales, {"impl": pay, "approval": True}]
    if name == "scripts":
        return Agent(llm=coder, pattern="code_act", tools=tools, session=store)
    return Agent(llm=lambda request: '{"reason": "no"}', pattern=judges, tools=tools, session=store)


async def record():
    runs = {name: await agent_for(name).run_detailed("go", session_id="s") for name in ("scripts", "union", "tables")}
    RECORDS.write_text(json.dumps({name: run.records for name, run in runs.items()}, indent=1) + "\n")


if __name__ == "__main__":
    anyio.run(record)
