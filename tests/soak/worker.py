"""One process of the soak: clients that send turns, with the agents that serve them.

Each pattern has its own agents, sessions and witness. A process serves them all, and the errands and schedules too, so
every kill strikes all.
"""

import json
import logging
import multiprocessing
import os
import random
import threading
import time
from functools import partial
from importlib import import_module
from itertools import count

import anyio

from openagents import RunClosed, Runtime, SessionError, SessionPaused
from openagents.journal.encoding import _adapter
from openagents.journal.reader import KINDS, decoder
from tests.promises.plans import faults_of, plan_in
from tests.soak.audit_waits import stalled_schedules
from tests.soak.deciding import decide, is_edited, settle
from tests.soak.desk import SCHEDULES, desk_config, reporter_config
from tests.soak.errands import PREFIX, Errand
from tests.soak.model import reply_to

PATTERNS = ("react", "plan_execute", "reflexion", "code_act")
TOOLS = {
    "charge": {"sequential": False},
    "reserve": {"sequential": False, "idempotent": True},
    "refund": {"approval": True},
    "question": {"external": True},
}
PAYMENTS = ("charge", "refund")
WINDOW = 3


def agents_of(pattern):
    return f"{pattern}_triage", f"{pattern}_billing"


def session_named(number):
    return f"{PATTERNS[number % len(PATTERNS)]} {number}"


def pattern_of(session_id):
    return session_id.split()[0]


class Gauge:
    """A runner that counts the runs under way in a process, where its killer can read that."""

    def __init__(self):
        self.under_way = [0, 0]  # of the patterns, and of the errands and schedules

    async def run(self, job, execute):
        index = pattern_of(job.session_id) not in PATTERNS
        self.under_way[index] += 1
        try:
            return await execute(job)
        finally:
            self.under_way[index] -= 1


def build(store, witnesses, gauge):
    agents = [agent for pattern in PATTERNS for agent in configs_for(pattern, witnesses[pattern])]
    agents += [desk_config(witnesses), reporter_config(witnesses)]
    return Runtime.from_config({"session": store, "agents": agents, "runner": gauge, "schedules": SCHEDULES})


def configs_for(pattern, witness):
    """Two agents, whose tools take a moment, and now and then time out before or after they act."""

    async def model(request):
        for fault in faults_of(request.messages):
            witness.note("malformed", fault)
        plans = [plan for message in request.messages if (plan := plan_in(message))]
        witness.note("asked", plans[-1]["id"], " ".join(plan["id"] for plan in plans[:-1]))
        await anyio.sleep(random.uniform(0, 0.06))
        return reply_to(request, pattern, TOOLS)

    def travel():
        time.sleep(random.uniform(0, 0.06))
        if random.random() < 0.03:
            raise TimeoutError

    def named(name):
        def invoke(label: str, context, memo: str = "", edited: bool = False):
            if name == "refund" and edited != is_edited(label):
                witness.note("wrong arguments", label)
            witness.note("called", context.run_id, context.idempotency_key if name in PAYMENTS else None)
            travel()
            witness.note(name, label, context.idempotency_key)
            if name in PAYMENTS:
                witness.note("paid", label)
            travel()
            return f"did {label}"

        return invoke

    tools = [{"id": name, "impl": named(name), **options} for name, options in TOOLS.items()]
    memory = {"type": "window_buffer", "config": {"window_size": WINDOW}}
    common = {"llm": model, "pattern": pattern, "tools": tools, "memory": memory}
    names = agents_of(pattern)
    return [{"id": name, "handoffs": [other], **common} for name, other in (names, names[::-1])]


def turn(seed, client, number, sessions):
    """The session and plan of a client's turn, the same in each of its lives."""
    chance = random.Random(f"{seed} {client} {number}")
    session_id = session_named(chance.randrange(sessions))
    names = [*TOOLS, *(f"transfer_to_{name}" for name in agents_of(pattern_of(session_id)))]
    rounds = [chance.choices(names, (6, 4, 2, 1, 1, 1), k=chance.randint(1, 3)) for _ in range(chance.randint(0, 2))]
    habits = {"started": chance.random() < 0.6, "rewords": chance.random() < 0.5, "gives_up": chance.random() < 0.5}
    return session_id, {"id": f"c{client}t{number}", "rounds": rounds, **habits}


async def outcome_of(runtime, witness, started, *message, **options):
    if not started:
        return await runtime.run_detailed(*message, **options)
    while True:
        run = await runtime.start(*message, **options)
        try:
            return await run.result()
        except SessionError as error:
            if type(error) is not SessionError:
                raise
            witness.note("orphaned", run.run_id)  # another process had recovered it, and was killed too


async def meddle(runtime, witnesses, sessions):
    """Steer or stop the runs of any process, and settle calls that nobody has repeated."""
    chance = random.Random()

    async def signal(session_id):
        if not (info := await runtime.session(session_id)):
            return
        witness = witnesses[pattern_of(session_id)]
        if info.in_doubt:
            await settle(runtime, witness, session_id, info.in_doubt[0])
            return
        run, text = await runtime.attach(session_id), f"steer {os.urandom(8).hex()}"
        if chance.random() < 0.15:
            if await run.stop():
                witness.note("stopped", run.run_id)
            return
        try:
            is_taken = await run.steer(text)
        except SessionError:  # its process was killed
            is_taken = False
        witness.note("steered" if is_taken else "not steered", text, run.run_id)

    async with anyio.create_task_group() as tasks:
        while True:
            await anyio.sleep(chance.uniform(0, 0.3))
            tasks.start_soon(signal, session_named(chance.randrange(sessions)))


async def send(runtime, witness, session_id, plan):
    """Send a turn until it has an outcome, deciding whatever is in its way, as other clients may be doing too."""
    attempt = partial(outcome_of, runtime, witness, plan["started"], session_id=session_id)
    while True:
        try:
            result = await attempt(json.dumps(plan), agent_id=agents_of(pattern_of(session_id))[0], run_id=plan["id"])
            if not (calls := result.calls):
                return "answered", result.output
        except RunClosed:
            return "closed", None
        except SessionPaused as pause:
            calls = pause.calls
        try:
            await attempt(decisions=await decide(runtime, witness, session_id, calls))
        except RunClosed:
            continue
        except SessionError as error:
            # What the bank says of a repeat changes once it has run, so a late decision may conflict.
            if not (any(call.repeats for call in calls) and "Conflicting decision" in str(error)):
                raise


def is_unexpected(record):
    is_timeout = record.exc_info and record.exc_info[0] is TimeoutError
    return not (is_timeout or "on_pending failed" in record.msg or "skips a slot" in record.msg)


def end_with_parent():
    while os.getppid() == multiprocessing.parent_process().pid:
        time.sleep(1)
    os._exit(1)


class Post:
    """The place of one worker, and of each that follows it. What they hand on is in shared memory."""

    def __init__(self, number, options, witnesses, forks):
        self.number = number
        self.options = options
        self.witnesses = witnesses
        self.turns = forks.RawArray("i", options.clients)
        self.errands = forks.RawArray("i", options.errands)
        self.under_way = forks.RawArray("i", 2)
        self.stopped_at = forks.RawValue("d")

    def work(self, runtime, gauge):
        """Carry on from the turns and errands that the last worker here had in hand."""
        gauge.under_way = self.under_way
        threading.Thread(target=end_with_parent, daemon=True).start()
        logging.getLogger("openagents").addFilter(is_unexpected)
        try:
            anyio.run(self.serve, runtime, backend=("asyncio", "trio")[self.number % 2])
        except Exception as error:
            self.witnesses[PATTERNS[0]].note("error", repr(error), os.getpid())
            raise

    async def serve(self, runtime):
        async with runtime, anyio.create_task_group() as tasks:
            tasks.start_soon(runtime.work)
            if self.turns:
                tasks.start_soon(meddle, runtime, self.witnesses, self.options.sessions)
            async with anyio.create_task_group() as clients:
                for index in range(len(self.turns)):
                    clients.start_soon(self.send_turns, runtime, index)
                for index in range(len(self.errands)):
                    clients.start_soon(self.run_errands, runtime, index)
            started = self.witnesses["schedules"]
            while not self.stopped_at.value or stalled_schedules(started.by_fact()["started"], self.stopped_at.value):
                await anyio.sleep(0.2)
            tasks.cancel_scope.cancel()

    async def send_turns(self, runtime, index):
        client = self.number * len(self.turns) + index
        for number in count(self.turns[index]):
            session_id, plan = turn(self.options.seed, client, number, self.options.sessions)
            witness = self.witnesses[pattern_of(session_id)]
            witness.note("sent", plan["id"], session_id)
            outcome, output = await send(runtime, witness, session_id, plan)
            witness.note(outcome, plan["id"], output)
            self.turns[index] = number + 1
            if self.stopped_at.value:
                return

    async def run_errands(self, runtime, index):
        for number in count(self.errands[index]):
            session_id = f"{PREFIX}{self.number}-{index}-{number}"
            await Errand(runtime, self.witnesses[session_id], session_id, self.options.seed).carry_out()
            self.errands[index] = number + 1
            if self.stopped_at.value:
                return


async def warm_up(witnesses):
    """Do what is left to first use, so that no worker spends its short life on that."""
    for name in ("pydantic_monty", "jsonschema"):  # Monty hangs in a child whose parent has run a script
        import_module(name)
    for kind in KINDS.values():
        _adapter(kind)
        decoder(kind)
    async with build("in_memory", witnesses, Gauge()) as runtime:
        for pattern in set(PATTERNS) - {"code_act"}:
            plan = {"id": pattern, "rounds": [["reserve"]], "started": True, "rewords": False, "gives_up": False}
            await send(runtime, witnesses[pattern], f"{pattern} 0", plan)
