import json

import anyio
import pytest

from openagents import Agent, ApprovalRequired, ConfigError, OutputError, Reply, Runtime
from openagents.testing import call, scripted
from tests.batteries.helpers import answer_text, assert_clean, events_of, shown

pytestmark = pytest.mark.anyio

PASS = json.dumps({"passed": True, "feedback": ""})
FAIL = json.dumps({"passed": False, "feedback": "It gives no unit."})


def reflective(llm, tools=(), **config):
    return Agent(llm=llm, pattern={"type": "reflexion", "config": config}, tools=tools)


def is_good(answer):
    return answer == "good"


async def test_a_rejected_answer_becomes_a_lesson_for_this_session_only():
    llm = scripted("5", FAIL, "Always give units.", "5 km", PASS, "7 km", PASS, "9", PASS)
    agent = reflective(llm)
    assert answer_text(await events_of(agent, "How far?", session_id="s")) == "5 km"
    assert "It gives no unit." in shown(llm.requests[2]) and "Always give units." in shown(llm.requests[3])
    [turn] = await agent.runtime.transcript("s")
    assert_clean(turn.messages, "How far?", "5 km")
    await agent.run("And back?", session_id="s")
    assert "Always give units." in llm.requests[5].messages[0].text
    await agent.run("How far?", session_id="another")
    assert "units" not in shown(llm.requests[7])


async def test_an_answer_that_the_evaluator_rejects_is_never_given_and_only_the_latest_lessons_are_kept():
    llm = scripted("a", "first", "b", "second", "c", "third", "good")
    agent = reflective(llm, evaluator=is_good, max_lessons=2)
    with pytest.raises(OutputError, match="rejected all 3 attempts") as failure:
        await agent.run("Go", session_id="s")
    assert failure.value.text == "c"
    await agent.run("Again", session_id="s")
    assert llm.requests[-1].messages[0].text.endswith('["second", "third"]')


async def test_a_cut_reflection_is_no_lesson():
    llm = scripted("bad", Reply("Never ev", finish_reason="length"), "good")
    assert await reflective(llm, evaluator=is_good).run("Go") == "good"
    assert "Never ev" not in shown(llm.requests[-1])


async def test_a_sub_agent_keeps_its_own_lessons():
    inner, outer = (
        scripted("bad", "The child's lesson.", "good", "good"),
        scripted(*[call("child", task="x"), "good"] * 2),
    )
    child = Agent(id="child", llm=inner, pattern={"type": "reflexion", "config": {"evaluator": is_good}})
    parent = reflective(outer, [child], evaluator=is_good)
    for _ in range(2):
        await parent.run("Go", session_id="s")
    assert "child's lesson" in shown(inner.requests[-1]) and "child's lesson" not in shown(outer.requests[-1])


async def test_an_evaluator_gets_the_typed_answer_and_the_context():
    async def long_enough(answer, context):
        return len(answer) >= context.deps or "Too short."

    llm = scripted("[1]", "Count.", "[1, 2]")
    assert await reflective(llm, evaluator=long_enough).run("List", output_type=list[int], deps=2) == [1, 2]
    assert "Too short." in llm.requests[-1].messages[-1].text


async def test_a_retry_does_not_repeat_a_call_and_a_resume_does_not_judge_again(charges):
    judged = []

    def fickle(answer):
        judged.append(answer)
        return len(judged) > 1

    async def send():
        return "sent"

    pay = call("charge", amount=5)
    llm = scripted(pay, "Paid.", "Send the receipt.", pay, call("send"), "Paid and sent.")
    agent = reflective(
        llm, [{"type": "charge", "idempotent": True}, {"impl": send, "approval": True}], evaluator=fickle
    )
    with pytest.raises(ApprovalRequired) as paused:
        await agent.run("Buy it", session_id="s")
    assert await agent.resume("s", {paused.value.calls[0].id: True}) == "Paid and sent."
    assert charges == [5] and judged == ["Paid.", "Paid and sent."]


async def test_a_call_with_an_unknown_outcome_waits_for_a_person():
    started = []

    async def wire():
        started.append(1)
        await anyio.sleep_forever()

    llm = scripted(call("wire"), "bad", "Wait.", call("wire"), "good")
    result = await reflective(llm, [{"impl": wire, "timeout_ms": 1}], evaluator=is_good).run_detailed("Go")
    assert result.status == "paused" and "in doubt" in result.calls[0].reason and started == [1]


async def test_an_evaluator_is_found_beside_the_config(tmp_path):
    (tmp_path / "answer_checks.py").write_text("def never(answer):\n    return 'Not good enough.'\n")
    pattern = {"type": "reflexion", "config": {"evaluator": "answer_checks:never", "max_attempts": 2}}
    (tmp_path / "agent.json").write_text(json.dumps({"llm": "mock", "pattern": pattern}))
    with pytest.raises(OutputError, match="Not good enough") as failure:
        await Runtime.from_config(tmp_path / "agent.json").run("Go")
    assert failure.value.usage.model_calls == 4


@pytest.mark.parametrize(
    ("evaluator", "fault"),
    [("no_such_module:check", "cannot import"), (lambda a, b: True, "function of"), ("os", "callable")],
)
def test_an_unusable_evaluator_is_refused_at_load(evaluator, fault):
    with pytest.raises(ConfigError, match=fault):
        reflective("mock", evaluator=evaluator)


async def test_an_evaluator_that_returns_no_verdict_is_an_error():
    with pytest.raises(ConfigError, match="returned None"):
        await reflective("mock", evaluator=lambda answer: None).run("Go")
