import json

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from openagents import Agent, Context
from openagents.display import trace_page
from openagents.testing import call, scripted

pytestmark = pytest.mark.anyio


def test_a_card_names_functions_and_holds_no_key():
    def greeting(context):
        return "Hi"

    page = Agent(
        llm={"provider": "openai", "model": "m", "api_key": "sk-hush"},
        instructions=greeting,
        tools=["ask_user"],
        handoffs=[Agent(id="tech", llm="inherit")],
    )._repr_html_()
    assert "by greeting" in page and "external" in page and "Handoffs" in page and "sk-hush" not in page
    assert "inherited" in Agent(llm="inherit")._repr_html_()


async def test_a_trace_shows_a_compaction():
    def read(page: int) -> str:
        return f"page {page} " * 300

    model = scripted(*(call("read", page=page) for page in range(12)), "Done.")
    result = await Agent(llm={"provider": model, "context_window": 4000}, tools=[read]).run_detailed("Read it all")
    assert 'data-kind="compaction"' in trace_page(result.records)


async def test_subscribers_tell_of_handoffs_progress_and_metadata(tmp_path, capsys):
    async def work(context: Context) -> None:
        context.progress({"done": 1})

    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    subscribers = [
        "console",
        {"type": "audit_log", "config": {"path": tmp_path / "audit"}},
        {"type": "otel", "config": {"tracer_provider": provider}},
    ]
    tech = Agent(id="tech", llm=scripted(call("work"), "Done."), tools=[work])
    async with Agent(llm="mock", handoffs=[tech], subscribers=subscribers) as agent:
        await agent.run("/tool transfer_to_tech", metadata={"tenant": "acme", "token": "hush"})
    shown, console = {"tenant": "acme", "token": "[redacted]"}, capsys.readouterr().err
    assert "to_agent='tech'" in console and "progress={'done': 1}" in console and str(shown) in console
    lines = {line["name"]: line for line in map(json.loads, (tmp_path / "audit").read_text().splitlines())}
    assert lines["run.handed_off"]["metadata"] == shown and "metadata" not in lines["shutdown.started"]
    spans = {span.name: span for span in exporter.get_finished_spans()}
    run = spans["invoke_agent assistant"]
    assert {key: run.attributes[f"openagents.metadata.{key}"] for key in shown} == shown
    assert [event.attributes["to_agent"] for event in run.events] == ["tech"]
    assert [(event.name, dict(event.attributes)) for event in spans["execute_tool work"].events] == [
        ("tool.progress", {"tool": "work"})
    ]
