"""OpenAPI's schemas as plain JSON Schema, for a request, and the check of a model's arguments against them."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from jsonschema import Draft7Validator, Draft202012Validator
from jsonschema.exceptions import best_match
from jsonschema.validators import extend

from openagents.builtins.tools.openapi.document import Document, Unusable, expect

Schema = dict[str, Any]

MAX_CHARS = 500_000
"""Characters of an operation's schemas."""
# The rest, such as titles, XML hints and extensions, would only cost tokens.
KEPT = {
    "type",
    "description",
    "enum",
    "const",
    "default",
    "format",
    "pattern",
    "examples",
    "contentMediaType",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "uniqueItems",
    "minProperties",
    "maxProperties",
}

# Patterns are left to the server: they are JavaScript's, and a slow one would stop the event loop.
Validator: Any = extend(Draft202012Validator, {"pattern": lambda *_: ()})  # type: ignore[no-untyped-call]


class Definition(NamedTuple):
    schema: Schema
    references: list[str]
    size: int


class Schemas:
    """References stay references, into each tool's `$defs`, so a cycle or a much-used schema is written once."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._names: dict[str, str] = {}
        self._taken: set[str] = set()
        self._definitions: dict[str, Definition] = {}

    def arguments(self, properties: dict[str, Any], required: list[str]) -> Schema:
        root = self._definition({"type": "object", "properties": properties, "required": required})
        definitions, waiting, size = {}, [*root.references], root.size
        while waiting and size <= MAX_CHARS:
            if (name := self._names[reference := waiting.pop()]) not in definitions:
                if reference not in self._definitions:
                    self._definitions[reference] = self._definition(self._resolved({"$ref": reference}))
                definitions[name], more, its_size = self._definitions[reference]
                waiting += more
                size += its_size
        if size > MAX_CHARS:
            raise Unusable(f"its schemas are too large for a model: the limit is {MAX_CHARS:,} characters.")
        schema = {"properties": {}, **root.schema, "additionalProperties": False}
        return schema | {"$defs": definitions} if definitions else schema

    def _resolved(self, node: Any) -> Schema:
        return {} if isinstance(node, bool) else self._document.resolved(node, "a schema")

    def _definition(self, node: Any) -> Definition:
        references: list[str] = []
        schema = self._converted(node, references)
        # Draft 7 says the same of the keywords that are kept, and is several times quicker to check against.
        if error := best_match(Draft7Validator(Draft7Validator.META_SCHEMA).iter_errors(schema)):
            raise Unusable(f"a schema is not valid at {error.json_path:.200}: {error.message:.200}.")
        return Definition(schema, references, len(json.dumps(schema)))

    def _converted(self, node: Any, references: list[str]) -> Any:
        if isinstance(node, bool):
            return node
        node = expect(node, dict, "a schema")
        schema = {key: value for key, value in node.items() if key in KEPT and (value is not None or key == "const")}
        if not isinstance(schema.get("examples", []), list):
            del schema["examples"]
        if "description" in schema:  # YAML reads `description: 404` as a number
            schema["description"] = str(schema["description"])
        if "$ref" in node:
            schema["$ref"] = f"#/$defs/{self._name(node['$ref'])}"
            references.append(node["$ref"])
        for key in ("items", "additionalProperties"):
            if key in node and "patternProperties" not in node:
                schema[key] = self._converted(node[key], references)
        for key in ("allOf", "anyOf", "oneOf", "prefixItems"):
            if parts := [self._converted(part, references) for part in expect(node.get(key), list, key)]:
                # Branches that a discriminator tells apart often overlap, which oneOf would refuse.
                schema["anyOf" if key == "oneOf" else key] = parts
        servers_own = self._read_only(node)
        if properties := expect(node.get("properties"), dict, "properties"):
            schema["properties"] = {
                name: self._converted(part, references) for name, part in properties.items() if name not in servers_own
            }
        required = node["required"] if isinstance(node.get("required"), list) else []
        if required := [name for name in dict.fromkeys(map(str, required)) if name not in servers_own]:
            schema["required"] = required
        return _from_version_3_0(schema, node.get("nullable") is True)

    def _read_only(self, node: Schema) -> set[str]:
        """The properties that only a response has, here or in what this schema extends."""
        parts = [node, *map(self._resolved, expect(node.get("allOf"), list, "allOf"))]
        properties = (each for part in parts for each in expect(part.get("properties"), dict, "properties").items())
        return {name for name, part in properties if self._resolved(part).get("readOnly") is True}

    def _name(self, reference: Any) -> str:
        self._document.target(reference)
        if reference not in self._names:
            name = re.sub(r"[^\w.-]", "_", reference.rpartition("/")[2], flags=re.ASCII)
            while name in self._taken:
                name += f"_{len(self._taken)}"
            self._names[reference] = name
            self._taken.add(name)
        return self._names[reference]


def _from_version_3_0(schema: Schema, nullable: bool) -> Schema:
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if not nullable:
        return schema
    if isinstance(schema.get("type"), str) and not schema.keys() & {"$ref", "allOf", "anyOf", "enum"}:
        return schema | {"type": [schema["type"], "null"]}
    return {"anyOf": [schema, {"type": "null"}]}


def checker(schema: Schema) -> Callable[[dict[str, Any]], dict[str, Any]]:
    validator, optional = Validator(schema), schema["properties"].keys() - schema.get("required", ())

    def check(arguments: dict[str, Any]) -> dict[str, Any]:
        # Models write null for what they mean to leave out.
        given = {name: value for name, value in arguments.items() if value is not None or name not in optional}
        if error := best_match(validator.iter_errors(given)):
            raise ValueError(f"{error.json_path[2:]}: {error.message:.500}".removeprefix(": "))
        return given

    return check
