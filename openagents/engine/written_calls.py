"""Recognises a tool call that a model wrote as text."""

import json
import re
from contextlib import suppress

from openagents.messages import Reply

WRAPPING = re.compile(r"^\s*(```\w*|<\|?\w+\|?>|\[TOOL_CALLS\])|(```|</\w+>)\s*$")
NAMING_KEY = re.compile(r'"(name|tool|function)"\s*:')
CALL_KEYS = {"name", "tool", "function", "type", "id", "arguments", "parameters", "args", "input", "params"}
OPENING_CHARS = 60  # a call has named its tool by then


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
    return len(text) < OPENING_CHARS or bool(NAMING_KEY.search(opening))
