"""Fills in `${VAR}`, and asks the adapters about every other placeholder."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from openagents import registry
from openagents.adapters import first_answer
from openagents.config.source import MAX_DEPTH
from openagents.errors import ConfigError
from openagents.signatures import Location

PLACEHOLDER = re.compile(r"\$(\$?)\{([^{}]*)\}")
VARIABLE = re.compile(r"([A-Za-z_]\w*)(?::-(.*))?", re.DOTALL)


class Expanded(str):
    """Text that came from a variable, and so may stand for a number."""


@dataclass(frozen=True)
class Placeholder:
    """A `${...}` that the environment does not fill, as an adapter's `fill_placeholder` is given it.

    Attributes:
        text: What is between the braces.
        place: The keys and indexes that lead to it in `config`.
        config: The config as it is written.
        folder: The config's folder.
        env: The environment, with the `.env` file.
    """

    text: str
    place: Location
    config: Mapping[str, Any] = field(repr=False)
    folder: Path
    env: Mapping[str, str] = field(repr=False)

    def as_variable(self, text: str) -> str | None:
        """The value of "NAME" or "NAME:-default", and None for other text. Raises `ConfigError` if it has none."""
        variable = VARIABLE.fullmatch(text)
        if variable is None:
            return None
        name, default = variable.groups()
        if name not in self.env and default is None:
            raise ConfigError(f"the variable {name} is not set. Set it, add it to .env, or write ${{{name}:-default}}.")
        return self.env.get(name) or default or ""


def expand(raw: dict[str, Any], env: Mapping[str, str], folder: Path, report: Callable[[Location, str], None]) -> Any:
    """Fill in `${VAR}` and `${VAR:-default}`. `$${` is a literal `${`, and what nobody fills stays as it is."""

    def fill(at: Location, match: re.Match[str]) -> str:
        escaped, text = match.groups()
        if escaped:
            return match[0].removeprefix("$")
        try:
            value = _value_of(Placeholder(text, at, raw, folder, env))
        except ConfigError as error:
            for problem in error.problems:
                report(at, problem)
            return match[0]
        return match[0] if value is None else value

    def walk(value: Any, at: Location) -> Any:
        if len(at) > MAX_DEPTH:
            raise ConfigError(f"A config may nest {MAX_DEPTH} levels at most.")
        if isinstance(value, dict):
            return {key: walk(item, (*at, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [walk(item, (*at, index)) for index, item in enumerate(value)]
        if isinstance(value, str) and "${" in value:
            return Expanded(PLACEHOLDER.sub(partial(fill, at), value))
        return value

    return walk(raw, ())


def _value_of(placeholder: Placeholder) -> str | None:
    variable = VARIABLE.fullmatch(placeholder.text)
    is_set = variable is not None and variable[1] in placeholder.env
    if not is_set:
        answer = first_answer(registry.adapters(), "fill_placeholder", placeholder)
        if answer is not None:
            return str(answer)
    return placeholder.as_variable(placeholder.text)
