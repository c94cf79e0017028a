"""From the bytes of an OpenAPI document to plain data, and its references."""

import json
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

import yaml

MAX_BYTES = 30_000_000
"""Bytes of an OpenAPI document."""
MAX_DEPTH = 100
"""Levels of nesting in an OpenAPI document in YAML."""
MAX_NODES = 3_000_000
"""Values in such a document, with its aliases written out."""

# OpenAPI asks for YAML 1.2, in which 2024-01-31, NO, on and 12:30 are text. PyYAML follows 1.1.
PLAIN_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?(\.[0-9]+|[0-9]+\.[0-9]*|[0-9]+(?=[eE]))([eE][-+]?[0-9]{1,2})?",
    "merge": r"<<",
}
Loader: Any = type("Loader", (getattr(yaml, "CSafeLoader", yaml.SafeLoader),), {"yaml_implicit_resolvers": {}})
for _tag, _pattern in PLAIN_SCALARS.items():
    Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"(?:{_pattern})\Z"), None)


class Unusable(Exception):
    """A fault in the document. Whoever catches it says where."""


class Document:
    def __init__(self, content: bytes) -> None:
        self.root = _parsed(content)
        if not isinstance(self.root, dict) or not self.root.keys() & {"openapi", "swagger"}:
            raise Unusable('it has no "openapi" key. Give the JSON or YAML document itself, and not a page about it.')
        version = str(self.root.get("openapi") or self.root.get("swagger"))
        if not re.match(r"3\.[01]\b", version):
            raise Unusable(f"its version is {version:.20}. Convert it to OpenAPI 3.0 or 3.1.")

    def target(self, reference: Any) -> Any:
        if not isinstance(reference, str) or not reference.startswith("#/"):
            raise Unusable(
                f'the $ref "{reference!s:.200}" is not of the form "#/...". Bundle the document in one file.'
            )
        node = self.root
        for step in unquote(reference[2:]).split("/"):
            try:
                node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
            except (LookupError, TypeError, ValueError):
                raise Unusable(f'the $ref "{reference:.200}" leads nowhere. Correct it.') from None
        return node

    def resolved(self, node: Any, what: str) -> dict[str, Any]:
        """The object that `node` is or refers to. What stands beside a $ref outranks its target."""
        followed: list[Any] = []
        while "$ref" in (node := expect(node, dict, what)):
            if (reference := node["$ref"]) in followed or len(followed) > MAX_DEPTH:
                raise Unusable(f'the $ref "{reference!s:.200}" leads only to other references. Correct it.')
            followed.append(reference)
            beside = {key: value for key, value in node.items() if key != "$ref"}
            target = self.target(reference)
            node = expect({} if target is True else target, dict, what) | beside
        return dict(node)


def expect(value: Any, kind: type, what: str) -> Any:
    """`value` if it is of that kind. One that is absent is empty, or false."""
    if value is None:
        return kind()
    if not isinstance(value, kind):
        wanted = {dict: "an object", list: "a list", str: "text", bool: "true or false"}[kind]
        raise Unusable(f"{what} must be {wanted}, not {value!r:.60}. Correct it.")
    return value


def _parsed(content: bytes) -> Any:
    if len(content) > MAX_BYTES:
        raise Unusable(f"it is too large: the limit is {MAX_BYTES:,} bytes.")
    try:
        text = content.decode("utf-8-sig")
        if text.lstrip().startswith(("{", "//", "/*")):
            return json.loads(text)
        _check_size(yaml.parse(text, Loader))
        return json.loads(json.dumps(yaml.load(text, Loader), default=str))  # this turns a key like 200 into text
    except UnicodeDecodeError:
        raise Unusable("it is not UTF-8 text. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise Unusable(f"it is not valid JSON, which has no comments or trailing commas. {error}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "Look there and just above for a slip, a tab, a no-break space or a Markdown fence."
        raise Unusable(f"it is not valid YAML. Line {line}: {error.problem}. {hint}") from None
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError) as error:  # as from `!!bool maybe`
        raise Unusable(f"it is not valid JSON or YAML: {error!s:.200}.") from None
    except RecursionError:
        raise Unusable(f"it is nested too deeply: the limit is {MAX_DEPTH} levels.") from None


def _check_size(events: Iterable[Any]) -> None:
    """Measures the document with its aliases written out, before anything is built."""
    nodes = characters = 0
    anchors: dict[str, tuple[int, int]] = {}
    opened: list[tuple[str, int, int]] = []
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((str(event.anchor), nodes, characters))
            nodes += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, nodes_before, characters_before = opened.pop()
            anchors[anchor] = nodes - nodes_before, characters - characters_before
        elif isinstance(event, yaml.ScalarEvent):
            anchors[str(event.anchor)] = 1, len(event.value)
            nodes, characters = nodes + 1, characters + len(event.value)
        elif isinstance(event, yaml.AliasEvent):
            more_nodes, more_characters = anchors.get(str(event.anchor), (0, 0))  # loading refuses an unknown one
            nodes, characters = nodes + more_nodes, characters + more_characters
        if len(opened) > MAX_DEPTH:
            raise RecursionError
        if nodes > MAX_NODES or characters > MAX_BYTES:
            raise Unusable(
                f"it is too large with its aliases written out: the limit is {MAX_NODES:,} values "
                f"and {MAX_BYTES:,} characters."
            )
