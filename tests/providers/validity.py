"""Holds a request to the official SDKs' types, and to the rules that the servers add."""

import re
from collections.abc import Iterable
from functools import cache
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict


@cache
def request_type(api, stream):
    if api == "chat":
        from openai.types.chat import completion_create_params as module
    elif api == "responses":
        from openai.types.responses import response_create_params as module
    else:
        from anthropic.types import message_create_params as module
    prefix = {"chat": "Completion", "responses": "Response", "messages": "Message"}[api]
    return getattr(module, f"{prefix}CreateParams{'Streaming' if stream else 'NonStreaming'}")


@cache
def fields(kind):
    required = {
        name for name, hint in get_type_hints(kind, include_extras=True).items() if "Required[" in repr(hint)[:30]
    }
    return get_type_hints(kind), required


def fits(value, kind):
    """Stricter than pydantic, which checks an Iterable only when it is read and lets unknown keys pass."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind in (Any, object):
        return True
    if origin is Annotated:
        return fits(value, arguments[0])
    if origin in (Union, UnionType):
        return any(fits(value, option) for option in arguments)
    if origin is Literal:
        return value in arguments
    if is_typeddict(kind):
        hints, required = fields(kind)
        has_keys = isinstance(value, dict) and required <= value.keys() <= hints.keys()
        return has_keys and all(fits(item, hints[name]) for name, item in value.items())
    if origin is dict:
        return isinstance(value, dict) and all(fits(item, arguments[1]) for item in value.values())
    if origin is not None and issubclass(origin, Iterable):
        return isinstance(value, list) and all(fits(item, arguments[0]) for item in value)
    return isinstance(value, (int, float) if kind is float else kind)


def check_types(api, body):
    assert fits(body, request_type(api, bool(body.get("stream")))), body


def steps(api, body):
    """The conversation as ("user" | "assistant" | "call" | "result", id)."""
    for item in body["input" if api == "responses" else "messages"]:
        if api == "messages":
            assert item["content"]
            for block in item["content"]:
                assert block["type"] != "text" or block["text"].strip()
                kind = {"tool_use": "call", "tool_result": "result"}.get(block["type"], item["role"])
                yield kind, block.get("id") or block.get("tool_use_id")
        elif item.get("role") == "tool" or item.get("type") == "function_call_output":
            yield "result", item.get("tool_call_id") or item["call_id"]
        elif item.get("type") == "function_call":
            yield "call", item["call_id"]
        elif item.get("role") != "system":
            yield item.get("role", "assistant"), None
            yield from (("call", call["id"]) for call in item.get("tool_calls", ()))


def check_rules(api, body):
    waiting, used, kind = set(), set(), None
    for kind, call_id in steps(api, body):
        if kind == "call":
            assert re.fullmatch(r"[\w-]{1,40}", call_id, re.ASCII) and call_id not in used
            waiting.add(call_id)
            used.add(call_id)
        elif kind == "result":
            waiting.remove(call_id)
        elif kind == "user":
            assert not waiting
    assert kind in ("user", "result") and not waiting
    assert body.get("tools") or "tool_choice" not in body
    for tool in body.get("tools", ()):
        assert re.fullmatch(r"[A-Za-z_][\w-]{0,63}", tool.get("function", tool)["name"], re.ASCII)
    if api == "messages":
        roles = [item["role"] for item in body["messages"]]
        assert roles == ["user", "assistant"] * (len(roles) // 2) + ["user"]
        assert body.get("tools") or not used
        assert str(body).count("'cache_control'") <= 4
