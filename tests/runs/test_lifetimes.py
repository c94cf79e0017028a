"""Starting a run, the ways in which it can be left, and recovering it."""

import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from openagents import Agent, ProviderError, RuntimeClosed, SessionError, registry
from openagents.testing import call, scripted
from tests.runs.parts import Gate, Mortal, during

pytestmark = pytest.mark.anyio


async def twice(start):
    runs = []

    async def click():
        runs.append(await start())

    with anyio.fail_after(10):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(click)
            tasks.start_soon(click)
    return runs


async def test_a_double_click_gives_two_handles_on_one_run(store):
    gate, paying = Gate(), Gate()
    tools = [gate, {"id": "pay", "impl": paying, "approval": True}]
    async with Agent(llm=scripted(call("work"), call("pay"), "Done."), tools=tools, session=store) as agent:
        runs = await twice(lambda: agent.start("go", session_id="s", run_id="r"))
        gate.open.set()
        [[pending], _] = [(await run.result()).calls for run in runs]
        with pytest.raises(SessionError, match="No call"):
            await agent.start(session_id="s", decisions={"other": True})
        runs = await twice(lambda: agent.start(session_id="s", decisions={pending.id: True}))
        with pytest.raises(SessionError, match="Conflicting"):
            await agent.start(session_id="s", decisions={pending.id: False})
        paying.open.set()
        runs.append(await agent.start("go", session_id="s", run_id="r"))
        assert [(await run.result()).output for run in runs] == ["Done."] * 3
        assert (gate.finished, paying.finished) == (1, 1)
        with pytest.raises(SessionError, match="different input"):
            await agent.start("other", session_id="s", run_id="r")


async def test_cancelled_callers_leave_their_runs_going_and_closing_drains_them(store):
    gate, llm = Gate(), scripted(call("work"), "One.", "Two.")
    agent = Agent(llm=llm, tools=[gate], session=store)
    run = await agent.start("one", session_id="s")
    for wait in (run.result, lambda: agent.start("two", session_id="s")):
        with anyio.move_on_after(0.01):
            await wait()
    await during(gate, agent.aclose)
    assert (await run.result()).output == "One."
    with pytest.raises(RuntimeClosed):
        await agent.start("three")
    async with Agent(llm="mock", session=store) as later:
        assert [turn.output for turn in await later.runtime.transcript("s")] == ["One.", "Two."]


def test_a_run_whose_loop_ends_is_recovered_on_the_next(store, anyio_backend):
    agent = Agent(llm=scripted(call("work"), "Done."), tools=[gate := Gate()], session=store)

    async def leave():
        await agent.start("go", session_id="s")
        await gate.entered.wait()

    async def come_back():
        async with agent:
            with pytest.raises(SessionError, match="no process holds"):
                await (await agent.attach("s")).result()
            assert (await agent.runtime.session("s")).detail == "shutdown"
            [run] = await agent.runtime.recover()
            return (await run.result()).output

    anyio.run(leave, backend=anyio_backend)
    assert anyio.run(come_back, backend=anyio_backend) == "Done."


async def test_only_what_was_started_and_cut_off_is_recovered(store):
    gate = Gate()
    agent = Agent(llm=scripted(ProviderError("down"), call("work"), call("work")), tools=[gate], session=store)
    with pytest.raises(ProviderError):
        await (await agent.start("go", session_id="failed")).result()

    async def plain(session_id):
        with pytest.raises(RuntimeClosed):
            await agent.run("go", session_id=session_id)

    for session_id in ("cancelled", "shutdown"):
        gate.entered = anyio.Event()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(plain, session_id)
            await gate.entered.wait()
            assert (await agent.runtime.session(session_id)).detail == "running"
            if session_id == "shutdown":
                await agent.aclose(0)
            else:
                tasks.cancel_scope.cancel()
    async with Agent(llm="mock", session=store) as later:
        details = {info.session_id: info.detail for info in await later.runtime.sessions()}
        assert details == {name: name for name in ("failed", "cancelled", "shutdown")}
        assert await later.runtime.recover() == []


async def hanging(request):
    await anyio.sleep_forever()


@pytest.mark.parametrize("given", [{"deps": 1}, {"llm": hanging}, {}])
async def test_a_run_waits_for_a_process_that_has_what_it_needs(store, given):
    agent = Agent(id="clerk", llm=hanging, session=store)
    await agent.start("go", session_id="s", **given)
    await agent.aclose(0)

    async def prepare(job):
        job.deps, job.llm = 1, "mock"

    async with Agent(id="clerk" if given else "other", llm="mock", session=store) as lacking:
        before = await lacking.runtime.records("s")
        assert await lacking.runtime.recover() == [] and await lacking.runtime.records("s") == before
    async with Agent(id="clerk", llm="mock", session=store, prepare=prepare) as able:
        [run] = await able.runtime.recover()
        assert (await run.result()).status == "completed"


async def test_a_run_that_kills_three_recoveries_is_failed():
    shared, recovered = registry.get("session_store", "in_memory").target(), []
    for life in range(6):
        agent = Agent(llm=hanging, session=(process := Mortal(shared)))
        recovered.append(len(await agent.runtime.recover()))
        if life == 0:
            await agent.start("go", session_id="s")
        await anyio.wait_all_tasks_blocked()
        await process.kill(agent)
    assert recovered == [0, 1, 1, 1, 0, 0]
    async with Agent(llm="mock", session=shared) as agent:
        assert (await agent.runtime.session("s")).detail == "failed"
        with pytest.raises(SessionError, match="recovered 3 times"):
            await (await agent.attach("s")).result()
        assert await agent.resume("s")


RECOVER = """
import sys, anyio
from openagents import Agent

async def main():
    async with Agent(llm="mock", session={"type": "sqlite", "config": {"path": sys.argv[1]}}) as agent:
        print("ready", flush=True)
        input()
        for run in await agent.runtime.recover():
            print((await run.result()).session_id)

anyio.run(main)
"""


@pytest.mark.real
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_processes_that_recover_at_once_take_each_run_once(tmp_path):
    names, path = [f"s{number:02}" for number in range(30)], tmp_path / "s.db"
    agent = Agent(llm=hanging, session={"type": "sqlite", "config": {"path": path}})
    for name in names:
        await agent.start("go", session_id=name)
    await agent.aclose(0)
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": Path(__file__).parents[2]}
    processes = [subprocess.Popen([sys.executable, "-c", RECOVER, path], **options) for _ in range(3)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 3
    for process in processes:
        print(file=process.stdin, flush=True)
    assert sorted(name for process in processes for name in process.communicate(timeout=60)[0].split()) == names


@pytest.mark.real
async def test_a_prepare_that_hangs_keeps_no_other_run_from_being_recovered(store):
    agent = Agent(llm=hanging, session=store)
    for tenant in ("first", "stuck", "last"):
        await agent.start("go", session_id=tenant, metadata={"tenant": tenant})
    await agent.aclose(0)
    unstuck = anyio.Event()

    async def prepare(job):
        if job.metadata["tenant"] == "stuck":
            await unstuck.wait()

    async with Agent(llm=lambda request: "Done.", session=store, prepare=prepare) as later:
        with anyio.fail_after(20):
            runs = {run.session_id: run for run in await later.runtime.recover()}
            assert [(await runs[name].result()).output for name in ("first", "last")] == ["Done."] * 2
            assert await later.runtime.recover() == []
        unstuck.set()
        assert (await runs["stuck"].result()).output == "Done."


async def test_a_failure_is_logged_only_if_nobody_waits_for_it(caplog):
    async def down(request):
        await anyio.sleep(0.01)
        raise ProviderError("The model is down.")

    async with Agent(llm=down) as agent:
        with pytest.raises(ProviderError):
            await (await agent.start("go", session_id="awaited")).result()
        await agent.start("go", session_id="alone")
    [record] = caplog.records
    assert "'alone' failed" in record.message and str(record.exc_info[1]) == "The model is down."


CLOSINGS = {
    "stop": lambda agent, run: run.stop(),
    "abandon": lambda agent, run: agent.runtime.abandon("s"),
    "rewind": lambda agent, run: agent.runtime.rewind("s", 0),
    "message": lambda agent, run: agent.run("again", session_id="s"),
}


@pytest.mark.parametrize(
    ("left", "closing"),
    [
        *(("crashed", closing) for closing in CLOSINGS),
        *(("paused", closing) for closing in ("stop", "abandon", "rewind")),
        ("running", "stop"),
    ],
)
async def test_subscribers_hear_once_that_a_run_was_closed(left, closing):
    store, gate = registry.get("session_store", "in_memory").target(), Gate()
    tools = [{"impl": gate, "approval": left == "paused"}]
    mortal = Mortal(store)
    agent = Agent(llm=scripted(call("work")), tools=tools, session=mortal)
    run = await agent.start("go", session_id="s", metadata={"tenant": "acme"})
    await (run.result() if left == "paused" else gate.entered.wait())
    if left == "crashed":
        await mortal.kill(agent)
        agent = Agent(llm="mock", tools=tools, session=store)
    told = []
    agent.events.subscribe("run.*", told.append)
    async with agent:
        run = await agent.attach("s")
        await (run.stop(grace_s=0) if left == "running" else CLOSINGS[closing](agent, run))
    [event] = [event for event in told if event.run_id == run.run_id]
    assert (event.name, event.metadata, event.data["usage"].model_calls) == ("run.cancelled", {"tenant": "acme"}, 1)
