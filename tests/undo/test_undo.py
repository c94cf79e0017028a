"""Calls are taken back newest first, and never twice."""

import threading

import anyio
import pytest

from openagents import Agent, Final, NotAllowed, PluginError, RunClosed, SessionError, ToolCall, ToolError, tool
from openagents.testing import call, scripted
from tests.doubts.bank import in_doubt
from tests.runs.parts import ReleasedStore
from tests.undo.shop import Shop, clerk, cut_off, items, read_by, script

pytestmark = pytest.mark.anyio

UNDONE = ["book 1", "book 2", "cancel 2", "cancel 1"]
ATOMIC = {"atomic": True}


async def standing(agent, run_id=None):
    with pytest.raises(RunClosed) as closed:
        await (await agent.attach("s", run_id)).result()
    return closed.value.calls


async def test_a_pattern_undoes_its_run_and_the_model_is_told(store):
    shop = Shop()
    agent = clerk(shop.tool(), llm=(llm := scripted("Sorry.")), session=store)
    assert await agent.run("1 2 undo ask", session_id="s") == []
    assert shop.ledger == UNDONE and len({*shop.keys.values()}) == 4
    told = 'These calls were undone, and no longer have any effect: book({"item": 2}), book({"item": 1}).'
    assert llm.requests[0].messages[-1].text == f"[{told}]"
    assert await agent.runtime.rewind("s", 0, undo=True) == [] and shop.ledger == UNDONE


async def test_a_resume_repeats_no_undo_and_a_later_one_takes_only_what_is_new(store):
    shop = Shop()
    await clerk(shop.tool(), session=store).run_detailed("1 2 undo 3 wait undo", session_id="s")
    agent = clerk(shop.tool(), session=store)
    [pending] = (await agent.runtime.session("s")).calls
    assert await agent.resume("s", {pending.id: True}) == []
    assert shop.ledger == [*UNDONE, "book 3", "cancel 3"]


async def test_a_tool_undoes_the_run_that_called_it():
    async def give_up(context) -> int:
        return len(await context.undo())

    def wait():
        pass

    shop = Shop()
    llm = scripted(call("book", item=1), call("give_up"), call("wait"), "Sorry.")
    agent = Agent(llm=llm, tools=[shop.tool(), give_up, {"impl": wait, "approval": True}])
    [pending] = (await agent.run_detailed("Go.", session_id="s")).calls
    await agent.resume("s", {pending.id: True})
    before, after = (request.messages for request in llm.requests[-2:])
    assert before[-2].text == "0" and "were undone" in before[-1].text and after[: len(before)] == before
    assert shop.ledger == ["book 1", "cancel 1"]


async def test_a_failed_undo_leaves_its_call_and_is_tried_again_only_when_asked_anew(store):
    shop = Shop({"before cancel 2": ToolError("Too late."), "before book 4": ToolError("Sold out.")})
    agent = clerk(shop.tool(), session=store)
    await agent.run_detailed("1 2 3 4 wait", session_id="s")
    assert await agent.abandon("s", undo=True)
    calls = await standing(agent)
    assert (items(calls), items(calls.undone)) == ([2], [3, 1])
    assert calls.reasons == {calls[0].id: "Its undo failed: Too late."}
    assert await agent.runtime.rewind("s", 0, undo=True) == []
    assert shop.ledger[3:] == ["cancel 3", "cancel 1", "cancel 2"]


async def test_a_rewind_undoes_only_the_turns_that_it_drops(store):
    shop = Shop()
    agent = clerk(shop.tool(), llm=(llm := scripted("Fine.")), session=store)
    for text in ("9", "1", "2"):
        await agent.run(text, session_id="s")
    foreseen = await agent.runtime.rewind("s", 1, undo=True, dry_run=True)
    assert (foreseen, items(foreseen.undone), len(shop.ledger)) == ([], [2, 1], 3)

    done = await agent.runtime.rewind("s", 1, undo=True)
    assert (done, done.undone, shop.ledger[1:]) == ([], foreseen.undone, UNDONE)
    info = await agent.runtime.session("s")
    assert (info.turns, info.status) == (1, "completed")
    assert [turn.input for turn in await agent.runtime.transcript("s")] == ["9"]
    await agent.run("ask", session_id="s")
    assert 'were undone, and no longer have any effect: book({"item": 2}), book({"item": 1})' in read_by(llm)
    assert "and stand" not in read_by(llm)


async def test_a_rewind_undoes_a_paused_run_with_the_turns_before_it(store):
    shop = Shop()
    agent = clerk(shop.tool(), session=store)
    await agent.run("1", session_id="s")
    await agent.run_detailed("2 wait", session_id="s")
    assert await agent.runtime.rewind("s", 0, undo=True) == [] and shop.ledger == UNDONE
    assert await agent.runtime.transcript("s") == []


async def test_without_undo_nothing_is_undone():
    shop = Shop()
    agent = clerk(shop.tool())
    await agent.run_detailed("1 wait", session_id="s")
    await agent.abandon("s")
    assert items(await standing(agent)) == items(await agent.runtime.rewind("s", 0)) == [1]
    assert shop.ledger == ["book 1"]


async def test_a_call_whose_undo_a_deploy_removed_stands(store):
    shop = Shop()
    await clerk(shop.tool(), session=store).run("1", session_id="s")
    await clerk(shop.tool(), session=store).run("2", session_id="s")
    assert items(await clerk(shop.tool(undoes=False), session=store).runtime.rewind("s", 1, undo=True)) == [2]
    assert items(await Agent(id="other", llm="mock", session=store).runtime.rewind("s", 0, undo=True)) == [1, 2]
    assert shop.ledger == ["book 1", "book 2"]


@pytest.mark.parametrize(
    ("step", "reconciles", "ledger", "left"),
    [
        ("after book 2", True, UNDONE, []),
        ("before book 2", True, ["book 1", "cancel 1"], []),
        ("after book 2", False, ["book 1", "book 2", "cancel 1"], [2]),
    ],
)
async def test_a_stop_reconciles_the_call_that_it_cuts_off_and_undoes_none_blindly(
    store, step, reconciles, ledger, left
):
    shop = Shop({step: (reached := anyio.Event())})
    agent = clerk(shop.tool(reconciles=reconciles), session=store)
    await agent.start("1 2 3", session_id="s")
    await reached.wait()
    stopper = clerk(shop.tool(), session=store) if hasattr(store, "send_signal") else agent
    run = await stopper.attach("s")
    assert await run.stop(grace_s=0, undo=True)
    assert shop.ledger == ledger and items(await standing(agent)) == items(await in_doubt(agent)) == left

    async with run.events() as events:
        names = [event.name async for event in events]
    assert names.count("undo.completed") == names.count("run.cancelled") == 1
    assert names.count("tool.reconciled") == reconciles


async def test_a_call_that_an_operator_settled_is_undone_with_that_result():
    shop = Shop({"after book 1": TimeoutError()})
    agent = clerk(shop.tool(reconciles=False))
    await agent.run("1", session_id="s")
    [doubt] = await in_doubt(agent)
    await agent.runtime.settle("s", {doubt.id: {"result": "receipt for book 1"}})
    assert await agent.runtime.rewind("s", 0, undo=True) == [] and shop.ledger == ["book 1", "cancel 1"]


async def close_by(how, agent):
    if how == "recover":
        [run] = await agent.runtime.recover()
        with pytest.raises(RunClosed):
            await run.result()
    elif how == "resume":
        with pytest.raises(RunClosed):
            await agent.resume("s")
    elif how == "message":
        await agent.run("", session_id="s")
    elif how == "abandon":
        assert await agent.abandon("s")
    elif how == "stop":
        assert await (await agent.attach("s")).stop()
    elif how == "rewind":
        await agent.runtime.rewind("s", 0)
    elif how == "replace":
        await agent.run("", session_id="s", replacing=(await agent.runtime.session("s")).run_id)
    elif how == "delete":
        await agent.runtime.delete_session("s")
    else:
        assert await agent.runtime.erase(where={"user": "u"}) == 1


@pytest.mark.parametrize("how", ["recover", "resume", "message", "abandon", "stop", "rewind"])
@pytest.mark.parametrize("asked_by", ["abandon", "rewind"])
async def test_an_undo_that_is_cut_off_stays_in_doubt_and_whoever_comes_next_does_the_rest(store, asked_by, how):
    shop = Shop()
    first = clerk(shop.tool(), session=store)
    if asked_by == "abandon":
        await first.run_detailed("1 2 wait", session_id="s")
        await cut_off(shop, "after cancel 2", first.abandon("s", undo=True))
    else:
        await first.run("1 2", session_id="s")
        await cut_off(shop, "after cancel 2", first.runtime.rewind("s", 0, undo=True))

    agent = clerk(shop.tool(), session=store)
    await close_by(how, agent)
    assert shop.ledger == UNDONE and [each.tool for each in await in_doubt(agent)] == ["cancel"]
    is_kept = asked_by == "abandon" and how != "rewind"
    assert len(await agent.runtime.transcript("s")) == is_kept + (how == "message")
    await agent.runtime.rewind("s", 0, undo=True)
    assert shop.ledger == UNDONE


@pytest.mark.parametrize("step", ["before cancel 2", "after cancel 2"])
@pytest.mark.parametrize("how", ["resume", "abandon"])
async def test_an_undo_with_a_reconcile_of_its_own_needs_no_person(store, step, how):
    shop = Shop()
    agent = clerk(shop.tool(reconciles_undo=True), session=store)
    await cut_off(shop, step, agent.run("1 2 undo", session_id="s"))
    await getattr(agent, how)("s")
    assert shop.ledger == UNDONE and await in_doubt(agent) == []


async def test_an_undo_that_is_settled_as_failed_can_be_asked_for_again():
    shop = Shop({"before cancel 1": TimeoutError()})
    agent = clerk(shop.tool())
    assert await agent.run("1 undo undo", session_id="s") == [1]
    [doubt] = await in_doubt(agent)
    await agent.runtime.settle("s", {doubt.id: {"error": "The shop never got it."}})
    assert await agent.runtime.rewind("s", 0, undo=True) == [] and shop.ledger == ["book 1", "cancel 1"]


async def test_an_idempotent_undo_goes_again_with_its_key_and_equal_calls_have_their_own():
    keys = []

    @tool(idempotent=True)
    async def refund(context):
        keys.append(context.idempotency_key)
        if len(keys) == 1:
            scope.cancel()
            await anyio.sleep_forever()

    agent = clerk({"id": "book", "impl": lambda item: "paid", "undo": refund})
    await agent.run_detailed("1 1 wait", session_id="s")
    with anyio.CancelScope() as scope:
        await agent.abandon("s", undo=True)
    await agent.abandon("s")
    assert keys[0] == keys[1] != keys[2] and await standing(agent) == []


async def test_the_attempts_of_an_idempotent_call_are_undone_once():
    shop = Shop({"after book 1": TimeoutError()})
    agent = clerk(shop.tool(reconciles=False, idempotent=True, retries=0))
    await agent.run("1", session_id="s")
    await agent.run("1", session_id="s")
    assert await agent.runtime.rewind("s", 0, undo=True) == [] and shop.ledger.count("cancel 1") == 1


@pytest.mark.parametrize("how", ["message", "abandon", "stop", "rewind", "replace", "delete", "erase"])
async def test_an_atomic_run_is_undone_whoever_closes_it(store, how):
    shop = Shop()
    with pytest.raises(PluginError):
        await clerk(shop.tool(), runtime=ATOMIC, session=store).run("1 2 fail", session_id="s", metadata={"user": "u"})
    assert shop.ledger == ["book 1", "book 2"]
    await close_by(how, clerk(shop.tool(), runtime=ATOMIC, session=store))
    assert shop.ledger == UNDONE


async def test_the_next_turn_is_told_what_closing_undid():
    agent = clerk(Shop().tool(), llm=(llm := scripted("Fine.")))
    with pytest.raises(PluginError):
        await agent.run("1 fail", session_id="s", limits=ATOMIC)
    await agent.run("ask", session_id="s")
    assert 'were undone, and no longer have any effect: book({"item": 1})' in read_by(llm)


async def test_a_pause_a_shutdown_and_an_answer_undo_nothing(store):
    shop = Shop({"after book 2": (reached := anyio.Event())})
    first = clerk(shop.tool(), runtime=ATOMIC, session=store)
    await first.start("1 2 wait", session_id="s")
    await reached.wait()
    await first.aclose(grace_s=0)

    agent = clerk(shop.tool(), runtime=ATOMIC, session=store)
    [run] = await agent.runtime.recover()
    [pending] = (await run.result()).calls
    await agent.resume("s", {pending.id: True})
    await agent.run("", session_id="s")
    assert shop.ledger == ["book 1", "book 2"]


async def test_an_atomic_run_with_no_session_is_undone_when_it_fails_or_is_cancelled():
    shop = Shop()
    agent = clerk(shop.tool(), runtime=ATOMIC)
    with pytest.raises(PluginError, match="Undone: book"):
        await agent.run("1 2 fail")
    await cut_off(shop, "after book 2", agent.run("1 2"))
    assert shop.ledger == UNDONE * 2


async def test_calls_of_sub_agents_and_of_agents_that_were_handed_the_run_are_undone_by_their_own_tools(store):
    def build():
        child = Agent(llm=scripted(call("book", item=2), "Booked."), tools=[shops[2].tool()])
        last = Agent(id="last", llm=scripted(call("book", item=3), "Done."), tools=[shops[3].tool()])
        llm = scripted(call("book", item=1), call("child", task="Go."), call("transfer_to_last"))
        return Agent(llm=llm, tools=[shops[1].tool(), {"id": "child", "impl": child}], handoffs=[last], session=store)

    shops = {item: Shop() for item in (1, 2, 3)}
    await build().run("Go.", session_id="s")
    calls = await build().runtime.rewind("s", 0, undo=True)
    assert (calls, items(calls.undone)) == ([], [3, 2, 1])
    assert all(shop.ledger == [f"book {item}", f"cancel {item}"] for item, shop in shops.items())


async def test_a_sub_agent_undoes_only_its_own_calls_and_its_parent_all():
    async def parent(context):
        yield ToolCall("book", {"item": 1})
        await context.run_agent(Agent(llm="mock", pattern=script, tools=[shop.tool()]), "2 undo 3")
        yield Final(await context.undo())

    shop = Shop()
    assert await Agent(llm="mock", pattern=parent, tools=[shop.tool()]).run("Go.") == []
    assert shop.ledger == ["book 1", "book 2", "cancel 2", "book 3", "cancel 3", "cancel 1"]


async def test_a_fork_leaves_the_calls_that_it_copied_to_the_session_that_made_them(store):
    shop = Shop()
    agent = clerk(shop.tool(), session=store)
    await agent.run("1", session_id="s")
    await agent.runtime.fork("s", "copy")
    await agent.run("2", session_id="copy")
    assert items(await agent.runtime.rewind("copy", 0, undo=True)) == [1]
    assert await agent.runtime.rewind("s", 0, undo=True) == [] and shop.ledger == UNDONE


async def test_an_undo_that_needs_deps_is_refused_without_them_and_nothing_changes():
    agent = clerk({"id": "book", "impl": lambda item: "paid", "undo": lambda context: context.deps.append("undone")})
    await agent.run("1", session_id="s", deps=(deps := []))
    before = await agent.runtime.session_records("s")
    with pytest.raises(SessionError, match="Pass deps="):
        await agent.runtime.rewind("s", 0, undo=True)
    assert await agent.runtime.session_records("s") == before
    assert await agent.runtime.rewind("s", 0, undo=True, deps=deps) == [] and deps == ["undone"]


@pytest.mark.parametrize("how", ["abandon", "rewind", "stop"])
async def test_a_user_may_undo_only_what_they_may_approve(how):
    async def undo_with(approver):
        runtime = clerk(shop.tool(approver=approver)).runtime.for_caller({"user": "u"}, is_user=True)
        await runtime.run_detailed("1 wait", session_id="s")
        if how == "stop":
            await (await runtime.attach("s")).stop(undo=True)
        else:
            await (runtime.abandon("s", undo=True) if how == "abandon" else runtime.rewind("s", 0, undo=True))

    shop = Shop()
    with pytest.raises(NotAllowed, match="Only an operator may undo book"):
        await undo_with("operator")
    await undo_with("user")
    assert shop.ledger == ["book 1", "book 1", "cancel 1"]


async def test_no_hook_limit_or_approval_keeps_an_undo_from_its_true_result():
    def before_tool(call):
        assert call.tool == "book"

    def after_tool(result):
        return "[masked]"

    shop = Shop()
    agent = clerk(shop.tool(), hooks=[before_tool, after_tool], runtime={"max_tool_calls": 2})
    await agent.run("1 2", session_id="s")
    assert await agent.runtime.rewind("s", 0, undo=True) == [] and shop.ledger == UNDONE


async def test_a_call_whose_start_is_being_stored_is_not_taken_for_one_that_never_happened():
    class Slow(ReleasedStore):
        def append(self, session_id, owner, records, durable):
            if any(record.kind == "start" and '"book"' in record.data for record in records):
                anyio.from_thread.run_sync(is_storing.set)
                assert may_store.wait(30)
            self.inner.append(session_id, owner, records, durable)

    async def both(context):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(context.call_tool, "book", {"item": 1})
            await is_storing.wait()
            tasks.start_soon(let_it_store)
            standing = await context.undo()
        return Final([*standing.reasons.values()])

    async def let_it_store():
        await anyio.wait_all_tasks_blocked()
        may_store.set()

    shop = Shop()
    is_storing = anyio.Event()
    may_store = threading.Event()
    agent = Agent(llm="mock", pattern=both, tools=[shop.tool()], session=Slow())
    assert await agent.run("Go.", session_id="s") == ["It is still running."]
    assert shop.asked == []
