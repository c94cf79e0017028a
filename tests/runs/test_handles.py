"""A started run: followed, steered and stopped, through its own runtime and through another on the same store."""

import anyio
import pytest

from openagents import Agent, ProviderError, RunClosed, SessionError, tool
from openagents.testing import call, scripted
from tests.runs.parts import Gate, heard, text_of

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.real)])
def store(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("empty_postgres")
    return {"type": "sqlite", "config": {"path": tmp_path / "s.db"}}


async def test_every_cursor_gives_the_rest_once_in_any_runtime(store):
    async def talk(request):
        if request.messages[-1].role == "user":
            return await scripted(call("calc", expression="1+1")).complete(request)
        for word in ("one ", "two ", "three"):
            request.on_delta("text", word)
            await anyio.sleep(0.02)
        return "one two three"

    async with Agent(llm=talk, tools=["calc"], session=store) as agent, Agent(llm="mock", session=store) as other:
        run = await agent.start("go")
        live = await heard(run)
        assert text_of(live) == (await run.result()).output == "one two three"
        assert sum(event.name == "model.delta" for event in live) > 1
        elsewhere = await other.attach(run.session_id)
        journaled = [event.name for event in await heard(elsewhere) if event.name != "model.delta"]
        for index, event in enumerate(live):
            joined = live[: index + 1] + await heard(elsewhere, event.cursor)
            assert text_of(joined) == "one two three"
            assert [each.name for each in joined if each.name in journaled] == journaled


@pytest.mark.parametrize("where", ["here", pytest.param("elsewhere", marks=pytest.mark.real)])
async def test_steering_joins_the_turn_and_survives_a_resume(store, where):
    gate, llm = Gate(), scripted(call("work"), ProviderError("down"), "done")
    async with Agent(llm=llm, tools=[gate], session=store) as agent, Agent(llm="mock", session=store) as other:
        run = await agent.start("go", session_id="s")
        await gate.entered.wait()
        handle, answers = run if where == "here" else await other.attach("s"), []

        async def steer():
            answers.append(await handle.steer("Use euros."))

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(steer)
            await anyio.sleep(0.1 if where == "here" else 0.5)
            gate.open.set()
        with pytest.raises(ProviderError, match="down"):
            await handle.result()
        await agent.resume("s")
        assert answers == [True] and await handle.steer("Too late.") is False
        assert llm.requests[1].messages == llm.requests[2].messages
        [turn] = await other.runtime.transcript("s")
        assert [message.text for message in turn.messages] == ["go", "", "worked", "Use euros.", "done"]


@pytest.mark.parametrize("where", ["here", pytest.param("elsewhere", marks=pytest.mark.real)])
async def test_a_stop_lets_the_started_tool_finish_and_starts_nothing(store, where):
    gate, llm = Gate(), scripted(call("work"), call("work"))
    async with Agent(llm=llm, tools=[gate], session=store) as agent, Agent(llm="mock", session=store) as other:
        run = await agent.start("go", session_id="s")
        await gate.entered.wait()

        async def let_through():
            await anyio.sleep(0.1 if where == "here" else 0.5)
            gate.open.set()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(let_through)
            assert await (run if where == "here" else await other.attach("s")).stop(grace_s=30)
        with pytest.raises(RunClosed) as closed:
            await run.result()
        assert ([each.tool for each in closed.value.calls], gate.finished, len(llm.requests)) == (["work"], 1, 1)
        assert await run.stop() is False and await other.runtime.recover() == []


async def test_a_run_that_a_shutdown_left_is_recovered_once(store):
    gate = Gate()
    agent = Agent(llm=scripted(call("work")), tools=[gate], session=store)
    await agent.start("go", session_id="s")
    await gate.entered.wait()
    assert (await agent.runtime.session("s")).detail == "running"
    await agent.aclose(grace_s=0)
    async with Agent(llm=scripted(lambda request: request.messages[-1].text), tools=[gate], session=store) as later:
        assert (await later.runtime.session("s")).detail == "shutdown"
        with pytest.raises(SessionError, match="no process holds"):
            await (await later.attach("s")).result()
        [run] = await later.runtime.recover()
        assert "outcome is unknown" in (await run.result()).output
        assert await later.runtime.recover() == []


async def test_going_back_keeps_the_state_of_then_and_tells_of_what_happened(store):
    @tool
    async def pay(context):
        context.state["paid"] = context.state.get("paid", 0) + 1
        return context.state["paid"]

    async with Agent(llm="mock", tools=[pay, "calc"], session=store) as agent:
        runtime = agent.runtime
        for text in ("/tool pay", "/tool pay", "/tool calc 1+1"):
            await agent.run(text, session_id="s", metadata={"user": "ada"})
        assert [each.tool for each in await runtime.fork("s", "copy", turn=1)] == ["pay"]
        assert [each.tool for each in await runtime.rewind("s", turn=1)] == ["pay"]
        for name in ("s", "copy"):
            info = await runtime.session(name)
            assert (info.turns, info.status, info.metadata) == (1, "completed", {"user": "ada"})
            assert await agent.resume(name) == "1"
            assert await agent.run("/tool pay", session_id=name) == "2"
            assert [turn.output for turn in await runtime.transcript(name)] == ["1", "2"]
            async with agent.stream("hi", session_id=name) as events:
                [asked] = [event.data["messages"] async for event in events if event.name == "model.started"]
            assert events.result.output == "Echo: hi (history=2)" and "already happened" in asked[4].text
        with pytest.raises(SessionError, match="exists"):
            await runtime.fork("s", "copy")
