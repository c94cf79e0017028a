from pathlib import Path

import anyio

from openagents import Attachment, tool


@tool(approval=lambda amount: amount > 10)
def refund(amount: int, receipt: str) -> dict:
    """Refund an amount."""
    print("Stray output, which must not reach an MCP client.", flush=True)
    Path(receipt).write_text(str(amount))
    return {"refunded": amount}


@tool
async def wait_for(path: str) -> str:
    """Wait until a file exists, noting beside it when the wait starts and ends."""
    Path(f"{path}.started").touch()
    try:
        while not Path(path).exists():
            await anyio.sleep(0.01)
    finally:
        Path(f"{path}.ended").touch()
    return "arrived"


@tool
def logo() -> Attachment:
    """Show the logo."""
    return Attachment("image/png", "aGk=")
