"""Random values. A result is journaled, so a resumed run sees the same one."""

import secrets
from uuid import uuid4

from openagents import ToolError, tool


@tool(idempotent=True, read_only=True)
def uuid() -> str:
    """Make a new random UUID (version 4), to use as a unique id."""
    return str(uuid4())


@tool(idempotent=True, read_only=True)
def random_int(low: int, high: int) -> int:
    """Pick a whole number at random, each as likely as the others.

    Args:
        low: The smallest possible result.
        high: The largest possible result.
    """
    if low > high:
        raise ToolError(f"low ({low}) is above high ({high}). Swap them.")
    return low + secrets.randbelow(high - low + 1)
