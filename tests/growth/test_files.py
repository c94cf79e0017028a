"""A file is stored once, and read only by a turn that sends it."""

import copy
import pickle
import threading
from dataclasses import asdict, replace

import pytest

from openagents import Agent, Attachment, Final, Message, Reply, StoreError, ToolCall, registry
from openagents.journal import End, RunLog, encode, parse
from tests.growth.parts import Counting, files_in, image
from tests.money.parts import SevenMethods

pytestmark = pytest.mark.anyio

PDF = Attachment.from_bytes(b"%PDF-1.7 " + bytes(range(256)) * 9, "application/pdf", "a.pdf")
TEXT = Attachment.from_bytes("价格,12\n".encode() * 200, "text/csv", "a.csv")
SHOT = image(1)
DRAWN = image(2)


async def screenshot() -> Attachment:
    """Take one."""
    return SHOT


async def pay() -> str:
    """Pay."""
    return "paid"


class Model:
    """Calls the tool that a message names, and draws when asked. `files` has those of its last request."""

    async def complete(self, request):
        self.request = request
        self.files = copy.deepcopy(files_in(request.messages))
        last = request.messages[-1]
        if last.role == "user" and last.text in ("screenshot", "pay"):
            return Reply(tool_calls=[ToolCall(last.text)])
        return Reply("ok", attachments=[DRAWN] if last.text == "draw" else ())


def agent_on(store, model=None, **options):
    return Agent(
        llm=(model or Model()).complete, tools=[screenshot, {"impl": pay, "approval": True}], session=store, **options
    )


async def send_each_kind(agent):
    await agent.run("look", attachments=[image(), PDF, TEXT], session_id="s")
    await agent.run("screenshot", session_id="s")
    return await agent.run_detailed("draw", session_id="s")


@pytest.mark.parametrize("kind", ["in_memory", "sqlite", "own", pytest.param("postgres", marks=pytest.mark.real)])
async def test_a_megabyte_is_stored_in_1_4(kind, tmp_path, request):
    arguments = [tmp_path / "s.db"] if kind == "sqlite" else []
    if kind == "postgres":
        arguments = [request.getfixturevalue("postgres").new_database()]
    store = SevenMethods() if kind == "own" else registry.get("session_store", kind).target(*arguments)
    model = Model()
    photo = image(size=1_000_000)
    async with agent_on(store, model) as agent:
        await agent.run("look", attachments=[photo], session_id="s")
        await agent.run("again", session_id="s")
        assert model.files == [photo]
        assert sum(len(record.data) for record in store.read("s")) < 1_400_000


async def test_each_kind_of_file_is_stored_once_and_read_back_whole():
    store = Counting()
    model = Model()
    agent = agent_on(store, model)
    drawn = await send_each_kind(agent)
    last = await agent.run_detailed("and?", session_id="s")
    sent = model.request
    assert model.files == [image(), PDF, SHOT, DRAWN]
    assert "价格,12" in sent.messages[0].text
    assert [store.copies_of(file) for file in (image(), PDF, TEXT, SHOT, DRAWN)] == [1] * 5

    transcript = await agent.runtime.transcript("s")
    [request] = last.requests
    assert (await agent.run_detailed("draw", session_id="s", run_id=drawn.run_id)).attachments == [DRAWN]
    async with (await agent.runtime.attach("s", drawn.run_id)).events() as events:
        assert [event async for event in events][-1].data["attachments"] == [DRAWN]
    await agent.runtime.fork("s", "fork")
    await agent.runtime.delete_session("s")
    assert [file for turn in transcript for file in files_in(turn.messages)] == [image(), PDF, TEXT, SHOT, DRAWN]
    assert request == sent and request.is_exact

    await agent.runtime.rewind("fork", 2)
    await agent.run("and?", session_id="fork")
    assert model.files == [image(), PDF, SHOT]


async def test_a_follower_gets_the_image_of_a_reply_as_it_is_stored():
    store = Counting()
    async with agent_on(store) as agent, agent_on(store) as other:
        paused = await agent.run_detailed("pay", attachments=[image()], session_id="s")
        tail = (await other.runtime.attach("s")).tail()
        await tail.read()
        await agent.resume("s", decisions={paused.calls[0].id: True})
        assert files_in((await tail.read())[-1].messages) == [image()]
    assert store.copies_of(image()) == 1


async def only_words(context):
    turns = await context.history.read()
    context.memory_view["history"] = [{"input": turn.input, "output": turn.output} for turn in turns]


def without_files(request):
    request.messages = [replace(message, attachments=()) for message in request.messages]


@pytest.mark.parametrize(
    "options",
    [
        {"memory": []},
        {"memory": {"type": "window_buffer", "config": {"max_tokens": 500}}},
        {"memory": type("Words", (), {"inject": staticmethod(only_words)})()},
        {"hooks": [type("Blind", (), {"before_model": staticmethod(without_files)})()]},
    ],
    ids=["no memory", "a budget", "a memory", "a hook"],
)
async def test_a_turn_that_does_not_send_an_image_does_not_read_it(options):
    store = Counting()
    await send_each_kind(agent_on(store))
    store.given.clear()
    model = Model()
    await agent_on(store, model, **options).run("and?", session_id="s")
    assert not model.files
    assert store.reads_of(SHOT) == store.reads_of(DRAWN) == 0


async def test_a_memory_that_rewords_messages_does_not_store_their_files_again():
    class Loud:
        async def inject(self, context):
            messages = [message for turn in await context.history.read() for message in turn.messages]
            context.memory_view["history"] = [replace(message, text=f"{message.text}!") for message in messages]

    store = Counting()
    model = Model()
    agent = agent_on(store, model, memory=Loud())
    await agent.run("look", attachments=[image()], session_id="s")
    paused = await agent.run_detailed("pay", session_id="s")
    await agent.resume("s", decisions={paused.calls[0].id: True})
    assert model.files == [image()] and model.request.messages[0].text == "look!"
    assert (await agent.runtime.requests("s"))[-1] == model.request
    assert store.copies_of(image()) == 1


async def test_a_turn_that_a_hook_keeps_in_a_shorter_form_does_not_store_its_file_again():
    class Brief:
        async def around_model(self, request, send):
            *earlier, _ = send.split(request).turns
            send.keep_only([turn._replace(messages=turn.messages[:1]) for turn in earlier])
            return await send(request)

    store = Counting()
    model = Model()
    agent = agent_on(store, model, hooks=[Brief()])
    await agent.run("look", attachments=[image()], session_id="s")
    paused = await agent.run_detailed("pay", session_id="s")
    await agent.resume("s", decisions={paused.calls[0].id: True})
    last = await agent.run_detailed("and?", session_id="s")
    assert [message.text for message in model.request.messages][:2] == ["look", "pay"]
    assert model.files == [image()] == files_in(last.requests[0].messages)
    assert store.copies_of(image()) == 1


async def test_a_file_that_a_pattern_changes_in_place_is_stored_as_it_left_it():
    async def shrinking(context):
        context.messages[0].attachments[0].data = SHOT.data
        return Final("ok")

    agent = agent_on(Counting(), pattern=shrinking)
    await agent.run("look", attachments=[image()], session_id="s")
    await agent.run("look", attachments=[image()], session_id="s")
    assert [files_in(turn.messages)[0].data for turn in await agent.runtime.transcript("s")] == [SHOT.data] * 2


async def test_files_are_read_off_the_loop():
    class Blocking(Counting):
        def read(self, session_id, **filters):
            threads.add(threading.current_thread())
            return super().read(session_id, **filters)

    threads = set()
    store = Blocking()
    store.blocking = True
    agent = agent_on(store)
    await send_each_kind(agent)
    await agent.run("and?", session_id="s")
    assert store.reads_of(DRAWN) == 1 and threading.current_thread() not in threads


async def test_a_file_of_the_history_is_like_any_other_and_never_another_sessions():
    kept = []

    class Keeping:
        async def inject(self, context):
            kept.extend(file for turn in await context.history.read() for file in files_in(turn.messages))

    agent = agent_on(Counting(), memory=Keeping())
    for text in "look", "and?", "and?":
        await agent.run(text, attachments=[image()] * (text == "look"), session_id="s")
    file, unread = kept
    assert pickle.loads(pickle.dumps(file)) == copy.deepcopy(file) == replace(file) == image()
    assert asdict(Message("user", attachments=[file]))["attachments"] == [asdict(image())]

    await agent.runtime.delete_session("s")
    await agent.run("look", attachments=[SHOT], session_id="s")
    with pytest.raises(StoreError, match="Record 0 of this session no longer holds its file"):
        _ = unread.data


async def test_an_end_record_alone_says_where_its_files_are():
    result = await agent_on(Counting()).run_detailed("look", attachments=[image()])
    end = parse(result.records[-1], End)
    with pytest.raises(StoreError, match=r"in record 0\. Read the whole run"):
        _ = end.messages[0].attachments[0].data
    again = result.records[-1]._replace(data=encode(end))
    assert image().data not in again.data
    assert files_in(RunLog([*result.records[:-1], again]).end.messages) == [image()]


async def test_a_text_file_is_decoded_once_in_a_run(monkeypatch):
    decoded = []
    read_text = Attachment.read_text
    agent = agent_on(Counting())
    await agent.run("look", attachments=[TEXT], session_id="s")
    monkeypatch.setattr(Attachment, "read_text", lambda file: decoded.append(file.name) or read_text(file))
    assert (await agent.run_detailed("screenshot", session_id="s")).usage.model_calls == 2
    assert decoded == ["a.csv"]
