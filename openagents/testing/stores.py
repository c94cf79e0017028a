"""`check_session_store`: a store against a list that obeys the `SessionStore` protocol."""

import inspect
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import Any
from uuid import uuid4

from hypothesis import strategies as st

from openagents import LeaseLost, Record, SessionStore
from openagents.errors import describe
from openagents.testing.laws import ERRORS
from openagents.testing.plugins import built, store_of
from openagents.testing.search import Broken, attempt, brief, first_broken, search
from openagents.testing.store_options import check_optional_methods

LEASE = "a session has one owner at a time"
APPEND = "a write needs the lease and the next position"
READ = "what was written is read back"

# Pairs that a careless store confuses: by case, padding, wildcards, quoting, paths, accents or a long prefix.
NAMES = ["a", "A", "a ", "%", "_", "';--\"", "../a", "a/b", "会话 🙂", "é", "e\u0301", "x" * 300, "x" * 300 + "y"]
KINDS = ["begin", "ask", "end"]
DATA = ["{}", '{"b": 1,  "a": 1.0}', json.dumps({"t": "\0\ud800'\\%s?\n你好"}), json.dumps({"t": "x" * 300_000})]
RACERS = 6

Step = tuple[str, int, int, int]  # what to do, to which session, as which owner, and which variation of it
ACTS = ["acquire", "append", "append", "append", "misplace", "release", "delete"]
STEPS = st.tuples(st.sampled_from(ACTS), st.integers(0, 1), st.integers(0, 1), st.integers(0, 11))
TOUR: list[Step] = [
    ("append", 0, 0, 0),
    ("acquire", 0, 0, 0),
    ("acquire", 0, 1, 0),
    ("acquire", 1, 1, 0),
    ("misplace", 0, 0, 1),
    *[("append", 0, 0, variation) for variation in range(12)],
    ("append", 1, 1, 2),
    ("append", 0, 1, 0),
    *[("misplace", 0, 0, variation) for variation in range(6)],
    ("delete", 0, 1, 0),
    ("release", 0, 1, 0),
    ("acquire", 0, 1, 0),
    ("append", 0, 0, 0),
    ("release", 0, 0, 0),
    ("append", 0, 0, 0),
    ("delete", 0, 0, 0),
    ("acquire", 0, 1, 0),
    ("append", 0, 0, 0),
    ("release", 0, 0, 0),
    ("append", 0, 1, 1),
    ("delete", 0, 1, 0),
    ("release", 0, 1, 0),
    ("acquire", 0, 0, 0),
    ("append", 0, 0, 4),
]


def check_session_store(store: Any, *, max_examples: int | None = None, seed: int | None = None) -> None:
    """Raise `AssertionError` unless the store keeps the `SessionStore` protocol, with the optional methods it has.

    `store` is a name, a `{"type", "config"}` reference, a class, an instance or a function that returns one.
    It is built twice, and if the two share their data, each owner uses its own. The check writes only to
    sessions of its own, and deletes them.

    It does not test that a lease lapses, or that `durable` reaches the disk.
    """
    __tracebackhide__ = True
    with ExitStack() as stack:
        runtimes = (built(session=store() if inspect.isroutine(store) else store) for _ in range(2))
        stores = [store_of(stack.enter_context(runtime)) for runtime in runtimes]

        def play(case: tuple[Sequence[str], Sequence[Step]]) -> None:
            with _visit(stores, case[0]) as visit:
                for step in case[1]:
                    visit.take(*step)

        few = [("acquire", 0, 0, 0), ("acquire", 1, 1, 0), ("append", 0, 0, 0), ("append", 1, 1, 1)]
        directed = [(NAMES[:2], TOUR), *((pair, few) for pair in pairwise(NAMES))]
        names = st.lists(st.sampled_from(NAMES), min_size=2, max_size=2, unique=True)
        broken = attempt(_pair_up, stores) or first_broken(play, directed)
        if broken and broken.case is not stores:
            broken = _shortened(broken, play)
        broken = broken or attempt(_race, stores) or attempt(check_optional_methods, stores)
        broken = broken or search(st.tuples(names, st.lists(STEPS, max_size=12)), play, max_examples, seed)
    if broken:
        raise broken.report(f"The session store {type(stores[0]).__name__}")


def _shortened(broken: Broken, play: Callable[[Any], None]) -> Broken:
    for index in reversed(range(len(broken.case[1]))):
        names, steps = broken.case
        if (shorter := attempt(play, (names, steps[:index] + steps[index + 1 :]))) and shorter.law == broken.law:
            broken = shorter
    return broken


def _pair_up(stores: list[SessionStore]) -> None:
    """Keep the second instance only if it sees what the first writes."""
    with _visit([stores[0]] * 2, NAMES[:1]) as visit:
        visit.take("acquire", 0, 0, 0)
        visit.take("append", 0, 0, 0)
        if stores[1].last(visit.ids[0]) is None:
            stores[1] = stores[0]


def _race(stores: list[SessionStore]) -> None:
    start = threading.Barrier(RACERS)

    def together(function: Callable[[int], Any]) -> list[Any]:
        def racer(index: int) -> Any:
            start.wait()
            return function(index)

        return list(threads.map(racer, range(RACERS)))

    def acquire(index: int) -> Any:
        return visit.call(stores[index % 2].acquire, visit.ids[0], f"owner-{index}")

    def append(owner: int, index: int) -> Any:
        record = Record(0, 0, f"run-{index}", "begin", "{}")
        return visit.call(stores[owner % 2].append, visit.ids[0], f"owner-{owner}", [record], False)

    with ThreadPoolExecutor(RACERS) as threads:
        for _ in range(5):
            with _visit(stores, NAMES[:1]) as visit:
                if len(winners := [index for index, won in enumerate(together(acquire)) if won]) != 1:
                    raise Broken(LEASE, f"{len(winners)} of {RACERS} threads that asked at once got the lease.")
                if (count := RACERS - together(partial(append, winners[0])).count(LeaseLost)) != 1:
                    raise Broken(APPEND, f"{count} of {RACERS} threads that wrote position 0 at once succeeded.")


@contextmanager
def _visit(stores: list[SessionStore], names: Sequence[str]) -> Iterator["Visit"]:
    visit = Visit(stores, names)
    try:
        yield visit
    except Broken as broken:
        broken.story, broken.detail = visit.story, broken.detail.replace(visit.prefix, "")
        raise
    finally:
        for session_id in visit.ids:
            with suppress(Exception):  # a broken store has been reported already
                for index in visit.asked:
                    stores[index % 2].release(session_id, f"owner-{index}")
                stores[0].acquire(session_id, "cleaner")
                stores[0].delete(session_id, "cleaner")
                stores[0].release(session_id, "cleaner")


class Visit:
    """Some new sessions, with what the store should hold for them."""

    def __init__(self, stores: list[SessionStore], names: Sequence[str]) -> None:
        self.stores, self.prefix = stores, f"check-{uuid4().hex}-"
        self.ids = [self.prefix + name for name in names]
        self.journals: dict[str, list[Record]] = {session_id: [] for session_id in self.ids}
        self.owners: dict[str, str] = {}
        self.asked: set[int] = set()
        self.story: list[str] = []

    def _spelled(self, method: Any, *args: Any, **filters: Any) -> str:
        shown = [f"<positions {[r.position for r in x]}>" if isinstance(x, list) else repr(x) for x in args]
        shown += [f"{name}={value!r}" for name, value in filters.items()]
        return f"{method.__name__}({', '.join(shown)})".replace(self.prefix, "")

    def call(self, method: Any, *args: Any, **filters: Any) -> Any:
        """The result, or the class `LeaseLost` if that was raised."""
        if args[1:]:
            self.asked.add(int(args[1].removeprefix("owner-")))
        try:
            return method(*args, **filters)
        except LeaseLost:
            return LeaseLost
        except Exception as error:
            raise Broken(ERRORS, f"{self._spelled(method, *args, **filters)} raised {describe(error)}", error) from None

    def take(self, act: str, session: int, who: int, variation: int) -> None:
        store, session_id, owner = self.stores[who], self.ids[session], f"owner-{who}"
        journal, owns = self.journals[session_id], self.owners.get(session_id) == owner
        if act == "acquire" and not owns:
            free = self.owners.setdefault(session_id, owner) == owner
            if bool(self._write(store.acquire, session_id, owner)) != free:
                raise Broken(LEASE, "A free lease was refused." if free else "A lease that is held was given out.")
        elif act == "release":
            if self._write(store.release, session_id, owner) is LeaseLost:
                raise Broken(ERRORS, "release raised LeaseLost. It does nothing for an owner without the lease.")
            if owns:
                del self.owners[session_id]
        elif act == "delete":
            self._guarded(owns, store.delete, session_id, owner)
            if owns:
                journal.clear()
        elif act != "acquire":
            shift = 0 if act == "append" else -1 if journal and variation % 2 == 0 else 1
            batch = _batch(journal, len(journal) + shift, variation)
            self._guarded(owns and not shift, store.append, session_id, owner, batch, variation % 2 == 1)
            if owns and not shift:
                journal += batch
        self._compare(self.stores[1 - who], session_id)

    def _write(self, method: Any, *args: Any) -> Any:
        result = self.call(method, *args)
        outcome = "raises LeaseLost" if result is LeaseLost else f"returns {result!r}"
        self.story.append(f"{self._spelled(method, *args)} {outcome}")
        return result

    def _guarded(self, allowed: bool, method: Any, *args: Any) -> None:
        if (self._write(method, *args) is not LeaseLost) != allowed:
            raise Broken(APPEND, f"The last call should have {'succeeded' if allowed else 'raised LeaseLost'}.")

    def _compare(self, store: SessionStore, touched: str) -> None:
        def expect(wanted: Any, method: Any, *args: Any, **filters: Any) -> None:
            if (got := self.call(method, *args, **filters)) != wanted:
                call = self._spelled(method, *args, **filters)
                raise Broken(READ, f"{call} gave {brief(got, 300)}, not {brief(wanted, 300)}.")

        for session_id, journal in self.journals.items():
            expect(journal, store.read, session_id)
            expect(journal[-1] if journal else None, store.last, session_id)
        journal = self.journals[touched]
        turn = journal[-1].turn if journal else 0
        filters: dict[str, Any]
        for filters in (
            {"turns": range(turn)},
            {"turns": range(turn, turn + 9)},
            {"kind": "end"},
            {"run_id": _run_id(0)},
            {"turns": range(1, turn + 1), "kind": "ask"},
            {"run_id": _run_id(turn), "kind": "begin"},
            {"run_id": _run_id(turn), "turns": range(1)},
        ):
            turns, kind, run_id = filters.get("turns", range(turn + 1)), filters.get("kind"), filters.get("run_id")
            wanted = [r for r in journal if r.turn in turns and kind in (None, r.kind) and run_id in (None, r.run_id)]
            expect(wanted, store.read, touched, **filters)
        listed = sorted(name for name in self.call(store.sessions) if name.startswith(self.prefix))
        if listed != (written := sorted(name for name, records in self.journals.items() if records)):
            raise Broken(READ, f"sessions() gave {listed}, but those with records are {written}.")


def _run_id(turn: int) -> str:
    return f"run {NAMES[turn % 9]}{turn // 9}"


def _batch(journal: list[Record], position: int, variation: int) -> list[Record]:
    turn = journal[-1].turn + (variation % 4 != 0) if journal else 0
    data = DATA[variation % 3 if variation < 11 else 3]
    return [Record(position + n, turn, _run_id(turn), KINDS[n], data) for n in range(variation % 3 + 1)]
