"""A refusal that passes costs no history, in its own session or any other. One that lasts costs little."""

import json
import random
import sqlite3
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path

import pytest

from openagents import Attachment, ProviderError, Tool
from openagents.builtins.stores.in_memory import InMemoryStore
from tests.providers.helpers import Fake, refuses
from tests.window.vendor import CORRUPT, SOUND, WORDS, Vendor, chat, extends, has_all, read, trims

pytestmark = pytest.mark.anyio
GUESSED = Path(__file__).parents[1] / "fixtures" / "guessed-v2.sql"
VAGUE = refuses("Provider returned error")
MINIMAX = "invalid params, context window exceeds limit (2013)"
SMALL = "This model's maximum context length is 2048 tokens."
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


def tokens_in(body):
    return len(json.dumps([body.get("system"), body.get("tools"), body["messages"]])) // 4


class Spell:
    """Refuses the first requests of each turn, or those over a size, or any by chance."""

    def __init__(self, chance, largest):
        self.chance = chance
        self.window = chance.choice([512, 2048, 200_000, chance.randint(512, largest), largest + chance.randint(1, 99)])
        self.count, self.limit, self.odds = chance.choice(
            [
                (chance.choice([1, 1, 2, 3, 4, 6, 40]), 10**9, 0),
                (0, self.window, 0),
                (0, chance.randint(400, largest), 0),
                (0, 10**9, 0.7),
            ]
        )
        self.kinds = [(chance.choice(WORDINGS), chance.choice(STATUSES)) for _ in range(chance.choice([1, 1, 3]))]
        if chance.random() < 0.3:
            self.kinds = [(WORDS["openai"]["size"], 400)]
        self.left = 0

    def refusal(self, tokens):
        self.left -= 1
        if self.left < 0 and tokens <= self.limit and self.chance.random() >= self.odds:
            return None
        words, status = self.chance.choice(self.kinds)
        return refuses(words.format(window=self.window, tokens=tokens), status)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.real) for seed in range(1, 60))])
async def test_once_the_server_is_well_every_session_sees_all_its_history(seed):
    """But for a window that nothing tells from a real one: stated in two turns, and above all that was answered."""
    chance, store = random.Random(seed), InMemoryStore()
    vendor = Vendor(chance.choice(["chat", "messages"]))
    settings = {
        "llm": chance.choice([{}, {"context_window": 1_000_000}]),
        "runtime": {"compaction": chance.choice(["clear", "clear", "summarize", "off"])},
        "instructions": "Be brief.",
        "session": store,
    }
    said, spell = {"a": [], "b": []}, None

    def server(seen):
        if "messages" not in seen.body:
            return refuses("No such path.", 404)
        return (spell and spell.refusal(tokens_in(seen.body))) or vendor(seen)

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
            await say(agent, "a", 1500)
            largest = tokens_in(vendor.accepted[-1])
            spell = Spell(chance, largest)
            could_be_real = 0.9 * largest <= spell.window < 200_000
            is_refuted = settings["llm"] and not any("TPM" in words for words, _ in spell.kinds)
            for _ in range(1 if could_be_real and not is_refuted else chance.randint(1, 7)):
                spell.left, vendor.orders = spell.count, [400] * chance.choice([0, 1, 4])
                with suppress(ProviderError):
                    await say(agent, "a", chance.choice([0, 900]), attachments=chance.choice([[], [], [SOUND]]))
            spell, vendor.orders = None, []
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


@pytest.mark.parametrize("llm", [{}, {"context_window": 1_000_000}], ids=["unknown window", "known window"])
@pytest.mark.parametrize("words", ["Provider returned error", MINIMAX, SMALL], ids=["vague", "code", "stated"])
async def test_a_backend_that_is_small_for_many_asks_costs_no_history(llm, words):
    vendor, limit = Vendor(), 10**9
    fake = Fake(lambda seen: refuses(words) if tokens_in(seen.body) > limit else vendor(seen))
    async with vendor.agent(lambda _: fake, llm) as agent:
        await chat(agent, 4, size=3000)
        limit = 2048
        for _ in range(3):
            vendor.orders = [80] * 4
            with suppress(ProviderError):
                await agent.run("now", session_id="s")
        assert "message 0." not in vendor.last
        limit, vendor.orders = 10**9, []
        await agent.run("next", session_id="s")
        assert await trims(agent) == []
    assert has_all(vendor, 4)


@pytest.mark.parametrize(("window", "turns"), [(None, 1), (1_000_000, 3)])
async def test_a_window_that_would_explain_a_passing_refusal_is_not_believed(window, turns):
    vendor = Vendor()
    async with vendor.agent(llm={"context_window": window}) as agent:
        await chat(agent, 2, size=3000)
        vendor.window = 2048
        for _ in range(turns):
            vendor.orders = [80] * 4
            await agent.run("y" * 3000, session_id="s")
        assert "message 0." not in vendor.last
        vendor.window = 1_000_000
        await agent.run("next", session_id="s")
    assert has_all(vendor, 2)


async def test_a_vague_refusal_of_a_request_that_fits_is_raised():
    vendor = Vendor()
    async with vendor.agent(llm={"context_window": 1_000_000}) as agent:
        await chat(agent, 5, size=1000)
        vendor.failures = [VAGUE] * 2
        with pytest.raises(ProviderError, match="Provider returned error"):
            await agent.run("now", session_id="s")


async def test_a_first_guess_serves_one_ask_and_the_model_is_told():
    vendor = Vendor()
    async with vendor.agent() as agent:
        await chat(agent, 5, size=1000)
        vendor.failures, vendor.orders = [VAGUE] * 2, [80]
        await agent.run("now", session_id="s")
    assert "left out" in str(vendor.accepted[-2]) and "message 0." not in str(vendor.accepted[-2])
    assert has_all(vendor, 5) and "left out" not in vendor.last


@pytest.mark.parametrize(
    ("words", "rules", "text", "orders", "after_restart"),
    [
        ("no limit", (), "x" * 9000, [], 1),
        ("no hint", (), "x" * 9000, [], 2),
        ("openai", ("image",), "look", ["corrupt"], 1),
        ("no hint", ("poison",), "POISON", [], 2),
    ],
    ids=["size", "vague size", "image", "text"],
)
async def test_a_cause_that_lasts_costs_one_refusal_a_turn(words, rules, text, orders, after_restart):
    vendor, store = Vendor(words=words, window=3000, rules=rules), InMemoryStore()

    async def refusals_in_a_turn(agent):
        vendor.refused, vendor.orders = [], [80, 80]
        assert await agent.run("next", session_id="s") == "ok"
        return len(vendor.refused)

    async with vendor.agent(session=store) as agent:
        await chat(agent, 3, size=1000)
        vendor.orders = [*orders]
        with suppress(ProviderError):
            await agent.run(text, session_id="s")
        counts = [await refusals_in_a_turn(agent) for _ in range(4)]
        assert counts[-1] == 1
    async with vendor.agent(session=store) as agent:
        assert await refusals_in_a_turn(agent) == after_restart
    assert CORRUPT.data not in vendor.last


@pytest.mark.parametrize("compaction", ["clear", "summarize"])
async def test_a_window_that_is_never_stated_keeps_the_servers_cache(compaction):
    vendor = Vendor(words="no limit", window=4000)
    async with vendor.agent(runtime={"compaction": compaction}) as agent:
        await chat(agent, 24, size=1000)
    asks = [body for body in vendor.accepted if "your summary" not in str(body)]
    assert sum(not extends(*pair) for pair in pairwise(asks)) <= 3 and len(vendor.accepted) <= 24 + 3
    assert ("SUMMARY" in vendor.last) == (compaction == "summarize")


async def test_a_guess_does_not_fall_on_the_turns_that_follow_a_rewind():
    vendor = Vendor(words="no limit", window=2000)
    async with vendor.agent() as agent:
        await chat(agent, 6, size=2000)
        await agent.runtime.rewind("s", 5)
        vendor.failures = [refuses("Input is too long.")]
        await agent.run("afresh", session_id="s")
    assert vendor.accepted[-1]["messages"][-1]["content"] == "afresh"


async def test_a_guess_that_did_not_help_is_not_kept_with_the_one_that_did():
    vendor = Vendor(words="no hint", rules=("poison",), orders=["sound"])
    async with vendor.agent() as agent:
        await agent.run("look", session_id="s")
        with pytest.raises(ProviderError):
            await agent.run("POISON", session_id="s")
        await chat(agent, 6)
    assert SOUND.data in vendor.last


@pytest.mark.parametrize("words", [MINIMAX, "The maximum context length is 2013 tokens."])
async def test_a_window_below_an_answered_request_is_not_believed(words):
    vendor = Vendor(window=8000)

    def server(seen):
        return refuses(words) if getattr(answer := vendor(seen), "status", 200) == 400 else answer

    async with vendor.agent(lambda _: Fake(server)) as agent:
        await chat(agent, 16, size=3000)
        assert len(vendor.refused) <= 9 and len(vendor.last) > 4 * 2013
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


async def test_what_a_session_of_format_2_had_answered_refutes_a_window(tmp_path):
    with closing(sqlite3.connect(tmp_path / "s.db")) as database:
        database.executescript(GUESSED.read_text())
    vendor, store = Vendor(), {"type": "sqlite", "config": {"path": str(tmp_path / "s.db")}}
    async with vendor.agent(session=store) as agent:
        vendor.window = 600
        for _ in range(3):
            await agent.run("now", session_id="once")
        vendor.window = 1_000_000
        await agent.run("next", session_id="once")
    assert has_all(vendor, 2)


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
