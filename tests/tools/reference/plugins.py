"""The builtins, from the registry. A tool's docstring is for the model, so users are told more by its constructor's."""

import inspect
from collections import Counter

from openagents import registry
from tests.tools.reference.markdown import fields
from tests.tools.reference.source import split

KINDS = {
    "tool": "Tools",
    "memory": "Memories",
    "pattern": "Patterns",
    "provider": "Providers",
    "hook": "Hooks",
    "subscriber": "Subscribers",
    "session_store": "Session stores",
    "runner": "Runners",
    "adapter": "Adapters",
}
FACTS = {
    "read_only": "Read-only.",
    "idempotent": "Idempotent.",
    "sequential": "Sequential.",
    "approval": "Needs approval.",
}


def sections():
    for kind, heading in KINDS.items():
        yield f"## {heading}"
        yield from builtins_of(kind)


def builtins_of(kind):
    by_target = {}
    for entry in registry.list(kind):
        if entry.is_builtin:
            by_target.setdefault(entry.target, []).append(entry)

    # What most of them share stands once, above them all.
    commonest, count = Counter(configuration(entries[0]) for entries in by_target.values()).most_common(1)[0]
    shared = commonest if count > max(1, len(by_target) / 2) else ""
    yield shared

    first_with = {}
    for entries in by_target.values():
        entry, *aliases = sorted(entries, key=lambda each: -len(each.name))
        yield f"### {entry.name}"
        yield entry.description
        yield facts(entry, aliases)
        yield fields("Parameter", entry.parameters or {})
        own = configuration(entry)
        if own and own != shared:
            first = first_with.setdefault(own, entry.name)
            yield own if first == entry.name else f"Options: as for [{first}](#{first})."


def configuration(entry):
    constructor = entry.target.__init__
    has_constructor = inspect.isclass(entry.target) and inspect.isfunction(constructor)
    notes = split(constructor.__doc__)[0] if has_constructor else ""
    return f"{fields('Option', entry.config_schema)}\n\n{notes}".strip()


def facts(entry, aliases):
    found = [f"Also named `{alias.name}`." for alias in aliases]
    if entry.kind == "tool":
        options = {name: getattr(entry.target, name, None) for name in (*FACTS, "timeout_ms")} | entry.options
        found += [fact for option, fact in FACTS.items() if options[option] is True]
        if isinstance(options["timeout_ms"], int):
            found.append(f"Times out after {options['timeout_ms']:,} ms.")
    return " ".join(found)
