"""Steering and stopping."""

import threading

import anyio
import pytest

from openagents import Agent, ConfigError, Reply, RunClosed, SessionError, ToolCall, registry, tool
from openagents.testing import call, replay, scripted
from tests.runs.parts import Gate, Mortal, ReleasedStore, during, heard

pytestmark = pytest.mark.anyio
EUROS = "Use euros."


def texts(messages):
    return [message.text for message in messages]


def together(*names):
    return Reply(tool_calls=[ToolCall(name, {}) for name in names])


@pytest.mark.parametrize(
    ("pattern", "replies"),
    [
        ("react", [call("work"), "Done."]),
        ("plan_execute", ['{"steps": ["Work."]}', call("work"), "Worked.", "Done."]),
        ("reflexion", [call("work"), "Done.", '{"passed": true, "feedback": ""}']),
        pytest.param("code_act", [call("run_code", code="await work()"), "Done."], marks=pytest.mark.real),
    ],
)
async def test_steering_reaches_the_model_and_stays_under_every_pattern(pattern, replies):
    if pattern == "code_act":
        pytest.importorskip("pydantic_monty")
    gate, llm = Gate(), scripted(*replies)
    async with Agent(llm=llm, tools=[gate], pattern=pattern) as agent:
        run = await agent.start("go")
        assert await during(gate, lambda: run.steer(EUROS))
        result = await run.result()
        assert texts(llm.requests[-1].messages).count(EUROS) == texts(result.messages).count(EUROS) == 1
        assert result.output == result.messages[-1].text == replay(result, agent).output == "Done."
        assert [event.data for event in await heard(run) if event.name == "run.steered"] == [{"text": EUROS}]


async def test_steering_passes_over_a_sub_agent_and_follows_a_handoff():
    gate, inner, last = Gate(), scripted(call("work"), "Worked."), scripted("Done.")
    deputy, billing = Agent(id="deputy", llm=inner, tools=[gate]), Agent(id="billing", llm=last)
    llm = scripted(Reply(tool_calls=[ToolCall("deputy", {"task": "Work."}), ToolCall("transfer_to_billing", {})]))
    async with Agent(llm=llm, tools=[deputy], handoffs=[billing]) as agent:
        run = await agent.start("go")
        assert await during(gate, lambda: run.steer(EUROS))
        assert texts((await run.result()).messages)[-2:] == [EUROS, "Done."]
        assert EUROS not in texts(inner.requests[-1].messages) and EUROS in texts(last.requests[0].messages)


async def test_steering_outlasts_a_compaction():
    gate, requests = Gate(), []

    async def fetch(page: int):
        return f"{page} " * 1500

    async def model(request):
        if not request.tools:
            return "A summary."
        requests.append(request)
        step = len(requests)
        return Reply(tool_calls=[ToolCall("fetch", {"page": step}) if step > 1 else ToolCall("work", {})] * (step < 12))

    llm = {"provider": model, "context_window": 4000}
    async with Agent(llm=llm, tools=[gate, fetch]) as agent:
        run = await agent.start("go")
        assert await during(gate, lambda: run.steer(EUROS))
        assert "memo" in [record.kind for record in (await run.result()).records]
        assert all(EUROS in texts(request.messages) for request in requests[1:])


@pytest.mark.parametrize("last_reply", ["Done.", call("pay")])
async def test_steering_that_comes_too_late_is_refused_and_never_arrives(store, last_reply):
    gate, replies = Gate(), scripted(last_reply, "Done.", "Done.")

    async def model(request):
        await gate.invoke()
        return await replies.complete(request)

    async with Agent(
        llm=model, tools=[{"id": "pay", "impl": lambda: "paid", "approval": True}], session=store
    ) as agent:
        run = await agent.start("go", session_id="s")
        assert await during(gate, lambda: run.steer(EUROS)) is False
        await agent.resume("s", {each.id: True for each in (await run.result()).calls})
        await agent.run("next", session_id="s")
        assert EUROS not in texts(replies.requests[-1].messages)


async def test_steering_that_waits_through_a_crash_arrives_once():
    class Lingering(Mortal):  # as when the run is taken over before the steerer sees that it was free
        def is_held(self, session_id):
            return True

    shared, first, second = registry.get("session_store", "in_memory").target(), Gate(), Gate()
    process, llm = Mortal(shared), scripted(call("work"), "Done.")
    agent = Agent(llm=llm, tools=[{"id": "work", "impl": first, "idempotent": True}], session=process)
    later = Agent(llm=llm, tools=[{"id": "work", "impl": second, "idempotent": True}], session=shared)

    async def take_over():
        await anyio.wait_all_tasks_blocked()
        await process.kill(agent)
        await later.runtime.recover()
        await during(second, anyio.lowlevel.checkpoint, 0.1)

    async with later, Agent(llm="mock", session=Lingering(shared)) as client, anyio.create_task_group() as tasks:
        await agent.start("go", session_id="s")
        await first.entered.wait()
        tasks.start_soon(take_over)
        run = await client.attach("s")
        assert await run.steer(EUROS)
        assert texts((await run.result()).messages).count(EUROS) == 1


@pytest.mark.parametrize("place", ["sub-agent", "list", pytest.param("script", marks=pytest.mark.real)])
async def test_a_stop_waits_for_the_tool_at_work_and_no_other_starts(store, place):
    gate, paid = Gate(), []

    @tool(sequential=True)
    async def pay():
        paid.append(1)

    options = {"llm": scripted(together("work", "pay")), "tools": [gate, pay]}
    if place == "sub-agent":
        deputy = Agent(id="deputy", llm=scripted(call("work"), call("pay")), tools=[gate, pay])
        options = {"llm": scripted(call("deputy", task="Work.")), "tools": [deputy]}
    elif place == "script":
        pytest.importorskip("pydantic_monty")
        options |= {"llm": scripted(call("run_code", code="await work()\nawait pay()")), "pattern": "code_act"}
    async with Agent(**options, session=store) as agent:
        run = await agent.start("go", session_id="s")
        assert await during(gate, lambda: run.stop(30), 0.3 if isinstance(store, dict) else 0.05)
        with pytest.raises(RunClosed) as closed:
            await run.result()
        assert ([each.tool for each in closed.value.calls], paid) == (["work"], [])
        assert (await agent.runtime.session("s")).status == "closed"


async def test_when_grace_runs_out_the_outcome_is_unknown_and_the_queued_run_goes_on(store):
    gate, llm = Gate(), scripted(call("work"), "Next.")
    async with Agent(llm=llm, tools=[gate], session=store) as agent, anyio.create_task_group() as tasks:
        run = await agent.start("go", session_id="s")
        await gate.entered.wait()
        tasks.start_soon(lambda: agent.run("next", session_id="s"))
        assert await run.stop(grace_s=0.01)
        assert await run.stop() is False
    assert "outcome is unknown" in llm.requests[-1].messages[-3].text and not gate.finished


async def test_a_late_signal_does_not_hit_the_next_run(store):
    gate = Gate()
    async with Agent(llm=scripted("One.", call("work"), "Two."), tools=[gate], session=store) as agent:
        first = await agent.start("one", session_id="s")
        second = await agent.start("two", session_id="s")
        await gate.entered.wait()
        assert (await first.stop(0), await first.steer(EUROS)) == (False, False)
        gate.open.set()
        assert texts((await second.result()).messages) == ["two", "", "worked", "Two."]


@pytest.mark.parametrize("order", ["crash, stop", "stop, crash"])
async def test_a_stopped_run_is_not_revived(order):
    process, gate = Mortal(registry.get("session_store", "in_memory").target()), Gate()
    agent, llm = Agent(llm=scripted(call("work")), tools=[gate], session=process), scripted()
    run = await agent.start("go", session_id="s")
    await gate.entered.wait()
    if order == "stop, crash":
        with anyio.move_on_after(0.01):  # its caller dies too
            await run.stop(30)
    await process.kill(agent)
    async with Agent(llm=llm, tools=[gate], session=process.inner) as later:
        run = await later.attach("s")
        if order == "crash, stop":
            with pytest.raises(SessionError, match="No process holds"):
                await run.steer(EUROS)
            assert await run.stop()
        await later.runtime.recover()
        with pytest.raises(RunClosed):
            await run.result()
        assert not llm.requests


async def test_a_signal_that_cannot_reach_its_run_says_so():
    store, gate = ReleasedStore(), Gate()
    async with Agent(llm=scripted(call("work")), tools=[gate], session=store) as agent:
        run = await agent.start("go", session_id="s")
        elsewhere = await Agent(llm="mock", session=store).attach("s")
        for signal in (elsewhere.stop, lambda: elsewhere.steer(EUROS)):
            with pytest.raises(SessionError, match="carries no signals"):
                await signal()
        for signal in (lambda: run.stop(-1), lambda: run.stop(float("nan")), lambda: run.steer(" ")):
            with pytest.raises(ConfigError):
                await signal()
        assert await run.stop(0)


async def test_a_signal_to_a_run_that_is_letting_go_is_only_late():
    is_releasing, may_release = threading.Event(), threading.Event()

    class Slow(ReleasedStore):
        def release(self, session_id, owner):
            is_releasing.set()
            may_release.wait(10)
            self.inner.release(session_id, owner)

    tools = [{"id": "pay", "impl": Gate(), "approval": True}]
    async with Agent(llm=scripted(call("pay")), tools=tools, session=Slow()) as agent:
        run = await agent.start("go")
        await anyio.to_thread.run_sync(is_releasing.wait, 10)
        threading.Timer(0.05, may_release.set).start()
        assert await run.steer(EUROS) is False


async def test_steering_that_repeats_the_input_is_kept_and_traced():
    gate, llm = Gate(), scripted('{"steps": ["Work."]}', call("work"), "Worked.", "Done.")
    async with Agent(llm=llm, tools=[gate], pattern="plan_execute") as agent:
        run = await agent.start("go")
        assert await during(gate, lambda: run.steer("go"))
        result = await run.result()
        assert texts(result.messages).count("go") == 2 and 'data-kind="steer"' in result._repr_html_()


async def test_a_stop_waits_for_a_tool_that_goes_on_after_its_sub_agent():
    gate, deputy = Gate(), Agent(id="deputy", llm="mock")

    async def publish(context):
        await context.run_agent(deputy, "Draft it.")
        return await gate.invoke()

    async with Agent(llm=scripted(call("publish")), tools=[publish]) as agent:
        run = await agent.start("go")
        assert await during(gate, lambda: run.stop(30)) and gate.finished
