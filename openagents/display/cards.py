"""Agents and registry entries as HTML, for notebooks."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from openagents import Tool, registry
from openagents.config.build import DEFAULT_HOOKS
from openagents.config.models import AgentConfig, LLMConfig
from openagents.display.markup import badge, card, escape, facts, header
from openagents.display.text import fields, signature
from openagents.registry import FOLLOW_UPS

if TYPE_CHECKING:
    from openagents.registry import RegistryEntry

FLAGS = ("approval", "idempotent", "external", "enabled", "undo", "reconcile")


def agent_facts(agent: AgentConfig) -> dict[str, str]:
    """What an agent is made of, by name. Options are left out, since they may hold keys."""
    tools = [tool for tool in agent.tools if tool.enabled]
    optional = {
        "Undo": ", ".join(str(tool.id) for tool in tools if tool.undo or _option(tool.entry, "undo")),
        "Reconcile": ", ".join(str(tool.id) for tool in tools if tool.reconcile or _option(tool.entry, "reconcile")),
        "Atomic": "a run that is closed without completing is undone" if agent.runtime.atomic else "",
        "Hooks": _hooks(agent),
        "Handoffs": ", ".join(each if isinstance(each, str) else each.name for each in agent.handoffs),
    }
    return {
        "Model": _models(agent.llm),
        "Pattern": agent.pattern.entry.name,
        "Memory": ", ".join(memory.entry.name for memory in agent.memory) or "none",
        "Tools": ", ".join(str(tool.id) for tool in tools) or "none",
    } | {label: text for label, text in optional.items() if text}


def _hooks(agent: AgentConfig) -> str:
    """With those that replace a builtin one, which need only be registered."""
    entries = [hook.entry for hook in agent.hooks]
    wrapping = {entry.name for entry in entries if "hook.around_model" in entry.capabilities}
    registered = [registry.get("hook", name) for name in DEFAULT_HOOKS if name not in wrapping]
    entries += filter(_replaces_builtin, registered)
    return ", ".join(
        f"{entry.name} (from {entry.module}, in place of the builtin)" if _replaces_builtin(entry) else entry.name
        for entry in entries
    )


def _replaces_builtin(entry: "RegistryEntry") -> bool:
    return entry.name in DEFAULT_HOOKS and not entry.is_builtin and "hook.around_model" in entry.capabilities


def _models(llm: LLMConfig | None) -> str:
    if llm is None:
        return "none is set, so the mock answers"
    if llm.inherits:
        return "inherited from the run"
    return ", then ".join(each.entry.name + (f":{each.model}" if each.model else "") for each in (llm, *llm.fallbacks))


def function_name(function: object) -> str:
    """Not its repr, which for a partial or a bound method shows what it holds."""
    return str(getattr(function, "__name__", type(function).__name__))


def agent_html(agent: AgentConfig, tools: Sequence[Tool]) -> str:
    instructions = agent.instructions
    if callable(instructions):
        instructions = f"written for each run by {function_name(instructions)}"
    written = {"Description": agent.description, "Instructions": instructions}
    rows = [
        (tool.name, f"({signature(tool.parameters)})", tool.description, _flags(*(getattr(tool, n) for n in FLAGS)))
        for tool in tools
    ]
    about = {label: text for label, text in written.items() if text} | agent_facts(agent)
    if about["Tools"] == ", ".join(tool.name for tool in tools):  # unless some are toolsets, listed only in a run
        del about["Tools"]
    return card(
        header("agent", agent.id, aside=agent.name if agent.name and agent.name != agent.id else ""),
        facts(about),
        _table("", rows),
    )


def entry_flags(entry: "RegistryEntry") -> list[str]:
    return _flags(*(_option(entry, name) for name in FLAGS)) if entry.kind == "tool" else []


def _option(entry: "RegistryEntry", name: str) -> object:
    is_one_of_its_tools = name in FOLLOW_UPS and hasattr(entry.target, "tools")
    return entry.options.get(name, None if is_one_of_its_tools else getattr(entry.target, name, None))


def entry_html(entry: "RegistryEntry") -> str:
    about = {"Description": entry.description} if entry.description else {}
    return card(
        header(entry.kind, entry.name, *entry_flags(entry), aside=entry.module),
        facts(about | {"Capabilities": ", ".join(sorted(entry.capabilities))}),
        _schema("Parameters", entry.parameters),
        _schema("Config", entry.config_schema),
    )


def _flags(
    approval: object, idempotent: object, external: object, enabled: object, undo: object, reconcile: object
) -> list[str]:
    gate = "may need approval" if callable(approval) else "needs approval"
    flags = {gate: approval, "idempotent": idempotent, "external": external, "for some runs": callable(enabled)}
    flags |= {"undo": undo, "reconcile": reconcile}
    return [word for word, is_set in flags.items() if is_set]


def _schema(title: str, schema: Mapping[str, Any] | None) -> str:
    rows = [(name, kind + (default and f" = {default}"), note, ()) for name, kind, default, note in fields(schema)]
    return _table(title, rows)


def _table(title: str, rows: Sequence[tuple[str, str, str, Iterable[str]]]) -> str:
    cells = "".join(
        f'<b class="oa-code">{escape(name)}</b><span class="oa-code oa-dim">{escape(kind)}</span>'
        f"<span>{escape(note)} {' '.join(map(badge, flags))}</span>"
        for name, kind, note, flags in rows
    )
    heading = title and f'<span class="oa-dim">{title}</span>'
    return cells and f'<div class="oa-fields">{heading}{cells}</div>'
