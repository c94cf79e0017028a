"""Chat Completions, which OpenAI defined and most other servers speak."""

import re
from typing import Any

from openagents import Attachment, Message, Request, ToolSpec
from openagents.builtins.providers import schemas
from openagents.builtins.providers.chat_reply import ChatReader
from openagents.builtins.providers.history import (
    PDF,
    CallIds,
    as_url,
    portable_name,
    text_and_files,
    without_blank_turns,
)
from openagents.builtins.providers.transport import json_text
from openagents.builtins.providers.vendors import AZURE, DEEPSEEK, GEMINI, MISTRAL, OPENAI
from openagents.builtins.providers.wire import Json, WireProvider

REASONING_MODEL = re.compile(r"o\d|gpt-[5-9]")
# Gemini refuses an unsigned call, and takes this in place of a signature for a call that it did not make.
UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class ChatCompletions(WireProvider):
    path = "chat/completions"
    reader = ChatReader
    optional_fields = ("stream_options", "include_usage", "max_completion_tokens", "cache_control")

    def fields(self, request: Request, stream: bool, schema: Json | None, refused: frozenset[str]) -> Json:
        fields: Json = {"cache_control": self.routers_cache_mark(refused)}
        vendor = self.endpoint.vendor
        if max_tokens := self.option(request, "max_tokens"):
            # OpenAI wants the newer name, which other servers refuse or ignore. A refusal means the other one.
            newer = vendor in (OPENAI, AZURE) or bool(REASONING_MODEL.match(self.model))
            newer ^= "max_completion_tokens" in refused
            fields["max_completion_tokens" if newer else "max_tokens"] = max_tokens
        if stream and vendor != MISTRAL and refused.isdisjoint(("stream_options", "include_usage")):
            fields["stream_options"] = {"include_usage": True}
        if schema is not None:
            schema = schemas.with_text_enums(schema) if vendor == GEMINI else schema
            fields["response_format"] = {"type": "json_schema", "json_schema": schemas.openai_format(schema)}
        return fields

    def tool(self, name: str, spec: ToolSpec) -> Json:
        if self.endpoint.vendor == GEMINI:
            parameters = schemas.for_tool(schemas.with_text_enums(spec.parameters), without=("additionalProperties",))
        else:
            parameters = schemas.for_tool(spec.parameters)
        return {
            "type": "function",
            "function": {"name": name, "description": spec.description, "parameters": parameters},
        }

    def choice(self, mode: str, name: str | None) -> Any:
        return {"type": "function", "function": {"name": name}} if name else mode

    def items(self, messages: list[Message], ids: CallIds) -> list[Json]:
        items: list[Json] = []
        from_tools: list[Json] = []
        messages = without_blank_turns(messages)
        for index, message in enumerate(messages):
            if message.role == "assistant":
                items.append(self._assistant(message, ids))
                continue
            text, files = text_and_files(message)
            if message.role == "tool":
                call_id = ids.of_result(message)
                items.append(
                    {"role": "tool", "tool_call_id": call_id, "content": text or ("Attached below." if files else "")}
                )
                if files:
                    from_tools += _parts(f"The result of call {call_id}:", files)
                # A tool message holds only text, and nothing may come between the results of one reply.
                if from_tools and (index + 1 == len(messages) or messages[index + 1].role not in ("tool", "user")):
                    self._add_user(items, from_tools)
                    from_tools = []
            elif message.role == "user":
                self._add_user(items, from_tools + _parts(text, files) if files or from_tools else text)
                from_tools = []
            else:
                items.append({"role": "system", "content": text})
        return items

    def _add_user(self, items: list[Json], content: str | list[Json]) -> None:
        if self.endpoint.vendor == MISTRAL and items and items[-1]["role"] == "tool":
            items.append({"role": "assistant", "content": "Noted."})  # it refuses a user straight after a tool
        items.append({"role": "user", "content": content})

    def _assistant(self, message: Message, ids: CallIds) -> Json:
        item: Json = {"role": "assistant", "content": message.text or None}
        native = message.native if message.origin == self.origin and isinstance(message.native, dict) else {}
        if (field := native.get("reasoning_field")) == "content":
            thinking = {"type": "thinking", "thinking": [{"type": "text", "text": message.reasoning}]}
            item["content"] = [thinking, *_parts(message.text, [])]
        elif field:
            item[field] = message.reasoning
        item |= native.get("fields", {})
        if not message.tool_calls:
            return item
        item["tool_calls"] = calls = [
            {
                "id": ids.of_call(call, message),
                "type": "function",
                "function": {"name": portable_name(call.tool), "arguments": json_text(call.params)},
            }
            for call in message.tool_calls
        ]
        for call, extra in zip(calls, native.get("call_extras", ()), strict=False):
            if extra:
                call["extra_content"] = extra
        if signature := item.get("extra_content") or (self.endpoint.vendor == GEMINI and UNSIGNED):
            calls[0].setdefault("extra_content", signature)
        if self.endpoint.vendor == DEEPSEEK:
            item.setdefault("reasoning_content", "")  # it refuses a call without, whoever made it
        return item


def _parts(text: str, files: list[Attachment]) -> list[Json]:
    parts: list[Json] = [{"type": "text", "text": text}] if text else []
    for file in files:
        if file.media_type == PDF:
            parts.append({"type": "file", "file": {"filename": file.name or "document.pdf", "file_data": as_url(file)}})
        else:
            parts.append({"type": "image_url", "image_url": {"url": as_url(file)}})
    return parts
