"""Checks a `runtime.compaction` that is a function."""

import inspect
from pathlib import Path
from typing import Any

from openagents.config.source import import_path
from openagents.errors import ConfigError


def checked_compaction(given: Any, folder: Path) -> Any:
    """The name of a builtin compaction, or the function. An import path comes as {"impl": path}."""
    if isinstance(given, str):
        return given
    function = given["impl"] if isinstance(given, dict) else given
    if isinstance(function, str):
        function = import_path(function, folder)
    try:
        signature = inspect.signature(function)
        names = ["messages", "room"]
        if "context" in signature.parameters:
            names.append("context")
        signature.bind(**dict.fromkeys(names))
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"a compaction is a function of messages, room and optionally context, by those names: {error}."
        ) from None
    return function
