"""A pattern that has its answer reviewed before it gives it. Run this file to see it work, with no API key."""

from pydantic import BaseModel

from openagents import Agent, Context, Final, pattern


class Review(BaseModel):
    good: bool
    advice: str


@pattern
async def second_opinion(context: Context):
    """Answer with tools, have the answer reviewed, and revise it at most twice."""
    guidance = None
    for _ in range(3):
        reply = await context.ask(guidance, keep=True, stream=False)
        while reply.tool_calls:
            yield reply.tool_calls
            reply = await context.ask(stream=False)
        review = (await context.ask("Review your last answer.", tools=[], output_type=Review)).output
        if review is None or review.good:  # None if the model refused, or was cut short
            break
        guidance = f"Revise your answer: {review.advice}"
    yield Final(reply.text)


if __name__ == "__main__":
    print(Agent(llm="mock", pattern="second_opinion", tools=["calc"]).run_sync("/tool calc 6 * 7"))
