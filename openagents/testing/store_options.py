"""The part of `check_session_store` that covers a store's optional methods."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, replace
from typing import Any
from uuid import uuid4

from openagents import Record, SessionStore
from openagents.errors import describe
from openagents.journal import Query, StoreWrapper, Summary
from openagents.journal.store import own_method
from openagents.testing.laws import ERRORS
from openagents.testing.search import Broken, brief

SUMMARIES = "summaries say what the records say"
HELD = "is_held says whether the lease is taken"
READ_AFTER = "read_after gives the records after a position"
SIGNALS = "a run's signals are kept, in order, until it ends"
WATCH = "a watcher is woken by every change"
SUBMIT = "submit does what the method that it names does"

OWNER, RUN = "owner", "run"
WAKE_S, QUIET_S = 5.0, 0.12
Step = tuple[str, dict[str, Any]]  # a record's kind and data
END: Step = "end", {"status": "completed"}
ASK: Step = "ask", {"key": "/a", "reply": {"usage": {"input_tokens": 3, "output_tokens": 4}}}
PENDING: Step = "pending", {"key": "/b", "call": {"tool": "pay", "id": "1"}, "given": {}, "order": 0}
CALL = {"tool": "pay", "id": "2"}
START: Step = "start", {"key": "/c", "call": CALL}
TIMEOUT: Step = "result", {"key": "/c", "call": CALL, "error": "Timed out.", "outcome": "unknown"}
SETTLE: Step = "settle", {"call": CALL, "answer": {"result": "paid"}}
CLOSING: Step = "closing", {"undo": True}


def check_optional_methods(stores: list[Any]) -> None:
    """One instance writes and the other looks. A method for which the runtime would use the default is skipped."""
    checks: dict[str, Callable[[SampleSessions], None]] = {
        "summaries": _summaries,
        "is_held": _is_held,
        "read_after": _read_after,
        "send_signal": _signals,
        "watch": _watch,
        "watch_signals": _watch_signals,
        "submit": _submit,
    }
    for name, check in checks.items():
        if _has(stores[0], name):
            try:
                with suppress(NotImplementedError), _sessions(stores) as sessions:
                    check(sessions)
            except Broken:
                raise
            except Exception as error:
                raise Broken(ERRORS, f"The check of {name} raised {describe(error)}", error) from None


def _has(store: Any, name: str) -> bool:
    method = own_method(store, name)
    function = getattr(method, "__func__", method)
    if function is getattr(StoreWrapper, name, None) and method:
        return _has(store.inner, name)
    return function not in (None, getattr(SessionStore, name, None))


class SampleSessions:
    def __init__(self, stores: list[Any]) -> None:
        self.writer, self.reader = stores
        self.prefix = f"check-{uuid4().hex}-"
        self.journals: dict[str, list[Record]] = {}

    def new(self, name: str, *steps: Step) -> str:
        """A session that is held, with these records."""
        session_id = self.prefix + name
        self.journals[session_id] = []
        self.writer.acquire(session_id, OWNER)
        for step in steps:
            self.write(session_id, step)
        return session_id

    def write(self, session_id: str, step: Step) -> None:
        journal, (kind, data) = self.journals[session_id], step
        journal.append(Record(len(journal), 0, RUN, kind, json.dumps({"at": len(journal) + 1.5, **data})))
        self.writer.append(session_id, OWNER, journal[-1:], False)

    def begin(self, tenant: str = "a", started: bool = False) -> Step:
        return "begin", {"agent_id": "a", "metadata": {"check": self.prefix, "tenant": tenant}, "started": started}

    def expect(self, law: str, wanted: Any, method: str, *args: Any) -> None:
        if (got := getattr(self.reader, method)(*args)) != wanted:
            detail = f"{method}{args!r} gave {brief(got, 300)}, not {brief(wanted, 300)}."
            raise Broken(law, detail.replace(self.prefix, ""))


@contextmanager
def _sessions(stores: list[Any]) -> Iterator[SampleSessions]:
    sessions = SampleSessions(stores)
    try:
        yield sessions
    finally:
        for session_id in sessions.journals:
            with suppress(Exception):  # a broken store has been reported already
                sessions.writer.acquire(session_id, OWNER)
                sessions.writer.delete(session_id, OWNER)
                sessions.writer.release(session_id, OWNER)


def _summaries(sessions: SampleSessions) -> None:
    begin, started = sessions.begin(), sessions.begin(started=True)
    courses = {
        "done": [begin, ASK, END],
        "Done": [begin, ASK, END],
        "会话": [sessions.begin("b"), ASK, END],
        "moved": [sessions.begin("b"), END, begin, PENDING],
        "paused": [started, PENDING],
        "crashed": [started, ASK],
        "not started": [begin],
        "shut down": [started, ("stop", {"error_type": "Cancelled", "shutdown": True})],
        "failed": [started, ("stop", {"error_type": "KeyError"})],
        "running": [started, START],
        # A closing that a crash cut off is recovered, however its run began and whatever it was doing.
        "closing": [begin, ASK, CLOSING],
        "closing a pause": [begin, PENDING, CLOSING],
        "closing a failure": [begin, ("stop", {"error_type": "KeyError"}), CLOSING, START],
        "closed": [begin, CLOSING, ("end", {"status": "closed"})],
        "deleted": [begin],
        "cut off": [begin, START],
        "timed out": [begin, START, TIMEOUT, END],
        "settled": [begin, START, TIMEOUT, SETTLE],
        "renamed": [begin, ("metadata", {"metadata": {"check": sessions.prefix, "tenant": "b"}})],
    }
    ids = {name: sessions.new(name, *steps) for name, steps in courses.items()}
    sessions.writer.delete(ids["deleted"], OWNER)
    for name in ids.keys() - {"running"}:
        sessions.writer.release(ids[name], OWNER)
    kept = [session_id for session_id in sessions.journals if session_id != ids["deleted"]]
    candidates = [(each, Summary().fold(sessions.journals[each]), each == ids["running"]) for each in kept]
    ours = Query(where={"check": sessions.prefix})
    of_doubts = [replace(ours, in_doubt=True, limit=limit) for limit in (None, 1, 2)]
    for query in (
        *of_doubts,
        ours,
        replace(ours, status=["paused"]),
        replace(ours, status=["unfinished", "completed"], limit=4),
        replace(ours, status=[]),
        replace(ours, recoverable=True),
        replace(ours, recoverable=True, limit=1),
        Query(where={"check": sessions.prefix, "tenant": "b"}),
        *(Query(session_id=each) for each in ids.values()),
        *(replace(ours, before=info, limit=2) for info in ours.select(candidates)),
    ):
        wanted = query.select(each for each in candidates if query.session_id in (None, each[0]))
        filters = vars(query)
        if [*map(astuple, got := sessions.reader.summaries(**filters))] != [*map(astuple, wanted)]:
            detail = f"summaries with {filters} gave {brief(got, 600)}, not {brief(wanted, 600)}."
            raise Broken(SUMMARIES, detail.replace(sessions.prefix, ""))


def _is_held(sessions: SampleSessions) -> None:
    sessions.expect(HELD, False, "is_held", sessions.prefix)
    for session_id in (sessions.new("empty"), sessions.new("begun", sessions.begin())):
        sessions.expect(HELD, True, "is_held", session_id)
        sessions.writer.release(session_id, OWNER)
        sessions.expect(HELD, False, "is_held", session_id)


def _read_after(sessions: SampleSessions) -> None:
    session_id = sessions.new("a")
    sessions.expect(READ_AFTER, [], "read_after", session_id, -1)
    records = [Record(position, position // 2, f"run {position // 2}", "note", "{}") for position in range(5)]
    sessions.writer.append(session_id, OWNER, records, False)
    for position in range(-1, 7):
        sessions.expect(READ_AFTER, records[position + 1 :], "read_after", session_id, position)


def _signals(sessions: SampleSessions) -> None:
    session_id, other = (sessions.new(name, sessions.begin()) for name in "aA")
    sent = ["b", "a", "a", "", "\0\ud800 会话"]
    for data in sent:
        sessions.reader.send_signal(session_id, RUN, data)
    sessions.reader.send_signal(session_id, "next", "kept")
    sessions.write(session_id, ASK)
    for _ in range(2):
        sessions.expect(SIGNALS, sent, "signals", session_id, RUN)
    sessions.expect(SIGNALS, [], "signals", other, RUN)
    sessions.write(session_id, END)
    sessions.expect(SIGNALS, [], "signals", session_id, RUN)
    sessions.expect(SIGNALS, ["kept"], "signals", session_id, "next")
    sessions.writer.delete(session_id, OWNER)
    sessions.expect(SIGNALS, [], "signals", session_id, "next")


def _wakes(watch: Any, session_id: str, changes: dict[str, Callable[[], object]]) -> None:
    woken = threading.Event()
    stop = watch(session_id, woken.set)
    try:
        for name, change in changes.items():
            woken.clear()
            change()
            if not woken.wait(WAKE_S):
                raise Broken(WATCH, f"{watch.__name__} did not wake within {WAKE_S:.0f} s of {name}.")
    finally:
        stop()


def _watch(sessions: SampleSessions) -> None:
    writer, session_id = sessions.writer, sessions.new("a", sessions.begin())
    changes: dict[str, Callable[[], object]] = {
        "an append": lambda: sessions.write(session_id, ASK),
        "a second append": lambda: sessions.write(session_id, ASK),
        "a release": lambda: writer.release(session_id, OWNER),
        "a brief lease": lambda: (writer.acquire(session_id, OWNER), writer.release(session_id, OWNER)),
    }
    if _has(writer, "send_signal"):
        changes["a signal"] = lambda: writer.send_signal(session_id, RUN, "{}")
    _wakes(sessions.reader.watch, session_id, changes)


def _watch_signals(sessions: SampleSessions) -> None:
    session_id, woken = sessions.new("a", sessions.begin()), threading.Event()
    stop = sessions.reader.watch_signals(session_id, woken.set)
    try:
        woken.wait(QUIET_S)  # a store may wake a new watcher once
        woken.clear()
        sessions.write(session_id, ASK)
        if woken.wait(QUIET_S):
            raise Broken(WATCH, "watch_signals woke for an append.")
    finally:
        stop()
    sends = dict.fromkeys(("a signal", "a second signal"), lambda: sessions.writer.send_signal(session_id, RUN, "{}"))
    _wakes(sessions.reader.watch_signals, session_id, sends)


def _submit(sessions: SampleSessions) -> None:
    session_id, record = sessions.new("a"), Record(0, 0, RUN, "note", "{}")
    for call, wanted in (
        (("append", session_id, OWNER, [record], True), None),
        (("acquire", session_id, "rival"), (False, None)),
        (("release", session_id, OWNER), None),
        (("acquire", session_id, OWNER), (True, record)),
    ):
        woken = threading.Event()
        future = sessions.writer.submit(*call, wake=(lambda callback: callback(), woken.set))
        if not (woken.wait(WAKE_S) and future.done() and future.result() == wanted):
            raise Broken(SUBMIT, f"submit({call[0]!r}, ...) did not wake its caller with the result {wanted!r}.")
