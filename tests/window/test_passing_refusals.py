"""A refusal that passes costs no history, in its own session or any other. One that lasts is learned."""

import random
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest

from openagents import Attachment, ProviderError, Tool
from openagents.builtins.stores.in_memory import InMemoryStore
from tests.providers.helpers import Fake, refuses
from tests.window.vendor import CORRUPT, SOUND, WORDS, Vendor, chat, has_all, read, trims

pytestmark = pytest.mark.anyio
GUESSED = Path(__file__).parents[1] / "fixtures" / "guessed-v2.sql"
VAGUE = refuses("Provider returned error")
MINIMAX = "invalid params, context window exceeds limit (2013)"
STATUSES = [400, 400, 400, 400, 401, 403, 404, 408, 413, 415, 422, 429, 500, 503]
WORDINGS = [
    *(words for vendor in WORDS.values() for words in vendor.values()),
    "Provider returned error",
    "",
    "Your input was flagged by moderation.",
    "System role not supported",
    "Unknown name at 'tools[0].function_declarations[0].parameters'",
    "Request too large on tokens per minute (TPM): Limit {window}, Requested {tokens}",
    "context window exceeds limit ({window})",
    "messages.0.content.0.cache_control: Extra inputs are not permitted",
    "Use v1/responses instead.",
]


def spell(chance):
    """Any window that it states is one that the session's answers refute, or that would not have refused it."""
    window = chance.choice([512, 600, 200_000])
    kinds = [(chance.choice(WORDINGS), chance.choice(STATUSES)) for _ in range(chance.choice([1, 1, 3]))]
    answers = [refuses(words.format(window=window, tokens=window + 9), status) for words, status in kinds]
    return chance.choices(answers, k=chance.choice([1, 1, 2, 3, 4, 6, 40]))


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.real) for seed in range(3, 40))])
async def test_once_the_server_is_well_every_session_sees_all_its_history(seed):
    chance, store = random.Random(seed), InMemoryStore()
    vendor = Vendor(chance.choice(["chat", "messages"]))
    settings = {
        "llm": chance.choice([{}, {"context_window": 1_000_000}]),
        "runtime": {"compaction": chance.choice(["clear", "clear", "summarize", "off"])},
        "instructions": "Be brief.",
        "session": store,
    }
    said = {"a": [], "b": []}

    def server(seen):
        return vendor(seen) if "messages" in seen.body else refuses("No such path.", 404)

    async def say(agent, session_id, size=0, **options):
        said[session_id].append(f"message {len(said[session_id])}." + "x" * size)
        await agent.run(said[session_id][-1], session_id=session_id, **options)

    async def check(agent):
        for session_id in said:
            await say(agent, session_id)
            turns = await agent.runtime.transcript(session_id)
            messages = [message for turn in turns for message in turn.messages][:-1]
            assert all(text in vendor.last for text in said[session_id])
            assert vendor.last.count(SOUND.data) == sum(len(message.attachments) for message in messages)
            assert vendor.last.count(read(400)) == sum(message.text == read(400) for message in messages)
            assert "left out" not in vendor.last and "Summary" not in vendor.last and "I called" not in vendor.last
            assert vendor.accepted[-1]["tools"] == vendor.accepted[0]["tools"]

    async with vendor.agent(lambda _: Fake(server), **settings) as agent:
        for session_id in said:
            vendor.orders = ["sound", 400]
            await say(agent, session_id, 3000)
        for _ in range(3):
            for _ in range(chance.randint(1, 4)):
                vendor.failures, vendor.orders = spell(chance), chance.choice([[], [400]])
                with suppress(ProviderError):
                    await say(agent, "a", chance.choice([0, 900]), attachments=chance.choice([[], [], [SOUND]]))
            vendor.failures, vendor.orders = [], []
            await check(agent)
    async with vendor.agent(lambda _: Fake(server), **settings) as agent:
        await check(agent)


@pytest.mark.parametrize("llm", [{}, {"context_window": 1_000_000}], ids=["unknown window", "known window"])
@pytest.mark.parametrize("refusal", [VAGUE, refuses("Input is too long.")], ids=["vague", "size"])
@pytest.mark.parametrize("counts", [[4], [2] * 6, [1, 2, 3, 4, 5]], ids=str)
async def test_spells_in_turn_after_turn_journal_nothing(llm, refusal, counts):
    vendor = Vendor()
    async with vendor.agent(llm=llm) as agent:
        await chat(agent, 5, size=1000)
        for count in counts:
            vendor.failures = [refusal] * count
            with suppress(ProviderError):
                await agent.run("now", session_id="s")
        vendor.failures = []
        await agent.run("next", session_id="s")
        assert await trims(agent) == []
    assert has_all(vendor, 5) and len(vendor.accepted[-1]["messages"]) == 2 * (5 + len(counts)) + 1


async def test_a_vague_refusal_of_a_request_that_fits_is_raised():
    vendor = Vendor()
    async with vendor.agent(llm={"context_window": 1_000_000}) as agent:
        await chat(agent, 5, size=1000)
        vendor.failures = [VAGUE] * 2
        with pytest.raises(ProviderError, match="Provider returned error"):
            await agent.run("now", session_id="s")


async def test_a_guess_serves_one_ask_and_the_model_is_told():
    vendor = Vendor()
    async with vendor.agent() as agent:
        await chat(agent, 5, size=1000)
        vendor.failures, vendor.orders = [VAGUE] * 2, [80]
        await agent.run("now", session_id="s")
    assert "left out" in str(vendor.accepted[-2]) and "message 0." not in str(vendor.accepted[-2])
    assert has_all(vendor, 5) and "left out" not in vendor.last


@pytest.mark.parametrize(
    ("words", "rules", "text", "orders", "most"),
    [
        ("no limit", (), "x" * 9000, [], 4),
        ("no hint", (), "x" * 9000, [], 12),
        ("openai", ("image",), "look", ["corrupt"], 4),
        ("no hint", ("poison",), "POISON", [], 16),
    ],
    ids=["size", "vague size", "image", "text"],
)
async def test_a_cause_that_lasts_is_remembered_across_restarts(words, rules, text, orders, most):
    vendor, store = Vendor(words=words, window=3000, rules=rules), InMemoryStore()
    async with vendor.agent(session=store) as agent:
        await chat(agent, 3, size=1000)
        vendor.orders = [*orders]
        with suppress(ProviderError):
            await agent.run(text, session_id="s")
    counts = []
    for _ in range(7):
        async with vendor.agent(session=store) as agent:
            assert await agent.run("next", session_id="s") == "ok"
        counts.append(len(vendor.refused))
    assert counts[-3] == counts[-1] <= most and CORRUPT.data not in vendor.last


async def test_a_guess_that_did_not_help_is_not_kept_with_the_one_that_did():
    vendor = Vendor(words="no hint", rules=("poison",), orders=["sound"])
    async with vendor.agent() as agent:
        await agent.run("look", session_id="s")
        with pytest.raises(ProviderError):
            await agent.run("POISON", session_id="s")
        await chat(agent, 6)
    assert SOUND.data in vendor.last


@pytest.mark.parametrize(("words", "refusals"), [(MINIMAX, 4), ("The maximum context length is 2013 tokens.", 7)])
async def test_a_window_below_an_answered_request_is_not_believed(words, refusals):
    vendor = Vendor(window=8000)

    def server(seen):
        return refuses(words) if getattr(answer := vendor(seen), "status", 200) == 400 else answer

    async with vendor.agent(lambda _: Fake(server)) as agent:
        await chat(agent, 16, size=3000)
        assert len(vendor.refused) == refusals and len(vendor.last) > 4 * 2013
        await chat(agent, 5, size=3000, session_id="other")
    assert has_all(vendor, 5)


async def test_an_error_code_is_no_window_even_in_a_first_request():
    vendor = Vendor(failures=[refuses(MINIMAX)])
    history = [{"role": role, "content": "x" * 1000} for role in ["user", "assistant"] * 20]
    async with vendor.agent() as agent:
        await agent.run("one", history=history)
    assert len(vendor.last) > 20_000


@pytest.mark.parametrize("place", ["schema", "description", "message", "attachment"])
async def test_a_limit_that_a_server_quotes_changes_no_other_session(place):
    words = "maximum context length is 512 tokens"
    schema = {"type": "object", "title": words if place == "schema" else ""}
    own = Tool("own", words if place == "description" else "Mine.", schema, lambda arguments, context: "")
    files = [Attachment("image/png", "AAAA", name=words)] * (place == "attachment")
    vendor = Vendor()
    async with vendor.agent() as agent:
        await chat(agent, 3, size=1000)
        vendor.failures = [refuses(f"Invalid value: {words}")] * 9
        with pytest.raises(ProviderError):
            await agent.run(words if place == "message" else "hi", tools=[own], attachments=files, session_id="other")
        vendor.failures = []
        await agent.run("next", session_id="s")
        assert has_all(vendor, 3)
        await chat(agent, 3, size=1000, session_id="new")
    assert has_all(vendor, 3)


@pytest.mark.parametrize("session_id", ["once", "twice", "configured", "error code"])
async def test_a_session_that_format_2_cut_on_a_guess_sees_its_history_again(tmp_path, session_id):
    with closing(sqlite3.connect(tmp_path / "s.db")) as database:
        database.executescript(GUESSED.read_text())
    vendor, store = Vendor(), {"type": "sqlite", "config": {"path": str(tmp_path / "s.db")}}
    llm = {"context_window": 1_000_000} if session_id == "configured" else {}
    async with vendor.agent(session=store, llm=llm) as agent:
        for _ in range(2):
            await agent.run("next", session_id=session_id)
            assert all(f"message {index}." + "x" * 1300 in vendor.last for index in range(2))
