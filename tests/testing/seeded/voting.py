"""Self-consistency: sample several answers at once, and take the commonest."""

import random
import re
from collections import Counter

import anyio

from openagents import Final

VOTERS = 3


async def solve(context):
    replies = [None] * VOTERS
    temperature = await context.once("temperature", lambda: random.uniform(0.5, 1))

    async def vote(index):
        prompt = f"You are voter {index}. End with 'Answer: <number>'."
        replies[index] = await context.ask(prompt, tools=[], temperature=temperature)

    async with anyio.create_task_group() as voters:
        for index in range(VOTERS):
            voters.start_soon(vote, index)
    votes = Counter()
    for reply in replies:
        found = re.search(r"Answer: (-?\d+)", reply.text)
        if found:
            votes[int(found[1])] += 1
    if not votes:
        yield Final("Nobody answered.")
        return
    ranked = votes.most_common()
    leaders = [answer for answer, count in ranked if count == ranked[0][1]]
    winner = min(leaders)
    explanation = await context.ask(f"Explain why the answer is {winner}.", tools=[])
    yield Final(f"{winner}: {explanation.text}")
