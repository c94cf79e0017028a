import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from openagents import Agent, Reply, Usage
from openagents.testing import scripted

pytestmark = pytest.mark.anyio


class Tracing:
    def __init__(self):
        self.exporter, provider = InMemorySpanExporter(), TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = provider.get_tracer("app").start_as_current_span
        self.subscribers = [{"type": "otel", "config": {"tracer_provider": provider}}]

    def parents(self):
        spans = self.exporter.get_finished_spans()
        names = {span.context.span_id: span.name for span in spans}
        return sorted((span.name, span.parent and names[span.parent.span_id]) for span in spans)

    def attributes(self, name):
        return next(dict(span.attributes) for span in self.exporter.get_finished_spans() if span.name == name)


async def test_spans_have_cost_and_cache_counts():
    tracing = Tracing()
    usage = Usage(input_tokens=100, output_tokens=5, cached_tokens=60, cache_write_tokens=30, cost=0.25)
    llm = {"provider": scripted(Reply("Hi.", usage=usage)), "model": "big"}
    async with Agent(llm=llm, subscribers=tracing.subscribers) as agent:
        await agent.run("Go.")
    for name in ("chat big", "invoke_agent assistant"):
        attributes = tracing.attributes(name)
        counted = ("cache_read.input_tokens", "cache_creation.input_tokens", "cost")
        assert [attributes[f"gen_ai.usage.{key}"] for key in counted] == [60, 30, 0.25]
