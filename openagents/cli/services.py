"""`serve`, `mcp` and `worker`, which run until they are stopped."""

import socket
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

import anyio

from openagents import ConfigError, OpenAgentsError, Runtime
from openagents.cli.common import is_in_memory, load, note, report
from openagents.cli.process import tune_collector
from openagents.cli.signals import GRACE_S
from openagents.display.text import count
from openagents.server import commands
from openagents.server.reloading import Supervisor, supervise
from openagents.server.running import drain_on_signal
from openagents.server.upkeep import Upkeep
from openagents.toolkit import require_extra


def serve(args: Namespace) -> None:
    if not args.reload:
        return commands.serve(load(args.config), args)
    require_extra("watchfiles", "serve")
    with commands.listen(load(args.config), args) as listener:
        supervise(Path(args.config), listener, partial(_serve_until_replaced, args))


def _serve_until_replaced(args: Namespace, listener: socket.socket, supervisor: Supervisor) -> None:
    tune_collector()  # this is a new process
    try:
        commands.serve_on(listener, load(args.config), args, supervisor.until_replaced)
    except (OpenAgentsError, OSError) as error:
        report(error)
        supervisor.report_failure(str(error))
        sys.exit(1)


def mcp(args: Namespace) -> None:
    commands.mcp(load(args.config), args)


def worker(args: Namespace) -> None:
    from openagents.builtins.runners import temporal

    config = load(args.config)
    runner = config.runner.entry.target
    if isinstance(runner, type) and issubclass(runner, temporal.TemporalRunner):
        return temporal.work(config)
    if is_in_memory(config):
        raise ConfigError(
            'A worker cannot reach the runs in another process\'s memory. Set "session" to "sqlite" or "postgres", '
            "or use `openagents serve`, which works on its own runs."
        )
    anyio.run(_work, Runtime(config))


async def _work(runtime: Runtime) -> None:
    drain = drain_on_signal(runtime, GRACE_S)
    async with runtime:
        await runtime.session("")  # a store that cannot be opened is an error, and not something to wait for
        note(f"Working, with {count(len(runtime.config.schedules), 'schedule')}.")
        async with Upkeep(runtime).lifespan():
            await drain()
