"""`openagents serve` and `openagents mcp`."""

from argparse import ArgumentParser, Namespace
from importlib import import_module
from typing import Any

from openagents.builtins.extras import require


def add_serve_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")


def add_mcp_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--port", type=int, help="serve HTTP at /mcp on this port, instead of stdio")


def serve(config: Any, args: Namespace) -> None:
    require("hypercorn", "serve")
    import_module("openagents.server.listening").serve(config, args)


def mcp(config: Any, args: Namespace) -> None:
    require("mcp", "mcp")
    import_module("openagents.server.listening").mcp(config, args)
