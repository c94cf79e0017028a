"""The operations of a document: their names, their servers and what they take."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, NamedTuple

from openagents.builtins.tools.download import RESERVED_HEADERS
from openagents.builtins.tools.openapi.document import Document, Unusable, expect

METHODS = ("get", "head", "options", "post", "put", "patch", "delete")
MAX_NAME_CHARS = 64
"""Characters of an operation's name. A longer one ends in a hash."""
MAX_DESCRIPTION_CHARS = 1000
"""Characters that are kept of an operation's description."""
PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
FORM, MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"
# The first of each is the default.
STYLES = {
    "path": ("simple", "label", "matrix"),
    "query": ("form", "spaceDelimited", "pipeDelimited", "deepObject"),
    "header": ("simple",),
    "cookie": ("form",),
}
NOT_PARAMETERS = {"accept", "content-type", "authorization", *RESERVED_HEADERS}


class Parameter(NamedTuple):
    name: str
    place: str
    style: str
    explode: bool
    is_json: bool = False


class Body(NamedTuple):
    """`fields` has the form fields with a style of their own, and `files` those that are sent as files."""

    media_type: str
    fields: dict[str, Parameter]
    files: set[str]


class Inputs(NamedTuple):
    """`parameters`, `schemas` and `required` go by the names that the model uses."""

    parameters: dict[str, Parameter]
    body: Body | None
    schemas: dict[str, Any]
    required: list[str]


@dataclass
class APIOperation:
    method: str
    path: str
    own: dict[str, Any]
    shared: dict[str, Any]  # what its path says for all of its operations
    name: str = ""

    @property
    def route(self) -> str:
        return f"{self.method} {self.path}"

    @property
    def id(self) -> str:
        return str(self.own.get("operationId") or "")

    @property
    def names(self) -> list[str]:
        """All that `include`, `exclude` and `approval` may call it."""
        tags = self.own["tags"] if isinstance(self.own.get("tags"), list) else []
        return [*filter(None, (self.name, self.id, self.route)), *(f"tag:{tag}" for tag in tags)]

    @property
    def description(self) -> str:
        texts = (str(self.own.get(key) or self.shared.get(key) or "").strip() for key in ("summary", "description"))
        text = "\n".join(dict.fromkeys(filter(None, texts))) or self.route
        return ("Deprecated. " * (self.own.get("deprecated") is True) + text)[:MAX_DESCRIPTION_CHARS]


def operations(document: Document, prefix: str) -> list[APIOperation]:
    found = []
    for path, item in expect(document.root.get("paths"), dict, '"paths"').items():
        if not path.startswith("x-"):
            try:
                shared = document.resolved(item, "it")
            except Unusable as error:
                raise Unusable(f"the path {path}: {error}") from None
            for method in filter(shared.__contains__, METHODS):
                own = expect(shared[method], dict, f"{method.upper()} {path}")
                found.append(APIOperation(method.upper(), path, own, shared))
    # No name depends on the order of the document or on what is included, so a paused call keeps its meaning.
    ids = Counter(_plain(each.id) for each in found)
    for each in found:
        has_own_name = _plain(each.id) and ids[_plain(each.id)] == 1
        each.name = _plain(each.id if has_own_name else f"{each.method.lower()} {each.path}")
    names = Counter(each.name for each in found)
    for each in found:
        if names[each.name] > 1 or len(prefix + each.name) > MAX_NAME_CHARS:
            mark = sha256(each.route.encode(errors="replace")).hexdigest()[:8]
            each.name = f"{each.name[: MAX_NAME_CHARS - len(prefix) - len(mark) - 1]}_{mark}"
    return found


def _plain(name: str) -> str:
    """In the characters that every provider takes in a name."""
    return "_".join(re.findall(r"[A-Za-z0-9_-]+", name))


def server(*levels: dict[str, Any]) -> str:
    """The first server of the first level that has any, with its variables at their defaults. It may be relative."""
    servers = next((level["servers"] for level in levels if level.get("servers")), [{"url": "/"}])
    first = expect(expect(servers, list, '"servers"')[0], dict, "a server")
    variables = expect(first.get("variables"), dict, "a server's variables")

    def default(match: re.Match[str]) -> str:
        if (value := expect(variables.get(match[1]), dict, "a server's variable").get("default")) is None:
            raise Unusable(f'the server\'s variable "{match[1]}" has no default. Set "base_url".')
        return str(value)

    return PLACEHOLDER.sub(default, expect(first.get("url"), str, "a server's url"))


def inputs(document: Document, operation: APIOperation, configured: Collection[tuple[str, str]]) -> Inputs:
    """`configured` has the place and name of each parameter that the config gives, and the model never sees."""
    if not operation.path.startswith("/"):
        raise Unusable("its path must start with a slash. Correct it.")
    parameters, schemas, required = {}, {}, []
    request = document.resolved(operation.own.get("requestBody"), "requestBody")
    content = expect(request.get("content"), dict, "a body's content")
    for (place, key), declared in _declared(document, operation).items():
        if (place, key) in configured or (place == "header" and key in NOT_PARAMETERS):
            continue
        argument = _plain(declared["name"])[:50] or place
        while argument in parameters or (argument == "body" and content):
            argument += f"_{place}"
        media = expect(declared.get("content"), dict, "a parameter's content")
        holder = expect(next(iter(media.values()), declared), dict, "a parameter's content")
        parameters[argument] = _parameter(declared["name"], place, declared, any(map(is_json, media)))
        schemas[argument] = _described(document.resolved(holder.get("schema") or {}, "a schema"), declared)
        if not declared["name"].isascii():  # an argument's name cannot keep such letters, and they hold the meaning
            schemas[argument]["description"] = f"{declared['name']}. {schemas[argument].get('description', '')}".strip()
        if place == "path" or expect(declared.get("required"), bool, f'"required" of {declared["name"]}'):
            required.append(argument)
    body = None
    if content:
        body, schema = _body(document, content)
        schemas["body"] = _described(schema, request)
        required += ["body"] * expect(request.get("required"), bool, '"required" of the body')
    return Inputs(parameters, body, schemas, required)


def _declared(document: Document, operation: APIOperation) -> dict[tuple[str, str], dict[str, Any]]:
    """An operation's own parameter replaces its path's. A placeholder that neither declares is text."""
    in_path = PLACEHOLDER.findall(operation.path)
    found = {("path", name): {"name": name, "schema": {"type": "string"}} for name in in_path}
    for level in (operation.shared, operation.own):
        for item in expect(level.get("parameters"), list, '"parameters"'):
            declared = document.resolved(item, "a parameter")
            name, place = declared.get("name"), declared.get("in")
            if not (name and isinstance(name, str) and isinstance(place, str) and place in STYLES):
                raise Unusable(f'the parameter {name!r:.60} needs a "name", and an "in" from: {", ".join(STYLES)}.')
            if place != "path" or name in in_path:
                found[place, name.lower() if place == "header" else name] = declared
    return found


def _parameter(name: str, place: str, declared: dict[str, Any], as_json: bool = False) -> Parameter:
    style = declared.get("style") or STYLES[place][0]
    if style not in STYLES[place]:
        raise Unusable(f'"{name}" has the style {style!r:.60}. Use one of: {", ".join(STYLES[place])}.')
    explode = expect(declared.get("explode", style == "form"), bool, f'"explode" of {name}')
    return Parameter(name, place, style, explode, as_json)


def _described(schema: dict[str, Any], holder: dict[str, Any]) -> dict[str, Any]:
    description = {"description": str(holder["description"])} if holder.get("description") else {}
    return schema | description | {"readOnly": False}


def _body(document: Document, content: dict[str, Any]) -> tuple[Body, dict[str, Any]]:
    """JSON if the operation takes it, or else a form, or else text."""
    written = min(content, key=lambda each: (not is_json(each), bare(each) != FORM, bare(each) != MULTIPART))
    media = expect(content[written], dict, "a body's content")
    schema = document.resolved(media.get("schema") or {}, "a schema")
    if is_json(written):
        return Body("application/json" if "*" in written else written, {}, set()), schema
    if bare(written) not in (FORM, MULTIPART):
        return Body(written, {}, set()), {"type": "string", "description": f"Sent as {written}."}
    encodings = expect(media.get("encoding"), dict, '"encoding"')
    fields = {name: _parameter(name, "query", expect(each, dict, '"encoding"')) for name, each in encodings.items()}
    properties = expect(schema.get("properties"), dict, "properties")
    files = {name for name, part in properties.items() if _is_file(part)}
    return Body(bare(written), fields, files), schema | {"type": "object"}


def _is_file(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    inner = [schema.get("items"), *expect(schema.get("anyOf"), list, "anyOf")]
    return schema.get("format") == "binary" or "contentMediaType" in schema or any(map(_is_file, inner))


def bare(media_type: str) -> str:
    return media_type.partition(";")[0].strip().lower()


def is_json(media_type: str) -> bool:
    return bare(media_type).endswith(("/json", "+json", "*/*"))
