"""Hands a run to another agent, which carries it on with the same messages, limits and output type."""

from openagents.config.build import BuiltAgent
from openagents.engine.run import Run
from openagents.journal.records import LABELS, NEWEST_FORMAT, Handoff


def reachable(agent: BuiltAgent) -> dict[str, BuiltAgent]:
    """By id, the agents of its config, and every agent that handoffs lead to from it."""
    found, unseen = dict[str, BuiltAgent](), [agent, *agent.peers.values()]
    for each in unseen:
        if each.config.id not in found:
            found[each.config.id] = each
            unseen += each.handoffs.values()
    return found


async def hand_off(run: Run, target: BuiltAgent) -> None:
    source, context = run.agent.config.id, run.context
    run.next_agent = None
    [effect] = await run.scope.effects((LABELS["handoff"].format(target.config.id), None))

    async def record() -> Handoff:
        return Handoff(format=NEWEST_FORMAT, owner=run.key, from_agent=source, agent_id=target.config.id)

    is_new = effect.outcome is None
    handoff = await run.scope.perform(effect, Handoff, record)
    if is_new:
        run.announce(handoff)
    given_tools = [tool for tool in run.setup.given_tools if tool.name not in target.tools]
    run.agent, run.setup = target, run.setup.for_agent(target, run.setup.limits)
    run.setup.given_tools, context.tools = given_tools, run.setup.tools
    run.check_prices(run.setup.models)
    context.agent_id, context.memory_view, context.tool_results = target.config.id, {}, []
    run.open_calls.clear()
    run.last_ask, run.streamed = None, ""
