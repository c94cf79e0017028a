"""What the release of format 2 stored opens whole, and its paused and cut-off runs resume."""

import pytest

pytestmark = pytest.mark.anyio

SESSIONS = {
    "abandoned": ("closed", ["pay fatally"]),
    "compacted": ("paused", ["read", "read", "read", "read", "refund"]),
    "crashed": ("unfinished", ["pay fatally"]),
    "forked": ("completed", ["pay", "pay slowly"]),
    "handed-off": ("paused", ["refund"]),
    "idempotent": ("completed", ["book slowly"]),
    "rewound": ("completed", ["pay"]),
    "script": ("paused", ["script"]),
    "timed-out": ("completed", ["pay", "pay slowly"]),
}


async def approve(agent, session_id):
    [pending] = (await agent.runtime.session(session_id)).calls
    return await agent.run_detailed(session_id=session_id, decisions={pending.id: True})


async def test_every_session_opens_whole(shop):
    async with shop.clerk() as agent:
        found = {}
        for info in await agent.runtime.sessions():
            turns = await agent.runtime.transcript(info.session_id)
            assert len(turns) == info.turns
            found[info.session_id] = info.status, [turn.input for turn in turns]
        assert found == SESSIONS

        of_acme = await agent.runtime.sessions(where={"tenant": "acme"}, status=["paused", "unfinished"])
        assert [(info.session_id, info.detail) for info in of_acme] == [("handed-off", None), ("crashed", "crashed")]


@pytest.mark.real
async def test_a_run_that_paused_in_a_script(shop):
    async with shop.coder() as agent:
        result = await approve(agent, "script")
    assert all(text in result.output for text in ("paid 1", "refunded 2", "paid 3"))
    assert shop.ran == ["refund 2", "pay 3"]


async def test_a_run_that_paused_after_a_compaction(shop):
    async with shop.reader() as agent:
        assert (await approve(agent, "compacted")).output == "refunded 900"
    [request] = shop.requests
    sent = "".join(message.text for message in request.messages)
    assert "They read chapters." in sent and sent.count("Chapter.") == 1


async def test_a_run_that_paused_after_a_handoff(shop):
    async with shop.triage() as agent:
        result = await approve(agent, "handed-off")
    assert (result.agent_id, result.output, shop.ran) == ("billing", "refunded 900", ["refund 900"])


async def test_a_run_that_crashed_in_a_call(shop):
    async with shop.clerk() as agent:
        [run] = await agent.runtime.recover()
        result = await run.result()
    assert (result.session_id, shop.ran) == ("crashed", [])
    assert "outcome is unknown" in result.output


async def test_an_ended_run_is_not_run_again(shop):
    async with shop.clerk() as agent:
        assert "outcome is unknown" in await agent.run("pay slowly", session_id="timed-out", run_id="second")
    assert (shop.ran, shop.requests) == ([], [])


@pytest.mark.parametrize("session_id", ["abandoned", "forked", "rewound", "timed-out"])
async def test_a_conversation_goes_on(shop, session_id):
    async with shop.clerk() as agent:
        assert await agent.run("read", session_id=session_id) == "Read."
    *earlier, latest = [message.text for message in shop.requests[0].messages if message.role == "user"]
    assert earlier == SESSIONS[session_id][1]
    assert ("already happened" in latest) == (session_id == "rewound")


async def test_calls_of_unknown_outcome_are_in_doubt(shop):
    async with shop.clerk() as agent:
        found = await agent.runtime.sessions(in_doubt=True)
        banks = {info.session_id: [call.params["bank"] for call in info.in_doubt] for info in found}
        assert banks == {
            "abandoned": ["fatal"],
            "crashed": ["fatal"],
            "forked": ["slow"],
            "rewound": ["slow"],
            "timed-out": ["slow"],
        }
        for info in found:
            await agent.runtime.settle(info.session_id, {info.in_doubt[0].id: {"result": "paid"}}, by="ops")
        assert await agent.runtime.sessions(in_doubt=True) == []


@pytest.mark.parametrize("session_id", ["abandoned", "crashed", "forked", "rewound", "timed-out"])
async def test_a_repeat_of_one_waits_for_a_person(shop, session_id):
    async with shop.clerk() as agent:
        [doubt] = (await agent.runtime.session(session_id)).in_doubt
        order = "pay slowly" if doubt.params["bank"] == "slow" else "pay fatally"
        [repeat] = (await agent.run_detailed(order, session_id=session_id)).calls
    assert ([*repeat.repeats], shop.ran) == ([doubt.id], [])
