"""What a run had before a pause, it has after."""

from datetime import date
from decimal import Decimal

import anyio
import pytest

from openagents import Agent, Final, ToolCall, ToolError
from openagents.testing import call, scripted

pytestmark = pytest.mark.anyio


async def signature():
    return "signed"


sign = {"id": "sign", "impl": signature, "approval": True}


async def approved(agent):
    [pending] = (await agent.run_detailed("go", session_id="s")).calls
    return await agent.resume("s", {pending.id: True})


@pytest.mark.parametrize(
    "codes", [[1, "a"], (1, 2), {3}, {1: ["a", None]}, b"\xff", [Decimal("1.10")], date(2030, 1, 2), frozenset("a")]
)
async def test_the_collections_of_a_caught_error(codes):
    class Declined(Exception): ...

    def check():
        error = Declined()
        error.codes = codes
        raise error

    async def careful(context):
        try:
            await context.once("check", check)
        except Declined as error:
            seen = error.codes
        yield ToolCall("sign")
        yield Final(seen == codes and type(seen) is type(codes))

    assert await approved(Agent(llm="mock", tools=[sign], pattern=careful)) is True


@pytest.mark.parametrize("turns", [[], [{"input": "c", "output": "d"}]])
async def test_what_a_tool_changed_in_the_memorys_view(turns):
    def notes(context):
        context.memory_view |= {"facts": ["old"], "stale": "gone soon", "history": [{"input": "a", "output": "b"}]}

    async def remember(context):
        context.memory_view["facts"].append("new")
        del context.memory_view["stale"]
        context.memory_view["history"][:] = turns

    llm = scripted(call("remember"), call("sign"), "Done.")
    await approved(Agent(llm=llm, tools=[remember, sign], memory=notes))
    before, after = (request.messages[:2] for request in llm.requests[1:])
    assert after == before and after[0].text.endswith('["old", "new"]') and after[1].text == ("c" if turns else "go")


@pytest.mark.parametrize(("grace_s", "ending"), [(30, "released"), (0, "did not run")])
async def test_a_shielded_clean_up_runs_within_the_grace_of_a_stop_or_raises(grace_s, ending):
    waiting, endings = anyio.Event(), []

    async def release():
        return "released"

    async def holding(context):
        try:
            waiting.set()
            await anyio.sleep_forever()
            yield Final("never")
        finally:
            with anyio.CancelScope(shield=True), anyio.fail_after(10):
                try:
                    endings.append(await context.call_tool("release"))
                except ToolError as error:
                    endings.append(str(error))

    run = await Agent(llm="mock", tools=[release], pattern=holding).start("go")
    await waiting.wait()
    assert await run.stop(grace_s) and ending in endings[0]
