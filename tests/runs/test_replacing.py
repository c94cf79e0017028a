"""Going back as a run begins, and going back while a session is deleted."""

from itertools import count

import pytest

from openagents import Agent, PluginError, SessionError, registry, tool
from openagents.testing import call, scripted
from tests.runs.parts import ReleasedStore

pytestmark = pytest.mark.anyio


async def inputs(agent, session_id="s"):
    return [turn.input for turn in await agent.runtime.transcript(session_id)]


async def test_the_rewind_happens_only_with_the_new_run_and_only_once(store):
    def prepare(job):
        assert job.input_text != "broken"

    agent = Agent(
        llm="mock", tools=[{"id": "sign", "impl": lambda: 1, "approval": True}], prepare=prepare, session=store
    )
    for text in ("one", "two", "/tool sign"):
        await agent.run_detailed(text, session_id="s", run_id=text)
    with pytest.raises(PluginError):
        await agent.run("broken", session_id="s", replacing="two")
    assert await inputs(agent) == ["one", "two", "/tool sign"] and (await agent.runtime.session("s")).calls
    for _ in range(2):
        await agent.run("2", session_id="s", run_id="edit", replacing="two")
    with pytest.raises(SessionError, match="no longer"):
        await agent.run("II", session_id="s", replacing="two")
    assert await inputs(agent) == ["one", "2"]


async def test_both_are_one_write():
    class Watched(ReleasedStore):
        def append(self, session_id, owner, records, durable):
            batches.append([record.kind for record in records])
            self.inner.append(session_id, owner, records, durable)

    batches, agent = [], Agent(llm="mock", session=Watched())
    await agent.run("one", session_id="s", run_id="r")
    await agent.run("1", session_id="s", replacing="r")
    assert ["rewind", "begin"] in batches


async def test_a_tool_that_writes_and_also_delegates_is_listed_and_a_plain_sub_agent_is_not():
    child = Agent(id="child", llm=scripted("a", "b"))

    @tool(idempotent=True)
    async def file_report(context):
        return await context.run_agent(child, "Write it")

    agent = Agent(llm=scripted(call("file_report"), call("child", task="Check"), "Done."), tools=[file_report, child])
    await agent.run("go", session_id="s")
    assert [each.tool for each in await agent.runtime.rewind("s", 0)] == ["file_report"]


@pytest.mark.parametrize("action", ["fork", "transcript"])
async def test_a_delete_between_any_two_reads_gives_the_whole_session_or_none(action):
    class Racing(ReleasedStore):
        reads_left = -1

        def read(self, session_id, **filters):
            self.reads_left -= 1
            if self.reads_left == 0:
                assert self.inner.acquire("s", "deleter")
                self.inner.delete("s", "deleter")
                self.inner.release("s", "deleter")
            return self.inner.read(session_id, **filters)

    for reads in count(1):
        agent = Agent(llm="mock", session=(racing := Racing(registry.get("session_store", "in_memory").target())))
        for text in "abc":
            await agent.run(text, session_id="s")
        racing.reads_left = reads
        if action == "transcript":
            assert await inputs(agent) in ([], ["a", "b", "c"])
        else:
            try:
                await agent.runtime.fork("s", "copy", 2)
            except SessionError as error:
                assert "There is no session" in str(error) and await agent.runtime.session("copy") is None
            else:
                assert await inputs(agent, "copy") == ["a", "b"]
        if racing.reads_left > 0:
            break
    assert reads > 2
