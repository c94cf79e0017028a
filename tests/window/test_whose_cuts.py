"""A compaction serves one model, and holds whatever hooks and other asks do meanwhile."""

import json
import sqlite3
from contextlib import closing

import anyio
import pytest

from openagents import Agent, Final, Message, ProviderError, Reply
from openagents.testing import call
from tests.batteries.test_window_and_summary import CountingStore
from tests.core.test_around_model import around
from tests.providers.helpers import listen
from tests.window.test_compaction import sqlite
from tests.window.test_own_compaction import SMALL, by_prompt, latest, noting_model
from tests.window.test_passing_refusals import GUESSED
from tests.window.vendor import Vendor, chat, read, trims

pytestmark = pytest.mark.anyio
SUMMARIZE = {"compaction": "summarize"}


def llm_of(requests, window=2000, name="m"):
    return {"provider": noting_model(requests, window), "model": name, "context_window": window}


def knows_all(request, count):
    return all(f"message {index}." in request for index in range(count))


@pytest.mark.parametrize("way", ["router", "fallback", "run"])
async def test_a_smaller_model_cuts_nothing_for_the_main_one(way):
    large, small = [], []
    main, cheap = llm_of(large, 100_000), llm_of(small, name="cheap")

    async def route(request, send):
        return await send(request, llm=cheap if way == "router" and request.messages[-1].text == "thanks" else None)

    def before_model(request):
        if way == "fallback" and request.messages[-1].text == "thanks" and len(request.messages) > 16:
            raise ProviderError("Down.")

    agent = Agent(llm=main | {"fallbacks": [cheap]}, hooks=[around(route), before_model])
    await chat(agent, 8, size=1200)
    await agent.run("thanks", session_id="s", llm=cheap if way == "run" else None)
    await agent.run("next", session_id="s")
    assert "left out" in small[-1] and "left out" not in large[-1] and knows_all(large[-1], 8)


@pytest.mark.parametrize("way", ["router", "run"])
async def test_another_model_has_the_summary_of_turns_that_it_cannot_be_sent(way):
    requests = []
    other = llm_of(requests, name="other")

    async def route(request, send):
        return await send(request, llm=other if way == "router" and request.messages[-1].text == "other" else None)

    agent = Agent(llm=llm_of([]), hooks=[around(route)], runtime=SUMMARIZE)
    for index in range(16):
        await agent.run(f"message {index}." + "x" * 1500, session_id="s")
        if index in (5, 15):
            await agent.run("other", session_id="s", llm=other if way == "run" else None)
            assert knows_all(requests[-1], index + 1)


async def test_a_side_ask_that_learns_a_repair_keeps_a_summary_made_meanwhile():
    requests = []
    noting, asked, answered = noting_model(requests), anyio.Event(), anyio.Event()

    async def model(request):
        if not request.messages[-1].text.endswith("side"):
            return await noting(request)
        if len(request.messages) > 1:
            raise ProviderError("Roles must alternate.", status=400)
        asked.set()
        await answered.wait()
        return "fine"

    async def pattern(context):
        if len(context.history) != 4:
            return Final((await context.ask()).text)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(context.ask, [Message("user", "Grade"), Message("user", "side")])
            await asked.wait()
            reply = await context.ask()
            answered.set()
        assert "Summary" in requests[-1] and "Summary" not in requests[-2]
        return Final(reply.text)

    await chat(Agent(llm={"provider": model, **SMALL}, pattern=pattern, runtime=SUMMARIZE), 6, size=1500)
    assert knows_all(requests[-1], 6)


def dates(messages):
    messages[-1].text += " Today is Monday."


def masks(messages):
    for message in messages:
        message.text = message.text.replace("secret", "******")


def retrieves(messages):
    messages.insert(-1, Message("user", f"Found {len(messages)}."))


def shows_examples(messages):
    messages[:0] = [Message("user", "Example."), Message("assistant", "ok")]


@pytest.mark.parametrize("compaction", ["summarize", by_prompt])
@pytest.mark.parametrize(
    "edits", [[dates], [masks], [retrieves], [shows_examples], [masks, retrieves]], ids=lambda x: str(len(x))
)
async def test_the_compaction_holds_for_a_request_that_a_hook_edits(edits, compaction):
    async def edit(request, send):
        for each in edits:
            each(request.messages)
        return await send(request)

    requests = []
    agent = Agent(llm=llm_of(requests), hooks=[around(edit)], runtime={"compaction": compaction})
    for index in range(10):
        await agent.run(f"message {index}. secret" + "x" * 1500, session_id="s")
    assert knows_all(requests[-1], 10) and "Summary" in requests[-1]
    assert ("secret" in str(requests)) == (masks not in edits)


async def test_a_hook_that_edits_a_turn_is_never_given_it_cut():
    async def mark(request, send):
        for message in request.messages:
            assert "Cut to fit" not in message.text and "edited" not in message.text
            message.text += " edited"
        return await send(request)

    vendor = Vendor(orders=[40_000])
    async with vendor.agent(llm=SMALL, hooks=[around(mark)]) as agent:
        await chat(agent, 5, size=1500)
    assert "Cut to fit" in str(vendor.accepted)


@pytest.mark.parametrize("failing", [1, 2])
async def test_the_model_is_told_of_turns_that_no_summary_covers(failing):
    requests, summaries = [], []

    def before_model(request):
        if request.messages[-1].text.endswith(" words."):
            summaries.append(request)
            if len(summaries) == failing:
                raise ProviderError("Busy.")

    await chat(Agent(llm=llm_of(requests), hooks=[before_model], runtime=SUMMARIZE), 9, size=1500)
    assert "Summary" in requests[-1] and "left out" in requests[-1] and not knows_all(requests[-1], 9)


async def quoting(messages, room, context):
    said = " ".join(message.text for message in messages if message.role == "assistant")
    await context.ask([Message("user", said)])
    return [Message("user", said), *messages[-2:]]


@pytest.mark.parametrize("compaction", ["summarize", quoting])
async def test_no_event_has_a_summary_of_words_that_on_output_withholds(compaction):
    requests, events = [], []

    async def model(request):
        requests.append(request)
        goes_on = request.messages[-1].role == "tool" or len(requests) == 1
        return Reply("Card 4111.", [call("read", chars=2000)] if goes_on and len(requests) < 7 else [])

    def on_output(output):
        return "Withheld."

    llm = {"provider": model, **SMALL}
    agent = Agent(llm=llm, instructions="Hi.", tools=[read], hooks=[on_output], runtime={"compaction": compaction})
    await listen(agent, events, "go")
    assert any("4111" in message.text for message in requests[-1].messages if message.role != "assistant")
    shown = [event.data["messages"] for event in events if event.name == "model.started"]
    assert "Card" not in str(shown) and [message.text for message in shown[-1][:2]] == ["Hi.", "go"]


async def test_a_pinned_message_does_not_have_the_turns_after_it_read():
    async def pinned(messages, room):
        return [messages[0], *latest(messages[1:], room // 2)]

    requests, store = [], CountingStore()
    agent = Agent(llm=llm_of(requests), session=store, runtime={"compaction": pinned})
    await agent.run("I am Ada.", session_id="s")
    await chat(agent, 20, size=1500)
    store.turns_read = 0
    await agent.run("next", session_id="s")
    assert store.turns_read <= 6 and "I am Ada." in requests[-1] and "message 19." in requests[-1]
    made = await trims(agent)
    assert len(json.dumps(made[-1])) <= len(json.dumps(made[0])) + 20


@pytest.mark.parametrize(("window", "has_it"), [(1_000_000, True), (1000, False)])
async def test_a_trim_of_format_2_is_kept_if_the_whole_does_not_fit(tmp_path, window, has_it):
    with closing(sqlite3.connect(tmp_path / "s.db")) as database:
        database.executescript(GUESSED.read_text())
    vendor = Vendor()
    async with vendor.agent(session=sqlite(tmp_path / "s.db"), llm={"context_window": window}) as agent:
        await agent.run("y" * 800, session_id="configured")
    assert ("message 0." in vendor.last) == has_it and "message 1." + "x" * 1300 in vendor.last
