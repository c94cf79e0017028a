"""Correct patterns in every form, none of which a check may flag."""

import json
import random
import time
import uuid
from contextlib import suppress
from typing import Literal

import anyio
from pydantic import BaseModel, Field

from openagents import Agent, Continue, Final, Message, OutputError, ProviderError, ToolCall, ToolError

SOUND = {}


def sound(pattern):
    SOUND[pattern.__name__] = pattern
    return pattern


def send(text: str) -> str:
    """Send a message."""
    raise AssertionError("a real tool ran")


def price(item: str) -> dict[str, float]:
    """Look up a price."""
    return {"amount": 1 / 0}


TOOLS = [{"impl": send, "approval": True}, {"impl": price, "idempotent": True}]


@sound
class DictActions:
    def __init__(self):
        self.steps_served = 0

    async def react(self, context):
        self.steps_served += 1
        if not (queue := context.scratch.setdefault("queue", [])):
            reply = await context.ask()
            if not reply.tool_calls:
                return {"type": "final", "content": reply.text}
            queue += reply.tool_calls
        call = queue.pop(0)
        return {"type": "tool_call", "tool": call.tool, "params": call.params}


@sound
def synchronous(context):
    if not context.tool_results:
        return ToolCall("send", {"text": context.input_text})
    return Final(context.tool_results[-1]["error"] or "Sent.")


@sound
async def calls_tools_itself(context):
    reply = await context.ask()
    for call in reply.tool_calls:
        with suppress(ToolError):
            await context.call_tool(call.tool, call.params)
    context.state["steps"] = context.state.get("steps", 0) + 1
    return Continue() if reply.tool_calls else Final(reply.text)


@sound
async def best_of_three(context):
    drafts = [""] * 3

    async def draft(index):
        drafts[index] = (await context.ask(f"Write draft {index}.", tools=[])).text

    async with anyio.create_task_group() as tasks:
        for index in range(3):
            tasks.start_soon(draft, index)
    yield Continue()
    yield Final((await context.ask(f"Choose among {drafts}.", tools=[])).text)


@sound
async def collects_drafts_as_they_finish(context):
    drafts = []

    async def draft(style):
        drafts.append((await context.ask(f"Be {style}.", tools=[])).text)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(draft, "brief")
        tasks.start_soon(draft, "thorough")
    return Final("\n".join(drafts))


@sound
async def races_two_asks(context):
    answers = []

    async def racer(style):
        answers.append((await context.ask(style, tools=[])).text)
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(racer, "Be quick.")
        tasks.start_soon(racer, "Be careful.")
    return Final(answers[0])


@sound
async def falls_back_when_a_task_fails(context):
    drafts = {}

    async def draft(style):
        drafts[style] = (await context.ask(style, tools=[])).text

    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(draft, "Be brief.")
            tasks.start_soon(draft, "Be thorough.")
    except* ProviderError:
        drafts = {"Any.": (await context.ask(tools=[])).text}
    return Final(json.dumps(drafts, sort_keys=True))


@sound
async def journals_chance_and_time(context):
    ticket = await context.once("ticket", lambda: str(uuid.uuid4()))
    started = await context.once("time", time.time)
    style = await context.once("style", lambda: random.choice(["brief", "thorough"]))
    reply = await context.ask(f"Be {style}.", tools=[])
    yield ToolCall("send", {"text": f"{ticket} {started} {context.run_id}"})
    yield Final(f"{ticket}: {reply.text}")


@sound
async def has_its_own_deadline(context):
    text = "Out of time."
    with anyio.move_on_after(30):
        while (reply := await context.ask()).tool_calls:
            yield reply.tool_calls
        text = reply.text
    yield Final(text)


@sound
async def retries_the_model(context):
    for attempt in range(3):
        try:
            with anyio.fail_after(60):
                reply = await context.ask()
            return reply.tool_calls or Final(reply.text)
        except (ProviderError, TimeoutError):
            await anyio.sleep(2**attempt)
    return Final("The model is down.")


@sound
async def retries_an_idempotent_tool(context):
    for _ in range(2):
        try:
            return Final((await context.call_tool("price", {"item": "tea"}))["amount"] * 2)
        except ToolError as error:
            if "denied" in str(error):
                break
    return Final("No price.")


@sound
async def reports_every_round(context):
    while True:
        yield ToolCall("send", {"text": "text"})
        if not (reply := await context.ask()).tool_calls:
            yield Final(reply.text)
        yield reply.tool_calls


@sound
async def cleans_up_when_cancelled(context):
    try:
        reply = await context.ask()
    except anyio.get_cancelled_exc_class():
        with anyio.CancelScope(shield=True), suppress(ToolError):
            await context.call_tool("price", {"item": "refund"})
        raise
    return reply.tool_calls or Final(reply.text)


@sound
async def vets_calls_first(context):
    while (reply := await context.ask()).tool_calls:
        if (await context.ask("Are those calls safe?", tools=[])).text.startswith("No"):
            context.messages += [Message("tool", "Unsafe.", call_id=call.id) for call in reply.tool_calls]
        else:
            yield reply.tool_calls
    yield Final(reply.text)


@sound
async def revises_until_approved(context):
    draft = (await context.ask(tools=[])).text
    while "APPROVED" not in (await context.ask(f"Reply APPROVED if this is good: {draft}", tools=[])).text:
        draft = (await context.ask([{"role": "user", "content": f"Improve: {draft}"}], tools=[])).text
        yield Continue()
    yield Final(draft)


class Decision(BaseModel):
    action: Literal["notify", "finish"]
    code: str = Field(pattern="^[A-Z]{3}-[0-9]+$")
    parts: list["Decision"] = []


@sound
async def follows_typed_decisions(context):
    with suppress(OutputError):
        decision = (await context.ask("What next?", tools=[], output_type=Decision)).output
        if decision and decision.action == "notify":
            return ToolCall("send", {"text": decision.code})
    return Final("Done.")


def no_network(request):
    raise AssertionError("a real model was asked")


EXPERT = Agent(id="expert", llm=no_network)


@sound
async def delegates(context):
    advice = await context.run_agent(EXPERT, context.input_text)
    return Final(await anyio.to_thread.run_sync(str.upper, advice))
