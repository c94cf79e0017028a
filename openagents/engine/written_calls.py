"""Recognises a tool call that a model wrote as text."""

import json
import re
from contextlib import suppress
from typing import Any

from openagents.messages import Reply

WRAPPING = re.compile(r"^\s*(```\w*|<\|?\w+\|?>|\[TOOL_CALLS\])|(```|</\w+>)\s*$")
NAMING_KEY = re.compile(r'"(name|tool|function)"\s*:')
CALL_KEYS = {"name", "tool", "function", "type", "id", "arguments", "parameters", "args", "input", "params"}
OPENING_CHARS = 60  # a call has named its tool by then
SCANNED_CHARS = 2000  # they are read again for each piece that arrives
NEXT_KEY = re.compile(r'\s*,?\s*"([^"\\]*)"\s*:\s*')
_decode = json.JSONDecoder().raw_decode


def written_call(reply: Reply, offered: list[str]) -> str | None:
    """The offered tool that the reply calls, if the whole of it is a call written as text."""
    if offered and reply.complete and not reply.tool_calls and NAMING_KEY.search(reply.text[: 2 * OPENING_CHARS]):
        with suppress(ValueError, RecursionError, LookupError, AttributeError):
            value = json.loads(WRAPPING.sub("", reply.text))
            written = value[0] if isinstance(value, list) else value
            if isinstance(written.get("function"), dict):
                written = written["function"]
            name = written.get("name") or written.get("tool") or written.get("function")
            if name in offered and written.keys() <= CALL_KEYS:
                return str(name)
    return None


def may_become_call(text: str, offered: list[str]) -> bool:
    """Whether a reply that begins with this text may turn out to be a written call."""
    opening = text[: 2 * OPENING_CHARS].lstrip()
    if opening[:1] not in "{[<`":
        return False
    if not NAMING_KEY.search(opening):
        return len(text) < OPENING_CHARS
    fields = _fields_so_far(text[:SCANNED_CHARS])
    if isinstance(fields.get("function"), dict):
        return True
    if fields.get("name") and fields["name"] not in offered:
        return False
    is_named = fields.get("name") or fields.get("tool") or fields.get("function")
    return not is_named or fields.keys() <= CALL_KEYS


def _fields_so_far(text: str) -> dict[str, Any]:
    """Those of the first JSON object in the text. One whose value is unfinished is None."""
    fields: dict[str, Any] = {}
    position = text.find("{") + 1
    with suppress(ValueError, RecursionError):
        while key := NEXT_KEY.match(text, position):
            fields[key[1]] = None
            fields[key[1]], position = _decode(text, key.end())
    return fields
