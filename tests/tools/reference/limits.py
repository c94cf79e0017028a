"""The fixed limits: each number at the top of a module that has a docstring."""

import ast
import re
from pathlib import Path

import openagents
from tests.tools.reference.markdown import table
from tests.tools.reference.source import assigned_name, attribute_docstrings, tree

PACKAGE = Path(openagents.__file__).parent
CORE = "runs"
# By folder. The first that holds a module is its subject.
SUBJECTS = {
    "builtins/tools": "builtin tools",
    "builtins/memories": "memories",
    "builtins/patterns": "patterns",
    "builtins/providers": "models",
    "builtins/hooks": "models",
    "builtins/stores": "stores",
    "builtins/runners": "runners",
    "server": "the server",
    "cli": "commands",
    "testing": "tests and evals",
    "evals": "tests and evals",
}
DESCRIBED_CONSTANT = re.compile(r'^[A-Z_]+ = .*\n"""', re.M)  # parsing every module would take a second


def sections():
    rows = {subject: [] for subject in (CORE, *SUBJECTS.values())}
    for path in sorted(PACKAGE.rglob("*.py"), key=Path.as_posix):
        if DESCRIBED_CONSTANT.search(path.read_text(encoding="utf-8")):
            subjects = [subject for folder, subject in SUBJECTS.items() if path.is_relative_to(PACKAGE / folder)]
            rows[subjects[0] if subjects else CORE] += limits_in(tree(path))
    yield "## Fixed limits"
    for subject, found in rows.items():
        yield f"### Limits of {subject}"
        yield table(["Limit", "What"], found)


def limits_in(module):
    described = attribute_docstrings(module)
    for node in module.body:
        if assigned_name(node) in described and isinstance(node.value, ast.Constant | ast.BinOp):
            value = eval(ast.unparse(node.value), {})  # arithmetic, such as 64 * 2**20
            yield [f"{value:,}".removesuffix(".0"), described[assigned_name(node)]]
