"""OpenAI's Responses API, used without server-side state: the journal holds the conversation."""

from typing import Any

from openagents import Attachment, Message, Reply, Request, ToolCall, ToolSpec, provider
from openagents.builtins.providers import schemas
from openagents.builtins.providers.failures import from_payload
from openagents.builtins.providers.history import (
    PDF,
    CallIds,
    as_url,
    in_reply_order,
    portable_name,
    text_and_files,
    without_blank_turns,
)
from openagents.builtins.providers.llama_cpp import TypedThroughChat
from openagents.builtins.providers.reading import LLAMA_CPP
from openagents.builtins.providers.replies import Ending, OnDelta, ReplyReader, joined, make_reply, tool_call, usage_of
from openagents.builtins.providers.transport import json_text
from openagents.builtins.providers.vendors import DEEPSEEK, OPENAI
from openagents.builtins.providers.wire import Json

DELTAS: dict[str, Any] = {
    "response.output_text.delta": "text",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.function_call_arguments.delta": "tool_call",
}
LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class ResponsesReader(ReplyReader):
    def __init__(self, on_delta: OnDelta | None) -> None:
        super().__init__(on_delta)
        self.response: Json = {}
        self.items: list[Json] = []
        self.streamed: list[str] = []

    def on_document(self, document: Any) -> None:
        if "output" not in document and "status" not in document:
            raise from_payload(document, 200)
        self.response = document

    def on_event(self, event: Json) -> None:
        name = event["type"]
        if kind := DELTAS.get(name):
            if kind == "text":
                self.streamed.append(event["delta"])
            self.on_delta(kind, event["delta"])
        elif name == "response.output_item.done":
            self.items.append(event["item"])
        elif name in LAST_EVENTS:
            self.response = event["response"]
            if self.response.get("status") not in ("incomplete", "failed"):
                self.response["status"] = name.removeprefix("response.")
            self.ended = True
            self.is_complete = True

    def _ending(self) -> Ending:
        response = self.response
        status = self.response.get("status")
        if response.get("error") or status in ("failed", "cancelled"):
            raise from_payload(response.get("error") or f"the response has the status {status}.")
        if status == "incomplete":
            reason = (response.get("incomplete_details") or {}).get("reason")
            return "refusal" if reason in ("content_filter", "schema_enforcement_failed") else "length"
        # A background response has not answered yet, and must not pass for an empty answer.
        return "length" if status in ("queued", "in_progress") else None

    def _output(self) -> list[Json]:
        """The last event may repeat the items without their encrypted reasoning, or not at all."""
        final = self.response.get("output") or []
        signed = {item["id"]: item for item in self.items if item.get("encrypted_content") and item.get("id")}
        return self.items if len(self.items) > len(final) else [signed.get(item.get("id"), item) for item in final]

    def reply(self) -> Reply:
        ending = self._ending()
        texts = []
        thoughts = []
        calls = []
        slots = []
        for item in self._output():
            kind = item.get("type")
            parts = item.get("content") or ()
            fields = {name: item[name] for name in ("id", "phase", "namespace") if item.get(name)}
            if kind == "message":
                texts.append(joined(part.get("text") or part.get("refusal") or "" for part in parts))
                ending = "refusal" if any(part.get("type") == "refusal" for part in parts) else ending
                slots.append({"text": len(texts[-1]), "fields": fields})
            elif kind == "function_call":
                calls.append(tool_call(item.get("name"), item.get("arguments"), item.get("call_id")))
                slots.append({"call": True, "fields": fields})
            elif kind == "reasoning":
                thoughts += [part.get("text") or "" for part in parts or item.get("summary") or ()]
                slots.append({"block": {"summary": []} | {k: v for k, v in item.items() if v and k != "status"}})
            else:
                slots.append({"block": item})  # the work of one of the server's own tools
        usage = usage_of(self.response.get("usage") or {}, "input_tokens", "output_tokens")
        return make_reply("".join(texts) or joined(self.streamed), calls, ending, usage, "\n\n".join(thoughts), slots)


@provider(name="openai_responses")
class OpenAIResponses(TypedThroughChat):
    """OpenAI's Responses API, by OPENAI_API_KEY and OPENAI_BASE_URL, or another server's at `api_base`."""

    vendor = OPENAI
    path = "responses"
    history_field = "input"
    reader = ResponsesReader
    optional_fields = ("include", "Encrypted content is not supported")

    async def respond(self, request: Request) -> Reply:
        reply, reader = await self.post_for_reply(request)
        cap = self.output_cap(request)
        if reader.server == LLAMA_CPP and cap and reader.reached(cap):
            reply.finish_reason = "length"  # it calls every response completed
        return reply

    def fields(self, request: Request, stream: bool, schema: Json | None, refused: frozenset[str]) -> Json:
        return {
            "max_output_tokens": self.option(request, "max_tokens"),
            "store": False,
            "include": ["reasoning.encrypted_content"] if refused.isdisjoint(self.optional_fields) else None,
            "text": None if schema is None else {"format": {"type": "json_schema", **schemas.openai_format(schema)}},
        }

    def tool(self, name: str, spec: ToolSpec) -> Json:
        # Strict is on unless it is turned off, and would make every optional parameter required.
        described = {"name": name, "description": spec.description, "parameters": schemas.for_tool(spec.parameters)}
        return {"type": "function", **described, "strict": False}

    def choice(self, mode: str, name: str | None) -> Any:
        return {"type": "function", "name": name} if name else mode

    def _choice(self, request: Request) -> Any:
        return _flat(super()._choice(request))

    def items(self, messages: list[Message], ids: CallIds) -> list[Json]:
        items: list[Json] = []
        for message in without_blank_turns(messages):
            text, files = text_and_files(message)
            content = _parts(text, files) if files else text
            if message.role == "assistant":
                items += self._assistant(message, ids)
            elif message.role == "tool":
                items.append({"type": "function_call_output", "call_id": ids.of_result(message), "output": content})
            else:
                items.append({"role": message.role, "content": content})
        return items

    def _assistant(self, message: Message, ids: CallIds) -> list[Json]:
        items: list[Json] = []
        # An id ties an item to the reasoning before it: the server refuses either one without the other.
        tied = False
        for fields, value in in_reply_order(message, self.origin):
            kept = fields if tied else {name: x for name, x in fields.items() if name != "id"}
            if isinstance(value, ToolCall):
                call = {"name": portable_name(value.tool), "arguments": json_text(value.params)}
                items.append({"type": "function_call", "call_id": ids.of_call(value, message), **call, **kept})
            elif value and "id" in kept:
                content = [{"type": "output_text", "text": value, "annotations": []}]
                items.append(
                    {"type": "message", "role": "assistant", "status": "completed", "content": content, **kept}
                )
            elif value:
                items.append({"type": "message", "role": "assistant", "content": value, **kept})
            elif fields.get("type") == "reasoning":
                # Nothing is stored, so reasoning can go back only with its content. DeepSeek wants its plain text.
                tied = "encrypted_content" in fields or (self.endpoint.vendor == DEEPSEEK and "content" in fields)
                items += [fields] if tied else []
            else:
                items.append(fields)
        while items and items[-1].get("type") == "reasoning":
            items.pop()
        return items


def from_chat_fields(body: Json) -> Json:
    """Fields that a user wrote for Chat Completions, under the names that they have here."""
    fields = {name: value for name, value in body.items() if name != "stream_options"}
    for name in ("max_tokens", "max_completion_tokens"):
        if cap := fields.pop(name, None):
            fields["max_output_tokens"] = cap
    if effort := fields.pop("reasoning_effort", None):
        fields["reasoning"] = {"effort": effort}
    if verbosity := fields.pop("verbosity", None):
        fields["text"] = {"verbosity": verbosity}
    if output_format := fields.pop("response_format", None):
        fields["text"] = {**fields.get("text", {}), "format": _flat(output_format)}
    if fields.get("tools"):
        fields["tools"] = [*map(_flat, fields["tools"])]
    if fields.get("tool_choice"):
        fields["tool_choice"] = _flat(fields["tool_choice"])
    return fields


def _flat(value: Any) -> Any:
    """Chat Completions has {"type": "x", "x": {...}} where Responses has {"type": "x", ...}."""
    inner = value.get(value.get("type")) if isinstance(value, dict) else None
    return {"type": value["type"], **inner} if isinstance(inner, dict) else value


def _parts(text: str, files: list[Attachment]) -> list[Json]:
    parts: list[Json] = [{"type": "input_text", "text": text}] if text else []
    for file in files:
        if file.media_type != PDF:
            parts.append({"type": "input_image", "image_url": as_url(file), "detail": "auto"})
        elif file.url:
            parts.append({"type": "input_file", "file_url": file.url})
        else:
            parts.append({"type": "input_file", "filename": file.name or "document.pdf", "file_data": as_url(file)})
    return parts
