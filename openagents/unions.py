"""Unions of models: a value is held to the one member that it stands for, or refused.

Pydantic takes the best member that validates. So a faulty `Flight` passes for a `NoFlight`, and of two
members with the same fields the first always wins.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import fields, is_dataclass
from itertools import combinations
from typing import Any

from pydantic import AliasChoices, AliasPath, BaseModel, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import InitErrorDetails, PydanticCustomError, to_jsonable_python
from typing_extensions import is_typeddict

Schema = dict[str, Any]
Location = tuple[str | int, ...]
CLASS_MARK = "x-class"
as_json = json.JSONEncoder(default=to_jsonable_python).encode


class Unions:
    """Validates a type that may hold unions. In `schema`, its JSON Schema, no value fits two members of one.

    Members that their fields do not tell apart get one more field, `tag`, which holds the member's name.
    """

    def __init__(self, whole: TypeAdapter[Any], schema: Schema, adapter: Callable[[Any], TypeAdapter[Any]]) -> None:
        self._whole = whole
        self.schema = schema
        self._definitions: dict[str, Schema] = schema.get("$defs", {})
        self._groups = [*self._find_groups([schema], set())] if self._definitions else []
        self._spellings: dict[str, dict[str, str]] = {}
        if not self._groups:
            return

        self.schema = deepcopy(schema)
        self._definitions = self.schema["$defs"]
        members = {name for group in self._groups for name in group}
        self._classes = {name: kind for name, kind in _classes(whole).items() if name in members}
        self._adapters = {name: adapter(kind) for name, kind in self._classes.items()}
        self._spellings = {name: _spellings(kind, self._fields(name)) for name, kind in self._classes.items()}
        pairs = [pair for group in self._groups for pair in combinations(group, 2)]
        self._tagged = {name for pair in pairs if self._look_alike(*pair) for name in pair}

        self.tag = "kind"
        while any(self.tag in self._fields(name) for name in members):
            self.tag += "_"
        for name in members:
            definition = self._definitions[name]
            definition.setdefault("additionalProperties", False)
            if name in self._tagged:
                definition["properties"] = {self.tag: {"const": name, "type": "string"}, **definition["properties"]}
                definition["required"] = [self.tag, *definition.get("required", ())]

    def validate_json(self, value: Any) -> Any:
        """Validate a value of the whole type, as `json.loads` gives it."""
        resolved = self._resolve(value, [self.schema], (), is_json=True) if self._groups else value
        return _from_json(self._whole, value, resolved)

    def validate_python(self, value: Any) -> Any:
        resolved = self._resolve(value, [self.schema], (), is_json=False) if self._groups else value
        return self._whole.validate_python(resolved)

    def _resolve(self, value: Any, schemas: list[Any], at: Location, is_json: bool) -> Any:
        """The value with an instance for each member that pydantic could mistake. With none, it is the same object.

        Raises `ValidationError` if a part stands for no one member, or is invalid as the one that it stands for.
        """
        if not isinstance(value, list | dict):
            return value
        options = self._options(schemas)
        if isinstance(value, list):
            items = [self._resolve(x, _items(options, n), (*at, n), is_json) for n, x in enumerate(value)]
            return value if _are_same(items, value) else items

        group = self._group(options)
        objects = [(name, schema) for name, schema in options if schema.get("type") == "object"]
        dicts = [(name, schema) for name, schema in objects if name not in group]
        if group and dicts and not any(self._resembles(name, value) for name in group):
            objects = dicts
        elif group:
            name = self._choose(value, group, at)
            objects = [(name, self._definitions[name])]
        elif len(objects) > 1:  # the type's own discriminator decides
            named = self._named(value, [name for name, _ in objects if name])
            objects = [(name, schema) for name, schema in objects if not name or name in named]

        name = objects[0][0] if len(objects) == 1 else ""
        if name in self._tagged:
            value = {key: part for key, part in value.items() if key != self.tag}
        parts = {key: self._resolve(x, self._values(objects, key), (*at, key), is_json) for key, x in value.items()}
        resolved = value if _are_same(parts.values(), value.values()) else parts
        if not group or (adapter := self._adapters.get(name)) is None:
            return resolved
        try:
            instance = _from_json(adapter, value, resolved) if is_json else adapter.validate_python(resolved)
        except ValidationError as error:
            faults = [_fault(x["type"], x["msg"], (*at, *x["loc"]), x["input"]) for x in error.errors()]
            raise ValidationError.from_exception_data(name, faults) from None
        has_catch_all = dicts or any(map(self._is_open, group))
        would_be_mistaken = name in self._tagged or (has_catch_all and self._takes(name, self._spelled(name, value)))
        return instance if would_be_mistaken else resolved

    def _choose(self, value: dict[str, Any], group: list[str], at: Location) -> str:
        """By its keys alone: that a value is invalid as one member does not make it another."""
        named = self._named(value, group)
        if len(named) == 1:
            return named[0]
        telling = self._telling_keys(group)
        unnamed = [name for name in group if not (telling & value.keys() & self._fields(name).keys())]
        closest = self._closest(value, named or unnamed)
        if len(closest) == 1 and self._known(closest[0], value):
            return closest[0]
        fitting = [name for name in closest if self._takes(name, self._spelled(name, value))]
        complete = [name for name in fitting if self._is_complete(name, value)]
        chosen = complete or fitting
        if len(chosen) == 1 or (chosen and all(map(self._is_dict, chosen))):
            return chosen[0]

        if telling and (chosen or telling & value.keys()):
            key = self.tag if self.tag in telling else min(telling)
            values = [json.dumps(x, ensure_ascii=False) for name in chosen or group for x in self._allowed(name, key)]
            advice = f'Say which it is, with "{key}": {" or ".join(values)}'
        else:
            advice = "Give the fields of one of them, and no others"
        fault = _fault("union_member", f"This must be one of {', '.join(chosen or group)}. {advice}", at, value)
        raise ValidationError.from_exception_data("union", [fault])

    def _closest(self, value: dict[str, Any], group: list[str]) -> list[str]:
        """The members that have each of the value's keys that any of them has."""
        if any(self._is_open(name) and self._is_complete(name, value) for name in group):
            group = [name for name in group if self._is_open(name) or self._resembles(name, value) or not value]
        known = {name: self._known(name, value) for name in group}
        wanted = set[str]().union(*known.values())
        closest = [name for name in group if known[name] == wanted]
        return closest or [name for name in group if self._is_open(name) and known[name]]

    def _resembles(self, name: str, value: dict[str, Any]) -> bool:
        """Whether the value is meant as this member, though another would take any keys."""
        known = self._known(name, value)
        return bool(known) and (self._is_complete(name, value) or 2 * len(known) >= len(value))

    def _known(self, name: str, value: dict[str, Any]) -> set[str]:
        return value.keys() & {*self._fields(name), *self._spellings.get(name, ())}

    def _is_complete(self, name: str, value: dict[str, Any]) -> bool:
        return self._required(name) - {self.tag} <= self._spelled(name, value).keys()

    def _spelled(self, name: str, value: dict[str, Any]) -> dict[str, Any]:
        """The value with its keys as this member's schema spells them."""
        spellings = self._spellings.get(name, {})
        return {spellings.get(key, key): part for key, part in value.items()}

    def _values(self, objects: list[tuple[str, Schema]], key: str) -> list[Any]:
        schemas = []
        for name, schema in objects:
            spelled = self._spellings.get(name, {}).get(key, key)
            schemas.append(schema.get("properties", {}).get(spelled, schema.get("additionalProperties")))
        return schemas

    def _named(self, value: dict[str, Any], group: list[str]) -> list[str]:
        """The members that the value names, by fields whose values differ from member to member."""
        telling = self._telling_keys(group)
        named = []
        for name in group:
            given = self._spelled(name, value)
            matches = [given[key] in allowed for key in telling & given.keys() if (allowed := self._allowed(name, key))]
            if matches and all(matches):
                named.append(name)
        return named

    def _telling_keys(self, group: Iterable[str]) -> set[str]:
        keys = set()
        for one, other in combinations(group, 2):
            for key in self._fields(one).keys() & self._fields(other).keys():
                ours, theirs = self._allowed(one, key), self._allowed(other, key)
                if ours and theirs and not any(value in theirs for value in ours):
                    keys.add(key)
        return keys

    def _look_alike(self, one: str, other: str) -> bool:
        if self._telling_keys([one, other]) or (self._is_dict(one) and self._is_dict(other)):
            return False
        return self._takes(one, self._required(other)) and self._takes(other, self._required(one))

    def _is_dict(self, name: str) -> bool:
        return is_typeddict(self._classes.get(name))

    def _takes(self, name: str, keys: Iterable[str]) -> bool:
        return self._is_open(name) or self._fields(name).keys() >= {*keys}

    def _is_open(self, name: str) -> bool:
        return bool(self._definitions[name].get("additionalProperties"))

    def _fields(self, name: str) -> Schema:
        properties: Schema = self._definitions[name].get("properties", {})
        return properties

    def _required(self, name: str) -> set[str]:
        return {*self._definitions[name].get("required", ())}

    def _allowed(self, name: str, key: str) -> list[Any]:
        """The values that a field may have. Empty unless it lists them."""
        match self._options([self._fields(name).get(key)]):
            case [(_, {"const": value})]:
                return [value]
            case [(_, {"enum": values})]:
                return [*values]
        return []

    def _options(self, schemas: Iterable[Any]) -> list[tuple[str, Schema]]:
        """What a value may be, each with the name of its definition. A "oneOf" is listed before its members."""
        options: list[tuple[str, Schema]] = []
        waiting = [("", schema) for schema in schemas]
        for name, schema in waiting:
            if not isinstance(schema, dict):
                continue
            target = schema.get("$ref", "").rpartition("/")[2]
            if target in self._definitions:
                if all(target != seen for seen, _ in waiting):
                    waiting.append((target, self._definitions[target]))
            elif "anyOf" in schema or "allOf" in schema:
                waiting += [("", part) for part in schema.get("anyOf") or schema["allOf"]]
            else:
                options.append((name, schema))
                waiting += [("", part) for part in schema.get("oneOf", ())]
        return options

    @staticmethod
    def _group(options: list[tuple[str, Schema]]) -> list[str]:
        """The models among which pydantic would pick, or between which and a dict. None beside a discriminator."""
        objects = [(name, schema) for name, schema in options if schema.get("type") == "object"]
        models = [name for name, schema in objects if name and "properties" in schema]
        has_discriminator = any("oneOf" in schema for _, schema in options)
        return models if len(objects) > 1 and not has_discriminator else []

    def _find_groups(self, schemas: list[Any], seen: set[tuple[int, ...]]) -> Iterator[list[str]]:
        options = self._options(schemas)
        identity = tuple(id(schema) for _, schema in options)
        if identity in seen:
            return
        seen.add(identity)
        if group := self._group(options):
            yield group
        for keyword in ("items", "additionalProperties"):
            yield from self._find_groups([schema.get(keyword) for _, schema in options], seen)
        for _, schema in options:
            for part in (*schema.get("properties", {}).values(), *schema.get("prefixItems", ())):
                yield from self._find_groups([part], seen)


def with_names(data: Any, value: Any, schema: Schema) -> Any:
    """`data`, which is `value` as JSON, with the name of each member that `schema` asks to be named."""
    if isinstance(data, list) and isinstance(value, list | tuple | set | frozenset) and len(data) == len(value):
        return [with_names(item, part, schema) for item, part in zip(data, value, strict=True)]
    if not isinstance(data, dict) or "$defs" not in schema:
        return data

    if isinstance(value, BaseModel):
        declared = type(value).model_fields
        parts = {declared[name].serialization_alias or name: getattr(value, name) for name in declared}
    elif is_dataclass(value):
        parts = {each.name: getattr(value, each.name) for each in fields(value)}
    elif isinstance(value, Mapping) and len(data) == len(value):
        parts = dict(zip(data, value.values(), strict=True))
    else:
        return data
    by_title = {definition.get("title"): definition for definition in schema["$defs"].values()}
    properties = (by_title | schema["$defs"]).get(type(value).__name__, {}).get("properties", {})
    names = {key: each["const"] for key, each in properties.items() if "const" in each and key not in parts}
    return names | {key: with_names(item, parts.get(key), schema) for key, item in data.items()}


def _from_json(adapter: TypeAdapter[Any], value: Any, resolved: Any) -> Any:
    if resolved is value:
        return adapter.validate_json(as_json(value))
    return adapter.validate_python(resolved, strict=False)  # or a strict date would not take its JSON form


def _classes(whole: TypeAdapter[Any]) -> dict[str, Any]:
    """The class behind each of a schema's definitions."""
    found: list[Any] = []

    class Marking(GenerateJsonSchema):
        ignored_warning_kinds = {"non-serializable-default", "skipped-choice"}  # noqa: RUF012

        def _marked(self, json_schema: Schema, schema: Any) -> Schema:
            if schema.get("cls") not in found:
                found.append(schema.get("cls"))
            return {**json_schema, CLASS_MARK: found.index(schema.get("cls"))}

        def model_schema(self, schema: Any) -> Schema:
            return self._marked(super().model_schema(schema), schema)

        def dataclass_schema(self, schema: Any) -> Schema:
            return self._marked(super().dataclass_schema(schema), schema)

        def typed_dict_schema(self, schema: Any) -> Schema:
            return self._marked(super().typed_dict_schema(schema), schema)

    definitions = whole.json_schema(schema_generator=Marking)["$defs"]
    marks = {name: each[CLASS_MARK] for name, each in definitions.items() if CLASS_MARK in each}
    return {name: found[mark] for name, mark in marks.items() if found[mark]}


def _items(options: list[tuple[str, Schema]], index: int) -> list[Any]:
    items = []
    for _, schema in options:
        fixed = schema.get("prefixItems", ())
        items.append(fixed[index] if index < len(fixed) else schema.get("items"))
    return items


def _spellings(kind: Any, properties: Schema) -> dict[str, str]:
    """For each key under which a class takes a field, the one that its schema shows."""
    config = getattr(kind, "model_config", None) or getattr(kind, "__pydantic_config__", {})
    declared = kind.model_fields if issubclass(kind, BaseModel) else getattr(kind, "__pydantic_fields__", {})
    spellings: dict[str, str] = {}
    for name, field in declared.items():
        alias = field.validation_alias or name
        choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
        keys = [str(each.path[0]) if isinstance(each, AliasPath) else each for each in choices]
        if config.get("populate_by_name") or config.get("validate_by_name"):
            keys.append(name)
        spellings |= dict.fromkeys(keys, next((key for key in keys if key in properties), name))
    return spellings


def _are_same(these: Iterable[Any], those: Iterable[Any]) -> bool:
    return all(this is that for this, that in zip(these, those, strict=True))


def _fault(kind: str, message: str, at: Location, value: Any) -> InitErrorDetails:
    return {"type": PydanticCustomError(kind, "{message}", {"message": message}), "loc": at, "input": value}
