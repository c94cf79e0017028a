"""Helpers that plugins and servers share with the core, so that theirs behave as its own do."""

from collections.abc import Mapping
from contextvars import ContextVar
from importlib.util import find_spec
from typing import Any

from openagents.attachments import checked_attachment, inline_text_files
from openagents.citations import moved_citations
from openagents.comparing import Comparer
from openagents.concurrency.forks import reset_after_fork
from openagents.concurrency.threads import call as call_without_blocking
from openagents.config.arguments import typed
from openagents.errors import ConfigError, InputRequired, public_text
from openagents.errors import describe as describe_error
from openagents.errors import sole as unwrap_group
from openagents.errors import suggest as did_you_mean
from openagents.messages import UndoNote, UserQuestion
from openagents.protocols import only_delegates, only_relays
from openagents.registry import RegistryEntry
from openagents.statuses import SAFE_METHODS, is_turned_away
from openagents.tokens import estimate_tokens

__all__ = [
    # errors
    "public_text",
    "describe_error",
    "unwrap_group",
    "did_you_mean",
    "require_extra",
    # tools
    "call_without_blocking",
    "typed_arguments",
    "only_delegates",
    "InputRequired",
    "UserQuestion",
    "UndoNote",
    "SAFE_METHODS",
    "is_turned_away",
    # patterns
    "only_relays",
    # requests
    "server_address",
    "estimate_tokens",
    "moved_citations",
    "checked_attachment",
    "inline_text_files",
    # processes
    "reset_after_fork",
    # stored runs
    "Comparer",
]

server_address: ContextVar[str] = ContextVar("server_address", default="")
"""In a run that a request to `create_app` began or resumed, the URL at which the client reaches that app."""


def typed_arguments(entry: RegistryEntry, params: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments as the tool's signature types them. Raises pydantic's `ValidationError`."""
    return typed(entry.signature, params) if entry.signature else dict(params)


def require_extra(module: str, extra: str) -> None:
    """Fail at load if that extra of this package is missing, without paying for its import."""
    try:
        found = find_spec(module) is not None
    except ModuleNotFoundError:
        found = False
    if not found:
        raise ConfigError(f'this needs the "{extra}" extra, since {module} is not installed. {_how_to_add(extra)}')


def _how_to_add(extra: str) -> str:
    """Installing this package again from its URL could bring a newer release, which would upgrade the user's store."""
    from importlib import metadata  # slow to import

    try:
        requirements = [line.partition(";") for line in metadata.requires("openagents-sdk") or ()]
    except metadata.PackageNotFoundError:
        requirements = []
    markers = f"extra == '{extra}'", f'extra == "{extra}"'
    packages = " ".join(f'"{package.strip()}"' for package, _, marker in requirements if marker.strip() in markers)
    in_a_clone = f'In your clone of the project, use uv run --extra {extra} ..., or run: pip install ".[{extra}]"'
    return f"{in_a_clone}. Without a clone, run: pip install {packages}" if packages else in_a_clone
