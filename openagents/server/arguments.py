"""The arguments of `serve` and `mcp`. Every command imports this, so it leaves the servers alone."""

from argparse import ArgumentParser, ArgumentTypeError

from openagents.server.access import KEY_VARIABLE, MAX_BODY_BYTES, MAX_RUNS

LOOPBACK = "127.0.0.1"


def add_serve_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    _add_shared_arguments(parser)
    meaning = "let pages of this origin call the server; repeatable"
    parser.add_argument(
        "--cors-origin", dest="cors_origins", metavar="ORIGIN", action="append", default=[], help=meaning
    )
    parser.add_argument("--reload", action="store_true", help="start again when the config or its plugins change")


def add_mcp_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--tool", action="append", default=[], metavar="ID", help="offer this tool too; repeatable")
    parser.add_argument("--port", type=int, help="serve HTTP at /mcp on this port, instead of stdio")
    _add_shared_arguments(parser)


def _add_shared_arguments(parser: ArgumentParser) -> None:
    add, default = parser.add_argument, " (default: %(default)s)"
    add("--host", default=LOOPBACK, help=f"the interface; any but loopback needs {KEY_VARIABLE}{default}")
    add("--allow-host", action="append", default=[], metavar="NAME", help="accept this Host and Origin; repeatable")
    add("--max-runs", type=_positive, default=MAX_RUNS, metavar="N", help=f"HTTP runs at once{default}")
    add("--max-body-bytes", type=_positive, default=MAX_BODY_BYTES, metavar="N", help=f"HTTP request size{default}")
    add("--grace-s", type=float, default=30, metavar="S", help=f"time for runs to finish after SIGTERM{default}")
    add("--authenticate", metavar="MODULE:FUNCTION", help="is given each HTTP request, and returns its caller")
    meaning = "let users address this agent; repeatable (default: the config's first)"
    add("--agent", dest="agents", action="append", metavar="ID", help=meaning)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise ArgumentTypeError("give a whole number above 0")
    return int(text)
