"""Listing, rewinding and forking sessions."""

import tracemalloc

import pytest

from openagents import Agent, ConfigError, SessionError, ToolSpec
from openagents.testing import call, replay, scripted

pytestmark = pytest.mark.anyio


async def pay(amount: int):
    return "paid"


def sent(llm):
    return "\n".join(message.text for message in llm.requests[-1].messages)


async def test_sessions_are_filtered_and_paged(store):
    async with Agent(llm="mock", tools=[{"id": "pay", "impl": pay, "approval": True}], session=store) as agent:
        for number in range(8):
            text = '/tool pay {"amount": 1}' if number % 2 else "hi"
            await agent.run_detailed(text, session_id=str(number), metadata={"tenant": "ab"[number < 2]})
        sessions, pages = agent.runtime.sessions, [[None]]
        while page := await sessions(status="paused", where={"tenant": "a"}, limit=2, before=pages[-1][-1]):
            pages.append(page)
        assert [[info.session_id for info in page] for page in pages[1:]] == [["7", "5"], ["3"]]
        assert [info.session_id for info in await sessions(status={"completed", "paused"})] == [*"76543210"]
        assert await sessions(status="completed", unfinished=True) == await sessions(limit=0) == []
        for bad in ({"status": "running"}, {"status": 1}, {"limit": -1}, {"before": "3"}, {"where": {"a": 1}}):
            with pytest.raises(ConfigError):
                await sessions(**bad)


async def test_repeated_rewinds_keep_old_outputs_and_all_that_was_spent(store):
    async with Agent(llm="mock", tools=[pay], session=store) as agent:
        runtime, results, expected = agent.runtime, {}, []
        for step in ("a", "b", "c", 2, "d", "e", 3, 1, "f", 0, "g", "h", 2):
            if isinstance(step, int):
                await runtime.rewind("s", turn=step)
                del expected[step:]
            else:
                results[step] = await agent.run_detailed(step, session_id="s", run_id=step)
                expected.append(step)
                assert results[step].output.endswith(f"(history={len(expected) - 1})")
            assert [turn.run_id for turn in await runtime.transcript("s")] == expected
            assert (await runtime.session("s")).turns == len(expected)
        for name, result in results.items():
            assert await agent.run(name, session_id="s", run_id=name) == result.output
            assert (await (await agent.attach("s", name)).result()).output == result.output
            assert replay(await runtime.records("s", name), agent).output == result.output
        spent = sum(result.usage.total_tokens for result in results.values())
        assert (await runtime.session("s")).usage.total_tokens == spent
        await runtime.fork("s", "copy", turn=1)
        assert await agent.run("i", session_id="copy") == "Echo: i (history=1)"
        for turn, error in ((3, SessionError), (-1, SessionError), ("1", ConfigError)):
            with pytest.raises(error, match="turn"):
                await runtime.rewind("s", turn)
        with pytest.raises(SessionError, match="no session"):
            await runtime.fork("other", "new")


async def test_what_happened_is_told_through_further_rewinds(store):
    deputy = Agent(id="deputy", llm=scripted(call("pay", amount=7), "Paid."), tools=[pay])
    llm = scripted(call("deputy", task="Pay."), call("ship"), call("ship"), "Again.", "Once more.")
    async with Agent(llm=llm, tools=[deputy], session=store) as agent:
        paused = await agent.run_detailed("go", session_id="s", tools=[ToolSpec("ship", "Ship.", {"type": "object"})])
        await agent.run_detailed(session_id="s", decisions={paused.calls[0].id: {"result": "shipped"}})
        assert [each.tool for each in await agent.runtime.rewind("s", 0)] == ["pay", "ship"]
        for _ in range(2):
            await agent.run("again", session_id="s")
            assert sent(llm).count('pay({"amount": 7}), ship({})') == 1
            assert await agent.runtime.rewind("s", 0) == []


async def test_a_rewind_takes_back_a_handoff(store):
    billing = Agent(id="billing", llm=scripted("Billing.", "Billing."))
    llm = scripted("Desk.", call("transfer_to_billing"), "Desk.")
    async with Agent(llm=llm, handoffs=[billing], session=store) as agent:
        for text in ("hi", "my bill"):
            await agent.run(text, session_id="s")
        await agent.runtime.fork("s", "copy")
        assert await agent.runtime.rewind("s", 1) == []
        assert [await agent.run("who?", session_id=name) for name in ("s", "copy")] == ["Desk.", "Billing."]


@pytest.mark.parametrize("memory", ["buffer", {"type": "summary", "config": {"max_tokens": 400}}])
async def test_no_compaction_or_summary_brings_a_dropped_turn_back(memory):
    requests = []

    async def model(request):
        requests.append(text := "\n".join(message.text for message in request.messages))
        return " ".join(sorted({word for word in text.split() if word.startswith("fact")}))

    async with Agent(llm={"provider": model, "context_window": 2500}, memory=memory) as agent:
        for number in range(12):
            await agent.run(f"fact{number:02} " + "and so on " * 150, session_id="s")
        assert "fact00 and so on" not in requests[-1]
        for turn in (9, 1):
            await agent.runtime.fork("s", f"copy{turn}", turn)
            await agent.runtime.rewind("s", turn)
            for name in ("s", f"copy{turn}"):
                assert (await agent.run("What do you know?", session_id=name)).split()[-1] == f"fact{turn - 1:02}"


async def test_memories_forget_exactly_the_dropped_turns(store):
    forgotten = []

    class Keeper:
        async def inject(self, context):
            pass

        async def forget_turns(self, session_id, run_ids):
            forgotten.append((session_id, run_ids))

    async with Agent(llm="mock", memory=Keeper(), session=store) as agent:
        for name in "abc":
            await agent.run(name, session_id="s", run_id=name)
        await agent.runtime.fork("s", "copy", 1)
        await agent.runtime.rewind("s", 1)
    assert forgotten == [("s", ["b", "c"])]


async def test_read_result_serves_only_the_turns_that_are_kept(store):
    async def fetch(word: str):
        return word * 200

    llm = scripted(
        *[reply for word in "abc" for reply in (call("fetch", word=word), "Ok.")], call("read_result"), "Ok."
    )
    tools = [fetch, {"type": "read_result", "config": {"page_chars": 10}}]
    async with Agent(llm=llm, tools=tools, session=store) as agent:
        for step in ("a", 0, "b", "c", 1, "read"):
            await (agent.runtime.rewind("s", step) if isinstance(step, int) else agent.run(step, session_id="s"))
        assert llm.requests[-1].messages[-1].text.startswith("b" * 10)


@pytest.mark.real
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_status_of_a_large_run_is_read_without_loading_it(tmp_path):
    async def grow(step: int, context):
        context.state["big"] = f"{step:04}" * 250_000

    llm = scripted(*[call("grow", step=step) for step in range(100)], call("pay", amount=1))
    tools, limits = [grow, {"id": "pay", "impl": pay, "approval": True}], {"max_steps": 200, "max_model_calls": 200}
    store = {"type": "sqlite", "config": {"path": tmp_path / "s.db"}}
    async with Agent(llm=llm, tools=tools, session=store) as agent:
        await agent.run_detailed("go", session_id="s", limits=limits)
        tracemalloc.start()
        info, run = await agent.runtime.session("s"), await agent.attach("s")
        assert (info.status, run.run_id) == ("paused", info.run_id)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 10e6
