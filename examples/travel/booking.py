"""The agent's tools. Each says how to find out whether it happened, and how to take it back."""

import os

import httpx

from openagents import Context, ToolError, tool

SERVICES = f"http://127.0.0.1:{os.environ.get('TRAVEL_PORT', 8642)}"


async def send(path: str, context: Context, what: str = "") -> str:
    """Returns a receipt. The call's key goes along, so that the service can be asked about it later."""
    async with httpx.AsyncClient(base_url=SERVICES, timeout=60, trust_env=False) as client:
        response = await client.post(path, json={"key": context.idempotency_key, "what": what})
    if response.is_client_error:
        raise ToolError(response.text)
    return response.raise_for_status().text


async def ask_bank(context: Context) -> str:
    return await send("/bank/look_up", context)


async def ask_airline(context: Context) -> str:
    return await send("/airline/look_up", context)


@tool(reconcile=ask_bank)
async def refund(result: str, context: Context) -> None:
    await send("/bank/refund", context, result)


@tool(reconcile=ask_airline)
async def cancel(result: str, context: Context) -> None:
    await send("/airline/cancel", context, result)


@tool(reconcile=ask_bank, undo=refund)
async def pay(euros: int, context: Context) -> str:
    """Charge the customer's card."""
    return await send("/bank/charge", context, f"{euros} euros")


@tool(reconcile=ask_airline, undo=cancel)
async def book_flight(city: str, context: Context) -> str:
    """Book a seat."""
    return await send("/airline/flight", context, city)


@tool(reconcile=ask_airline, undo=cancel)
async def book_hotel(city: str, context: Context) -> str:
    """Book a room."""
    return await send("/airline/hotel", context, city)


@tool(idempotent=True)
async def give_up(context: Context) -> str:
    """Take back all that you have booked and charged for this trip."""
    if standing := await context.undo():
        return f"These could not be taken back: {', '.join(call.tool for call in standing)}."
    return "Everything was taken back."
