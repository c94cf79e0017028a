"""What a new turn does if its session's run is at rest: a message may join that run, and news waits for its end."""

from dataclasses import replace

from openagents.engine.beginning import message_hash
from openagents.engine.rewinding import check_last_run
from openagents.engine.shaping import with_metadata
from openagents.engine.unfinished import last_run, unfinished_run
from openagents.errors import SessionError
from openagents.journal import background
from openagents.journal.reader import RunLog, parse
from openagents.journal.records import FORMAT, Arrival, Begin, Steer
from openagents.journal.writer import Journal
from openagents.outputs import output_type
from openagents.protocols import Job
from openagents.runs.recovery import NothingToDo, is_due


class Overdue(Exception):
    """The session's run is due, and no worker has woken it. `wake` does that, so that the message can follow."""

    def __init__(self, wake: Job) -> None:
        self.wake = wake


async def joined(journal: Journal, job: Job, *, may_wake: bool) -> tuple[Job, Steer | None]:
    """For a job with a message: the job as it is, or a resume and what that is to add to its run."""
    log = await unfinished_run(journal)
    boundary = log.boundary() if log else await journal.boundary()
    if boundary.parent:
        raise SessionError(
            f"Session {job.session_id!r} is a background call's. Send messages to {boundary.parent.session_id!r}."
        )
    if (
        job.run_id is not None
        and boundary.may_have_joined(job.run_id)
        and (run_id := await _joined_before(journal, job))
    ):
        return _as_resume(job, run_id), None
    if not (log and log.refuses_messages) or job.replacing is not None:
        return job, None
    if job.run_id is not None and await journal.read(run_id=job.run_id, kind=Begin.kind):
        return job, None
    if not _may_join(job, log):
        if may_wake and await is_due(journal.store, journal.session_id or "", log):
            with_metadata(boundary.metadata or {}, job.metadata)  # another tenant's deps must not get into the run
            llm = job.llm if log.begin.with_llm else None
            raise Overdue(Job(session_id=job.session_id, run_id=log.run_id, deps=job.deps, llm=llm, is_wake=True))
        return job, None
    check_last_run(journal, job.last_run_id)
    steer = Steer(format=FORMAT, id=job.run_id or "", text=job.input_text or "", attachments=job.attachments)
    steer.ends_waits = True
    steer.input_hash = message_hash(job, steer.id)
    return _as_resume(job, log.run_id), steer


def _as_resume(job: Job, run_id: str) -> Job:
    return replace(job, input_text=None, run_id=run_id, attachments=(), history=())


async def _joined_before(journal: Journal, job: Job) -> str | None:
    """If the job is a retry, the id of the run that its message joined."""
    for record in await journal.read(kind=Steer.kind):
        if (steer := parse(record, Steer)).ends_waits and steer.id == job.run_id:
            if steer.input_hash != message_hash(job, steer.id):
                raise SessionError(f"Run {job.run_id!r} had a different input or agent. Use a new run_id.")
            return record.run_id
    return None


def _may_join(job: Job, log: RunLog) -> bool:
    """Nothing may be left for the run to wait for, and its answer must be one that the sender asks for."""
    if log.undecided or not (log.waits and log.waits.interruptible):
        return False
    wanted = output_type(job.output_type)
    is_of_its_type = wanted is None or wanted.declared == log.begin.output_schema
    return is_of_its_type and job.agent_id in (log.begin.addressed or log.begin.agent_id, log.agent_id)


async def outcomes_job(journal: Journal, job: Job, *, has_prepare: bool) -> Job:
    """The job of a turn that tells of background calls which have ended. Raises unless one is to begin now."""
    launches = (await journal.boundary_now()).launches if journal.last else ()
    ended = await background.ended(journal, launches)
    log = await unfinished_run(journal)
    if ended and log:  # even one that has failed, since its caller may yet try it again
        journal.continue_turn(log, resumed=False)
        new = sorted(set(ended).difference(arrival.id for arrival in log.of(Arrival)))
        for delivery in await background.deliveries(journal, new, may_yet_begin=()):
            journal.add(Arrival(format=FORMAT, id=delivery.id, doubts=delivery.doubts))
        await journal.flush()
        raise NothingToDo("Its run has not ended, and is told if it goes on.")
    if not ended:
        raise NothingToDo("It has been told.")

    like = (await background.runs_of(journal, ended[:1])).get(ended[0]) or await last_run(journal)
    assert like
    begin = like.begin
    if ((begin.with_deps and job.deps is None) or (begin.with_llm and job.llm is None)) and not has_prepare:
        raise SessionError(
            "The run that made its background call began with deps or an llm, which are never stored. "
            "Set them in prepare, or the model is told with the session's next message."
        )
    return replace(job, agent_id=begin.addressed or begin.agent_id, limits=begin.limits)
