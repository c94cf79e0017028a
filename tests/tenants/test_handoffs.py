"""One agent hands its run, and the session, to another."""

from contextlib import suppress

import anyio
import pytest

from openagents import (
    Agent,
    ConfigError,
    Final,
    LimitExceeded,
    OpenAgentsError,
    Refused,
    Reply,
    Runtime,
    SessionError,
    ToolCall,
)
from openagents.builtins.stores.in_memory import InMemoryStore
from openagents.testing import call, scripted
from tests.promises.plans import faults_of
from tests.promises.world import stepwise

pytestmark = pytest.mark.anyio

TO_BILLING, TO_TECH, TO_TRIAGE = (call(f"transfer_to_{name}") for name in ("billing", "tech", "triage"))


async def give_back():
    return "refunded"


refund = {"id": "refund", "impl": give_back, "approval": True}


async def note():
    return "noted"


def desk(triage, billing=(), tech=(), store=None, **triage_fields):
    """Three agents that may hand to each other, with a script each."""
    models = {"triage": scripted(*triage), "billing": scripted(*billing), "tech": scripted(*tech)}
    common = {"tools": [refund, note]}
    agents = [
        {"id": name, "instructions": f"You are {name}.", "llm": llm, "handoffs": sorted({*models} - {name}), **common}
        for name, llm in models.items()
    ]
    agents[0] |= triage_fields
    return Runtime.from_config({"agents": agents, "session": store}), models


def send(runtime, text="go", agent_id="triage", **options):
    return runtime.run_detailed(text, agent_id=agent_id, session_id="s", **options)


def approve(runtime, paused):
    return runtime.run_detailed(session_id="s", decisions={each.id: True for each in paused.calls})


def told(result):
    return [message.text for message in result.messages if message.role == "tool"]


async def test_the_target_answers_in_the_same_run_and_keeps_the_session():
    runtime, models = desk([Reply("One moment.", [TO_BILLING])], ["Paid.", "Again."], ["Tech here."])
    async with runtime.stream("go", agent_id="triage", session_id="s", run_id="r") as stream:
        events = [event async for event in stream]
    assert [(x.name, x.agent_id) for x in events if x.name.startswith("run.")] == [
        ("run.started", "triage"),
        ("run.handed_off", "triage"),
        ("run.completed", "billing"),
    ]
    assert [x.data["text"] for x in events if x.name == "model.delta"] == ["One moment.", "Paid."]
    assert [x.text for x in models["billing"].requests[0].messages[:3]] == ["You are billing.", "go", "One moment."]
    assert (await send(runtime, agent_id="tech")).agent_id == "tech"
    assert (await send(runtime, "more", run_id="later")).output == "Again."
    assert [turn.agent_id for turn in await runtime.transcript("s")] == ["billing", "tech", "billing"]
    for text, run_id in [("go", "r"), ("more", "later")]:
        assert (await send(runtime, text, run_id=run_id)).agent_id == "billing"
        with pytest.raises(SessionError, match="different input or agent"):
            await send(runtime, text, "billing", run_id=run_id)


async def test_an_unfinished_run_is_retried_only_by_the_agent_first_addressed():
    runtime, _ = desk([TO_BILLING], [call("refund"), "Paid."])
    paused = await send(runtime, run_id="r")
    assert paused.agent_id == paused.calls[0].agent_id == (await runtime.session("s")).agent_id == "billing"
    assert (await send(runtime, run_id="r")).calls == paused.calls
    with pytest.raises(OpenAgentsError, match="triage"):
        await send(runtime, agent_id="billing", run_id="r")
    assert await runtime.resume("s", {paused.calls[0].id: True}, agent_id="billing") == "Paid."


async def one_by_one(context):
    while (reply := await context.ask()).tool_calls:
        for each in reply.tool_calls:
            yield each
    yield Final(reply.text)


async def calling(context):
    while (reply := await context.ask()).tool_calls:
        for each in reply.tool_calls:
            with suppress(OpenAgentsError):
                await context.call_tool(each.tool, each.params)
    return Final(reply.text)


@pytest.mark.parametrize("pattern", ["react", "plan_execute", "reflexion", stepwise, one_by_one, calling])
async def test_the_first_transfer_wins_once_all_the_calls_of_its_reply_have_ended(pattern):
    plan = ['{"steps": ["Pass it on", "Never reached"]}'] * (pattern == "plan_execute")
    calls = [TO_BILLING, TO_TECH, call("refund"), call("note")]
    runtime, models = desk([*plan, calls], [call("refund"), "Paid."], pattern=pattern)
    paused = await send(runtime)
    assert paused.agent_id == "triage"
    done = await approve(runtime, await approve(runtime, paused))
    assert (done.output, done.agent_id) == ("Paid.", "billing")
    assert told(done)[1].startswith("Not transferred") and told(done)[2:] == ["refunded", "noted", "refunded"]
    assert not faults_of(models["billing"].requests[-1].messages)


@pytest.mark.parametrize(
    ("pattern", "lines"),
    [("plan_execute", ['{"steps": ["Pay"]}', call("refund"), "Did."]), ("reflexion", [call("refund")])],
)
async def test_the_target_works_by_its_own_pattern(pattern, lines):
    llm = scripted(*lines, "Paid.", '{"passed": true, "feedback": ""}')
    billing = Agent(id="billing", llm=llm, pattern=pattern, tools=[refund])
    triage = Agent(llm=scripted(TO_BILLING), handoffs=[billing])
    done = await approve(triage, await triage.run_detailed("go", session_id="s"))
    assert (done.output, told(done)[1:]) == ("Paid.", ["refunded"])


@pytest.mark.parametrize("maker", ["pattern", "tool", "once", "answered", "task"])
async def test_a_transfer_that_code_makes_holds_through_a_resume(maker):
    async def escalate(context):
        return await context.call_tool("transfer_to_billing")

    async def steps(context):
        yield Final(await escalate(context))

    async def transfer_and_ask(context):
        await escalate(context)
        await context.ask()

    async def pattern(context):
        if maker == "once":
            await context.once("escalate", lambda: escalate(context))
        elif maker == "task":
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(transfer_and_ask, context)
        else:
            answered = context.answer_with(ToolCall("script"), steps)
            yield {"pattern": TO_BILLING, "tool": call("escalate"), "answered": answered}[maker]
        yield call("note")

    runtime, _ = desk([], [call("refund"), "Paid."], pattern=pattern, tools=[escalate, note])
    done = await approve(runtime, await send(runtime))
    assert done.output == "Paid." and "noted" not in told(done)


async def test_a_refused_transfer_loses_and_the_hook_guards_the_next_agent_too():
    class NoBilling:
        async def before_tool(self, call):
            if call.tool == "transfer_to_billing":
                raise Refused("Closed.")

    runtime, _ = desk([[TO_BILLING, TO_TECH]], ["Paid."], [TO_BILLING, "No."], hooks=[NoBilling()])
    assert [text[-10:] for text in told(await send(runtime))] == ["Closed.", 'th "tech".', "Closed."]


async def test_agents_hand_back_and_forth_within_the_limits_of_the_run():
    runtime, _ = desk([TO_BILLING] * 3 + ["7"], [TO_TRIAGE] * 3, runtime={"max_steps": 3})
    with pytest.raises(LimitExceeded, match=r"max_steps \(3\)"):
        await send(runtime, output_type=int)
    assert await runtime.resume("s", limits={"max_steps": 10}, output_type=int) == 7


async def test_the_output_type_binds_the_target():
    runtime, _ = desk([TO_BILLING], ["seven", "7"], output_schema={"type": "integer"})
    assert (await send(runtime)).output == 7


async def test_a_runs_llm_is_still_its_agents_when_the_run_comes_back():
    runtime, _ = desk(["from the operator's model"], [TO_TRIAGE])
    assert (await send(runtime, llm=scripted(TO_BILLING, "from the tenant's"))).output == "from the tenant's"


@pytest.mark.parametrize("ending", ["abandon", "new message"])
async def test_a_closed_run_leaves_the_session_with_its_holder_while_that_exists(ending):
    store = InMemoryStore()
    runtime, _ = desk([TO_BILLING], [OSError("down"), "Back."], store=store)
    with pytest.raises(OpenAgentsError):
        await send(runtime)
    if ending == "abandon":
        await runtime.abandon("s")
    assert (await send(runtime, "hello?")).output == "Back."
    assert [turn.agent_id for turn in await runtime.transcript("s")] == ["billing"] * 2
    assert await Agent(id="triage", llm=scripted("Alone."), session=store).run("hi", session_id="s") == "Alone."


async def test_agent_objects_hold_the_session_at_any_depth():
    tech = Agent(id="技术 支持", llm=scripted("Fixed.", call("refund"), "Paid."), tools=[refund])
    billing = Agent(id="billing", llm=scripted(call("transfer_to_技术 支持")), handoffs=[tech])
    triage = Agent(llm=scripted(TO_BILLING), handoffs=[billing])
    assert await triage.run("go", session_id="s") == "Fixed."
    assert (await approve(triage, await triage.run_detailed("more", session_id="s"))).output == "Paid."


async def test_a_sub_agents_handoff_ends_with_its_call():
    lines = [call("tech", task="help"), call("refund"), "Done.", "Still triage."]
    tools = [{"id": "tech", "type": "agent", "config": {"agent_id": "tech"}}, refund]
    runtime, _ = desk(lines, [call("refund"), "Paid."], [TO_BILLING], tools=tools)
    paused = await send(runtime)
    assert (paused.agent_id, paused.calls[0].agent_id) == ("triage", "billing")
    done = await approve(runtime, await approve(runtime, paused))
    assert (done.output, done.agent_id, told(done)) == ("Done.", "triage", ["Paid.", "refunded"])
    assert (await send(runtime)).output == "Still triage."


def test_a_handoff_that_cannot_work_is_refused_at_load():
    for handoffs, words in [
        (["biling"], r'agents\[0\].handoffs\[0\]: there is no other agent "biling".*Did you mean "billing"'),
        (["triage"], 'no other agent "triage"'),
        ([7], r"handoffs\[0\]: give the id"),
        ("billing", r"agents\[0\].handoffs"),
        (["billing", "billing"], 'already has a tool "transfer_to_billing"'),
        ([Agent(id="tech")], 'two of the agents have the id "tech"'),
        ([Agent(id="other", handoffs=[Agent(id="triage")])], 'two of the agents have the id "triage"'),
    ]:
        with pytest.raises(ConfigError, match=words):
            desk([], handoffs=handoffs)


async def test_a_script_can_hand_off_and_ends_first():
    pytest.importorskip("pydantic_monty")
    script = call("run_code", code="await transfer_to_billing()\nawait refund()")
    runtime, _ = desk([script], [call("refund"), "Paid."], pattern="code_act")
    async with runtime:
        done = await approve(runtime, await approve(runtime, await send(runtime)))
    assert (done.output, told(done)) == ("Paid.", ["refunded"] * 2)
