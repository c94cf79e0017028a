"""What depends on the caller: the shop, its orders, its model and its limits."""

import os
from dataclasses import dataclass
from pathlib import Path

from orders import Order, OrderStatus, Refund
from pydantic import PositiveInt
from stand_in import stand_in

from openagents import Context, Job, Refused

SHOPS = {"acme": ("Acme Kitchens", 20), "globex": ("Globex Home", 8)}  # the name, and the model calls a run may make
DUTIES = {
    "triage": "Hand the customer to billing or to tech.",
    "billing": "Look an order up before you refund it.",
    "tech": "Ask the customer what they see before you advise them.",
}


@dataclass
class Caller:
    shop: str
    orders: Path
    is_admin: bool


def prepare(job: Job) -> None:
    """The session keeps its metadata, so a resume in another process needs only the session's id."""
    tenant = job.metadata.get("tenant", "")
    if tenant not in SHOPS:
        raise Refused(f'Give the metadata "tenant", as one of: {", ".join(SHOPS)}.')
    shop, model_calls = SHOPS[tenant]
    folder = Path(__file__).parent / os.environ.get("DESK_DATA", ".openagents")
    job.deps = Caller(shop, folder / f"{tenant}.db", job.metadata.get("role") == "admin")
    job.limits = {"max_model_calls": model_calls}
    job.llm = stand_in
    if llm := os.environ.get(f"{tenant.upper()}_LLM"):
        provider, _, model = llm.partition(":")
        job.llm = {"provider": provider, "model": model, "api_key": os.environ[f"{tenant.upper()}_API_KEY"]}


def instructions(context: Context) -> str:
    return f"You work at the support desk of {context.deps.shop}. {DUTIES[context.agent_id]}"


def is_admin(context: Context) -> bool:
    return bool(context.deps.is_admin)


def order_status(order_id: int, context: Context) -> Order:
    """Look up an order."""
    return OrderStatus(context.deps.orders).invoke(order_id)


def refund(order_id: int, cents: PositiveInt, context: Context) -> str:
    """Pay back some or all of an order's price."""
    return Refund(context.deps.orders).invoke(order_id, cents)


def factory_reset(order_id: int, context: Context) -> str:
    """Reset the appliance of an order from afar. A real desk would call the maker's service here."""
    return f"{context.deps.shop} has reset the {order_status(order_id, context).item}."
