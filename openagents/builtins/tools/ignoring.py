"""What a folder's `.gitignore` files leave out.

A rule is matched against an entry itself, and never through its parents, which a walk has judged already. pathspec
does both at once, and so hides what a pair such as `/*` and `!/src/` keeps.
"""

import fnmatch
import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

MAX_CHARS = 100_000
"""Characters that are read of a `.gitignore`."""


class Rule(NamedTuple):
    """`steps` has a glob for each part of a path."""

    steps: list[str]
    ignores: bool
    folders_only: bool

    def matches(self, parts: list[str]) -> bool:
        reached = {0}  # how many parts the steps so far can have taken
        for step in self.steps:
            if step == "**":
                reached = set(range(min(reached), len(parts)))
            else:
                reached = {at + 1 for at in reached if at < len(parts) and fnmatch.fnmatchcase(parts[at], step)}
            if not reached:
                return False
        return len(parts) in reached


class RuleFile:
    def __init__(self, folder: str, rules: list[Rule]) -> None:
        self._folder, self._rules = os.path.join(folder, ""), rules
        # Most entries match no rule, which one look at the name shows.
        self._may_match = re.compile("|".join(fnmatch.translate(rule.steps[-1]) for rule in rules)).match

    def ignores(self, entry: os.DirEntry[str]) -> bool | None:
        """What the last rule that matches says, if any does."""
        if self._may_match(entry.name):
            parts = entry.path.removeprefix(self._folder).split(os.sep)
            for rule in reversed(self._rules):
                if (not rule.folders_only or entry.is_dir(follow_symlinks=False)) and rule.matches(parts):
                    return rule.ignores
        return None


class Ignored:
    """Reads each folder's rules once. Make one for each call: they can change."""

    def __init__(self, root: Path) -> None:
        self._root = str(root)
        self._files: dict[str, list[RuleFile]] = {}

    def __call__(self, entry: os.DirEntry[str]) -> bool:
        verdicts = (file.ignores(entry) for file in self._files_over(os.path.dirname(entry.path)))
        return next((verdict for verdict in verdicts if verdict is not None), False)

    def _files_over(self, folder: str) -> list[RuleFile]:
        """The nearest first, since it outranks those above it."""
        if folder not in self._files:
            rules = [*_rules(os.path.join(folder, ".gitignore"))]
            above = [] if folder == self._root else self._files_over(os.path.dirname(folder))
            self._files[folder] = [RuleFile(folder, rules), *above] if rules else above
        return self._files[folder]


def _rules(path: str) -> Iterator[Rule]:
    if os.path.islink(path) or not os.path.isfile(path):  # git follows no link either
        return
    with suppress(OSError), open(path, encoding="utf-8-sig", errors="replace") as file:
        for line in file.read(MAX_CHARS).split("\n"):
            pattern = line.removeprefix("!").replace("\\ ", "[ ]").rstrip(" ").replace("[^", "[!")
            if line.startswith("#") or not pattern.strip("/"):
                continue
            steps = re.sub(r"\\(.)", lambda escape: glob.escape(escape[1]), pattern).removesuffix("/").split("/")
            if len(steps) == 1:  # with no slash, at any depth
                steps.insert(0, "**")
            if steps[-1] == "**":  # all that is inside, and not the folder itself
                steps.append("*")
            yield Rule([*filter(None, steps)], not line.startswith("!"), pattern.endswith("/"))
