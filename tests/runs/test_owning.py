"""A session stays with its tenant, and a handle with its run, until someone says otherwise."""

from datetime import timedelta

import anyio
import pytest

from openagents import Agent, ConfigError, SessionError
from tests.runs.parts import heard

pytestmark = pytest.mark.anyio

ACME = {"tenant": "acme", "user": "42"}


async def signature():
    return "signed"


sign = {"id": "sign", "impl": signature, "approval": True}


async def listed(agent, **where):
    return sorted(info.session_id for info in await agent.runtime.sessions(where=where))


async def test_a_run_cannot_move_a_session_to_another_tenant(store):
    agent = Agent(llm="mock", tools=[sign], session=store)
    await agent.run("a secret", session_id="s", run_id="r", metadata=ACME)
    other = {"session_id": "s", "metadata": {"tenant": "other"}}
    for is_paused in (False, True):
        for asked in ({"input_text": "hi"}, {"input_text": "a secret", "run_id": "r"}, {}):
            with pytest.raises(SessionError, match="another value for the metadata key 'tenant'"):
                await agent.run_detailed(**asked, **other)
        if not is_paused:
            await agent.run_detailed("/tool sign", session_id="s")
    assert await listed(agent, tenant="acme") == ["s"]


@pytest.mark.parametrize("last", ["hi", "/tool sign"])
async def test_set_metadata_moves_it_on_purpose(store, last):
    agent = Agent(
        llm="mock", tools=[sign], session=store, instructions=lambda context: seen.append({**context.metadata})
    )
    seen = []
    before = await agent.run_detailed(last, session_id="s", metadata=ACME)
    await agent.runtime.set_metadata("s", {"tenant": "other", "user": None})
    info = await agent.runtime.session("s")
    assert (info.metadata, info.status, info.turns, info.calls) == ({"tenant": "other"}, before.status, 1, before.calls)
    assert (await listed(agent, tenant="acme"), await listed(agent, tenant="other")) == ([], ["s"])
    await agent.resume("s", {call.id: True for call in before.calls}, metadata={"tenant": "other"})
    await agent.run("again", session_id="s")
    assert seen[-1] == {"tenant": "other"}


@pytest.mark.parametrize("ending", ["resume", "abandon"])
async def test_what_a_resume_adds_outlasts_its_next_pause(store, ending):
    async def twice(context):
        yield {"type": "tool_call", "tool": "sign"}
        yield {"type": "tool_call", "tool": "sign"}
        yield {"type": "final", "content": "done"}

    agent = Agent(llm="mock", tools=[sign], pattern=twice, session=store)
    [first] = (await agent.run_detailed("go", session_id="s")).calls
    [second] = (await agent.run_detailed(session_id="s", decisions={first.id: True}, metadata={"desk": "2"})).calls
    assert await listed(agent, desk="2") == ["s"]
    await (agent.resume("s", {second.id: True}) if ending == "resume" else agent.abandon("s"))
    assert await listed(agent, desk="2") == ["s"]


async def test_erase_deletes_what_matches_and_tells_memories_of_users(store):
    class Remembering:
        def inject(self, context): ...
        async def forget_users(self, where):
            forgotten.append(where)

    forgotten, agent = [], Agent(llm="mock", memory=Remembering(), session=store)
    for session_id, metadata in {"a": ACME, "b": ACME, "c": ACME | {"tenant": "other"}}.items():
        await agent.run("hi", session_id=session_id, metadata=metadata)
    assert await agent.runtime.erase(where=ACME, older_than=timedelta(days=1)) == 0 and forgotten == []
    assert await agent.runtime.erase(where=ACME) == 2 and forgotten == [ACME] and await listed(agent) == ["c"]
    await anyio.sleep(0.001)
    assert await agent.runtime.erase(older_than=timedelta()) == 1 and await listed(agent) == []


@pytest.mark.parametrize("given", [{}, {"where": {}}, {"where": {}, "older_than": timedelta()}, {"older_than": 30}])
async def test_erase_never_takes_a_slip_for_everything(given):
    await (agent := Agent(llm="mock")).run("hi", session_id="s")
    with pytest.raises(ConfigError):
        await agent.runtime.erase(**given)
    assert await listed(agent) == ["s"]


async def test_a_handle_never_follows_another_run_that_took_its_ids(store):
    agent = Agent(llm="mock", tools=[sign], session=store)
    await agent.run_detailed("/tool sign", session_id="s", run_id="r")
    handle = await agent.attach("s")
    await agent.runtime.delete_session("s")
    await agent.run_detailed("/tool sign", session_id="s", run_id="r", metadata=ACME)
    for use in (handle.result, handle.stop, lambda: heard(handle), lambda: handle.steer("hi")):
        with pytest.raises(SessionError, match="deleted"):
            await use()
    assert (await agent.runtime.session("s")).status == "paused"
