"""Spells out the short forms of a config, so that the models know only the long ones."""

from typing import Any

from openagents.config.models import RuntimeConfig
from openagents.signatures import Location

SHARED_KEYS = RuntimeConfig.model_fields.keys() - {"agents"}


def spell_out(raw: dict[str, Any], added: set[Location]) -> dict[str, Any]:
    """Return the long form. `added` collects the list levels that the user did not write."""
    raw = {key: value for key, value in raw.items() if key != "$schema"}
    if "agents" not in raw:
        agent = {key: value for key, value in raw.items() if key not in SHARED_KEYS}
        raw = {key: value for key, value in raw.items() if key in SHARED_KEYS} | {"agents": [agent]}
        added |= {("agents",), ("agents", 0)}
    _references(raw, single=("session", "runner"), many=("subscribers",))
    if isinstance(raw["agents"], list):
        raw["agents"] = [
            _agent({**agent}, ("agents", index), added) if isinstance(agent, dict) else agent
            for index, agent in enumerate(raw["agents"])
        ]
    return raw


def _agent(agent: dict[str, Any], at: Location, added: set[Location]) -> dict[str, Any]:
    if agent.get("memory") is not None and not isinstance(agent["memory"], list | tuple):
        agent["memory"] = [agent["memory"]]
        added.add((*at, "memory", 0))
    _references(agent, single=("pattern",), many=("memory", "tools", "hooks"))
    if agent.get("llm") is not None:
        agent["llm"] = spell_out_llm(agent["llm"])
    return agent


def spell_out_llm(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        name, _, model = value.partition(":")
        return {"provider": name, "model": model or None}
    if not isinstance(value, dict):
        return {"provider": value}
    if isinstance(value.get("fallbacks"), list | tuple):
        return {**value, "fallbacks": [spell_out_llm(fallback) for fallback in value["fallbacks"]]}
    return {**value}


def _references(section: dict[str, Any], single: tuple[str, ...], many: tuple[str, ...]) -> None:
    for key in (*single, *many):
        if section.get(key) is None:
            section.pop(key, None)
        elif key in single:
            section[key] = _reference(section[key])
        elif isinstance(section[key], list | tuple):
            section[key] = [_reference(item) for item in section[key]]


def _reference(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return {**value}
    return {"type": value} if isinstance(value, str) else {"impl": value}
