"""A step on SQLite takes few commits, most of them without a thread, and every promise about their order holds."""

import sqlite3
import threading
from contextlib import closing

import anyio
import pytest

from openagents import Agent, Final, Reply, ToolCall, Usage, tool
from openagents.builtins.stores import sqlite_file
from openagents.builtins.stores.sqlite import SQLiteStore

pytestmark = pytest.mark.anyio


@pytest.fixture
def store(tmp_path):
    store = SQLiteStore(tmp_path / "s.db")
    yield store
    store.aclose()


@pytest.fixture
def other(tmp_path):
    """The same file, as another process sees it."""
    store = SQLiteStore(tmp_path / "s.db")
    yield store
    store.aclose()


@pytest.fixture
def commits(monkeypatch):
    """For each commit of records: their kinds, whether it was synced, and whether it held up the event loop."""
    made, connect = [], sqlite3.connect

    class Observed(sqlite3.Connection):
        def __enter__(self):
            self.kinds = []
            return super().__enter__()

        def executemany(self, statement, rows):
            if statement.startswith("INSERT INTO records"):
                self.kinds += [row[-2] for row in rows]
            return super().executemany(statement, rows)

        def __exit__(self, *error):
            super().__exit__(*error)
            if self.kinds:
                is_synced = self.execute("PRAGMA synchronous").fetchone() == (2,)
                made.append(("+".join(self.kinds), is_synced, threading.current_thread() is loop))

    loop = threading.current_thread()
    monkeypatch.setattr(sqlite3, "connect", lambda *args, **options: connect(*args, **options, factory=Observed))
    return made


def calling(name, times=2, before=None):
    async def model(request):
        if before:
            await before()
        made = sum(message.role == "tool" for message in request.messages)
        calls = [ToolCall(name, {"number": made})] if made < times else []
        return Reply(f"word{made}x", tool_calls=calls, usage=Usage(input_tokens=10, output_tokens=1))

    return model


async def look(number: int) -> int:
    return number


def kinds_in(store):
    return [record.kind for record in store.read("s")]


async def test_a_step_takes_two_commits_and_no_sync_holds_up_the_loop(store, commits):
    async with Agent(llm=calling("look"), tools=[look], session=store) as agent:
        await agent.run("Look.", session_id="s")
    step = [("ask+start", True, False), ("result", False, True)]
    assert commits == [("begin", False, True), ("inject", False, True), *step, *step, ("ask+end", True, False)]


async def test_a_message_a_start_and_a_result_are_each_stored_before_what_follows(store, other):
    seen = []

    async def note():
        seen.append(kinds_in(other)[-1])

    async def look(number: int):
        await note()

    async def inject(context):
        await note()

    async with Agent(llm=calling("look", before=note), tools=[look], memory=inject, session=store) as agent:
        await agent.run("Look.", session_id="s")
    assert seen == ["begin", "inject", "start", "result", "start", "result"]


@pytest.mark.parametrize("where", ["pattern", "hook", "approval", "writeback"])
async def test_a_reply_is_stored_before_the_users_code_can_act_on_it(store, other, where):
    seen = []

    async def own_pattern(context):
        reply = await context.ask()
        seen.append(kinds_in(other)[-1])
        yield Final(reply.text)

    def before_tool(call):
        seen.append(kinds_in(other)[-1])

    @tool(approval=lambda number: before_tool(None))
    def gated(number: int): ...

    class Memory:
        def inject(self, context): ...

        def writeback(self, context):
            before_tool(None)

    options = {
        "pattern": {"pattern": own_pattern, "tools": [look]},
        "hook": {"hooks": [before_tool], "tools": [look]},
        "approval": {"tools": [gated]},
        "writeback": {"memory": Memory(), "tools": [look]},
    }[where]
    async with Agent(llm=calling(options["tools"][0].__name__, 1), session=store, **options) as agent:
        await agent.run("Look.", session_id="s")
    assert seen == ["ask"]


async def test_events_come_in_the_same_order_as_in_memory_and_after_their_records(store, other, commits):
    async def names(session):
        agent = Agent(llm=calling("look"), tools=[look], session=session)
        told = []
        async with agent, agent.stream("Look.", session_id="s") as events:
            async for event in events:
                told.append(event.name)
                assert session is None or kinds_in(other).count("ask") >= told.count("model.completed")
        return told

    assert await names(store) == await names(None)
    assert ("ask+start", True, False) in commits


async def test_a_large_record_and_a_checkpoint_are_left_to_a_thread(store, commits, monkeypatch):
    async def look(number: int):
        if number:
            monkeypatch.setattr(sqlite_file, "LOG_BYTES", 0)
        return "small" if number else "x" * 100_000

    async with Agent(llm=calling("look"), tools=[look], session=store) as agent:
        await agent.run("Look.", session_id="s")
    assert [is_on_loop for kinds, _, is_on_loop in commits if kinds.endswith("result")] == [False, False]


async def test_a_write_that_meets_a_lock_lets_the_loop_go_on(store, tmp_path):
    async def unlock():
        await anyio.sleep(0.02)
        outsider.execute("ROLLBACK")

    async def look(number: int):
        outsider.execute("BEGIN IMMEDIATE")
        tasks.start_soon(unlock)

    store.acquire("first", "me")
    with closing(sqlite3.connect(tmp_path / "s.db", isolation_level=None)) as outsider:
        async with (
            Agent(llm=calling("look", 1), tools=[look], session=store) as agent,
            anyio.create_task_group() as tasks,
        ):
            assert await agent.run("Look.", session_id="s") == "word1x"
    assert kinds_in(store).count("result") == 1


@pytest.mark.parametrize("is_locked", [False, True])
@pytest.mark.parametrize("looks_at", [1, 70])  # the second is past the most records that a summary is left behind by
async def test_a_listing_is_up_to_date_in_mid_run(store, other, tmp_path, monkeypatch, looks_at, is_locked):
    monkeypatch.setattr(sqlite_file, "TRY_S", 0.002)
    listed = []

    async def look(number: int):
        if number == looks_at:
            with closing(sqlite3.connect(tmp_path / "s.db", isolation_level=None)) as outsider:
                outsider.execute("BEGIN IMMEDIATE" if is_locked else "BEGIN")
                listed.extend(other.summaries(limit=2) + other.summaries(session_id="s"))
                listed.extend(await watcher.runtime.sessions(search=f"word{number}x"))

    model = calling("look", looks_at + 2)
    async with (
        Agent(llm="mock", session=other) as watcher,
        Agent(llm=model, tools=[look], session=store, runtime={"max_steps": 100}) as agent,
    ):
        for name in "ab":
            await watcher.run("Earlier.", session_id=name)
        await agent.run("Look.", session_id="s")
        assert [info.session_id for info in listed] == ["s", "b", "s", "s"]
        assert {info.usage.tool_calls for info in listed if info.session_id == "s"} == {looks_at + 1}
        [ended] = other.summaries(session_id="s")
        assert (ended.usage.tool_calls, ended.usage.input_tokens) == (looks_at + 2, 10 * (looks_at + 3))
    with closing(sqlite3.connect(tmp_path / "s.db")) as outsider:
        assert not outsider.execute("SELECT * FROM lagging").fetchall()
        assert not outsider.execute("SELECT 1 FROM said GROUP BY session, words HAVING count(*) > 1").fetchall()
