"""Takes a request's secrets out of an error's words. Servers and transports quote what they were sent."""

import base64
import html
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote, quote_plus

import httpx

KEY_HEADERS = {"authorization", "api-key", "x-api-key"}
SECRET_NAME = re.compile(r"key|token|auth|secret|sig|password|cookie|code|credential", re.IGNORECASE)
MIN_CHARS = 8  # a shorter one, such as "none", may also be an ordinary word
"""Characters that a key needs to be masked in every error. A shorter one is masked only in a 401 or 403."""


class RequestSecrets:
    """Those in a request's headers and query, and in `fields` of its body."""

    def __init__(self, request: httpx.Request, fields: Mapping[str, Any]) -> None:
        named = [*request.headers.items(), *request.url.params.multi_items(), *_texts(fields)]
        found = {part for name, value in named if SECRET_NAME.search(name) for part in _parts(name, value)}
        spellings = {spelling for secret in found if len(secret) >= MIN_CHARS for spelling in _spellings(secret)}
        self._long = sorted(spellings, key=len, reverse=True)  # one may hold another
        self._keys = [part for name, value in named if name in KEY_HEADERS for part in _parts(name, value) if part]

    def are_in(self, text: str) -> bool:
        return any(secret in text for secret in self._long)

    def masked(self, text: str, is_about_the_key: bool = False) -> str:
        for secret in self._long:
            text = text.replace(secret, "***")
        for key in self._keys if is_about_the_key else ():
            text = re.sub(rf"(?<!\w){re.escape(key)}(?!\w)", "***", text)
        return text


def _texts(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Each text in a JSON value, with the name of its field."""
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _texts(item, str(key))
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, name)


def _parts(name: str, value: str) -> Iterator[str]:
    """A value without its scheme, and the secrets inside it that a server may quote alone."""
    scheme, _, secret = value.rpartition(" ")
    yield secret
    if name == "cookie":
        yield from (cookie.partition("=")[2] for cookie in value.split(";"))
    if scheme == "Basic":
        with suppress(ValueError):
            user, _, password = base64.b64decode(secret).decode().partition(":")
            yield password or user


def _spellings(secret: str) -> set[str]:
    in_json = json.dumps(secret)[1:-1]
    in_urls = quote(secret), quote(secret, safe=""), quote_plus(secret)
    return {secret, in_json, in_json.replace("/", "\\/"), html.escape(secret), *in_urls}
