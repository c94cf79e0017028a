"""The exception tree. Whatever a run raises is an `OpenAgentsError`."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any, Literal

from openagents.messages import StandingCalls, ToolCall, Usage, UserQuestion

Outcome = Literal["succeeded", "failed", "denied", "withheld", "unknown", "expired"]


class OpenAgentsError(Exception):
    """The root of the tree. If it ended a run, `usage` is what that run had spent.

    If its message quotes another exception, which may hold a key, `summary` is the message without that quote.
    """

    usage: Usage | None = None
    summary: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses have constructors of their own, which pickle and copy would call wrongly.
        return Exception.__new__, (type(self), *self.args), self.__dict__


class ConfigError(OpenAgentsError):
    """A config, a plugin's signature or a call's arguments cannot work. `problems` lists every fault."""

    def __init__(self, *problems: str) -> None:
        self.problems = list(problems)
        listing = "".join(f"\n- {problem}" for problem in problems)
        super().__init__(problems[0] if len(problems) == 1 else f"{len(problems)} problems:{listing}")


class PluginError(OpenAgentsError):
    """A pattern, memory or hook raised; its exception is the `__cause__`."""


class InvalidAction(OpenAgentsError):
    """A pattern gave the engine something that is not an action."""


class ToolError(OpenAgentsError):
    """A tool call failed. Raised in a tool, its message goes to the model as written.

    With no `outcome`, it is "unknown" if the exception being handled means "sent and not answered", and else "failed".

    That means `TimeoutError` or a lost connection, also as a cause. From httpx, it means a read or write error, or a
    5xx status, unless the method was GET, HEAD or OPTIONS. A refused connection, 501, 505, and 503 with `Retry-After`
    are plain failures.
    """

    outcome: Outcome = "failed"
    call_id = ""  # that of the call which failed, if `context.call_tool` raised it

    def __init__(self, *args: object, outcome: Outcome | None = None) -> None:
        super().__init__(*args)
        if outcome:
            self.outcome = outcome


class EventTimeout(ToolError, TimeoutError):
    """`wait_for` got no event in time. Unlike other timeouts, it leaves no call in doubt."""


class Retry(ToolError):
    """Raised by `after_model`, to send the reply back to the model with this text. So may an output type's validator.

    In a tool or the hooks of a call, it is a `ToolError`. Anywhere else it is a `PluginError`.
    """


class Refused(OpenAgentsError):
    """Raised by a hook, to stop a tool call or a run."""


class ProviderError(OpenAgentsError):
    """A model could not be asked. These attributes decide on a retry, a repair or a fallback.

    Attributes:
        status: The HTTP status. It is 200 for an error inside a reply, and None if there was no response.
        retryable: Another attempt may work, as after 408, 409, 429, a 5xx or a lost connection.
        retry_after: The seconds that the server asks to be given first.
        context_overflow: The request was refused for its size.
        token_limit: The limit that the server stated: its window, or with `per_minute` a rate limit.
        refused: What in the request the server would not take, the likeliest first: "attachments",
            "too many attachments", "reasoning", a fix of form, or "content" if it may be anything.
    """

    # An error that an earlier release stored has none of these.
    token_limit: int | None = None
    per_minute = False
    refused: Sequence[str] = ()

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        retryable: bool = False,
        retry_after: float | None = None,
        context_overflow: bool = False,
        token_limit: int | None = None,
        per_minute: bool = False,
        refused: Sequence[str] = (),
    ) -> None:
        super().__init__(message)
        self.status = status
        self.retryable = retryable
        self.retry_after = retry_after
        self.context_overflow = context_overflow
        self.token_limit = token_limit
        self.per_minute = per_minute
        self.refused = (refused,) if isinstance(refused, str) else tuple(refused)

    @property
    def is_refusal(self) -> bool:
        """Whether the fault may lie in what the request holds."""
        is_bad_request = self.status in (400, 413, 415, 422) and not self.retryable
        return is_bad_request or self.context_overflow or bool(self.refused)


class OutputError(OpenAgentsError):
    """The answer was refused, cut short or not of the output type. `text` is what there was."""

    def __init__(self, message: str, *, text: str = "", finish_reason: str = "stop") -> None:
        super().__init__(message)
        self.text = text
        self.finish_reason = finish_reason


class LimitExceeded(OpenAgentsError):
    """The setting named by `limit` was passed. `usage` is the run's so far, if it had started.

    One that `is_shared` counts what other runs use too, as a budget does. A server answers it with 429, a background
    call that meets it can be resumed, and a message that it turns away stays out of the history. `resets_at` is when
    it allows requests again, in Unix seconds, or None if it never will by itself.
    """

    # An error that an earlier release stored has neither.
    is_shared: bool = False
    resets_at: float | None = None

    def __init__(
        self,
        message: str,
        *,
        limit: str,
        usage: Usage | None = None,
        is_shared: bool = False,
        resets_at: float | None = None,
    ) -> None:
        super().__init__(message)
        self.is_shared = is_shared
        self.resets_at = resets_at
        self.limit = limit
        self.usage = usage


class ApprovalRequired(OpenAgentsError):
    """The run is paused until `calls` are decided."""

    def __init__(self, session_id: str, run_id: str, calls: Sequence[ToolCall]) -> None:
        sentences = [
            f"Session {session_id!r} is paused for approval of {list_calls(calls)}.",
            *dict.fromkeys(call.reason for call in calls if call.reason),
            "Continue with resume(session_id=..., decisions={call_id: True or False}).",
        ]
        if any(call.external for call in calls):
            sentences.append('An external call takes {"result": ...} in place of True.')
        super().__init__(" ".join(sentences))
        self.session_id = session_id
        self.run_id = run_id
        self.calls = list(calls)


class SessionError(OpenAgentsError):
    """The request does not fit the session: a conflicting decision, a reused run id, nothing to resume."""


class NoSuchSession(SessionError):
    """The session does not exist, or is another caller's."""

    def __init__(self, session_id: str | None) -> None:
        super().__init__(f"There is no session {session_id!r}. Check the id and the store.")


class NotAllowed(SessionError):
    """A user asked for what only an operator may do. Nothing was changed."""


class SessionPaused(SessionError):
    """A new message was refused, and not stored, because `calls` await a decision. With none, the run is waiting.

    `wakes_at` and `waits_for` are as in `SessionInfo`.
    """

    def __init__(
        self, session_id: str, calls: Sequence[ToolCall], wakes_at: float | None = None, waits_for: Sequence[str] = ()
    ) -> None:
        why = "its run waits for a time or an event. Send it afterwards"
        if calls:
            why = f"{list_calls(calls)} awaits approval. Decide with resume()"
        super().__init__(f"Session {session_id!r} takes no new message while {why}, or close the run with abandon().")
        self.session_id = session_id
        self.calls = list(calls)
        self.wakes_at = wakes_at
        self.waits_for = list(waits_for)


class RunClosed(SessionError):
    """The run was closed before it finished.

    `calls` are those of its tool calls that finished and have not been undone. If closing it undid it, they are all
    that may still stand.
    """

    def __init__(
        self, run_id: str, calls: Sequence[ToolCall], unknown: Sequence[ToolCall] = (), *, was_undone: bool = False
    ) -> None:
        self.run_id = run_id
        self.calls = calls if isinstance(calls, StandingCalls) else StandingCalls(calls)
        sentences = [f"Run {run_id!r} was closed before it finished; start a new run."]
        if was_undone:
            sentences.append(f"Undone: {list_calls(self.calls.undone) or 'none'}.")
            sentences.append(f"Still standing: {list_calls(calls) or 'none'}.")
        else:
            sentences.append(f"Its finished tool calls: {list_calls(calls) or 'none'}.")
        if unknown:
            sentences.append(f"Check these first, since their outcome is unknown: {list_calls(unknown)}.")
        super().__init__(" ".join(sentences))


class ReplayError(OpenAgentsError):
    """A resumed run left its recorded path. Nothing new was done, and it stays resumable.

    Its message ends in `advice`. `gave_answer` says that the pattern answered where the journal goes on.
    """

    advice = ""
    gave_answer = False

    def __init__(self, fault: str, advice: str = "") -> None:
        super().__init__(f"{fault} {advice}" if advice else fault)
        self.advice = advice


class StoreError(OpenAgentsError):
    """The session could not be read or written."""


class LeaseLost(StoreError):
    """Another owner took the session, so this one wrote nothing."""


class RuntimeClosed(OpenAgentsError):
    """The runtime was closed before the run could start or finish."""


class Pause(BaseException):
    """Unwinds a run that waits or awaits a decision. It is no `Exception`, so that no pattern catches it."""


class InputRequired(Pause):
    """Raised by a tool or a toolset, to pause the run until the user has decided these questions.

    It is then run again from its start, and finds them in `context.answered`. If it `may_have_acted`, its call is in
    doubt meanwhile, and each question's `reason` must say what an answer repeats.
    """

    def __init__(self, first: UserQuestion, *more: UserQuestion, may_have_acted: bool = False) -> None:
        super().__init__()
        self.questions = [first, *more]
        self.may_have_acted = may_have_acted


class HandedOff(BaseException):
    """Unwinds a pattern whose agent has handed the run to another."""


def misplaced_retry(place: str) -> PluginError:
    return PluginError(
        f"Retry was raised in {place}, from where nothing can go back to the model. "
        "Raise it in an after_model hook, which has a typed answer as reply.output. To end the run, raise Refused."
    )


def list_calls(calls: Sequence[ToolCall]) -> str:
    return ", ".join(f"{call.tool} (id {call.id})" for call in calls)


def suggest(word: object, valid: Iterable[str]) -> str:
    """A sentence with the nearest valid spelling, or else with the choices."""
    choices = sorted(valid)
    if nearest := get_close_matches(str(word)[:100], choices, 1) or get_close_matches(
        str(word)[:100].lower(), choices, 1
    ):
        return f'Did you mean "{nearest[0]}"?'
    if len(choices) > 128:  # a model would be sent the list in every later request
        return f"There are {len(choices):,} others."
    return f"Choose from: {', '.join(choices)}." if choices else "There are none to choose from."


def sole(error: BaseException) -> BaseException:
    """The exception that matters in a group: a failure comes before a pause or an interrupt."""
    if not isinstance(error, BaseExceptionGroup):
        return error
    leaves = [sole(inner) for inner in error.exceptions]
    return min(leaves, key=lambda leaf: (not isinstance(leaf, Exception), not isinstance(leaf, Pause | HandedOff)))


def public_text(error: BaseException) -> str:
    """What a model, a client, an event or the journal may be told of an exception."""
    error = sole(error)
    if isinstance(error, OpenAgentsError):
        return error.summary or str(error)
    return type(error).__name__


def describe(error: BaseException) -> str:
    """An exception's type and its whole message, for a log."""
    error = sole(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")
