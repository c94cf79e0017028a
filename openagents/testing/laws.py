"""The laws of a pattern by name, and the checks that memories and tools share with it."""

import json
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from openagents import (
    Message,
    ToolCall,
)
from openagents.errors import describe
from openagents.testing.search import Broken, brief

ENDS = "the run ends within its limits"
ACTIONS = "every action is valid"
ERRORS = "only documented errors escape"
REQUESTS = "every request is well formed"
RESUMES = "a crashed and resumed run equals an uninterrupted one"
REPEATS = "nothing is repeated"
SESSIONS = "sessions do not leak into each other"
FORGETS = "what is dropped is forgotten"
CANCELS = "cancellation is not swallowed"
ANSWERS = "a pattern given a cooperative model reaches an answer"


def hold(invariant: Callable[..., object], *subject: Any) -> None:
    law = f"your invariant {getattr(invariant, '__name__', invariant)}"
    try:
        verdict = invariant(*subject)
    except Exception as error:
        raise Broken(law, f"{describe(error)}{place_of(error)}", error) from None
    if verdict is False:
        raise Broken(law, "It returned False.")


def hint_at_deps(broken: Broken, deps: Any) -> None:
    """Python's words for a use of None, or the line that raised, may show that the plugin wanted some."""
    if deps is None and ("NoneType" in broken.detail or "deps" in broken.detail):
        broken.detail += "\nThe check was given no deps, so context.deps is None. If it needs them, pass deps=."


def place_of(error: BaseException) -> str:
    """The innermost line of the traceback that is neither the standard library's nor a package's."""
    library, ours = str(Path(json.__file__).parents[1]), str(Path(__file__).parents[1])
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.line and not frame.filename.startswith((library, ours)) and "site-packages" not in frame.filename:
            return f"\n  {Path(frame.filename).name}, in {frame.name}: {frame.line}"
    return ""


def request_fault(messages: list[Message], *, in_order: bool, whole: bool) -> str | None:
    """What the engine would have to repair. Unless the request is `whole`, calls may still await their results."""
    waiting: dict[str, ToolCall] = {}
    for message in messages:
        if message.role == "tool":
            if waiting.pop(message.call_id, None) is None:
                return f"The tool message {brief(message.text)} answers no call before it."
        elif waiting and in_order:
            break
        waiting |= {call.id: call for call in message.tool_calls}
    if waiting and whole:
        name = next(iter(waiting.values())).tool
        return f'The call of "{name}" is not followed by its result. Run every call, or answer it with a tool message.'
    return None if any(message.role != "system" for message in messages) else "It has no messages."
