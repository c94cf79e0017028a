"""The check of an answer whose type is a JSON Schema."""

from collections.abc import Callable
from typing import Any

from openagents import adapter


@adapter(name="json_schema")
def make_validator(schema: dict[str, Any]) -> Callable[[Any], None]:
    """Check answers against a JSON Schema in bounded time, since a server's clients may choose the schema."""
    from openagents.builtins.adapters.bounded_check import schema_validator  # slow to import

    return schema_validator(schema)
