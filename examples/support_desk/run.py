"""A refund that is asked for in one process and approved in the next, twice. It is paid once."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import anyio

from openagents import ApprovalRequired, Runtime

CONFIG = Path(__file__).with_name("agent.json")


async def customer() -> None:
    # The mock model makes the call that "/tool" spells out, and answers with its result.
    async with Runtime.from_config(CONFIG) as runtime:
        print("Order:", await runtime.run("/tool order_status 7", session_id="ticket-1"))
        try:
            await runtime.run('/tool refund {"order_id": 7, "cents": 1500}', session_id="ticket-1")
        except ApprovalRequired as pause:
            print("Waiting for approval:", *(f"{call.tool} {call.params}" for call in pause.calls))


async def manager() -> None:
    async with Runtime.from_config(CONFIG) as runtime:
        for session in await runtime.sessions(unfinished=True):
            decisions = {call.id: True for call in session.calls}
            print("Approved:", await runtime.resume(session.session_id, decisions))
            print("Approved again:", await runtime.resume(session.session_id, decisions))
        print("Order:", await runtime.run("/tool order_status 7", session_id="ticket-1"))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for role in ROLES:
            print(f"--- A new process: the {role}", flush=True)
            subprocess.run([sys.executable, __file__, role], env={**os.environ, "DESK_DATA": folder}, check=True)
        print("--- The audit log")
        for line in Path(folder, "audit.jsonl").read_text(encoding="utf-8").splitlines():
            event = json.loads(line)
            if event["name"].startswith(("tool.", "approval.")):
                print(event["name"], event["data"]["tool"])


ROLES = {"customer": customer, "manager": manager}

if __name__ == "__main__":
    if len(sys.argv) > 1:
        anyio.run(ROLES[sys.argv[1]])
    else:
        main()
