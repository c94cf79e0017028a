import csv
import re

import pytest

from openagents import Agent, ConfigError
from openagents.evals import called, evaluate, judge
from openagents.testing import scripted
from tests.evals.helpers import Model, answering, cases_of, exact

pytestmark = pytest.mark.anyio


async def test_the_table_and_the_csv_are_flat_and_have_the_fields_of_the_cases(tmp_path):
    user = Agent(llm="mock")
    cases = [{"input": "a", "expected": "A", "topic": "=x"}, {"input": "b", "user": user, "max_turns": 1}]
    report = await evaluate(answering(), cases, [exact])
    first, second = report.table()
    assert first.items() >= {"scores.exact": True, "usage.total_tokens": 12, "case.topic": "=x"}.items()
    assert second["case.topic"] is None and "case.user" not in second and [*first] == [*second]
    report.save(tmp_path / "r.csv")
    with open(tmp_path / "r.csv", encoding="utf-8-sig", newline="") as file:
        saved, _ = csv.DictReader(file)
    assert [*saved] == [*first] and saved["case.topic"] == "'=x"


async def test_a_trace_prints_as_a_tree():
    report = await evaluate(Agent(llm="mock", tools=["calc"]), [{"input": "/tool calc 6*7"}, {"input": "\x1b[2J"}])
    assert re.search(r"├─ tool  calc .*6\*7.* → 42\n", str(report.trace(0)))
    assert "[2J" in str(report.trace(1)) and "\x1b" not in str(report.trace(1))


async def test_the_page_leads_with_what_got_worse_and_says_what_was_wanted():
    old, new = answering(lambda x: x if x in "bc" else x.upper()), answering(lambda x: x if x in "bd" else x.upper())
    page = (await evaluate({"old": old, "new": new}, cases_of(*"abcd"), [exact]))._repr_html_()
    assert re.findall(r"<b>(old|new)</b><b>case (\w)", page) == [(x, case) for case in "dcba" for x in ("old", "new")]
    assert page.count("failed exact") == 4 and re.search(r">expected</div><div[^>]*>D<", page)


async def test_a_share_is_printed_as_a_percentage_and_a_mean_as_a_number():
    report = await evaluate(answering(), cases_of("a", "b"), {"is_a": lambda output: output == "A", "one": lambda: 1})
    assert str(report).splitlines()[2].split()[5:7] == ["50.0%", "1"]


@pytest.mark.parametrize(
    ("checks", "warning"),
    [
        ([], "No check returned True or False"),
        ([lambda: 0], "No check returned True or False"),
        ([called("clac")], '"clac", a tool that no run was offered. Did you mean "calc"?'),
        ([called("calc")], None),
        ([lambda: None], None),
    ],
)
async def test_a_rate_that_means_little_comes_with_a_warning(checks, warning):
    report = await evaluate(answering(tools=["calc"]), cases_of("a"), checks)
    if warning is None:
        assert report.warnings == []
    else:
        assert warning in report.warnings[0] and warning in str(report)


async def test_it_says_how_many_rows_came_from_the_store(tmp_path):
    async def run(instructions, *words):
        variants = {"same": answering(), "edited": answering(instructions=instructions)}
        return await evaluate(variants, cases_of(*words), store=tmp_path / "e.db")

    assert "Reused" not in str(await run("Old.", "a", "b"))
    report = await run("New.", "a", "b", "c")
    assert report.reused == {"same": 2, "edited": 0} and "Reused: 2 of 3 rows of same" in str(report)


async def test_a_judge_is_not_told_that_an_empty_cell_is_the_answer():
    llm = Model(lambda text: '{"reason": "", "passed": true}')
    cases = [{"input": "a", "expected": ""}, {"input": "b", "expected": 0}]
    await evaluate(answering(), cases, [judge("It is right.", llm=llm)], concurrency=1)
    assert ["expected" in request.messages[-1].text for request in llm.requests] == [False, True]


async def test_a_simulated_user_who_says_nothing_has_finished():
    cases = [{"input": "hi", "user": Agent(llm=scripted("more", *[" "] * 3))}]
    [row] = (await evaluate(answering(), cases)).rows
    assert (row["output"], row["error"]) == ("MORE", None)


async def test_mistakes_are_told_what_to_write():
    with pytest.raises(ConfigError, match="takes any of: output, expected, case, result"):
        await evaluate(answering(), cases_of("a"), [lambda answer: True])
    with pytest.raises(ConfigError, match='"NAME": agent'):
        await evaluate([answering(), answering()], cases_of("a"))
    [row] = (await evaluate(answering(), cases_of("a"), [judge("It is right.", llm=scripted())])).rows
    assert row["error"].startswith('The check "judge" failed. ProviderError')
