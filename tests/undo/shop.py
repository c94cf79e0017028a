"""A service that can be asked what it did, and that can take it back."""

import anyio

from openagents import Agent, Final, ToolCall, ToolError, tool


class Shop:
    """`faults` maps a step, such as "after book 1" or "before cancel 2", to an exception, or to a cancel scope.

    Each happens once. `ledger` has what really took effect, and `keys` each step's idempotency key.
    """

    def __init__(self, faults=None):
        self.faults = faults or {}
        self.ledger = []
        self.receipts = {}
        self.keys = {}
        self.asked = []

    async def _step(self, name):
        fault = self.faults.pop(name, None)
        if isinstance(fault, anyio.CancelScope):
            fault.cancel()
            await anyio.sleep_forever()
        if isinstance(fault, anyio.Event):
            fault.set()
            await anyio.sleep_forever()
        if fault:
            raise fault

    async def _act(self, name, context):
        self.keys[name] = context.idempotency_key
        await self._step(f"before {name}")
        self.ledger.append(name)
        self.receipts[context.idempotency_key] = f"receipt for {name}"
        await self._step(f"after {name}")
        return f"receipt for {name}"

    def tool(self, *, reconciles=True, undoes=True, reconciles_undo=False, **options):
        async def look_up(item: int, context):
            self.asked.append(item)
            await self._step(f"look up {item}")
            if context.idempotency_key not in self.receipts:
                raise ToolError("The shop has no such order.")
            return self.receipts[context.idempotency_key]

        @tool(**({"reconcile": look_up} if reconciles_undo else {}))
        async def cancel(item: int, result: str, context):
            assert result == f"receipt for book {item}" == self.receipts[context.original_key]
            await self._act(f"cancel {item}", context)

        async def book(item: int, context) -> str:
            return await self._act(f"book {item}", context)

        return {
            "impl": book,
            "reconcile": look_up if reconciles else None,
            "undo": cancel if undoes else None,
            **options,
        }


def approve() -> str:
    return "approved"


async def script(context):
    """Does each word of the message: a number is booked, "undo" undoes, "wait" pauses and "fail" raises."""
    standing = None
    for word in context.input_text.split():
        if word == "undo":
            standing = items(await context.undo())
        elif word == "wait":
            yield ToolCall("approve")
        elif word == "fail":
            raise ValueError("no more rooms")
        elif word == "ask":
            await context.ask()
        else:
            yield ToolCall("book", {"item": int(word)})
    yield Final(standing)


def clerk(book, *, llm="mock", **fields):
    gate = {"impl": approve, "approval": True, "read_only": True}
    return Agent(llm=llm, pattern=script, tools=[book, gate], **fields)


def items(calls):
    return [call.params["item"] for call in calls]


def read_by(llm):
    return "\n".join(message.text for message in llm.requests[-1].messages)


async def cut_off(shop, step, work):
    """Await `work` until that step, and leave it there."""
    with anyio.CancelScope() as shop.faults[step]:
        await work
    assert step not in shop.faults
