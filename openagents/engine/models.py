"""One request to the models: retries, then fallbacks, never repeating text that a listener has seen."""

import random
import time
from typing import Any

import anyio

from openagents.concurrency.threads import call
from openagents.config.build import Model
from openagents.config.models import Prices
from openagents.engine.failures import sole
from openagents.engine.frame import Caller
from openagents.engine.scope import since
from openagents.errors import OpenAgentsError, ProviderError, describe
from openagents.events import EventData, EventName
from openagents.messages import Reply, Request, Usage

MAX_RETRY_AFTER_S = 120
DELTAS: dict[str, EventName] = {
    "text": "model.delta", "reasoning": "model.reasoning_delta", "tool_call": "model.tool_call_delta",
}  # fmt: skip


def backoff(attempt: int) -> float:
    return min(0.5 * 2.0 ** min(attempt, 4), 8) * random.uniform(0.75, 1)


class Exchange:
    """One ask's traffic. Deltas of the kinds in `aloud` become events; `said` is the text among them."""

    def __init__(self, scope: Caller, key: str, aloud: tuple[str, ...]) -> None:
        self.scope, self.frame, self.key, self.aloud = scope, scope.frame, key, aloud
        self.said: list[str] = []
        self.heard = False
        self.model = self.frame.agent.models[0]
        run = self.frame.run
        self.listening = run.listener or (run.bus.subscriptions and run.bus.wants("model.delta"))

    def emit(self, name: EventName, data: EventData) -> None:
        self.frame.emit(name, data, self.key, self.scope.span)

    def on_delta(self, kind: str, text: str) -> None:
        if text and kind in self.aloud:
            self.heard = True
            if kind == "text":
                self.said.append(text)
            self.frame.emit(DELTAS[kind], {"text": text}, self.key, self.scope.span)

    def _naming(self) -> EventData:
        return {"provider": self.model.provider, "model": self.model.config.model or ""}

    async def send(self, request: Request, can_trim: bool) -> Reply:
        """With `can_trim`, a context overflow is raised at once, for the caller to shorten the request."""
        self.heard = False
        models = self.frame.agent.models
        self.model, started = models[0], time.perf_counter()
        self.emit("model.started", {**self._naming(), "messages": request.messages})
        request.on_delta = self.on_delta if self.listening else None
        try:
            for fallback in [*models[1:], None]:
                try:
                    reply = await self._retrying(request)
                    break
                except ProviderError as error:
                    if fallback is None or self.heard or (can_trim and error.context_overflow):
                        raise
                    self.model = fallback
                    self.emit("model.fallback", {**self._naming(), "error": str(error)})
        except BaseException as error:
            self.emit("model.failed", {**self._naming(), **failure(error), "duration_ms": since(started)})
            raise
        (usage := Usage()).add(reply.usage)  # a provider may hand out the same objects again
        usage.model_calls = 1
        if self.model.config.prices:
            usage.cost = _cost(usage, self.model.config.prices)
        self.frame.spend(usage)
        self.emit("model.completed", {
            **self._naming(), "text": reply.text, "tool_calls": reply.tool_calls, "usage": usage,
            "finish_reason": reply.finish_reason, "duration_ms": since(started),
        })  # fmt: skip
        return Reply(
            reply.text, reply.tool_calls, reply.finish_reason, usage, reply.reasoning, reply.origin, reply.native
        )

    async def _retrying(self, request: Request) -> Reply:
        attempt = 0
        while True:
            try:
                return await _complete(self.model, request)
            except ProviderError as error:
                delay = backoff(attempt) if error.retry_after is None else error.retry_after
                hopeless = not error.retryable or error.context_overflow or delay > MAX_RETRY_AFTER_S
                if hopeless or self.heard or attempt >= self.model.config.max_retries:
                    raise
                attempt += 1
                self.emit(
                    "model.retry", {**self._naming(), **failure(error), "attempt": attempt, "delay_ms": delay * 1000}
                )
            await anyio.sleep(delay)


async def _complete(model: Model, request: Request) -> Reply:
    try:
        reply: Any = await call(model.complete, request)
    except OpenAgentsError:
        raise
    except Exception as error:
        raise ProviderError(f'The provider "{model.provider}" raised {describe(error)}') from sole(error)
    if isinstance(reply, Reply):
        return reply
    if isinstance(reply, str):
        return Reply(reply)
    raise ProviderError(f'The provider "{model.provider}" must return a Reply or a string.')


def failure(error: BaseException) -> EventData:
    error = sole(error)
    return {"error": str(error) if isinstance(error, Exception) else "cancelled", "error_type": type(error).__name__}


def _cost(usage: Usage, prices: Prices) -> float:
    fresh = usage.total_tokens - usage.output_tokens - usage.cached_tokens - usage.cache_write_tokens
    read = prices.input if prices.cached_input is None else prices.cached_input
    write = prices.input if prices.cache_write is None else prices.cache_write
    cached = usage.cached_tokens * read + usage.cache_write_tokens * write
    return (fresh * prices.input + cached + usage.output_tokens * prices.output) / 1e6
