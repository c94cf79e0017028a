"""`check_runs`: resumes a copy of each run that has not ended, and halts it where its journal ends.

Unlike `testing.replay` it uses today's agents whole, with their hooks and sub-agents, and it needs no extra.
"""

import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, NoReturn

import anyio

from openagents import registry
from openagents.concurrency.threads import call_store
from openagents.config.build import BuiltAgent, handed_to
from openagents.engine import shaping
from openagents.engine.approval import expire
from openagents.engine.closing import Closer
from openagents.engine.loop import live
from openagents.engine.nested import ENGINE
from openagents.engine.replay import Replay
from openagents.engine.run import AgentRun
from openagents.engine.session import open_run
from openagents.engine.unfinished import unfinished_run
from openagents.errors import NotAllowed, OpenAgentsError, Pause, ReplayError
from openagents.host import Host
from openagents.journal.encoding import encode
from openagents.journal.query import Query
from openagents.journal.reader import RunLog, parse
from openagents.journal.records import Effect, Handoff, Part, Pending, Result, Start, Stop, Wait
from openagents.journal.store import SessionStore
from openagents.journal.writer import Journal
from openagents.protocols import Job
from openagents.records import Record, RunFinding, SessionInfo, StrandedRuns
from openagents.runs.handle import Reach
from openagents.runs.options import Decisions

AT_ONCE = 8
MAX_SECONDS = 60
"""Seconds that `check_runs` gives each run."""
STAND_IN = {"provider": "mock"}
NOT_ENDED = ("paused", "waiting", "unfinished")
OWNER = "check"


class Prognosis(NamedTuple):
    """With no `why`, the run would go on as it should."""

    why: str = ""
    is_stranded: bool = False


class Rehearsal(Replay):
    """Takes over from `real`, and pauses wherever that would do something new."""

    def __init__(self, real: Replay, agents: Iterable[BuiltAgent], *, lacks_deps: bool) -> None:
        super().__init__(real.journal, real.state, real.log, real.doubts)
        self.decisions = real.decisions
        self.new_decisions = real.new_decisions
        self.unchecked = real.unchecked
        self.is_copy = True
        self.fault: OpenAgentsError | None = None
        self.lost: list[str] = []
        self.warnings: list[str] = []
        self._pretended = {decision.call_id for decision in real.new_decisions}
        self._agents = [*agents]
        self._lacks_deps = lacks_deps
        self._is_waiting = bool(real.log and real.log.waits)
        self._entered: set[str] = set()  # the keys of the read-only tools that were run as far as their waits

    def halt(self, error: OpenAgentsError) -> NoReturn:
        self.fault = self.fault or error  # `halted` does not outlast the attempt
        super().halt(error)

    def before_memory(self) -> NoReturn:
        raise Pause

    def _is_due(self, effect: Effect) -> bool:
        """Whether it is a gated call that may yet run."""
        if not (pending := effect.get(Pending)) or effect.get(Start) or effect.outcome:
            return False
        decision = self.decisions.get(pending.call.id)
        return decision is None or pending.call.id in self._pretended or (decision.approved and not decision.answer)

    async def catch_up(self, effect: Effect) -> None:
        await super().catch_up(effect)
        if not self._is_due(effect):  # which goes on, to be compared with what its approver saw
            raise Pause

    def _waits_inside(self, effect: Effect) -> list[Effect]:
        inside = [self.expected[key] for key in self.inside(effect)] if self._is_waiting else []
        return [each for each in inside if each.get(Wait) and not each.outcome]

    def skip_inside(self, effect: Effect) -> None:
        due = [self.expected[key].parts[Pending] for key in self.inside(effect) if self._is_due(self.expected[key])]
        self.lost += [f'"{x.call.tool}" (id {x.call.id}) is inside {effect.label}, which cannot go on.' for x in due]
        if effect.key not in self._entered:  # a tool may find that it no longer needs to wait
            waits = self._waits_inside(effect)
            self.lost += [f"It is in {wait.label} inside {effect.label}, which cannot go on." for wait in waits]
        super().skip_inside(effect)

    def add(self, effect: Effect, part: Part) -> None:
        """No tool runs before its start is added."""
        if isinstance(part, Start) and not (part.reruns or self._only_delegates(part.call.tool)):
            self._enter_or_pause(effect, part)
        if isinstance(part, Result) and self._is_due(effect):
            if part.outcome == "failed":
                self.lost.append(f'"{part.call.tool}" (id {part.call.id}) cannot be answered. {part.error}')
            elif part.outcome == "denied":
                self.warnings.append(f'Its call of "{part.call.tool}" would be refused, even if approved. {part.error}')
            raise Pause
        super().add(effect, part)

    def _enter_or_pause(self, effect: Effect, start: Start) -> None:
        if start.read_only and self._waits_inside(effect) and not self._lacks_deps:
            self._entered.add(effect.key)
            return
        if effect.get(Start):
            self.warnings.append(f'What it did inside "{start.call.tool}" was not checked: that would run the tool.')
        super().skip_inside(effect)
        raise Pause

    def _only_delegates(self, tool: str) -> bool:
        """False for a name that is also an ordinary tool's."""
        agents = handed_to([*self._agents, *self.sub_agents.values()])
        having = [agent for agent in agents if tool in agent.tools]
        return bool(having) and all(tool in agent.delegating for agent in having)


class RunChecker:
    def __init__(self, reach: Reach, host: Host, agents: dict[str, BuiltAgent], closer: Closer) -> None:
        self._reach = reach
        self._host = host
        self._agents = agents
        self._closer = closer

    async def check_all(self) -> StrandedRuns:
        if self._reach.sessions.is_user:
            raise NotAllowed("Only an operator may check runs.")
        infos = await self._not_ended()
        unchecked = iter(infos)
        prognoses: dict[str, Prognosis] = {}

        async def work() -> None:
            for info in unchecked:
                prognoses[info.session_id] = await self._check_in_time(info)

        async with anyio.create_task_group() as tasks:
            for _ in range(AT_ONCE):
                tasks.start_soon(work)

        stranded = StrandedRuns(checked=len(infos))
        for info in infos:
            why, is_stranded = prognoses[info.session_id]
            finding = RunFinding(info.parent_id or info.session_id, info.status, why, info.call)
            if why:
                (stranded if is_stranded else stranded.warnings).append(finding)
        return stranded

    async def _not_ended(self) -> list[SessionInfo]:
        """A listing also has the parents of paused background calls, whatever their own status."""
        chats = await self._reach.sessions.infos(Query(status=NOT_ENDED))
        calls = await self._reach.sessions.infos(Query(status=NOT_ENDED, background=True))
        return [*{info.session_id: info for info in (*chats, *calls) if info.status in NOT_ENDED}.values()]

    async def _check_in_time(self, info: SessionInfo) -> Prognosis:
        try:
            with anyio.move_on_after(MAX_SECONDS):
                async with Journal(await self._copy_of(info.session_id), info.session_id) as journal:
                    log = await unfinished_run(journal)
                    return await self._check(journal, log) if log and not log.closing else Prognosis()
        except OpenAgentsError as error:
            return Prognosis(str(error), is_stranded=True)
        return Prognosis(f"It was not checked, as that takes over {MAX_SECONDS} s.")

    async def _copy_of(self, session_id: str) -> SessionStore:
        """No deadline passes in it while it is checked."""
        now = time.time()
        records = await call_store(self._reach.store, partial(self._reach.store.read, session_id))
        copy: SessionStore = registry.get("session_store", "in_memory").target()
        if records:
            copy.acquire(session_id, OWNER)
            copy.append(session_id, OWNER, [without_deadline(record, after=now) for record in records], False)
            copy.release(session_id, OWNER)
        return copy

    async def _check(self, journal: Journal, log: RunLog) -> Prognosis:
        # Only a call that is let through is compared with what its approver saw.
        in_time = [call for call in log.undecided if call.expires_at is None]
        decisions: Decisions = {call.id: {"result": ""} if call.external else True for call in in_time}
        job = Job(session_id=journal.session_id, decisions=decisions)
        if log.begin.with_llm:  # whoever resumes it gives the real one, and its prices
            job.llm = STAND_IN
            job.limits = {"max_cost": None}
        opened = await open_run(journal, job, self._host, self._agents, self._closer)
        assert isinstance(opened, AgentRun)
        try:
            _check_handoffs(opened, log)
            return self._without_a_caller(opened, log) or await self._rehearse(opened, log)
        finally:
            await shaping.release(opened.setup.given_models)

    def _without_a_caller(self, run: AgentRun, log: RunLog) -> Prognosis | None:
        """A worker has only what `prepare` gives. A caller who awaits the result has the rest."""
        if log.status != "waiting" or run.journal.session_id in self._reach.waiters:
            return None
        if not (_lacks_deps(run) or run.job.llm is STAND_IN):
            return None
        lacking = "deps" if _lacks_deps(run) else "an llm"
        why = f"It began with {lacking} that prepare does not give, so no worker can wake it. Set that in prepare."
        return Prognosis(why, is_stranded=True)

    async def _rehearse(self, opened: AgentRun, log: RunLog) -> Prognosis:
        expire(opened, log)
        replay = Rehearsal(opened.replay, self._agents.values(), lacks_deps=_lacks_deps(opened))
        run = AgentRun(opened.agent, opened.setup, opened.job, opened.begin, replay, ENGINE)
        run.memos = opened.memos
        if opened.job.llm is STAND_IN:
            replay.warnings.append("It began with an llm that prepare does not give, so whoever resumes it must.")
        try:
            if replay.recorded:
                await live(run)
        except Pause:
            if replay.fault:
                raise replay.fault from None
        except ReplayError:
            raise
        except OpenAgentsError as error:
            if _lacks_deps(run):
                return Prognosis(f"It was not checked, as prepare does not give the deps it began with. {error}")
            if str(error) not in [stop.error for stop in log.of(Stop)][-1:]:
                raise
            return Prognosis(f"It would fail again as it did before. {error}")
        return Prognosis(" ".join(replay.lost or replay.warnings), is_stranded=bool(replay.lost))


def without_deadline(record: Record, after: float = 0) -> Record:
    """For a copy: if the record is of a pending call that expires after that time, the call never does."""
    if record.kind != Pending.kind:
        return record
    pending = parse(record, Pending)
    if pending.expires_at is None or pending.is_overdue(after):
        return record
    return record._replace(data=encode(replace(pending, expires_s=None, position=0)))


def _lacks_deps(run: AgentRun) -> bool:
    return run.begin.with_deps and run.job.deps is None


def _check_handoffs(run: AgentRun, log: RunLog) -> None:
    """A replay would find this too, but only by waiting in vain for the handoff."""
    holder = run.agent
    for handoff in (each for each in log.of(Handoff) if not each.owner):
        targets = {target.config.id: target for target in holder.handoffs.values()}
        if handoff.agent_id not in targets:
            raise ReplayError(
                f'Run {log.run_id!r} was handed to "{handoff.agent_id}", which is no longer among the handoffs of '
                f'"{holder.config.id}". Restore that and resume, or abandon the run.'
            )
        holder = targets[handoff.agent_id]
