"""Runs, model calls and tool calls as OpenTelemetry spans, by the GenAI conventions."""

import json
import threading
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from typing import Any

from pydantic_core import to_jsonable_python

from openagents import Event, Message, subscriber
from openagents.builtins.subscribers.redaction import Redactor
from openagents.toolkit import require_extra, reset_after_fork

ENDINGS = ("completed", "failed", "paused", "cancelled")
NOTED = ("attempt", "model", "tool", "approved", "by", "external", "from_agent", "to_agent")
PROVIDER_NAMES = {"openai_compatible": "openai", "openai_responses": "openai"}


@subscriber(name="otel")
class OpenTelemetry:
    """Report runs, model calls and tool calls as OpenTelemetry spans (extra `otel`).

    Args:
        capture_content: Also record messages, arguments, results and the text of errors.
        tracer_provider: In Python, a provider to use in place of the global one.
    """

    events = ("run.*", "model.*", "tool.*", "approval.*", "!*delta")
    lossless = True  # a dropped ending would leave its span open for ever

    def __init__(self, capture_content: bool = False, tracer_provider: Any = None) -> None:
        require_extra("opentelemetry.trace", "otel")
        self._capture, self._provider = capture_content, tracer_provider
        self._tracer: Any = None
        self._start_without_spans()
        reset_after_fork(self, OpenTelemetry._start_without_spans)

    def _start_without_spans(self) -> None:
        self._lock = threading.Lock()
        self._spans: dict[str, Any] = {}

    def around(self, event: Event) -> AbstractContextManager[Any]:
        """Make the call's span the current one, so that the spans made inside the call are its children."""
        if event.parent_span_id:
            # `handle` runs a few milliseconds behind, and may not have seen the run start.
            self._open(replace(event, name="run.started", span_id=event.parent_span_id, parent_span_id=None))
        current: AbstractContextManager[Any] = self._trace.use_span(
            self._open(event), record_exception=False, set_status_on_exception=False
        )
        return current

    @cached_property
    def _trace(self) -> Any:
        return import_module("opentelemetry.trace")

    def _open(self, event: Event) -> Any:
        """The event's span, started by whichever of `around` and `handle` asks first."""
        trace, subject = self._trace, event.name.partition(".")[0]
        with self._lock:
            if event.span_id not in self._spans:
                self._tracer = self._tracer or trace.get_tracer("openagents", tracer_provider=self._provider)
                parent = self._spans.get(event.parent_span_id or "")
                name, attributes = _opening(subject, event)
                self._spans[event.span_id] = self._tracer.start_span(
                    name,
                    context=trace.set_span_in_context(parent) if parent else None,
                    kind=trace.SpanKind.CLIENT if subject == "model" else trace.SpanKind.INTERNAL,
                    attributes=attributes,
                    start_time=int(event.time * 1e9),
                )
            return self._spans[event.span_id]

    def handle(self, event: Event) -> None:
        subject, _, verb = event.name.partition(".")
        at = int(event.time * 1e9)
        if verb == "started" or event.name == "tool.failed":  # a call that was refused fails without having started
            self._open(event)
        span = self._spans.get(event.span_id) or self._spans.get(event.parent_span_id or "")
        if span is None:
            return
        if self._capture:
            span.set_attributes(_content(subject, event))
        if event.data.get("resumed"):
            span.set_attribute("openagents.resumed", True)
        if verb in ENDINGS and self._spans.pop(event.span_id, None):
            span.set_attributes(_closing(subject, event))
            if "error_type" in event.data:
                span.set_status(self._trace.StatusCode.ERROR, event.data["error"] if self._capture else None)
            span.end(at)
        elif verb != "started":
            data: dict[str, Any] = dict(event.data)
            noted = {key: data[key] for key in NOTED if key in data}
            if self._capture and "progress" in data:
                noted["progress"] = json.dumps(data["progress"])
            if self._capture and event.name == "run.steered":
                noted["text"] = data["text"]
            span.add_event(event.name, noted, at)


def _opening(subject: str, event: Event) -> tuple[str, dict[str, Any]]:
    data = event.data
    if subject == "run":
        operation, target, attributes = "invoke_agent", event.agent_id, {"gen_ai.agent.name": event.agent_id}
    elif subject == "model":
        operation, target = "chat", data["model"]
        attributes = {"gen_ai.request.model": target, "gen_ai.provider.name": _vendor(event)}
    else:
        operation, target = "execute_tool", data["tool"]
        attributes = {"gen_ai.tool.name": target, "gen_ai.tool.call.id": data["call_id"]}
    attributes |= {"gen_ai.operation.name": operation, "gen_ai.agent.id": event.agent_id}
    attributes |= {"gen_ai.conversation.id": event.session_id} if event.session_id else {}
    if event.metadata:
        shown = Redactor((), ()).clean(dict(event.metadata))
        attributes |= {f"openagents.metadata.{key}": value for key, value in shown.items()}
    return f"{operation} {target}".strip(), attributes


def _closing(subject: str, event: Event) -> dict[str, Any]:
    data = event.data
    attributes: dict[str, Any] = {"error.type": data["error_type"]} if "error_type" in data else {}
    if subject == "model":
        attributes["gen_ai.provider.name"] = _vendor(event)
        attributes["gen_ai.response.model"] = data["model"]
    if "finish_reason" in data:
        attributes["gen_ai.response.finish_reasons"] = [data["finish_reason"]]
    if usage := data.get("usage"):
        attributes["gen_ai.usage.input_tokens"] = usage.total_tokens - usage.output_tokens  # cached ones count
        attributes["gen_ai.usage.output_tokens"] = usage.output_tokens
        attributes["gen_ai.usage.cache_read.input_tokens"] = usage.cached_tokens
        attributes["gen_ai.usage.cache_creation.input_tokens"] = usage.cache_write_tokens
        attributes["gen_ai.usage.reasoning.output_tokens"] = usage.reasoning_tokens
        if usage.cost:  # without prices it is unknown, and not zero
            attributes["gen_ai.usage.cost"] = usage.cost
    return attributes


def _vendor(event: Event) -> str:
    provider = event.data["provider"]
    return str(event.data.get("vendor") or PROVIDER_NAMES.get(provider, provider))


def _content(subject: str, event: Event) -> dict[str, str]:
    data = event.data
    content: dict[str, Any] = {}
    if "messages" in data:
        content["gen_ai.input.messages"] = [_message(message) for message in data["messages"]]
    if "finish_reason" in data:
        reply = _message(Message("assistant", data["text"], data["tool_calls"]))
        content["gen_ai.output.messages"] = [reply | {"finish_reason": data["finish_reason"]}]
    if subject == "tool" and "params" in data:
        content["gen_ai.tool.call.arguments"] = data["params"]
    if "result" in data:
        content["gen_ai.tool.call.result"] = data["result"]
    return {key: json.dumps(value, default=to_jsonable_python) for key, value in content.items()}


def _message(message: Message) -> dict[str, Any]:
    if message.role == "tool":
        return {
            "role": "tool",
            "parts": [{"type": "tool_call_response", "id": message.call_id, "response": message.text}],
        }
    calls = [{"type": "tool_call", "id": c.id, "name": c.tool, "arguments": c.params} for c in message.tool_calls]
    return {"role": message.role, "parts": [{"type": "text", "content": message.text}] * bool(message.text) + calls}
