"""Imports from the optional extras."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from openagents import ConfigError


def require(module: str, extra: str) -> None:
    """Fail at load if the extra is missing, without paying for its import."""
    try:
        found = find_spec(module) is not None
    except ModuleNotFoundError:
        found = False
    if not found:
        raise ConfigError(
            f'this needs the "{extra}" extra, since {module} is not installed. '
            f'In your clone of the project, run: pip install ".[{extra}]", or with uv: uv run --extra {extra} ... '
            f'Without a clone: pip install "openagents-sdk[{extra}] @ git+URL"'
        )


def load(module: str, extra: str) -> Any:
    require(module, extra)
    return import_module(module)
