"""One process of the soak: clients that send turns, with the agent that serves them.

What really happens goes to a witness file, apart from the store under test.
"""

import json
import os
import random
import time
from functools import partial
from itertools import count

import anyio

from openagents import Reply, RunClosed, Runtime, SessionError, SessionPaused, ToolCall
from tests.promises.world import faults_of, labelled, plan_in, results_in

TOOLS = {"charge": {}, "lookup": {"idempotent": True}, "refund": {"approval": True}, "question": {"external": True}}
AGENTS = ("triage", "billing")
WINDOW = 3


class Witness:
    """Each fact is one appended line, written by one system call."""

    def __init__(self, path):
        self.path = path

    def note(self, fact, subject, detail=None):
        with open(self.path, "ab", buffering=0) as file:
            file.write(f"\n{json.dumps([fact, subject, detail])}".encode())

    def facts(self):
        # A kill can cut a write that crosses a page, so a line starts with its own newline and may lack its end.
        return [json.loads(line) for line in self.path.read_text().splitlines() if line.endswith("]")]


def build(store, witness):
    """A runtime whose model follows the plan in each message, and whose tools take a moment."""

    async def model(request):
        for fault in faults_of(request.messages):
            witness.note("malformed", fault)
        plans = [plan for message in request.messages if (plan := plan_in(message))]
        witness.note("asked", plans[-1]["id"], " ".join(plan["id"] for plan in plans[:-1]))
        await anyio.sleep(random.uniform(0, 0.06))
        done = results_in(request.messages)
        for calls in labelled(plans[-1]):
            if calls[0][1] not in done:
                return Reply(tool_calls=[ToolCall(tool, {"label": label}) for tool, label in calls])
        return Reply(f"answer to {plans[-1]['id']}")

    def named(name):
        def invoke(label: str, context, edited: bool = False):
            if name == "refund" and edited != is_edited(label):
                witness.note("wrong arguments", label)
            time.sleep(random.uniform(0, 0.06))
            witness.note(name, label, context.idempotency_key)
            time.sleep(random.uniform(0, 0.06))
            return f"did {label}"

        return invoke

    tools = [{"id": name, "impl": named(name), **options} for name, options in TOOLS.items()]
    memory = {"type": "window_buffer", "config": {"window_size": WINDOW}}
    common = {"llm": model, "tools": tools, "memory": memory}
    agents = [{"id": name, "handoffs": [other], **common} for name, other in (AGENTS, AGENTS[::-1])]
    return Runtime.from_config({"session": store, "agents": agents})


def is_edited(label):
    return label.endswith("0")


def decision_for(call):
    """The same in every client, apart from who made it."""
    label = call.params["label"]
    edit = {"params": {"label": label, "edited": True}} if is_edited(label) else {}
    return {"by": str(os.getpid())} | (
        {"result": f"given for {label}"} if call.external else {"approved": True, **edit}
    )


def turn(seed, client, number, sessions):
    """The session and plan of a client's turn, the same in each of its lives."""
    chance = random.Random(f"{seed} {client} {number}")
    names = [*TOOLS, *(f"transfer_to_{name}" for name in AGENTS)]
    rounds = [chance.choices(names, (6, 4, 2, 1, 1, 1), k=chance.randint(1, 3)) for _ in range(chance.randint(0, 2))]
    plan = {"id": f"c{client}t{number}", "rounds": rounds, "started": chance.random() < 0.6}
    return f"session {chance.randrange(sessions)}", plan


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


async def meddle(runtime, witness, sessions):
    """Recover what a kill left, and steer or stop the runs of any process."""
    chance = random.Random()

    async def signal(session_id):
        if await runtime.session(session_id) is None:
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
                witness.note("recovered", run.run_id)
            await anyio.sleep(chance.uniform(0, 0.3))
            tasks.start_soon(signal, f"session {chance.randrange(sessions)}")


async def send(runtime, witness, session_id, plan):
    """Send a turn until it has an outcome, deciding whatever is in its way, as other clients may be doing too."""
    attempt = partial(outcome_of, runtime, witness, plan["started"], session_id=session_id)
    while True:
        try:
            result = await attempt(json.dumps(plan), agent_id=AGENTS[0], run_id=plan["id"])
            if not (calls := result.calls):
                return "answered", result.output
        except RunClosed:
            return "closed", None
        except SessionPaused as pause:
            calls = pause.calls
        for call in calls:
            witness.note("approved", call.params["label"])
        try:
            await attempt(decisions={call.id: decision_for(call) for call in calls})
        except RunClosed:
            continue


def work(store, witness, seed, process, sessions, progress, stopping):
    """Carry on from the turns that this process's last life was sending. `progress` is in shared memory."""

    async def client(runtime, index):
        for number in count(progress[index]):
            session_id, plan = turn(seed, process * len(progress) + index, number, sessions)
            witness.note("sent", plan["id"], session_id)
            outcome, output = await send(runtime, witness, session_id, plan)
            witness.note(outcome, plan["id"], output)
            progress[index] = number + 1
            if stopping.value:
                return

    async def main():
        async with build(store, witness) as runtime, anyio.create_task_group() as tasks:
            tasks.start_soon(meddle, runtime, witness, sessions)
            async with anyio.create_task_group() as clients:
                for index in range(len(progress)):
                    clients.start_soon(client, runtime, index)
            tasks.cancel_scope.cancel()

    try:
        anyio.run(main, backend=("asyncio", "trio")[process % 2])
    except Exception as error:
        witness.note("error", repr(error), os.getpid())
        raise
