"""`serve`, `mcp` and `worker`, which run until they are stopped."""

import socket
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

from openagents import OpenAgentsError
from openagents.cli.common import load, report
from openagents.server import commands
from openagents.server.reloading import Supervisor, supervise
from openagents.toolkit import require_extra


def serve(args: Namespace) -> None:
    if not args.reload:
        return commands.serve(load(args.config), args)
    require_extra("watchfiles", "serve")
    with commands.listen(load(args.config), args) as listener:
        supervise(Path(args.config), listener, partial(_serve_until_replaced, args))


def _serve_until_replaced(args: Namespace, listener: socket.socket, supervisor: Supervisor) -> None:
    try:
        commands.serve_on(listener, load(args.config), args, supervisor.until_replaced)
    except (OpenAgentsError, OSError) as error:
        report(error)
        sys.exit(1)


def mcp(args: Namespace) -> None:
    commands.mcp(load(args.config), args)


def worker(args: Namespace) -> None:
    from openagents.builtins.runners.temporal import work

    work(load(args.config))
