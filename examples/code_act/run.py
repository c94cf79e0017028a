"""A script pays invoices in a loop and pauses at a large one. Run this again, and a new process finishes the loop."""

import asyncio
from pathlib import Path

from openagents import Agent, ApprovalRequired, Reply, ToolCall, tool

SCRIPT = """
total = 0
invoices = await open_invoices()
for invoice in invoices:
    await pay(invoice["payee"], invoice["amount"])
    total += invoice["amount"]
f"Paid {len(invoices)} invoices, {total} in all."
"""


@tool(read_only=True)
def open_invoices():
    """The unpaid invoices, each with its payee and amount."""
    amounts = {"Acme": 120, "Birch": 80, "Cobalt": 5000, "Dune": 45}
    return [{"payee": payee, "amount": amount} for payee, amount in amounts.items()]


@tool(approval=lambda amount: amount > 1000)
async def pay(payee: str, amount: int):
    """Send money."""
    with Path("ledger.txt").open("a") as ledger:
        print(payee, amount, file=ledger)


def model(request):
    """Stands in for a model, so that the example needs no key."""
    if request.messages[-1].role == "tool":
        return Reply(request.messages[-1].text)
    return Reply(tool_calls=[ToolCall("run_code", {"code": SCRIPT})])


async def main():
    is_first_time = not Path("payments.db").exists()
    store = {"type": "sqlite", "config": {"path": "payments.db"}}
    agent = Agent(llm=model, pattern="code_act", tools=[open_invoices, pay], session=store)
    try:
        if is_first_time:
            print(await agent.run("Pay the open invoices.", session_id="payments"))
        else:
            waiting = (await agent.runtime.session("payments")).calls
            print(await agent.resume(session_id="payments", decisions={call.id: True for call in waiting}))
    except ApprovalRequired as pause:
        for call in pause.calls:
            print(f"{call.tool}({call.params}) awaits approval. Run this again to approve it.")


if __name__ == "__main__":
    asyncio.run(main())
