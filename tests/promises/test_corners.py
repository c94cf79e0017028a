"""Corners of the Promises and of Replay, each of which once went wrong."""

import asyncio

import anyio
import pytest

from openagents import Agent, Final, LimitExceeded, ProviderError, RunClosed, StoreError, ToolCall, ToolError, tool
from openagents.builtins.stores.in_memory import InMemoryStore
from openagents.display import trace_page
from openagents.testing import call, scripted
from tests.doubts.bank import Bank, Insistent, teller

pytestmark = pytest.mark.anyio
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@tool(approval=True)
async def gate():
    return "open"


class Charge:
    name = "charge"

    def __init__(self):
        self.count = 0

    async def invoke(self):
        self.count += 1
        await anyio.sleep(0.002)
        return "charged"


@pytest.fixture
def charge():
    return Charge()


def last_text(request):
    return request.messages[-1].text


async def replayed(session_id="s", llm="mock", tools=(), **fields):
    """The output of a run that pauses at `gate`, and so is replayed."""
    async with Agent(llm=llm, tools=[gate, *tools], **fields) as agent:
        paused = await agent.run_detailed("go", session_id=session_id)
        return await agent.resume(paused.session_id, {paused.calls[0].id: True})


async def told(agent):
    [turn] = await agent.runtime.transcript("s")
    return [message.text for message in turn.messages if message.role == "tool"]


async def test_calls_that_finish_after_a_sibling_broke_the_budget_are_kept(charge):
    agent = Agent(llm=scripted([call("charge")] * 3), tools=[charge], runtime={"max_tool_calls": 2})
    with pytest.raises(LimitExceeded):
        await agent.run("go", session_id="s")
    assert (await told(agent)).count("charged") == charge.count == 2


async def test_retries_do_not_repeat_what_a_sub_agent_did(charge):
    deputy = Agent(id="deputy", llm=scripted(call("charge"), ProviderError("down"), call("charge")), tools=[charge])
    agent = Agent(llm=scripted(call("deputy", task="pay"), last_text), tools=[{"impl": deputy, "retries": 1}])
    assert "charge({})" in await agent.run("go")
    assert charge.count == 1


async def test_closing_a_run_tells_the_model_what_its_sub_agent_did(charge):
    deputy = Agent(id="deputy", llm=scripted(call("charge"), call("gate")), tools=[charge, gate])
    agent = Agent(llm=scripted(call("deputy", task="pay")), tools=[deputy])
    await agent.run_detailed("go", session_id="s")
    await agent.abandon("s")
    assert "charge" in (await told(agent))[0]


async def test_a_call_whose_start_could_not_be_stored_runs_on_resuming(charge):
    class FullOnce(InMemoryStore):
        full = True

        def append(self, session_id, owner, records, durable):
            if self.full and records[-1].kind == "start":
                self.full = False
                raise StoreError("The disk is full.")
            super().append(session_id, owner, records, durable)

    agent = Agent(llm=scripted(call("charge"), last_text), tools=[charge], session=FullOnce())
    with pytest.raises(StoreError):
        await agent.run("go", session_id="s")
    assert charge.count == 0
    assert (await agent.resume("s"), charge.count) == ("charged", 1)


@pytest.mark.parametrize("interruption", ["cancellation", "failure"])
async def test_cleaning_up_after_an_interruption_is_not_surviving_it(charge, interruption):
    async def model(request):
        if charge.count:
            return "back"
        if interruption == "failure":
            raise ProviderError("down")
        scope.cancel()
        await anyio.sleep_forever()

    async def tidy(context):
        try:
            reply = await context.ask()
        finally:
            with anyio.CancelScope(shield=True):
                await context.call_tool("charge")
        yield Final(reply.text)

    agent = Agent(llm=model, pattern=tidy, tools=[charge])
    with anyio.CancelScope() as scope, pytest.raises(ProviderError):
        await agent.run("go", session_id="s")
    assert (await agent.resume("s"), charge.count) == ("back", 1)


@pytest.mark.parametrize("first_wins", [False, True])
@pytest.mark.parametrize("delays", [{"a": 0.01, "c": 0.005}, {}], ids=["apart", "together"])
async def test_tasks_replay_in_the_order_in_which_they_finished(tmp_path, delays, first_wins):
    async def model(request):
        await anyio.sleep(delays.get(last_text(request), 0))
        return last_text(request)

    async def gather(context):
        orders.append(answers := [])

        async def one(question):
            answers.append((await context.ask(question)).text)
            if first_wins:
                tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            for question in "abcdef":
                tasks.start_soon(one, question)
        yield ToolCall("gate")
        yield Final("done")

    orders = []
    await replayed(llm=model, pattern=gather, session={"type": "sqlite", "config": {"path": tmp_path / "s.db"}})
    assert orders[0] and orders == [orders[0]] * 2


async def test_replayed_state_is_the_live_state():
    async def handle(context):
        context.state["log"].append(context.state.pop("todo"))

    async def plan(context):
        log = context.state.setdefault("log", [])
        context.state["todo"] = "tool"
        yield ToolCall("handle")
        log.append("pattern")
        yield ToolCall("gate")
        yield Final(context.state)

    assert await replayed(pattern=plan, tools=[handle]) == {"log": ["tool", "pattern"]}


async def test_a_sub_agents_change_that_a_sibling_committed_is_not_made_twice(charge):
    async def count(context):
        context.state["count"] = context.state.get("count", 0) + 1
        yield ToolCall("gate")
        yield Final(context.state["count"])

    deputy = Agent(id="deputy", llm="mock", pattern=count, tools=[gate])
    llm = scripted([call("charge"), call("deputy", task="count")], last_text)
    assert await replayed(llm=llm, tools=[charge, deputy]) == "1"


async def test_a_run_without_a_session_replays_without_one():
    async def plan(context):
        yield ToolCall("gate")
        yield Final([context.session_id])

    assert await replayed(session_id=None, pattern=plan) == [None]


@asyncio_only
async def test_a_task_that_outlives_its_pattern_adds_nothing_to_the_run(anyio_backend):
    loop, ending, stragglers = asyncio.get_running_loop(), asyncio.Event(), []

    class Slow(InMemoryStore):
        blocking = True

        def append(self, session_id, owner, records, durable):
            if records[-1].kind == "end":
                loop.call_soon_threadsafe(ending.set)
                asyncio.run_coroutine_threadsafe(asyncio.sleep(0.01), loop).result()
            super().append(session_id, owner, records, durable)

    async def careless(context):
        stragglers.append(asyncio.create_task(context.once("late", ending.wait)))
        await asyncio.sleep(0.002)
        yield Final("done")

    agent = Agent(llm="mock", pattern=careless, session=Slow())
    await agent.run("go", session_id="s")
    await asyncio.gather(*stragglers, return_exceptions=True)
    assert (await agent.runtime.session("s")).status == "completed"


@asyncio_only
async def test_a_tool_that_awaits_a_cancelled_task_keeps_its_place_in_the_results(anyio_backend, charge):
    async def doomed():
        (task := asyncio.create_task(asyncio.sleep(60))).cancel()
        await task

    async def plan(context):
        results = yield [ToolCall("doomed"), ToolCall("charge")]
        yield ToolCall("gate")
        yield Final([result["error"] is None for result in results])

    assert await replayed(pattern=plan, tools=[doomed, charge]) == [False, True]


async def cut_off_while_paying(store, paid, **options):
    async def pay():
        paid.append("first")
        scope.cancel()
        await anyio.sleep_forever()

    async with Agent(llm="mock", tools=[{"impl": pay, **options}], session=store) as agent:
        with anyio.CancelScope() as scope:
            await agent.run("/tool pay", session_id="s", run_id="r")


@pytest.mark.parametrize("option", ["idempotent", "read_only"])
@pytest.mark.parametrize("then, now", [(False, True), (True, False), (True, True)])
async def test_a_cut_call_runs_again_only_if_it_was_and_is_safe_to(option, then, now):
    store, paid = InMemoryStore(), []
    await cut_off_while_paying(store, paid, **{option: then})

    async def pay():
        paid.append("again")

    async with Agent(llm="mock", tools=[{"impl": pay, option: now}], session=store) as agent:
        result = await agent.run_detailed(session_id="s")
    assert paid == (["first", "again"] if then and now else ["first"])
    assert ('<span class="oa-badge" data-word="unknown">' in trace_page(result.records)) == (paid == ["first"])


@pytest.mark.parametrize("read_only", [False, True])
async def test_a_closed_run_names_the_call_that_may_have_happened(read_only):
    store = InMemoryStore()
    await cut_off_while_paying(store, [], read_only=read_only)
    async with Agent(llm="mock", session=store) as agent:
        await agent.run("Never mind", session_id="s")
        with pytest.raises(RunClosed) as closed:
            await agent.run("/tool pay", session_id="s", run_id="r")
    assert closed.value.calls == []
    assert ("pay" in str(closed.value)) is not read_only


async def test_an_interrupted_tool_is_said_to_have_done_only_what_finished(charge):
    async def bounce():
        raise ToolError("No funds.")

    async def pay():
        scope.cancel()
        await anyio.sleep_forever()

    async def checkout(context):
        await context.call_tool("charge", {})
        with pytest.raises(ToolError):
            await context.call_tool("bounce", {})
        await context.call_tool("pay", {})

    agent = Agent(llm="mock", tools=[checkout, charge, bounce, pay])
    with anyio.CancelScope() as scope:
        await agent.run("/tool checkout", session_id="s")
    [text] = await told(agent)
    assert text.endswith("stand: charge({}). These calls failed: bounce({}). The outcome of these is unknown: pay({}).")


async def test_a_settlement_is_told_though_the_repeat_that_was_to_get_it_is_cut_off():
    async def after_tool(call):
        if call.id == repeat.id:
            scope.cancel()
            await anyio.sleep_forever()

    agent = teller(Bank(), llm := Insistent(), hooks=[after_tool])
    [repeat] = (await agent.run_detailed("100", session_id="s")).calls
    await agent.runtime.settle("s", {repeat.repeats[0]: {"result": "receipt from the bank"}})
    with anyio.CancelScope() as scope:
        await agent.resume("s")
    await agent.run("Was it paid?", session_id="s")
    assert "receipt from the bank" in llm.read


async def test_a_model_that_has_heard_of_a_settlement_may_call_the_tool_again():
    llm = scripted(call("pay", cents=100), call("gate"), call("pay", cents=200), "Done.")
    agent = Agent(llm=llm, tools=[bank := Bank(), gate])
    [waiting] = (await agent.run_detailed("go", session_id="s")).calls
    [doubt] = (await agent.runtime.session("s")).in_doubt
    await agent.runtime.settle("s", {doubt.id: {"result": "receipt"}})
    assert await agent.resume("s", {waiting.id: True}) == "Done."
    assert bank.paid == [100, 200]
