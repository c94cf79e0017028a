"""Whether a call that went wrong may have acted."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anyio

from openagents import ToolError

CAUTION = "It may have acted, so the call's outcome is unknown. Check before you repeat it."


@contextmanager
def timing_out_with(deadline: float, error: Callable[[], ToolError]) -> Iterator[None]:
    """Raise this on a cancellation at the call's deadline. The engine could only say that the outcome is unknown."""
    try:
        yield
    except anyio.get_cancelled_exc_class():
        if not -math.inf < deadline <= anyio.current_time():
            raise
        raise error() from None
