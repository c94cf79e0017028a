import json
import threading

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from openagents import Agent, ConfigError, ProviderError, Reply, Usage
from openagents.testing import call, scripted

pytestmark = pytest.mark.anyio


async def login(user: str, password: str):
    return f"card 4111-1111 of {user}"


def script():
    return scripted(call("login", user="\x1b[2J\u2028", password="hunter2"), Reply("done", usage=Usage(3, 4)))


async def test_events_come_in_order_and_by_glob():
    everything, tools = [], []

    async def collect(event):
        tools.append(event.name)

    flaky = scripted(*[ProviderError("busy", retryable=True, retry_after=0)] * 2)
    async with Agent(llm={"provider": flaky, "max_retries": 1, "fallbacks": ["mock"]}, tools=["calc"]) as agent:
        agent.events.subscribe(["*", "!step.*"], everything.append)
        agent.events.subscribe("tool.*", collect)
        result = await agent.run_detailed("/tool calc 1+1", session_id="s")
    assert " ".join(event.name for event in everything) == (
        "run.started memory.injected model.started model.retry model.fallback model.completed tool.started "
        "tool.completed model.started model.fallback model.delta model.completed run.completed "
        "shutdown.started shutdown.completed"
    )
    assert tools == ["tool.started", "tool.completed"]
    assert [event.sequence for event in everything] == sorted({event.sequence for event in everything})
    assert {(event.session_id, event.run_id) for event in everything[:-2]} == {("s", result.run_id)}
    with pytest.raises(ConfigError, match="No event matches"):
        agent.events.subscribe("tools.*", print)


async def test_failing_and_stuck_observers_break_nothing_and_drops_are_reported(tmp_path, caplog):
    release, seen = threading.Event(), []

    def stuck(event):
        release.wait()
        seen.append(event)

    log = {"type": "audit_log", "config": {"path": tmp_path / "audit.jsonl"}}
    async with Agent(llm="mock", runtime={"event_queue_size": 2}, subscribers=[log]) as agent:
        agent.events.subscribe("run.started", lambda event: 1 / 0)
        subscription = agent.events.subscribe(["run.*", "events.*"], stuck)
        for _ in range(5):
            assert "hi" in await agent.run("hi")
        release.set()
    assert subscription.dropped == 8 and seen[-1].data == {"count": 8}
    assert "ZeroDivisionError" in caplog.text and "missed 8 events" in caplog.text
    assert (tmp_path / "audit.jsonl").read_text().count('"run.completed"') == 5


async def test_the_audit_log_redacts_and_the_console_escapes(tmp_path, capsys):
    path = tmp_path / "new folder" / "audit.jsonl"
    config = {"path": path, "redact": ["input"], "redact_patterns": [r"\d{4}-\d{4}"]}
    subscribers = [{"type": "audit_log", "config": config}, "console"]
    async with Agent(llm=script(), tools=[login], subscribers=subscribers) as agent:
        await agent.run("private")
    lines = {line["name"]: line for line in map(json.loads, path.read_text().splitlines())}
    assert lines["tool.started"]["data"]["params"] == {"user": "\x1b[2J\u2028", "password": "[redacted]"}
    assert lines["run.completed"]["data"]["usage"]["total_tokens"] == 7
    assert not any(secret in path.read_text() for secret in ("hunter2", "4111-", "private"))
    printed = capsys.readouterr().err
    assert "tool.completed" in printed and "\x1b" not in printed


async def test_the_audit_log_holds_events_while_it_cannot_write(tmp_path):
    path = tmp_path / "audit.jsonl"
    path.mkdir()
    async with Agent(llm="mock", subscribers=[{"type": "audit_log", "config": {"path": path}}]) as agent:
        await agent.run("first")
        path.rmdir()
    assert '"input": "first"' in path.read_text()


@pytest.mark.parametrize("capture", [False, True])
async def test_spans_nest_and_follow_the_conventions(capture):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    otel = {"type": "otel", "config": {"tracer_provider": provider, "capture_content": capture}}
    child = Agent(id="child", llm={"provider": script(), "model": "small"}, tools=[login])
    llm = {"provider": scripted([call("child", task="t"), call("none")], "ok"), "model": "big"}
    async with Agent(llm=llm, tools=[child], subscribers=[otel]) as agent:
        with provider.get_tracer("app").start_as_current_span("request"):
            await agent.run("go", session_id="s")
    spans = exporter.get_finished_spans()
    names = {span.context.span_id: span.name for span in spans}
    assert {span.name: names[span.parent.span_id] for span in spans if span.parent} == {
        "invoke_agent assistant": "request",
        "chat big": "invoke_agent assistant",
        "execute_tool child": "invoke_agent assistant",
        "execute_tool none": "invoke_agent assistant",
        "invoke_agent child": "execute_tool child",
        "chat small": "invoke_agent child",
        "execute_tool login": "invoke_agent child",
    }
    attributes = {span.name: dict(span.attributes) for span in spans}
    assert attributes["chat small"]["gen_ai.usage.output_tokens"] == 4
    assert attributes["execute_tool none"]["error.type"] == "ToolError"
    assert {key for each in attributes.values() for key in each} <= {
        "error.type",
        *filter(lambda x: isinstance(x, str), vars(gen_ai_attributes).values()),
    }
    assert ("hunter2" in str(attributes)) == capture
