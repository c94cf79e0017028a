"""A service whose bookings can be looked up and taken back. Its ledger is the truth that undos are judged by."""

import random
import re
import threading
from collections import Counter
from dataclasses import dataclass, field

import anyio

from openagents import ToolError, tool
from openagents.toolkit import call_without_blocking

# Whether each has a reconcile, and what its undo does about being cut off.
BOOKINGS = {
    "pay": (True, "plain"),
    "hire": (True, "reconciled"),
    "rent": (False, "idempotent"),
    "hold": (True, "reconciled"),
}
# A "lost" request times out before it acts, and an "unanswered" one after. A "slow" one goes on, on its thread.
TROUBLES = ["lost", "unanswered", "refused"]
REACHED = Counter()  # what all the machines of a test have come across


@dataclass(eq=False)
class Deed:
    """One booking. An idempotent call shares it with its repeats, for as long as nobody knows how it went."""

    tool: str
    label: str
    call_ids: list = field(default_factory=list)
    undo_ids: list = field(default_factory=list)
    key: str = ""
    undone_by: str = ""  # the key of the undo that took effect
    is_done: bool = False
    has_had_trouble: bool = False  # of a kind that may excuse its standing

    @property
    def stands(self):
        return self.is_done and not self.undone_by


class Ledger:
    """`weather` seeds its troubles, and 0 has none. `undoable` are the runs whose undoing somebody has asked for."""

    def __init__(self, world):
        self.world = world
        self.weather = 0
        self.deed_of = {}  # by call id
        self.undos = {}  # by call id: the deed, and the undoing that it is part of
        self.undoable = set()
        self.undone_last = {}  # by undoing, since the lease was taken
        self.requests = Counter()
        self.surprises = 0  # what no dry run can foresee: troubles, and the answers to lookups
        self._by_key = {}
        self._slow = []

    def _trouble(self, step, label, troubles):
        self.requests[step, label] += 1
        dice = random.Random(f"{self.weather} {step} {label} {self.requests[step, label]}")
        if not self.weather or dice.random() > 0.4:
            return None
        trouble = dice.choice(troubles)
        self.surprises += 1
        REACHED[f"{step} {trouble}"] += 1
        return trouble

    def saw_start(self, call_id, name, label):
        world = self.world
        if call_id not in self.deed_of:
            last = [None, *(each for each in world.attempts_at(label) if each != call_id)][-1]
            is_repeat = name == "hold" and last and world.is_unknown(last) and last not in world.settled
            self.deed_of[call_id] = self.deed_of[last] if is_repeat else Deed(name, label)
            self.deed_of[call_id].call_ids.append(call_id)
        if self.deed_of[call_id].is_done:
            world.acted.add(call_id)

    def saw_undo_start(self, call_id, undoes, undoing):
        deed = self.deed_of[undoes]
        if deed.undo_ids:
            REACHED[f"{BOOKINGS[deed.tool][1]} undo made again"] += 1
        self.undos[call_id] = deed, undoing
        deed.undo_ids.append(call_id)

    def saw_void(self, call_id):
        if call_id in self.undos:
            self.undos.pop(call_id)[0].undo_ids.remove(call_id)
        elif call_id in self.deed_of:
            self.deed_of.pop(call_id).call_ids.remove(call_id)

    def saw_reconciled(self, call_id, outcome):
        is_running = self.deed_of.get(call_id) in self._in_flight()
        REACHED[f"reconciled as {outcome}"] += 1
        REACHED["reconciled a running call"] += is_running
        REACHED["reconciled an undo"] += call_id in self.undos
        if outcome == "failed":
            self.world.expect(not is_running, f"{call_id} is still running, but is taken not to have happened")
        if outcome != "unknown":
            self.world.expect((outcome == "succeeded") == (call_id in self.world.acted), f"{call_id} was misjudged")

    async def book(self, call_id, key):
        deed, expect = self.deed_of[call_id], self.world.expect
        expect(deed.key in ("", key), f"the idempotency key of {deed.label} changed")
        expect(self._by_key.setdefault(key, deed) is deed, f"{deed.label} has the key of a call that is over")
        expect(not deed.undo_ids, f"{deed.label} ran again after its undo began")
        deed.key = key
        trouble = self._trouble("call", deed.label, [*TROUBLES, "lost" if deed.tool == "hold" else "slow"])
        if trouble == "refused" and not deed.is_done:
            raise ToolError("Sold out.")
        if trouble == "slow":
            await self._leave_running(deed)
        elif trouble != "lost":
            self._do(deed)
        if trouble:
            raise TimeoutError

    def _do(self, deed):
        deed.is_done = True
        self.world.acted.update(deed.call_ids)

    async def _leave_running(self, deed):
        def dawdle():
            entered.set()
            gate.wait()

        entered, gate = threading.Event(), threading.Event()
        self._slow.append((deed, entered, gate))
        deed.has_had_trouble = True
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(call_without_blocking, dawdle)
            while not entered.is_set():
                await anyio.sleep(0.001)
            tasks.cancel_scope.cancel()

    def _in_flight(self):
        return [deed for deed, entered, _ in self._slow if entered.is_set()]

    def land(self):
        """The slow calls take effect, and their threads end."""
        for deed in self._in_flight():
            self._do(deed)
        while self._slow:
            self._slow.pop()[2].set()

    def _answer(self, label, has_happened):
        self.surprises += 1
        if self._trouble("lookup", label, ["down"]):
            for each in self.world.attempts_at(label):
                self.deed_of[each].has_had_trouble = True
            raise ConnectionError
        if not has_happened:
            raise ToolError("No such request.")
        return f"did {label}"

    def _check_undo(self, deed):
        world = self.world
        is_wanted = any(world.run_of[call_id] in self.undoable for call_id in deed.call_ids)
        world.expect(is_wanted, f"{deed.label} was undone, though nobody asked for that")
        _, undoing = self.undos[deed.undo_ids[-1]]
        age = [*world.started].index(deed.call_ids[-1])
        world.expect(age <= self.undone_last.get(undoing, age), f"{deed.label} was undone after an older call")
        self.undone_last[undoing] = age

    def _undo(self, deed, key):
        is_repeat = BOOKINGS[deed.tool][1] == "idempotent" and deed.undone_by == key
        self.world.expect(is_repeat or not deed.undone_by, f"{deed.label} was undone twice")
        trouble = self._trouble("undo", deed.label, TROUBLES)
        deed.has_had_trouble |= bool(trouble)
        if trouble == "refused" and not is_repeat:
            raise ToolError("Too late.")
        if trouble != "lost":
            deed.undone_by = key
            self.world.acted.add(deed.undo_ids[-1])
        if trouble:
            raise TimeoutError

    def look_up(self, label, saved, key):
        deed = self._by_key.get(key)
        is_done = bool(deed and deed.is_done)
        self.world.expect(not is_done or saved == label, f"the lookup of {label} lacks what it saved")
        return self._answer(label, is_done)

    def look_up_undo(self, label, result, context):
        self.world.expect(result == f"did {label}", f"the lookup of the undo of {label} got the result {result}")
        return self._answer(label, self._by_key[context.original_key].undone_by == context.idempotency_key)

    def undo(self, label, result, saved, context):
        deed, expect = self._by_key.get(context.original_key), self.world.expect
        expect(deed and deed.is_done, f"{label} was undone, though it never happened")
        expect(result == f"did {label}" and saved == label, f"the undo of {label} got {result} and {saved}")
        self._check_undo(deed)
        self._undo(deed, context.idempotency_key)

    def deeds(self, call_ids):
        return {self.deed_of[call_id] for call_id in call_ids if call_id in self.deed_of}

    def undone_ids(self):
        return {call_id for call_id, deed in self.deed_of.items() if deed.undone_by}

    def undos_in_doubt(self):
        unsafe = {call_id for call_id, (deed, _) in self.undos.items() if BOOKINGS[deed.tool][1] != "idempotent"}
        return {*filter(self.world.is_unknown, unsafe)}

    def is_known_undone(self, deed):
        world = self.world
        return any(x in world.acted and (x in world.settled or not world.is_unknown(x)) for x in deed.undo_ids)

    def check_report(self, standing, undone, of):
        """These are all ids: the calls that a report says stand, those that it says were undone, and its subject."""
        expect, listed = self.world.expect, self.deeds(standing)
        for call_id in undone:
            expect(self.deed_of[call_id].undone_by, f"{self.deed_of[call_id].label} stands, but is reported undone")
        for deed in listed:
            expect(not self.is_known_undone(deed), f"{deed.label} was undone, but is reported to stand")
        for deed in self.deeds(of) - listed:
            expect(not (deed.stands or deed in self._in_flight()), f"{deed.label} stands, but is not reported")

    def check_all_undone(self, call_ids, occasion):
        """But for those that nobody could undo."""
        world = self.world
        for deed in self.deeds(call_ids):
            has_reconcile, undo_kind = BOOKINGS[deed.tool]
            is_in_doubt = not has_reconcile and deed.call_ids[-1] in world.in_doubt() | world.waived
            undo_was_cut_off = undo_kind == "plain" and any(map(world.is_unknown, deed.undo_ids))
            is_excused = deed.has_had_trouble or is_in_doubt or undo_was_cut_off
            world.expect(is_excused or not deed.stands, f"{deed.label} stands after {occasion}")
            REACHED[f"undone by {occasion}"] += bool(deed.undone_by)

    def check_told(self, messages):
        """A model that reads of a booking is told of its undo, and of no undo that did not happen."""
        notes = "\n".join(message.text for message in messages if message.role != "tool")
        sentences = "".join(re.findall(r"no longer have any effect: (.*?\))(?:\.|\])", notes))
        told = {*re.findall(r'"label": "(.+?)"', sentences)}
        undone = {deed.label for deed in self.deed_of.values() if deed.undone_by}
        self.world.expect(told <= undone, f"{told - undone} stand, but the model is told that they were undone")
        told |= {*re.findall(r'\bun\w+\W+label": "(.+?)".*It did take effect', notes)}
        for deed in self.deeds(message.call_id for message in messages if message.text.startswith("did ")):
            is_told = deed.label in told or not self.is_known_undone(deed)
            self.world.expect(is_told, f"{deed.label} was undone, but the model is not told")


def follow_ups(name):
    """A tool's options. The world is in `deps`, and a fault may strike at each of its checkpoints."""
    if name not in BOOKINGS:
        return {}
    has_reconcile, undo_kind = BOOKINGS[name]

    async def look_up(label, saved, context):
        await context.deps.process.checkpoint()
        return context.deps.ledger.look_up(label, saved, context.idempotency_key)

    async def look_up_undo(label, result, context):
        await context.deps.process.checkpoint()
        return context.deps.ledger.look_up_undo(label, result, context)

    options = {"idempotent": {"idempotent": True, "retries": 0}, "reconciled": {"reconcile": look_up_undo}}

    @tool(name=f"un{name}", **options.get(undo_kind, {}))
    async def undo(label, result, saved, context):
        await context.deps.process.checkpoint()
        context.deps.ledger.undo(label, result, saved, context)
        await context.deps.process.checkpoint()

    return {"reconcile": look_up if has_reconcile else None, "undo": undo}
