"""Plugins for a JSON config, which keep their ledger in a file, so that any process may run them."""

import json
import os
from pathlib import Path

import anyio

from openagents import Final, ToolCall, ToolError


def entries(ledger):
    path = Path(ledger)
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def steps(ledger):
    return [entry["step"] for entry in entries(ledger)]


def _write(ledger, step):
    with open(ledger, "a") as file:
        print(json.dumps({"step": step, "pid": os.getpid()}), file=file)


async def book(item: str, ledger: str) -> str:
    _write(ledger, f"book {item}")
    if item == "slow":
        await anyio.sleep_forever()
    if item == "lost":
        raise TimeoutError
    return f"booked {item}"


def was_booked(item: str, ledger: str) -> str:
    _write(ledger, f"look up {item}")
    if f"book {item}" not in steps(ledger):
        raise ToolError("There is no such booking.")
    return f"booked {item}"


async def cancel(item: str, ledger: str) -> None:
    print("an undo that prints")
    if item == "held":
        _write(ledger, "holding")
        while not Path(ledger).with_name("go").exists():
            await anyio.sleep(0.02)
    if item == "final":
        raise ToolError("Too late.\n\x1b[2J[bold]")
    _write(ledger, f"cancel {item}")


def mail(ledger: str) -> str:
    _write(ledger, "mail")
    return "sent"


def confirm() -> str:
    return "confirmed"


async def errands(context):
    """A message is the ledger's path, a bar, and words: "wait" pauses, "fail" raises, "mail" mails and others book."""
    ledger, _, words = context.input_text.partition("|")
    result = None
    for word in words.split():
        if word == "wait":
            yield ToolCall("confirm")
        elif word == "fail":
            raise ValueError("no more rooms")
        elif word == "mail":
            yield ToolCall("mail", {"ledger": ledger})
        else:
            result = (yield ToolCall("book", {"item": word, "ledger": ledger}))["result"]
    yield Final(result)


def agent(**fields):
    tools = [
        {"impl": f"{__name__}:book", "undo": f"{__name__}:cancel", "reconcile": f"{__name__}:was_booked"},
        {"impl": f"{__name__}:mail"},
        {"impl": f"{__name__}:confirm", "approval": True, "read_only": True},
    ]
    return {"llm": "mock", "pattern": {"impl": f"{__name__}:errands"}, "tools": tools, **fields}
