"""Whether a call that went wrong may have acted."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import anyio

from openagents import ToolError

SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
CAUTION = "It may have acted, so the call's outcome is unknown. Check before you repeat it."


def is_turned_away(status: int, headers: Mapping[str, str]) -> bool:
    """Whether an HTTP status says that the request was not carried out.

    Most server errors do not: a server can fail after it has acted, and a gateway can give up on one that still does.
    """
    if status == 503:
        return "retry-after" in headers
    return 400 <= status < 500 or status in (501, 505)


@contextmanager
def timing_out_with(deadline: float, error: Callable[[], ToolError]) -> Iterator[None]:
    """Raise this on a cancellation at the call's deadline. The engine could only say that the outcome is unknown."""
    try:
        yield
    except anyio.get_cancelled_exc_class():
        if not -math.inf < deadline <= anyio.current_time():
            raise
        raise error() from None
