"""The text of PDF and DOCX files."""

import base64
import os
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from openagents import ConfigError, ToolError
from openagents.builtins.tools.confined import confined_blocking
from openagents.toolkit import require_extra

LIBRARIES = {"pdf": "pypdf", "docx": "docx"}
MAX_SECONDS = 120
"""Seconds to read a PDF or Word file."""


class ExtractedText(NamedTuple):
    """`page_lines` has the line on which each page of a PDF starts."""

    text: str
    page_lines: list[int]


def document_format(path: str | os.PathLike[str]) -> str | None:
    suffix = os.path.splitext(path)[1][1:].lower()
    return suffix if suffix in LIBRARIES else None


def read_document(format: str, content: bytes) -> ExtractedText:
    """Raises `ToolError`, with a message that does not name the file."""
    try:
        require_extra(LIBRARIES[format], "documents")
    except ConfigError as error:
        raise ToolError(f"To read a {format.upper()} file, {error}") from None
    return _extracted(format, content)


@lru_cache(maxsize=1)  # a long document is read by many calls, each for a part of it
def _extracted(format: str, content: bytes) -> ExtractedText:
    found = confined_blocking(f"{format}_text", MAX_SECONDS, content=base64.b64encode(content).decode())
    if format == "docx":
        return ExtractedText(_cleaned(found), [])
    pages = [f"[page {number}]\n{_cleaned(text)}\n\n" for number, text in enumerate(found, 1)]
    starts = accumulate((page.count("\n") for page in pages[:-1]), initial=1)
    return ExtractedText("".join(pages).rstrip(), [*starts])


def _cleaned(text: str) -> str:
    """A PDF's fonts can map to NUL and to lone surrogates."""
    return "\n".join(text.replace("\0", "").encode(errors="replace").decode().strip().splitlines())
