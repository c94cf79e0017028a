"""What a job means in its session: a new run, one that continues, or one that has already ended."""

import logging
import os
from dataclasses import replace
from functools import partial
from typing import Any

from openagents.concurrency.bus import EventBus
from openagents.config.build import BuiltAgent
from openagents.engine import shaping
from openagents.engine.approval import new_decisions
from openagents.engine.fitting import drop_old_guesses
from openagents.engine.handoff import reachable
from openagents.engine.nested import ENGINE
from openagents.engine.replay import Replay, State
from openagents.engine.run import Run, Setup
from openagents.errors import (
    ConfigError,
    NoSuchSession,
    ReplayError,
    SessionError,
    SessionPaused,
    StoreError,
)
from openagents.events import Event
from openagents.host import Host
from openagents.journal.reader import RunLog, parse
from openagents.journal.records import (
    FORMAT,
    Begin,
    Boundary,
    End,
    Pending,
    Rewind,
    Snapshot,
    Trim,
    as_text,
    through_json,
)
from openagents.journal.writer import Journal
from openagents.messages import Message
from openagents.outputs import output_type, stored_output
from openagents.protocols import Job
from openagents.records import RunResult


async def open_run(
    journal: Journal, job: Job, host: Host, agents: dict[str, BuiltAgent], bus: EventBus
) -> Run | RunResult[Any]:
    """The run, ready to live; or its result, if it has one already. What cannot work fails before any write."""
    if job.owner and not await journal.belongs_to(job.owner):
        raise NoSuchSession(job.session_id)
    log = await _find(journal, job)
    if log is None:
        return await _new_run(journal, job, host, agents[job.agent_id or ""], bus)
    begin, decisions = log.begin, new_decisions(job, log)
    if log.end:
        return _ended(job, log, log.end, bus)
    addressed = agents.get(begin.addressed or begin.agent_id)
    agent = reachable(addressed).get(begin.agent_id) if addressed else agents.get(begin.agent_id)
    may_resume = (None, begin.agent_id, log.agent_id) if job.input_text is None else ()
    is_theirs = job.agent_id in (begin.addressed or begin.agent_id, *may_resume)
    if agent is None or agent.pattern.name != begin.pattern or not is_theirs:
        raise ReplayError(
            f'Run {log.run_id!r} belongs to the agent "{begin.addressed or begin.agent_id}" with the pattern '
            f'"{begin.pattern}". Resume it with those, or abandon it.'
        )
    limits = {**(begin.limits or {}), **(job.limits or {})}
    job = replace(job, agent_id=begin.addressed or begin.agent_id, run_id=log.run_id, limits=limits, tools=begin.tools)
    job = await _prepared(job, begin, host)
    if begin.with_llm and job.llm is None:
        raise ConfigError(
            f"Run {log.run_id!r} began with an llm, which is never stored. Give it again, or set it in prepare."
        )
    if begin.with_deps and job.deps is None:
        warning = "Run %r began with deps, and is resumed without. Pass deps= to resume, or set job.deps in prepare."
        logging.getLogger("openagents").warning(warning, log.run_id)
    setup = _set_up(job, addressed or agent, agent, host)
    journal.continue_turn(log, resumed=True)
    replay = Replay(journal, await _opening_state(journal, begin), log)
    replay.new_decisions = decisions
    replay.decisions |= {decision.call_id: decision for decision in decisions}
    replay.unchecked = {each.call_id for each in decisions if log.gated[each.call_id].key in replay.expected}
    return await _with_trim(Run(agent, setup, job, begin, replay, bus, ENGINE))


async def _prepared(job: Job, before: Boundary, host: Host) -> Job:
    """With the session's metadata, and with what `prepare` sets."""
    if before.metadata:
        job = replace(job, metadata=shaping.checked_metadata({**before.metadata, **job.metadata}))
    return await shaping.prepared(job, host.config.prepare) if host.config.prepare else job


def _set_up(job: Job, addressed: BuiltAgent, agent: BuiltAgent, host: Host) -> Setup:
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
    return Setup(agent.config.id, models, limits, given, tools, addressed)


async def _find(journal: Journal, job: Job) -> RunLog | None:
    """The recorded run that the job means; None if it asks for a new one."""
    records = await journal.read(run_id=job.run_id) if job.run_id is not None and journal.last else []
    log = RunLog(records) if records else None
    if job.input_text is not None:
        if log and not is_retry(job, log):
            raise SessionError(f"Run {job.run_id!r} had a different input or agent. Use a new run_id.")
        return log
    if journal.last is None or (job.run_id is not None and log is None):
        run = "run" if job.run_id is None else f"run {job.run_id!r}"
        raise SessionError(f"Session {job.session_id!r} has no {run} to resume. Check the id and the store.")
    log = log or await last_run(journal)
    if log is None:
        raise SessionError(f"Session {job.session_id!r} has no run to resume, since all were rewound. Send a message.")
    if job.run_id is None and job.decisions and log.gated.keys().isdisjoint(job.decisions):
        for record in await journal.read(kind=Pending.kind):  # a late repeat, for an earlier run
            if parse(record, Pending).call.id in job.decisions:
                return RunLog(await journal.read(record.turn))
    return log


def _message(job: Job) -> Message:
    return Message("user", job.input_text or "", attachments=job.attachments)


def is_retry(job: Job, log: RunLog) -> bool:
    if log.end and (log.begin.addressed or log.begin.agent_id) != job.agent_id:
        return False  # for an unfinished run, that is a ReplayError
    return bool(through_json([log.begin.message, *log.begin.history]) == through_json([_message(job), *job.history]))


async def _new_run(journal: Journal, asked: Job, host: Host, addressed: BuiltAgent, bus: EventBus) -> Run:
    unfinished = await unfinished_run(journal)
    if unfinished and unfinished.undecided:
        raise SessionPaused(journal.session_id or "", unfinished.undecided)
    before = Boundary(format=FORMAT, state_turn=None, session_nonce=os.urandom(8).hex())
    if journal.last:
        before = unfinished.boundary() if unfinished else parse(journal.last, Boundary)
    is_handed_on = addressed.config.id in before.handed_on_by
    agent = reachable(addressed).get(before.holder, addressed) if is_handed_on else addressed
    job = await _prepared(asked, before, host)
    setup, wanted = _set_up(job, addressed, agent, host), job.output_type or addressed.config.output_schema
    output = None if wanted is None else output_type(wanted)
    if unfinished:
        before = await close(journal, unfinished)
    begin = Begin(
        agent_id=agent.config.id, pattern=agent.pattern.name, nonce=os.urandom(12).hex(), message=_message(job),
        history=job.history or (), output_schema=output.declared if output else None,
        result_chars=setup.limits.max_tool_result_chars, sessionless=job.session_id is None,
        addressed="" if agent is addressed else addressed.config.id, limits=dict(asked.limits or {}) or None,
        tools=job.tools or (), with_deps=job.deps is not None, with_llm=job.llm is not None, started=job.detached,
        **before.handed_on(),
    )  # fmt: skip
    begin.format = FORMAT
    begin.metadata = dict(job.metadata) or None
    replay = Replay(journal, await _opening_state(journal, begin), None)
    journal.begin_turn(begin.nonce if job.run_id is None else job.run_id)
    journal.add(begin)
    await journal.flush()
    return await _with_trim(Run(agent, setup, job, begin, replay, bus, ENGINE))


async def _with_trim(run: Run) -> Run:
    """A run starts from the session's latest compaction, unless it has made one of its own."""
    if run.begin.trim_turn is not None:
        records = await run.journal.read(run.begin.trim_turn, kind=Trim.kind)
        run.opening_trim = next((trim for x in reversed(records) if not (trim := parse(x, Trim)).owner), None)
        run.trim = run.trim or run.opening_trim
        if not run.is_resumed:
            drop_old_guesses(run)
    return run


async def _opening_state(journal: Journal, begin: Begin) -> State:
    """The snapshot of the last turn that changed the state."""
    if begin.state_turn is None:
        return State({})
    for record in await journal.read(begin.state_turn, kind=Snapshot.kind):
        return State(parse(record, Snapshot).snapshot)
    raise StoreError(f"Session {journal.session_id!r} lacks the record of its state. Restore a backup.")


async def unfinished_run(journal: Journal) -> RunLog | None:
    if journal.last is None or journal.last.kind in (End.kind, Rewind.kind):
        return None
    return RunLog(await journal.read(journal.last.turn))


async def last_run(journal: Journal) -> RunLog | None:
    """The last one that no rewind has dropped."""
    if (last := journal.last) is None:
        return None
    turns = [last.turn]
    if last.kind == Rewind.kind:
        rewind = parse(last, Rewind)
        turns = rewind.stored_turns(range(rewind.turns)[-1:])
    records = await journal.read(turns[0]) if turns else []
    return RunLog(records) if records else None


async def abandon(journal: Journal, run_id: str | None = None) -> bool:
    """False if the session has no unfinished run, or if that is not the one named."""
    log = await unfinished_run(journal)
    return bool(log and run_id in (None, log.run_id) and await close(journal, log))


async def close(journal: Journal, log: RunLog) -> End:
    """End an unfinished run, keeping what its finished tools did."""
    journal.continue_turn(log, resumed=False)
    replay = Replay(journal, await _opening_state(journal, log.begin), log)
    replay.apply_changes()
    messages, snapshot = log.messages_so_far(), replay.state.snapshot
    return await journal.end_turn(log.begin, "closed", None, messages, log.usage(), snapshot, log.begin.metadata)


def _ended(job: Job, log: RunLog, end: End, bus: EventBus) -> RunResult[Any]:
    if end.status != "completed":
        raise log.closed_error()
    output = stored_output(end, job.output_type)
    if job.listener:  # observers were told when it happened; only this caller needs the answer again
        told = partial(
            Event, session_id=job.session_id, run_id=log.run_id, agent_id=end.agent_id, metadata=end.metadata or {}
        )
        job.listener(told("model.delta", data={"text": as_text(end.output)}, **bus.stamp()))
        job.listener(told("run.completed", data={"output": output, "usage": end.usage}, **bus.stamp()))
    return RunResult(
        output, "completed", end.usage, end.messages, log.run_id, job.session_id, [], log.records, end.agent_id
    )
