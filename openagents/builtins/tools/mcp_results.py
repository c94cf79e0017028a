"""An MCP result, as the result of a tool."""

import json
from typing import Any

from mcp import types

from openagents import Attachment, ToolError


def tool_result(result: types.CallToolResult) -> Any:
    """Text, structured content or both, followed by any attachments."""
    parts = [_part(block) for block in result.content]
    attachments = [part for part in parts if isinstance(part, Attachment)]
    values = _without_repeats([part for part in parts if isinstance(part, str)], result)
    if result.is_error:
        raise ToolError("\n".join(v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values))
    values += attachments
    return values[0] if len(values) == 1 else values or ""


def _without_repeats(texts: list[str], result: types.CallToolResult) -> list[Any]:
    """Servers repeat structured content as text, and text as structured content."""
    data = result.structured_content
    if data is not None and result.content and _only_wraps(data, texts, result.content):
        data = None
    if data is not None:
        texts = [] if _parsed("\n".join(texts)) == data else [text for text in texts if _parsed(text) != data]
    return [value for value in ("\n".join(texts) or None, data) if value is not None]


def _only_wraps(data: Any, texts: list[str], blocks: list[types.ContentBlock]) -> bool:
    """The official SDKs and servers repeat the content under one of these keys: whole, or a list's item a block."""
    if not (isinstance(data, dict) and data.keys() in ({"result"}, {"content"})):
        return False
    [inner] = data.values()
    said = {_canonical(form) for text in (*texts, "\n".join(texts)) for form in (text, _parsed(text))}
    said |= {_canonical(block.model_dump(mode="json", by_alias=True, exclude_none=True)) for block in blocks}
    items = inner if isinstance(inner, list) and inner else [inner]
    return _canonical(inner) in said or (len(items) <= len(blocks) and said.issuperset(map(_canonical, items)))


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _part(block: types.ContentBlock) -> str | Attachment:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return f"[Link to {block.name}: {block.uri}] {block.description or ''}".rstrip()
    if not isinstance(block, types.EmbeddedResource):
        return Attachment(block.mime_type, block.data)
    if isinstance(block.resource, types.TextResourceContents):
        return block.resource.text
    return Attachment(block.resource.mime_type or "application/octet-stream", block.resource.blob)
