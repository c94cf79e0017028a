"""A memory, a pattern or a hook that has `tools()` offers those tools."""

import pytest

from openagents import Agent, ConfigError, Final, tool
from openagents.testing import call, scripted

pytestmark = pytest.mark.anyio


class Notes:
    retries = 3  # its own, and no option of its tools

    def __init__(self):
        self.notes = []

    def note(self, text: str) -> int:
        self.notes.append(text)
        return len(self.notes)

    @tool(approval=True)
    def forget(self) -> None:
        self.notes.clear()

    def tools(self):
        return [self.note, self.forget]


class NotesMemory(Notes):
    def inject(self, context):
        context.memory_view["notes"] = ", ".join(self.notes)


class NotesHook(Notes):
    def on_output(self, output):
        return f"{output} {self.notes}"


class NotesPattern(Notes):
    async def react(self, context):
        await context.call_tool("note", {"text": context.input_text})
        return Final(self.notes)


async def test_a_memory_shows_what_its_own_tool_stored():
    llm = scripted(call("note", text="green tea"), "noted", "ok")
    async with Agent(llm=llm, memory=NotesMemory) as agent:
        await agent.run("one")
        await agent.run("two")
    assert "green tea" in llm.requests[-1].messages[0].text


async def test_a_hook_and_a_pattern_share_their_instance_with_their_tools():
    assert await Agent(llm="mock", hooks=[NotesHook]).run("/tool note tea") == "1 ['tea']"
    assert await Agent(llm="mock", pattern=NotesPattern).run("tea") == ["tea"]


async def test_approval_of_a_method_or_of_the_class():
    class Guarded(NotesMemory):
        approval = True

    for memory, message in ((NotesMemory(), "/tool forget"), (Guarded(), "/tool note tea")):
        memory.notes.append("old")
        agent = Agent(llm="mock", memory=memory)
        [pending] = (await agent.run_detailed(message, session_id="s")).calls
        assert memory.notes == ["old"]
        await agent.resume("s", {pending.id: True})
        assert memory.notes != ["old"]


async def test_one_object_in_several_places_offers_its_tools_once_with_the_options_in_tools():
    class Both(NotesMemory, NotesHook):
        retries = None

    both = Both()
    assert await Agent(llm="mock", memory=both, hooks=[both]).run("/tool note tea") == "1 ['tea']"
    agent = Agent(llm="mock", memory=both, tools=[{"impl": both, "approval": True}])
    assert (await agent.run_detailed("/tool note milk")).status == "paused"


async def test_a_clone_without_side_effects_does_not_run_them():
    memory = NotesMemory()
    async with Agent(llm="mock", memory=memory).runtime.clone("in_memory", side_effects=False) as clone:
        [pending] = (await clone.run_detailed("/tool note tea")).calls
    assert pending.external and memory.notes == []


def test_a_helper_of_that_name_is_reported():
    class Picky(NotesMemory):
        def tools(self, wanted):
            return wanted

    with pytest.raises(ConfigError, match=r'tools\(\) of "Picky" .* "_"'):
        Agent(llm="mock", memory=Picky)


async def test_its_tools_can_be_disabled():
    notes = NotesMemory()
    llm = scripted("ok")
    await Agent(llm=llm, memory=notes, tools=[{"impl": notes, "enabled": False}]).run("go")
    assert not llm.requests[0].tools
