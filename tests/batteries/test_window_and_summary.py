import pytest

from openagents import Agent, ApprovalRequired, Attachment, Message, OutputError, ProviderError, Reply, registry
from openagents.testing import call, scripted
from tests.batteries.helpers import Listener, shown

pytestmark = pytest.mark.anyio


def sized(number, tokens=100):
    """An input that makes a turn of about this many tokens."""
    return f"turn-{number} ".ljust(3 * (tokens - 10), "x")


def numbers(inputs):
    return [int(text.split()[0].removeprefix("turn-")) for text in inputs]


class CountingStore(registry.get("session_store", "in_memory").target):
    turns_read = 0

    def read(self, session_id, **filters):
        records = super().read(session_id, **filters)
        self.turns_read += sum(record.kind == "end" for record in records)
        return records


class Summarizer(Listener):
    """Summarizes only a transcript, by listing its turn numbers, or else gives its `trouble`."""

    def __init__(self):
        super().__init__()
        self.folds, self.trouble = [], None

    async def complete(self, request):
        if "You keep the summary" not in request.messages[0].text:
            return await super().complete(request)
        if isinstance(self.trouble, Exception):
            raise self.trouble
        self.folds.append("\n".join(message.text for message in request.messages))
        return self.trouble or " ".join(word for word in self.folds[-1].split() if word.startswith("turn-"))

    @property
    def known(self):
        return numbers([*(word for word in self.notes.split() if word.startswith("turn-")), *self.inputs])


def summary(max_tokens, **options):
    return {"type": "summary", "config": {"max_tokens": max_tokens}, **options}


@pytest.mark.parametrize(
    ("config", "first_shown"),
    [
        ({"max_tokens": 350}, 9),
        ({"max_tokens": 950}, 3),
        ({"max_tokens": 950, "window_size": 2}, 10),
        ({"max_tokens": 50}, 12),
        ({"max_tokens": 10**6}, 0),
        ({"max_tokens": 10**6, "window_size": 8}, 4),
    ],
)
async def test_the_window_keeps_to_both_of_its_limits(config, first_shown):
    agent = Agent(llm=(llm := Listener()), memory={"type": "window_buffer", "config": config})
    for number in range(13):
        await agent.run(sized(number), session_id="s")
    assert numbers(llm.inputs) == [*range(first_shown, 13)]


@pytest.mark.parametrize("kind", ["chinese", "result", "attachment"])
async def test_the_budget_counts_all_that_a_turn_holds(kind):
    async def fetch():
        return "x" * 900

    llm = scripted(*([call("fetch")] if kind == "result" else []), "ok", "ok")
    agent = Agent(llm=llm, tools=[fetch], memory={"type": "window_buffer", "config": {"max_tokens": 250}})
    attachments = [Attachment("image/png", "AAAA")] if kind == "attachment" else []
    await agent.run("好" * 300 if kind == "chinese" else "hi", session_id="s", attachments=attachments)
    await agent.run("next", session_id="s")
    assert shown(llm.requests[-1]) == "next"


@pytest.mark.parametrize("kind", ["window_buffer", "summary"])
async def test_a_turn_reads_only_what_its_budget_needs(kind):
    store = CountingStore()
    agent = Agent(llm=Summarizer(), session=store, memory={"type": kind, "config": {"max_tokens": 350}})
    for number in range(20):
        store.turns_read = 0
        await agent.run(sized(number), session_id="s")
    assert 0 < store.turns_read <= 4


async def test_every_turn_is_summarized_or_shown_and_folds_are_few():
    agent = Agent(llm=(llm := Summarizer()), memory=summary(650))
    for number in range(20):
        await agent.run(sized(number), session_id="s")
        assert llm.known == [*range(number + 1)] and len(llm.inputs) <= 7
    assert len(llm.folds) == 4
    await agent.run(sized(0), session_id="another")
    assert llm.known == [0]


async def test_a_long_session_and_a_huge_turn_are_folded_in_pieces():
    store, llm = CountingStore(), Summarizer()
    before = Agent(llm=llm, session=store)
    for number in range(12):
        await before.run(sized(number, 3000 if number == 5 else 200), session_id="s")
    await Agent(llm=llm, session=store, memory=summary(500)).run(sized(12), session_id="s")
    assert llm.known == [*range(13)] and max(map(len, llm.folds)) < 2700


@pytest.mark.parametrize("trouble", [ProviderError("down"), Reply("turn-", finish_reason="length"), Reply(" ")])
async def test_a_failed_fold_loses_nothing(trouble, caplog):
    agent = Agent(llm=(llm := Summarizer()), memory=summary(250))
    for number in range(7):
        llm.trouble = trouble if number == 5 else None
        await agent.run(sized(number), session_id="s")
        assert llm.known == ([0, 1, 3, 4, 5] if number == 5 else [*range(number + 1)])
        assert ("may be missing" in llm.notes) == (number == 5)
    assert "on_error" in caplog.text


async def test_a_failed_fold_can_fail_the_run():
    agent = Agent(llm=(llm := Summarizer()), memory=summary(10, on_error="fail"))
    llm.trouble = Reply("I will not.", finish_reason="refusal")
    await agent.run(sized(0), session_id="s")
    with pytest.raises(OutputError, match="summary"):
        await agent.run(sized(1), session_id="s")


async def test_a_summary_is_bounded_however_much_the_model_writes():
    agent = Agent(llm=(llm := Summarizer()), memory=summary(10))
    llm.trouble = Reply("long " * 10_000)
    for number in range(2):
        await agent.run(sized(number), session_id="s")
    assert 1000 < len(llm.notes) < 1100


async def test_a_resumed_run_keeps_its_summary_and_a_sub_agent_leaves_it_alone(charges):
    gated = [{"type": "charge", "approval": True}]
    child = Agent(llm=scripted(call("charge", amount=1), "Paid."), memory=summary(50), tools=gated)
    llm = scripted("ok", "The summary.", call("child", task="Pay"), "Done.", "The new summary.", "ok")
    agent = Agent(llm=llm, memory=summary(10), tools=[{"id": "child", "impl": child}])
    await agent.run(sized(0), session_id="s")
    with pytest.raises(ApprovalRequired) as paused:
        await agent.run("Pay", session_id="s")
    assert await agent.resume("s", {paused.value.calls[0].id: True}) == "Done."
    assert "The summary." in llm.requests[3].messages[0].text
    await agent.run("Thanks", session_id="s")
    fold = shown(llm.requests[4])
    assert "The summary." in fold and "called child" in fold and "turn-0" not in fold


async def test_the_summariser_is_told_what_it_is_not_shown():
    async def fetch():
        return "start " + "x" * 9000 + " end"

    llm = scripted(call("fetch"), "ok", "I will not.", "No.", "The summary.", "ok")
    agent = Agent(llm=llm, tools=[fetch], memory=summary(1500))
    await agent.run("look", session_id="s", attachments=[Attachment("image/png", "AAAA")])
    await agent.run("next", session_id="s")
    asked = shown(llm.requests[4])
    assert all(part in asked for part in ("start", " end", "are not shown", "attachment (image/png) is left out"))


async def test_a_run_that_an_earlier_summariser_left_half_done_resumes():
    async def earlier(context):
        if context.history:
            await context.ask([Message("user", "The first part, in other words.")])
            await context.ask([Message("user", "The second part.")])

    store = CountingStore()
    llm = scripted("ok", "A part.", ProviderError("down"), "Done.")
    before = Agent(llm=llm, session=store, memory={"impl": earlier, "on_error": "fail"})
    await before.run(sized(0), session_id="s")
    with pytest.raises(ProviderError):
        await before.run("next", session_id="s")
    assert await Agent(llm=llm, session=store, memory=summary(10, on_error="fail")).resume("s") == "Done."
    assert "turn-0" in shown(llm.requests[-1])
