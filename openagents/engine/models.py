"""One request to the models: retries, then fallbacks, never repeating text that a listener has seen."""

import random
import time
from dataclasses import replace
from typing import Any

import anyio

from openagents.concurrency.threads import call
from openagents.config.build import Model
from openagents.config.models import Prices
from openagents.engine.replay import since
from openagents.engine.run import Run, failure
from openagents.errors import OpenAgentsError, ProviderError, describe, sole
from openagents.events import Event, EventData, EventName
from openagents.journal.records import Ask, Spent
from openagents.messages import Reply, Request, Usage

MAX_RETRY_AFTER_S = 120
DELTAS: dict[str, EventName] = {
    "text": "model.delta", "reasoning": "model.reasoning_delta", "tool_call": "model.tool_call_delta",
}  # fmt: skip


def backoff(attempt: int) -> float:
    return min(0.5 * 2.0 ** min(attempt, 4), 8) * random.uniform(0.75, 1)


class Exchange:
    """One ask's traffic. Deltas of the kinds in `live` become events; `said` is the text among them.

    Each reply that `send` gives is then either accepted or discarded, so that what it cost is journaled.
    """

    def __init__(self, run: Run, key: str, parent_span: str, live: tuple[str, ...]) -> None:
        self.run, self.key, self.parent_span, self.live = run, key, parent_span, live
        self.said: list[str] = []
        self.was_heard = False
        self.model = run.setup.models[0]
        self._latest: Spent | None = None
        self._discarded: list[Usage] = []

    def emit(self, name: EventName, data: EventData) -> Event | None:
        return self.run.emit(name, data, self.key, self.parent_span)

    def _on_delta(self, kind: str, text: str) -> None:
        if text and kind in self.live:
            self.was_heard = True
            if kind == "text":
                self.said.append(text)
            self.emit(DELTAS[kind], {"text": text})

    def _names(self) -> EventData:
        vendor = _attribute(self.model, "vendor_name")
        return {"provider": self.model.provider, "model": self.model.config.model or "", "vendor": vendor}

    async def send(self, request: Request, can_trim: bool) -> Reply:
        """With `can_trim`, a context overflow is raised at once, for the caller to shorten the request."""
        run, models, started = self.run, self.run.setup.models, time.perf_counter()
        self.model, self.was_heard = models[0], False
        shown = [m for m in request.messages if m.role != "assistant"] if run.is_private else request.messages
        event = self.emit("model.started", {**self._names(), "messages": shown})
        request.on_delta = self._on_delta if event and (run.job.listener or run.bus.wants("model.delta")) else None
        try:
            with run.around(event):
                for fallback in [*models[1:], None]:
                    try:
                        reply = await self._retrying(_meant_for(self.model, request, models[0]), fallback)
                        break
                    except ProviderError as error:
                        if fallback is None or self.was_heard or (can_trim and error.context_overflow):
                            raise
                        self.model = fallback
                        self.emit("model.fallback", {**self._names(), "error": str(error)})
        except BaseException as error:
            self.emit("model.failed", {**self._names(), **failure(error), "duration_ms": since(started)})
            raise
        usage = replace(reply.usage, model_calls=1)  # a provider may hand out the same objects again
        if self.model.config.prices:
            usage.cost = _cost(usage, self.model.config.prices)
        run.spend(usage)
        self._latest = Spent(
            ask_key=self.key, provider=self.model.provider, model=self.model.config.model, usage=usage,
            vendor=_attribute(self.model, "vendor_name"), finish_reason=reply.finish_reason, ms=since(started),
        )  # fmt: skip
        return replace(reply, text=reply.text or "", usage=replace(usage), output=None)

    async def _retrying(self, request: Request, fallback: Model | None) -> Reply:
        attempt = 0
        while True:
            started = anyio.current_time()
            try:
                return await _complete(self.model, request)
            except ProviderError as error:
                delay = backoff(attempt) if error.retry_after is None else error.retry_after
                hopeless = not error.retryable or error.context_overflow or delay > MAX_RETRY_AFTER_S
                # Another attempt as slow as this one must leave the fallback as much time again.
                now = anyio.current_time()
                too_late = fallback and now + delay + 2 * (now - started) > anyio.current_effective_deadline()
                if hopeless or too_late or self.was_heard or attempt >= self.model.config.max_retries:
                    raise
                attempt += 1
                timing: EventData = {"attempt": attempt, "delay_ms": delay * 1000}
                self.emit("model.retry", self._names() | failure(error) | timing)
            await anyio.sleep(delay)

    async def discard(self) -> None:
        """Journal the cost of the latest reply, if there is one, since the ask will not return it."""
        if spent := self._latest:
            self._latest = None
            self._discarded.append(spent.usage)
            self.run.journal.add(spent)
            await self.run.replay.flush()
            self.run.announce(spent, self.key, self.parent_span)

    def accept(self, reply: Reply) -> Ask:
        """The record of the latest reply, as hooks have left it."""
        spent = self._latest
        assert spent
        reply.usage = sum(self._discarded, spent.usage)
        own_usage = spent.usage if self._discarded else None
        names: dict[str, Any] = {"provider": spent.provider, "model": spent.model, "vendor": spent.vendor}
        return Ask(reply=reply, own_usage=own_usage, ms=spent.ms, **names)


def _attribute(model: Model, name: str) -> str:
    return str(getattr(getattr(model.complete, "__self__", None), name, ""))


def _meant_for(model: Model, request: Request, first: Model) -> Request:
    """An ask's headers, query and body may hold a key or a model's name, so only their own server gets them."""
    if model is first or not request.options:
        return request
    server, first_server = (_attribute(each, "origin").rpartition("@")[2] for each in (model, first))
    options = {**request.options}
    if not server or server != first_server:
        options = {name: value for name, value in options.items() if name == "tool_choice"}
    elif "body" in options:
        options["body"] = {name: value for name, value in options["body"].items() if name != "model"}
    return replace(request, options=options)


async def _complete(model: Model, request: Request) -> Reply:
    try:
        reply = await call(model.complete, request)
    except OpenAgentsError:
        raise
    except Exception as error:
        raise ProviderError(f'The provider "{model.provider}" raised {describe(error)}') from sole(error)
    if not isinstance(reply, Reply | str):
        raise ProviderError(f'The provider "{model.provider}" must return a Reply or a string.')
    return Reply(reply) if isinstance(reply, str) else reply


def generated(usage: Usage) -> int:
    """The tokens that the model wrote. Gemini and xAI count its reasoning in the total alone."""
    uncounted = usage.total_tokens - usage.input_tokens - usage.output_tokens
    return usage.output_tokens + (uncounted if uncounted == usage.reasoning_tokens else 0)


def _cost(usage: Usage, prices: Prices) -> float:
    fresh = usage.total_tokens - generated(usage) - usage.cached_tokens - usage.cache_write_tokens
    read = prices.input if prices.cached_input is None else prices.cached_input
    write = prices.input if prices.cache_write is None else prices.cache_write
    cached = usage.cached_tokens * read + usage.cache_write_tokens * write
    return (fresh * prices.input + cached + generated(usage) * prices.output) / 1e6
