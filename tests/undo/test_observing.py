"""What the builtin subscribers and the evals make of reconciliations and undos."""

import json

import pytest
from opentelemetry.sdk.trace import SpanProcessor

from openagents.evals import called, cases_from_sessions
from tests.storage.test_spans import Tracing
from tests.undo.shop import Shop, clerk, cut_off

pytestmark = pytest.mark.anyio


class OpenSpans(SpanProcessor):
    count = 0

    def on_start(self, span, parent_context=None):
        self.count += 1

    def on_end(self, span):
        self.count -= 1


async def by_the_pattern(agent, shop):
    await agent.run("1 undo", session_id="s")


async def by_abandoning(agent, shop):
    await cut_off(shop, "after book 1", agent.run("1", session_id="s"))
    await agent.runtime.abandon("s", undo=True)


async def by_rewinding(agent, shop):
    await agent.run("1", session_id="s")
    await agent.runtime.rewind("s", 0, undo=True)


async def cut_off_in_a_closing(agent, shop):
    await agent.run_detailed("1 wait", session_id="s")
    await cut_off(shop, "after cancel 1", agent.runtime.abandon("s", undo=True))


async def cut_off_in_a_run(agent, shop):
    await cut_off(shop, "after cancel 1", agent.run("1 undo", session_id="s"))
    await agent.runtime.abandon("s")


@pytest.mark.parametrize("undo", [by_the_pattern, by_abandoning, by_rewinding, cut_off_in_a_closing, cut_off_in_a_run])
async def test_undos_have_a_parent_and_no_span_stays_open(undo, caplog):
    shop, tracing, open_spans = Shop(), Tracing(), OpenSpans()
    tracing.subscribers[0]["config"]["tracer_provider"].add_span_processor(open_spans)
    async with clerk(shop.tool(), subscribers=tracing.subscribers) as agent:
        await undo(agent, shop)
    assert open_spans.count == 0
    assert [record for record in caplog.records if "these calls stand" not in record.message] == []
    parents = {pair for pair in tracing.parents() if pair[0] in ("undo", "execute_tool cancel")}
    assert parents == {("execute_tool cancel", "undo"), ("undo", "invoke_agent assistant")}


async def test_every_subscriber_has_each_reconciliation_and_undo(tmp_path, capsys):
    shop, tracing, path = Shop({"after book 1": TimeoutError()}), Tracing(), tmp_path / "audit.jsonl"
    subscribers = ["console", {"type": "audit_log", "config": {"path": str(path)}}, *tracing.subscribers]
    async with clerk(shop.tool(), subscribers=subscribers) as agent:
        await cut_off(shop, "after book 2", agent.run("1 2", session_id="s"))
        await agent.runtime.rewind("s", 0, undo=True, by="desk")

    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert [line["data"]["params"] for line in lines if line["name"] == "tool.reconciled"] == [{"item": 1}, {"item": 2}]
    started, completed = (line["data"] for line in lines if line["name"].startswith("undo."))
    undone = [line["data"]["undoes"] for line in lines if line["name"] == "tool.started" and "undoes" in line["data"]]
    assert (started["by"], [call["id"] for call in completed["undone"]], len(undone)) == ("desk", undone, 2)
    assert "undo.completed undone=['book', 'book'] standing=[]" in capsys.readouterr().err
    assert ("reconcile book", "execute_tool book") in tracing.parents()
    assert [name for name, _ in tracing.parents()].count("reconcile book") == 2
    assert tracing.attributes("undo")["openagents.undo.by"] == "desk"


async def test_evals_take_no_undo_for_the_agents_call():
    agent = clerk(Shop().tool())
    result = await agent.run_detailed("1 undo", session_id="s")
    assert (called("book")(result), called("cancel")(result)) == (True, False)
    [case] = await cases_from_sessions(agent)
    assert [call["tool"] for call in case["recorded_session"]["calls"]] == ["book"]
