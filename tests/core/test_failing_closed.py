"""What was hidden, masked, withheld or not approved stays so."""

from contextlib import suppress
from dataclasses import replace

import anyio
import pytest

from openagents import Agent, Final, ProviderError, ReplayError, ToolCall, ToolError, tool
from openagents.display import trace_page
from openagents.testing import call, scripted

pytestmark = pytest.mark.anyio
CARD = "4111-1111"
WAYS = {
    "as is": lambda asked: asked,
    "copied": lambda asked: ToolCall(asked.tool, {**asked.params}),
    "spelt out": lambda asked: ToolCall("wipe", {"path": "/"}),
    "as a dict": lambda asked: {"type": "tool_call", "tool": asked.tool, "params": asked.params},
    "changed": lambda asked: replace(asked, params={"path": "/home"}),
    "copied and changed": lambda asked: ToolCall(asked.tool, {"path": "/home"}),
}


@pytest.mark.parametrize("hidden_by", ["ask", "hook", "side question"])
@pytest.mark.parametrize("way", [*WAYS, "call_tool", "retried", "resumed"])
async def test_a_tool_that_was_not_offered_does_not_run_unless_the_pattern_itself_calls_it(hidden_by, way):
    wiped = []

    async def wipe(path: str):
        wiped.append(path)

    @tool(approval=True)
    async def lookup():
        return "found"

    class Hide:
        async def before_model(self, request):
            request.tools = [each for each in request.tools if each.name != "wipe"]

    async def pattern(context):
        question = ["Well?"] if hidden_by == "side question" else []
        [asked] = (await context.ask(*question, **({} if hidden_by == "hook" else {"tools": ["lookup"]}))).tool_calls
        if way == "resumed":
            yield ToolCall("lookup")
        if way == "call_tool":
            with suppress(ToolError):
                await context.call_tool(asked.tool, asked.params)
        else:
            for _ in range(1 + (way == "retried")):
                yield WAYS.get(way, WAYS["as is"])(asked)
        error = context.tool_results[-1]["error"]
        yield ToolCall("wipe", {"path": "own"})
        yield Final(str(error))

    hooks = [Hide()] if hidden_by == "hook" else []
    agent = Agent(llm=scripted(call("wipe", path="/")), tools=[wipe, lookup], pattern=pattern, hooks=hooks)
    result = await agent.run_detailed("go", session_id="s")
    output = await agent.resume("s", {result.calls[0].id: True}) if way == "resumed" else result.output
    assert wiped == ["own"]
    assert output.startswith('Unknown tool "wipe"')


@pytest.mark.parametrize("other", [True, False])
@pytest.mark.parametrize("amounts", [(500, 5), (5, 500)])
async def test_an_approval_that_fails_stores_none_of_the_decisions_sent_with_it(amounts, other):
    paid, cap = [], [1000]

    @tool(approval=True)
    async def refund(amount: int):
        paid.append(amount)

    class Cap:
        async def before_tool(self, call):
            call.params["amount"] = min(call.params["amount"], cap[0])

    agent = Agent(llm=scripted([call("refund", amount=n) for n in amounts], "done"), tools=[refund], hooks=[Cap()])
    calls = (await agent.run_detailed("go", session_id="s")).calls
    cap[0] = 100
    with pytest.raises(ReplayError):
        await agent.resume("s", {each.id: each.params["amount"] == 500 or other for each in calls})
    cap[0] = 1000
    assert ((await agent.run_detailed(session_id="s")).calls, paid) == (calls, [])
    assert await agent.resume("s", {each.id: each.params["amount"] == 5 for each in calls}) == "done"
    assert paid == [5]


async def test_a_fallback_gets_none_of_the_headers_query_and_body_of_an_ask():
    options = {"headers": {"Authorization": "key"}, "query": {"key": "key"}, "body": {"model": "first"}}
    seen = []

    async def first(request):
        seen.append(request.options)
        raise ProviderError("down")

    async def second(request):
        seen.append(request.options)
        return "ok"

    async def pattern(context):
        yield Final((await context.ask(tool_choice="none", **options)).text)

    agent = Agent(llm={"provider": first, "fallbacks": [{"provider": second}]}, pattern=pattern)
    assert await agent.run("go") == "ok"
    assert seen == [{"tool_choice": "none", **options}, {"tool_choice": "none"}]


class AfterModel:
    async def after_model(self, reply):
        return replace(reply, text=reply.text.replace(CARD, "****"))


class OnOutput:
    async def on_output(self, output):
        return output.replace(CARD, "****")


class AfterTool:
    async def after_tool(self, result):
        return result.replace(CARD, "****")


@pytest.mark.parametrize("ending", ["completed", "cut in the reply", "cut after the reply"])
@pytest.mark.parametrize("hook", [AfterModel, OnOutput, AfterTool])
async def test_masked_text_is_in_no_event_transcript_or_trace(hook, ending):
    async def cut_off(now):
        if ending == now:
            scope.cancel()
            await anyio.sleep_forever()

    async def teller(request):
        if request.on_delta:
            request.on_delta("text", f"It is {CARD}")
        await cut_off("cut in the reply")
        return f"It is {CARD}"

    async def pattern(context):
        reply = await context.ask()
        await cut_off("cut after the reply")
        yield Final(reply.text)

    if hook is AfterTool:
        llm = scripted(call("teller", task="tell"), lambda request: request.messages[-1].text)
        agent = Agent(llm=llm, tools=[Agent(id="teller", llm=teller, pattern=pattern)], hooks=[hook()])
    else:
        agent = Agent(llm=teller, pattern=pattern, hooks=[hook()])
    events = []
    agent.events.subscribe("*", events.append)
    with anyio.CancelScope() as scope:
        assert await agent.run("go", session_id="s") == "It is ****"
    assert scope.cancelled_caught == (ending != "completed")
    shown = [await agent.runtime.transcript("s"), trace_page(await agent.runtime.records("s"))]
    await agent.abandon("s")
    shown.append(await agent.runtime.transcript("s"))
    await agent.aclose()
    assert events
    assert CARD not in repr([events, shown])


@pytest.mark.parametrize("pattern", ["reflexion", "plan_execute"])
async def test_a_second_pass_does_not_repeat_a_call_whose_result_was_withheld(pattern):
    charges, charge_it, plan = [], call("charge"), '{"steps": ["Charge."]}'

    async def charge():
        charges.append(1)

    class Withhold:
        async def after_tool(self, result):
            raise ValueError("no")

    failed, passed = '{"passed": false, "feedback": "No."}', '{"passed": true, "feedback": ""}'
    lines = {
        "reflexion": [charge_it, "Unsure.", failed, "A lesson.", charge_it, "Done.", passed],
        "plan_execute": [plan, charge_it, "FAILED", plan, charge_it, "Charged.", "Done."],
    }
    agent = Agent(llm=scripted(*lines[pattern]), tools=[charge], hooks=[Withhold()], pattern=pattern)
    assert (await agent.run("go"), charges) == ("Done.", [1])


async def test_a_run_id_without_a_session_names_one_of_its_own():
    paid = []

    async def pay():
        paid.append(1)

    agent = Agent(llm="mock", tools=[pay])
    first = await agent.run_detailed("/tool pay", run_id="r")
    again = await (await agent.start("/tool pay", run_id="r")).result()
    other = await agent.run_detailed("/tool pay", run_id="other")
    assert first.session_id == again.session_id != other.session_id and paid == [1, 1]


async def test_a_stream_ends_with_the_answer_and_not_the_draft():
    async def pattern(context):
        await context.ask()
        yield Final("The answer.")

    async with Agent(llm=scripted("A draft."), pattern=pattern).stream("go") as stream:
        said = [event.data["text"] async for event in stream if event.name == "model.delta"]
    assert "".join(said) == "A draft.\n\nThe answer."
