"""What a server is built from: a caller's view of a runtime, and the parts of a session that it shows."""

import gc

import pytest

from openagents import Agent, ConfigError, Message, NoSuchSession, NotAllowed, Runtime, toolset

pytestmark = pytest.mark.anyio


async def test_a_callers_view_has_only_their_sessions():
    runtime = Agent(llm="mock").runtime
    ada = runtime.for_caller({"user": "ada"}, is_user=True)
    bob = runtime.for_caller({"user": "bob"}, is_user=True)
    run_id = (await ada.run_detailed("hi", session_id="s")).run_id
    await runtime.run("hi", session_id="")

    assert (await runtime.session("s")).metadata == {"user": "ada"}
    assert await ada.session_records("s") == await runtime.records("s")
    assert [record.kind for record in await ada.session_records("s", "end")] == ["end"]
    assert await ada.began_with("s", run_id, Message("user", "hi"))
    assert not await ada.began_with("s", run_id, Message("user", "bye"))

    assert await bob.sessions() == await bob.transcript("s") == await bob.session_records("s") == []
    assert not await bob.began_with("s", run_id, Message("user", "hi"))
    with pytest.raises(NoSuchSession):
        await bob.run("hi", session_id="s")


async def test_a_view_cannot_be_widened():
    runtime = Agent(llm="mock").runtime
    ada = runtime.for_caller({"user": "ada"}, is_user=True)
    await ada.run("hi", session_id="s")
    with pytest.raises(NotAllowed):
        await ada.set_metadata("s", {"user": "bob"})
    with pytest.raises(ConfigError):
        ada.for_caller({"user": "bob"})
    with pytest.raises(ConfigError):
        runtime.for_caller({}, is_user=True)


async def test_a_page_of_the_transcript_is_a_slice_of_it():
    runtime = Agent(llm="mock").runtime
    for text in "abc":
        await runtime.run(text, session_id="s")
    assert await runtime.rewind("s", 1, dry_run=True) == []
    for start, stop in ((None, None), (1, 2), (-2, None), (0, -1), (2, 1), (2, 9), (9, None)):
        assert [turn.input for turn in await runtime.transcript("s", start, stop)] == [*"abc"][start:stop]


async def test_tool_names_include_toolsets_and_on_request_handoffs():
    class Cart:
        def add(self, item: str) -> None: ...

    billing = Agent(id="billing", llm="mock", tools=["calc"])
    runtime = Agent(llm="mock", tools=[toolset(Cart())], handoffs=[billing]).runtime
    assert await runtime.tool_names() == {"add", "transfer_to_billing"}
    assert await runtime.tool_names(handoffs=True) == {"add", "transfer_to_billing", "calc"}


async def test_a_view_keeps_its_runtime_alive():
    runtime = Runtime.from_config({"llm": "mock"})
    names = []
    runtime.events.subscribe("run.completed", lambda event: names.append(event.name))
    ada = runtime.for_caller({"user": "ada"})
    del runtime
    gc.collect()
    async with ada:
        await ada.run("hi")
    assert names == ["run.completed"]


async def test_a_dry_run_does_not_show_that_anothers_session_exists():
    runtime = Agent(llm="mock").runtime
    await runtime.run("hi", session_id="taken", metadata={"user": "ada"})
    for session_id in ("taken", "free"):
        with pytest.raises(NoSuchSession, match=f"no session '{session_id}'"):
            await runtime.for_caller({"user": "bob"}).rewind(session_id, 0, dry_run=True)
