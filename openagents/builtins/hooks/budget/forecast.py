"""What a request may cost, before it is sent."""

from hashlib import blake2b
from math import ceil
from typing import NamedTuple

from openagents import Request, Send, Usage
from openagents.toolkit import estimate_tokens

LARGEST_WINDOW = 1_000_000  # for a model whose own is not known
OVERHEAD_TOKENS = 1000  # what a server may add to a request, such as its prompt for tools
BYTES_PER_TOKEN = 4  # as `estimate_tokens` counts, while a real token may be a single byte
SURCHARGE = 2  # for a priority tier, or a write to the cache
# A few requests say little of the next, so the margin on the dearest is this many times its cost, over their number.
MARGIN = 16


class Precedent(NamedTuple):
    """Of one model's answered requests: how many, the most that one cost beyond its input, and the largest input.

    `markup` is the most that one cost for each unit of its tokens' price, which may be out of date.
    """

    answered: int = 0
    beyond_input: float = 0
    tokens: int = 0
    markup: float = 1


class Forecast:
    """`model` stands for the model at its server, and `tokens` is the estimate of the input."""

    def __init__(self, request: Request, send: Send) -> None:
        self.request = request
        self.model = blake2b(send.origin.encode(errors="replace"), digest_size=6).hexdigest()
        self.tokens = max(ceil(send.estimate(request)), 0)
        input_cost = send.price(Usage(self.tokens))
        self.has_price = input_cost is not None
        self._input_cost = input_cost or 0

        self._send = send
        self._window = send.window or LARGEST_WINDOW
        self._output_cap = send.output_cap(request)

    def at_most(self, precedent: Precedent | None) -> float | None:
        """What to reserve. None if it could be anything."""
        if precedent is None:  # a listed price may be that of another server
            return self._bound(self._window) if self._send.llm.prices else None
        bound = self._bound(self._most_input(), precedent.markup)
        beyond_input = self._beyond_input(precedent)
        if beyond_input <= self._price(0, self._output_cap or self._window):
            return bound
        return bound + beyond_input * (1 + MARGIN / precedent.answered)

    def likely(self, precedent: Precedent | None) -> float:
        """What to count if nobody ever learns its cost."""
        if precedent is None:
            return self._input_cost + self._price(0, self._output_cap or 0)
        return self._input_cost + self._beyond_input(precedent)

    def _bound(self, input_tokens: int, markup: float = 1) -> float:
        tiers = self._send.llm.prices.tiers.values() if self._send.llm.prices else ()
        return max([SURCHARGE, markup, *tiers]) * self._price(input_tokens, self._output_cap or self._window)

    def _most_input(self) -> int:
        request = self.request
        files = (file for message in request.messages for file in message.attachments)
        if not all(file.is_text for file in files):  # a small PDF may have many pages
            return self._window
        size = BYTES_PER_TOKEN * estimate_tokens(request.messages, request.tools) + len(str(request.output_schema))
        return min(max(ceil(size), self.tokens) + OVERHEAD_TOKENS, self._window)

    def _price(self, input_tokens: int, output_tokens: int) -> float:
        return self._send.price(Usage(input_tokens, output_tokens)) or 0

    def with_outcome(self, precedent: Precedent | None, usage: Usage) -> Precedent:
        answered, beyond_input, tokens, markup = precedent or Precedent()
        beyond_input = max(beyond_input, usage.cost - self._input_cost)
        if price := self._price(usage.input_tokens, usage.output_tokens):
            markup = max(markup, usage.cost / price)
        return Precedent(answered + 1, beyond_input, max(tokens, self.tokens), markup)

    def _beyond_input(self, precedent: Precedent) -> float:
        if self.has_price:
            return precedent.beyond_input
        growth = (self.tokens + OVERHEAD_TOKENS) / (precedent.tokens + OVERHEAD_TOKENS)
        return precedent.beyond_input * max(growth, 1)
