"""Chooses among a toolset's tools by name or glob."""

import re
from collections.abc import Collection, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

from openagents import ConfigError


class Selection:
    """A tool may go by several names. Case is ignored, so that "delete *" cannot miss "DELETE /pets"."""

    def __init__(self, include: Sequence[str] | None, exclude: Sequence[str], approval: Sequence[str] | bool) -> None:
        self._patterns = {
            "include": ["*"] if include is None else include,
            "exclude": exclude,
            "approval": ["*"] * approval if isinstance(approval, bool) else approval,
        }

    def check(self, names: Collection[str]) -> None:
        """A misspelt name under `approval` or `exclude` would leave the real tool unguarded."""
        known = {name.lower() for name in names}
        for option, patterns in self._patterns.items():
            for pattern in patterns:
                if pattern.lower() not in known and not re.search(r"[*?\[]", pattern):
                    nearest = ", ".join(get_close_matches(pattern, set(names), cutoff=0)) or "none"
                    raise ConfigError(f'{option}: nothing is named "{pattern}". The nearest names: {nearest}.')

    def offers(self, *names: str) -> bool:
        return self._matches("include", names) and not self._matches("exclude", names)

    def needs_approval(self, *names: str) -> bool:
        return self._matches("approval", names)

    def _matches(self, option: str, names: Sequence[str]) -> bool:
        return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in self._patterns[option] for name in names)
