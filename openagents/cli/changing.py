"""`stop`, `rewind` and `fork`."""

from argparse import Namespace
from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from openagents import Runtime
from openagents.cli.common import existing, load, print_json, standing
from openagents.display.text import count, exact

Report = tuple[dict[str, Any], str]  # for --json, and for a person


def stop(args: Namespace) -> None:
    async def change(runtime: Runtime) -> Report:
        run = await runtime.attach(args.session, args.run)
        stopped = await run.stop(args.grace_s)
        text = f"Run {exact(run.run_id)} {'was stopped' if stopped else 'had already ended'}."
        return {"session_id": args.session, "run_id": run.run_id, "stopped": stopped}, text

    _apply(change, args, store_only=True)


def rewind(args: Namespace) -> None:
    async def change(runtime: Runtime) -> Report:
        calls = await runtime.rewind(args.session, args.turn)
        text = f'Session "{exact(args.session)}" now has {count(args.turn, "turn")}. {standing(calls)}'
        return {"session_id": args.session, "turns": args.turn, "calls": calls}, text

    _apply(change, args)


def fork(args: Namespace) -> None:
    async def change(runtime: Runtime) -> Report:
        calls = await runtime.fork(args.session, args.to, args.turn)
        turns = info.turns if (info := await runtime.session(args.to)) else 0
        text = f'Session "{exact(args.to)}" begins with {count(turns, "turn")}. {standing(calls)}'
        return {"session_id": args.to, "turns": turns, "calls": calls}, text

    _apply(change, args)


def _apply(change: Callable[[Runtime], Awaitable[Report]], args: Namespace, store_only: bool = False) -> None:
    """Going back needs the whole config: its tools say which calls only read, and its memories must forget."""

    async def main() -> Report:
        async with Runtime(load(args.config, store_only=store_only)) as runtime:
            await existing(runtime, args.session)
            return await change(runtime)

    data, text = anyio.run(main)
    if args.json:
        print_json(data)
    else:
        print(text)
