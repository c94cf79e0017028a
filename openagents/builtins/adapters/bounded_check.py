"""Checks values against a JSON Schema in bounded time, since a server's clients choose the schema."""

import json
import re
import time
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from typing import Any

import attrs
import jsonschema
import referencing
import regex
from jsonschema import ValidationError
from referencing.exceptions import Unresolvable

from openagents import ConfigError

BASE_CPU_S = 1
"""Seconds of CPU to check a schema, or an answer against it. An answer that takes longer does not fit."""
MAX_CPU_S = 10
"""Seconds of CPU for that check at most, however long the text."""
CHARS_PER_S = 50_000
"""Characters of text for which that check gets one more second."""
MAX_PATTERN_SIZE = 20_000
"""Parts in a schema's `pattern`, with its repeats written out."""
PATTERN_TOKEN = re.compile(
    r"""
    \(\?\#[^)]*\)? | \\. | \[\^?\]?(?:\\.|[^\]\\])*\]?  # a comment, an escape or a class: no syntax counts inside
    | (?P<recursion> \(\?(?:[R&]|[+-]?\d|P[>&]) )
    | \{ \s*+ (?P<least> \d[\d\s]*+ ) [\d\s,]*+ \}
    | \S
    """,
    re.DOTALL | re.VERBOSE,
)

_deadline: ContextVar[float] = ContextVar("deadline")


def schema_validator(schema: dict[str, Any]) -> Callable[[Any], None]:
    """Raises `ConfigError` for an unusable schema. The check raises `ValueError`, worded for the model."""
    try:
        kind = _bounded(jsonschema.validators.validator_for(schema))
        formats = jsonschema.FormatChecker(())
        formats.checks("regex", raises=ValueError)(lambda text: not isinstance(text, str) or bool(_compiled(text)))
        fault = _fault(kind(kind.META_SCHEMA, format_checker=formats), schema)
    except (TimeoutError, RecursionError, TypeError, AttributeError) as error:
        raise ConfigError('output_type is too large or too deep to check, or its "$schema" is no URL.') from error
    if fault:
        raise ConfigError(
            f"output_type is not valid JSON Schema, at {fault.json_path}: {fault.cause or fault.message!s:.300}."
        )
    # With a registry of its own, a "$ref" is never fetched from the network.
    validator = kind(schema, registry=referencing.Registry())

    def validate(value: Any) -> None:
        try:
            fault = _fault(validator, value)
        except (TimeoutError, RecursionError, MemoryError, OverflowError):
            raise ValueError("It is too costly to check against the schema. Give a shorter, simpler answer.") from None
        except Unresolvable as error:
            raise ValueError(f'The schema has a "$ref" that leads nowhere: {error.ref:.200}') from None
        if fault:
            raise ValueError(f"{fault.json_path}: {fault.message:.500}")

    return validate


def _fault(validator: Any, value: Any) -> Any:
    allowed = min(BASE_CPU_S + len(json.dumps(value)) / CHARS_PER_S, MAX_CPU_S)
    token = _deadline.set(time.thread_time() + allowed)
    try:
        return jsonschema.exceptions.best_match(validator.iter_errors(value))
    finally:
        _deadline.reset(token)


def _time_left() -> float:
    if (left := _deadline.get() - time.thread_time()) <= 0:
        raise TimeoutError
    return left


@cache
def _bounded(kind: Any) -> Any:
    """The same draft, with a look at the clock before each subschema, and no keyword that can take for ever."""
    keywords = {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": partial(_additional_properties, kind.VALIDATORS["additionalProperties"]),
        "uniqueItems": _unique_items,
    }
    bounded = jsonschema.validators.extend(kind, keywords)  # type: ignore[no-untyped-call]
    bounded.evolve = _evolve
    return bounded


def _evolve(validator: Any, **changes: Any) -> Any:
    """Called for each subschema. The library's own would return to the unbounded class on meeting "$schema"."""
    _time_left()
    return attrs.evolve(validator, **changes)


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Any, value: Any, schema: Any) -> Iterator[ValidationError]:
    for key in value if isinstance(value, dict) else ():
        for pattern, part in patterns.items():
            if _matches(pattern, key):
                yield from validator.descend(value[key], part, path=key, schema_path=pattern)


def _additional_properties(stock: Callable[..., Any], validator: Any, allowed: Any, value: Any, schema: Any) -> Any:
    """The library would match the patterns again, with no timeout, so it is shown only the keys that fit none."""
    patterns = schema.get("patternProperties")
    if patterns and isinstance(value, dict):
        value = {key: item for key, item in value.items() if not any(_matches(each, key) for each in patterns)}
    return stock(validator, allowed, value, {"properties": schema.get("properties", {})})


def _unique_items(validator: Any, wanted: bool, value: Any, schema: Any) -> Iterator[ValidationError]:
    """By hashing, where the library compares each pair."""
    if wanted and isinstance(value, list) and len(set(map(_hashable, value))) < len(value):
        yield ValidationError(f"{value!r} has non-unique elements")


def _hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return type(value) is bool, value  # in JSON, true is not 1


def _matches(pattern: str, text: str) -> bool:
    return _compiled(pattern).search(text, timeout=_time_left()) is not None


@lru_cache(64)
def _compiled(pattern: str) -> "regex.Pattern[str]":
    if len(pattern) > MAX_PATTERN_SIZE or _unrolled_size(pattern) > MAX_PATTERN_SIZE:
        raise ValueError(f"a pattern may have {MAX_PATTERN_SIZE:,} parts at most, with its repeats written out")
    try:
        return regex.compile(pattern, cache_pattern=False)
    except regex.error as error:
        raise ValueError(f"{pattern!r:.200} is not a regular expression: {error}") from None


def _unrolled_size(pattern: str) -> int:
    """Compiling has no timeout, and copies a repeated part once for each time that it must match."""
    groups = [0]
    last = 0
    for token in PATTERN_TOKEN.finditer(pattern):
        if token["recursion"]:  # it can fill the memory well within the timeout
            raise ValueError("a pattern may not call itself")
        if token[0] == "(":
            groups.append(0)
        elif token[0] == ")" and len(groups) > 1:
            last = groups.pop()
            groups[-1] += last
        elif token["least"] or token[0] == "+":
            copies = last * int("".join((token["least"] or "1").split()))
            groups[-1] += copies
        else:
            last = 1
            groups[-1] += 1
    return sum(groups)
