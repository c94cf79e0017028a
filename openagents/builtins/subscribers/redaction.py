"""Hides secrets in an event's data: under a key, in a list of headers, or in text that spells either out."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from fnmatch import fnmatchcase
from typing import Any

from pydantic_core import to_jsonable_python

REDACTED = "[redacted]"

# Searched for in a name's letters and digits alone, so that accessToken, access_token and Access-Token are one name.
SECRET_NAME = re.compile(
    r"password|passwd|passphrase|secret|credential|connectionstring"
    r"|(api|private|access|signing|encryption|subscription|account|master|license|ssh|auth)key"
    r"|(token|jwt|cookies?|authorization|(access|refresh|auth|session|bearer)tokens)(value|header)?$"
    r"|^(auth|bearer|pwd|dsn)$"
)
HEADER_NAME = re.compile(r":?[\w-]{1,64}")
# Where text gives a name a value: `"name": ` in JSON or a repr, `name=` in a URL or a shell, `Name: ` in a header.
NAMING = re.compile(
    r"""(?<!\\)(?P<quote>\\*["'])(?P<quoted>[\w .-]{1,64})(?P=quote)\s*:\s*
    | [(\[]\s*b?(?P<pair_quote>\\*["'])(?P<paired>[\w-]{1,64})(?P=pair_quote),\s*(?=b?\\*["'])
    | (?<![\w-])(?P<assigned>[\w-]{1,64})[ ]?=(?!=)[ ]?
    | (?:^[ \t<>-]{0,32}|(?<=["']))(?P<header>\w[\w-]{0,63}):[ \t]*""",
    re.VERBOSE | re.MULTILINE,
)
OPENING_QUOTE = re.compile(r"""b?(\\*["'])""")
BARE_VALUE = {"quoted": r"[^\s,}]*", "assigned": r"""[^\s&"']*""", "header": r"[^\r\n]*"}
BRACKET_OR_STRING = re.compile(r"""[\[\]{}]|"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?""", re.DOTALL)
PEM_KEY = re.compile(
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----.*?(?:-----END [A-Z ]{0,20}PRIVATE KEY-----|\Z)", re.DOTALL
)


class Redactor:
    """`globs` are more names to hide the values of, and `patterns` more text to hide."""

    def __init__(self, globs: Sequence[str], patterns: Sequence[re.Pattern[str]]) -> None:
        self._globs = [glob.lower() for glob in globs]
        self._patterns = (PEM_KEY, *patterns)

    def clean(self, value: Any) -> Any:
        """A copy of `value` as plain JSON, without its secrets."""
        if is_dataclass(value):
            value = {field.name: getattr(value, field.name) for field in fields(value) if field.repr}
        if isinstance(value, dict):
            return self._clean_mapping({str(key): item for key, item in value.items()})
        if isinstance(value, list | tuple):
            return self._clean_list(value)
        if isinstance(value, str):
            text = self._clean_text(value)
            for pattern in self._patterns:
                text = pattern.sub(REDACTED, text)
            return text
        if isinstance(value, int | float | None):
            return value
        return self.clean(to_jsonable_python(value, fallback=str))

    def _is_secret(self, name: object) -> bool:
        if not isinstance(name, str):
            return False
        name = name.lower()
        return bool(SECRET_NAME.search(re.sub("[^a-z0-9]", "", name))) or any(
            fnmatchcase(name, glob) for glob in self._globs
        )

    def _clean_mapping(self, mapping: dict[str, Any]) -> dict[str, Any]:
        hidden = {key for key in mapping if self._is_secret(key)}
        # A header or a variable as {"name": "Authorization", "value": ...}.
        if any(key.lower() in ("name", "key") and self._is_secret(item) for key, item in mapping.items()):
            hidden |= {key for key in mapping if key.lower() in ("value", "values")}
        return {key: REDACTED if key in hidden else self.clean(item) for key, item in mapping.items()}

    def _clean_list(self, items: Sequence[Any]) -> list[Any]:
        # One header as [name, value], or several as [name, value, name, value].
        is_headers = len(items) % 2 == 0 and all(isinstance(n, str) and HEADER_NAME.fullmatch(n) for n in items[::2])
        return [
            REDACTED if is_headers and index % 2 and self._is_secret(items[index - 1]) else self.clean(item)
            for index, item in enumerate(items)
        ]

    def _clean_text(self, text: str) -> str:
        if text.lstrip().startswith(("{", "[")):
            with suppress(ValueError, RecursionError):
                parsed = json.loads(text)
                cleaned = self.clean(parsed)
                return text if cleaned == parsed else json.dumps(cleaned, ensure_ascii=False)
        pieces, copied = [], 0
        for naming in NAMING.finditer(text):
            form = str(naming.lastgroup)
            if naming.start() >= copied and self._is_secret(naming[form]):
                start, stop = _value_span(text, naming.end(), form)
                if stop > start:
                    pieces += [text[copied:start], REDACTED]
                    copied = stop
        return "".join([*pieces, text[copied:]])


def _value_span(text: str, start: int, form: str) -> tuple[int, int]:
    """Where the value that begins at `start` lies, inside any quotes. One that is cut off runs to the text's end."""
    if opening := OPENING_QUOTE.match(text, start):
        closing = re.compile(rf"(?<!\\){re.escape(opening[1])}").search(text, opening.end())
        return opening.end(), closing.start() if closing else len(text)
    if text.startswith(("[", "{"), start):
        depth = 0
        for token in BRACKET_OR_STRING.finditer(text, start):
            depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
            if depth == 0:
                return start, token.end()
        return start, len(text)
    bare = re.compile(BARE_VALUE[form]).match(text, start)
    return start, bare.end() if bare else start
