"""Makes docs/reference.md from the source: python -m tests.tools.reference

To change the page, change a docstring, a field's description or an argument's help. A key of the config, a field and
a limit are each described by a string on the line below it.
"""

import re
from pathlib import Path

from tests.tools.reference import api, commands, config, limits, plugins, routes
from tests.tools.reference.markdown import anchor, table

PAGE = Path(__file__).parents[3] / "docs" / "reference.md"
COMMAND = "python -m tests.tools.reference"
SECTIONS = [
    config.sections,
    plugins.sections,
    commands.sections,
    routes.sections,
    api.events,
    api.sections,
    api.records,
    limits.sections,
]


def render():
    body = "\n\n".join(block for section in SECTIONS for block in section() if block)
    return f"# Reference\n\n`{COMMAND}` generates this page from the source.\n\n{contents(body)}\n\n{body}\n"


def contents(body):
    entries = {}
    for level, heading in re.findall(r"^(##|###) (.+)$", body, re.M):
        if level == "##":
            links = entries[link(heading)] = []
        else:
            links.append(link(heading))
    return table(["Section", "Entries"], [[section, ", ".join(links)] for section, links in entries.items()])


def link(heading):
    return f"[{heading.removeprefix('class ').removeprefix('openagents ')}](#{anchor(heading)})"
