"""The laws of a pattern, and how one run is held to them."""

import json
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from openagents import (
    ConfigError,
    InvalidAction,
    LimitExceeded,
    Message,
    OpenAgentsError,
    PluginError,
    ReplayError,
    StoreError,
    ToolCall,
)
from openagents.errors import describe
from openagents.records import encode_sorted
from openagents.testing.search import Broken, brief
from openagents.testing.values import HUGE
from openagents.testing.world import MARK

if TYPE_CHECKING:
    from openagents.testing.take import Take

ENDS = "the run ends within its limits"
ACTIONS = "every action is valid"
ERRORS = "only documented errors escape"
REQUESTS = "every request is well formed"
RESUMES = "a crashed and resumed run equals an uninterrupted one"
REPEATS = "nothing is repeated"
SESSIONS = "sessions do not leak into each other"
CANCELS = "cancellation is not swallowed"
ANSWERS = "a pattern given a cooperative model reaches an answer"

USE_ONCE = "Take clocks, random numbers and I/O from context.once, and keep per-run data on the context."
HINT = "If it needs a particular reply or tool result, give check_pattern answer= or results=."


def judge(take: "Take") -> None:
    """The laws that any run keeps, whatever befalls it."""
    if take.fault:
        raise take.fault
    error = take.run.error
    if isinstance(error, InvalidAction):
        raise Broken(ACTIONS, str(error))
    if isinstance(error, ReplayError):
        raise Broken(RESUMES, f"{str(error).partition('. Restore')[0]}. {USE_ONCE}")
    if error and (isinstance(error, PluginError | ConfigError | StoreError) or not isinstance(error, OpenAgentsError)):
        cause = error.__cause__ if isinstance(error, PluginError) and error.__cause__ else error
        raise Broken(ERRORS, f"It raised {describe(cause):.300}{place_of(cause)}", cause)
    if isinstance(error, LimitExceeded) and error.limit in ("max_steps", "max_model_calls", "step_timeout_ms"):
        scenario = take.run.scenario
        if error.limit == "step_timeout_ms":
            raise Broken(ENDS, "A step waits for something that never happens.")
        # A model that never stops, or says a great deal, may give a pattern more to do than its limits allow.
        if not scenario.endless and HUGE[:20] not in repr(scenario):
            raise Broken(ENDS, f"It went on until {error.limit} stopped it, though the model had come to an answer.")


def judge_privacy(take: "Take") -> None:
    said = [message.text for request in take.run.requests for message in request.messages]
    if any(MARK in text for text in (*said, *(record.data for record in take.run.records))):
        raise Broken(SESSIONS, "It used another session's text. Keep per-run data on the context.")


def judge_answer(take: "Take") -> None:
    """For a run in which nothing went wrong."""
    error, output = take.run.error, take.run.output
    if isinstance(error, LimitExceeded) and not take.fault:
        raise Broken(ANSWERS, f"It never answers, so it breaks this too: {ENDS} ({error.limit}). {HINT}")
    judge(take)
    if error:
        raise Broken(ANSWERS, f"It raised {describe(error):.300} {HINT}", error)
    if not take.run.scenario.replies and (output is None or (output == "" and not take.world.cast.words)):
        raise Broken(ANSWERS, f"Its answer was {output!r}. {HINT}")


def hold(invariant: Callable[..., object], *subject: Any) -> None:
    law = f"your invariant {getattr(invariant, '__name__', invariant)}"
    try:
        verdict = invariant(*subject)
    except Exception as error:
        raise Broken(law, f"{describe(error)}{place_of(error)}", error) from None
    if verdict is False:
        raise Broken(law, "It returned False.")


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


@dataclass
class Attempt:
    """`asked` counts the model's requests for this call so far, and `asks` its replies of any kind."""

    tool: str
    identity: str
    asked: int
    asks: int
    started: bool = False
    denied: bool = False
    error: str | None = "unknown"


def attempts(take: "Take") -> Iterator[Attempt]:
    """Each tool call in the journal as it begins. Earlier ones are brought up to date as it is read."""
    asked: Counter[str] = Counter()
    begun: dict[str, Attempt] = {}
    asks = 0
    for kind, data in take.entries:
        if kind == "ask":
            asks += 1
            asked.update(map(_identity, data["reply"].get("tool_calls", ())))
        elif kind in ("pending", "start", "result"):
            if data["key"] not in begun:
                identity = _identity({**data["call"], "params": data.get("given", data["call"].get("params", {}))})
                begun[data["key"]] = Attempt(data["call"]["tool"], identity, asked[identity], asks)
                yield begun[data["key"]]
            attempt = begun[data["key"]]
            attempt.started |= kind == "start"
            if kind == "result":
                attempt.error, attempt.denied = data["error"], data["call"]["id"] in take.denied


def _identity(call: dict[str, Any]) -> str:
    return encode_sorted([call["tool"], call.get("params", {})])


def judge_repeats(take: "Take", untroubled: Callable[[], "Take"]) -> None:
    """A call may be made as often as the model asks for it, or as the pattern makes it when no tool fails."""
    cast, made, latest = take.world.cast, Counter[str](), dict[str, Attempt]()
    own = {*cast.words, *(attempt.tool for attempt in attempts(take) if not attempt.asked)}
    # The model may be what chose a pattern's own call again, through the text or the typed reply that it gave.
    steered = any(take.run.scenario.replies) or "" in take.run.scenario.replies or take.is_steered
    for attempt in attempts(take):
        earlier, latest[attempt.identity] = latest.get(attempt.identity), attempt
        made[attempt.identity] += 1
        if earlier is None or made[attempt.identity] <= attempt.asked or attempt.tool not in cast.tools:
            continue
        again = f'It called "{attempt.tool}" again with the same arguments'
        if attempt.tool not in own and earlier.error is None:
            raise Broken(REPEATS, f"{again}, though the model asked for that only once.")
        if earlier.error is None or (attempt.tool in own and steered and earlier.asks != attempt.asks):
            continue
        if earlier.denied or (earlier.started and not cast.tools[attempt.tool].idempotent):
            usual = sum(other.identity == attempt.identity for other in attempts(untroubled()))
            if attempt.tool not in own or made[attempt.identity] > usual:
                if earlier.denied:
                    raise Broken(REPEATS, f"{again}, after the user denied it.")
                after = "an unknown outcome" if "unknown" in earlier.error else "a failure"
                raise Broken(REPEATS, f"{again}, after {after}. The tool is not idempotent.")


def difference(first: "Take", second: "Take") -> str | None:
    """The first thing that shows the second run not to be the first."""
    for key, request in second.requests.items():
        if key in first.requests:
            # Concurrent asks that are kept join the messages as they finish, which a replay does not reproduce.
            before, after = ([encode_sorted(m) for m in r.messages] for r in (first.requests[key], request))
            if changed := Counter(after) - Counter(before):
                return f"The model was sent {brief(json.loads(next(iter(changed))).get('text', ''))}, which is new."
            if changed := Counter(before) - Counter(after):
                return f"The model was not sent {brief(json.loads(next(iter(changed))).get('text', ''))}."
    aspects = "The effects were", "It ended with", "Its state was"
    for what, one, other in zip(aspects, _summary(first), _summary(second), strict=True):
        if encode_sorted(one) != encode_sorted(other):
            return f"{what} {brief(other, 200)}, not {brief(one, 200)}."
    return None


def _summary(take: "Take") -> tuple[Any, Any, Any]:
    if take.run.error:  # which of several concurrent failures comes first is no matter
        return [], "an error", {}
    effects = {data["key"]: _effect(kind, data) for kind, data in take.entries if kind in ("ask", "result")}
    return sorted(effects.values()), take.entries[-1][1]["output"], take.run.state


def _effect(kind: str, data: dict[str, Any]) -> str:
    return "ask" if kind == "ask" else f"{data['call']['tool']}({encode_sorted(data['call'].get('params', {}))})"
