import csv
import io
import json
import re
import sys

import anyio
import pytest

from openagents import Agent, ConfigError, ProviderError, Reply, Runtime, ToolCall, Usage, tool
from openagents.evals import called, evaluate, judge
from openagents.testing import call, scripted
from tests.evals.helpers import Model, answering, cases_of, exact

pytestmark = pytest.mark.anyio


async def test_two_variants_are_scored_and_paired():
    variants = {"old": answering(lambda text: text.upper() if text < "c" else "?"), "new": answering()}
    report = await evaluate(variants, iter(cases_of("a", "b", "c", "d")), checks=[exact], repeats=2)
    assert len(report.rows) == 16 and report.rows[5] | {"seconds": 0} == {
        "variant": "old",
        "case": "c",
        "repeat": 1,
        "output": "?",
        "error": None,
        "scores": {"exact": False},
        "passed": False,
        "usage": Usage(10, 2, model_calls=1),
        "seconds": 0,
    }
    old = report.summary["old"]
    assert old["pass_rate"] == 0.5 and old["pass_hat_k"] == {1: 0.5, 2: 0.5} and old["scores"] == {"exact": 0.5}
    assert old["interval"] == pytest.approx((0.150, 0.850), abs=0.001)  # Wilson's for 2 of 4: the repeats add nothing
    assert old["usage"].total_tokens == 96
    paired = report.compare()
    assert (paired["difference"], paired["better"], paired["worse"]) == (0.5, ["c", "d"], [])
    assert report.compare("new", "old")["worse"] == ["c", "d"] and "+50.0 points" in repr(report)
    assert await variants["old"].runtime.sessions() == []


@pytest.mark.parametrize(
    ("value", "passed"),
    [(True, True), (0, True), (float("nan"), True), (re.match("", ""), True), (False, False), (None, False)],
)
async def test_what_a_check_returns(value, passed):
    [row] = (await evaluate(answering(), cases_of("a"), [lambda: value])).rows
    assert row["passed"] is passed and row["error"] is None


async def test_a_check_takes_what_it_names_and_may_raise():
    async def sees(case, result, output):
        return (case["topic"], len(result.messages), result.usage.model_calls, output) == ("t", 4, 2, "B")

    checks = [sees, lambda: 1 / 0, lambda: "no"]
    [row] = (await evaluate(answering(), [{"input": ["a", "b"], "topic": "t"}], checks)).rows
    assert row["scores"] == {"sees": True, "lambda": None, "lambda_2": None} and not row["passed"]
    assert "ZeroDivisionError" in row["error"] and "Return a bool or a number" in row["error"]
    with pytest.raises(ConfigError, match='Did you mean "output"'):
        await evaluate(answering(), cases_of("a"), [lambda ouput: True])


async def test_a_run_that_fails_or_pauses_fails_its_row_and_is_not_free():
    @tool(approval=True)
    def refund() -> None: ...

    def answer(text):
        if text.startswith("Unknown tool"):
            raise ProviderError("no")
        return "A" if text == "a" else Reply(tool_calls=[ToolCall(text)], usage=Usage(10, 2))

    report = await evaluate(answering(answer, tools=[refund]), cases_of("refund", "other", "a"), [exact])
    paused, failed, _ = report.rows
    assert "paused" in paused["error"] and failed["error"].startswith("ProviderError")
    assert paused["usage"].total_tokens == failed["usage"].total_tokens == 12
    assert report.summary["assistant"]["scores"] == {"exact": 1 / 3}


async def test_concurrency_is_reached_and_not_passed():
    busy, most, full = set(), [], anyio.Event()

    async def model(request):
        busy.add(text := request.messages[-1].text)
        most.append(len(busy))
        if len(busy) == 3:
            full.set()
        await full.wait()
        busy.remove(text)
        return Reply("ok")

    with anyio.fail_after(10):
        await evaluate(Agent(llm=model), cases_of(*"abcdefg"), concurrency=3)
    assert max(most) == 3


async def test_the_agent_stays_usable_and_only_what_was_built_is_closed():
    closed, heard = [], []

    class Closing:
        async def invoke(self) -> None: ...

        async def aclose(self):
            closed.append(self)

    agent = Agent(llm="mock", tools=[answering(id="inner"), Closing])
    agent.events.subscribe("run.completed", heard.append)
    await evaluate(agent, cases_of("a"))
    assert len(closed) == 1 and await agent.run("/tool inner b") == "B"
    await agent.aclose()
    assert len(closed) == 2 and heard[0].metadata["eval.case"] == "a"


async def test_one_agent_of_several():
    runtime = Runtime({"agents": [{"id": "x", "llm": "mock"}, {"id": "y", "llm": Model()}]})
    assert (await evaluate((runtime, "y"), cases_of("a"), [exact])).summary["y"]["pass_rate"] == 1
    with pytest.raises(ConfigError, match="several agents"):
        await evaluate(runtime, cases_of("a"))


async def test_called_looks_at_every_turn_and_not_at_refused_calls():
    def add(a: int, b: int) -> int:
        return a + b

    cases = [{"input": ['/tool add {"a": 1, "b": 2}', "thanks"]}, {"input": '/tool add {"a": 1}'}]
    report = await evaluate(Agent(llm="mock", tools=[add]), cases, [called(add, a=1), called("add", a=2)])
    assert [[*row["scores"].values()] for row in report.rows] == [[True, False], [False, False]]


async def test_a_judge_is_asked_once_and_counted_apart(tmp_path):
    llm = Model(lambda text: json.dumps({"reason": "Because.", "passed": '"text": "A"' in text}))
    for _ in range(2):
        report = await evaluate(answering(), cases_of("a", "b"), [judge("Says A.", llm=llm)], store=tmp_path / "e.db")
        assert [row["scores"] for row in report.rows] == [{"judge": True}, {"judge": False}]
    assert len(llm.requests) == 2 and "Says A." in llm.requests[0].messages[0].text
    assert report.other_usage.model_calls == 2 and report.rows[0]["usage"].model_calls == 1
    assert "Because." in report.trace(1)._repr_html_()


async def test_a_simulated_user_talks_until_done_or_out_of_turns():
    llm = scripted("more", call("end_conversation"))
    cases = [
        {"input": "hi", "user": Agent(llm=llm, instructions="Be a customer.")},
        {"input": "hi", "user": answering(lambda text: f"{text}x"), "max_turns": 3},
        {"input": "hi", "user": Agent(llm=scripted())},
        {"input": "hi", "user": "ada"},
    ]
    done, endless, broken, plain = (await evaluate(answering(), cases)).rows
    assert (done["output"], endless["output"], plain["output"]) == ("MORE", "HIXX", "HI")
    assert [(x.role, x.text) for x in llm.requests[1].messages[2:]] == [
        ("assistant", "hi"),
        ("user", "HI"),
        ("assistant", "more"),
        ("user", "MORE"),
    ]
    assert broken["error"].startswith("The simulated user failed")


async def test_text_stays_text_in_every_form(tmp_path):
    texts = ["=1+1", " @SUM(A1)", "<script>alert(1)</script>", "\x1b[2J中文"]
    report = await evaluate({"<b>": answering(str)}, [{"input": x, "id": x} for x in texts], {"=n": lambda: -1})
    for name in ("r.csv", "r.jsonl", "new/r.html"):
        report.save(tmp_path / name)
    with open(tmp_path / "r.csv", encoding="utf-8-sig", newline="") as file:
        rows = [*csv.DictReader(file)]
    assert [row["output"] for row in rows] == ["'=1+1", "' @SUM(A1)", *texts[2:]] and rows[0]["scores.=n"] == "-1"
    assert [json.loads(line)["output"] for line in (tmp_path / "r.jsonl").read_text("utf-8").splitlines()] == texts
    for page in ((tmp_path / "new/r.html").read_text("utf-8"), report._repr_html_()):
        assert "<script" not in page and "&lt;script" in page and page.count(">run of<") == 4
        assert page.count("<div") == page.count("</div>")


async def test_a_bar_is_drawn_only_on_a_terminal(monkeypatch):
    for is_terminal in (True, False):
        monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
        screen.isatty = lambda answer=is_terminal: answer
        await evaluate(answering(), cases_of("a", "b"), [lambda output: output == "A"])
        assert ("2 of 2 rows, 1 failed" in screen.getvalue()) is is_terminal
