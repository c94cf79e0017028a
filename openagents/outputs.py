"""Typed output: the schema that a model is shown, and the check of what it answers."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from pydantic import PydanticUserError, ValidationError

from openagents.errors import ConfigError, OutputError
from openagents.journal.records import End, as_text, through_json
from openagents.signatures import Untitled, adapter, explain

WRAPPING = re.compile(r"(?s)\s*(?:<think>.*?</think>\s*)?(?:```(?:json)?)?")


class OutputType:
    """`schema` always describes an object, since providers demand one: other values go under "value"."""

    def __init__(
        self, declared: dict[str, Any], validate: Callable[[str], Any], adopt: Callable[[Any], Any] | None = None
    ) -> None:
        self.declared, self.schema, self._validate, self._adopt = declared, declared, validate, adopt
        root = declared.get("$defs", {}).get(declared.get("$ref", "").rpartition("/")[2])
        if isinstance(root, dict):
            self.schema = {**root, "$defs": declared["$defs"]}  # a recursive model
        self._wrapped = self.schema.get("type", "object" if "properties" in self.schema else None) != "object"
        if self._wrapped:
            inner = {key: value for key, value in declared.items() if key not in ("$defs", "definitions")}
            shape = {"properties": {"value": inner}, "required": ["value"], "additionalProperties": False}
            self.schema = {"type": "object", **shape, **{k: v for k, v in declared.items() if k not in inner}}
        self.instruction = f"Give your final answer as JSON alone, matching this schema:\n{as_text(self.schema)}"

    def _load(self, value: Any) -> Any:
        """Validate a value. Raises `ValueError`, worded for the model."""
        try:
            return self._validate(json.dumps(through_json(value)))
        except ValidationError as error:
            raise ValueError(explain(error)) from error

    def parse(self, content: Any) -> Any:
        """Validate an answer, which as text may be fenced, wrapped or a bare word."""
        if not isinstance(content, str):
            with suppress(ValidationError):  # an instance is taken as it is, and not validated twice
                if self._adopt:
                    return self._adopt(content)
            return self._load(content)
        text = WRAPPING.sub("", content, count=1).rstrip().removesuffix("```").strip()
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            try:
                return self._load(text)
            except ValueError as fault:
                raise ValueError(f"It is not valid JSON ({error}). {fault}") from error
        is_wrapped = self._wrapped and isinstance(value, dict) and value.keys() == {"value"}
        return self._load(value["value"] if is_wrapped else value)


def output_type(wanted: Any) -> OutputType | None:
    """For a type or a JSON Schema; None for plain text."""
    if wanted is None or wanted is str:
        return None
    if isinstance(wanted, dict):
        return _for_schema(json.dumps(through_json(wanted)))
    try:
        hash(wanted)
    except TypeError:
        return _for_type.__wrapped__(wanted)
    return _for_type(wanted)


def stored_output(end: End, wanted: Any) -> Any:
    """An ended run's output: as JSON, or as the wanted type."""
    try:
        return typed.parse(end.messages[-1].text) if (typed := output_type(wanted)) else end.output
    except ValueError as fault:
        raise OutputError(f"The stored output of this run is not of this type: {fault}") from fault


@lru_cache(256, typed=True)
def _for_type(wanted: Any) -> OutputType:
    try:
        typed = adapter(wanted)
        return OutputType(typed.json_schema(schema_generator=Untitled), typed.validate_json, typed.validate_python)
    except (PydanticUserError, NameError) as error:
        raise ConfigError(f"output_type {wanted!r} has no JSON form. Use plain data or a model.") from error


@lru_cache(256)
def _for_schema(text: str) -> OutputType:
    from openagents.schemas import schema_validator  # slow to import

    check = schema_validator(schema := json.loads(text))

    def validate(answer: str) -> Any:
        check(value := json.loads(answer))
        return value

    return OutputType(schema, validate)
