"""Summaries, signals and watching. `check_session_store` covers the plain cases of each."""

import json
import re
import subprocess
import sys
import threading
import time
from dataclasses import astuple, replace

import pytest

from openagents import Agent, Record, Reply, SessionStore, StoreError, ToolCall, Usage, registry, tool
from openagents.builtins.stores import watchers
from openagents.builtins.stores.in_memory import InMemoryStore
from openagents.builtins.stores.sqlite import SQLiteStore
from openagents.journal import Query, StoreWrapper, Summary
from openagents.testing import call, check_session_store, scripted
from openagents.testing.store_options import check_optional_methods

pytestmark = pytest.mark.anyio

BEGIN, END = ("begin", {"agent_id": "a"}), ("end", {"status": "completed"})


@pytest.fixture(params=["in_memory", "sqlite", pytest.param("postgres", marks=pytest.mark.real)])
def place(request, tmp_path):
    """A store's name and arguments."""
    if request.param == "postgres":
        return "postgres", request.getfixturevalue("postgres").new_database()
    return ("sqlite", str(tmp_path / "s.db")) if request.param == "sqlite" else ("in_memory",)


@pytest.fixture
def store(place):
    store = registry.get("session_store", place[0]).target(*place[1:])
    yield store
    getattr(store, "aclose", lambda: None)()


def records(*steps):
    """Each step is a kind, and its data as a mapping or as text."""
    texts = [data if isinstance(data, str) else json.dumps({"at": n + 1, **data}) for n, (_, data) in enumerate(steps)]
    return [Record(n, 0, "r", steps[n][0], text) for n, text in enumerate(texts)]


def write(store, session_id, *steps):
    """Each record under a lease of its own, so that the summary must survive being stored."""
    for record in records(*steps):
        assert store.acquire(session_id, "me")
        store.append(session_id, "me", [record], False)
        store.release(session_id, "me")


def pending(name, order):
    return "pending", {"key": f"/{name}", "call": {"tool": name, "id": name}, "given": {}, "order": order}


def start(key):
    return "start", {"key": key}


FAILURE = "failure", {"key": "/a"}
REWIND = "rewind", {"turns": 1, "status": "closed", "run_id": "old", "agent_id": "b"}
ASK = "ask", {"reply": {"usage": {"input_tokens": 5, "cost": 0.5}}}
COURSES = [
    ([BEGIN], {"turns": 1, "status": "unfinished", "detail": "crashed", "run_id": "r", "agent_id": "a"}),
    ([BEGIN, END], {"status": "completed", "detail": None, "updated": 2}),
    ([BEGIN, ("stop", {"error_type": "KeyError"}), ("novel", {})], {"detail": "failed", "updated": 3}),
    ([BEGIN, ("stop", {"error_type": "KeyError"}), ("once", {})], {"detail": "crashed", "updated": 3}),
    ([BEGIN, ("stop", {"error_type": "CancelledError"})], {"detail": "cancelled"}),
    ([BEGIN, ("stop", {"error_type": "x", "cancelled": True, "shutdown": True})], {"detail": "shutdown"}),
    ([BEGIN, pending("b", 1), pending("a", 0)], {"calls": [ToolCall("a", id="a"), ToolCall("b", id="b")]}),
    ([BEGIN, pending("a", 0), ("stop", {"error_type": "x"})], {"status": "paused", "detail": None}),
    ([BEGIN, pending("a", 0), ("decision", {"call_id": "a"})], {"status": "unfinished", "calls": []}),
    ([BEGIN, pending("a", 0), ("result", {"key": "/a"})], {"status": "unfinished"}),
    ([BEGIN, pending("a", 0), FAILURE], {"status": "unfinished"}),
    ([BEGIN, pending("a", 0), FAILURE, ("void", {"key": "/a"})], {"status": "paused"}),
    ([BEGIN, pending("a", 0), ("end", {"status": "closed"})], {"status": "closed", "calls": []}),
    ([BEGIN, ("handoff", {"agent_id": "b"}), ("handoff", {"agent_id": "c", "owner": "/x"})], {"agent_id": "b"}),
    ([BEGIN, END, BEGIN, END, REWIND], {"turns": 1, "status": "closed", "run_id": "old", "agent_id": "b"}),
    ([BEGIN, END, BEGIN, ASK, END, REWIND, BEGIN], {"turns": 2, "usage": Usage(5, cost=0.5)}),
    (
        [BEGIN, ("spent", {"usage": {"output_tokens": 2}}), ("ask", ASK[1] | {"own_usage": {"input_tokens": 1}})],
        {"usage": Usage(1, 2)},
    ),
    (
        [BEGIN, start("/a"), start("/a"), start("/b"), ("void", {"key": "/b", "start": True}), END, BEGIN, start("/a")],
        {"usage": Usage(tool_calls=2)},
    ),
    ([("begin", {"agent_id": "", "metadata": {"a": "\0\ud800"}}), END, BEGIN], {"metadata": {"a": "\0\ud800"}}),
    (
        [("begin", {"agent_id": "", "metadata": {"a": "1"}}), END, ("begin", {"agent_id": "", "metadata": {}})],
        {"metadata": {}},
    ),
    ([BEGIN, ("ask", "damaged"), END, BEGIN, END], {"turns": 2, "status": "completed"}),
]


def test_a_summary_is_the_same_folded_at_once_or_record_by_record(store):
    for number, (steps, wanted) in enumerate(COURSES):
        info = Summary().fold(records(*steps)).info(f"s{number}")
        assert {name: getattr(info, name) for name in wanted} == wanted, steps
        write(store, f"s{number}", *steps)
        assert [astuple(each) for each in store.summaries(session_id=f"s{number}")] == [astuple(info)]
    assert [info.session_id for info in store.summaries(where={"a": "\0\ud800"})] == ["s18"]
    assert store.summaries(where={"a": "1"}) == []


async def test_a_summary_agrees_with_the_runs(store):
    @tool(approval=True)
    def pay():
        return "paid"

    llm = scripted(Reply("hi", usage=Usage(7, 1)), call("pay"), Reply("done", usage=Usage(9, 2)))
    async with Agent(llm=llm, tools=[pay], session=store) as agent:
        first, second = [await agent.run_detailed(text, session_id="s") for text in ("one", "two")]
        [info] = store.summaries(status=["paused"])
        assert info == await agent.runtime.session("s") and info.calls == second.calls
        assert info.usage == first.usage + second.usage
        await agent.resume("s", {info.calls[0].id: True})
        [info] = store.summaries()
        assert (info.status, info.turns, info.usage.tool_calls, info.usage.model_calls) == ("completed", 2, 1, 3)


def test_running_calls_do_not_leave_a_page_of_doubts_short(store):
    pay = "start", {"key": "/a", "call": {"tool": "pay", "id": "1"}}
    for session_id in ("crashed", "running 1", "running 2"):
        write(store, session_id, BEGIN, pay)
    assert store.acquire("running 1", "me") and store.acquire("running 2", "me")
    write(store, "paid", BEGIN, pay, ("result", {"key": "/a", "finished": True}))
    assert [info.session_id for info in store.summaries(in_doubt=True, limit=1)] == ["crashed"]


async def test_the_index_follows_a_change_of_metadata(store):
    async with Agent(llm="mock", session=store) as agent:
        await agent.run("hi", session_id="s", metadata={"tenant": "a", "plan": "free"})
        await agent.runtime.set_metadata("s", {"tenant": "b"})
    wanted = [{"tenant": "a"}, {"tenant": "b"}, {"plan": "free"}]
    assert [len(store.summaries(where=where)) for where in wanted] == [0, 1, 1]


class KnowsFormat2(InMemoryStore):
    """Its index has no calls in doubt, and skips the kinds of record that came later."""

    def summaries(self, *, session_id=None, status=None, where=None, limit=None, before=None, recoverable=False):
        candidates = [
            (name, Summary().fold(x for x in self.read(name) if x.kind != "metadata"), self.is_held(name))
            for name in self.sessions()
            if session_id in (None, name)
        ]
        found = Query(session_id, status, where, limit, before, recoverable).select(candidates)
        return [replace(info, in_doubt=[]) for info in found]


@pytest.mark.real
def test_an_index_that_was_written_for_format_2_conforms():
    check_session_store(KnowsFormat2, max_examples=1)


async def test_an_index_that_was_written_for_format_2_gives_right_answers():
    async def pay():
        raise TimeoutError

    async with Agent(llm="mock", tools=[pay], session=KnowsFormat2()) as agent:
        runtime = agent.runtime
        await agent.run("/tool pay", session_id="doubtful", metadata={"tenant": "a"})
        await agent.run("hi", session_id="plain", metadata={"tenant": "a"})
        assert [len(info.in_doubt) for info in await runtime.sessions()] == [0, 1]
        assert await runtime.sessions(in_doubt=True, limit=1) == [await runtime.session("doubtful")]
        await runtime.set_metadata("plain", {"tenant": "b"})
        for tenant, session_id in (("a", "doubtful"), ("b", "plain")):
            assert [info.session_id for info in await runtime.sessions(where={"tenant": tenant})] == [session_id]


class Minimal(SessionStore):
    """Has only what is required."""

    def __init__(self):
        self.inner = InMemoryStore()

    def acquire(self, *args):
        return self.inner.acquire(*args)

    def release(self, *args):
        self.inner.release(*args)

    def append(self, *args):
        self.inner.append(*args)

    def read(self, session_id, **filters):
        return self.inner.read(session_id, **filters)

    def last(self, session_id):
        return self.inner.last(session_id)

    def sessions(self):
        return self.inner.sessions()

    def delete(self, *args):
        self.inner.delete(*args)


class Declines(InMemoryStore):
    def summaries(self, *args, **filters):
        raise NotImplementedError

    is_held = read_after = send_signal = signals = watch = watch_signals = summaries


async def test_the_defaults_answer_as_a_builtin_store_does():
    store = Minimal()
    async with Agent(llm="mock", session=store) as agent:
        for session_id in ("a", "a", "b"):
            await agent.run("hi", session_id=session_id, metadata={"tenant": session_id})
    assert store.summaries(where={"tenant": "a"}) == store.inner.summaries(session_id="a")
    for position in range(-1, len(store.read("a")) + 1):
        assert store.read_after("a", position) == store.inner.read_after("a", position)
    assert not store.is_held("a") and store.acquire("a", "me") and store.is_held("a")


@pytest.mark.parametrize("kind", [Minimal, Declines])
async def test_a_store_without_optional_methods_is_listed_and_followed(kind):
    async with Agent(llm="mock", session=kind()) as agent:
        run = await agent.start("hi", session_id="s")
        async with run.events() as events:
            assert [event.name async for event in events][-1] == "run.completed"
        assert [info.status for info in await agent.runtime.sessions()] == ["completed"]


@pytest.mark.real
@pytest.mark.parametrize("kind", [Minimal, Declines, lambda: StoreWrapper(Minimal())])
def test_a_store_without_optional_methods_conforms(kind):
    check_session_store(kind, max_examples=1)


def test_damage_is_stored_and_spoils_only_its_own_session(store, caplog):
    damaged = [
        [("note", "{}")],
        [("begin", "{}")],
        [BEGIN, ("ask", "[" * 100_000)],
        [BEGIN, ("end", {"status": "odd"})],
        [BEGIN, ("pending", {"key": "/a"})],
        [BEGIN, ("ask", {"reply": {"usage": {"cost": "x"}}})],
        [BEGIN, ("state", {"at": float("nan")})],
        [("begin", {"agent_id": "a", "format": 99})],
    ]
    write(store, "sound", BEGIN)
    for number, steps in enumerate(damaged):
        write(store, f"bad {number}", *steps)
        with pytest.raises(StoreError, match=rf"'bad {number}'.*(Restore a backup|Upgrade)"):
            store.summaries(session_id=f"bad {number}")
    assert [info.session_id for info in store.summaries()] == ["sound"]
    assert all(f"'bad {number}'" in caplog.text for number in range(len(damaged)))


def test_pages_of_equal_times_and_long_ids_miss_nothing(store):
    names = ["", "\0", "a", "\ud800", "😀", *("x" * 3000 + end for end in "abc")]
    for name in names:
        write(store, name, BEGIN)
    listed = store.summaries(limit=1)
    while page := store.summaries(limit=2, before=listed[-1]):
        listed += page
    assert [info.session_id for info in listed] == sorted(names, reverse=True)


def test_a_signal_to_a_run_that_has_ended_is_not_kept(store):
    write(store, "s", BEGIN, END)
    store.send_signal("s", "r", "late")
    assert store.signals("s", "r") == []


@pytest.mark.real
def test_the_optional_methods_conform(store):
    check_optional_methods([store, store])


HOLD = """
import sys
from openagents import registry
store = registry.get("session_store", sys.argv[1]).target(sys.argv[2], lease_ms=600_000)
print(store.acquire("s", "other"), flush=True)
sys.stdin.read()
"""


@pytest.mark.real
@pytest.mark.parametrize("place", ["sqlite", "postgres"], indirect=True)
def test_a_watcher_hears_that_the_owner_has_died(store, place):
    write(store, "s", ("begin", {"agent_id": "a", "started": True}))
    woken = threading.Event()
    with subprocess.Popen([sys.executable, "-c", HOLD, *place], stdin=-1, stdout=-1, text=True) as owner:
        assert owner.stdout.readline() == "True\n"
        store.watch("s", woken.set)
        assert woken.wait(30) and store.is_held("s") and not store.summaries(recoverable=True)
        woken.clear()
        owner.kill()
    assert woken.wait(30) and not store.is_held("s")
    assert [info.detail for info in store.summaries(recoverable=True)] == ["crashed"]


@pytest.mark.real
def test_a_thousand_idle_watchers_share_one_thread_and_no_query_of_their_sessions(tmp_path, monkeypatch):
    def pollers():
        return [thread for thread in set(threading.enumerate()) - others if thread.name == "openagents-watch"]

    monkeypatch.setattr(watchers, "POLL_S", 0.005)
    looks, marks, others = [], SQLiteStore._marks, set(threading.enumerate())
    monkeypatch.setattr(SQLiteStore, "_marks", lambda *args: looks.append(1) or marks(*args))
    store, woken = SQLiteStore(tmp_path / "s.db"), threading.Semaphore(0)
    write(store, "s7", BEGIN)
    stops = [store.watch(f"s{number}", woken.release) for number in range(1000)]
    assert all(woken.acquire(timeout=30) for _ in stops)
    looks.clear()
    time.sleep(0.05)
    [poller] = pollers()
    assert not looks
    store.send_signal("s7", "r", "stop")
    assert woken.acquire(timeout=30) and not woken.acquire(timeout=0.05)
    for stop in stops:
        stop()
    poller.join(30)
    assert not pollers()
    store.watch("s", woken.release)
    store.aclose()
    assert not pollers()


class ForgetsMetadata(InMemoryStore):
    def summaries(self, *, where=None, in_doubt=False, **filters):
        return super().summaries(where=where and {"check": where["check"]}, in_doubt=in_doubt, **filters)


class IgnoresDoubts(InMemoryStore):
    def summaries(self, *, in_doubt=False, **filters):
        return super().summaries(**filters)


class ConsumesSignals(InMemoryStore):
    def signals(self, session_id, run_id):
        return self._signals.get(session_id, {}).pop(run_id, [])


class RepeatsThePosition(InMemoryStore):
    def read_after(self, session_id, position):
        return super().read_after(session_id, position - 1)


class WakesForAppends(InMemoryStore):
    watch_signals = InMemoryStore.watch


@pytest.mark.real
@pytest.mark.parametrize(
    ("kind", "complaint"),
    [
        (ForgetsMetadata, "summaries with"),
        (ConsumesSignals, "signals"),
        (RepeatsThePosition, "read_after"),
        (WakesForAppends, "woke for an append"),
        (IgnoresDoubts, "summaries with"),
    ],
)
def test_the_check_finds_a_broken_optional_method(kind, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_session_store(kind, max_examples=1)


class Indexed(InMemoryStore):
    """Sound, until a subclass changes what it is asked or what it answers."""

    def summaries(self, **filters):
        query = Query(**filters)
        return self.answer(query, super().summaries(**vars(self.question(query))))

    def question(self, query):
        return query

    def answer(self, query, found):
        return found


class KnowsNoWaiting(Indexed):
    def question(self, query):
        return replace(query, status=query.status and [each for each in query.status if each != "waiting"])


class LeavesOutTheLatest(Indexed):
    def answer(self, query, found):
        return [info for info in found if not query.due or info.due < query.due[1]]


class HasNoEarliest(Indexed):
    def question(self, query):
        return replace(query, due=query.due and (0, query.due[1]))


class RoundsTimes(Indexed):
    def question(self, query):
        return replace(query, due=query.due and tuple(map(int, query.due)))


class ListsTheLatestDueFirst(Indexed):
    def answer(self, query, found):
        return found[::-1] if query.due else found


class PagesByTimeAlone(Indexed):
    def question(self, query):
        return replace(query, before=replace(query.before, session_id="")) if query.due and query.before else query


class KeepsTheFirstDueTime(Indexed):
    def answer(self, query, found):
        def first_due(info):
            sleeps = self.read(info.session_id, kind="suspended")
            return json.loads(sleeps[0].data)["due"] if sleeps else info.due

        return sorted(found, key=first_due) if query.due else found


class IgnoresBackground(Indexed):
    def question(self, query):
        return replace(query, background=False)


class ListsInboxes(Indexed):
    def answer(self, query, found):
        if query.limit != 1 or query.where or query.due:
            return found
        return [*(self.summaries(session_id=name)[0] for name in self.sessions() if "inbox" in name), *found][:1]


class WakesOnlyChats(Indexed):
    def answer(self, query, found):
        return [info for info in found if not query.due or info.role == "chat"]


class RecoversOnlyChats(Indexed):
    def answer(self, query, found):
        return [info for info in found if not query.recoverable or info.role == "chat"]


@pytest.mark.real
@pytest.mark.parametrize(
    ("kind", "complaint"),
    [
        (KnowsNoWaiting, "'status': ['waiting']"),
        (LeavesOutTheLatest, "what is due"),
        (HasNoEarliest, "what is due"),
        (RoundsTimes, "what is due"),
        (ListsTheLatestDueFirst, "what is due"),
        (PagesByTimeAlone, "'before'"),
        (KeepsTheFirstDueTime, "what is due"),
        (IgnoresBackground, "'background': True"),
        (ListsInboxes, "other journals"),
        (WakesOnlyChats, "what is due"),
        (RecoversOnlyChats, "'recoverable': True"),
    ],
)
def test_the_check_finds_an_index_that_would_fail_a_worker(kind, complaint):
    with pytest.raises(AssertionError, match=re.escape(complaint)):
        check_session_store(kind, max_examples=1)
