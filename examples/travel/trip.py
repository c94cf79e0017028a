"""Usage: python trip.py book TRIP CITY | stop TRIP | cancel TRIP | finish"""

import sys
from pathlib import Path

import anyio

from openagents import Run, RunClosed, Runtime

CONFIG = Path(__file__).with_name("agent.json")


async def main(arguments: list[str]) -> None:
    async with Runtime.from_config(CONFIG) as runtime:
        match arguments:
            case ["book", trip, city]:
                await report(await runtime.start(f"Book a trip to {city}", session_id=trip))
            case ["stop", trip]:
                run = await runtime.attach(trip)
                await run.stop(grace_s=0, undo=True)
                await report(run)
            case ["cancel", trip]:
                standing = await runtime.rewind(trip, 0, undo=True)
                print("Undone:", *(call.tool for call in standing.undone))
                for call in standing:
                    print(f"{call.tool} stands. {standing.reasons[call.id]}")
            case ["finish"]:
                for run in await runtime.recover():
                    await report(run)
            case _:
                print(__doc__)


async def report(run: Run[str]) -> None:
    try:
        result = await run.result()
        print(result.output or f"Waiting for a decision on {result.calls}")
    except RunClosed as closed:
        print(closed)


if __name__ == "__main__":
    anyio.run(main, sys.argv[1:])
