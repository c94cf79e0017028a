"""Finds today's tool for a call that was made earlier, and reconciles the calls that are in doubt."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from openagents.concurrency.threads import blame
from openagents.config.build import BuiltAgent, Hooks, handed_to
from openagents.config.follow_ups import FollowUp, takes
from openagents.engine import hooks
from openagents.engine.handoff import reachable
from openagents.engine.reconcile import reconcile, with_saved
from openagents.engine.results import as_result
from openagents.engine.run import AgentRun, Setup
from openagents.engine.screening import Screen
from openagents.engine.setting_up import outer_hooks, prepared_in
from openagents.engine.state import State
from openagents.errors import OpenAgentsError
from openagents.journal.acts import Act, Acts
from openagents.journal.reader import RunLog, parse
from openagents.journal.records import FORMAT, Amendment, Begin, Doubt, Handoff, Settlement, Start, SubAgent
from openagents.journal.values import digest
from openagents.journal.writer import Journal
from openagents.protocols import Job, Tool

log = logging.getLogger("openagents")


class Maker(NamedTuple):
    """The agent that made a call, as it is today. `tools` are all of its own, and `tool` is the call's."""

    agent: BuiltAgent
    outer_hooks: Hooks
    tools: dict[str, Tool]
    tool: Tool


class Makers:
    """`sub_agents` has, by their effects' keys, those that the run with this `nonce` has been seen to use."""

    def __init__(
        self, agents: Mapping[str, BuiltAgent], nonce: str = "", sub_agents: Mapping[str, BuiltAgent] | None = None
    ) -> None:
        self.agents = agents
        self._nonce = nonce
        self._sub_agents = sub_agents or {}
        self._listed: dict[int, dict[str, Tool]] = {}

    @classmethod
    def of_run(cls, run: AgentRun) -> "Makers":
        outermost = run.lineage[0]
        return cls((outermost.setup.addressed or outermost.agent).peers, run.begin.nonce, run.replay.sub_agents)

    async def find(self, act: Act) -> Maker | None:
        """None if its agent or its tool is gone, or if the tool now runs elsewhere."""
        if act.undoes:
            maker = await self.find(act.undoes)
            undo = maker and undo_of(maker.tool, act.undoes)
            return maker._replace(tool=undo) if maker and undo else None
        if (act.start and act.start.undoes) or (found := self._agent_of(act)) is None:
            return None
        agent, outer = found
        # A clone without side effects takes back only the calls that it was given answers to, and only in pretence.
        has_effects = all(each.has_effects for each in self.agents.values())
        if has_effects != bool(act.start):
            return None

        tools = await self._tools_for(agent, act.call.tool)
        tool = tools.get(act.call.tool)
        if tool and not has_effects:
            pretence = tool.undo.in_pretence() if isinstance(tool.undo, FollowUp) else None
            return Maker(agent, outer, tools, replace(tool, reconcile=None, undo=pretence))
        if tool is None or tool.external:
            return None
        return Maker(agent, outer, tools, with_saved(tool, act))

    async def _tools_for(self, agent: BuiltAgent, name: str) -> dict[str, Tool]:
        """Toolsets are asked only if they have the tool, or if its `reconcile` or `undo` could call theirs."""
        if (tool := agent.tools.get(name)) is None:
            return await self._all_tools(agent)
        if takes(tool.reconcile, "context") or takes(tool.undo, "context"):
            with suppress(OpenAgentsError):  # a server that is down must not stop an undo that does not need it
                return await self._all_tools(agent)
        return agent.tools

    def may_reconcile(self, doubt: Doubt) -> bool:
        """A quick look, which reads no journal and asks no toolset."""
        if not doubt.is_open or doubt.can_reconcile:
            return doubt.is_open
        tools = (agent.tools.get(doubt.call.tool) for agent in with_sub_agents(self.agents.values()))
        return any(tool and tool.reconcile for tool in tools)

    def _agent_of(self, act: Act) -> tuple[BuiltAgent, Hooks] | None:
        begin = act.log.begin
        if (addressed := self.agents.get(begin.addressed or begin.agent_id)) is None:
            return None
        agent = reachable(addressed).get(begin.agent_id)
        outer = outer_hooks(addressed, begin)
        for turning in act.route:
            if agent is None:
                return None
            outer = hooks.nested(outer, agent.hooks)
            agent = self._next_agent(agent, turning, begin)
        return (agent, outer) if agent else None

    def _next_agent(self, agent: BuiltAgent, turning: SubAgent | Handoff, begin: Begin) -> BuiltAgent | None:
        if isinstance(turning, Handoff):
            return reachable(agent).get(turning.agent_id)
        if begin.nonce == self._nonce and turning.key in self._sub_agents:
            return self._sub_agents[turning.key]
        candidates = [each for each in agent.sub_agents if each.config.id == turning.agent_id]
        peer = agent.peers.get(turning.agent_id)
        if turning.is_peer or (turning.is_peer is None and not candidates and peer is not agent):
            return peer
        return candidates[0] if len({*map(id, candidates)}) == 1 else None

    async def _all_tools(self, agent: BuiltAgent) -> dict[str, Tool]:
        if id(agent) not in self._listed:
            tools = {**agent.tools}
            for offer in agent.toolsets:
                with blame("toolset"):
                    tools |= {tool.name: tool for tool in await offer()}
            self._listed[id(agent)] = tools
        return self._listed[id(agent)]


def with_sub_agents(agents: Iterable[BuiltAgent]) -> list[BuiltAgent]:
    """These agents, and every one that their handoffs and tools lead to."""
    found: dict[int, BuiltAgent] = {}
    unseen = handed_to(agents)
    for agent in unseen:
        if id(agent) not in found:
            found[id(agent)] = agent
            unseen += handed_to(agent.sub_agents)
    return [*found.values()]


def undo_of(tool: Tool, act: Act) -> Tool | None:
    """The tool that takes this call back. It is called with the call's own arguments."""
    if not isinstance(tool.undo, FollowUp):
        return None
    undo = tool.undo.for_call(result=act.result, saved=act.saved and act.saved.value)
    return replace(undo.as_tool(), validate=tool.validate)


def lacks_deps(act: Act, function: Any, job: Job) -> bool:
    return (act.undoes or act).log.begin.with_deps and job.deps is None and takes(function, "context")


def _context_fields(act: Act) -> dict[str, Any]:
    """What the context of a call's `reconcile` says of it."""
    made = act.undoes or act
    fields = {"run_id": made.log.run_id, "idempotency_key": digest(act.seed, 32)}
    if act.undoes:
        fields["original_key"] = digest(made.seed, 32)
    return fields


async def work_for(run: AgentRun, act: Act, maker: Maker) -> tuple[Setup, Job]:
    """What the maker of a call uses when it comes back to that call, inside this run."""
    setup = run.setup.for_agent(maker.agent, run.setup.limits, hooks.nested(run.hooks.with_outer, maker.outer_hooks))
    setup.tools.update(maker.tools)
    begin = (act.undoes or act).log.begin
    addressed = begin.addressed or begin.agent_id
    if addressed == run.job.agent_id:
        return setup, run.job
    host = (run.lineage[0].setup.addressed or run.agent).hosts[0]
    return setup, await prepared_in(replace(run.job, agent_id=addressed), run.begin, host)


async def read_acts(journal: Journal, turns: range) -> Acts:
    """Those of these stored turns, as later settlements have left them."""
    records = await journal.read(turns=turns) if turns else []
    by_turn = [[*group] for _, group in groupby(records, lambda record: record.turn)]
    settlements = [parse(record, Settlement) for record in records if record.kind == Settlement.kind]
    return Acts([RunLog(turn) for turn in by_turn if turn[0].kind == Begin.kind], settlements)


class Reconciler:
    """Settles calls of unknown outcome whose tools can tell what happened. It asks once about each."""

    def __init__(self, run: AgentRun, makers: Makers) -> None:
        self.run = run
        self.makers = makers
        self._asked: set[str] = set()

    async def settle_doubts(self) -> None:
        """All of the session's."""
        replay = self.run.replay
        doubts = [doubt for doubt in replay.doubts.by_id.values() if self.makers.may_reconcile(doubt)]
        if not doubts or replay.is_copy:
            return
        acts = await _acts_of(replay.journal, doubts)
        for doubt in doubts:
            if act := acts.by_id.get(doubt.call.id):  # a fork has no record of a call that came after its last turn
                try:
                    await self.settle(act)
                except OpenAgentsError as error:
                    if replay.halted:
                        raise
                    log.warning('The call of "%s" stays in doubt: %s', doubt.call.tool, error)

    async def settle(self, act: Act) -> None:
        run = self.run
        maker = None if act.call.id in self._asked else await self.makers.find(act)
        if not (maker and maker.tool.reconcile):
            return
        setup, job = await work_for(run, act, maker)
        if lacks_deps(act, maker.tool.reconcile, job):
            return
        self._asked.add(act.call.id)
        state = State(deepcopy(run.replay.state.value))
        context = run.context
        screen = Screen(maker.agent, setup, job, run.begin, context.run_id, context.history, state, context._engine)
        record, value = await reconcile(maker.tool, act.call, screen.context(**_context_fields(act)))

        records: list[Amendment] = [record]
        if record.outcome != "unknown":
            settlement = await _settlement(act, maker, screen, value, took_effect=record.outcome == "succeeded")
            act.settle(settlement)
            run.replay.doubts.settle(settlement)
            records.append(settlement)
        for each in records:
            run.journal.add(each)
        await run.replay.flush()


async def _acts_of(journal: Journal, doubts: list[Doubt]) -> Acts:
    """Of the turns that made these calls, or the calls that they were to undo."""
    own = RunLog(journal.records)
    wanted = {call_id for doubt in doubts for call_id in (doubt.call.id, doubt.undoes) if call_id}
    wanted -= {start.call.id for start in own.of(Start)}
    turns = set()
    for record in await journal.read(kind=Start.kind) if wanted else ():
        if any(call_id in record.data for call_id in wanted):
            turns.add(record.turn)
    earlier = [RunLog(await journal.read(turn)) for turn in sorted(turns - {own.turn})]
    settlements = await journal.read(kind=Settlement.kind) if earlier else []
    return Acts([*earlier, own], [parse(record, Settlement) for record in settlements])


async def _settlement(act: Act, maker: Maker, screen: Screen, value: Any, *, took_effect: bool) -> Settlement:
    found: dict[str, Any] = {"error": value}
    if took_effect:
        try:
            found = {"result": None if act.undoes else as_result(act.call, value).result}
        except Exception as error:
            found = {"result": f"It took effect, but its result is not JSON: {type(error).__name__}."}
    answer = await screen.answer(act.call, found)
    settlement = Settlement(format=FORMAT, call=act.call, answer=answer, by="reconcile", is_screened=True)
    if took_effect and answer != found and takes(maker.tool.undo, "result"):
        settlement.unscreened = found
    return settlement
