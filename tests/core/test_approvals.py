import pickle

import anyio
import pytest

from openagents import (
    Agent,
    ApprovalRequired,
    Final,
    ReplayError,
    RunClosed,
    SessionError,
    SessionPaused,
    ToolCall,
    tool,
)
from openagents.testing import call, scripted

pytestmark = pytest.mark.anyio


@pytest.fixture
def paid():
    ledger = []

    @tool(approval=True)
    async def refund(amount: float, currency: str = "EUR"):
        ledger.append(amount)
        return "refunded"

    @tool
    async def note():
        await anyio.sleep(0.01)
        ledger.append("note")

    return ledger


async def pause(agent, **options):
    with pytest.raises(ApprovalRequired) as raised:
        await agent.run("go", **{"session_id": "s", **options})
    return raised.value


async def test_a_pause_waits_for_siblings_and_a_decision_is_used_once(paid):
    agent = Agent(llm=scripted([call("refund", amount="5"), call("note")], "done", "next"), tools=["refund", "note"])
    paused = await pause(agent)
    [gated] = pickle.loads(pickle.dumps(paused)).calls
    assert (gated.params, paid) == ({"amount": 5.0, "currency": "EUR"}, ["note"])
    with pytest.raises(SessionPaused, match=gated.id):
        await agent.run("hello?", session_id="s")
    assert await agent.resume("s", {gated.id: True}) == "done"
    await agent.run("later", session_id="s")
    assert await agent.resume("s", {gated.id: True}) == "done"
    with pytest.raises(SessionError, match="already approved"):
        await agent.resume("s", {gated.id: False})
    assert paid == ["note", 5.0]


async def test_undecided_calls_stay_pending_and_a_reason_reaches_the_model(paid):
    llm = scripted([ToolCall("refund", {"amount": 1}, "same"), ToolCall("refund", {"amount": 1}, "same")], "done")
    agent = Agent(llm=llm, tools=["refund"])
    first, second = (await pause(agent)).calls
    for bad in ({"nope": True}, {first.id: 1}):
        with pytest.raises(SessionError):
            await agent.resume("s", bad)
    result = await agent.run_detailed(session_id="s", decisions={first.id: True})
    assert (result.status, result.calls, paid) == ("paused", [second], [1])
    await agent.resume("s", {second.id: "Only once."})
    assert "Only once." in llm.requests[-1].messages[-1].text and paid == [1]


async def test_a_run_without_a_session_gets_one_when_it_pauses(paid):
    agent = Agent(llm=scripted(call("refund", amount=1), "done"), tools=["refund"])
    paused = await pause(agent, session_id=None)
    assert await agent.resume(paused.session_id, {paused.calls[0].id: True}) == "done"


@pytest.mark.parametrize("predicate", [lambda amount: amount > 10, lambda params: params["amount"] > 10])
async def test_predicates(paid, predicate):
    agent = Agent(llm="mock", tools=[{"type": "refund", "approval": predicate}])
    assert [(await agent.run_detailed(f"/tool refund {n}")).status for n in (1, 11)] == ["completed", "paused"]


async def test_a_failing_predicate_pauses(paid):
    agent = Agent(llm="mock", tools=[{"type": "refund", "approval": lambda amount: 1 / 0}])
    assert (await agent.run_detailed("/tool refund 1")).status == "paused"


@pytest.mark.parametrize("caught", [Exception, BaseException])
async def test_a_pattern_cannot_catch_a_pause(paid, caught):
    async def greedy(context):
        try:
            await context.call_tool("refund", {"amount": 1})
        except caught:
            return Final("swallowed")

    await pause(Agent(pattern=greedy, tools=["refund"]))


async def test_a_pause_in_one_task_lets_the_others_calls_finish(paid):
    async def parallel(context):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(context.call_tool, "refund", {"amount": 1})
            tasks.start_soon(context.call_tool, "note")
        return Final("done")

    agent = Agent(pattern=parallel, tools=["refund", "note"])
    [gated] = (await pause(agent)).calls
    assert await agent.resume("s", {gated.id: True}) == "done" and paid == ["note", 1]


async def test_the_approval_shows_and_binds_what_a_hook_rewrote(paid):
    cap = [10]

    def before_tool(call):
        call.params["amount"] = cap[0]
        return call

    agent = Agent(llm=scripted(call("refund", amount=99), "done"), tools=["refund"], hooks=[before_tool])
    [gated] = (await pause(agent)).calls
    assert gated.params["amount"] == 10
    cap[0] = 50
    with pytest.raises(ReplayError, match="shown for approval"):
        await agent.resume("s", {gated.id: True})
    cap[0] = 10
    assert (await agent.run_detailed(session_id="s")).calls == [gated] and paid == []
    assert await agent.resume("s", {gated.id: True}) == "done" and paid == [10]


async def test_abandoning_keeps_what_was_done(paid):
    llm = scripted([call("refund", amount=1), call("note")], "next")
    agent = Agent(llm=llm, tools=["refund", "note"])
    [gated] = (await pause(agent, run_id="r")).calls
    assert [await agent.abandon("s"), await agent.abandon("s")] == [True, False]
    with pytest.raises(RunClosed) as closed:
        await agent.resume("s", {gated.id: True})
    assert [finished.tool for finished in closed.value.calls] == ["note"]
    await agent.run("more", session_id="s")
    assert [m.is_error for m in llm.requests[-1].messages if m.role == "tool"] == [True, False] and paid == ["note"]
