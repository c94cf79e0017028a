"""Counts the seeded bugs that `check_pattern` finds with no hints, and its false alarms on the sound patterns.

python -m tests.testing.seeded.measure bugs
python -m tests.testing.seeded.measure sound FIRST_SEED LAST_SEED
"""

import sys
from pathlib import Path

from openagents.testing import check_pattern
from tests.testing.seeded.bugs import BUGS

PATTERNS = sorted({name for name, _ in BUGS})


def search(query: str) -> str:
    """Search the web."""


def book(city: str) -> int:
    """Book a room, and give its number."""


TOOLS = [{"impl": search, "idempotent": True}, book]


def load(name, bug=None):
    path = Path(__file__).with_name(f"{name}.py")
    source = path.read_text(encoding="utf-8")
    if bug:
        sound, broken = BUGS[name, bug]
        assert source.count(sound) == 1
        source = source.replace(sound, broken)
    names = {"__name__": name}
    exec(compile(source, f"<{name}>" if bug else path, "exec"), names)
    return names["solve"]


def verdict(name, bug=None, **options):
    """The first lines of the failure, or None."""
    pattern = load(name, bug)
    try:
        check_pattern(pattern, [] if name == "voting" else TOOLS, **options)
    except AssertionError as error:
        return " ".join(str(error).splitlines()[:2])
    return None


if __name__ == "__main__":
    if sys.argv[1] == "bugs":
        for name, bug in BUGS:
            print(f"{name} {bug}: {verdict(name, bug, seed=0) or 'MISSED'}", flush=True)
    else:
        for seed in range(int(sys.argv[2]), int(sys.argv[3]) + 1):
            for name in PATTERNS:
                print(f"{name}, seed {seed}: {verdict(name, seed=seed) or 'passes'}", flush=True)
