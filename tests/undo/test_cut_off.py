"""An undoing that is cut off is finished, and whoever comes next is told the truth about it."""

import anyio
import pytest

from openagents import Agent, Final, RunClosed, StoreError, ToolCall, ToolError, tool
from openagents.testing import call, scripted
from tests.doubts.bank import in_doubt
from tests.runs.parts import ReleasedStore
from tests.undo.shop import Shop, clerk, cut_off, items, read_by

pytestmark = pytest.mark.anyio

UNDONE = ["book 1", "book 2", "cancel 2", "cancel 1"]


@pytest.mark.parametrize("by", ["a crash", "the tool"])
async def test_an_undoing_is_finished_though_the_tool_that_asked_for_it_is_not_entered_again(by):
    async def give_up(context):
        if by == "the tool":
            await cut_off(shop, "after cancel 2", context.undo())
            raise TimeoutError
        await context.undo()

    shop = Shop()
    llm = scripted(call("book", item=1), call("book", item=2), call("give_up"), "Sorry.")
    agent = Agent(llm=llm, tools=[shop.tool(reconciles_undo=True), give_up])
    if by == "a crash":
        await cut_off(shop, "after cancel 2", agent.run("Go.", session_id="s"))
        await agent.resume("s")
    else:
        await agent.run("Go.", session_id="s")
    assert shop.ledger == UNDONE
    assert 'were undone, and no longer have any effect: book({"item": 2}), book({"item": 1})' in read_by(llm)


@pytest.mark.parametrize("turn", [0, 1])
@pytest.mark.parametrize("owed_as", ["atomic", "abandoned"])
async def test_a_plain_rewind_and_its_dry_run_say_what_closing_the_run_undoes(owed_as, turn):
    shop = Shop({"before book 3": ToolError("Sold out.")})
    agent = clerk(shop.tool(reconciles_undo=True))
    await agent.run_detailed("1 2 3 wait", session_id="s", limits={"atomic": owed_as == "atomic"})
    if owed_as == "abandoned":
        await cut_off(shop, "before cancel 2", agent.abandon("s", undo=True))
    foreseen = await agent.runtime.rewind("s", turn, dry_run=True)
    done = await agent.runtime.rewind("s", turn)
    assert foreseen == done and items(foreseen.undone) == items(done.undone) == [2, 1]
    assert shop.ledger == UNDONE


class Failing(ReleasedStore):
    fails_at = None

    def append(self, session_id, owner, records, durable):
        if any(record.kind == self.fails_at for record in records):
            raise StoreError("The disk is full.")
        self.inner.append(session_id, owner, records, durable)


async def test_an_abandon_with_undo_goes_further_than_a_plain_one_that_was_cut_off():
    async def parent(context):
        yield ToolCall("book", {"item": 1})
        yield Final(await context.run_agent(clerk(book), "2 undo"))

    shop = Shop()
    book = shop.tool(reconciles_undo=True)
    agent = Agent(llm="mock", pattern=parent, tools=[book], session=(store := Failing()))
    await cut_off(shop, "after cancel 2", agent.run("Go.", session_id="s"))
    store.fails_at = "end"
    with pytest.raises(StoreError):
        await agent.abandon("s")
    store.fails_at = None
    assert await agent.abandon("s", undo=True) and shop.ledger == UNDONE


async def test_an_undos_reconcile_gets_the_result_that_its_call_was_settled_with():
    def was_refunded(result):
        results.append(result)
        if len(results) == 1:
            raise ConnectionError

    @tool(reconcile=was_refunded)
    def refund():
        raise TimeoutError

    def book(item: int):
        raise TimeoutError

    results = []
    agent = clerk({"impl": book, "undo": refund})
    await agent.run("1", session_id="s")
    [doubt] = await in_doubt(agent)
    await agent.runtime.settle("s", {doubt.id: {"result": "receipt"}})
    await agent.runtime.rewind("s", 0, undo=True)
    await agent.run("", session_id="s")
    assert results == ["receipt", "receipt"]


async def test_a_result_that_is_awaited_while_an_abandon_hands_over_to_the_runner_is_that_of_a_closed_run():
    class Runner:
        async def run(self, job, execute):
            if job.input_text is None:
                handed_over.set()
                await anyio.wait_all_tasks_blocked()
            return await execute(job)

    async def abandon():
        await agent.abandon("s", undo=True)

    handed_over = anyio.Event()
    agent = clerk(Shop().tool(), runner=Runner())
    await agent.run_detailed("1 wait", session_id="s")
    run = await agent.attach("s")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(abandon)
        await handed_over.wait()
        with pytest.raises(RunClosed) as closed:
            await run.result()
    assert items(closed.value.calls.undone) == [1]


async def test_an_undo_that_is_listed_as_in_doubt_is_not_made_again():
    """It was reconciled at once, but the crash came before its result, and now the shop cannot be asked."""
    shop = Shop({"before cancel 1": TimeoutError()})
    agent = clerk(shop.tool(reconciles_undo=True), session=(store := Failing()))
    await agent.run_detailed("1 wait", session_id="s")
    store.fails_at = "result"
    with pytest.raises(StoreError):
        await agent.abandon("s", undo=True)
    store.fails_at = None
    shop.faults["look up 1"] = ConnectionError()
    await agent.abandon("s")
    assert shop.ledger == ["book 1"] and [each.tool for each in await in_doubt(agent)] == ["cancel"]


async def test_a_report_that_a_crash_left_is_renewed_by_what_is_found_out_since():
    shop = Shop({"after cancel 1": TimeoutError(), "look up 1": ConnectionError()})
    agent = clerk(shop.tool(reconciles_undo=True), session=(store := Failing()))
    await agent.run_detailed("1 wait", session_id="s")
    run = await agent.attach("s")
    store.fails_at = "end"
    with pytest.raises(StoreError):
        await agent.abandon("s", undo=True)
    store.fails_at = None
    shop.faults.clear()
    await agent.abandon("s")
    with pytest.raises(RunClosed) as closed:
        await run.result()
    assert (items(closed.value.calls), items(closed.value.calls.undone)) == ([], [1])
    assert shop.ledger == ["book 1", "cancel 1"]
