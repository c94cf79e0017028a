"""Which agent a variant stands for."""

from typing import Any, NamedTuple

from openagents import Agent, ConfigError, Runtime
from openagents.toolkit import did_you_mean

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
                raise ConfigError(f'The variant "{name}" has no agent "{agent_id}". {did_you_mean(agent_id, ids)}')
            return Subject(runtime, agent_id)
    kind = type(variant).__name__
    raise ConfigError(f'The variant "{name}" is a {kind}. Give an Agent or a Runtime, or several as {{"NAME": agent}}.')
