"""The HTTP routes, from the OpenAPI document."""

from openagents.server import attempts, console, errors
from openagents.server.app import OPERATIONS
from openagents.server.openapi import document
from tests.tools.reference.markdown import fields, names, resolved, type_of
from tests.tools.reference.source import after_summary

JSON = "application/json"
TOPICS = {"HTTP errors": errors, "HTTP retries": attempts, "The console": console}


def sections():
    described = document(OPERATIONS, ["AGENT_ID"], "", needs_key=False)
    schemas = described["components"]["schemas"]
    yield "## HTTP routes"
    for path, methods in described["paths"].items():
        for method, operation in methods.items():
            yield f"### {method.upper()} {path}"
            yield operation["summary"]
            yield from request(operation, schemas)
            if answer := operation["responses"]["200"]["content"].get(JSON):
                kind = type_of(answer["schema"], schemas)
                yield "" if kind == "object" else f"Answer: {kind}."
            yield operation.get("description")
    for heading, module in TOPICS.items():
        yield f"### {heading}"
        yield after_summary(module.__doc__)


def request(operation, schemas):
    for place, label in (("query", "Query"), ("header", "Headers")):
        if given := [each["name"] for each in operation["parameters"] if each["in"] == place]:
            yield f"{label}: {names(given)}."
    if body := operation.get("requestBody"):
        yield fields("Field", resolved(body["content"][JSON]["schema"], schemas), schemas)
