"""The attempts of an idempotent call share a key, and so are one thing to reconcile and to undo."""

import anyio
import pytest

from openagents import Agent, Final, ToolCall, tool
from tests.undo.shop import Shop, clerk, cut_off, items

pytestmark = pytest.mark.anyio


async def test_the_key_of_a_call_that_was_undone_is_not_used_again():
    shop = Shop()
    agent = clerk(shop.tool(idempotent=True, retries=0))
    for _ in range(2):
        shop.faults = {"after book 1": TimeoutError(), "look up 1": KeyError()}
        await agent.run("1", session_id="s")
    undone_key = shop.keys["book 1"]
    assert await agent.runtime.rewind("s", 0, undo=True) == []
    await agent.run("1", session_id="s")
    assert shop.keys["book 1"] != undone_key, "the shop would take it for a duplicate, and book nothing"


async def test_a_call_stays_in_its_turn_when_the_turn_that_repeated_it_is_dropped():
    shop = Shop({"after book 1": TimeoutError()})
    agent = clerk(shop.tool(reconciles=False, idempotent=True, retries=0))
    await agent.run("1", session_id="s")
    await agent.run("1", session_id="s")
    assert items(await agent.runtime.rewind("s", 1)) == [1]
    assert items(await agent.runtime.rewind("s", 0, dry_run=True)) == [1]
    assert items((await agent.runtime.rewind("s", 0, undo=True)).undone) == [1]


@pytest.mark.parametrize("how", ["context.undo", "abandon", "rewind"])
async def test_a_fork_leaves_a_call_that_it_only_repeated_to_the_session_that_made_it(how):
    shop = Shop({"after book 1": TimeoutError(), "look up 1": KeyError()})
    agent = clerk(shop.tool(idempotent=True, retries=0))
    await agent.run("1", session_id="s")
    await agent.runtime.fork("s", "copy")
    await agent.run_detailed("1 undo" if how == "context.undo" else "1 wait", session_id="copy")
    if how == "abandon":
        await agent.abandon("copy", undo=True)
    elif how == "rewind":
        await agent.runtime.rewind("copy", 1, undo=True)
    assert "cancel 1" not in shop.ledger
    assert await agent.runtime.rewind("s", 0, undo=True) == [] and shop.ledger.count("cancel 1") == 1


async def test_a_call_that_a_resume_is_about_to_make_again_is_not_undone_under_it():
    async def before_tool(call):
        if call.tool == "book" and is_resumed:
            await gave_up.wait()

    @tool(idempotent=True)
    async def give_up(context) -> list[int]:
        if not is_resumed:
            await anyio.sleep_forever()
        standing = await context.undo()
        gave_up.set()
        return items(standing)

    async def both(context):
        _, gave = yield [ToolCall("book", {"item": 1}), ToolCall("give_up")]
        yield Final(gave["result"])

    shop = Shop()
    gave_up = anyio.Event()
    is_resumed = False
    agent = Agent(llm="mock", pattern=both, tools=[shop.tool(idempotent=True), give_up], hooks=[before_tool])
    await cut_off(shop, "after book 1", agent.run("Go.", session_id="s"))
    is_resumed = True
    assert await agent.resume("s") == [1] and "cancel 1" not in shop.ledger


@pytest.mark.parametrize("how", ["context.undo", "abandon", "rewind"])
async def test_an_undo_gets_what_the_first_attempt_saved_in_an_earlier_turn(how):
    async def book(item: int, context):
        attempts.append(item)
        await context.save(f"before attempt {len(attempts)}")
        if len(attempts) == 1:
            raise TimeoutError

    attempts = []
    restored = []
    agent = clerk({"impl": book, "idempotent": True, "retries": 0, "undo": lambda saved: restored.append(saved)})
    await agent.run("1", session_id="s")
    await agent.run_detailed("1 undo" if how == "context.undo" else "1 wait", session_id="s")
    if how == "abandon":
        await agent.abandon("s", undo=True)
    elif how == "rewind":
        await agent.runtime.rewind("s", 1, undo=True)
    assert restored == ["before attempt 1"]
