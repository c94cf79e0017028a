"""The commands and their arguments. Each names the function that runs it, which is imported on use."""

from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from datetime import timedelta
from pathlib import Path
from typing import Any

from openagents.cli import notes
from openagents.registry import METHODS
from openagents.server.arguments import add_mcp_arguments, add_serve_arguments


class ShowVersion(Action):
    def __call__(self, parser: ArgumentParser, namespace: Namespace, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print("openagents", version("openagents-sdk"))
        parser.exit()


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise ArgumentTypeError("give KEY=VALUE, such as tenant=acme")
    return key, value


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError("give a whole number, zero or more")
    return int(text)


def _age(text: str) -> timedelta:
    units = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}
    amount, unit = text[:-1], text[-1:]
    if not (amount.isdecimal() and len(amount) <= 6 and unit in units):
        raise ArgumentTypeError("give a whole number and one of the units s, m, h and d, such as 90d")
    return timedelta(**{units[unit]: int(amount)})


def _add_for_calls(parser: ArgumentParser, *options: tuple[str, str, str]) -> None:
    """Options that each take a call's id and a value."""
    for option, value, meaning in options:
        parser.add_argument(
            f"--{option}", metavar=("CALL_ID", value), nargs=2, action="append", default=[], help=meaning
        )


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="openagents", description="Run and inspect the agents of a JSON config.")
    parser.epilog = notes.OF_ALL
    parser.add_argument("--version", action=ShowVersion, nargs=0, help="show the version and exit")
    parser.set_defaults(command=None)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(name: str, function: str, summary: str, config: str | None = "the config file") -> ArgumentParser:
        added = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        added.epilog = notes.BY_COMMAND.get(name)
        added.set_defaults(command=function)
        if config:
            added.add_argument("config", metavar="CONFIG", help=config)
        return added

    init = command("init", "starter:init", "write a small working project", config=None)
    init.add_argument("folder", metavar="FOLDER", nargs="?", type=Path, default=Path(), help="default: this one")

    run = command("run", "running:run", "send one message, and stream the answer")
    run.add_argument("text", metavar="TEXT", help="the message, or - to read it from standard input")
    run.add_argument("--session", metavar="ID", help="the conversation to continue; without one, nothing is kept")
    meaning = "an image, a PDF or a text file to send with it; may be repeated"
    run.add_argument("--attach", metavar="FILE", action="append", default=[], help=meaning)

    chat = command("chat", "running:chat", "talk to an agent, approving its calls and answering its questions")
    chat.add_argument("--session", metavar="ID", help="the conversation to continue; default: a new one")

    sessions = command(
        "sessions", "stored:sessions", "list the stored sessions, with what they wait for and their calls in doubt"
    )
    sessions.add_argument("--session", metavar="ID", help="show this session's turns instead")
    meaning = "only those that are completed, closed, paused, waiting or unfinished; may be repeated"
    sessions.add_argument("--status", action="append", help=meaning)
    meaning = "only those with this metadata; may be repeated"
    sessions.add_argument("--metadata", metavar="KEY=VALUE", type=_pair, action="append", default=[], help=meaning)
    sessions.add_argument("--in-doubt", action="store_true", help="only those with a call whose outcome is unknown")
    sessions.add_argument("--search", metavar="WORDS", help="only those in which the user or the agent said these")
    sessions.add_argument("--limit", metavar="N", type=_whole, help="only the latest N")
    sessions.add_argument("--before", metavar="ID", help="the next page: those listed after this session")

    budgets = command("budgets", "spending:budgets", "show what each key of the budgets has spent in its period")
    meaning = "only the keys that have this value; may be repeated"
    budgets.add_argument("--metadata", metavar="KEY=VALUE", type=_pair, action="append", default=[], help=meaning)

    resume = command("resume", "running:resume", "continue a paused, waiting or interrupted run, or close it")
    resume.add_argument("--session", metavar="ID", required=True, help="the run's session")
    for decision in ("approve", "deny"):
        meaning = f"{decision} these calls; with no id, all that await a decision"
        resume.add_argument(f"--{decision}", metavar="CALL_ID", nargs="*", action="extend", help=meaning)
    resume.add_argument("--always", action="store_true", help="approve those tools' later calls in this session too")
    resume.add_argument("--reason", metavar="TEXT", help="what the model is told of the denied calls")
    _add_for_calls(
        resume,
        ("edit", "JSON", "approve the call, with this object in place of all its arguments"),
        ("result", "TEXT", "do not run the call, and give this as its result: the answer to a question, say"),
        ("result-json", "JSON", "as --result, for a result that is not text"),
        ("error", "TEXT", "do not run the call, and have it fail with this text"),
    )
    resume.add_argument("--by", metavar="NAME", help="who decided or asked for the undo, for the journal")
    resume.add_argument("--abandon", action="store_true", help="close the run; without --undo, what it did stands")

    settle = command("settle", "changing:settle", "record what really happened to calls in doubt")
    _add_for_calls(
        settle,
        ("result", "TEXT", "the call took effect, and this is its result"),
        ("result-json", "JSON", "as --result, for a result that is not text"),
        ("error", "TEXT", "the call did not take effect, for this reason"),
    )
    settle.add_argument("--by", metavar="NAME", default="", help="who found out, for the journal")

    send = command("send", "changing:send", "deliver an event to a session")
    send.add_argument("name", metavar="NAME", help="the event's name")
    send.add_argument("data", metavar="DATA", nargs="?", help="JSON, or - to read standard input; default: null")
    send.add_argument("--file", metavar="FILE", help="read the data from this file")
    send.add_argument("--key", metavar="KEY", help="names the event, so that sending it again stores nothing")

    erase = command("erase", "changing:erase", "delete the matching sessions, and what memories keep of their users")
    meaning = "the sessions with this metadata; may be repeated"
    erase.add_argument(
        "--where", "--metadata", metavar="KEY=VALUE", type=_pair, action="append", default=[], help=meaning
    )
    meaning = "only those that have been idle this long, such as 90d; users' memories then stay"
    erase.add_argument("--older-than", metavar="AGE", type=_age, help=meaning)

    attach = command("attach", "running:attach", "follow a run of any process; leaving does not stop it")
    stop = command("stop", "closing:stop", "stop a run of any process, and close it")
    meaning = "time for its started tools to finish (default: %(default)s)"
    stop.add_argument("--grace-s", metavar="S", type=float, default=5, help=meaning)
    rewind = command("rewind", "closing:rewind", "drop a session's latest turns, and list the calls that stand")
    rewind.add_argument("--turn", metavar="N", type=_whole, required=True, help="how many turns to keep")
    fork = command("fork", "changing:fork", "copy a session's turns to a new session")
    fork.add_argument("--to", metavar="ID", required=True, help="the new session")
    fork.add_argument("--turn", metavar="N", type=_whole, help="how many turns to copy; default: all that have ended")
    for each in (settle, send, attach, stop, rewind, fork):
        each.add_argument("--session", metavar="ID", required=True, help="the session")
    for each in (stop, rewind):
        each.add_argument("--by", metavar="NAME", help="who asked for the undo, for the journal")
    for each in (stop, rewind, resume):
        condition = "with --abandon: " if each is resume else ""
        meaning = f"{condition}undo the calls, and exit with status 4 if any stands"
        each.add_argument("--undo", action="store_true", help=meaning)
        meaning = f"{condition}only list the undos that would be tried, and what would stand"
        each.add_argument("--dry-run", action="store_true", help=meaning)
    for each in (attach, stop):
        each.add_argument("--run", metavar="ID", help="default: the session's last")

    trace = command("trace", "stored:trace", "show a stored run as a tree, with durations and tokens")
    trace.add_argument("--session", metavar="ID", help="default: the one used last")
    trace.add_argument("--run", metavar="ID", help="default: the session's last")
    trace.add_argument("--html", metavar="FILE", nargs="?", const="-", help="write a page to FILE, or standard output")

    evaluation = command("eval", "evaluating:command", "run the agent over cases, and score its answers")
    evaluation.add_argument("cases", metavar="CASES", help="a JSONL, JSON or CSV file")
    for option, value, meaning in (
        ("check", "MODULE:FUNCTION", "a check, looked for beside the config"),
        ("agent", "ID", "an agent to run; needed if the config has several"),
        ("baseline", "CONFIG", "another config, to compare with"),
        ("save", "FILE", "write the report as .html, .csv or .jsonl"),
    ):
        meaning = f"{meaning}; may be repeated"
        kind = Path if option == "save" else str
        evaluation.add_argument(f"--{option}", metavar=value, type=kind, action="append", default=[], help=meaning)
    evaluation.add_argument("--repeats", metavar="N", type=_whole, default=1, help="runs of each case (default: 1)")
    evaluation.add_argument("--concurrency", metavar="N", type=_whole, default=8, help="rows at a time (default: 8)")
    evaluation.add_argument("--store", metavar="FILE", help="keep the runs here, so that none is asked for twice")
    meaning = "exit with status 1 if a pass rate is under this, from 0 to 1"
    evaluation.add_argument("--min-pass-rate", metavar="RATE", type=float, default=0, help=meaning)
    evaluation.add_argument("--json", action="store_true", help="print JSON")

    export = command("export", "exporting:command", "write stored sessions as chat JSONL, for fine-tuning")
    export.add_argument("--session", metavar="ID", action="append", default=[], help="default: all; may be repeated")
    meaning = "only those with this metadata; may be repeated"
    export.add_argument("--metadata", metavar="KEY=VALUE", type=_pair, action="append", default=[], help=meaning)
    export.add_argument("--output", metavar="FILE", type=Path, help="default: standard output")

    check = command("check", "inspecting:check", "validate a config and build its plugins, calling nothing")
    meaning = "also replay the paused, waiting and unfinished runs, and list those that this code would strand"
    check.add_argument("--runs", action="store_true", help=meaning)

    listing = command("list", "inspecting:entries", "show the registry, with what was inferred", config=None)
    listing.add_argument("--kind", choices=[*METHODS], metavar="KIND", help=f"only one of: {', '.join(METHODS)}")

    schema = command("schema", "schema:command", "print the JSON Schema of a config, for editors", config=None)

    add_serve_arguments(command("serve", "services:serve", "serve the agents over HTTP"))
    add_mcp_arguments(command("mcp", "services:mcp", "offer the agents and tools to MCP clients"))
    command("worker", "services:worker", "wake waiting runs, start schedules, and execute the temporal runner's runs")

    for each in (run, chat):
        each.add_argument("--agent", metavar="ID", help="needed if the config has several")
    for each in (run, chat, resume):
        meaning = "add to the session's metadata; may be repeated"
        each.add_argument("--metadata", metavar="KEY=VALUE", type=_pair, action="append", default=[], help=meaning)
    for each in (listing, schema):
        each.add_argument("config", metavar="CONFIG", nargs="?", help="include this config's own plugins")
    for each in (run, resume, sessions, budgets, listing, settle, send, erase, attach, stop, rewind, fork):
        each.add_argument("--json", action="store_true", help="print JSON")
    return parser
