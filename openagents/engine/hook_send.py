"""The `Send` that a hook is given. That protocol says what each member does."""

import inspect
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress
from operator import is_not
from typing import TYPE_CHECKING, Any, NamedTuple

import anyio

from openagents.concurrency.threads import blame
from openagents.config.build import DEFAULT_HOOKS, HookMethod, Model
from openagents.config.models import LLMConfig
from openagents.engine import estimates, history, hooks
from openagents.engine.lending import Loan, copies_of, editable
from openagents.engine.requests.matching import shape_of
from openagents.engine.reuse import Reuse
from openagents.engine.scope import Scope
from openagents.engine.timers import standing_still
from openagents.errors import PluginError, ProviderError, public_text
from openagents.journal.records import ModelFallback, ModelRetry, Oversized, Setback
from openagents.journal.shared import SharedState
from openagents.messages import Message, Reply, Request, Usage
from openagents.send import Meter, NamedTurn, RequestParts

if TYPE_CHECKING:
    from openagents.engine.sending import Sender

OUTLIVED = "A call of send outlived its around_model hook. Await it inside the hook."
FREE_RESENDS = 32
"""Failed requests that a hook in a builtin's place may repeat in one ask, beside the model's retries and fallbacks,
before each counts towards `max_model_calls`.
"""


class Watchers(NamedTuple):
    """What the hooks that a request has passed have set up, with `meter` and `before_sending`.

    If a user's hook has changed the request or made it, `unedited` has the messages that the first to do so was given.
    """

    meters: Sequence[Meter] = ()
    before_sending: Sequence[Callable[[], Awaitable[None]]] = ()
    unedited: list[Message] | None = None


NO_WATCHERS = Watchers()


class HookSend:
    """For the hook at `index` in its sender's chain. `models` are the one to ask, and then its fallbacks."""

    __slots__ = ("index", "is_aside", "models", "sender", "split_turns", "stream", "watchers")

    def __init__(
        self, sender: "Sender", index: int, models: list[Model], stream: bool, is_aside: bool, watchers: Watchers
    ) -> None:
        self.watchers = watchers
        self.sender = sender
        self.index = index
        self.models = models
        self.stream = stream
        self.is_aside = is_aside
        self.split_turns: list[NamedTurn] | None = None

    def __call__(
        self, request: Request, *, llm: Any = None, stream: bool = True, aside: bool = False
    ) -> Awaitable[Reply]:
        models = self.models if llm is None else self._models_for(llm)
        if aside:
            return self._ask_aside(request, models)
        return self.sender.pass_to(
            self.index + 1, request, models, stream and self.stream, self.is_aside, self.watchers
        )

    def _models_for(self, llm: Any) -> list[Model]:
        for index, model in enumerate(self.models):
            if model.config is llm:
                return self.models[index:]
        return self.sender.exchange.build(llm)

    async def _ask_aside(self, request: Request, models: list[Model]) -> Reply:
        sender = self.sender
        sender.run.count_ask()
        try:
            reply = await sender.pass_to(self.index + 1, request, models, False, True, self.watchers)
        except ProviderError as error:
            sender.exchange.fail(error)
            raise
        await sender.exchange.discard()
        return await sender.reviewed(reply)

    @property
    def llm(self) -> LLMConfig:
        return self.models[0].config

    @property
    def fallbacks(self) -> list[LLMConfig]:
        if len(self.models) == 1:
            return []
        return [model.config for model in self.models[1:]]

    @property
    def origin(self) -> str:
        return self.models[0].origin

    @property
    def window(self) -> int | None:
        return self.models[0].window

    def output_cap(self, request: Request) -> int | None:
        cap: int | None = request.options.get("max_tokens", self.llm.max_tokens)
        providers_own = getattr(self.models[0].instance, "output_cap", None)
        if callable(providers_own):  # it knows its own default, and what its `body` says
            cap = providers_own(request)
        return cap or None

    @property
    def memo(self) -> dict[str, Any]:
        return self.sender.run.memos.value(self.sender.chain[self.index].memo_name)

    def shared_state(self, name: str, key: str = "") -> SharedState:
        return SharedState(self.sender.run.host.store, name, key)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        run = self.sender.run
        began = time.time()
        try:
            with standing_still(run.replay, self.sender.exchange.key):
                yield
        finally:
            run.journal.note_delay("queue", self.sender.chain[self.index].name, run.setup.agent_id, began)

    def before_sending(self, function: Callable[[], Awaitable[None]]) -> None:
        self.watchers = self.watchers._replace(before_sending=[*self.watchers.before_sending, function])

    @property
    def is_direct(self) -> bool:
        return self.index + 1 == len(self.sender.chain) and not self.watchers.before_sending

    def price(self, usage: Usage) -> float | None:
        return self.sender.exchange.price(self.models[0], usage)

    def meter(self) -> Meter:
        self.watchers = self.watchers._replace(meters=[*self.watchers.meters, Meter()])
        return self.watchers.meters[-1]

    def estimate(self, request: Request) -> float:
        self.sender.exchange.wants_estimates = True
        return estimates.estimate(self.sender.run, request)

    async def preview(self, request: Request) -> Request:
        return (await self.sender.prepare(request, self.models)).request

    async def largest_answered(self) -> int:
        return await estimates.largest_answered(self.sender.run, self.models[0])

    @property
    def compaction(self) -> Any:
        return self.sender.run.setup.limits.compaction

    def split(self, request: Request) -> RequestParts:
        parts = self.sender.split(request, self.is_aside)
        self.split_turns = parts.turns
        return parts._replace(must_be_whole=True) if self.sender.of_history else parts

    def keep_only(self, turns: Sequence[NamedTurn]) -> None:
        sender = self.sender
        given = self.split_turns or sender.turns
        history.keep_only(sender.run, sender.chain[self.index], self.models[0], sender.turns, given, turns)

    def leave_out_input(self) -> None:
        run = self.sender.run
        if not (run.key or run.last_ask):  # a sub-agent's input is in no later turn, and a reply proves this one
            run.journal.add(Oversized())

    @property
    def was_heard(self) -> bool:
        speech = self.sender.exchange.speech
        return speech.has_latest or speech.failure is not None

    def is_empty(self, reply: Reply) -> bool:
        if reply.tool_calls or reply.attachments or reply.text.strip() or not reply.complete:
            return False
        sender = self.sender
        if self.is_aside or not sender.expects_words:
            return False
        return not sender.run.usage.tool_calls and all(message.role == "user" for message in sender.context.messages)

    async def announce_retry(self, error: ProviderError, attempt: int, delay_s: float) -> None:
        model = self.models[0]
        retry = ModelRetry(
            effect_key=self.sender.exchange.key,
            provider=model.provider,
            model=model.config.model or "",
            vendor=model.vendor,
            error=public_text(error),
            error_type=type(error).__name__,
            attempt=attempt,
            delay_ms=delay_s * 1000,
        )
        await self._record(retry)

    async def announce_fallback(self, llm: Any, error: ProviderError) -> None:
        model = self._models_for(llm)[0]
        fallback = ModelFallback(
            effect_key=self.sender.exchange.key,
            provider=model.provider,
            model=model.config.model or "",
            vendor=model.vendor,
            error=public_text(error),
        )
        await self._record(fallback)

    async def _record(self, setback: Setback) -> None:
        await self.sender.exchange.discard()
        self.sender.run.journal.add(setback)
        await self.sender.run.replay.flush()

    async def announce_trim(self, count: int) -> None:
        run = self.sender.run
        if run.memos.commit():
            await run.replay.flush()
        self.sender.exchange.emit("model.trimmed", {"count": count})


class UsersHookSend(HookSend):
    """Shares no message with the hook, and counts each request after its first towards `max_model_calls`.

    A hook in a builtin's place may repeat a request that gave no answer without that, as the builtin does.
    """

    def __init__(self, send: HookSend, given: Request, loan: Loan | None) -> None:
        super().__init__(send.sender, send.index, send.models, send.stream, send.is_aside, send.watchers)
        self._scope: Scope = send.sender.context._current_scope()
        self._given = given
        self._loan = loan
        self._unedited = send.watchers.unedited
        self._own_since = time.time()
        self._hook = send.sender.chain[send.index]
        self._free_sends = 1
        self._failures = 0
        self._is_closed = False
        self._under_way: dict[anyio.CancelScope, anyio.Event] = {}

    async def __call__(self, request: Request, *, llm: Any = None, stream: bool = True, aside: bool = False) -> Reply:
        request = self._taken(request)
        if aside:
            self._scope.asks += 1
        else:
            self._note_system(request)
            if self._free_sends:
                self._free_sends -= 1
            else:
                self.sender.run.count_ask()
                self._scope.asks += 1

        unedited = self._unedited
        if unedited is None and not is_same_request(request, self._given):
            unedited = self._given.messages
        self.watchers = self.watchers._replace(unedited=unedited)
        self._note_own_time()
        with anyio.CancelScope() as sending:
            self._under_way[sending] = anyio.Event()
            try:
                reply = await super().__call__(request, llm=llm, stream=stream, aside=aside)
            except ProviderError:
                if not aside:
                    self._allow_resend()
                raise
            finally:
                self._under_way.pop(sending).set()
                self._own_since = time.time()
            if not aside and (reply.finish_reason == "length" or self.is_empty(reply)):
                self._allow_resend()
            self._scope.latest_reply = reply
            return reply
        raise PluginError(OUTLIVED)

    def _note_system(self, request: Request) -> None:
        if request.messages is not self._given.messages:
            self.sender.is_system_edited |= system_text(request) != system_text(self._given)

    def _note_own_time(self) -> None:
        if not self._under_way:
            run = self.sender.run
            run.journal.note_delay("hook", self._hook.name, run.setup.agent_id, self._own_since)

    def _allow_resend(self) -> None:
        self._failures += 1
        allowed = FREE_RESENDS + self.llm.max_retries + len(self.fallbacks)
        if self._hook.name in DEFAULT_HOOKS and self._failures <= allowed:
            self._free_sends += 1

    @property
    def memo(self) -> dict[str, Any]:
        self._check_name()
        return super().memo

    @memo.setter
    def memo(self, value: object) -> None:
        if value is not self.memo:  # as it is after `|=`
            raise AttributeError("send.memo cannot be replaced. Change it in place, as with send.memo.update(...)")

    def keep_only(self, turns: Sequence[NamedTurn]) -> None:
        self._check_name()
        super().keep_only(turns)

    def _check_name(self) -> None:
        """Their order would tell two hooks apart only until a deploy changed it."""
        name = self._hook.name
        if sum(hook.name == name for hook in self.sender.run.hooks.get("around_model", ())) > 1:
            raise PluginError(
                f'Two around_model hooks are named "{name}", and a memo is stored under its hook\'s name. '
                'Give each its own, with @hook(name="...") or, on an instance, the attribute name.'
            )

    def estimate(self, request: Request) -> float:
        return super().estimate(self._taken(request))

    async def preview(self, request: Request) -> Request:
        request = self._taken(request)
        self._note_system(request)
        return editable(await super().preview(request))

    def split(self, request: Request) -> RequestParts:
        parts = super().split(self._taken(request))
        return parts._replace(turns=[turn._replace(messages=copies_of(turn.messages)) for turn in parts.turns])

    def _taken(self, request: Request) -> Request:
        if not isinstance(request, Request):
            raise TypeError(f"send takes a Request, not {type(request).__name__}")
        if self._is_closed:
            raise PluginError(OUTLIVED)
        return taken_back(request, self._given, self._loan, self.sender.run.reuse) if self._loan else editable(request)

    async def close(self) -> None:
        """Cancel what the hook left in other tasks, since a reply that came later would be paid for off the record."""
        self._is_closed = True
        self._note_own_time()
        for sending in self._under_way:
            sending.cancel()
        with anyio.CancelScope(shield=True):
            for ended in [*self._under_way.values()]:
                await ended.wait()


async def call_users_hook(hook: HookMethod, request: Request, plain_send: HookSend) -> Reply:
    """It may edit its request and keep its reply, so the run shares neither with it."""
    sender = plain_send.sender
    run = sender.run
    with run.reuse.loan(id(hook), request) as loan, blame(f'hook "{hook.name}"'), hooks.running(hook, run.replay):
        send = UsersHookSend(plain_send, request, loan)
        own = editable(request, loan.lend(request.messages) if loan else None)
        arguments = {"request": own, "send": send, "context": sender.context}
        try:
            reply = await hook.method(**{name: arguments[name] for name in hook.wanted})
        finally:
            await send.close()
        if inspect.iscoroutine(reply):
            reply.close()
            raise TypeError("around_model returned a coroutine. Write: return await send(request)")
        if not isinstance(reply, Reply | str):
            raise TypeError("around_model must return a Reply or a string")
    if isinstance(reply, str):
        return Reply(reply)
    calls = [replace(call) for call in reply.tool_calls or ()]
    return replace(reply, text=reply.text or "", tool_calls=calls, output=None, model="", vendor="")


def taken_back(returned: Request, given: Request, loan: Loan, reuse: Reuse) -> Request:
    """A copy of what a hook made of `given`. If it left the messages alone, it has the very list of `given`."""
    reuse.look_for_changes()
    if not reuse.covers(given):
        return editable(returned)
    request = editable(returned, loan.take_back(returned.messages))
    if _are_same(request.messages, given.messages):
        request.messages = given.messages
        request.series = given.series
    return request


def is_same_request(one: Request, other: Request) -> bool:
    def settings(request: Request) -> list[Any]:
        tools = [(tool.name, tool.description, tool.parameters) for tool in request.tools]
        return [tools, request.output_schema, request.options]

    return _are_same(one.messages, other.messages) and settings(one) == settings(other)


def _are_same(these: list[Message], those: list[Message]) -> bool:
    if these is those or len(these) != len(those):
        return these is those
    pairs = compress(zip(these, those, strict=True), map(is_not, these, those))
    return all(shape_of(this) == shape_of(that) for this, that in pairs)


def system_text(request: Request) -> str:
    return "\n\n".join(message.text for message in request.messages if message.role == "system")
