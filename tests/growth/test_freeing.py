"""A run that has ended is freed at once, which spares the garbage collector."""

import gc
import weakref

import pytest

from openagents import Agent, Final, SessionError

pytestmark = pytest.mark.anyio


class Deps:
    pass


@pytest.mark.parametrize("store", ["in_memory", "sqlite"])
async def test_a_run_lets_go_of_its_deps_without_the_collector(store, tmp_path):
    async def look(number: int, context) -> int:
        return number

    async def before_tool(call): ...

    session = {"type": store, "config": {"path": tmp_path / "s.db"} if store == "sqlite" else {}}
    async with Agent(llm="mock", tools=[look], hooks=[before_tool], session=session) as agent:
        deps = Deps()
        kept = weakref.ref(deps)
        gc.disable()
        try:
            assert await agent.run("/tool look 7", session_id="s", deps=deps) == "7"
            del deps
            assert kept() is None
        finally:
            gc.enable()


async def test_a_context_that_outlives_its_run_says_so():
    contexts = []

    async def look(context) -> None:
        contexts.append(context)

    async def keeper(context):
        contexts.append(context)
        await context.call_tool("look", {})
        yield Final("done")

    await Agent(llm="mock", pattern=keeper, tools=[look]).run("hi")
    gc.collect(0)
    assert len(contexts) == 2
    for context in contexts:
        assert context.messages[0].text == "hi"
        for effect in (context.ask, lambda context=context: context.call_tool("look", {})):
            with pytest.raises(SessionError, match="run is over"):
                await effect()
