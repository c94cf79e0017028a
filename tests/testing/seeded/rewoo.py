"""ReWOO: plan every call first, run the plan, then answer from the evidence."""

import re

from pydantic import BaseModel

from openagents import Final, ToolCall

REFERENCE = re.compile(r"#E(\d+)")


class Step(BaseModel):
    tool: str
    input: str


class Plan(BaseModel):
    steps: list[Step]


async def solve(context):
    menu = "\n".join(f"{name}: {spec.description}" for name, spec in context.tools.items())
    reply = await context.ask(f"Plan the calls. #E1 is the first result.\n{menu}", tools=[], output_type=Plan)
    if reply.output is None:
        yield Final("I could not make a plan.")
        return
    evidence = {}
    for number, step in enumerate(reply.output.steps[:5], 1):
        if step.tool not in context.tools:
            evidence[number] = f"There is no tool {step.tool}."
            continue
        parameter = next(iter(context.tools[step.tool].parameters["properties"]))
        text = REFERENCE.sub(lambda found: evidence.get(int(found[1]), found[0]), step.input)
        result = yield ToolCall(step.tool, {parameter: text})
        evidence[number] = result["error"] or str(result["result"])
    notes = "\n".join(f"#E{number} = {text}" for number, text in evidence.items())
    answer = await context.ask(f"Answer from this evidence:\n{notes}", tools=[])
    yield Final(answer.text)
