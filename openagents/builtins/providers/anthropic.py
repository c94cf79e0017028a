"""Anthropic's Messages API, and the servers that copy it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any
from urllib.parse import quote

from openagents import Attachment, Message, Reply, Request, ToolCall, ToolSpec, provider
from openagents.builtins.providers import schemas, sources
from openagents.builtins.providers.anthropic_reply import PAUSES, MessagesReader
from openagents.builtins.providers.charges import count
from openagents.builtins.providers.history import PDF, CallIds, in_reply_order, portable_name, text_and_files
from openagents.builtins.providers.llama_cpp import TypedThroughChat
from openagents.builtins.providers.transport import parse_base, path_of
from openagents.builtins.providers.vendors import ANTHROPIC, VERTEX
from openagents.builtins.providers.wire import CONTINUE, Destination, Json, unbracketed

ANSWER_TOKENS = 8192
MAX_UNSTREAMED_TOKENS = 21_000
"""The `max_tokens` above which `anthropic` streams even with no listener."""
MAX_PAUSES = 16
"""Times that Anthropic's `pause_turn` is continued in one ask. The reply then counts as cut."""
ON_VERTEX = re.compile(r"(.*/projects/[^/]+/locations/[^/]+)(/publishers/anthropic.*)?")
THINKING = ("thinking", "redacted_thinking")


@provider(name="anthropic")
class Anthropic(TypedThroughChat):
    """Anthropic's Messages API, by ANTHROPIC_API_KEY and ANTHROPIC_BASE_URL, or another server's at `api_base`.

    `max_tokens` is by default 8,192 plus any thinking budget. Thinking counts towards it, so raise it for hard tasks.
    Claude 5.5 refuses `temperature`, `budget_tokens` and a forced `tool_choice`. The prompt is marked for caching,
    unless `body` has a `cache_control` of its own, or null.

    For Vertex AI, `api_base` is https://aiplatform.googleapis.com/v1/projects/PROJECT/locations/global, or the same
    for a region, and the key is an access token.
    """

    vendor = ANTHROPIC
    key_header = "x-api-key"
    # The later version has no temperature, and compatible servers know only this one.
    fixed_headers = {"anthropic-version": "2023-06-01"}  # noqa: RUF012
    path = "v1/messages"
    reader = MessagesReader
    optional_fields = ("cache_control",)

    def base(self, api_base: str | None, env: Mapping[str, str]) -> str:
        url = parse_base(super().base(api_base, env))
        return str(url.copy_with(path=path_of(url).removesuffix("/v1") or "/"))

    def place(self, base: str) -> Destination:
        url = parse_base(base)
        if location := ON_VERTEX.fullmatch(path_of(url)):
            return Destination(str(url.copy_with(path=location[1])), "publishers/anthropic/models", VERTEX, None)
        return super().place(base)

    def path_ending(self, request: Request) -> str:
        """Vertex has the model in its URL, and another URL for streams."""
        if self.endpoint.vendor != VERTEX:
            return ""
        method = "streamRawPredict" if self.setting(request, "stream", self._is_streamed(request)) else "rawPredict"
        return f"/{quote(self.model, safe='@')}:{method}"

    def _is_streamed(self, request: Request) -> bool:
        # Networks drop a connection that is silent for as long as a long reply takes.
        is_long = self.stream is None and self.output_cap(request) > MAX_UNSTREAMED_TOKENS
        return is_long or super()._is_streamed(request)

    async def respond(self, request: Request) -> Reply:
        """The server may pause a turn in which its own tools work: the parts make one reply."""
        if self._cannot_think(request):
            body = {**(request.options.get("body") or {}), "thinking": None}
            request = replace(request, options={**request.options, "body": body})
        whole: Reply | None = None
        for _ in range(MAX_PAUSES + 1):
            so_far = request if whole is None else replace(request, messages=[*request.messages, whole.as_message()])
            reply, reader = await self.post_for_reply(so_far)
            if whole is not None:
                reply.usage = reply.usage + whole.usage
                reply.citations = [*whole.citations, *sources.shifted(reply.citations, len(whole.text))] or ()
                reply.text = whole.text + reply.text
                reply.reasoning = whole.reasoning + reply.reasoning
                reply.native = [*(whole.native or ()), *(reply.native or ())] if reply.complete else None
            if not isinstance(reader, MessagesReader) or reader.stop_reason not in PAUSES or reply.tool_calls:
                return reply
            whole = reply
        return replace(reply, finish_reason="length", native=None)

    def _cannot_think(self, request: Request) -> bool:
        """With a thinking budget, a tool loop is refused unless its thinking comes back. It may have been lost."""
        thinking = self.setting(request, "thinking")
        if not isinstance(thinking, dict) or thinking.get("type") != "enabled":
            return False
        loop = [*takewhile(lambda message: message.tool_calls, _replies_latest_first(request))]
        blocks = (block for message in loop for block, _ in in_reply_order(message, self.origin))
        return bool(loop) and not any(block.get("type") in THINKING for block in blocks)

    def _container(self, request: Request) -> str | Json | None:
        """Where the server's code was running when it paused or called a tool. It expires, so new turns go without."""
        last = next(_replies_latest_first(request), None)
        if request.messages[-1].role == "user" or last is None or last.origin != self.origin:
            return None
        ids = [slot["container"] for slot in last.native or () if "container" in slot]
        if ids and isinstance(self.setting(request, "container"), dict):
            return {"id": ids[-1]}  # to be merged with the user's, which lists skills
        return ids[-1] if ids else None

    def output_cap(self, request: Request) -> int:
        default = ANSWER_TOKENS + count(self.setting(request, "thinking"), "budget_tokens")
        return super().output_cap(request) or default

    def _cache_mark(self, request: Request, refused: frozenset[str]) -> Json:
        """A `cache_control` in `body`, null included, takes the place of these marks."""
        marking = "cache_control" not in refused and self.setting(request, "cache_control", ...) is ...
        return {"cache_control": {"type": "ephemeral"}} if marking else {}

    def fields(self, request: Request, stream: bool, schema: Json | None, refused: frozenset[str]) -> Json:
        max_tokens = self.output_cap(request)
        fields: Json = {"max_tokens": max_tokens, "container": self._container(request)}
        if self.endpoint.vendor == VERTEX:
            fields |= {"model": None, "anthropic_version": "vertex-2023-10-16"}
        if (system := "\n\n".join(message.text for message in _system(request.messages))).strip():
            fields["system"] = [{"type": "text", "text": system, **self._cache_mark(request, refused)}]
        if strict := schema and schemas.strict_form(schema, all_required=False, keep_bounds=False):
            fields["output_config"] = {"format": {"type": "json_schema", "schema": strict}}
        if not request.tools and not self.setting(request, "tools"):
            # Calls in the history are refused unless tools are declared.
            used = {portable_name(call.tool) for message in request.messages for call in message.tool_calls}
            fields["tools"] = [{"name": name, "input_schema": schemas.for_tool({})} for name in sorted(used)]
            fields["tool_choice"] = {"type": "none"} if used else None
        return fields

    def tool(self, name: str, spec: ToolSpec) -> Json:
        return {"name": name, "description": spec.description, "input_schema": schemas.for_tool(spec.parameters)}

    def choice(self, mode: str, name: str | None) -> Any:
        if name:
            return {"type": "tool", "name": name}
        return {"type": "any" if mode == "required" else mode}

    def history(self, request: Request, refused: frozenset[str]) -> bytes:
        def encode(messages: list[Message], used_ids: set[str], is_last: bool) -> bytes:
            items = self.write(messages, used_ids)
            if is_last and items[-1]["role"] == "user":
                items[-1]["content"][-1] |= self._cache_mark(request, refused)
            return unbracketed(items)

        messages = request.messages[len(_system(request.messages)) :]
        if messages[0].role == "assistant":
            messages.insert(0, CONTINUE)
        return self.history_cache.json(messages, request.series, encode)

    def items(self, messages: list[Message], ids: CallIds) -> list[Json]:
        items: list[Json] = []
        for message in messages:
            role = "assistant" if message.role == "assistant" else "user"
            if role == "assistant":
                blocks = self._assistant(message, ids)
            elif message.role == "tool":
                result = {"type": "tool_result", "tool_use_id": ids.of_result(message), "content": _content(message)}
                if not message.attachments:
                    result["content"] = result["content"][0]["text"]  # type: ignore[index]
                blocks = [result | {"is_error": True} if message.is_error else result]
            else:
                blocks = _content(message)
            if items and items[-1]["role"] == role:
                items[-1]["content"] += blocks
            elif blocks:
                items.append({"role": role, "content": blocks})
        return items

    def _assistant(self, message: Message, ids: CallIds) -> list[Json]:
        blocks: list[Json] = []
        for block, value in in_reply_order(message, self.origin):
            if isinstance(value, ToolCall):
                call_id = ids.of_call(value, message)
                name = portable_name(value.tool)
                block = {"type": "tool_use", "id": call_id, "name": name, "input": value.params, **block}
            blocks.append({"type": "text", "text": value, **block} if isinstance(value, str) else block)
        while blocks and blocks[-1]["type"] in THINKING:
            blocks.pop()  # a message may not end with one
        return blocks


def _replies_latest_first(request: Request) -> Iterator[Message]:
    return (message for message in reversed(request.messages) if message.role == "assistant")


def _system(messages: list[Message]) -> list[Message]:
    return [*takewhile(lambda message: message.role == "system", messages)]


def _content(message: Message) -> list[Json]:
    text, files = text_and_files(message)
    blocks = [*map(_file, files)]
    if text.strip() or not blocks:
        blocks.append({"type": "text", "text": text if text.strip() else "(empty)"})  # a blank block is refused
    return blocks


def _file(file: Attachment) -> Json:
    inline = {"type": "base64", "media_type": file.media_type, "data": file.data}
    source = {"type": "url", "url": file.url} if file.url else inline
    return {"type": "document" if file.media_type == PDF else "image", "source": source}
