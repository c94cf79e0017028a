"""Text that a regular expression matches, with its open parts filled as a model might fill them."""

import re
import string
from collections.abc import Sequence
from importlib import import_module
from itertools import chain, zip_longest
from typing import Any

# The standard library's own reading of an expression. Hypothesis relies on it too, but draws only noise for `.*`.
parser, compiler = import_module("re._parser"), import_module("re._compiler")

MAX_MATCHES, MAX_REPEATS = 32, 1000
CHARACTERS = string.ascii_letters + string.digits + string.punctuation + " \n\t你"


def matches(expression: re.Pattern[str], fillers: Sequence[str]) -> list[str]:
    """First a usual match, then those that differ from it in one part. Earlier `fillers` are preferred."""
    texts = _sequence(parser.parse(expression.pattern, expression.flags), fillers, {})
    return [text for text in dict.fromkeys(texts) if expression.search(text)][:MAX_MATCHES]


def interleaved(lists: Sequence[Sequence[str]]) -> list[str]:
    """The first of each, then the second of each, and so on."""
    return [text for row in zip_longest(*lists) for text in row if text is not None]


def _sequence(tree: Any, fillers: Sequence[str], groups: dict[int, str]) -> list[str]:
    parts = [_part(tree[index : index + 1], fillers, groups) for index in range(len(tree))]
    usual = [options[0] for options in parts]
    changed = [
        ["".join([*usual[:index], option, *usual[index + 1 :]]) for option in options[1:]]
        for index, options in enumerate(parts)
    ]
    return ["".join(usual), *interleaved(changed)][: 2 * MAX_MATCHES]


def _part(tree: Any, fillers: Sequence[str], groups: dict[int, str]) -> list[str]:
    """The texts for a tree of one node."""
    kind, value = tree[0]
    match kind.name:
        case "LITERAL":
            return [chr(value)]
        case "ANY" | "IN" | "NOT_LITERAL":
            fitting = [*filter(compiler.compile(tree).fullmatch, CHARACTERS)] or [_first_of(value)]
            return [*fitting[:2], fitting[-1]]
        case "BRANCH":
            return interleaved([_sequence(branch, fillers, groups) for branch in value[1]])
        case "SUBPATTERN":
            texts = _sequence(value[-1], fillers, groups)
            groups[value[0]] = texts[0]
            return texts
        case "ATOMIC_GROUP":
            return _sequence(value, fillers, groups)
        case "GROUPREF":
            return [groups.get(value, "")]
        case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
            least, most, body = value
            inner, times = _sequence(body, fillers, groups), min(max(least, 1), MAX_REPEATS)
            absent = [""] if least == 0 else []
            if len(body) == 1 and body[0][0].name in ("ANY", "IN", "NOT_LITERAL"):
                return [*filter(compiler.compile(tree).fullmatch, fillers), *absent] or [inner[0] * times]
            repeated = [inner[0] * (times + 1)] if most > times else []
            return [inner[0] * times, *absent, *repeated, *(text * times for text in inner[1:])]
    return [""]  # an anchor or a lookaround, which the whole text is then held to


def _first_of(members: Any) -> str:
    """A character from a set that has none of the usual ones."""
    starts = chain(
        (value[0] for kind, value in members if kind.name == "RANGE"),
        (value for kind, value in members if kind.name == "LITERAL"),
    )
    return chr(next(starts, 0))
