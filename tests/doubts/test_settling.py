"""`settle` records what really happened to a call in doubt."""

import pytest

from openagents import Agent, ApprovalRequired, Final, SessionError, ToolCall
from openagents.testing import call, scripted
from tests.doubts.bank import Bank, Insistent, cut_off, in_doubt, teller

pytestmark = pytest.mark.anyio

DONE, FAILED = {"result": "receipt from the bank"}, {"error": "the bank never got it"}


async def paused(agent):
    [repeat] = (await agent.run_detailed("100", session_id="s")).calls
    return repeat.repeats[0], repeat.id


@pytest.mark.parametrize(("outcome", "answer", "payments"), [(DONE, DONE["result"], 1), (FAILED, "receipt 2", 2)])
async def test_an_equal_repeat_gets_the_result_or_runs(store, outcome, answer, payments):
    agent = teller(bank := Bank(), session=store)
    doubt, _ = await paused(agent)
    await agent.runtime.settle("s", {doubt: outcome})
    assert await in_doubt(agent) == [] and (await agent.runtime.session("s")).status == "paused"
    assert await agent.resume("s") == answer and len(bank.paid) == payments


async def test_a_yes_from_someone_who_missed_the_settlement_pays_nothing():
    agent = teller(bank := Bank())
    doubt, repeat = await paused(agent)
    await agent.runtime.settle("s", {doubt: DONE})
    assert [await agent.resume("s", {repeat: True}) for _ in range(2)] == [DONE["result"]] * 2
    assert bank.paid == [100]


async def test_a_reworded_repeat_of_a_call_that_took_effect_still_waits():
    agent = teller(bank := Bank(), llm := Insistent(rewords=True))
    doubt, repeat = await paused(agent)
    await agent.runtime.settle("s", {doubt: DONE})
    with pytest.raises(ApprovalRequired):
        await agent.resume("s")
    await agent.resume("s", {repeat: False})
    assert DONE["result"] in llm.read and bank.paid == [100]


async def test_a_repeat_that_needs_approval_anyway_is_not_approved_by_a_failure():
    agent = teller({"impl": (bank := Bank()), "approval": True})
    [first] = (await agent.run_detailed("100", session_id="s")).calls
    await agent.run_detailed(session_id="s", decisions={first.id: True})
    await agent.runtime.settle("s", {first.id: FAILED})
    assert (await agent.run_detailed(session_id="s")).status == "paused" and bank.paid == [100]


async def test_a_call_that_a_crash_cut_off_gets_its_result_on_resuming(store):
    await cut_off(store)
    agent = teller(bank := Bank(lost=0), session=store)
    [doubt] = await in_doubt(agent)
    await agent.runtime.settle("s", {doubt.id: DONE})
    assert (await agent.runtime.session("s")).detail == "cancelled"
    assert await agent.resume("s") == DONE["result"] and bank.paid == [] and await in_doubt(agent) == []


@pytest.mark.parametrize("outcome", [DONE, FAILED])
async def test_after_the_run_the_next_turn_is_told_and_a_rewind_does_not_forget(store, outcome):
    llm = scripted(call("pay", cents=100), "Unsure.", "Noted.", "Noted again.", call("pay", cents=100), "Paid.")
    agent = teller(bank := Bank(), llm, session=store)
    first = await agent.run_detailed("one", session_id="s")
    [doubt] = await in_doubt(agent)
    await agent.runtime.settle("s", {doubt.id: outcome}, by="the night shift")
    info = await agent.runtime.session("s")
    assert (info.turns, info.status, info.run_id, info.in_doubt) == (1, "completed", first.run_id, [])
    assert await agent.resume("s") == "Unsure."

    [told] = outcome.values()
    await agent.run("two", session_id="s")
    await agent.runtime.rewind("s", 1)
    await agent.run("two again", session_id="s")
    assert await agent.run("three", session_id="s") == "Paid." and bank.paid == [100, 100]
    assert [sum(told in x.text for x in request.messages) for request in llm.requests[2:5]] == [1, 1, 1]
    assert [turn.input for turn in await agent.runtime.transcript("s")] == ["one", "two again", "three"]


async def test_settling_again_is_safe_and_a_conflict_or_a_slip_stores_nothing():
    agent = teller(Bank())
    doubt, _ = await paused(agent)
    for outcomes, fault in [
        ({doubt: DONE, "other": DONE}, "No call 'other' is in doubt"),
        ({doubt: True}, "must be"),
        ({doubt: DONE | FAILED}, "must be"),
        ({doubt: {"error": 5}}, "must be"),
    ]:
        with pytest.raises(SessionError, match=fault):
            await agent.runtime.settle("s", outcomes)
    assert len(await in_doubt(agent)) == 1
    for _ in range(2):
        await agent.runtime.settle("s", {doubt: {"result": None}})
    with pytest.raises(SessionError, match="already settled"):
        await agent.runtime.settle("s", {doubt: FAILED})
    with pytest.raises(SessionError, match="no session"):
        await agent.runtime.settle("nobody", {doubt: DONE})


@pytest.mark.parametrize("outcome", [{"result": "card 4242"}, {"error": "card 4242"}])
async def test_hooks_guard_what_the_model_is_told_and_subscribers_hear_who_settled(outcome, tmp_path):
    class Mask:
        async def after_tool(self, result):
            return result.replace("4242", "****")

        async def on_tool_error(self, error):
            return error.replace("4242", "****")

    llm = scripted(call("pay", cents=100), "Unsure.", "Noted.")
    subscribers = [{"type": "audit_log", "config": {"path": tmp_path / "audit.jsonl"}}, "otel", "console"]
    async with teller(Bank(), llm, hooks=[Mask()], subscribers=subscribers) as agent:
        await agent.run("one", session_id="s")
        [doubt] = await in_doubt(agent)
        for _ in range(2):
            await agent.runtime.settle("s", {doubt.id: outcome}, by="the night shift")
        await agent.run("two", session_id="s")
    audit = (tmp_path / "audit.jsonl").read_text()
    assert "card ****" in str(llm.requests[-1]) and "card 4242" not in str([llm.requests, audit])
    assert audit.count("doubt.settled") == audit.count("the night shift") == 1


async def test_deleting_a_session_names_its_doubts_in_the_log(caplog):
    agent = teller(Bank())
    doubt, _ = await paused(agent)
    await agent.runtime.delete_session("s")
    assert f"still in doubt: pay (id {doubt})" in caplog.text


@pytest.mark.parametrize(("lost", "status"), [(1, "completed"), (2, "paused")])
async def test_a_failure_lets_waiting_repeats_run_only_until_one_falls_in_doubt(lost, status):
    llm = scripted(call("pay", cents=1), [call("pay", cents=1)] * 2, "Done.")
    agent = teller({"impl": (bank := Bank(lost)), "sequential": True}, llm)
    [doubt] = (await agent.run_detailed("go", session_id="s")).calls[0].repeats
    await agent.runtime.settle("s", {doubt: FAILED})
    assert [(await agent.run_detailed(session_id="s")).status for _ in range(2)] == [status] * 2
    assert len(bank.paid) == (3 if status == "completed" else 2)


async def test_a_pattern_that_knows_nothing_of_a_settlement_does_not_pay_again():
    async def careless(context):
        first = yield ToolCall("pay", {"cents": 1})
        yield ToolCall("sign")
        await context.ask()
        if first.outcome == "unknown":
            yield ToolCall("pay", {"cents": 1})
        yield Final("done")

    bank, sign = Bank(), {"id": "sign", "impl": lambda: "signed", "approval": True}
    agent = Agent(llm=scripted("Noted."), tools=[bank, sign], pattern=careless)
    [pending] = (await agent.run_detailed("go", session_id="s")).calls
    [doubt] = await in_doubt(agent)
    await agent.runtime.settle("s", {doubt.id: DONE})
    [repeat] = (await agent.run_detailed(session_id="s", decisions={pending.id: True})).calls
    assert "settled as done" in repeat.reason and bank.paid == [1]
    assert await agent.resume("s", {repeat.id: True}) == "done" and bank.paid == [1, 1]
