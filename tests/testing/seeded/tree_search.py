"""Tree of thoughts: propose, score, keep the best few, and act on the best path."""

import heapq
import re
import time

from pydantic import BaseModel

from openagents import Final

DEPTH, WIDTH = 2, 2


class Thoughts(BaseModel):
    thoughts: list[str]


async def score(context, path):
    reply = await context.ask(f"Rate {path} as 'Score: <0 to 10>'.", tools=[])
    found = re.search(r"Score: (\d+(?:\.\d+)?)", reply.text)
    return float(found[1]) if found else 0.0


async def solve(context):
    started = await context.once("started", time.time)
    beam = [[]]
    for _ in range(DEPTH):
        scored = []
        for path in beam:
            reply = await context.ask(f"It is {started}. What could follow {path}?", tools=[], output_type=Thoughts)
            for thought in reply.output.thoughts[:WIDTH] if reply.output else []:
                longer = [*path, thought]
                scored.append((await score(context, longer), longer))
        if not scored:
            break
        beam = [path for _, path in heapq.nlargest(WIDTH, scored)]
    context.memory_view["plan"] = " -> ".join(beam[0])
    for _ in range(3):
        reply = await context.ask()
        if not reply.tool_calls:
            yield Final(reply.text)
            return
        yield reply.tool_calls
    yield Final("I ran out of steps.")
