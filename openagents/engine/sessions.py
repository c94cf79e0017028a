"""Turns a job into a run of its session: a new one, one that continues, or one that already ended."""

import os
from contextlib import suppress
from functools import partial
from typing import Any

from openagents.concurrency.bus import EventBus
from openagents.config.build import BuiltAgent
from openagents.engine.failures import Pause
from openagents.engine.frame import Frame, Run
from openagents.engine.journal import Journal
from openagents.engine.ledger import Ledger
from openagents.engine.loop import Effects, observed, run_frame
from openagents.engine.models import failure
from openagents.engine.output import OutputType, output_type
from openagents.engine.recorded import RecordedRun, Turns, as_turn, parse
from openagents.engine.state import State
from openagents.errors import OutputError, ReplayError, RunClosed, SessionError, SessionPaused, StoreError, list_calls
from openagents.events import Event
from openagents.messages import Message, Usage, well_formed
from openagents.protocols import Job, SessionStore
from openagents.records import FORMAT, Record, RunResult, as_text, through_json

EFFECTS = Effects()


class Session:
    """One visit to a session, under its lease."""

    def __init__(self, store: SessionStore, session_id: str | None, bus: EventBus) -> None:
        self.journal, self.bus = Journal(store, session_id), bus
        self.last: Record | None = None

    async def __aenter__(self) -> "Session":
        try:
            self.last = await self.journal.open()
        except BaseException:
            await self.journal.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.journal.close()

    async def execute(self, job: Job, agents: dict[str, BuiltAgent]) -> RunResult[Any]:
        recorded = await self._find(job)
        if recorded is None:
            return await self._start(job, agents[job.agent_id or ""])
        begin = recorded.begin
        decisions = _new_decisions(job, recorded)
        output = output_type(job.output_type or begin.get("output_schema"))
        if recorded.end:
            return self._ended(job, recorded, recorded.end, output)
        agent = agents.get(job.agent_id or begin["agent_id"])
        if agent is None or (agent.config.id, agent.pattern.name) != (begin["agent_id"], begin["pattern"]):
            raise ReplayError(
                f'Run {recorded.run_id!r} belongs to the agent "{begin["agent_id"]}" with the pattern '
                f'"{begin["pattern"]}". Resume it with those, or abandon it.'
            )
        self.journal.point_at(recorded.turn, recorded.run_id, recorded.records[:])
        frame = await self._frame(job, agent, begin, output, recorded)
        for decision in decisions:
            self.journal.add("decision", {**decision})
            recorded.decisions[decision["call_id"]] = decision
        await self.journal.flush()
        return await self._run(frame, begin, decisions)

    async def _find(self, job: Job) -> RecordedRun | None:
        """The recorded run that the job means; None if it asks for a new one."""
        records = await self.journal.read(run_id=job.run_id) if job.run_id is not None and self.last else []
        if job.input_text is not None:
            recorded = RecordedRun(records) if records else None
            if recorded and not _is_retry(job, recorded):
                raise SessionError(f"Run {job.run_id!r} had a different input or agent. Use a new run_id.")
            return recorded
        if self.last is None or (job.run_id is not None and not records):
            run = "run" if job.run_id is None else f"run {job.run_id!r}"
            raise SessionError(f"Session {job.session_id!r} has no {run} to resume. Check the id and the store.")
        recorded = RecordedRun(records) if records else await self._turn(self.last.turn)
        if not records and job.decisions and recorded.gated.keys().isdisjoint(job.decisions):
            for record in await self.journal.read(kind="pending"):  # a late repeat, for an earlier run
                if parse(record)["call"]["id"] in job.decisions:
                    return await self._turn(record.turn)
        return recorded

    async def _turn(self, turn: int) -> RecordedRun:
        return RecordedRun(await self.journal.read(turns=range(turn, turn + 1)))

    async def _start(self, job: Job, agent: BuiltAgent) -> RunResult[Any]:
        output = output_type(job.output_type or agent.config.output_schema)
        await self.close_unfinished(even_if_paused=False)
        nonce = os.urandom(12).hex()
        begin = {
            "format": FORMAT, "agent_id": agent.config.id, "pattern": agent.pattern.name, "nonce": nonce,
            "message": _message(job), "result_chars": agent.config.runtime.max_tool_result_chars,
            "state_turn": parse(self.last)["state_turn"] if self.last else None,
        }  # fmt: skip
        begin |= {"sessionless": True} if job.session_id is None else {}
        begin |= {"history": job.history} if job.history else {}
        begin |= {"output_schema": output.declared} if output else {}
        self.journal.point_at(self.last.turn + 1 if self.last else 0, nonce if job.run_id is None else job.run_id, [])
        frame = await self._frame(job, agent, begin, output, None)
        self.journal.add("begin", begin)
        await self.journal.flush()
        return await self._run(frame, begin, [])

    async def _state(self, begin: dict[str, Any]) -> State:
        """The run's opening state: the snapshot of the last turn that changed it."""
        if (turn := begin["state_turn"]) is None:
            return State({})
        for record in await self.journal.read(turns=range(turn, turn + 1), kind="state"):
            return State(parse(record)["snapshot"])
        raise StoreError(f"Session {self.journal.session_id!r} lacks the record of its state. Restore a backup.")

    async def _frame(
        self,
        job: Job,
        agent: BuiltAgent,
        begin: dict[str, Any],
        output: OutputType | None,
        recorded: RecordedRun | None,
    ) -> Frame:
        ledger = Ledger(self.journal, await self._state(begin), recorded)
        turns = Turns(self.journal.store, job.session_id)
        run = Run(ledger, recorded, begin["nonce"], job.deps, turns, EFFECTS, self.bus, job.listener)
        frame = Frame(run, agent, Message.parse(begin["message"]), output)
        if begin.get("sessionless"):  # a pause made its session, which the pattern has not seen
            frame.context.session_id = None
        frame.given_history = [Message.parse(message) for message in begin.get("history", ())]
        return frame

    async def _run(self, frame: Frame, begin: dict[str, Any], decisions: list[Any]) -> RunResult[Any]:
        journal, ledger, state, context = self.journal, frame.run.ledger, frame.run.ledger.state, frame.context

        async def work() -> Any:
            for decision in decisions:
                frame.emit("approval.decided", decision)
            try:
                output = await run_frame(frame)
                ledger.apply_changes()
                state.commit()
                if state.fault:
                    raise state.fault
            except Pause:
                if journal.session_id is None:
                    journal.session_id = f"paused-{frame.run.nonce}"
                    await journal.open()
                await journal.flush()
                raise
            except BaseException as error:
                ledger.stop(error)
                journal.add("stop", {**failure(error)})
                raise
            finally:
                ledger.halted = SessionError("This run is over. Await its asks and calls before it ends.")
            context.messages = well_formed(context.messages)
            await self._end(begin, "completed", through_json(output), context.messages, frame.usage, state)
            return output

        output, status = None, "paused"
        with suppress(Pause):
            output, status = await observed(frame, work), "completed"
        calls = frame.run.pending_calls() if status == "paused" else []
        ids = journal.run_id, journal.session_id
        return RunResult(output, status, frame.usage, context.messages, *ids, calls, journal.records)  # type: ignore[arg-type]

    async def _end(
        self, begin: dict[str, Any], status: str, output: Any, messages: list[Message], usage: Usage, state: State
    ) -> None:
        """An `end` record holds all that later turns need, so they never read the rest of its run."""
        journal = self.journal
        if state.changed:
            journal.add("state", {"snapshot": state.live})
        journal.add("end", {
            "format": FORMAT, "status": status, "agent_id": begin["agent_id"], "output": output,
            "input": Message.parse(begin["message"]).text, "messages": messages, "usage": usage,
            "state_turn": journal.turn if state.changed else begin["state_turn"],
        })  # fmt: skip
        await journal.flush()
        self.last = journal.records[-1]

    async def close_unfinished(self, *, even_if_paused: bool) -> bool:
        """Close the last run if it is open, keeping what its finished tools did."""
        if self.last is None or self.last.kind == "end":
            return False
        recorded = await self._turn(self.last.turn)
        if recorded.undecided and not even_if_paused:
            raise SessionPaused(self.journal.session_id or "", recorded.undecided)
        self.journal.point_at(recorded.turn, recorded.run_id, [])
        ledger = Ledger(self.journal, await self._state(recorded.begin), recorded)
        ledger.apply_changes()
        await self._end(recorded.begin, "closed", None, recorded.salvage(), recorded.usage(), ledger.state)
        return True

    def _ended(self, job: Job, recorded: RecordedRun, end: dict[str, Any], output: OutputType | None) -> RunResult[Any]:
        if end["status"] != "completed":
            raise RunClosed(recorded.run_id, recorded.finished_calls)
        turn, usage = as_turn(recorded.run_id, end), Usage(**end["usage"])
        try:
            value = turn.output
            if job.output_type and output:
                value = output.parse(turn.messages[-1].text)  # as it was validated the first time
        except ValueError as fault:
            raise OutputError(f"The stored output of run {turn.run_id!r} is not of this type: {fault}") from fault
        if job.listener:  # observers were told when it happened; only this caller needs the answer again
            told = partial(Event, session_id=job.session_id, run_id=turn.run_id, agent_id=turn.agent_id)
            job.listener(told("model.delta", data={"text": as_text(turn.output)}, **self.bus.stamp()))
            job.listener(told("run.completed", data={"output": value, "usage": usage}, **self.bus.stamp()))
        return RunResult(value, "completed", usage, turn.messages, turn.run_id, job.session_id, [], recorded.records)


def _message(job: Job) -> Message:
    return Message("user", job.input_text or "", attachments=job.attachments)


def _is_retry(job: Job, recorded: RecordedRun) -> bool:
    begin = recorded.begin
    if recorded.end and begin["agent_id"] != job.agent_id:  # for an unfinished run, that is a ReplayError
        return False
    stored = map(Message.parse, [begin["message"], *begin.get("history", ())])
    return bool(through_json([*stored]) == through_json([_message(job), *job.history]))


def _new_decisions(job: Job, recorded: RecordedRun) -> list[dict[str, Any]]:
    """Those not yet on record. All are checked before any is taken."""
    new = []
    for call_id, choice in (job.decisions or {}).items():
        if not isinstance(choice, bool | str):
            raise SessionError(f"The decision on {call_id!r} must be True, False, or a reason to deny it.")
        if call_id not in recorded.gated:
            pending = list_calls(recorded.undecided) or "none"
            raise SessionError(f"No call {call_id!r} awaits a decision in this session. Pending: {pending}.")
        if (earlier := recorded.decisions.get(call_id)) is None:
            reason = choice if isinstance(choice, str) else ""
            new.append(
                {"call_id": call_id, "tool": recorded.gated[call_id].tool, "approved": choice is True, "reason": reason}
            )
        elif earlier["approved"] != (choice is True):
            was = "approved" if earlier["approved"] else "denied"
            raise SessionError(f"Conflicting decision: call {call_id!r} was already {was}, and that stands.")
    return new
