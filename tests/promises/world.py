"""Agents whose model, tools and store know what really happened, and can fail at any chosen moment.

A message is a JSON plan: `{"id": ..., "rounds": [[tool, ...], ...]}`. The model calls each round's
tools together and then answers. Every call has a label of its own, by which it is followed.
"""

import json
import re
import threading
from collections import Counter, defaultdict
from contextlib import suppress

import anyio
from anyio.lowlevel import checkpoint

from openagents import Final, LeaseLost, ProviderError, Reply, Runtime, StoreError, ToolCall, ToolError

OPTIONS = {
    "charge": {},
    "explode": {},
    "lookup": {"idempotent": True},
    "refund": {"approval": True},
    "reserve": {"approval": True, "idempotent": True},
}
EXTERNAL = {"question": {"external": True}}
# A call of one of these has a sub-agent make these rounds of calls.
DELEGATIONS = {"delegate": [["charge", "lookup"]], "escalate": [["charge", "refund"], ["reserve"]]}
TRANSFERS = ["transfer_to_billing", "transfer_to_tech"]
TOOLS = [*OPTIONS, *DELEGATIONS]


def labelled(plan):
    """The plan's rounds, as (tool, label) pairs."""
    rounds = enumerate(plan["rounds"])
    return [[(tool, f"{plan['id']}.{i}.{j}") for j, tool in enumerate(tools)] for i, tools in rounds]


def plan_in(message):
    """None unless the message begins a turn. After a rewind or a settlement, a note comes before the plan."""
    last_line = message.text.rpartition("\n")[2]
    return json.loads(last_line) if message.role == "user" and last_line.startswith('{"id"') else None


def faults_of(messages):
    """Why a model's server would refuse these messages."""
    faults, waiting, seen = [], [], set()
    for message in messages:
        if message.role == "tool":
            if message.call_id not in waiting:
                faults.append(f"a result for no open call: {message}")
            waiting = [call_id for call_id in waiting if call_id != message.call_id]
            continue
        faults += [f"no result for {call_id}" for call_id in waiting]
        waiting = [call.id for call in message.tool_calls]
        faults += [f"the id {call_id!r} is empty or reused" for call_id in waiting if not call_id or call_id in seen]
        seen.update(waiting)
    return faults + [f"no result for {call_id}" for call_id in waiting]


def results_in(messages):
    """What the model is told of each call, by its label."""
    labels = {call.id: call.params["label"] for message in messages for call in message.tool_calls}
    return {labels[message.call_id]: message.text for message in messages if message.call_id in labels}


def settled_in(messages):
    """The labels of the calls in doubt that a note says did take effect."""
    notes = "\n".join(message.text for message in messages if message.role == "user")
    return set(re.findall(r"It did take effect, with this result: did ([\w.]+)", notes))


async def generator(context):
    while (reply := await context.ask()).tool_calls:
        context.state["rounds"] = context.state.get("rounds", 0) + 1
        yield reply.tool_calls
    yield Final(reply.text)


async def stepwise(context):
    if not (reply := await context.ask()).tool_calls:
        return Final(reply.text)
    context.state["rounds"] = context.state.get("rounds", 0) + 1
    return reply.tool_calls


async def forking(context):
    """Gives each call a task, depends on the order in which they end and on a counter, and survives a failure."""
    endings = []

    async def one(call):
        await context.once(call.params["label"], context.deps.ticket)
        with suppress(ToolError):
            await context.call_tool(call.tool, call.params)
        endings.append((call.params["label"], await context.once("ticket", context.deps.ticket)))

    async def broken():
        raise KeyError(await context.deps.ticket())

    try:
        await context.once("broken", broken)
    except KeyError as error:
        await context.once(f"after {error}", context.deps.ticket)
    while (reply := await context.ask()).tool_calls:
        context.state["rounds"] = context.state.get("rounds", 0) + 1
        async with anyio.create_task_group() as tasks:
            for call in reply.tool_calls:
                tasks.start_soon(one, call)
        await context.once(f"after {endings}", context.deps.ticket)
    yield Final(reply.text)


PATTERNS = {"generator": generator, "stepwise": stepwise, "forking": forking}
TARGETS = {"billing": stepwise, "tech": forking}


class World:
    """What outlives every process. `broken` gathers broken promises, since the engine would catch an assertion."""

    def __init__(self):
        self.broken = []
        self.runs = Counter()
        self.keys = defaultdict(set)
        self.returned = set()  # calls that finished in a process which could still write
        self.approved, self.edited = set(), set()
        self.started, self.stored, self.answered = set(), {}, set()
        self.histories = {}
        self.tickets = 0

    async def ticket(self):
        self.tickets += 1
        return self.tickets

    def expect(self, condition, promise):
        if not condition:
            self.broken.append(promise)

    def check_messages(self, messages):
        self.broken += faults_of(messages)
        for label, text in results_in(messages).items():
            if label in self.returned:
                self.expect(f"did {label}" in text, f"{label} finished, but the model is told: {text}")
            if "before it ran" in text or "denied" in text:
                self.expect(not self.runs[label], f"{label} ran, but the model is told: {text}")
            if f"did {label}" in text:
                self.expect(self.runs[label], f"{label} never ran, but the model is told that it did")

    def saw_stored(self, records, durable):
        for record in records:
            data = json.loads(record.data)
            if record.kind == "start" and durable:
                self.started.add(data["call"]["params"]["label"])
            elif record.kind == "result":
                self.stored[data["call"]["params"]["label"]] = data
            elif record.kind == "ask":
                self.answered.add(data["reply"]["text"])


class Process:
    """A runtime on the world's store. Its model, tools and store each pass `moment`, where `fault` strikes."""

    def __init__(self, world, store):
        self.world, self.dead = world, False
        self.fault, self.countdown, self.struck, self.interrupt = None, 0, False, None
        self._lock = threading.Lock()
        tools = [{"id": name, "impl": self._tool(name), **options} for name, options in (OPTIONS | EXTERNAL).items()]
        delegations = [{"id": name, "impl": self._delegation(name), "idempotent": True} for name in DELEGATIONS]
        common = {"llm": self.model, "memory": "buffer"}
        agents = [
            {"id": name, "pattern": pattern, "tools": tools + delegations, **common}
            | {"handoffs": [other for other in TARGETS if other != name]}
            for name, pattern in (PATTERNS | TARGETS).items()
        ]
        agents.append({"id": "deputy", "pattern": generator, "tools": tools, **common})
        config = {"session": FaultyStore(store, self), "agents": agents, "prepare": self._prepare}
        self.runtime = Runtime.from_config(config)

    async def _prepare(self, job):
        job.deps = self.world  # a recovery has no caller to give them

    def arm(self, fault, countdown, interrupt):
        self.fault, self.countdown, self.struck, self.interrupt = fault, countdown, False, interrupt

    def moment(self, can_fail=None):
        """True if the part named `can_fail` is to fail now."""
        with self._lock:
            self.countdown -= 1
            if self.struck or self.countdown >= 0 or self.fault is None:
                return False
            if self.fault in ("store", "model"):
                self.struck = self.fault == can_fail
                return self.struck
            self.struck, self.dead = True, self.fault in ("crash", "fenced")
        self.interrupt()
        return False

    async def _pass(self, can_fail=None):
        fails = self.moment(can_fail)
        await checkpoint()
        if self.dead and self.fault == "crash":
            await anyio.sleep_forever()
        return fails

    async def model(self, request):
        world, messages = self.world, request.messages
        if not self.dead:
            world.check_messages(messages)
        asked = [index for index, message in enumerate(messages) if plan_in(message)]
        plans = [plan_in(messages[index]) for index in asked]
        rounds, done = labelled(plans[-1]), results_in(messages[asked[-1] :])
        world.histories[plans[-1]["id"]] = [plan["id"] for plan in plans[:-1]]
        number = next((i for i, calls in enumerate(rounds) if any(label not in done for _, label in calls)), None)
        text = f"answer to {plans[-1]['id']}" if number is None else f"round {number} of {plans[-1]['id']}"
        world.expect(text not in world.answered, f"the model was asked again for its {text}")
        if await self._pass("model"):
            raise ProviderError("The model is down.")
        calls = [] if number is None else rounds[number]
        return Reply(text, [ToolCall(tool, {"label": label}, "reused") for tool, label in calls])

    def _tool(self, name):
        world, options = self.world, OPTIONS.get(name, {})

        async def invoke(label: str, context, edited: bool = False):
            await self._pass()
            world.expect(name not in EXTERNAL, f"{label} is external, and ran")
            world.expect(edited == (label in world.edited), f"{label} ran with other arguments than were decided")
            world.runs[label] += 1
            world.keys[label].add(context.idempotency_key)
            world.expect(label in world.started, f"{label} ran before its start was on disk")
            world.expect(label not in world.stored, f"{label} ran after its result was stored")
            world.expect(options.get("idempotent") or world.runs[label] == 1, f"{label} was repeated")
            world.expect(len(world.keys[label]) == 1, f"the idempotency key of {label} changed")
            world.expect(not options.get("approval") or label in world.approved, f"{label} ran unapproved")
            for _ in range(int(label[-1]) % 2 * 3 + 1):  # so that siblings finish out of order
                await self._pass()
            context.state["calls"] = [*context.state.get("calls", ()), label]
            if not self.dead:
                world.returned.add(label)
            if name == "explode":
                raise ToolError(f"did {label}, badly")
            return f"did {label}"

        return invoke

    def _delegation(self, name):
        async def invoke(label: str, context):
            return await context.run_agent("deputy", json.dumps({"id": label, "rounds": DELEGATIONS[name]}))

        return invoke


class FaultyStore:
    def __init__(self, store, process):
        self._store, self._process = store, process
        self.blocking = getattr(store, "blocking", True)
        self.read, self.last, self.sessions, self.delete = store.read, store.last, store.sessions, store.delete
        self.release, self.is_held, self.watch = store.release, store.is_held, store.watch

    def acquire(self, session_id, owner):
        self._process.moment()
        return self._store.acquire(session_id, owner)

    def append(self, session_id, owner, records, durable):
        process, world = self._process, self._process.world
        fails = process.moment("store")
        if process.dead:
            world.returned &= world.stored.keys()
            raise LeaseLost("This process is gone.")
        if fails:
            raise StoreError("The disk is full.")
        self._store.append(session_id, owner, records, durable)
        world.saw_stored(records, durable)
        process.moment()
