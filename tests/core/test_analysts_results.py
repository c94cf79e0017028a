"""Results from real pandas, polars, matplotlib and Pillow."""

import base64
import io
import subprocess
import sys
import threading

import anyio
import pytest

from openagents import Agent, Final
from openagents.evals import cases_from_sessions, evaluate
from openagents.testing import call, scripted
from tests.core.test_calls import shown

pytestmark = [pytest.mark.anyio, pytest.mark.real]


async def value_of(result):
    return (await shown(result))[0]


@pytest.fixture
def pyplot():
    pytest.importorskip("matplotlib").use("agg")
    return pytest.importorskip("matplotlib.pyplot")


async def test_a_series_keeps_its_labels():
    table = pytest.importorskip("pandas").DataFrame({"city": ["Oslo", "北京"], "year": [1, 2], "v": [1.0, 2.0]})
    value, message, _ = await shown(table.groupby("city").v.mean())
    assert value == {"Oslo": 1.0, "北京": 2.0} and message.text.endswith("city,v\nOslo,1.0\n北京,2.0")
    assert await value_of(table.groupby(["city", "year"]).v.sum()) == {"Oslo": {"1": 1.0}, "北京": {"2": 2.0}}
    assert await value_of(table.v) == [1.0, 2.0]
    assert await value_of(table.v.set_axis(["a", "a"])) == [{"index": "a", "v": 1.0}, {"index": "a", "v": 2.0}]
    _, message, _ = await shown({"means": table.groupby(["city", "year"]).mean(), "n": 2})
    assert "city,year,v" in message.text and "Oslo,1,1.0" in message.text and '"n": 2' in message.text


async def test_a_filter_or_a_sort_does_not_change_the_shape():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"v": [0, 1, 1]})
    assert await value_of([table.v[table.v > 0], table.v.sort_values(ascending=False)]) == [[1, 1], [1, 1, 0]]
    assert await value_of(table[table.v > 0]) == [{"v": 1}, {"v": 1}]
    assert await value_of([table.v.value_counts(), table.groupby("v").size()]) == [{"0": 1, "1": 2}] * 2
    assert await value_of([table.v.set_axis([*"abc"])[:0], pandas.NA, pandas.NaT]) == [{}, None, None]


@pytest.mark.parametrize("library", ["pandas", "polars"])
async def test_a_table_says_what_it_left_out(library):
    frame = pytest.importorskip(library).DataFrame
    _, message, _ = await shown(frame({f"c{n}": range(100) for n in range(30)}))
    assert "left out" not in message.text and "c29" in message.text and message.text.endswith(",99,99")
    _, message, _ = await shown(frame({f"c{n}": range(1000) for n in range(52)}))
    assert "The last 900 rows are left out. The last 2 columns are left out: c50,c51" in message.text
    _, message, _ = await shown(frame({"v": [7, 8]})["v"])
    assert message.text.startswith("A table of 2 rows") and message.text.endswith("8")


async def test_figures_axes_and_pictures_are_images():
    image = pytest.importorskip("PIL.Image")
    figure = pytest.importorskip("matplotlib.figure").Figure()
    axes = figure.subplots()
    value, message, result = await shown([figure, {"axes": axes, "picture": image.new("RGB", (3, 2))}])
    assert value[0] == "Figure(640x480)" and result._repr_html_().count("<img") == 2
    sizes = [image.open(io.BytesIO(base64.b64decode(each.data))).size for each in message.attachments]
    assert len(sizes) == 2 and sizes[1] == (3, 2)


@pytest.mark.parametrize("library", ["pandas", "polars"])
async def test_patterns_and_scripts_get_every_row(library):
    table = pytest.importorskip(library).DataFrame({"v": range(400)})
    records = [{"v": n} for n in range(400)]
    assert await value_of({"table": table, "column": table["v"]}) == {"table": records, "column": [*range(400)]}

    async def remembers(context):
        return Final(await context.once("table", lambda: table))

    assert await Agent(pattern=remembers).run("go") == records

    agent = Agent(llm="mock", pattern="code_act", tools=[{"id": "sales", "impl": lambda: table}])
    assert await agent.run("/tool run_code sum(row['v'] for row in await sales())", session_id="s") == "79800"
    assert (await evaluate(agent, await cases_from_sessions(agent))).rows[0]["output"] == "79800"


async def test_a_tables_labels_gaps_and_times_are_kept():
    pandas = pytest.importorskip("pandas")
    days = pandas.to_datetime(["2030-01-01 00:00:00.000000001", None])
    table = pandas.DataFrame({"city": ["a", "b"], "n": pandas.array([2**60, None]), "v": [0.5, None], "day": days})
    assert await value_of(table.set_index("city")) == [
        {"city": "a", "n": 2**60, "v": 0.5, "day": "2030-01-01T00:00:00.000000001"},
        {"city": "b", "n": None, "v": None, "day": None},
    ]
    assert await value_of([days, [*days]]) == [["2030-01-01T00:00:00.000000001", None]] * 2
    totals = table.groupby("city").agg({"v": ["sum", "count"]})
    assert (await value_of(totals))[0] == {"city": "a", "v,sum": 0.5, "v,count": 1}
    twins = pandas.DataFrame([[1, 2, b"\xff"]], columns=["index", "index", "raw"], index=["x"])
    [row] = await value_of(twins)
    assert "ff" in row.pop("raw") and row == {"index.2": "x", "index": 1, "index.1": 2}


async def test_a_table_over_the_limit_is_not_passed_on_in_part():
    value, message, _ = await shown(pytest.importorskip("pandas").DataFrame({"v": range(1_000_001)}))
    assert [*value] == ["left_out"] and "The last 999901 rows are left out" in message.text


async def test_numpy_times_are_times_in_any_unit():
    numpy = pytest.importorskip("numpy")
    moment = numpy.datetime64("2030-01-01", "ns")
    rows = numpy.array([(moment, 1)], dtype=[("at", "M8[ns]"), ("n", int)])
    given = [moment, numpy.array([[moment + numpy.timedelta64(1, "ns"), "NaT"]], "M8[ns]"), moment - moment, rows]
    value, message, _ = await shown(given)
    day = "2030-01-01T00:00:00"
    assert value == [day, [[f"{day}.000000001", None]], "PT0S", [[day, 1]]] and day in message.text


async def test_many_parts_of_one_figure_are_one_image(pyplot):
    table = pytest.importorskip("pandas").DataFrame({"city": ["a", "b"], "v": [1, 2], "w": [3, 4]})
    plots = [(table.hist, 1), (lambda: pyplot.bar(range(30), 1), 1), (table.groupby("city").hist, 2)]

    def plot(number: int):
        return plots[number][0]()

    for number, (_, count) in enumerate(plots):
        result = await Agent(llm="mock", tools=[plot]).run_detailed(f"/tool plot {number}")
        [message] = [each for each in result.messages if each.role == "tool"]
        assert len(message.attachments) == count and "Axes" not in message.text


@pytest.mark.parametrize("how", ["in turn", "side by side", "in two sessions"])
async def test_each_call_draws_on_a_figure_of_its_own(pyplot, how):
    together, drawn = threading.Barrier(1 if how == "in turn" else 2, timeout=10), {}

    def draw(height: int):
        pyplot.plot([height])
        together.wait()
        drawn[height] = [line.get_ydata()[0] for line in pyplot.gca().lines]
        return pyplot.gcf()

    mine, before = pyplot.figure(), pyplot.get_fignums()
    tools = [{"impl": draw, "read_only": True, "sequential": how == "in turn"}]
    if how == "in two sessions":
        async with anyio.create_task_group() as tasks:
            for height in (1, 2):
                tasks.start_soon(Agent(llm="mock", tools=tools).run, f"/tool draw {height}")
    else:
        llm = scripted([call("draw", height=1), call("draw", height=2)], "done")
        await Agent(llm=llm, tools=tools).run("go")
        first, second = llm.requests[-1].messages[-2:]
        assert first.attachments != second.attachments
    assert drawn == {1: [1], 2: [2]}
    assert pyplot.get_fignums() == before and pyplot.gcf() is mine and not mine.axes
    pyplot.close(mine)


def plotting_agent(pyplot, seen, *replies):
    def draw(height: int, then: str = ""):
        pyplot.plot([height])
        if then == "fail":
            raise ValueError
        if then == "bytes":
            pyplot.savefig(file := io.BytesIO())
            return file.getvalue()
        return pyplot.gca() if then == "return" else "drawn"

    def look():
        figures = map(pyplot.figure, pyplot.get_fignums())
        seen.append(sorted([line.get_ydata()[0] for line in figure.gca().lines] for figure in figures))

    async def wait():
        await anyio.lowlevel.checkpoint()

    async def sketch(height: int):
        pyplot.plot([height])

    tools = [draw, look, wait, sketch, {"id": "gated", "impl": look, "approval": True}]
    return Agent(llm=scripted(*replies), tools=tools)


async def test_a_figure_that_is_left_open_is_there_for_the_runs_next_call(pyplot):
    one, two, look = call("draw", height=1), call("draw", height=2), call("look")
    for replies, expected in [
        ([one, two, look], [[1, 2]]),
        ([[one, look]], [[1]]),
        ([one, [call("wait"), call("sketch", height=2)], look], [[1, 2]]),
        ([[call("sketch", height=1), call("sketch", height=2)], look], [[1], [2]]),
        ([one, call("draw", height=3, then="return"), two, look], [[2]]),
        ([call("draw", height=3, then="bytes"), two, look], [[2]]),
        ([call("draw", height=3, then="fail"), two, look], [[2]]),
    ]:
        seen = []
        await plotting_agent(pyplot, seen, *replies, "done").run("go")
        assert seen == [expected]


async def test_it_outlasts_a_pause_and_no_other_run_sees_it(pyplot):
    seen = []
    agent = plotting_agent(pyplot, seen, call("draw", height=1), call("gated"), call("look"), "other", "done")
    [waiting] = (await agent.run_detailed("go", session_id="s")).calls
    await agent.run("go", session_id="other")
    await agent.resume("s", {waiting.id: True})
    assert seen == [[], [[1]]]


IMPORTS_LATE = """
from openagents import Agent

def draw() -> int:
    import matplotlib.pyplot as plt
    plt.switch_backend("agg")
    plt.plot([1])
    return len(plt.gca().lines)

print([Agent(llm="mock", tools=[draw]).run_sync("/tool draw") for _ in range(2)])
"""


def test_a_tool_may_be_the_first_to_import_pyplot(pyplot):
    assert subprocess.check_output([sys.executable, "-c", IMPORTS_LATE], text=True) == "['1', '1']\n"
