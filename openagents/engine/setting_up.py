"""What an attempt of a run uses, from its job and from what its session hands on."""

from dataclasses import replace

from openagents.config.build import BuiltAgent, Hooks, handed_to
from openagents.engine import hooks, shaping
from openagents.engine.run import AgentRun, Setup
from openagents.errors import ConfigError
from openagents.host import Host
from openagents.journal.records import Boundary
from openagents.protocols import Job


async def prepared_in(job: Job, before: Boundary, host: Host) -> Job:
    """With the session's metadata, and with what `prepare` sets."""
    if before.metadata:
        job = replace(job, metadata=shaping.with_metadata(before.metadata, job.metadata))
    return await shaping.prepared(job, host.config.prepare) if host.config.prepare else job


def set_up(job: Job, addressed: BuiltAgent, agent: BuiltAgent, before: Boundary, host: Host) -> Setup:
    """`agent` is the one addressed, or the one that an earlier run handed the session to."""
    given = [] if job.llm is None else shaping.models_for(job.llm, host)
    models = (given or agent.models) if agent is addressed else (agent.models or given or addressed.models)
    if not models:
        raise ConfigError(
            f'The llm of agent "{agent.config.id}" is "inherit". Give the run an llm, or set it in prepare.'
        )
    limits = shaping.limits_for(agent, job.limits) if job.limits else agent.config.runtime
    if limits.max_cost is not None:
        shaping.check_prices(models)
    tools = shaping.external_tools(job.tools, agent) if job.tools else []
    return Setup(agent.config.id, models, limits, given, tools, addressed, outer_hooks(addressed, before))


def outer_hooks(addressed: BuiltAgent, before: Boundary) -> Hooks:
    """The agents that handed the session on still guard it in later turns."""
    outer: Hooks = {}
    if addressed.config.id in (before.holder, *before.handed_on_by):
        for agent in handed_to([addressed, *addressed.peers.values()]):
            if agent.config.id in before.handed_on_by:
                outer = hooks.nested(outer, agent.hooks)
    return outer


async def with_memos(run: AgentRun) -> AgentRun:
    if run.begin.memo_turns or run.replay.log:
        await run.memos.open(run.begin, has_window=bool(run.setup.models[0].window))
    return run
