"""What the builtin patterns show the model in a side question, and what they do when its reply is cut."""

import json

import pytest

from openagents import Agent, Final, Reply
from openagents.testing import scripted
from tests.batteries.helpers import shown

pytestmark = pytest.mark.anyio
cut_short = pytest.mark.parametrize("text", ['{"steps": ["Pa', '{"steps": [], "passed": false, "feedback": "No."}'])


async def test_the_planner_is_shown_the_tools_after_the_conversation(charges):
    llm = scripted(json.dumps({"steps": ["Pay"]}), "FAILED", json.dumps({"steps": []}), "Sorry.")
    await Agent(llm=llm, pattern="plan_execute", tools=["charge"]).run("Buy it")
    planning, step, replanning, answering = llm.requests
    for request in (planning, replanning):
        assert request.messages[-2].text == "[Guidance] Tools that the steps may use:\n- charge: Charge the card."
        assert shown(request).count("Charge the card.") == 1
    assert "Charge the card." not in shown(step) + shown(answering)


@cut_short
async def test_a_typed_side_question_that_is_cut_has_no_output(text):
    async def asking(context):
        reply = await context.ask("Plan it.", output_type=dict)
        yield Final([reply.output, reply.complete, reply.text])

    agent = Agent(llm=scripted(Reply(text, finish_reason="length")), pattern=asking)
    assert await agent.run("Go") == [None, False, text]


@cut_short
async def test_a_cut_plan_becomes_one_step(text, caplog):
    llm = scripted(Reply(text, finish_reason="length"), "Did it.", "Done.")
    assert await Agent(llm=llm, pattern="plan_execute").run("Go") == "Done."
    assert "Current step: Do what the user's request still needs." in llm.requests[1].messages[-1].text
    assert "no usable Plan" in caplog.text


@cut_short
async def test_a_cut_verdict_lets_the_answer_stand(text, caplog):
    llm = scripted("5 km", Reply(text, finish_reason="length"))
    assert await Agent(llm=llm, pattern="reflexion").run("How far?") == "5 km"
    assert "no usable Verdict" in caplog.text
