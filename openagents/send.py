"""What an `around_model` hook is given."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from openagents.config.models import LLMConfig
from openagents.errors import ProviderError
from openagents.journal.shared import SharedState
from openagents.messages import Message, Reply, Request, ToolSpec, Usage


class NamedTurn(NamedTuple):
    """A turn of a request. Its `name` is the same in every request that has it.

    Attributes:
        number: Its index in `context.history`, if it is a stored turn.
        is_closed: Whether it is a stored turn that never finished.
    """

    name: str
    messages: list[Message]
    number: int | None = None
    is_closed: bool = False


class RequestParts(NamedTuple):
    """A request, taken apart by `Send.split`.

    Attributes:
        system: The text of its system message.
        turns: Its other messages. The last turn is the one being answered.
        tools: Its tools as the model is offered them, which for `code_act` are one.
        corrections: How many of the last messages follow the prompt, as those about an invalid answer do.
        unread: How many of the session's turns are missing from it, because of `Send.keep_only`.
        is_apart: Whether its messages are not the conversation's: an ask or a hook brought its own.
        must_be_whole: Whether its ask is `of_history`, and so must fail sooner than lose a message.
    """

    system: str
    turns: list[NamedTurn]
    tools: Sequence[ToolSpec]
    corrections: int
    unread: int
    is_apart: bool
    must_be_whole: bool = False


@dataclass(slots=True)
class Meter(Usage):
    is_priced: bool = True


class Send(Protocol):
    """The way to the hooks inside this one, and then to the model.

    Each request after the hook's first counts towards `max_model_calls`, unless the hook replaces a builtin one and the
    last request gave no answer. One that is under way when the hook returns is cancelled. Replacing a reply that has
    been streamed is a `PluginError`.
    """

    def __call__(
        self, request: Request, *, llm: Any = None, stream: bool = True, aside: bool = False
    ) -> Awaitable[Reply]:
        """Get a reply, or raise `ProviderError`.

        Args:
            llm: Another model, in any form that the config's `llm` has, or one of `fallbacks`.
            stream: False keeps the reply from listeners until the hook has returned it.
            aside: True for a reply that is for the hook's own use, such as a summary. It is never streamed, and
                has passed `after_model`.
        """

    # The model

    @property
    def llm(self) -> LLMConfig:
        """The model that is asked by default. Its keys are attributes, and `entry` is its provider's entry."""

    @property
    def fallbacks(self) -> Sequence[LLMConfig]:
        """The models that are left to try after it."""

    @property
    def origin(self) -> str:
        """Names that model at its server."""

    @property
    def window(self) -> int | None:
        """Its context window in tokens, if that is configured or listed."""

    def output_cap(self, request: Request) -> int | None:
        """The most tokens that its reply to that request may have, or None if that is left to the server.

        It is `max_tokens`, unless the provider has a method of this name, as the builtin ones do.
        """

    # The hook's own state

    @property
    def memo(self) -> dict[str, Any]:
        """A JSON object that the conversation keeps under the hook's name. Change it in place.

        A change is journaled before the next request, or when the hooks return. It may take 10 million characters.
        """

    def shared_state(self, name: str, key: str = "") -> SharedState:
        """State in the run's store that belongs to no session, such as a tenant's quota."""

    def waiting(self) -> AbstractContextManager[None]:
        """Inside `with`, the request waits its turn: `step_timeout_ms` and its tool's `timeout_ms` stand still."""

    def before_sending(self, function: Callable[[], Awaitable[None]]) -> None:
        """Await `function` each time that a request of this `send` has passed every hook. If it raises, none goes."""

    @property
    def is_direct(self) -> bool:
        """Whether a request goes straight to the model, with no hook or `before_sending` on its way."""

    # Money

    def price(self, usage: Usage) -> float | None:
        """What that would cost on this model, or None if it has no known price."""

    def meter(self) -> Meter:
        """A `Usage` that adds up this `send`'s requests from now on, even those that fail or are cancelled.

        Tokens that a server leaves out are then estimated. Its `is_priced` turns false if a cost cannot be told.
        """

    # Sizes

    def estimate(self, request: Request) -> float:
        """Its input tokens: `toolkit.estimate_tokens`, corrected by the server's count of a recent request."""

    async def preview(self, request: Request) -> Request:
        """The request as the model would get it. If it is sent next, `before_model` does not run on it again."""

    async def largest_answered(self) -> int:
        """The input tokens of the largest request that this model has answered in this conversation."""

    # Compaction

    @property
    def compaction(self) -> Any:
        """The run's `runtime.compaction`."""

    def split(self, request: Request) -> RequestParts:
        """The request as named turns.

        They keep their names if hooks have only edited messages, or added some at the end. After any other change, an
        edited turn has no `number`.
        """

    def keep_only(self, turns: Sequence[NamedTurn]) -> None:
        """Spare later runs the reading of what a compaction took out. `turns` are those of `split` that are left.

        While the agent has this hook and this model, `buffer` gives only these and later turns, with these messages.
        The hook must tell the model what is missing. It does nothing unless `llm` is the run's first model.
        """

    def leave_out_input(self) -> None:
        """Say that the run's input can never be sent. If the run gets no reply, later turns show a note for it."""

    # Replies

    @property
    def was_heard(self) -> bool:
        """Whether a listener has had part of the latest reply. If that request failed, any further one does too."""

    def is_empty(self, reply: Reply) -> bool:
        """Whether the reply lacks an answer that is due. Silence is fair once something has been said or done."""

    # Events

    async def announce_retry(self, error: ProviderError, attempt: int, delay_s: float) -> None:
        """Emit `model.retry`."""

    async def announce_fallback(self, llm: Any, error: ProviderError) -> None:
        """Emit `model.fallback`, for the model that is asked next."""

    async def announce_trim(self, count: int) -> None:
        """Emit `model.trimmed`, with the number of turns that a compaction dropped."""
