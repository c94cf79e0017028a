"""Checks of what clients send, shared by the routes."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, Field, TypeAdapter, ValidationError

from openagents import Runtime
from openagents.server.errors import HTTPError

M = TypeVar("M", bound=BaseModel)

MAX_SCHEMA_PARTS = 5000
Id = Annotated[str, Field(min_length=1, max_length=256, pattern=r"^[^\x00-\x1f\x7f]+$")]
_ids = TypeAdapter[str](Id)


def _usable_schema(schema: dict[str, Any]) -> dict[str, Any]:
    import jsonschema
    import referencing

    parts = [*_objects(schema)]
    if len(parts) > MAX_SCHEMA_PARTS:
        raise ValueError(f"a schema may hold {MAX_SCHEMA_PARTS} objects at most")
    try:
        kind = jsonschema.validators.validator_for(schema)
        kind.check_schema(schema)
        validator = kind(schema, registry=referencing.Registry())
        for part in parts:  # a dangling or circular reference shows only when it is followed
            if isinstance(part.get("$ref"), str):
                validator.evolve(schema={"$ref": part["$ref"]}).is_valid({})
    except jsonschema.SchemaError as error:
        raise ValueError(f"this is not valid JSON Schema: {error.message:.200}") from None
    except Exception:
        raise ValueError('each "$ref" must lead to another part of this schema') from None
    return schema


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _objects(item)


Schema = Annotated[dict[str, Any], AfterValidator(_usable_schema)]


def parse(model: type[M], body: bytes) -> M:
    try:
        return model.model_validate_json(body.removeprefix(b"\xef\xbb\xbf") or b"{}")
    except ValidationError as error:
        raise invalid(error, "body") from None


def invalid(error: ValidationError, whole: str) -> HTTPError:
    faults = error.errors(include_url=False, include_input=False, include_context=False)[:10]
    places = (".".join(map(str, fault["loc"])) or whole for fault in faults)
    return HTTPError(400, " ".join(f"{at:.200}: {fault['msg']}." for at, fault in zip(places, faults, strict=True)))


def checked_id(value: str | bytes, where: str) -> str:
    try:
        return _ids.validate_python(value)
    except ValidationError:
        raise HTTPError(400, f"{where} must be 1 to 256 characters of UTF-8, with no control character.") from None


def header_id(headers: Mapping[str, str], name: str) -> str | None:
    value = headers.get(name)
    return None if value is None else checked_id(value.encode("latin-1"), name)


def run_ids(headers: Mapping[str, str], session_id: str | None) -> dict[str, Any]:
    """Only a session's runs are journaled, so a key that comes without a session is given one of its own."""
    run_id = header_id(headers, "Idempotency-Key")
    if run_id and session_id is None:
        session_id = f"request-{hashlib.sha256(run_id.encode()).hexdigest()[:32]}"
    return {"session_id": session_id, "run_id": run_id}


def agent_id(runtime: Runtime, wanted: str | None) -> str:
    ids = [agent.id for agent in runtime.config.agents]
    if wanted is None and len(ids) > 1:
        raise HTTPError(400, f"Give agent_id. Choose from: {', '.join(ids)}.")
    if wanted is not None and wanted not in ids:
        raise HTTPError(404, f"No agent {wanted!r:.200}. Choose from: {', '.join(ids)}.", code="model_not_found")
    return wanted or ids[0]
