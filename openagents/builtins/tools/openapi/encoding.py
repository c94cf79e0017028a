"""A call's arguments as the path, query, headers and body of a request."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import httpx

from openagents import ToolError
from openagents.builtins.tools.openapi.operations import FORM, MULTIPART, PLACEHOLDER, Body, Inputs, Parameter, is_json

DELIMITERS = {"spaceDelimited": "%20", "pipeDelimited": "%7C"}

escaped = partial(quote, safe="", errors="replace")


class Encoded(NamedTuple):
    path: str
    query: list[str]
    headers: dict[str, str]
    content: bytes


def encode(template: str, inputs: Inputs, arguments: dict[str, Any], allow_slashes: bool) -> Encoded:
    in_path, query, headers, cookies = {}, [], {}, []
    for argument, parameter in inputs.parameters.items():
        if argument not in arguments:
            continue
        value = json.dumps(arguments[argument], separators=(",", ":")) if parameter.is_json else arguments[argument]
        if parameter.place == "path":
            in_path[parameter.name] = _in_path(parameter, value)
        elif parameter.place == "query":
            query += _pairs(parameter, value)
        elif parameter.place == "cookie":
            cookies += _pairs(parameter, value)
        else:
            headers[parameter.name] = ",".join(_items(value, parameter.explode, str))
            if not headers[parameter.name].isprintable():
                raise ToolError(f'"{argument}" is sent as a header, so it must be one line of text.')
    if cookies:
        headers["cookie"] = "; ".join(cookies)
    content = b""
    if inputs.body and "body" in arguments:
        headers["content-type"], content = _content(inputs.body, arguments["body"])
    # Some documents tell two operations on one path apart by a fragment or a fixed query.
    path, _, fixed = template.partition("#")[0].partition("?")
    segments = [_segment(each, in_path, allow_slashes) for each in path.split("/")]
    return Encoded("/".join(segments), [*filter(None, [_filled(fixed, in_path)]), *query], headers, content)


def _filled(template: str, values: dict[str, str]) -> str:
    return PLACEHOLDER.sub(lambda match: values[match[1]], template)


def _segment(template: str, values: dict[str, str], allow_slashes: bool) -> str:
    """Many servers decode %2F before they route, so escaping alone could let a value reach another operation."""
    segment = _filled(template, values)
    parts = re.split(r"[/\\]", unquote(segment))
    if segment != template and ({"", ".", ".."}.intersection(parts) or (len(parts) > 1 and not allow_slashes)):
        rule = 'have an empty, "." or ".." part' if allow_slashes else 'be empty, "." or "..", or hold a slash'
        raise ToolError(f"Refused: {template} is one segment of the path, so it cannot {rule}.")
    return segment


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():  # JSON Schema lets 7.0 pass as an integer
        value = int(value)
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def _items(value: Any, explode: bool, escape: Callable[[str], str] = escaped) -> list[str]:
    if isinstance(value, dict):
        return [escape(key) + ("=" if explode else ",") + escape(_text(item)) for key, item in value.items()]
    return [escape(_text(item)) for item in (value if isinstance(value, list) else [value])]


def _in_path(parameter: Parameter, value: Any) -> str:
    if parameter.style == "matrix":
        return "".join(f";{pair}" for pair in _pairs(parameter, value))
    items = _items(value, parameter.explode)
    return "." + ("." if parameter.explode else ",").join(items) if parameter.style == "label" else ",".join(items)


def _pairs(parameter: Parameter, value: Any) -> list[str]:
    name = escaped(parameter.name)
    if parameter.style == "deepObject":
        return [*_bracketed(parameter.name, value)]
    if not parameter.explode:
        flat = [part for pair in value.items() for part in pair] if isinstance(value, dict) else value
        return [f"{name}={DELIMITERS.get(parameter.style, ',').join(_items(flat, False))}"]
    return _items(value, True) if isinstance(value, dict) else [f"{name}={item}" for item in _items(value, True)]


def _bracketed(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _bracketed(f"{name}[{key}]", item)
    else:
        yield f"{escaped(name)}={escaped(_text(value))}"


def _content(body: Body, value: Any) -> tuple[str, bytes]:
    if is_json(body.media_type):
        return body.media_type, json.dumps(value).encode()
    if body.media_type not in (FORM, MULTIPART):
        return body.media_type, _text(value).encode(errors="replace")
    given = {name: item for name, item in (value or {}).items() if item is not None}
    if body.media_type == FORM:
        fields = ((body.fields.get(name) or Parameter(name, "query", "form", True), given[name]) for name in given)
        return FORM, "&".join(pair for field, item in fields for pair in _pairs(field, item)).encode()
    parts = [
        (name, (name if name in body.files else None, _text(part).encode(errors="replace")))
        for name, item in given.items()
        for part in (item if isinstance(item, list) else [item])
    ]
    request = httpx.Request("POST", "/", files=parts)
    return request.headers.get("content-type", FORM), request.read()
