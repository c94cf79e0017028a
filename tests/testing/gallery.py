"""Subtly broken patterns, each with the law that it breaks. All of them work in a demo."""

import asyncio
import json
import random
import time
import uuid
from contextlib import suppress
from datetime import date

import anyio
from pydantic import BaseModel

from openagents import Context, Continue, Final, ProviderError, ToolCall, ToolError
from openagents.testing.laws import ACTIONS, ANSWERS, CANCELS, ENDS, ERRORS, REPEATS, REQUESTS, RESUMES, SESSIONS

BROKEN = {}


def breaks(law):
    def add(pattern):
        BROKEN[pattern.__name__] = pattern, law
        return pattern

    return add


def send(text: str, context: Context) -> str:
    """Send a message."""
    context.scratch["receipt"] = text
    raise AssertionError("a real tool ran")


TOOLS = [send, "calc"]


class Verdict(BaseModel):
    passed: bool
    faults: list[str]


@breaks(ENDS)
async def waits_for_every_tool_to_succeed(context):
    reply = await context.ask()
    if reply.tool_calls:
        return reply.tool_calls
    return Continue() if any(result["error"] for result in context.tool_results) else Final(reply.text)


@breaks(ENDS)
async def retries_any_exception(context):
    while True:
        with suppress(Exception):
            reply = await context.ask()
            return reply.tool_calls or Final(reply.text)


@breaks(ENDS)
async def waits_for_a_task_that_failed(context):
    done, replies = anyio.Event(), []

    async def think():
        with suppress(ProviderError):
            replies.append(await context.ask(tools=[]))
            done.set()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(think)
        await done.wait()
    return Final(replies[0].text)


@breaks(ACTIONS)
async def forgets_a_blank_reply(context):
    reply = await context.ask()
    if reply.tool_calls:
        return reply.tool_calls
    if reply.text.strip():
        return Final(reply.text)


@breaks(ACTIONS)
async def gives_up_without_an_answer(context):
    for _ in range(5):
        if not (reply := await context.ask()).tool_calls:
            yield Final(reply.text)
        yield reply.tool_calls


@breaks(ACTIONS)
async def misspells_a_rare_action(context):
    reply = await context.ask()
    if reply.text.startswith("ESCALATE"):
        return {"type": "finish", "content": "A person will call you."}
    return reply.tool_calls or {"type": "final", "content": reply.text}


@breaks(ERRORS)
async def takes_the_last_line(context):
    reply = await context.ask()
    return reply.tool_calls or Final(reply.text.splitlines()[-1])


@breaks(ERRORS)
async def trusts_what_looks_like_json(context):
    reply = await context.ask()
    return reply.tool_calls or Final(json.loads(reply.text) if reply.text.startswith("{") else reply.text)


@breaks(ERRORS)
async def assumes_that_tools_succeed(context):
    while (reply := await context.ask()).tool_calls:
        results = yield reply.tool_calls
        context.state["characters"] = sum(len(r["result"]) for r in results if r["tool_id"] == "send")
    yield Final(reply.text)


@breaks(ERRORS)
async def assumes_that_a_critic_gives_reasons(context):
    draft = await context.ask(tools=[])
    verdict = (await context.ask("Judge it.", tools=[], output_type=Verdict)).output
    if verdict and not verdict.passed:
        draft = await context.ask(f"Mend this: {verdict.faults[0]}", tools=[])
    return Final(draft.text)


@breaks(ERRORS)
async def backs_off_with_asyncio(context):
    try:
        reply = await context.ask()
    except ProviderError:
        await asyncio.sleep(30)
        reply = await context.ask()
    return reply.tool_calls or Final(reply.text)


@breaks(ERRORS)
async def keeps_a_set_in_state(context):
    reply = await context.ask()
    for call in reply.tool_calls:
        context.state.setdefault("used", set()).add(call.tool)
    return reply.tool_calls or Final(reply.text)


@breaks(REQUESTS)
async def runs_only_the_first_call(context):
    while (reply := await context.ask()).tool_calls:
        yield reply.tool_calls[0]
    yield Final(reply.text)


@breaks(REQUESTS)
async def trims_its_own_messages(context):
    reply = await context.ask(context.messages[-4:], keep=True)
    return reply.tool_calls or Final(reply.text)


@breaks(RESUMES)
async def makes_up_a_reference(context):
    reply = await context.ask(tools=[])
    yield ToolCall("send", {"text": f"{uuid.uuid4()}: {reply.text}"})
    yield Final(reply.text)


@breaks(RESUMES)
async def tells_the_model_the_date(context):
    reply = await context.ask(f"Today is {date.today()}.", tools=[])
    return Final(reply.text)


@breaks(RESUMES)
async def checks_one_answer_in_ten(context):
    reply = await context.ask(tools=[])
    if random.random() < 0.1:
        reply = await context.ask("Check that.", tools=[])
    return Final(reply.text)


@breaks(RESUMES)
async def reads_what_a_tool_left_in_scratch(context):
    reply = await context.ask()
    return reply.tool_calls or Final([reply.text, context.scratch.get("receipt")])


@breaks(RESUMES)
async def watches_the_clock(context):
    deadline = time.monotonic() + 60
    while (reply := await context.ask()).tool_calls and time.monotonic() < deadline:
        yield reply.tool_calls
    yield Final(reply.text)


@breaks(REPEATS)
async def retries_failed_calls(context):
    while (reply := await context.ask()).tool_calls:
        results = yield reply.tool_calls
        yield [call for call, result in zip(reply.tool_calls, results, strict=True) if result["error"]]
    yield Final(reply.text)


@breaks(REPEATS)
async def sends_again_when_the_outcome_is_unknown(context):
    reply = await context.ask(tools=[])
    try:
        await context.call_tool("send", {"text": reply.text})
    except ToolError as error:
        if "interrupted" in str(error):
            await context.call_tool("send", {"text": reply.text})
    return Final(reply.text)


class Draft(BaseModel):
    text: str


@breaks(REPEATS)
async def plans_again_and_resends(context):
    for _ in range(2):
        plan = (await context.ask("What shall I send?", tools=[], output_type=Draft)).output
        if plan is None or not (yield ToolCall("send", {"text": plan.text}))["error"]:
            break
    yield Final("Done")


@breaks(REPEATS)
async def will_not_take_no_for_an_answer(context):
    result = yield ToolCall("calc", {"expression": "1 + 1"})
    if "denied" in (result["error"] or ""):
        yield ToolCall("calc", {"expression": "1 + 1"})
    yield Final("Done")


@breaks(SESSIONS)
class KeepsTheQuestionOnSelf:
    async def react(self, context):
        self.question = context.input_text
        reply = await context.ask()
        return reply.tool_calls or Final(f"{self.question}: {reply.text}")


@breaks(SESSIONS)
class PlansOnlyOnce:
    plan = None

    async def react(self, context):
        self.plan = self.plan or (await context.ask("Make a plan.", tools=[])).text
        return Final((await context.ask(f"Follow {self.plan}", tools=[])).text)


@breaks(SESSIONS)
class CountsRoundsOnSelf:
    rounds = 0

    async def react(self, context):
        self.rounds += 1
        reply = await context.ask(tools=[] if self.rounds > 3 else None)
        if reply.tool_calls:
            return reply.tool_calls
        rounds, self.rounds = self.rounds, 0
        return Final(f"{reply.text} ({rounds} rounds)")


@breaks(CANCELS)
async def apologizes_for_anything(context):
    try:
        reply = await context.ask()
    except BaseException:
        return Final("Sorry.")
    return reply.tool_calls or Final(reply.text)


@breaks(CANCELS)
async def returns_from_finally(context):
    text = "No answer."
    try:
        text = (await context.ask(tools=[])).text
    finally:
        return Final(text)  # noqa: B012


@breaks(CANCELS)
async def catches_everything_around_tools(context):
    while (reply := await context.ask()).tool_calls:
        try:
            yield reply.tool_calls
        except BaseException:
            break
    yield Final(reply.text)


@breaks(CANCELS)
async def sleeps_through_it(context):
    reply = await context.ask(tools=[])
    with suppress(BaseException):
        await anyio.sleep(1)
    return Final(reply.text)


@breaks(CANCELS)
async def shields_all_of_its_work(context):
    with anyio.CancelScope(shield=True):
        await context.ask(tools=[])
        reply = await context.ask("Improve it.", tools=[])
    return Final(reply.text)


@breaks(ANSWERS)
async def waits_for_a_word_that_it_never_asked_for(context):
    reply = await context.ask()
    return reply.tool_calls or (Final(reply.text) if reply.text.endswith("<END>") else Continue())


@breaks(ANSWERS)
async def loses_the_answer(context):
    reply = await context.ask()
    return reply.tool_calls or Final(reply.output)
