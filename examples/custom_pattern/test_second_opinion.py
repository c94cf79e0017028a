"""Run with: pytest examples/custom_pattern"""

from second_opinion import second_opinion

from openagents import Agent, Reply
from openagents.testing import call, check_pattern, scripted


def reviews_three_times_at_most(run):
    reviews = [request for request in run.requests if request.messages[-1].text == "Review your last answer."]
    assert len(reviews) <= 3


def test_it_keeps_the_laws():
    check_pattern(second_opinion, tools=["calc"], invariants=[reviews_three_times_at_most])


def test_it_takes_advice():
    llm = scripted(
        call("calc", expression="6 * 7"),
        "42",
        '{"good": false, "advice": "Use a sentence."}',
        "It is 42.",
        '{"good": true, "advice": ""}',
    )
    assert Agent(llm=llm, pattern=second_opinion, tools=["calc"]).run_sync("What is 6 times 7?") == "It is 42."
    assert llm.requests[3].messages[-1].text == "Revise your answer: Use a sentence."


def test_the_answer_stands_if_the_review_is_cut_short():
    llm = scripted("42", Reply('{"good": fal', finish_reason="length"))
    assert Agent(llm=llm, pattern=second_opinion).run_sync("What is 6 times 7?") == "42"
