"""Test your own agents and plugins. The checks and the strategies need the `testing` extra."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from openagents.builtins.extras import require
from openagents.testing.script import call, scripted

if TYPE_CHECKING:
    from openagents.testing.stores import check_session_store

__all__ = ["call", "scripted", "check_session_store"]

_ON_USE = {"check_session_store": "stores"}


def __getattr__(name: str) -> Any:
    if name not in _ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for module in ("hypothesis", "hypothesis_jsonschema", "time_machine", "trio"):
        require(module, "testing")
    loaded = import_module(f"{__name__}.{_ON_USE[name]}")
    return loaded if name == _ON_USE[name] else getattr(loaded, name)
