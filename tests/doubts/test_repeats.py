"""A repeat of a call in doubt waits for a person, whoever makes it."""

import json
from contextlib import suppress
from urllib.error import HTTPError

import anyio
import pytest

from openagents import Agent, ApprovalRequired, Final, SessionPaused, ToolCall, ToolError
from openagents.testing import call, scripted
from tests.doubts.bank import Bank, Insistent, cut_off, in_doubt, teller

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("rewords", [False, True])
async def test_the_model_pays_once_and_approving_its_repeat_ends_the_doubt(store, rewords):
    agent = teller(bank := Bank(), Insistent(rewords), session=store)
    async with agent.stream("100", session_id="s") as stream:
        [asked] = [event.data async for event in stream if event.name == "approval.requested"]
    [repeat], [doubt] = stream.result.calls, await in_doubt(agent)
    assert bank.paid == [100] and doubt.params["cents"] == 100 and repeat.repeats == (doubt.id,)
    assert all(word in repeat.reason for word in ("in doubt", "read_only", "idempotent", doubt.id))
    assert asked["reason"] == repeat.reason == (await agent.runtime.session("s")).calls[0].reason

    assert await agent.resume("s", {repeat.id: True}) == "receipt 2"
    assert await in_doubt(agent) == [] and await agent.run("100", session_id="s") == "receipt 3"


@pytest.mark.parametrize("decision", [False, {"result": "fine"}, {"error": "no"}])
async def test_other_decisions_leave_the_doubt(decision):
    agent = teller(bank := Bank())
    [repeat] = (await agent.run_detailed("100", session_id="s")).calls
    await agent.resume("s", {repeat.id: decision})
    assert len(await in_doubt(agent)) == 1 and bank.paid == [100]


async def test_a_run_without_a_session_pauses_in_one_of_its_own():
    with pytest.raises(ApprovalRequired, match="in doubt") as pause:
        await (agent := teller(Bank())).run("100")
    assert len(await in_doubt(agent, pause.value.session_id)) == 1


async def test_a_crash_puts_the_call_in_doubt_before_anyone_resumes(store):
    await cut_off(store)
    agent = teller(bank := Bank(lost=0), session=store)
    [doubt] = await in_doubt(agent)
    [repeat] = (await agent.run_detailed(session_id="s")).calls
    assert repeat.repeats == (doubt.id,) and bank.paid == []


async def test_a_call_that_is_running_is_not_in_doubt(store):
    async def pay(cents: int):
        return await in_doubt(agent)

    agent = teller(pay, session=store)
    assert await agent.run("100", session_id="s") == "[]"


@pytest.mark.parametrize("again", [{"cents": 100}, {"cents": "100"}, {"memo": "", "cents": 100}])
async def test_a_later_turn_is_held_only_for_equal_arguments(store, again):
    llm = scripted(call("pay", cents=100), "Unsure.", call("pay", cents=7), "Paid.", call("pay", **again))
    agent = teller(bank := Bank(), llm, session=store)
    assert [await agent.run(text, session_id="s") for text in ("one", "two")] == ["Unsure.", "Paid."]
    assert (await agent.run_detailed("three", session_id="s")).status == "paused" and bank.paid == [100, 7]


async def test_a_hook_that_stamps_each_call_does_not_hide_a_repeat():
    async def before_tool(call, context):
        return ToolCall(call.tool, call.params | {"memo": context.run_id})

    agent = teller(Bank(), scripted(call("pay", cents=1), "Unsure.", call("pay", cents=1)), hooks=[before_tool])
    await agent.run("one", session_id="s")
    assert (await agent.run_detailed("two", session_id="s")).status == "paused"


async def test_a_new_message_closes_a_run_that_waits_only_to_repeat(store):
    agent = teller(bank := Bank(), session=store)
    await agent.run_detailed("100", session_id="s")
    assert await agent.run("never mind", session_id="s") == "never mind"
    assert [turn.status for turn in await agent.runtime.transcript("s")] == ["closed", "completed"]
    assert len(await in_doubt(agent)) == 1 and bank.paid == [100]


async def test_a_repeat_that_needs_approval_anyway_still_refuses_a_message():
    agent = teller({"impl": Bank(), "approval": True})
    [first] = (await agent.run_detailed("100", session_id="s")).calls
    assert first.reason is None
    await agent.run_detailed(session_id="s", decisions={first.id: True})
    with pytest.raises(SessionPaused):
        await agent.run("never mind", session_id="s")


async def test_a_doubt_outlasts_a_rewind_and_a_fork_copies_it(store):
    agent = teller(bank := Bank(), session=store)
    await agent.run_detailed("100", session_id="s")
    [doubt] = await in_doubt(agent)
    await agent.runtime.fork("s", "copy")
    await agent.runtime.rewind("s", 0)
    for session_id in ("s", "copy"):
        assert await in_doubt(agent, session_id) == [doubt]
        assert (await agent.run_detailed("100", session_id=session_id)).status == "paused"
    assert bank.paid == [100]


async def retrying(context):
    while True:
        with suppress(ToolError):
            yield Final(await context.call_tool("pay", {"cents": 100}))


async def impatient(context):
    with anyio.move_on_after(0.01):
        await context.call_tool("pay", {"cents": 100})
    yield Final(await context.call_tool("pay", {"cents": 100}))


async def test_a_patterns_own_retry_waits():
    result = await teller(bank := Bank(), pattern=retrying).run_detailed("go")
    assert result.status == "paused" and bank.paid == [100]


async def test_a_call_that_its_pattern_cancelled_is_in_doubt():
    paid = []

    async def pay(cents: int):
        paid.append(cents)
        await anyio.sleep_forever()

    agent = teller(pay, pattern=impatient)
    assert (await agent.run_detailed("go", session_id="s")).status == "paused"
    assert len(await in_doubt(agent)) == len(paid) == 1


async def test_a_parent_may_not_repeat_its_sub_agents_call():
    child = Agent(id="clerk", llm=scripted(call("pay", cents=1), "Unsure."), tools=[bank := Bank()])
    boss = Agent(llm=scripted(call("clerk", task="Pay"), call("pay", cents=2)), tools=[child, bank])
    assert (await boss.run_detailed("go")).status == "paused" and bank.paid == [1]


async def test_a_tool_that_cannot_wait_is_refused_its_repeat():
    async def checkout(context):
        for _ in range(2):
            try:
                await context.call_tool("pay", {"cents": 100})
            except ToolError as error:
                last = str(error)
        return last

    assert "in doubt" in await Agent(llm="mock", tools=[checkout, bank := Bank()]).run("/tool checkout")
    assert bank.paid == [100]


async def test_a_later_call_of_one_reply_waits_if_an_earlier_one_falls_in_doubt():
    llm = scripted([call("pay", cents=1), call("pay", cents=2)])
    result = await teller({"impl": (bank := Bank()), "sequential": True}, llm).run_detailed("go")
    assert [each.params["cents"] for each in result.calls] == [2] and bank.paid == [1]


async def test_calls_that_set_off_together_all_run():
    agent = teller(bank := Bank(lost=3), scripted([call("pay", cents=cents) for cents in (1, 2, 3)], "Unsure."))
    await agent.run("go", session_id="s")
    assert sorted(bank.paid) == [1, 2, 3] and len(await in_doubt(agent)) == 3


async def test_an_equal_call_that_max_repeats_keeps_back_is_a_repeat():
    agent = teller(bank := Bank(), scripted([call("pay", cents=1)] * 2), runtime={"max_repeats": 5})
    assert (await agent.run_detailed("go")).status == "paused" and bank.paid == [1]


async def test_a_step_of_plan_execute_waits_like_any_other():
    plan = json.dumps({"steps": ["Pay"]})
    llm = scripted(plan, call("pay", cents=1), "Unsure.", plan, call("pay", cents=1))
    result = await teller(bank := Bank(), llm, pattern="plan_execute").run_detailed("go")
    assert result.status == "paused" and bank.paid == [1]


class TestIdempotentCalls:
    async def test_one_is_tried_once_more(self):
        agent = teller({"impl": (bank := Bank()), "idempotent": True}, llm := Insistent())
        assert await agent.run("100", session_id="s") == "receipt 2"
        assert len(llm.requests) == 2 and len({*bank.keys}) == 1 and await in_doubt(agent) == []

    async def test_an_equal_call_has_its_key_until_an_attempt_finishes(self, store):
        llm = scripted(
            call("pay", cents=1),
            call("pay", cents=1),
            "Unsure.",
            call("pay", cents=2),
            *[call("pay", cents=1)] * 2,
            "Done.",
        )
        agent = teller({"impl": (bank := Bank(lost=4)), "idempotent": True}, llm, session=store)
        await agent.run("one", session_id="s")
        assert await in_doubt(agent) == []
        await agent.run("two", session_id="s")
        *unanswered, other, finished, afresh = bank.keys
        assert unanswered == [finished] * 4 and len({other, finished, afresh}) == 3

    async def test_the_key_outlasts_a_crash_that_a_new_message_closes(self, store):
        key = await cut_off(store, idempotent=True)
        agent = teller({"impl": (bank := Bank(lost=0)), "idempotent": True}, session=store)
        await agent.run("100", session_id="s")
        assert bank.keys == [key]

    @pytest.mark.parametrize("is_wrapped", [False, True])
    @pytest.mark.parametrize("refused", [ConnectionRefusedError(), HTTPError("http://bank.test", 429, "", None, None)])
    async def test_a_refusal_does_not_clear_up_an_earlier_timeout(self, refused, is_wrapped):
        wrapped = ToolError("The bank is down.")
        wrapped.__cause__ = refused
        faults, keys = [TimeoutError(), wrapped if is_wrapped else refused], []

        async def pay(cents: int, context):
            keys.append(context.idempotency_key)
            if faults:
                raise faults.pop(0)

        await teller({"impl": pay, "idempotent": True}).run("100")
        assert len(keys) == 3 and len({*keys}) == 1

    async def test_the_calls_inside_a_repeated_one_have_their_keys_again(self):
        async def checkout(context):
            await context.call_tool("pay", {"cents": 1})
            if len(bank.paid) < 3:
                raise TimeoutError

        llm = scripted(call("checkout"), call("checkout"), "Unsure.", call("checkout"), call("checkout"), "Done.")
        bank = Bank(lost=0)
        agent = Agent(llm=llm, tools=[{"impl": each, "idempotent": True} for each in (checkout, bank)])
        for text in ("one", "two"):
            await agent.run(text, session_id="s")
        assert bank.keys[:3] == bank.keys[:1] * 3 and bank.keys[3] != bank.keys[0]

    async def test_a_repeat_waits_once_the_tool_is_no_longer_idempotent(self, store):
        await cut_off(store, idempotent=True)
        agent = teller(bank := Bank(lost=0), session=store)
        assert (await agent.run_detailed("100", session_id="s")).status == "paused" and bank.paid == []

    async def test_retries_of_zero_tries_once(self):
        llm = scripted(call("pay", cents=1), "Unsure.")
        await teller({"impl": (bank := Bank()), "idempotent": True, "retries": 0}, llm).run("go")
        assert bank.paid == [1]
