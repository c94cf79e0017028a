import time
from datetime import datetime
from fractions import Fraction
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

from openagents import Agent, ConfigError, ToolError, registry
from openagents.testing import call, scripted
from tests.tools.helpers import Bench, eventually, jobs_running, put

pytestmark = pytest.mark.anyio

SKILL = "\ufeff---\r\nname: pdf\r\ndescription: >\r\n  Fill in\r\n  表格.\r\n---\r\n\r\nUse the form.\r\n"


async def test_calc():
    calc = Bench("calc")
    answers = {" 2 + 3*4\n": 14, "2^10 + 1": 1025, "-2**2": -4, "7 // 2 % 2": 1, "（6 × 7）÷ 4": 10.5, "1**10**99": 1}
    answers |= {"round(sqrt(2), 2)": 1.41, "cos(pi)": -1, "max(1, comb(5, 2))": 10, "9**4000": 9**4000}
    for expression, answer in answers.items():
        assert await calc(expression=expression) == answer


async def test_calc_computes_decimals_as_they_are_written():
    calc = Bench("calc")
    answers = {"0.1 + 0.2": 0.3, "ceil(1.1 * 100)": 110, "0.3 // 0.1": 3, "round(2.675, 2)": 2.68, "round(-2.5)": -3}
    answers |= {"(10**20 + 1) / 1": 10**20 + 1, "2**-2": 0.25, "factorial(6 / 2)": 6, "max(100,200)": 200, "7 % -2": -1}
    answers |= {"round(1250, -2)": 1300, "4**0.5": 2, "round(1.0001**100000)": 22015, "0**0": 1, "1_0.5": 10.5}
    for expression, answer in answers.items():
        assert await calc(expression=expression) == answer, expression


async def test_calc_refuses_what_is_huge_or_not_arithmetic():
    calc = Bench("calc")
    faults = {
        "too large": [
            "9**9**9**9",
            "pow(9, 9**9)",
            "factorial(10**9)",
            "round(1, -10**9)",
            "9**4000 * 9**4000",
            "1e999",
        ],
        "not allowed": ["__import__('os')", "(1).real", "'a' * 9", "[1] * 9", "1 << 9**9", "x", "True", "1j"],
        "by zero": ["1/0"],
        "comma": ["1,000 + 1", "min(1,200, 900)", "log(10,000)"],
        "per cent": ["50% + 10", "200 * 15 % - 3"],
        "comments": ["5 # + 3"],
        "too small": ["1e-400", "1e-200 * 1e-200", "0.5**100000"],
        "not arithmetic": ["", "2 +", "(" * 500 + "1" + ")" * 500],
        "nested": ["-" * 1900 + "1"],
        "cannot be computed": ["sqrt(-1)", "(-8)**0.5", "min()"],
        "2000 characters": ["1+" * 1000 + "1"],
    }
    for fault, expressions in faults.items():
        for expression in expressions:
            assert fault in await calc.refusal(expression=expression), expression


def _combine(inner):
    return st.builds("({} {} {})".format, inner, st.sampled_from(["+", "-", "*", "/", "//", "%"]), inner)


@pytest.mark.real
@given(st.recursive(st.integers(-99, 99).map(str), _combine, max_leaves=6))
def test_calc_agrees_with_exact_arithmetic(expression):
    calc = registry.get("tool", "calc").target
    try:
        expected = eval(
            expression.replace("(", "Fraction(").replace(" / ", " / Fraction(1) / "), {"Fraction": Fraction}
        )
    except ZeroDivisionError:
        with pytest.raises(ToolError, match="zero"):
            calc(expression)
    else:
        assert calc(expression) == float(expected)


async def test_current_time():
    before = int(time.time())
    now = await Bench("current_time")(timezone="Asia/Shanghai")
    assert now["time"].endswith("+08:00")
    assert before <= now["unix"] == datetime.fromisoformat(now["time"]).timestamp() <= time.time()
    assert '"Asia/Tokyo"' in await Bench("current_time").refusal(timezone="asia/tokio")


async def test_current_time_says_when_there_is_no_list_of_timezones(monkeypatch):
    monkeypatch.setattr("openagents.builtins.tools.dates.available_timezones", set)
    assert "tzdata" in await Bench("current_time").refusal(timezone="Not/Here")


async def test_date_diff():
    diff = Bench("date_diff")
    assert await diff(start="2024-03-01", end="2024-02-28") == {"days": -2, "hours": -48, "seconds": -172800}
    assert (await diff(start="2030-01-01T08:00+08:00", end="2030-01-01 12:00Z"))["days"] == 0.5
    assert "ISO 8601" in await diff.refusal(start="01/02/2024", end="2024-02-30")
    for misread in ("2030-01-31+08:00", "2030-01-31-08:00", "20300131-08", "2030-01-31T09.5"):
        assert "ISO 8601" in await diff.refusal(start=misread, end="2030-01-31")
    assert "UTC offset" in await diff.refusal(start="2024-01-01", end="2024-01-01T00:00Z")


@pytest.mark.real
async def test_json_query():
    query = Bench("json_query")
    assert await query(query="a[?n > `1`].name", data={"a": [{"n": 1}, {"n": 2, "name": "茶"}]}) == ["茶"]
    assert "JMESPath" in await query.refusal(query="$.a[", data="{}")
    assert "not valid JSON" in await query.refusal(query="a", data="{a")


@pytest.mark.real
async def test_a_json_query_does_not_take_a_value_for_a_missing_field():
    query = Bench("json_query")
    data = [{"name": "tea", "hot": True, "a": 1, "b": 1}, {"name": "ice", "a": 1, "b": 2}]
    for mistaken in ('[?name == "tea"]', "[?hot == true]"):
        assert "no field" in await query.refusal(query=mistaken, data=data)
    assert await query(query="[?a == b && gone == null].name", data=data) == ["tea"]


@pytest.mark.real
async def test_a_json_query_that_explodes_is_stopped():
    query = Bench("json_query", options={"timeout_ms": 500})
    assert "timed out" in await query.refusal(query="[@,@]|" * 60 + "to_string(@)", data=[1])
    await eventually(lambda: not jobs_running())


async def test_url_parse():
    assert await Bench("url_parse")(url="https://me:pw@[::1]:8443/a?q=%E8%8C%B6&q=b+c&e=#top") == {
        "scheme": "https",
        "username": "me",
        "host": "::1",
        "port": 8443,
        "path": "/a",
        "query": {"q": ["茶", "b c"], "e": [""]},
        "fragment": "top",
    }
    parse = Bench("url_parse")
    for url in ("http://a:port/", "https://one.test\\@two.test/"):
        assert "not a valid URL" in await parse.refusal(url=url)
    assert "host" in (await parse(url="localhost:8080/a"))["note"]
    assert (await parse(url="/?q=%B2%E8"))["query"] == {"q": ["\\xb2\\xe8"]}


async def test_random_values():
    uuid, roll = Bench("uuid"), Bench("random_int")
    first, second = UUID(await uuid()), UUID(await uuid())
    assert first.version == 4 and first != second
    assert {await roll(low=-1, high=0) for _ in range(40)} == {-1, 0}
    assert "Swap" in await roll.refusal(low=2, high=1)


async def test_skills_are_listed_up_front_and_loaded_on_demand(root):
    put(root / "skills", {"a/SKILL.md": SKILL, "a/ref/form.md": "FORM", "a/.env": "secret"})
    put(root / "skills", {"notes/SKILL.md": "---\ndescription: no\n---\nTake notes."})
    llm = scripted(call("skills", name="pdf"), "done")
    await Agent(llm=llm, tools=["skills"]).run("go")
    assert llm.requests[0].tools[0].description.endswith("\n- pdf: Fill in 表格.\n- notes: no")
    loaded = llm.requests[1].messages[-1].text
    assert loaded.startswith("Use the form.\n") and loaded.endswith("`file`: ref/form.md")
    skills = Bench("skills")
    assert await skills(name="pdf", file="ref/form.md") == "FORM"
    assert "outside" in await skills.refusal(name="pdf", file="../notes/SKILL.md")
    assert "private" in await skills.refusal(name="pdf", file=".env")
    assert "no such file" in await skills.refusal(name="pdf", file="ref")
    assert "pdf, notes" in await skills.refusal(name="../a")


def test_every_faulty_skill_is_reported_at_load(root):
    files = {"a": SKILL, "b": SKILL, "c": "# No front matter", "d": "---\nname: d\ndescription: when: now\n---\n"}
    put(root / "skills", {f"{name}/SKILL.md": text for name, text in files.items()})
    with pytest.raises(ConfigError) as error:
        Bench("skills", paths=["skills", "typo"])
    for problem, fault in zip(error.value.problems, ["also in", "must start", "no skill in"], strict=True):
        assert fault in problem


def test_exactly_the_tools_that_change_nothing_are_idempotent():
    changing = {"write_file", "edit_file", "delete_file", "execute_command", "http", "http_request"}
    for entry in registry.list("tool"):
        if entry.is_builtin and entry.name not in ("agent", "mcp", "openapi", "workspace"):
            declared = entry.options.get("idempotent", getattr(entry.target, "idempotent", False))
            declared = declared or getattr(entry.target, "read_only", False)
            assert declared == (entry.name not in changing), entry.name
