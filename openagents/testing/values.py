"""Values for a JSON Schema, chosen one difference at a time."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import hypothesis
import jsonschema
import referencing
from hypothesis_jsonschema import from_schema

HUGE = "All work and no play makes a dull agent, " * 2500
FOREIGN = "你好，世界 🌍 ñß\u2028"
MARKUP = '{0} {x} %s \\1 "it\'s" <b>\n\n- 1. a: b'
FORMATS = {
    "date": "2030-01-02",
    "date-time": "2030-01-02T03:04:05Z",
    "time": "03:04:05Z",
    "duration": "PT1S",
    "uuid": "00000000-0000-4000-8000-000000000000",
    "uri": "https://example.com/",
    "email": "a@example.com",
}
MAX_DEPTH, MAX_VARIANTS = 5, 24
Schema = dict[str, Any]


def variants(schema: Schema, text: str = "text") -> list[Any]:
    """Values that fit: first an agreeable one, with `text` for its strings, then edge cases of it."""
    values: list[Any] = json.loads(_fitting(json.dumps(schema), text))
    return values


def validator(schema: Schema) -> Any:
    # With a registry of its own, a "$ref" is never fetched from the network.
    return jsonschema.validators.validator_for(schema)(schema, registry=referencing.Registry())


@lru_cache(2048)
def _fitting(written: str, text: str) -> str:
    schema = json.loads(written)
    fits = validator(schema).is_valid
    distinct = {json.dumps(value): value for value in _candidates(schema, schema, text, 0)}
    values = [value for value in distinct.values() if fits(value)]
    return json.dumps(values[:MAX_VARIANTS] or _searched(written))


@lru_cache(256)
def _searched(written: str) -> list[Any]:
    """For constraints that `_candidates` does not follow, such as a regular expression."""
    quick = hypothesis.settings(database=None, derandomize=True, phases=[hypothesis.Phase.generate])
    with suppress(hypothesis.errors.HypothesisException):
        return [hypothesis.find(from_schema(json.loads(written)), lambda _: True, settings=quick)]
    return [{}]


def _candidates(schema: Any, root: Schema, text: str, depth: int) -> Iterator[Any]:
    def inner(part: Any) -> list[Any]:
        return [*_candidates(part, root, text, depth + 1)][:MAX_VARIANTS]

    if not isinstance(schema, dict) or depth > 4 * MAX_DEPTH:
        yield text
    elif "$ref" in schema:
        yield from inner((root.get("$defs") or root.get("definitions") or {}).get(schema["$ref"].rpartition("/")[2]))
    elif "const" in schema or "enum" in schema:
        yield from schema.get("enum", [schema.get("const")])
    elif options := schema.get("anyOf") or schema.get("oneOf"):
        each = [inner(option) for option in (options if depth < MAX_DEPTH else options[-1:])]
        yield from (value for values in each for value in values[:1])
        yield from (value for values in each for value in values[1:])
    elif isinstance(kind := schema.get("type", "object" if "properties" in schema else "string"), list):
        yield from inner({"anyOf": [{**schema, "type": one} for one in kind]})
    elif kind == "object":
        required = schema.get("required", [])
        parts = dict.fromkeys(required, schema.get("additionalProperties")) | schema.get("properties", {})
        fields = {name: inner(part) or [None] for name, part in parts.items() if depth < MAX_DEPTH or name in required}
        usual = {name: values[0] for name, values in fields.items()}
        yield usual
        for index in range(1, MAX_VARIANTS):
            yield from (usual | {name: values[index]} for name, values in fields.items() if index < len(values))
            if index == 1:
                yield {name: values[:2][-1] for name, values in fields.items() if name in required}
    elif kind == "array" and "prefixItems" in schema:
        yield [inner(part)[0] for part in schema["prefixItems"]]
    elif kind == "array":
        least = schema.get("minItems", 0)
        items = inner(schema.get("items")) if depth < MAX_DEPTH or least else []
        others = [
            next(_candidates(schema.get("items"), root, f"{text} {n}", depth + 1)) for n in range(least + 2) if items
        ]
        several = items[:1] + others
        yield from (several[: max(least, 1)], several[:least], several[: schema.get("maxItems")])
        yield from ([item, *others][: max(least, 1)] for item in items[1:])
    elif kind in ("integer", "number"):
        yield from _numbers(schema, kind)
    elif kind != "string":
        yield from (True, False) if kind == "boolean" else (None,)
    elif schema.get("format") in FORMATS:
        yield FORMATS[schema["format"]]
    elif "pattern" in schema:
        yield from _searched(json.dumps(schema))
    else:
        for value in (text, "", FOREIGN):
            yield value.ljust(schema.get("minLength", 0), ".")[: schema.get("maxLength")]


def _numbers(schema: Schema, kind: str) -> Iterator[float]:
    step = 1 if kind == "integer" else 0.001
    low = schema.get("minimum", schema.get("exclusiveMinimum", -math.inf) + step)
    high = schema.get("maximum", schema.get("exclusiveMaximum", math.inf) - step)
    for value in (high if high <= 100 else 1, 0, -1, 10, 100):
        yield min(max(value, low), high)
