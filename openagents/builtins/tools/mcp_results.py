"""An MCP result, as the result of a tool."""

import json
from typing import Any

from mcp import types

from openagents import Attachment, ToolError


def tool_result(result: types.CallToolResult) -> Any:
    """Text, structured content or both, followed by any attachments."""
    parts = [_part(block) for block in result.content]
    text = "\n".join(part for part in parts if isinstance(part, str))
    attachments = [part for part in parts if isinstance(part, Attachment)]
    data = result.structured_content
    if result.is_error:
        raise ToolError(text or (json.dumps(data, ensure_ascii=False) if data else ""))
    values: list[Any] = [text] if text else []
    if data is not None and not (parts and _only_wraps(data, text)):
        values = [data] if _parsed(text) == data else [*values, data]
    values += attachments
    return values[0] if len(values) == 1 else values or ""


def _only_wraps(data: Any, text: str) -> bool:
    """The official SDKs and servers repeat plain content under one of these keys."""
    if not (isinstance(data, dict) and data.keys() in ({"result"}, {"content"})):
        return False
    [inner] = data.values()
    return isinstance(inner, list) or inner in (text, _parsed(text))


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
