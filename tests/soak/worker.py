"""One process of the soak: clients that send turns, with the agents that serve them.

Each pattern has its own agents, sessions and witness. A process serves them all, so every kill strikes all.
"""

import json
import logging
import os
import random
import time
from functools import partial
from itertools import count

import anyio

from openagents import RunClosed, Runtime, SessionError, SessionPaused
from tests.promises.plans import faults_of, plan_in
from tests.soak.deciding import decide, is_edited, settle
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


def build(store, witnesses):
    agents = [agent for pattern in PATTERNS for agent in configs_for(pattern, witnesses[pattern])]
    return Runtime.from_config({"session": store, "agents": agents})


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
    """Recover what a kill left, steer or stop the runs of any process, and settle calls that nobody has repeated."""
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
            for run in await runtime.recover():
                witnesses[pattern_of(run.session_id)].note("recovered", run.run_id)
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


def is_no_timeout(record):
    return not (record.exc_info and record.exc_info[0] is TimeoutError)


def work(store, witnesses, seed, process, sessions, progress, stopping):
    """Carry on from the turns that this process's last life was sending. `progress` is in shared memory."""

    async def client(runtime, index):
        for number in count(progress[index]):
            session_id, plan = turn(seed, process * len(progress) + index, number, sessions)
            witness = witnesses[pattern_of(session_id)]
            witness.note("sent", plan["id"], session_id)
            outcome, output = await send(runtime, witness, session_id, plan)
            witness.note(outcome, plan["id"], output)
            progress[index] = number + 1
            if stopping.value:
                return

    async def main():
        async with build(store, witnesses) as runtime, anyio.create_task_group() as tasks:
            tasks.start_soon(meddle, runtime, witnesses, sessions)
            async with anyio.create_task_group() as clients:
                for index in range(len(progress)):
                    clients.start_soon(client, runtime, index)
            tasks.cancel_scope.cancel()

    logging.getLogger("openagents").addFilter(is_no_timeout)
    try:
        anyio.run(main, backend=("asyncio", "trio")[process % 2])
    except Exception as error:
        witnesses[PATTERNS[0]].note("error", repr(error), os.getpid())
        raise
