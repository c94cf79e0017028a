"""One ask's traffic with the models: requests, retries and what they cost, never repeating what was heard."""

import json
import random
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from traceback import format_exception
from typing import Any

import anyio

from openagents.concurrency.threads import call, on_this_loop
from openagents.config.build import Model
from openagents.config.models import Prices
from openagents.engine.replay import since
from openagents.engine.run import Run, failure
from openagents.errors import OpenAgentsError, ProviderError, describe, public_text, sole
from openagents.events import Event, EventData, EventName
from openagents.journal.records import Ask, Spent
from openagents.messages import Reply, Request, Usage

MAX_RETRY_AFTER_S = 120
DELTAS: dict[str, EventName] = {
    "text": "model.delta", "reasoning": "model.reasoning_delta", "tool_call": "model.tool_call_delta",
}  # fmt: skip
# How a tool call looks when a model writes it as text, and how many characters it takes to tell.
CALL_WRAPPING = re.compile(r"^\s*(```\w*|<\|?\w+\|?>|\[TOOL_CALLS\])|(```|</\w+>)\s*$")
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input", "params")
CALL_OPENING, OPENING_CHARS = re.compile(r'"(name|tool|function)"\s*:'), 60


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
        self.model = self._first = run.setup.models[0]
        self._has_fallback = False
        self._held: str | None = None  # text that may turn out to be a tool call
        self._started: tuple[Event | None, float] | None = None  # of the request under way, which fallbacks share
        self._latest: Spent | None = None
        self._discarded: list[Usage] = []

    def emit(self, name: EventName, data: EventData) -> Event | None:
        return self.run.emit(name, data, self.key, self.parent_span)

    def _on_delta(self, kind: str, text: str) -> None:
        if kind == "text" and self._held is not None:
            self._held = text = self._held + text
            opening = text[: 2 * OPENING_CHARS].lstrip()
            if opening[:1] in "{[<`" and (len(text) < OPENING_CHARS or CALL_OPENING.search(opening)):
                return
            self._held = None
        if text and kind in self.live:
            self.was_heard = not self.run.job.detached  # whose followers can be told to start over
            if kind == "text":
                self.said.append(text)
            self.emit(DELTAS[kind], {"text": text})

    @staticmethod
    def _names(model: Model) -> EventData:
        return {"provider": model.provider, "model": model.config.model or "", "vendor": model.vendor}

    def turn_to(self, model: Model, first: Model, *, has_fallback: bool) -> None:
        self.model, self._first, self._has_fallback = model, first, has_fallback

    def fall_back(self, model: Model, why: str) -> None:
        self.emit("model.fallback", self._names(model) | {"error": why})

    def announce_retry(self, error: ProviderError, attempt: int, delay: float) -> None:
        self.emit(
            "model.retry", self._names(self.model) | failure(error) | {"attempt": attempt, "delay_ms": delay * 1000}
        )

    def fail(self, error: BaseException) -> None:
        if self._started:
            self.emit(
                "model.failed", self._names(self.model) | failure(error) | {"duration_ms": since(self._started[1])}
            )
            self._started = None

    async def send(self, request: Request) -> Reply:
        run, model = self.run, self.model
        if self._started is None:
            shown = [x for x in request.messages if x.role != "assistant"] if run.is_private else request.messages
            self._started = self.emit("model.started", self._names(model) | {"messages": shown}), time.perf_counter()
        event, started = self._started
        is_heard = event and (run.job.listener or run.bus.wants("model.delta"))
        request.on_delta = on_this_loop(self._on_delta) if is_heard else None  # a sync provider is on a thread
        with run.around(event):
            reply = await self._retrying(_meant_for(model, request, self._first))
        usage = Usage() + reply.usage  # a provider may hand out the same objects again
        usage.model_calls = 1
        if model.config.prices:
            usage.cost = _cost(usage, model.config.prices)
        elif model.listing and not usage.cost:
            usage.cost = model.listing.cost(usage, generated(usage))
        run.spend(usage)
        self._started, self._latest = None, Spent(
            ask_key=self.key, provider=model.provider, model=model.config.model, vendor=model.vendor, usage=usage,
            finish_reason=reply.finish_reason, ms=since(started),
        )  # fmt: skip
        cap = request.options.get("max_tokens", model.config.max_tokens)
        is_capped = reply.tool_calls and usage.output_tokens == cap  # so its last call may be cut
        finish_reason = "length" if is_capped else reply.finish_reason
        own = reply.reasoning, reply.origin, reply.native
        return Reply(reply.text or "", reply.tool_calls, finish_reason, Usage() + usage, *own)

    async def _retrying(self, request: Request) -> Reply:
        attempt = 0
        while True:
            if self.said and self.run.job.detached:
                self.said.clear()
                self.emit("model.restarted", {})
            started = self.run.replay.backend.current_time()
            self.was_heard, self._held = bool(self.said), "" if request.tools else None
            try:
                return await _complete(self.model, request, self.run.agent.hosts[0].env)
            except ProviderError as error:
                delay = backoff(attempt) if error.retry_after is None else error.retry_after
                hopeless = not error.retryable or error.context_overflow or delay > MAX_RETRY_AFTER_S
                # Another attempt as slow as this one must leave the fallback as much time again.
                now = anyio.current_time()
                too_late = self._has_fallback and now + delay + 2 * (now - started) > anyio.current_effective_deadline()
                if hopeless or too_late or self.was_heard or attempt >= self.model.config.max_retries:
                    raise
                self.announce_retry(error, attempt := attempt + 1, delay)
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


def written_call(reply: Reply, offered: list[str]) -> str | None:
    """The offered tool that the reply calls, if the whole of it is a call written as text."""
    if offered and reply.complete and not reply.tool_calls and CALL_OPENING.search(reply.text[: 2 * OPENING_CHARS]):
        with suppress(ValueError, RecursionError, LookupError, AttributeError):
            value = json.loads(CALL_WRAPPING.sub("", reply.text))
            written = value[0] if isinstance(value, list) else value
            written = written["function"] if isinstance(written.get("function"), dict) else written
            name = written.get("name") or written.get("tool") or written.get("function")
            if name in offered and written.keys() <= {"name", "tool", "function", "type", "id", *ARGUMENT_KEYS}:
                return str(name)
    return None


def _meant_for(model: Model, request: Request, first: Model) -> Request:
    """An ask's headers, query and body may hold a key or a model's name, so only their own server gets them."""
    if model is first or not request.options:
        return request
    server, first_server = (each.origin.rpartition("@")[2] for each in (model, first))
    options = {**request.options}
    if not server or server != first_server:
        options = {name: value for name, value in options.items() if name not in ("headers", "query", "body")}
    elif "body" in options:
        options["body"] = {name: value for name, value in options["body"].items() if name != "model"}
    return replace(request, options=options)


async def _complete(model: Model, request: Request, env: Mapping[str, str]) -> Reply:
    try:
        reply = await call(model.complete, request)
    except Exception as error:
        told = error if isinstance(error, OpenAgentsError) else _foreign(model, error)
        # Servers quote the keys that they refuse, and a traceback shows an error's causes too.
        key = model.config.api_key or env.get(model.config.api_key_env or "", "").strip()
        if key and key in "".join(format_exception(type(error), error, None, limit=0)):
            raise _without_key(told, key) from None
        if told is error:
            raise
        raise told from sole(error)
    if not isinstance(reply, Reply | str):
        raise ProviderError(f'The provider "{model.provider}" must return a Reply or a string.')
    return Reply(reply) if isinstance(reply, str) else reply


def _foreign(model: Model, error: Exception) -> ProviderError:
    """Its words may hold any secret, such as a URL's, so only the caller and the log get them."""
    told = ProviderError(f'The provider "{model.provider}" raised {describe(error)}')
    told.summary = f'The provider "{model.provider}" raised {public_text(error)}'
    return told


def _without_key(error: OpenAgentsError, key: str) -> ProviderError:
    hidden = ProviderError(str(error).replace(key, "***"))
    if isinstance(error, ProviderError):
        vars(hidden).update({name: getattr(error, name) for name in vars(hidden)})
    hidden.summary = error.summary and error.summary.replace(key, "***")
    return hidden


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
