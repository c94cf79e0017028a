"""The context of a compaction function. What it asks about is too large for the window, and none of it may be cut."""

from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, takewhile
from threading import get_ident
from typing import Any

from openagents import ConfigError, Context, Message, OutputError, PluginError, ProviderError, Reply
from openagents.builtins.hooks.window.trim import LEFT_OUT, size_of
from openagents.builtins.summarizing import with_summary

MIN_PART_CHARS = 400
NOT_ASYNC = "A compaction function that calls context.ask must be an async def, and await it."
TOO_LARGE = (
    "What the compaction function asked does not fit the model's window, and its last message is never divided. "
    'Keep that one short, as in context.ask([*messages, Message("user", "Summarize this.")]).'
)


class CompactionContext(Context):
    """Its conversation is what the function was given. The run's own has not passed the `around_model` hooks."""

    def __init__(self, context: Context, given: list[Message]) -> None:
        super().__init__({**vars(context)})
        self._given = given
        self._thread = get_ident()

    def ask(
        self, messages: str | Sequence[Message | Mapping[str, Any]] | None = None, **options: Any
    ) -> Coroutine[Any, Any, Reply]:
        if get_ident() != self._thread:
            raise PluginError(NOT_ASYNC)
        if messages is None:
            messages = self._given
        elif isinstance(messages, str):
            messages = [*self._given, Message("user", messages)]
        try:
            asked = [*map(Message.parse, messages)]
        except ValueError as fault:
            raise ConfigError(str(fault)) from None

        leading = [*takewhile(lambda message: message.role == "system", asked)]
        system = "\n\n".join(message.text for message in leading)
        earlier = asked[len(leading) :]
        prompt = [earlier.pop()] if earlier and earlier[-1].role == "user" else []
        return self._ask_in_parts(system, earlier, prompt, options)

    async def _ask_in_parts(
        self, system: str, earlier: list[Message], prompt: list[Message], options: dict[str, Any]
    ) -> Reply:
        """If it does not fit, the prompt is put to the first half, and then to that answer and the second half."""
        start = [Message("system", system)] if system else []
        if earlier and earlier[0].role != "user":
            start.append(Message("user", LEFT_OUT))
        try:
            return await super().ask([*start, *earlier, *prompt], **options)
        except ProviderError as error:
            halves = _halves(earlier)
            if error.context_overflow and not halves:
                raise PluginError(TOO_LARGE) from error
            may_be_size = error.context_overflow or "content" in error.refused
            if not (halves and may_be_size):
                raise

        first = await self._ask_in_parts(system, halves[0], prompt, options)
        if not (first.complete and first.text.strip()):
            raise OutputError(
                "The answer to the first part of what the compaction function asked was cut, refused or empty. "
                "If this goes on, raise llm.max_tokens.",
                finish_reason=first.finish_reason,
            )
        return await self._ask_in_parts(with_summary(system, first.text), halves[1], prompt, options)


def _halves(messages: list[Message]) -> tuple[list[Message], list[Message]] | None:
    """A call stays with its results. Where only those are left, or one message, their texts are divided."""
    sizes = [0, *accumulate(size_of([message]) for message in messages)]
    places = [index for index in range(1, len(messages)) if messages[index].role != "tool"]
    if places:
        middle = min(places, key=lambda index: abs(2 * sizes[index] - sizes[-1]))
        return messages[:middle], messages[middle:]
    if all(len(message.text) < 2 * MIN_PART_CHARS for message in messages):
        return None
    starts = [replace(each, text=each.text[: (len(each.text) + 1) // 2], native=None) for each in messages]
    ends = [replace(each, text=each.text[len(each.text) // 2 :], native=None) for each in messages]
    return starts, ends
