"""A process reads and parses a session's turn once, and is never the worse for having kept it."""

import copy
import gc

import pytest

from openagents import Agent, Citation, Reply, ToolCall
from openagents.journal import parsed_turns
from openagents.journal.turn_template import TurnTemplate
from tests.growth.parts import Counting, files_in, image

pytestmark = pytest.mark.anyio

TURNS = parsed_turns.MIN_TURNS + 3


async def look(where: list[str]) -> str:
    """Look."""
    return "seen"


class Chat:
    """`sent` has the messages of the latest request."""

    def __init__(self, store=None):
        self.store = store or Counting()
        self.agent = Agent(llm=self.complete, tools=[look], session=self.store)

    async def complete(self, request):
        self.sent = request.messages
        if request.messages[-1].text == "look":
            return Reply(tool_calls=[ToolCall("look", {"where": ["up"]})], native=[{"signed": "yes"}])
        return Reply("ok", citations=[Citation("https://example.com/")])

    async def fill(self, word, count=TURNS, session_id="s"):
        for number in range(count):
            await self.agent.run(f"{word}{number}", session_id=session_id)

    async def shown(self, session_id="s"):
        """What the user said earlier, by the next request."""
        self.store.given.clear()
        await self.agent.run("and?", session_id=session_id)
        return [message.text for message in self.sent[:-1] if message.role == "user"]

    @property
    def turns_read(self):
        return len({record.turn for record in self.store.given})


def said(word, count=TURNS):
    return [f"{word}{number}" for number in range(count)]


async def test_a_turn_reads_only_what_is_new():
    chat = Chat()
    await chat.fill("a")
    assert await chat.shown() == said("a")
    assert chat.turns_read == 2


@pytest.fixture
def elsewhere(monkeypatch):
    """From here on, this process's turns stay as they are whatever is deleted, as if another process did that."""
    monkeypatch.setattr(parsed_turns.SHELVES, "forget", lambda session_id: None)


def copy_session(source, target, session_id):
    """Without a run, so that nothing is kept of it."""
    assert target.acquire(session_id, "copier")
    target.delete(session_id, "copier")
    target.append(session_id, "copier", source.read("other"), True)
    target.release(session_id, "copier")


@pytest.mark.parametrize("count", [3, TURNS + 1])
async def test_a_session_that_was_made_again_elsewhere_shows_its_own_turns(elsewhere, count):
    chat = Chat()
    await chat.fill("a")
    await chat.fill("b", count, "other")
    copy_session(chat.store, chat.store, "s")
    assert await chat.shown() == said("b", count)


async def test_a_fork_that_was_made_again_shows_its_own_turns(elsewhere):
    chat = Chat()
    await chat.fill("a", 1, "first")
    await chat.agent.runtime.fork("first", "s")
    await chat.fill("b")
    await chat.agent.runtime.delete_session("s")
    await chat.fill("c", session_id="first")
    await chat.agent.runtime.fork("first", "s")
    assert await chat.shown() == ["a0", *said("c")]


async def test_rewound_turns_are_gone_and_the_others_are_not_read_again():
    chat = Chat()
    await chat.fill("a")
    await chat.agent.runtime.rewind("s", 7)
    assert await chat.shown() == said("a", 7)
    assert chat.turns_read == 2
    await chat.fill("b", 4)
    assert await chat.shown() == [*said("a", 7), "and?", *said("b", 4)]


async def test_another_wrapper_of_the_store_is_asked_for_every_turn():
    class Masking(Counting):
        def read(self, session_id, **filters):
            records = super().read(session_id, **filters)
            return [record._replace(data=record.data.replace('"a0"', '"**"')) for record in records]

    chat = Chat()
    await chat.fill("a")
    assert await Chat(Masking(chat.store.inner)).shown() == ["**", *said("a")[1:]]


async def test_what_one_run_does_to_its_messages_reaches_no_other():
    chat = Chat()
    await chat.agent.run("look", attachments=[image(), image(size=9)], session_id="s")
    await chat.fill("a")
    before = copy.deepcopy(chat.sent[:4])
    assert files_in(before) == [image(), image(size=9)]
    for _ in range(2):
        question, call, result, answer = chat.sent[:4]
        for file in question.attachments:
            file.data = file.name = "changed"
        question.attachments.clear()
        call.tool_calls[0].params["where"].append("down")
        call.native[0].clear()
        result.text = answer.citations[0].url = "changed"
        await chat.shown()
        assert chat.sent[:4] == before and chat.turns_read == 2 + 1  # the first holds the image


def is_in_memory(text):
    gc.collect()
    kept = [each.copy() for each in gc.get_objects() if isinstance(each, TurnTemplate)]
    return any(turn.input == text for turn in kept)


async def test_nothing_stays_of_an_erased_session():
    chat = Chat()
    await chat.agent.run("a secret", session_id="s", metadata={"user": "u"})
    await chat.fill("a")
    chat.sent = None
    assert is_in_memory("a secret")
    assert await chat.agent.runtime.erase(where={"user": "u"}) == 1
    assert not is_in_memory("a secret")


@pytest.mark.parametrize("limit", ["MAX_KEPT_CHARS", "MAX_IDLE_S"])
async def test_the_session_that_was_used_longest_ago_is_let_go(monkeypatch, limit):
    chat = Chat()
    await chat.fill("a")
    size = sum(len(record.data) for record in chat.store.read("s", kind="end"))
    monkeypatch.setattr(parsed_turns, limit, {"MAX_KEPT_CHARS": size * 1.5, "MAX_IDLE_S": 1e-6}[limit])
    await chat.fill("b", session_id="other")
    assert await chat.shown("other") == said("b") and chat.turns_read == 2
    assert await chat.shown() == said("a") and chat.turns_read == TURNS
