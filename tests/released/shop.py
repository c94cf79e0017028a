"""The agents whose sessions are in tests/fixtures/shop-v2.db and shop-v2.sql. Releases old and new can run them."""

import os

import anyio

from openagents import Agent, Reply, Usage, tool
from openagents.testing import call

SCRIPT = "[await pay(cents=1), await refund(cents=2), await pay(cents=3)]"
ORDERS = {
    "pay": call("pay", cents=500),
    "pay slowly": call("pay", cents=500, bank="slow"),
    "pay fatally": call("pay", cents=500, bank="fatal"),
    "book slowly": call("book"),
    "refund": call("refund", cents=900),
    "read": call("chapter"),
    "script": call("run_code", code=SCRIPT),
}


class Shop:
    """The model makes the call that a message orders, and answers with its result. `ran` lists what the tools did."""

    def __init__(self, store, *, is_bank_faulty=False):
        self.store = store
        self.is_bank_faulty = is_bank_faulty
        self.ran = []
        self.requests = []

    async def model(self, request):
        self.requests.append(request)
        last = request.messages[-1]
        if last.role == "tool" and last.text.startswith("Chapter"):
            return Reply("Read.")
        if last.role == "tool" and not any(
            each.tool == "transfer_to_billing" for each in request.messages[-2].tool_calls
        ):
            return Reply(last.text)
        if any(spec.name == "transfer_to_billing" for spec in request.tools):
            return Reply(tool_calls=[call("transfer_to_billing")])
        said = [message.text for message in request.messages if message.role == "user"][-1]
        if order := ORDERS.get(said.splitlines()[-1]):
            return Reply(tool_calls=[call(order.tool, **order.params)], usage=Usage(output_tokens=5))
        return Reply("They read chapters.")

    def tools(self):
        @tool(timeout_ms=50 if self.is_bank_faulty else 30_000)
        async def pay(cents: int, bank: str = "good"):
            self.ran.append(f"pay {cents}")
            if self.is_bank_faulty and bank == "fatal":
                os._exit(0)
            if self.is_bank_faulty and bank == "slow":
                await anyio.sleep_forever()
            return f"paid {cents}"

        @tool(idempotent=True, timeout_ms=50)
        async def book():
            await anyio.sleep_forever()

        @tool(approval=True)
        async def refund(cents: int):
            self.ran.append(f"refund {cents}")
            return f"refunded {cents}"

        @tool(read_only=True)
        async def chapter():
            return "Chapter. " + "It was dark. " * 80

        return [pay, book, refund, chapter]

    def clerk(self, **options):
        return Agent(**{"id": "clerk", "llm": self.model, "tools": self.tools(), "session": self.store, **options})

    def coder(self):
        return self.clerk(id="coder", pattern="code_act")

    def reader(self):
        llm = {"provider": self.model, "context_window": 1200}
        return self.clerk(id="reader", llm=llm, runtime={"compaction": "summarize"})

    def triage(self):
        billing = Agent(id="billing", llm="inherit", tools=self.tools())
        return self.clerk(id="triage", tools=[], handoffs=[billing])
