"""One ask's traffic with the models. Whatever hooks do, each request is checked, paid for and journaled here."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from openagents.config.build import Model
from openagents.config.prices import cost_of, needs_prices, needs_tier, unpriced_tier
from openagents.engine.briefings import note_briefing
from openagents.engine.estimates import estimate, estimated_usage, is_budgeted, sampled, with_estimates
from openagents.engine.provider_call import complete, copy_of, note_charge
from openagents.engine.replay import since
from openagents.engine.requests.outlining import Provenance
from openagents.engine.run import AgentRun
from openagents.engine.shaping import models_for, release
from openagents.engine.speech import Speech
from openagents.errors import ConfigError, ProviderError
from openagents.events import Event, EventData, EventName, error_data
from openagents.journal.records import Ask, Outline, Spent, Unanswered
from openagents.messages import Charge, Message, Reply, Request, ToolSpec, Usage

NO_PROVIDER = "around_model"  # stands for the provider of a reply that no model gave
OnPaid = Callable[[Usage, bool], None]


@dataclass(slots=True)
class Outgoing:
    """A request that is ready for a model.

    Attributes:
        given: The request before `before_model` saw it, and `request` after.
        instructions: Those that the ask's record keeps.
        folded: The tools that hooks left in it, if a pattern offers others in their place.
        allowed: Those that the model may call, of which the deferred ones are not in `request`.
        is_changed: Whether `before_model` has changed it, and `is_folded` whether some tools are deferred.
    """

    given: Request
    request: Request
    instructions: str
    folded: Sequence[ToolSpec] | None
    allowed: Sequence[ToolSpec]
    is_changed: bool = False
    is_folded: bool = False


class UnderWay(NamedTuple):
    """A request that a model has been sent. Its `outline` may name these `instructions`.

    A list stands for the outline as `Requested.ordinary` does.
    """

    model: Model
    outgoing: Outgoing
    outline: Outline | list[int]
    instructions: str
    started: float
    on_paid: OnPaid | None


@dataclass(slots=True)
class Receipt:
    """A request that was paid for. Its reply holds this very `usage`, so it is known after a hook has copied it."""

    spent: Spent
    usage: Usage
    outgoing: Outgoing
    is_journaled: bool = False
    has_reply: bool = True
    instructions: str = ""  # those that its `spent` may keep


class ModelExchange:
    """Each reply that `ask_once` gives is then either accepted or discarded, so that what it cost is journaled.

    Attributes:
        first: The model that the ask was meant for.
        conversation: Its messages before any hook has seen them, unless the ask brought its own.
        wants_estimates: Whether a hook has asked for one, so that each request is worth sizing.
    """

    def __init__(self, run: AgentRun, key: str, streamed_kinds: tuple[str, ...]) -> None:
        self.run = run
        self.key = key
        self.speech = Speech(run, key, streamed_kinds)
        self.first = run.setup.models[0]
        self.conversation: Sequence[Message] = ()
        self.wants_estimates = False
        self._latest = self.first
        self._started: tuple[Event | None, float] | None = None  # unbilled attempts share one `model.started`
        self._receipts: list[Receipt] = []
        self._built: list[Model] = []

    def build(self, llm: Any) -> list[Model]:
        """A model and its fallbacks, which last until `close`."""
        models = models_for(llm, self.run.agent.hosts[0])
        self._built += models
        self.run.check_prices(models)
        return models

    async def close(self) -> None:
        if self._built:
            await release(self._built)

    def emit(self, name: EventName, data: EventData) -> Event | None:
        return self.run.events.emit(name, data, self.key)

    def fail(self, error: BaseException, billed: Usage | None = None) -> None:
        if self._started:
            data: EventData = {"duration_ms": since(self._started[1])}
            if billed:
                data["usage"] = billed
            self.emit("model.failed", names_of(self._latest) | error_data(error) | data)
            self._started = None

    def price(self, model: Model, usage: Usage) -> float | None:
        """What that usage would cost at standard rates, or None if the model has no known price."""
        charge = Charge(usage, origin=model.origin)
        return cost_of(charge, model.config.prices, (model.config.model,), model.listed_under)

    async def ask_once(
        self,
        outgoing: Outgoing,
        came: Provenance | list[int],
        model: Model,
        *,
        stream: bool,
        on_paid: OnPaid | None = None,
    ) -> Reply:
        """Ask one model, once. `on_paid` is told what that cost and whether its price was known, however it ends.

        For an ordinary request, `came` has the sources of its outline.
        """
        run = self.run
        if self._receipts:
            await self.discard()  # now, since a crash in this request must not lose what the earlier ones cost
        if stop := run.replay.halted or self.speech.failure:
            raise stop
        run.check_budgets()

        ready = outgoing.request
        options = ready.options if model is self.first else _options_for(model, ready.options, self.first)
        charges: list[Charge] = []
        request = Request(ready.messages, ready.tools, ready.output_schema, options)
        request.series = run.reuse.series_for(model, ready)
        request.on_charge = partial(note_charge, model, charges)
        self._latest = model
        is_timed_by_record = self._started is None and not run.hooks.runs_inside_asks
        if self._started is None:
            announced = self._announce_start(model, request) if run.events.is_observed else None
            self._started = announced, time.perf_counter()
        event, started = self._started
        self.speech.has_latest = False
        outermost = run.lineage[0]
        outline: Outline | list[int]
        instructions = outgoing.instructions
        if isinstance(came, Provenance):
            outline = outermost.outliner.outline(run, request, came)
            instructions = came.instructions
        else:
            outermost.requests_sent += 1
            outline = [outermost.requests_sent, *came]
            if run.reuse.is_exposed and not run.growth.is_marked:
                outline = Outline.of_ordinary(outline, time.time())
                outline.known = len(request.messages)
            elif not is_timed_by_record:
                outline = Outline.of_ordinary(outline, time.time())
        sending = UnderWay(model, outgoing, outline, instructions, started, on_paid)
        sent_at = time.perf_counter()
        try:
            if event:
                reply = await self._observed(model, request, event, stream)
            else:
                reply = await complete(model, request, run.agent.hosts[0].env)
        except BaseException as error:
            if isinstance(outline, list):
                outline = Outline.of_ordinary(outline, time.time() - since(sent_at) / 1000)
            outline.ms = since(sent_at)
            _note_error(outline, error, isinstance(came, Provenance) and came.is_sealed)
            self._record_failure(sending._replace(outline=outline), charges, error)
            if isinstance(error, ProviderError):
                self._note_refusal(error, ready)
            raise
        self._started = None
        if isinstance(outline, Outline):
            outline.ms = since(sent_at)

        stated = reply.usage
        if not (stated.total_tokens or stated.model_calls) and (on_paid or is_budgeted(run)):
            stated = estimated_usage(run, ready, reply)
        if not (charges and _cover(charges, stated)):
            charges = [Charge(stated, "", reply.vendor, reply.origin or model.origin)]
        usage = self._pay(sending, reply, charges).usage
        run.sample = sampled(run, model, ready, reply.usage, self.wants_estimates)
        cap = options.get("max_tokens", model.config.max_tokens)
        is_capped = reply.tool_calls and reply.usage.output_tokens == cap  # so its last call may be cut
        finish_reason = "length" if is_capped else reply.finish_reason
        text = reply.text or ""
        paid = Reply(text, reply.tool_calls, finish_reason, usage, reply.reasoning, reply.origin, reply.native)
        paid.fixes = reply.fixes
        paid.attachments = reply.attachments or ()
        paid.citations = reply.citations or ()
        return paid

    def _note_refusal(self, error: ProviderError, request: Request) -> None:
        if error.per_minute and error.token_limit and estimate(self.run, request) > error.token_limit:
            error.context_overflow = True  # no wait helps a request that is over a rate limit by itself
        if error.is_refusal:  # what follows is another request, with a `model.started` of its own
            self.fail(error)

    def _announce_start(self, model: Model, request: Request) -> Event | None:
        shown = self._without_models_words(request.messages) if self.run.is_private else request.messages
        return self.emit("model.started", names_of(model) | {"messages": shown})

    def _without_models_words(self, messages: list[Message]) -> list[Message]:
        """A summary, a note or any message that code wrote may quote the model, so only known texts are shown."""
        instructions = self.run.setup.instructions
        said = {message.text for message in self.conversation if message.role == "user"}
        shown = []
        for message in messages:
            if message.role == "tool" or (message.role == "user" and message.text in said):
                shown.append(message)
            elif message.role == "system" and instructions and message.text.startswith(instructions):
                shown.append(Message("system", instructions))
        return shown

    async def _observed(self, model: Model, request: Request, event: Event, stream: bool) -> Reply:
        run = self.run
        on_delta = self.speech.open(request.tools) if stream and run.events.wants_text else None
        request.on_delta = on_delta
        try:
            with run.events.around(event):
                reply = await complete(model, request, run.agent.hosts[0].env)
        except BaseException as error:
            if on_delta:
                self.speech.close(error)
            raise
        if on_delta:
            self.speech.close(reply)
        return reply

    def _record_failure(self, sending: UnderWay, charges: list[Charge], error: BaseException) -> None:
        run = self.run
        if charges and (sending.on_paid or is_budgeted(run)):
            charges = [with_estimates(run, sending.outgoing.request, charge) for charge in charges]
        if any(charge.usage.total_tokens or charge.usage.cost or charge.counts for charge in charges):
            ending = "failed" if isinstance(error, Exception) else "cancelled"
            receipt = self._pay(sending, ending, charges)
            self.fail(error, receipt.usage)  # at once, since no later event has this usage
            return
        model = sending.model
        outline = sending.outline
        assert isinstance(outline, Outline)
        record = Unanswered(
            ask_key=self.key, provider=model.provider, model=model.config.model, ms=outline.ms, outline=outline
        )
        note_briefing(record, sending.instructions, sending.outgoing.request.tools, run.briefings)
        run.journal.add(record)

    def _pay(self, sending: UnderWay, outcome: Reply | str, charges: list[Charge]) -> Receipt:
        """Count a request under the model that served it. `outcome` is its reply, or why it has none."""
        model, outgoing, outline, instructions, started, on_paid = sending
        reply = outcome if isinstance(outcome, Reply) else None
        asked = reply.model if reply else charges[0].model
        name = asked or model.config.model
        vendor = charges[0].vendor or (reply.vendor if reply else "")
        listed_under = vendor or model.listed_under
        shares = []
        names = name, model.config.model or name
        is_priced = True
        tier = None
        for charge in charges:
            cost = cost_of(charge, model.config.prices, names, listed_under)
            if charge.terms:
                tier = tier or unpriced_tier(charge, model.config.prices, names, listed_under)
            is_priced &= cost is not None and tier is None
            share = copy_of(charge.usage)
            share.cost = cost or 0.0
            shares.append(share)
        usage = sum(shares[1:], shares[0])
        usage.model_calls = 1 if reply else 0

        self.run.spend(usage)
        spent = Spent(
            ask_key=self.key,
            provider=model.provider,
            model=name,
            vendor=vendor or model.vendor,
            usage=usage,
            finish_reason=outcome if isinstance(outcome, str) else outcome.finish_reason,
            ms=since(started),
        )
        if isinstance(outline, list):
            spent.ordinary = outline
        else:
            spent.outline = outline
        receipt = Receipt(spent, copy_of(usage), outgoing, has_reply=reply is not None, instructions=instructions)
        self._receipts.append(receipt)
        if on_paid:
            on_paid(copy_of(usage), is_priced)
        if self.run.has_cost_limit and not is_priced:
            lack = needs_tier(name or "", tier) if tier else needs_prices(name or "", listed_under)
            self.run.replay.halt(ConfigError(lack))
        return receipt

    async def choose(self, reply: Reply) -> Receipt | None:
        """Go on with the reply that the hooks returned, and discard the others. None if no model gave it."""
        chosen = None
        for receipt in self._receipts:
            if receipt.usage is reply.usage:
                chosen = receipt
                break
            if receipt.has_reply and not receipt.is_journaled:  # a hook may have made a new reply of it
                chosen = receipt
        if len(self._receipts) > 1 or chosen is None:
            await self.discard(apart_from=chosen)
        if self.speech.said:
            self.speech.finish(reply.text)
        return chosen

    async def discard(self, apart_from: Receipt | None = None) -> None:
        """Journal the cost of the replies so far, since the ask's own record will not hold it."""
        due = [each for each in self._receipts if not each.is_journaled and each is not apart_from]
        if not due:
            return
        for receipt in due:
            receipt.is_journaled = True
            note_briefing(receipt.spent, receipt.instructions, receipt.outgoing.request.tools, self.run.briefings)
            self.run.journal.add(receipt.spent)
        await self.run.replay.flush()

    def accept(self, reply: Reply, receipt: Receipt | None) -> Ask:
        """The record of the chosen reply, as hooks have left it."""
        own = receipt.spent.usage if receipt and not receipt.is_journaled else Usage()
        discarded = [each.spent.usage for each in self._receipts if each.is_journaled]
        reply.usage = sum(discarded, own) if discarded else own
        record = Ask(reply=reply, own_usage=own if discarded else None, provider=NO_PROVIDER, model=None)
        if receipt:
            record.provider = receipt.spent.provider
            record.model = receipt.spent.model
            record.vendor = receipt.spent.vendor
            record.ms = receipt.spent.ms
            if not receipt.is_journaled:
                record.outline = receipt.spent.outline
                record.ordinary = receipt.spent.ordinary
        return record


def names_of(model: Model) -> EventData:
    return {"provider": model.provider, "model": model.config.model or "", "vendor": model.vendor}


def _note_error(outline: Outline, error: BaseException, is_sealed: bool) -> None:
    """A server may quote the request."""
    told = error_data(error)
    outline.error = told["error_type"] if is_sealed and isinstance(error, Exception) else told["error"]
    if isinstance(error, ProviderError) and isinstance(error.status, int):
        outline.status = error.status


def _cover(charges: list[Charge], usage: Usage) -> bool:
    """Whether they account for the reply's usage. A provider that wraps another may have set its own."""
    if usage.cost and not math.isclose(usage.cost, sum(charge.usage.cost for charge in charges)):
        return False
    return sum(charge.usage.total_tokens for charge in charges) >= usage.total_tokens


def _options_for(model: Model, options: Mapping[str, Any], first: Model) -> Mapping[str, Any]:
    """An ask's headers, query and body may hold a key or a model's name, so only their own server gets them."""
    server = model.origin.rpartition("@")[2]
    if not server or server != first.origin.rpartition("@")[2]:
        return {name: value for name, value in options.items() if name not in ("headers", "query", "body")}
    if "body" in options:
        return {**options, "body": {name: value for name, value in options["body"].items() if name != "model"}}
    return options
