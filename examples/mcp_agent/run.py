"""Three turns with the notes server. The mock model makes the call that "/tool" spells out."""

from pathlib import Path

import anyio

from openagents import ApprovalRequired, Runtime


async def main() -> None:
    async with Runtime.from_config(Path(__file__).with_name("agent.json")) as runtime:
        for message in ("/tool add_note Buy tea", "/tool list_notes", "/tool clear_notes"):
            try:
                print(await runtime.run(message, session_id="demo"))
            except ApprovalRequired as pause:
                print("Approving", *(call.tool for call in pause.calls))
                print(await runtime.resume("demo", {call.id: True for call in pause.calls}))


if __name__ == "__main__":
    anyio.run(main)
