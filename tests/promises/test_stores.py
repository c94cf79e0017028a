"""The store protocol, on both stores."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from openagents import Agent, LeaseLost, Record, Runtime, StoreError
from openagents.builtins.stores.in_memory import InMemoryStore
from openagents.builtins.stores.sqlite import SQLiteStore
from openagents.testing import call, scripted

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["in_memory", "sqlite"])
def store(request, tmp_path):
    store = SQLiteStore(tmp_path / "sessions.db") if request.param == "sqlite" else InMemoryStore()
    yield store
    getattr(store, "aclose", lambda: None)()


def journal(turns):
    kinds = ("begin", "ask", "end")
    return [
        Record(3 * t + i, t, f"run {t}", kind, f'{{"n":{i}}}') for t in range(turns) for i, kind in enumerate(kinds)
    ]


def test_reads_match_every_filter(store):
    records = journal(4)
    for name in ("s", "other"):
        assert store.acquire(name, "me")
        store.append(name, "me", records[:5], False)
        store.append(name, "me", records[5:], True)
    assert store.read("s") == records
    assert store.read("s", turns=range(1, 3)) == records[3:9]
    assert store.read("s", kind="end") == records[2::3]
    assert store.read("s", run_id="run 2") == records[6:9]
    assert store.read("s", run_id="run 2", kind="ask", turns=range(9)) == [records[7]]
    assert store.read("s", run_id="run 2", turns=range(2)) == store.read("s", turns=range(0)) == []
    assert store.read("s", run_id="") == store.read("unknown") == []
    assert (store.last("s"), store.last("unknown")) == (records[-1], None)


def test_only_the_owner_writes_and_only_at_the_next_position(store):
    records = journal(1)
    assert store.acquire("s", "me") and store.acquire("s", "me")
    store.release("s", "you")
    assert not store.acquire("s", "you")
    assert store.sessions() == []
    store.append("s", "me", records[:1], False)
    for owner, batch in (("you", records[1:]), ("me", records[2:]), ("me", records)):
        with pytest.raises(LeaseLost):
            store.append("s", owner, batch, False)
    with pytest.raises(LeaseLost):
        store.delete("s", "you")
    store.release("s", "me")
    with pytest.raises(LeaseLost):
        store.append("s", "me", records[1:], False)
    assert store.read("s") == records[:1]
    assert store.acquire("s", "you")


@pytest.mark.real
def test_any_string_is_an_id(store):
    @settings(max_examples=15)
    @given(st.lists(st.text(st.characters(exclude_categories=())), unique=True, max_size=4))
    @example(["", "\0", "a", "A", "a\0b", "a ", "1", "01", "%", "'; --", "../x", "会话"])
    @example(["\ud83d", "\ud83d\ude00", "😀", "x" * 1_000_000, "x" * 1_000_001])
    def check(names):
        for name in names:
            assert store.acquire(name, "me")
            store.append(name, "me", [Record(0, 0, name, "begin", "{}")], False)
        assert store.sessions() == names
        for name in names:
            assert store.read(name, run_id=name) == [Record(0, 0, name, "begin", "{}")]
            store.delete(name, "me")
            store.release(name, "me")

    check()


async def test_a_deleted_session_starts_afresh(store):
    async with Agent(llm="mock", session=store) as agent:
        for session_id in ("kept", "gone"):
            await agent.run("one", session_id=session_id, run_id="")
        await agent.runtime.delete_session("gone")
        assert [info.session_id for info in await agent.runtime.sessions()] == ["kept"]
        assert await agent.run("two", session_id="gone", run_id="") == "Echo: two (history=0)"
        assert await agent.run("one", session_id="kept", run_id="") == "Echo: one (history=0)"


async def test_two_agents_on_one_session_share_history_and_state(store):
    def count(context):
        context.state["count"] = context.state.get("count", 0) + 1
        return context.state["count"]

    agents = [{"id": name, "llm": "mock", "tools": [count]} for name in "ab"]
    async with Runtime.from_config({"session": store, "agents": agents}) as runtime:
        assert [await runtime.run("/tool count", agent_id=name, session_id="s") for name in "ab"] == ["1", "2"]
        assert await runtime.run("hi", agent_id="a", session_id="s") == "Echo: hi (history=2)"
        assert [turn.agent_id for turn in await runtime.transcript("s")] == ["a", "b", "a"]


async def test_state_that_is_not_json_is_named_and_damages_nothing(store):
    def spoil(context):
        context.state.update(good=1, bad={1, 2})
        return "spoiled"

    def peek(context):
        return context.state

    llm = scripted(call("spoil"), call("peek"), lambda request: request.messages[-1].text)
    async with Agent(llm=llm, tools=[spoil, peek], session=store) as agent:
        with pytest.raises(StoreError, match=r"state\['bad'\] is not JSON"):
            await agent.run("one", session_id="s")
        assert await agent.run("two", session_id="s") == '{"good": 1}'
    assert "spoiled" in [message.text for message in llm.requests[1].messages]
