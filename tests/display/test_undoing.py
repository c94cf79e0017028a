"""Reconciliations and undos, in traces and as a run is printed."""

import re

import pytest

from openagents import Agent, ToolError, registry, tool
from openagents.display import live, trace_page
from openagents.display.terminal import print_trace
from tests.display.test_views import HOSTILE, Page
from tests.undo.shop import Shop, clerk, cut_off

pytestmark = pytest.mark.anyio


@pytest.fixture
def trace(capsys):
    """The lines of a run's trace, without times."""

    async def lines(agent, run_id=None):
        records = await agent.runtime.records("s", run_id, settlements=True)
        print_trace(records, await agent.runtime.session("s"))
        printed = re.sub(r"  [\d.]+ m?s\b", "", capsys.readouterr().out)
        return [line for line in printed.splitlines()[1:] if "memory" not in line]

    return lines


async def test_a_closed_run_shows_what_was_reconciled_undone_and_left(trace):
    shop = Shop({"before cancel 1": ToolError("Too late.")})
    agent = clerk(shop.tool())
    await cut_off(shop, "after book 2", agent.run("1 2", session_id="s"))
    await agent.runtime.abandon("s", undo=True, by="desk")
    assert [line for line in await trace(agent) if "stop" not in line] == [
        "├─ tool book  stands  (item=1) → receipt for book 1",
        "├─ tool book  reconciled, undone  (item=2) → receipt for book 2",
        "│  └─ reconcile book  it took effect",
        "└─ undo  by desk  incomplete  1 undone, 1 standing",
        "   ├─ tool cancel  undoes book  (item=2) → null",
        "   └─ tool cancel  undoes book  failed  (item=1) → Too late.",
        "Input: 1 2",
        "Undone: book(item=2)",
        "Standing: book(item=1): Its undo failed: Too late.",
    ]


async def test_later_runs_and_rewinds_show_in_an_earlier_trace(trace):
    agent = clerk(Shop({"after book 1": TimeoutError(), "look up 1": OSError()}).tool())
    await agent.run("1", session_id="s", run_id="first")
    assert "in doubt  unknown" in (lines := await trace(agent))[0] and "could not tell: OSError" in lines[1]
    await agent.run("2", session_id="s")
    assert "├─ reconcile book  it took effect" in await trace(agent)
    await agent.runtime.rewind("s", 0, undo=True)
    assert (await trace(agent, "first"))[0] == "└─ tool book  reconciled, undone  (item=1) → receipt for book 1"


async def test_reasons_and_names_stay_text_in_a_page():
    agent = clerk(Shop({"before cancel 1": ToolError(HOSTILE)}).tool())
    await agent.run_detailed("1 wait", session_id="s")
    await agent.runtime.abandon("s", undo=True, by=HOSTILE)
    page = Page(trace_page(await agent.runtime.records("s")))
    assert f"Its undo failed: {HOSTILE}" in page.text
    assert not page.tags & {"script", "img"} and not page.attributes & {"onclick", "onerror"}


async def test_a_printed_run_tells_an_undo_from_a_call(capsys):
    agent = clerk(Shop({"after book 1": TimeoutError(), "before cancel 2": ToolError("No.")}).tool())
    await live(agent.stream("1 2 undo"))
    lines = {*capsys.readouterr().out.splitlines()}
    assert {"? reconciled book: it took effect", "↶ cancel(item=1)", "✗ book stands: Its undo failed: No."} <= lines


async def test_cards_say_that_a_tool_has_an_undo():
    @tool(undo=lambda: None, reconcile=lambda: "done")
    def pay() -> str:
        return "paid"

    for card in (registry.get("tool", "pay"), Agent(llm="mock", tools=[pay])):
        assert {"undo", "reconcile"} <= {*Page(card._repr_html_()).text.splitlines()}
