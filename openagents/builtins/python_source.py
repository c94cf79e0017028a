"""Parses Python on any thread."""

import ast
from contextlib import suppress
from typing import Any

RETRIES = 4


def parse_python(source: str | bytes, mode: str = "exec") -> Any:
    """In CPython 3.11, two parses at once share a counter, and one fails with `SystemError`.

    A lock would not do, since formatting a traceback parses too.
    """
    for _ in range(RETRIES):
        with suppress(SystemError):
            return ast.parse(source, mode=mode)
    return ast.parse(source, mode=mode)
