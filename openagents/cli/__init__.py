"""The `openagents` command."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from pkgutil import resolve_name

from openagents import OpenAgentsError
from openagents.cli.arguments import build_parser
from openagents.cli.common import note, report
from openagents.cli.process import tune_collector
from openagents.cli.signals import outrun_abandoned_tools
from openagents.display.text import visible


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, by default the process's own, and return its exit status."""
    if argv is None:
        tune_collector()
    status = _run(argv)
    if argv is None:
        outrun_abandoned_tools(status)
    return status


def _run(argv: Sequence[str] | None) -> int:
    for stream, encoding in ((sys.stdin, "utf-8-sig"), (sys.stdout, "utf-8"), (sys.stderr, "utf-8")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors="strict" if stream is sys.stdin else "backslashreplace")
    parser = build_parser()
    args = parser.parse_args(argv)
    args.owns_process = argv is None
    if args.command is None:
        parser.print_help(sys.stderr)
        return 2
    if logging.lastResort:
        logging.lastResort.setFormatter(_Visible("warning: %(message)s"))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            status: int | None = resolve_name(f"openagents.cli.{args.command}")(args)
        sys.stdout.flush()
        return status or 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has all it wants, as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OpenAgentsError, OSError, UnicodeDecodeError) as error:
        report(error)
        return 1


class _Visible(logging.Formatter):
    """Log lines may quote a model."""

    def format(self, record: logging.LogRecord) -> str:
        return visible(super().format(record))
