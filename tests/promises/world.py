"""Agents whose model, tools and store know what really happened, and can fail at any chosen moment."""

import json
import threading
from collections import Counter, defaultdict
from contextlib import suppress

import anyio
from anyio.lowlevel import checkpoint

from openagents import Final, LeaseLost, ProviderError, Reply, Runtime, StoreError, ToolCall, ToolError
from tests.promises.plans import faults_of, outstanding, plan_in

SESSION = "s"
OPTIONS = {
    "charge": {},
    "explode": {},
    "lookup": {"idempotent": True},
    "refund": {"approval": True},
    "reserve": {"approval": True, "idempotent": True},
    "wire": {},
    "miss": {},
    "book": {"idempotent": True, "retries": 0},
}
# The first call of these with a label times out. "miss" does so before it acts, and the others after.
TIMING_OUT = ("wire", "miss", "book")
EXTERNAL = {"question": {"external": True}}
# A call of one of these has a sub-agent make these rounds of calls.
DELEGATIONS = {"delegate": [["charge", "lookup"]], "escalate": [["wire", "refund"], ["reserve"]]}
TRANSFERS = ["transfer_to_billing", "transfer_to_tech"]
TOOLS = [*OPTIONS, *DELEGATIONS]


def results_in(messages):
    """What the model is told of each call, by its id."""
    return {message.call_id: message.text for message in messages if message.role == "tool"}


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
    """What outlives every process. `broken` gathers broken promises, since the engine would catch an assertion.

    Calls go by their ids. `acted` are those that took effect, and `waived` those whose repeat a person approved.
    """

    def __init__(self):
        self.broken = []
        self.runs = Counter()
        self.keys = defaultdict(set)  # an idempotent call shares its own with its repeats, until one has finished
        self.returned = set()  # calls that finished in a process which could still write
        self.approved, self.edited = set(), set()
        self.acted, self.settled, self.waived = set(), set(), set()
        self.started, self.stored, self.repeats, self.answered = {}, {}, {}, set()
        self.run_of = {}
        self.rounds = Counter()  # by run id, the replies that had calls
        self.histories = {}
        self.tickets = 0

    async def ticket(self):
        self.tickets += 1
        return self.tickets

    def expect(self, condition, promise):
        if not condition:
            self.broken.append(promise)

    def attempts_at(self, label):
        return [call_id for call_id, call in self.started.items() if call["params"]["label"] == label]

    def is_unknown(self, call_id):
        return call_id not in self.stored or self.stored[call_id].get("outcome") == "unknown"

    def in_doubt(self):
        unsafe = {name for name, options in OPTIONS.items() if not options.get("idempotent")}
        unknown = {key for key, call in self.started.items() if call["tool"] in unsafe and self.is_unknown(key)}
        return unknown - self.settled - self.waived

    def keeping_their_keys(self):
        """The idempotent calls of which no attempt has finished."""
        return {
            call_id
            for call_id, call in self.started.items()
            if OPTIONS.get(call["tool"], {}).get("idempotent")
            and all(map(self.is_unknown, self.attempts_at(call["params"]["label"])))
        }

    def check_messages(self, messages):
        self.broken += faults_of(messages)
        labels = {call.id: call.params["label"] for message in messages for call in message.tool_calls}
        for call_id, text in results_in(messages).items():
            label = labels.get(call_id)
            if call_id in self.returned:
                self.expect(f"did {label}" in text, f"{label} finished, but the model is told: {text}")
            if "before it ran" in text or "denied" in text:
                self.expect(not self.runs[call_id], f"{label} ran, but the model is told: {text}")
            if f"did {label}" in text:
                has_acted = self.acted.intersection(self.attempts_at(label))
                self.expect(has_acted, f"{label} never acted, but the model is told that it did")

    def check_call(self, call_id, earlier, label, options, key):
        """It is about to run, after the `earlier` calls with its label."""
        self.expect(call_id not in self.stored, f"{label} ran after its result was stored")
        self.expect(not options.get("approval") or call_id in self.approved, f"{label} ran unapproved")
        if options.get("idempotent"):
            finished = sum(not self.is_unknown(each) for each in earlier)
            self.keys[label, finished].add(key)
            self.expect(len(self.keys[label, finished]) == 1, f"the idempotency key of {label} changed")
        else:
            self.keys[call_id].add(key)
            self.expect(not self.runs[call_id], f"{label} was run again")
            self.expect(self.in_doubt().isdisjoint(earlier), f"{label} was repeated while it was in doubt")
            self.expect(self.acted.intersection(earlier) <= self.waived, f"{label} was paid twice without a decision")

    def saw_stored(self, records, durable):
        for record in records:
            data = json.loads(record.data)
            call_id = data.get("call", {}).get("id")
            if record.kind == "start" and durable:
                self.started[call_id] = data["call"] | {"key": (record.run_id, data["key"])}
                self.run_of[call_id] = record.run_id
            elif record.kind == "void" and data.get("start"):
                self.started = {k: x for k, x in self.started.items() if x["key"] != (record.run_id, data["key"])}
            elif record.kind == "result":
                self.stored[call_id] = data
            elif record.kind == "pending":
                self.repeats[call_id] = repeats = {*data.get("repeats", ())}
                self.expect(repeats <= self.in_doubt() | self.settled, f"{data['call']} repeats no call in doubt")
            elif record.kind == "decision" and data["call_id"] in self.approved and not data.get("implied"):
                self.waived |= self.repeats[data["call_id"]]
            elif record.kind == "settle":
                self.settled.add(call_id)
            elif record.kind == "ask":
                self.answered.add(data["reply"]["text"])
                self.rounds[record.run_id] += bool(data["reply"].get("tool_calls"))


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
        world.histories[plans[-1]["id"]] = [plan["id"] for plan in plans[:-1]]
        calls, _ = outstanding(messages, OPTIONS)
        step = f"step after {len(results_in(messages[asked[-1] :]))} results in" if calls else "answer to"
        text = f"{step} {plans[-1]['id']}"
        world.expect(text not in world.answered, f"the model was asked again for its {text}")
        if await self._pass("model"):
            raise ProviderError("The model is down.")
        return Reply(text, [ToolCall(tool, params, "reused") for tool, params in calls])

    def _tool(self, name):
        world, options = self.world, OPTIONS.get(name, {})

        async def invoke(label: str, context, memo: str = "", edited: bool = False):
            await self._pass()
            world.expect(name not in EXTERNAL, f"{label} is external, and ran")
            world.expect(world.attempts_at(label), f"{label} ran before its start was on disk")
            *earlier, call_id = world.attempts_at(label)
            world.expect(edited == (call_id in world.edited), f"{label} ran with other arguments than were decided")
            world.check_call(call_id, earlier, label, options, context.idempotency_key)
            world.runs[call_id] += 1
            if name != "miss" or earlier:
                world.acted.add(call_id)
            for _ in range(int(label[-1]) % 2 * 3 + 1):  # so that siblings finish out of order
                await self._pass()
            if name in TIMING_OUT and not earlier:
                raise TimeoutError
            context.state["calls"] = [*context.state.get("calls", ()), call_id]
            if not self.dead:
                world.returned.add(call_id)
            if name == "explode":
                raise ToolError(f"did {label}, badly")
            return f"did {label}"

        return invoke

    def _delegation(self, name):
        async def invoke(label: str, context):
            plan = {"id": label, "rounds": DELEGATIONS[name], "rewords": name == "escalate"}
            return await context.run_agent("deputy", json.dumps(plan))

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
        if session_id == SESSION:
            world.saw_stored(records, durable)
        process.moment()
