"""Reads docstrings and signatures as they are written, so that every version of Python gives the same page."""

import ast
import inspect
from functools import cache
from itertools import pairwise
from pathlib import Path

import docstring_parser

from tests.tools.reference.markdown import table

WIDTH = 100


@cache
def tree(path):
    return ast.parse(Path(path).read_text(encoding="utf-8"))


def definition(target):
    """The statement that defines a module's function or class."""
    body = tree(inspect.getmodule(target).__file__).body
    return [node for node in body if getattr(node, "name", None) == target.__name__][-1]


def assigned_name(node):
    if isinstance(node, ast.AnnAssign):
        return getattr(node.target, "id", None)
    if isinstance(node, ast.Assign):
        return getattr(node.targets[0], "id", None)
    return None


def attribute_docstrings(scope):
    """By name, the string that follows an assignment in a module or a class."""
    found = {}
    for node, following in pairwise(scope.body):
        is_text = isinstance(following, ast.Expr) and isinstance(getattr(following.value, "value", None), str)
        if assigned_name(node) and is_text:
            found[assigned_name(node)] = inspect.cleandoc(following.value.value)
    return found


def split(docstring):
    """Its prose, and by name what its section `Args` or `Attributes` says."""
    parsed = docstring_parser.parse(docstring or "", docstring_parser.DocstringStyle.GOOGLE)
    prose = (parsed.description or "").strip()
    if parsed.returns:
        prose += f"\n\nReturns: {parsed.returns.description}"
    return prose, {each.arg_name: each.description for each in parsed.params}


def meanings(heading, by_name):
    return table([heading, "Meaning"], [[f"`{name}`", text] for name, text in by_name.items()])


def after_summary(docstring):
    return inspect.cleandoc(docstring or "").partition("\n\n")[2]


def signature(node, name):
    """A code block. A long signature has a line for each parameter."""
    arguments = node.args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    parts = [*map(parameter, positional, defaults)]
    if arguments.posonlyargs:
        parts.insert(len(arguments.posonlyargs), "/")
    if arguments.vararg:
        parts.append(f"*{parameter(arguments.vararg)}")
    elif arguments.kwonlyargs:
        parts.append("*")
    parts += map(parameter, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        parts.append(f"**{arguments.kwarg.arg}")
    parts = [part for part in parts if part not in ("self", "cls")]

    is_context_manager = "asynccontextmanager" in decorators(node)
    start = f"async {name}" if isinstance(node, ast.AsyncFunctionDef) and not is_context_manager else name
    end = f" -> {annotation(node.returns)}" if node.returns and node.name != "__init__" else ""
    line = f"{start}({', '.join(parts)}){end}"
    if len(line) > WIDTH:
        line = f"{start}(\n" + "".join(f"    {part},\n" for part in parts) + f"){end}"
    return f"```py\n{line}\n```"


def decorators(node):
    return [ast.unparse(each) for each in node.decorator_list]


def annotation(node):
    return ast.unparse(node).strip("'")


def parameter(argument, default=None):
    text = argument.arg
    if argument.annotation:
        text += f": {annotation(argument.annotation)}"
    if default:
        text += f" = {ast.unparse(default)}"
    return text
