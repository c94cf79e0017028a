"""What differs from run to run: `prepare`, a caller's model, limits and tools, and what depends on the context."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import anyio
from pydantic import ValidationError

from openagents.concurrency.threads import blame, call
from openagents.config.arguments import validator
from openagents.config.build import Builder, BuiltAgent, Model
from openagents.config.compaction import checked_compaction
from openagents.config.loader import Loader
from openagents.config.models import Limits
from openagents.context import Context
from openagents.errors import ConfigError, PluginError, SessionError, public_text
from openagents.host import Host
from openagents.journal.values import through_json
from openagents.messages import ToolSpec
from openagents.protocols import Job, Tool
from openagents.signatures import explain

MAX_METADATA_KEYS = 32
"""Keys in a session's metadata."""
MAX_METADATA_CHARS = 1024
"""Characters in each key or value of metadata."""
SHARED_LIMITS = ("session_queue_size", "event_queue_size")
NOT_STORED = "(a function)"


def checked_metadata(metadata: object) -> dict[str, str]:
    if not isinstance(metadata, Mapping) or not all(isinstance(x, str) for pair in metadata.items() for x in pair):
        raise ConfigError('metadata must map strings to strings, as in {"tenant": "acme"}.')
    if len(metadata) > MAX_METADATA_KEYS or any(len(x) > MAX_METADATA_CHARS for pair in metadata.items() for x in pair):
        raise ConfigError(
            f"A session's metadata has at most {MAX_METADATA_KEYS} keys, and each key and value at most "
            f"{MAX_METADATA_CHARS} characters. Keep larger data in context.state."
        )
    return dict(metadata)


def with_metadata(stored: Mapping[str, str], given: Mapping[str, str]) -> dict[str, str]:
    """A run may add to its session's metadata. Changing it would hand the conversation to another tenant."""
    for key, value in given.items():
        if stored.get(key, value) != value:
            raise SessionError(
                f"This session has another value for the metadata key {key!r}, so nothing was run. "
                "Check the session's id, or change the value on purpose with runtime.set_metadata."
            )
    return checked_metadata({**stored, **given})


async def prepared(job: Job, prepare: Any) -> Job:
    """The job with the `deps`, `llm` and `limits` that `prepare` sets on it."""
    seen = replace(job, metadata={**job.metadata}, limits={**(job.limits or {})})
    try:
        with blame("prepare function"):
            returned = await call(prepare, seen)
            if not isinstance(returned, Job | None):
                raise TypeError("what it returned would be lost. Set job.deps, job.llm or job.limits")
            seen = returned or seen
            check_limits({key: x for key, x in (seen.limits or {}).items() if key not in (job.limits or {})})
            return replace(job, deps=seen.deps, llm=seen.llm, limits={**(job.limits or {}), **(seen.limits or {})})
    except PluginError as error:
        advice = "Nothing was run or stored: correct it, or the metadata that it reads, and try again."
        advised = PluginError(f"{str(error).rstrip('.')}. {advice}")
        advised.summary = f"{public_text(error).rstrip('.')}. {advice}"
        raise advised from error.__cause__


def models_for(llm: Any, host: Host) -> list[Model]:
    """A caller's model and its fallbacks. They last for one run or ask, and are then given to `release`."""
    builder = Builder(host)
    models = builder.models(Loader("", host.folder, host.env).load_llm(llm))
    if builder.problems:
        raise ConfigError(*builder.problems)
    return models


async def release(models: list[Model]) -> None:
    """Close the providers that were built for them. Builtin ones share their connections, and keep nothing."""
    for model in models:
        entry = model.config.entry
        close = getattr(model.instance, "aclose", None)
        if close and entry.constructor and not entry.is_builtin:
            try:
                with anyio.CancelScope(shield=True):
                    await call(close)
            except Exception:
                logging.getLogger("openagents").exception('Closing the provider "%s" failed', entry.name)


def limits_for(agent: BuiltAgent, overrides: Mapping[str, Any]) -> Limits:
    if overrides.get("compaction") == NOT_STORED:
        overrides = {**overrides, "compaction": _missing_compaction}
    try:
        limits = Limits.model_validate({**dict(agent.config.runtime), **overrides})
    except ValidationError as error:
        raise ConfigError(f"limits: {explain(error, Limits.model_fields)}") from None
    try:
        limits.compaction = checked_compaction(limits.compaction, agent.hosts[0].folder)
    except ConfigError as error:
        raise ConfigError(f"limits: compaction: {error}") from None
    return limits


def stored_limits(overrides: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """A journal holds no function, and never causes an import."""
    if not overrides:
        return None
    if overrides.get("compaction", "off") in ("clear", "summarize", "off"):
        return dict(overrides)
    return {**overrides, "compaction": NOT_STORED}


def _missing_compaction(messages: object, room: int) -> NoReturn:
    raise ConfigError(
        "This run began with a compaction function in its limits, which is never stored. "
        'Resume it with limits={"compaction": ...}, or set that in prepare.'
    )


def check_limits(overrides: Mapping[str, Any]) -> None:
    for name in SHARED_LIMITS:
        if name in overrides:
            raise ConfigError(f"limits: {name} is shared by all runs, so one cannot set it. Set runtime.{name}.")


def check_prices(models: list[Model]) -> None:
    for model in models:
        if problem := model.price_problem:
            raise ConfigError(problem)


def checked_tools(specs: Any) -> list[ToolSpec]:
    if not isinstance(specs, list | tuple) or not all(
        isinstance(x, ToolSpec) and x.name and isinstance(x.name, str) and isinstance(x.parameters, dict) for x in specs
    ):
        raise ConfigError("tools must be a list of ToolSpec(name, description, parameters), which the caller will run.")
    return [ToolSpec(spec.name, spec.description, through_json(spec.parameters)) for spec in specs]


def external_tools(specs: Sequence[ToolSpec], agent: BuiltAgent) -> list[Tool]:
    """The caller's own tools, whose results it supplies."""
    names = [*agent.tools]
    for spec in specs:
        if spec.name in names:
            raise ConfigError(f'tools: agent "{agent.config.id}" already has a tool named "{spec.name}". Rename yours.')
        names.append(spec.name)
    tools = [
        Tool(spec.name, spec.description, spec.parameters, _never, external=True, approver="user") for spec in specs
    ]
    # Checked without the caller's schema, whose patterns could take for ever to match.
    return [replace(tool, validate=validator(replace(tool, parameters={}))) for tool in tools]


async def _never(params: dict[str, Any], context: Context) -> None:
    raise AssertionError("an external tool is never run here")


async def instructions_for(function: Any, context: Context) -> str:
    with blame(f'instructions of agent "{context.agent_id}"'):
        text = await context._run.call_in_time(function, context)
        if not isinstance(text, str | None):
            raise TypeError(f"it must return a string, not {type(text).__name__}")
        return text or ""


async def is_enabled(tool: Tool, context: Context) -> bool:
    try:
        return bool(await context._run.call_in_time(tool.enabled, context))
    except Exception:
        logging.getLogger("openagents").exception("The enabled function of %r failed, so it is left out", tool.name)
        return False
