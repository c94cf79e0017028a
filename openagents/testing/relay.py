"""A pattern that runs another, and lets its context see all that passes between it and the engine."""

import inspect
import threading
from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import Any

import anyio

from openagents import Context, Reply
from openagents.actions import Action, Steps
from openagents.errors import describe
from openagents.testing.clock import Clock


async def called(clock: Clock, function: Callable[..., Any], *args: Any) -> Any:
    """As the engine calls a plugin, but in a thread that the clock knows of."""

    def in_thread() -> Any:
        clock.threads.add(threading.get_ident())
        try:
            with clock.traced():
                return function(*args)
        finally:
            clock.threads.discard(threading.get_ident())

    if inspect.iscoroutinefunction(function):
        return await function(*args)
    result = await anyio.to_thread.run_sync(in_thread, abandon_on_cancel=True)
    return await result if inspect.isawaitable(result) else result


class Observed(Context):
    """The context that `react` is given. Its own names are private, since the pattern may add public ones."""

    def __init__(self, context: Context, react: Callable[..., Any], clock: Clock) -> None:
        super().__init__(vars(context).copy())
        self._react, self._clock = react, clock

    async def ask(self, messages: Any = None, **options: Any) -> Reply:
        """A model that the pattern names is a real one, so the agent's stand-in is asked in its place."""
        options.pop("llm", None)
        return await super().ask(messages, **options)

    def _acts(self, action: Action) -> None:
        """The pattern gave this action."""

    def _stopped_by(self, error: BaseException) -> None:
        """The pattern is about to get this exception."""

    def _went_on(self, how: str) -> None:
        """The pattern handed control back, other than by a cancellation or a pause."""


class Relay:
    def __init__(self, name: str, observe: Callable[[Context], Observed]) -> None:
        self.name, self._observe = name, observe

    async def react(self, context: Context) -> AsyncGenerator[Any, Any]:
        seen = self._observe(context)
        steps = Steps(self.name, seen._react, seen, partial(called, seen._clock))
        reply: Any = None
        try:
            while True:
                try:
                    action = await steps.next(reply)
                except Exception as error:
                    seen._went_on(f"raised {describe(error)}")
                    raise
                seen._acts(action)
                seen._went_on("went on")
                try:
                    reply = yield action
                except anyio.get_cancelled_exc_class() as cancellation:
                    seen._stopped_by(reply := cancellation)
        finally:
            try:
                await steps.aclose()
            except RuntimeError as error:
                if "ignored GeneratorExit" in str(error):
                    seen._stopped_by(GeneratorExit())
                    seen._went_on("went on")
                raise
