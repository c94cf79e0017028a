"""`serve`, `mcp` and `worker`, which run until they are stopped."""

from argparse import Namespace

from openagents.cli.common import load
from openagents.server import commands


def serve(args: Namespace) -> None:
    commands.serve(load(args.config), args)


def mcp(args: Namespace) -> None:
    commands.mcp(load(args.config), args)


def worker(args: Namespace) -> None:
    from openagents.builtins.runners.temporal import work

    work(load(args.config))
