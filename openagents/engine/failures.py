"""Exceptions as they cross the engine: pauses, groups, and failures that are journaled."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from openagents.errors import OpenAgentsError, PluginError, describe
from openagents.records import through_json


class Pause(BaseException):
    """Unwinds a run that awaits approval. It is no `Exception`, so that a pattern does not catch it."""


def sole(error: BaseException) -> BaseException:
    """The exception that matters in a group: a failure before a pause, and a pause before the rest."""
    if not isinstance(error, BaseExceptionGroup):
        return error
    leaves = [sole(inner) for inner in error.exceptions]
    return next((leaf for kind in (Exception, Pause) for leaf in leaves if isinstance(leaf, kind)), leaves[0])


@contextmanager
def blame(plugin: str) -> Iterator[None]:
    """Turn what a plugin raises into one plain exception under `OpenAgentsError`."""
    try:
        yield
    except (Exception, BaseExceptionGroup) as caught:
        error = sole(caught)
        if isinstance(error, Exception) and not isinstance(error, OpenAgentsError):
            raise PluginError(f"The {plugin} raised {describe(error)}") from error
        if error is caught:
            raise
        raise error from error.__cause__


def freeze(error: Exception) -> dict[str, Any]:
    plain = (str, int, float, bool, type(None))
    fields = {key: value for key, value in vars(error).items() if isinstance(value, plain)}
    types = [f"{kind.__module__}:{kind.__qualname__}" for kind in type(error).__mro__]
    return {"types": types, "args": through_json(error.args), "fields": fields, "message": describe(error)}


def thaw(frozen: dict[str, Any]) -> Exception:
    """The failure again, as the nearest class that is loaded. A journal never causes an import."""
    known: dict[str, type[Exception]] = {}
    unseen = [Exception]
    while unseen:
        kind = unseen.pop()
        known[f"{kind.__module__}:{kind.__qualname__}"] = kind
        unseen += reversed(type.__subclasses__(kind))
    for name in frozen["types"]:
        try:
            error = known[name].__new__(known[name], *frozen["args"])
        except (KeyError, TypeError, ValueError):
            continue
        error.args = tuple(frozen["args"])
        vars(error).update(frozen["fields"])
        return error
    return Exception(frozen["message"])
