"""Writes docs/builtins.md from the registry: python -m tests.tools.reference"""

import json
from pathlib import Path

from openagents import registry

PAGE = Path(__file__).parents[2] / "docs" / "builtins.md"
COMMAND = "python -m tests.tools.reference"
KINDS = {
    "tool": "Tools", "memory": "Memories", "pattern": "Patterns", "provider": "Providers", "hook": "Hooks",
    "subscriber": "Subscribers", "session_store": "Session stores", "runner": "Runners", "adapter": "Adapters",
}  # fmt: skip
BOUNDS = {
    "minimum": "from {:,}", "exclusiveMinimum": "above {:,}", "maximum": "up to {:,}",
    "exclusiveMaximum": "below {:,}", "maxLength": "up to {:,} characters",
}  # fmt: skip
FACTS = {
    "read_only": "Read-only.", "idempotent": "Idempotent.", "sequential": "Sequential.", "approval": "Needs approval.",
}  # fmt: skip
INTRODUCTION = f"""# Builtins

Every plugin that ships with the package. `{COMMAND}` generates this page from the registry.

A name alone selects a builtin with its defaults. Options go in `{{"type": NAME, "config": {{...}}}}`, and a provider's
go in `llm`. Paths start from the config's folder. A tool's parameters are what the model passes; [tools.md](tools.md)
has the safety model and the limits."""


def render():
    by_kind = {}
    for entry in registry.list():
        if entry.module.startswith("openagents.builtins."):
            by_kind.setdefault(entry.kind, {}).setdefault(entry.target, []).append(entry)
    index, sections = [], []
    for kind, plugins in by_kind.items():
        links = []
        sections.append(f"## {KINDS[kind]}")
        for entries in plugins.values():
            entry, *aliases = sorted(entries, key=lambda each: -len(each.name))
            links.append(f"[{entry.name}](#{entry.name})")
            sections += describe(entry, aliases)
        index.append([KINDS[kind], ", ".join(links)])
    return "\n\n".join([INTRODUCTION, table(["Kind", "Names"], index), *sections]) + "\n"


def describe(entry, aliases):
    facts = [f"Also named `{alias.name}`." for alias in aliases]
    if entry.kind == "tool":
        options = {name: getattr(entry.target, name, None) for name in ("idempotent", "approval", "timeout_ms")}
        options |= entry.options
        facts += [fact for option, fact in FACTS.items() if options.get(option) is True]
        if isinstance(options["timeout_ms"], int):
            facts.append(f"Times out after {options['timeout_ms']:,} ms.")
    parts = [
        entry.description,
        " ".join(facts),
        fields("Parameter", entry.parameters),
        fields("Option", entry.config_schema),
    ]
    return [f"### {entry.name}", *filter(None, parts)]


def fields(heading, schema):
    rows = []
    for name, field in (schema or {}).get("properties", {}).items():
        default = f"`{json.dumps(field['default'], ensure_ascii=False)}`" if "default" in field else ""
        default = "required" if name in schema.get("required", ()) else default
        rows.append([f"`{name}`", type_of(field, schema), default, field.get("description", "")])
    return table([heading, "Type", "Default", "Meaning"], rows) if rows else ""


def type_of(field, schema):
    if "$ref" in field:
        return type_of(schema["$defs"][field["$ref"].rpartition("/")[2]], schema)
    if "anyOf" in field:
        return " or ".join(
            dict.fromkeys(type_of(each, schema) for each in field["anyOf"] if each.get("type") != "null")
        )
    if "enum" in field or "const" in field:
        return ", ".join(f"`{value}`" for value in field.get("enum") or [field["const"]])
    if field.get("items"):
        return f"array of {type_of(field['items'], schema)}"
    bounds = ", ".join(wording.format(field[key]) for key, wording in BOUNDS.items() if key in field)
    return field.get("format", field.get("type", "any")) + (f" ({bounds})" if bounds else "")


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(
        "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in line) + " |" for line in lines
    )


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
