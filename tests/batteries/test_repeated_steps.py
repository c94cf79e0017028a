"""A later step of a plan asks for a call that an earlier one made."""

import shutil
from pathlib import Path

import pytest

from openagents import ApprovalRequired, ProviderError
from tests.batteries.repeated_steps import REFUND, UP_TO_THE_REPEAT, build

pytestmark = pytest.mark.anyio
RELEASED = Path(__file__).parents[1] / "fixtures" / "repeated-steps-v1.db"


async def test_it_gets_the_earlier_result_and_needs_no_second_approval(tmp_path):
    refunds, told = [], []
    after = [lambda request: told.append(request.messages[-1].text) or "Confirmed.", ProviderError("down")]
    async with build(tmp_path / "s.db", [*UP_TO_THE_REPEAT, *after, "Checked.", "Done."], refunds, gated=True) as agent:
        with pytest.raises(ApprovalRequired) as paused:
            await agent.run("Refund order 7", session_id="s")
        with pytest.raises(ProviderError):
            await agent.resume("s", {paused.value.calls[0].id: True})
        assert await agent.resume("s") == "Done."
    assert refunds == [7] and "not run again" in told[0] and "refund 1" in told[0]


async def test_it_runs_if_the_model_insists(tmp_path):
    refunds, replies = [], [*UP_TO_THE_REPEAT, REFUND, "Confirmed.", REFUND, "Checked.", "Done."]
    async with build(tmp_path / "s.db", replies, refunds, gated=False) as agent:
        assert await agent.run("Refund order 7") == "Done."
    assert refunds == [7, 7]


@pytest.mark.parametrize("session", ["cut off", "paused"])
async def test_a_run_that_repeated_it_under_the_first_release_resumes(session, tmp_path):
    refunds, replies = [], ["Confirmed.", REFUND, ProviderError("down"), "Checked.", "Done."]
    async with build(shutil.copy(RELEASED, tmp_path), replies, refunds, gated=session == "paused") as agent:
        decisions = {}
        if session == "paused":
            with pytest.raises(ApprovalRequired) as paused:
                await agent.resume(session)
            decisions = {paused.value.calls[0].id: True}
        with pytest.raises(ProviderError):
            await agent.resume(session, decisions)
        assert await agent.resume(session) == "Done."
    assert refunds == ([7] if session == "paused" else [])  # the third step's repeat is held back
