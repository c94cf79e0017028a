"""The hook that caps what runs spend together, in all the processes of a store.

- `ledger`: what the store keeps for one key. `periods` says when it starts afresh.
- `caps`: how much that key may spend.
- `forecast`: what a request may cost, by its price and by those before it.
- `claim`: reserves that in the ledger, waits for room, and settles.
"""

import logging
from collections.abc import Mapping
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from openagents import ConfigError, Context, Host, Refused, Reply, Request, Send, hook
from openagents.builtins.hooks.budget.caps import Cap, CapOption
from openagents.builtins.hooks.budget.claim import Claim
from openagents.builtins.hooks.budget.forecast import Forecast
from openagents.builtins.hooks.budget.ledger import ERASED, STATE_NAME, Account
from openagents.builtins.hooks.budget.periods import Period
from openagents.journal import SharedState

IN_MEMORY = (
    "The budget is kept in memory, so it starts again from zero with each process. "
    'Give "session": "sqlite" to keep it, or "in_memory" if that is meant.'
)


class MissingBudgetKey(ConfigError, Refused):
    """It is a refusal too, so that a server tells its caller why."""


@hook(name="budget")
class Budget:
    """Cap what runs spend together, in every process of the store. Past the cap, a request raises `LimitExceeded`.

    Args:
        max_cost: The cap for each key and period. A function of the context, or "module:function", gives each key its
            own, before each request. Changing it keeps what has been spent.
        by: Keys of the session's metadata. Each set of their values has its own ledger. With none, all runs share one.
        period: When the spend starts again from zero. A week begins on Monday, and "none" never ends.
        timezone: An IANA name, such as "Europe/Oslo", for where periods begin.
        name: Keeps its ledgers apart. Budgets with the same `name`, `by` and `period` share theirs.
    """

    innermost = True

    def __init__(
        self,
        max_cost: CapOption,
        by: list[str] | None = None,
        period: Period = "none",
        timezone: str = "UTC",
        name: str = "",
        *,
        host: Host,
    ) -> None:
        """Each request reserves what it may cost, and goes if the spend and the others' reservations are below the cap.
        If only reservations are in its way, it waits, which counts towards no timeout.

        With a price, it reserves the most that its tokens can cost: a reply of `max_tokens`, or else of the model's
        whole window. So `max_tokens` lets more requests go together. What no price foretells, such as a server's
        searches or the cost of a model that has none, is reserved at the most that this key has seen, with a margin.
        Requests that exceed that together can pass the cap. Without `llm.prices`, a key's first request goes alone.

        A failed or stopped request counts at what it is known to have cost. If its process dies, it counts only if it
        had been handed to its provider, and then like the dearest before it. A model with no price must report its
        cost. If its first reply does not, that is a `ConfigError`, and it is not asked again. So is a reply in a
        service tier that nothing prices.

        `erase(where=...)` removes the values from each key that has all of `where`. Its spend stays under their hash,
        so the cap still holds if that user comes back.
        """
        try:
            self._zone = None if timezone == "UTC" else ZoneInfo(timezone)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ConfigError(
                f'timezone: there is no time zone {timezone!r:.100}. Give an IANA name, such as "Europe/Oslo".'
            ) from None
        self._cap = Cap(max_cost, host)
        self._host = host
        self._must_warn = host.config.session is None
        self._by = sorted({*(by or ())})
        self._period = period
        self._name = name
        self._reports_cost: dict[str, bool] = {}  # by origin, for the models that have no price
        self._unpriced_tiers: set[tuple[str, str, str]] = set()  # the `_pricing_of` each request served in one

    async def around_model(self, request: Request, send: Send, context: Context) -> Reply:
        account = self._account_of(context)
        forecast = Forecast(await send.preview(request), send)
        max_cost = await self._cap.of(context)

        state = send.shared_state(STATE_NAME, account.key)
        if self._must_warn and not getattr(state.store, "blocking", True):
            self._must_warn = False
            logging.getLogger("openagents").warning(IN_MEMORY)
        used = send.meter()
        async with Claim(state, account, max_cost, self._zone, forecast, send) as claim:
            if not forecast.has_price and self._reports_cost.get(send.origin) is False:  # perhaps while it waited
                raise _needs_price(send)
            if self._unpriced_tiers and _pricing_of(account, send) in self._unpriced_tiers:
                raise _needs_tier(send)
            try:
                reply = await send(request)
            finally:
                claim.usage = used
            if forecast.has_price and not used.is_priced:
                self._unpriced_tiers.add(_pricing_of(account, send))
                raise _needs_tier(send)
            if used.model_calls and not forecast.has_price:
                self._check_report(send, has_reported=used.is_priced or claim.has_precedent)
            claim.is_answered = bool(used.model_calls)  # or a hook inside this one has answered
        return reply

    async def forget_users(self, where: Mapping[str, str]) -> None:
        def is_theirs(stored: dict[str, Any]) -> bool:
            return where.items() <= Account(*stored["account"]).by.items()

        def forget(stored: dict[str, Any]) -> None:
            name, by, period = stored["account"]
            stored["account"] = Account(name, dict.fromkeys(by, ERASED), period)

        for key, stored in (await SharedState.all(self._host.store, STATE_NAME)).items():
            if is_theirs(stored):
                await SharedState(self._host.store, STATE_NAME, key).update(forget, erase_past=True)

    def _check_report(self, send: Send, has_reported: bool) -> None:
        """Only a reply shows whether a model with no price reports its cost. Once it has, silence means 0."""
        if has_reported:
            self._reports_cost[send.origin] = True
        elif not self._reports_cost.setdefault(send.origin, False):
            raise _needs_price(send)

    def _account_of(self, context: Context) -> Account:
        for key in self._by:
            if key not in context.metadata:
                raise MissingBudgetKey(
                    f'The budget is kept by "{key}", which this run\'s metadata lacks, so the model was not asked. '
                    f'Pass metadata={{"{key}": ...}}, or use a session that has it. On a server, authenticate must '
                    "return it, in a user's mapping or an Operator's where."
                )
        return Account(self._name, {key: context.metadata[key] for key in self._by}, self._period)


def _needs_price(send: Send) -> ConfigError:
    model = send.llm.model or send.llm.entry.name
    return ConfigError(
        f'The budget cannot count the model "{model}", which has no known price and reports no cost. '
        'Give its llm "prices": {"input": ..., "output": ...}, for a million tokens, or install the extra "prices".'
    )


def _pricing_of(account: Account, send: Send) -> tuple[str, str, str]:
    """With the key, since one tenant's choice of tier must stop no other."""
    return account.key, send.origin, repr(send.llm.prices)


def _needs_tier(send: Send) -> ConfigError:
    model = send.llm.model or send.llm.entry.name
    return ConfigError(
        f'The budget cannot count the model "{model}", which was served in a tier of unknown price. The log names it. '
        'Give its llm "prices" with the factor for that tier, as in "tiers": {"priority": 2}.'
    )
