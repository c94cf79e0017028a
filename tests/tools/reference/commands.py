"""The command line, from its argument parser."""

from openagents.cli.arguments import build_parser
from tests.tools.reference.markdown import one_line, table


def sections():
    parser = build_parser()
    yield "## Commands"
    yield one_line(parser.epilog)
    [commands] = [action.choices for action in parser._actions if isinstance(action.choices, dict)]
    for name, command in commands.items():
        yield f"### openagents {name}"
        yield command.description
        actions = [action for action in command._actions if action.dest != "help"]
        yield table(["Argument", "Meaning"], [[f"`{usage(action)}`", meaning(action)] for action in actions])
        yield one_line(command.epilog or "")


def usage(action):
    value = action.metavar or action.dest.upper()
    if isinstance(value, tuple):
        value = " ".join(value)
    value = {0: "", "?": f"[{value}]", "*": f"[{value} ...]"}.get(action.nargs, value)
    return f"{', '.join(action.option_strings)} {value}".strip()


def meaning(action):
    text = action.help % vars(action)
    return f"{text} (required)" if action.required and action.option_strings else text
