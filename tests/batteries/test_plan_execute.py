import json

import pytest

from openagents import Agent, ApprovalRequired, OutputError, ProviderError, Reply
from openagents.testing import call, scripted
from tests.batteries.helpers import answer_text, assert_clean, events_of, shown

pytestmark = pytest.mark.anyio


def plan(*steps):
    return json.dumps({"steps": steps})


def planner(llm, tools=("charge", "broken"), **config):
    return Agent(llm=llm, pattern={"type": "plan_execute", "config": config}, tools=tools)


async def test_steps_run_in_order_and_only_the_answer_is_streamed(charges):
    def in_pieces(request):
        request.on_delta("text", "All ")
        request.on_delta("text", "done.")
        return "All done."

    llm = scripted(plan("Take payment", "Write a note"), call("charge", amount=5), "Paid.", "Written.", in_pieces)
    agent = planner(llm)
    events = await events_of(agent, "Buy it", session_id="s")
    assert [event.data["text"] for event in events if event.name == "model.delta"] == ["All ", "done."]
    planning, first, _, second, answering = llm.requests
    assert "Charge the card." in shown(planning) and "steps" in planning.output_schema["properties"]
    assert not planning.tools and not answering.tools and first.tools
    assert "Current step: Take payment" in first.messages[-1].text
    assert "Current step: Write a note" in second.messages[-1].text and "receipt 1" in shown(second)
    assert "Written." in shown(answering)
    [turn] = await agent.runtime.transcript("s")
    assert_clean(turn.messages, "Buy it", "All done.")
    assert turn.messages[2].text == "receipt 1"


@pytest.mark.parametrize("failure", [[call("broken"), "That went badly."], ["**FAILED**: the printer is on fire"]])
async def test_a_failed_step_is_planned_around(failure, charges):
    llm = scripted(plan("Print", "Post"), *failure, plan("Email"), "Sent.", "Emailed instead.")
    assert await planner(llm).run("Send it") == "Emailed instead."
    replanning, step, _ = llm.requests[-3:]
    assert failure[-1] in shown(replanning) and "- Post" in replanning.messages[-1].text
    assert "Current step: Email" in step.messages[-1].text


async def test_a_step_that_recovers_from_a_tool_error_has_not_failed(charges):
    llm = scripted(plan("Pay"), call("broken"), call("charge", amount=5), "Paid.", "Done.")
    assert await planner(llm).run("Buy it") == "Done."


async def test_the_answer_is_told_what_was_not_done():
    llm = scripted(plan("One", "Two"), "FAILED", plan("Three", "Four"), "FAILED", "Sorry.")
    assert await planner(llm, tools=[], max_replans=1).run("Go") == "Sorry."
    assert "Steps not done:\n- Four" in llm.requests[-1].messages[-1].text


async def test_replanning_repeats_a_call_only_when_the_model_insists(charges):
    pay = call("charge", amount=5)
    seen = []
    llm = scripted(
        plan("Pay", "Print"),
        pay,
        "Paid.",
        "FAILED",
        plan("Pay"),
        [pay, call("charge", amount=6)],
        lambda _: seen.extend(charges) or pay,
        "Paid twice.",
        "Done.",
    )
    result = await planner(llm).run_detailed("Buy it")
    held = llm.requests[6].messages[-2].text
    assert "not run again" in held and "receipt 1" in held
    assert (seen, charges) == ([5, 6], [5, 6, 5])
    assert_clean(result.messages, "Buy it", "Done.")


async def test_only_the_answer_has_the_output_type():
    llm = scripted(plan("Count"), "There are three.", "three", "[3]")
    events = await events_of(planner(llm, tools=[]), "How many?", output_type=list[int])
    assert llm.requests[1].output_schema is None
    assert (events[-1].data["output"], answer_text(events)) == ([3], "[3]")


async def test_an_empty_plan_goes_straight_to_the_answer():
    assert await planner(scripted(plan(), "Hello."), tools=[]).run("Hi") == "Hello."


async def test_a_cut_answer_is_an_error():
    llm = scripted(plan("Think"), "Thought.", Reply("The ans", finish_reason="length"), "The answer.")
    agent = planner(llm, tools=[])
    with pytest.raises(OutputError, match="cut"):
        await agent.run("Go", session_id="s")
    assert await agent.resume("s") == "The answer."


async def test_a_run_that_failed_after_replanning_resumes_where_it_was(charges):
    pay = call("charge", amount=5)
    llm = scripted(plan("Pay"), pay, "FAILED", plan("Pay"), pay, ProviderError("down"), "Paid before.", "Done.")
    agent = planner(llm)
    with pytest.raises(ProviderError):
        await agent.run("Buy it", session_id="s")
    assert await agent.resume("s") == "Done."
    assert charges == [5] and llm.requests[5].messages == llm.requests[6].messages


async def test_a_paused_plan_survives_a_restart_with_other_tools(charges, tmp_path):
    session = {"type": "sqlite", "config": {"path": tmp_path / "s.db"}}
    gated = {"type": "charge", "approval": True}
    llm = scripted(plan("Pay"), call("charge", amount=5), "Paid.", "Done.")
    async with Agent(llm=llm, pattern="plan_execute", tools=[gated], session=session) as agent:
        with pytest.raises(ApprovalRequired) as paused:
            await agent.run("Buy it", session_id="s")
    async with Agent(llm=llm, pattern="plan_execute", tools=[gated, "broken"], session=session) as agent:
        assert await agent.resume("s", {paused.value.calls[0].id: True}) == "Done."
    assert charges == [5]
