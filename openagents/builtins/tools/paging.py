"""Long text, a page at a time, and the images that models accept."""

from typing import Annotated

from pydantic import Field

from openagents import ToolError

PAGE_CHARS = 40_000  # with its note, under the engine's default max_tool_result_chars
"""Characters that one call of `read_file`, `web_fetch` or `skills` gives. It names the `offset` to go on from."""
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")

Offset = Annotated[int, Field(ge=0, description="Characters to skip, to go on from a result that was cut.")]


def page(text: str, offset: int) -> str:
    if offset > len(text):
        raise ToolError(f"offset {offset} is past the end: there are {len(text)} characters.")
    end = offset + PAGE_CHARS
    note = f"\n[truncated: {len(text) - end} more characters. Repeat the call with offset={end}.]"
    return text[offset:end] + (note if end < len(text) else "")
