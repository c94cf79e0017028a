import pytest

from tests.display.test_notebooks import run_cells


@pytest.mark.real
def test_a_notebook_shows_a_bar_a_report_and_a_data_frame():
    pytest.importorskip("pandas")
    _, bar, report, shape = run_cells(
        "import pandas\nfrom openagents import Agent\nfrom openagents.evals import evaluate",
        "report = await evaluate(Agent(llm='mock'), [{'input': 'a'}], repeats=2)",
        "report",
        "pandas.DataFrame(report.rows).shape",
    )
    assert '<progress value="2"' in bar and "oa-chart" in report and shape == "(2, 9)"
