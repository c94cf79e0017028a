"""However late in a run a message is changed in place, and by whom, the change is sent and never stored wrongly."""

import copy
import json
import pickle
from dataclasses import asdict, replace

import pytest

from openagents import Agent, Attachment, Final, Message, Reply, ToolCall
from openagents.engine import reuse
from tests.growth.parts import Counting, files_in, image
from tests.growth.test_steps import UNLIMITED, Server, own_react, page, pay

pytestmark = pytest.mark.anyio

MARK = "EDITED"


@pytest.fixture(autouse=True)
def _soon_long(monkeypatch):
    monkeypatch.setattr(reuse, "MIN_MESSAGES", 4)


def note(text):
    return Attachment.from_bytes(text.encode(), "text/plain")


def in_a_copy(messages):
    messages[2] = replace(messages[2])
    return lambda: setattr(messages[2], "text", MARK)


def in_a_mapping(messages):
    messages.append(mapping := {"role": "user", "content": "and"})
    return lambda: mapping.update(content=MARK)


def in_a_subclass(messages):
    messages.append(own := type("Own", (Message,), {})("user", "and"))
    return lambda: setattr(own, "text", MARK)


def in_a_nested_list(messages):
    messages[1].tool_calls[0].params["deep"] = [inner := []]
    return lambda: inner.append(MARK)


# Each prepares, and gives what edits some steps later.
EDITS = {
    "text": lambda messages: lambda: setattr(messages[2], "text", MARK),
    "the latest": lambda messages: lambda: setattr(messages[-1], "text", MARK),
    "the latest call": lambda messages: lambda: messages[-2].tool_calls[0].params.update(more=MARK),
    "a call": lambda messages: lambda: setattr(messages[1].tool_calls[0], "params", {"more": MARK}),
    "a file": lambda messages: lambda: setattr(messages[0].attachments[0], "data", note(MARK).data),
    "the files": lambda messages: lambda: messages[0].attachments.append(note(MARK)),
    "the list": lambda messages: lambda: messages.insert(1, Message("user", MARK)),
    "a copy": in_a_copy,
    "a mapping": in_a_mapping,
    "a subclass": in_a_subclass,
    "a nested list": in_a_nested_list,
}


@pytest.mark.real
@pytest.mark.parametrize("way", EDITS)
async def test_what_a_pattern_edits_is_sent_from_then_on_and_never_stored_wrongly(way):
    async def editing(context):
        for step in range(1, 17):
            yield (await context.ask()).tool_calls
            if step == 3:
                edit = EDITS[way](context.messages)
            if step == 12:
                edit()
        yield Final("done")

    server = Server(16)
    result = await server.agent(10**6, pattern=editing).run_detailed("go", attachments=[note("plain")])
    assert [MARK.encode() in body for body in server.bodies] == [False] * 12 + [True] * 4
    stored = result.requests
    for request, body in zip(stored, server.bodies, strict=True):
        assert not request.is_exact or (MARK in str(request.messages)) == (MARK.encode() in body)
    assert all(request.is_exact for request in stored[: 3 if way in ("a nested list", "a subclass") else 12])
    assert all(type(message) is Message for message in result.messages if way != "a subclass")


async def test_what_a_hook_edits_in_the_run_during_an_ask_is_sent_by_the_next():
    class Redacting:
        async def around_model(self, request, send, context):
            if len(context.messages) == 15:
                context.messages[2].text = MARK
            return await send(request)

    server = Server(8)
    await server.agent(hooks=[Redacting()]).run("go")
    assert [MARK.encode() in body for body in server.bodies] == [False] * 8 + [True]


@pytest.mark.parametrize("point", ["before_model", "around_model"])
async def test_a_hook_edits_only_its_own_request(point):
    def edit(request):
        if len(request.messages) in (3, 13):
            request.messages[1].tool_calls[0].params["more"] = MARK
            request.messages[0].attachments[0].name = MARK
            request.messages[0].attachments.clear()
        if len(request.messages) > 7:
            request.messages[2].text += "!"

    class Editing:
        async def before_model(self, request):
            edit(request)

        async def around_model(self, request, send):
            edit(request)
            return await send(request)

    server = Server(9)
    hook = type("One", (), {point: getattr(Editing, point)})()
    result = await server.agent(hooks=[hook]).run_detailed("go", attachments=[image()])
    assert [step for step, body in enumerate(server.bodies) if MARK.encode() in body] == [1, 6]
    assert [step for step, body in enumerate(server.bodies) if b"image/png" not in body] == [1, 6]
    assert [body.count(b"!") for body in server.bodies] == [0] * 4 + [1] * 6
    assert MARK not in str(result.records) and files_in(result.messages) == [image()]


async def test_the_list_that_an_ask_brings_is_sent_as_it_is_each_time():
    async def aside(context):
        for _ in range(8):
            yield (await context.ask()).tool_calls
        own = copy.deepcopy(context.messages)
        await context.ask(own)
        own[2].text = MARK
        yield Final((await context.ask(own)).text)

    server = Server(8)
    await server.agent(pattern=aside).run("go")
    assert MARK in server.last_texts


async def test_a_message_of_a_long_run_is_like_any_other_and_has_the_same_key_in_a_resume():
    async def inspecting(context):
        for _ in range(4):
            yield (await context.ask()).tool_calls
        for each in (*context.messages, context.messages[1].tool_calls[0], *context.messages[0].attachments):
            plain = each.__class__(**{name: getattr(each, name) for name in each.__dataclass_fields__})
            for same in (pickle.loads(pickle.dumps(each)), copy.copy(each), copy.deepcopy(each), replace(each)):
                assert type(same) is type(plain) and same == each == plain
            assert repr(each) == repr(plain) and json.dumps(asdict(each)) == json.dumps(asdict(plain))
        await context.ask(context.messages)
        yield ToolCall("pay")
        yield Final("done")

    server = Server(4)
    agent = server.agent(pattern=inspecting)
    paused = await agent.run_detailed("go", attachments=[image()], session_id="s")
    assert await agent.resume("s", decisions={paused.calls[0].id: True}) == "done"
    assert len(server.bodies) == 5


async def test_a_turn_that_a_memory_edits_late_is_sent():
    class Late:
        async def inject(self, context):
            context.memory_view["history"] = context.scratch["turns"] = await context.history.read()

        async def before_tool(self, call, context):
            if call.params["number"] == 6 and context.scratch["turns"]:
                context.scratch["turns"][0].messages[0].text = MARK

    server = Server(0)
    agent = server.agent(memory=Late(), hooks=[Late()])
    await agent.run("first", session_id="s")
    server.calls = [None, *Server(8).calls]
    await agent.run("second", session_id="s")
    assert [MARK.encode() in body for body in server.bodies] == [False] * 8 + [True] * 2


async def test_a_hooks_copy_of_a_file_that_it_takes_out_is_never_read():
    class Blind:
        async def around_model(self, request, send):
            for message in request.messages:
                message.attachments = ()
            return await send(request)

    async def draw(request):
        return Reply("ok", attachments=[image()])

    store = Counting()
    await Agent(llm=draw, session=store).run("draw", session_id="s")
    store.given.clear()
    agent = Agent(llm=Server(4).llm(), tools=[page, pay], session=store, hooks=[Blind()], pattern=own_react)
    await agent.run("go", session_id="s", limits=UNLIMITED)
    assert store.reads_of(image()) == 0
