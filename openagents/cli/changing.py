"""`fork`, `settle`, `send` and `erase`."""

from argparse import Namespace
from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from openagents import ConfigError, Runtime
from openagents.cli import deciding
from openagents.cli.common import command_line, existing, load, print_json, standing
from openagents.cli.event_data import event_data
from openagents.display.text import count, exact

Report = tuple[dict[str, Any], str]  # for --json, and for a person


def fork(args: Namespace) -> None:
    async def change(runtime: Runtime) -> Report:
        calls = await runtime.fork(args.session, args.to, args.turn)
        turns = info.turns if (info := await runtime.session(args.to)) else 0
        text = f'Session "{exact(args.to)}" begins with {count(turns, "turn")}.'
        if calls or args.turn is not None:  # otherwise "no side effects" would seem to speak of the copied turns
            text += f" {standing(calls)}"
        return {"session_id": args.to, "turns": turns, "calls": calls}, text

    _apply(change, args)


def settle(args: Namespace) -> None:
    given = deciding.outcomes(args)
    if not given:
        raise ConfigError("Say what happened to a call, with --result, --result-json or --error.")
    if len(outcomes := dict(given)) < len(given):
        raise ConfigError("A call is settled twice. Give each call id to one option.")

    async def change(runtime: Runtime) -> Report:
        await runtime.settle(args.session, outcomes, by=args.by)
        info = await existing(runtime, args.session)
        text = f"Settled {count(len(outcomes), 'call')}, which leaves {len(info.in_doubt)} in doubt."
        if info.status in ("paused", "unfinished"):
            text += f" Continue the run with: {command_line('resume', args.config, args.session)}"
        return {"session_id": args.session, "settled": [*outcomes], "in_doubt": info.in_doubt}, text

    _apply(change, args, store_only=True)


def send(args: Namespace) -> None:
    data = event_data(args)

    async def change(runtime: Runtime) -> Report:
        info = await existing(runtime, args.session)
        awaited = sorted({name for each in (info, *info.background) for name in each.waits_for})
        is_new = await runtime.send(args.session, args.name, data, key=args.key)
        text = f'Sent "{exact(args.name)}" to session "{exact(args.session)}".'
        if not is_new:
            text = f'Session "{exact(args.session)}" has had an event with that key, so this one was not stored.'
        elif args.name in awaited:
            resume = command_line("resume", args.config, args.session)
            text += f" Its run goes on under `serve` or `worker`, or with: {resume}"
        else:
            others = f" It waits for: {exact(', '.join(awaited))}." if awaited else ""
            text += f" Nothing there waits for it yet, so it is kept.{others}"
        return {"session_id": args.session, "name": args.name, "new": is_new}, text

    _apply(change, args, store_only=True)


def erase(args: Namespace) -> None:
    if not args.where and args.older_than is None:
        raise ConfigError("Say which sessions to erase, with --where KEY=VALUE, --older-than AGE or both.")
    if len(where := dict(args.where)) < len(args.where):
        raise ConfigError("--where names a key twice, and a session has only one value for it. Erase each in turn.")

    async def change(runtime: Runtime) -> Report:
        erased = await runtime.erase(where=where or None, older_than=args.older_than)
        return {"erased": erased}, f"Erased {count(erased, 'session')}."

    _apply(change, args)


def _apply(change: Callable[[Runtime], Awaitable[Report]], args: Namespace, store_only: bool = False) -> None:
    """Going back needs the whole config: its tools say which calls only read, and its memories must forget."""

    async def main() -> Report:
        async with Runtime(load(args.config, store_only=store_only)) as runtime:
            if "session" in args:
                await existing(runtime, args.session)
            return await change(runtime)

    data, text = anyio.run(main)
    if args.json:
        print_json(data)
    else:
        print(text)
