"""Corrects the estimate of tokens by what a conversation's servers have counted."""

from dataclasses import replace
from functools import lru_cache
from math import ceil

from openagents.config.build import Model
from openagents.engine.reuse import MIN_MESSAGES
from openagents.engine.run import AgentRun
from openagents.journal.reader import parse
from openagents.journal.records import Ask, Sample
from openagents.journal.values import digest
from openagents.messages import Charge, Message, Reply, Request, Usage
from openagents.tokens import BYTES_PER_TOKEN, estimate_tokens

NO_SAMPLE = Sample(0, 0)
PRIOR_TOKENS = 1000  # so that the fixed overhead of a small request is not taken for dense text
MIN_SAMPLE_TOKENS = 256
NOTABLE_GROWTH = 1.05
TURNS_SEARCHED = 8  # for a model's last answer, since a turn may have none


def estimate(run: AgentRun, request: Request, *, may_miss_edits: bool = False) -> float:
    sample = run.sample or NO_SAMPLE
    estimated_then = sample.size / BYTES_PER_TOKEN
    rate = (sample.tokens + PRIOR_TOKENS) / (estimated_then + PRIOR_TOKENS)
    return sample.tokens + (run.reuse.tokens(request, may_miss_edits=may_miss_edits) - estimated_then) * rate


def is_budgeted(run: AgentRun) -> bool:
    return run.has_cost_limit or any(each.setup.limits.max_total_tokens for each in run.lineage)


def estimated_usage(run: AgentRun, request: Request, reply: Reply) -> Usage:
    """For a reply that reports none, so that it does not pass a budget for free."""
    said = Message("assistant", reply.text or "", tuple(reply.tool_calls), reasoning=reply.reasoning or "")
    return Usage(_input_of(run, request), ceil(estimate_tokens([said])), cost=reply.usage.cost)


def with_estimates(run: AgentRun, request: Request, charge: Charge) -> Charge:
    """A reply that broke off is billed for more than its server had stated by then."""
    if charge.unfinished is None:
        return charge
    read = charge.usage.input_tokens or _input_of(run, request)
    written = max(charge.usage.output_tokens, ceil(charge.unfinished / BYTES_PER_TOKEN))
    return replace(charge, usage=replace(charge.usage, input_tokens=read, output_tokens=written, total_tokens=0))


def _input_of(run: AgentRun, request: Request) -> int:
    return ceil(max(estimate(run, request), 0))


def sampled(run: AgentRun, model: Model, request: Request, usage: Usage, is_wanted: bool) -> Sample:
    """What is known once this request has been answered.

    Sizing a request takes time. So unless an estimate `is_wanted`, it is sized only when the count has doubled.
    """
    before = run.sample or NO_SAMPLE
    size = before.size
    counted = before.tokens
    tokens = usage.input_tokens
    largest = before.largest
    name = _short_name(model.origin)
    if not tokens:
        # A long conversation that may have been edited is sized whole, so that is done only when it has grown.
        is_dear = len(request.messages) >= MIN_MESSAGES and not run.reuse.covers(request)
        if not is_dear or estimate(run, request, may_miss_edits=True) > NOTABLE_GROWTH * largest.get(name, 0):
            tokens = round(estimate(run, request))
    elif is_wanted or (tokens > 2 * counted and tokens > MIN_SAMPLE_TOKENS):
        size = int(run.reuse.tokens(request) * BYTES_PER_TOKEN)
        tokens = max(min(tokens, size + 1000), size // 8)  # a count beyond these is not of this request
        counted = tokens

    if tokens > largest.get(name, 0):
        largest = largest | {name: tokens}
    return Sample(size, counted, largest)


async def largest_answered(run: AgentRun, model: Model) -> int:
    name = _short_name(model.origin)
    if not (run.sample and run.sample.largest):
        run.sample = replace(run.sample or NO_SAMPLE, largest={name: await _largest_in_records(run, model)})
    return run.sample.largest.get(name, 0)


async def _largest_in_records(run: AgentRun, model: Model) -> int:
    """Older formats kept no such figure, so the usage of their last answers stands in."""
    if run.key or run.journal.session_id is None:
        return 0
    largest = 0
    for turn in range(run.journal.turn + 1)[-TURNS_SEARCHED:]:
        for record in await run.journal.read(turn, kind=Ask.kind):
            ask = parse(record, Ask)
            if ask.provider == model.provider and ask.model == model.config.model:
                usage = ask.own_usage or ask.reply.usage
                largest = max(largest, usage.input_tokens)
    return largest


@lru_cache
def _short_name(origin: str) -> str:
    """Every ask's record holds it."""
    return digest(origin, 6)
