"""What the HTML views share. Every value reaches a page through `escape`."""

import html
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from openagents import Attachment
from openagents.display.text import as_text, visible

MAX_CHARS = 100_000
"""Characters of one value in a trace or a notebook's display."""
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def escape(value: Any) -> str:
    text = as_text(value)
    if len(text) > 80:
        text = as_text(value, indent=2)
    rest = f"\n[{len(text) - MAX_CHARS:,} more characters are not shown]" if len(text) > MAX_CHARS else ""
    return html.escape(visible(text[:MAX_CHARS]) + rest)


def badge(word: str) -> str:
    return f'<span class="oa-badge" data-word="{escape(word)}">{escape(word)}</span>' if word else ""


def header(kind: str, name: str, *badges: str, aside: str = "") -> str:
    return (
        f'<div class="oa-head"><span class="oa-dim">{escape(kind)}</span><b>{escape(name)}</b>'
        f'{"".join(map(badge, badges))}<span class="oa-dim oa-aside">{escape(aside)}</span></div>'
    )


def facts(labelled: Mapping[str, Any]) -> str:
    rows = "".join(
        f'<div class="oa-dim">{escape(label)}</div>'
        f'<div class="oa-value{"" if isinstance(value, str) else " oa-code"}">{escape(value)}</div>'
        for label, value in labelled.items()
    )
    return rows and f'<div class="oa-facts">{rows}</div>'


def images(attachments: Sequence[Attachment]) -> str:
    """Only those that the journal holds, so that opening a trace fetches nothing."""
    return "".join(
        f'<img class="oa-image" alt="{escape(item.name or "An image from the tool")}" '
        f'src="data:{item.media_type};base64,{html.escape(item.data)}">'
        for item in attachments
        if item.data and item.media_type in IMAGE_TYPES
    )


@cache
def _style() -> str:
    return " ".join(Path(__file__).with_name("style.css").read_text(encoding="utf-8").split())


def card(*parts: str) -> str:
    # The two other classes keep a notebook from typesetting "$5 and $6" as mathematics.
    return f'<style>{_style()}</style><div class="oa tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
