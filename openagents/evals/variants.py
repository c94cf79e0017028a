"""Builds an agent again for an experiment, so that its own store gets none of the experiment's sessions.

This is the one place in the package that looks inside a `Runtime`.
"""

from contextlib import AsyncExitStack
from copy import copy
from typing import Any, NamedTuple

import anyio

from openagents import Agent, ConfigError, Runtime, SessionStore, load_config
from openagents.config.models import AgentConfig
from openagents.errors import suggest

Variant = Agent | Runtime | tuple[Runtime, str]


class Subject(NamedTuple):
    runtime: Runtime
    agent_id: str


def subject_of(name: str, variant: Any) -> Subject:
    match variant:
        case Agent():
            return Subject(variant.runtime, variant.name)
        case Runtime() if len(variant.config.agents) == 1:
            return Subject(variant, variant.config.agents[0].id)
        case Runtime():
            raise ConfigError(f'The variant "{name}" has several agents. Give (runtime, "AGENT_ID").')
        case (Runtime() as runtime, str(agent_id)):
            if agent_id not in (ids := [agent.id for agent in runtime.config.agents]):
                raise ConfigError(f'The variant "{name}" has no agent "{agent_id}". {suggest(agent_id, ids)}')
            return Subject(runtime, agent_id)
    raise ConfigError(f'The variant "{name}" is a {type(variant).__name__}. Give an Agent or a Runtime.')


def rebuilt(original: Runtime, store: SessionStore, closing: AsyncExitStack, *, without_effects: bool) -> Runtime:
    """It runs in this process, on `store`. `without_effects` makes every tool external, so that none can run."""
    local = load_config({"session": store})
    agents = original.config.agents
    if without_effects:
        agents = [_without_effects(agent, store, closing) for agent in agents]
    changes = {"session": local.session, "runner": local.runner, "subscribers": [], "agents": agents}
    runtime = Runtime(original.config.model_copy(update=changes))
    runtime._host.private_paths |= original._host.private_paths
    if original.events.subscriptions:
        runtime.events.subscribe(["*", "!shutdown.*"], original.events.publish, lossless=True)
    for agent in runtime._agents.values() if without_effects else ():
        for memory, _ in agent.memories:
            if hasattr(memory.instance, "forget_turns"):  # it keeps turns outside the session
                memory.methods.pop("writeback", None)

    async def close() -> None:
        # An object that was passed in place of a class is shared with the original, which must stay usable.
        shared = {id(plugin) for plugin in (store, *original._plugins)}
        runtime._plugins = [plugin for plugin in runtime._plugins if id(plugin) not in shared]
        with anyio.CancelScope(shield=True):
            await runtime.aclose()

    closing.push_async_callback(close)
    return runtime


def _without_effects(agent: AgentConfig, store: SessionStore, closing: AsyncExitStack) -> AgentConfig:
    def target(given: str | Agent) -> str | Agent:
        if isinstance(given, str):
            return given
        twin = copy(given)
        twin.runtime = rebuilt(given.runtime, store, closing, without_effects=True)
        twin._built, twin.aclose = twin.runtime._agent(None), _leave_open
        return twin

    tools = [tool.model_copy(update={"external": True}) for tool in agent.tools]
    return agent.model_copy(update={"tools": tools, "handoffs": [*map(target, agent.handoffs)]})


async def _leave_open(grace_s: float = 0) -> None:
    """A handoff's target is closed by `rebuilt`, which knows what it shares."""
