"""Agents whose model, tools and store know what really happened, and can fail at any chosen moment."""

import json
import threading
from collections import Counter, defaultdict
from contextlib import suppress
from functools import cache

import anyio
from anyio.lowlevel import checkpoint

from openagents import Final, LeaseLost, ProviderError, Reply, Runtime, StoreError, ToolCall, ToolError, tool
from tests.promises.ledger import BOOKINGS, REACHED, Ledger, follow_ups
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
    "pay": {},
    "hire": {},
    "rent": {},
    "hold": {"idempotent": True, "retries": 0},
    "regret": {"idempotent": True},
    "repent": {},
}
REGRETS = ("regret", "repent")  # these call `context.undo`
# The first call of these with a label times out. "miss" does so before it acts, and the others after.
TIMING_OUT = ("wire", "miss", "book")
EXTERNAL = {"question": {"external": True}}
# A call of one of these has a sub-agent make these rounds of calls.
DELEGATIONS = {
    "delegate": [["charge", "lookup"]],
    "escalate": [["wire", "refund"], ["reserve"]],
    "entrust": [["pay", "hire"], ["regret"], ["hold"]],
}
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


async def careful(context):
    """Undoes its run whenever a call fails."""
    while (reply := await context.ask()).tool_calls:
        context.state["rounds"] = context.state.get("rounds", 0) + 1
        if any(result["error"] for result in (yield reply.tool_calls)):
            await context.deps.undo(context)
    yield Final(reply.text)


PATTERNS = {"generator": generator, "careful": careful, "stepwise": stepwise, "forking": forking}
TARGETS = {"billing": stepwise, "tech": forking}


class World:
    """What outlives every process. `broken` gathers broken promises, since the engine would catch an assertion.

    Calls go by their ids. `acted` are those that took effect, and `waived` those whose repeat a person approved.
    """

    def __init__(self):
        self.broken = []
        self.process = None  # the latest
        self.storing = threading.RLock()
        self.runs = Counter()
        self.keys = defaultdict(set)  # an idempotent call shares its own with its repeats, until one has finished
        self.returned = set()  # calls that finished in a process which could still write
        self.approved, self.edited = set(), set()
        self.acted, self.settled, self.waived = set(), set(), set()
        self.started, self.stored, self.repeats, self.answered = {}, {}, {}, set()
        self.run_of = {}
        self._call_at = {}  # by run id and key
        self.rounds = Counter()  # by run id, the replies that had calls
        self.histories = {}
        self.tickets = 0
        self.ledger = Ledger(self)
        self.order = []  # the runs of the turns that have not been dropped
        self.begun = []  # all of them
        self.ended = {}  # by run id, its status
        self.atomic = set()
        self.closings = {}  # by run id, what was asked of its closing
        self.undoings = {}  # by run id and key, the calls that had ended when `context.undo` was called
        self.absent = set()  # the calls that were found not to have taken effect

    async def undo(self, context):
        self.ledger.undoable.add(self.order[-1])
        calls = await context.undo()
        self.ledger.check_report((), [call.id for call in calls.undone], ())

    def calls_of(self, run_ids):
        return {call_id for call_id in self.started if self.run_of[call_id] in run_ids}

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
        return (unknown | self.ledger.undos_in_doubt()) - self.settled - self.waived

    def agrees_on_doubts(self, call_ids):
        return sorted(call_ids) == sorted(self.in_doubt())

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
        if options.get("idempotent") and call_id in self.ledger.deed_of:
            pass  # the ledger checks its key
        elif options.get("idempotent"):
            finished = sum(not self.is_unknown(each) for each in earlier)
            self.keys[label, finished].add(key)
            self.expect(len(self.keys[label, finished]) == 1, f"the idempotency key of {label} changed")
        else:
            self.keys[call_id].add(key)
            self.expect(not self.runs[call_id], f"{label} was run again")
            self.expect(self.in_doubt().isdisjoint(earlier), f"{label} was repeated while it was in doubt")
            standing = self.acted.intersection(earlier) - self.ledger.undone_ids()
            self.expect(standing <= self.waived, f"{label} was paid twice without a decision")

    def saw_stored(self, records, durable):
        for record in records:
            data = json.loads(record.data)
            call_id = data.get("call", {}).get("id")
            if record.kind == "start" and durable:
                self._saw_start(record.run_id, data)
            elif record.kind == "void" and data.get("start"):
                voided = self._call_at[record.run_id, data["key"]]
                self.started.pop(voided, None)
                self.ledger.saw_void(voided)
            elif record.kind == "result":
                self.stored[call_id] = data
            elif record.kind == "pending":
                self.repeats[call_id] = repeats = {*data.get("repeats", ())}
                self.expect(repeats <= self.in_doubt() | self.settled, f"{data['call']} repeats no call in doubt")
            elif record.kind == "decision" and data.get("implied"):
                is_stale = not self.ledger.undone_ids().isdisjoint(data.get("ends", ()))
                self.expect(not is_stale, "a repeat was given the result of a call that has been undone")
            elif record.kind == "decision" and data["call_id"] in self.approved:
                self.waived |= self.repeats[data["call_id"]]
            elif record.kind == "settle":
                self.settled.add(call_id)
                self.absent.update([call_id] if "error" in data["answer"] else ())
            elif record.kind == "reconcile":
                self.ledger.saw_reconciled(call_id, data["outcome"])
            elif record.kind == "ask":
                self.answered.add(data["reply"]["text"])
                self.rounds[record.run_id] += bool(data["reply"].get("tool_calls"))
            else:
                self._saw_turn(record.kind, record.run_id, data)

    def _saw_start(self, run_id, data):
        call, key = data["call"], data["key"]
        self._call_at[run_id, key] = call["id"]
        if data.get("undoes"):
            self.ledger.saw_undo_start(call["id"], data["undoes"], (run_id, key.rpartition("/")[0]))
            return
        self.started.pop(call["id"], None)  # an idempotent call that starts again is the newest
        self.started[call["id"]] = call | {"key": key}
        self.run_of[call["id"]] = run_id
        if call["tool"] in BOOKINGS:
            self.ledger.saw_start(call["id"], call["tool"], call["params"]["label"])

    def _saw_turn(self, kind, run_id, data):
        if kind == "begin":
            self.order.append(run_id)
            self.begun.append(run_id)
        elif kind == "rewind":
            del self.order[data["turns"] :]
        elif kind == "closing":
            self.closings[run_id] = data
        elif kind == "undoing" and run_id not in self.closings:
            finished = {call_id for call_id in self.calls_of([run_id]) if not self.is_unknown(call_id)}
            below = data.get("below", "") + "/"
            self.undoings[run_id, data["key"]] = {x for x in finished if self.started[x]["key"].startswith(below)}
        elif kind == "undone":
            standing, undone = ([call["id"] for call in data.get(name, ())] for name in ("standing", "undone"))
            self.ledger.check_report(standing, undone, self.undoings.get((run_id, data["key"]), self._due(run_id)))
        elif kind == "end":
            self.ended[run_id] = data["status"]
            self._check_end(run_id)

    def _due(self, run_id):
        """The calls that the closing of this run concerns."""
        turn = self.closings.get(run_id, {}).get("rewind_to")
        return self.calls_of([run_id] if turn is None else self.order[turn:])

    def _check_end(self, run_id):
        if run_id in self.atomic and self.ended[run_id] == "closed":
            self.ledger.check_all_undone(self.calls_of([run_id]), "the closing of an atomic run")
        if self.closings.get(run_id, {}).get("undo"):
            self.ledger.check_all_undone(self._due(run_id), "a closing with undo")
        for (asked_in, _), call_ids in self.undoings.items():
            if asked_in == run_id:
                self.ledger.check_all_undone(call_ids, "context.undo")


class Process:
    """A runtime on the world's store. Its model, tools and store each pass `moment`, where `fault` strikes."""

    def __init__(self, world, store):
        self.world, self.dead = world, False
        self.moments = 0
        self.after = None
        self.fault, self.countdown, self.struck, self.interrupt = None, 0, False, None
        self._lock = threading.Lock()
        world.process = self
        tools, delegations = _tools()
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

    def arm(self, fault, countdown, after, interrupt):
        """The countdown begins once a record of the kind `after` has been stored, if that is given."""
        self.after = after
        self.fault, self.countdown, self.struck, self.interrupt = fault, countdown, False, interrupt

    def moment(self, can_fail=None):
        """True if the part named `can_fail` is to fail now."""
        with self._lock:
            self.moments += 1
            if self.after:
                return False
            self.countdown -= 1
            if self.struck or self.countdown >= 0 or self.fault is None:
                return False
            if self.fault in ("store", "model"):
                self.struck = self.fault == can_fail
                return self.struck
            self.struck, self.dead = True, self.fault in ("crash", "fenced")
        self.interrupt()
        return False

    async def checkpoint(self, can_fail=None):
        fails = self.moment(can_fail)
        await checkpoint()
        if self.dead and self.fault == "crash":
            await anyio.sleep_forever()
        return fails

    async def model(self, request):
        world, messages = self.world, request.messages
        if not self.dead:
            world.check_messages(messages)
            world.ledger.check_told(messages)
        asked = [index for index, message in enumerate(messages) if plan_in(message)]
        plans = [plan_in(messages[index]) for index in asked]
        world.histories[plans[-1]["id"]] = [plan["id"] for plan in plans[:-1]]
        calls, _ = outstanding(messages, OPTIONS)
        step = f"step after {len(results_in(messages[asked[-1] :]))} results in" if calls else "answer to"
        text = f"{step} {plans[-1]['id']}"
        world.expect(text not in world.answered, f"the model was asked again for its {text}")
        if await self.checkpoint("model"):
            raise ProviderError("The model is down.")
        return Reply(text, [ToolCall(tool, params, "reused") for tool, params in calls])


def _tool(name):
    options = OPTIONS.get(name, {})

    async def invoke(label: str, context, memo: str = "", edited: bool = False):
        world = context.deps
        process = world.process
        await process.checkpoint()
        world.expect(name not in EXTERNAL, f"{label} is external, and ran")
        world.expect(world.attempts_at(label), f"{label} ran before its start was on disk")
        *earlier, call_id = world.attempts_at(label)
        world.expect(edited == (call_id in world.edited), f"{label} ran with other arguments than were decided")
        world.check_call(call_id, earlier, label, options, context.idempotency_key)
        world.runs[call_id] += 1
        if name in REGRETS:
            await world.undo(context)
        if name in BOOKINGS:
            await context.save(label)
            await world.ledger.book(call_id, context.idempotency_key)
        elif name != "miss" or earlier:
            world.acted.add(call_id)
        for _ in range(int(label[-1]) % 2 * 3 + 1):  # so that siblings finish out of order
            await process.checkpoint()
        if name in TIMING_OUT and not earlier:
            raise TimeoutError
        context.state["calls"] = [*context.state.get("calls", ()), call_id]
        if not process.dead:
            world.returned.add(call_id)
        if name == "explode":
            raise ToolError(f"did {label}, badly")
        return f"did {label}"

    return tool(name=name)(invoke)


def _delegation(name):
    async def invoke(label: str, context):
        plan = {"id": label, "rounds": DELEGATIONS[name], "rewords": name == "escalate"}
        return await context.run_agent("deputy", json.dumps(plan))

    return tool(name=name)(invoke)


@cache
def _tools():
    """Made once, since reading their signatures would take most of each process's life. They find it in `deps`."""
    plain = [{"impl": _tool(name), **options, **follow_ups(name)} for name, options in (OPTIONS | EXTERNAL).items()]
    return plain, [{"impl": _delegation(name), "idempotent": True} for name in DELEGATIONS]


class FaultyStore:
    def __init__(self, store, process):
        self._store, self._process = store, process
        self.blocking = getattr(store, "blocking", True)
        self.delete, self.release, self.is_held, self.watch = store.delete, store.release, store.is_held, store.watch
        self.signals, self.watch_signals = store.signals, store.watch_signals
        reading = (store.read, store.last, store.sessions, store.summaries)
        self.read, self.last, self.sessions, self.summaries = map(self._after_the_world, reading)

    def _after_the_world(self, read):
        """No thread may act on a record before the world has seen it."""

        def reading(*args, **options):
            found = read(*args, **options)
            with self._process.world.storing:
                return found

        return reading

    def send_signal(self, *signal):
        self._process.moment()
        if self._process.dead:
            raise LeaseLost("This process is gone.")
        self._store.send_signal(*signal)

    def acquire(self, session_id, owner):
        self._process.moment()
        if is_held := self._store.acquire(session_id, owner):
            self._process.world.ledger.undone_last.clear()  # whoever finishes an undoing begins at the top again
        return is_held

    def append(self, session_id, owner, records, durable):
        process, world = self._process, self._process.world
        fails = process.moment("store")
        if process.dead:
            REACHED[f"crash before {records[0].kind}"] += 1
            world.returned &= world.stored.keys()
            raise LeaseLost("This process is gone.")
        if fails:
            raise StoreError("The disk is full.")
        with world.storing:
            self._store.append(session_id, owner, records, durable)
            if session_id == SESSION:
                world.saw_stored(records, durable)
        if any(record.kind == process.after for record in records):
            process.after = None
        process.moment()
