"""What a folder's `.gitignore` files leave out."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pathspec import GitIgnoreSpec

MAX_CHARS = 1_000_000
MAX_WILDCARDS = 4  # each one more multiplies the time that a rule can take


class Ignored:
    """Reads each folder's rules once. Make one for each call: they can change."""

    def __init__(self, root: Path) -> None:
        self._root = str(root)
        self._rules: dict[str, list[tuple[str, GitIgnoreSpec]]] = {}

    def __call__(self, entry: os.DirEntry[str]) -> bool:
        return self.covers(entry.path, entry.is_dir(follow_symlinks=False))

    def covers(self, path: str, is_folder: bool) -> bool:
        if path == self._root:
            return False
        for folder, rules in self._rules_in(os.path.dirname(path)):
            verdict = rules.check_file(path[len(folder) :] + "/" * is_folder).include
            if verdict is not None:
                return verdict
        return False

    def _rules_in(self, folder: str) -> list[tuple[str, GitIgnoreSpec]]:
        """The nearest file's first, since it outranks those above it."""
        if folder not in self._rules:
            lines = [*_lines(os.path.join(folder, ".gitignore"))]
            own = [(os.path.join(folder, ""), GitIgnoreSpec.from_lines(lines))] if lines else []
            self._rules[folder] = own + ([] if folder == self._root else self._rules_in(os.path.dirname(folder)))
        return self._rules[folder]


def _lines(path: str) -> Iterator[str]:
    """Like git, this follows no link and passes over a rule that is not valid."""
    if os.path.islink(path) or not os.path.isfile(path):
        return
    with suppress(OSError), open(path, encoding="utf-8-sig", errors="replace") as file:
        for line in file.read(MAX_CHARS).split("\n"):
            with suppress(ValueError, re.error):
                if len(re.findall(r"\*\*/|\*", line)) <= MAX_WILDCARDS and GitIgnoreSpec.from_lines([line]):
                    yield line
