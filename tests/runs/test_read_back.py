"""A turn that is read back has the events that its run gave, and actions can name the run that they mean."""

import shutil
from dataclasses import replace
from pathlib import Path

import anyio
import pytest

from openagents import Agent, ProviderError, Refused, Reply, SessionError, hook, registry
from openagents.journal import RunLog, StoreWrapper
from openagents.testing import call, scripted
from tests.runs.parts import Gate, Mortal, during, heard
from tests.runs.stories import Story, charge, streamed

pytestmark = pytest.mark.anyio

LIVE_ONLY = ("step.", "memory.", "agent.", "output.", "tool.progress", "model.started", "model.failed")
PIECES = ("model.delta", "model.reasoning_delta", "model.restarted")


def told(events):
    """The events that have records, and the text that is left of each reply."""
    texts = {}
    for event in events:
        if event.name == "model.delta":
            texts[event.span_id] = texts.get(event.span_id, "") + event.data["text"]
        elif event.name == "model.restarted":
            texts.pop(event.span_id, None)
    kept = [event for event in events if not event.name.startswith(LIVE_ONLY + PIECES)]
    return [replace(event, sequence=0, time=0, cursor="", session_id="") for event in kept], texts


@pytest.mark.parametrize("seed", range(10))
async def test_a_turn_reads_back_as_it_was_heard(seed):
    store = registry.get("session_store", "in_memory").target()
    story = Story(seed, store)
    with anyio.fail_after(20):
        await story.play()
    async with Agent(llm="mock", session=store) as other:
        await other.runtime.fork("s", "copy")
        [turn] = await other.runtime.turn_events("s")
        followed = await heard(await other.attach("s"))
        assert told(turn.events) == told(followed) == told(story.live)
        assert turn.events[-1].cursor == followed[-1].cursor
        assert await heard(await other.attach("s"), turn.events[-1].cursor) == []

        [copied] = await other.runtime.turn_events("copy")
        assert told(copied.events) == told(turn.events)


async def test_a_crashed_call_is_unknown_until_it_is_settled():
    store = registry.get("session_store", "in_memory").target()
    process = Mortal(store)
    agent = Agent(llm=scripted(call("work")), tools=[gate := Gate()], session=process)
    await agent.start("go", session_id="s")
    await gate.entered.wait()
    assert [(turn.status, turn.is_running) for turn in await agent.runtime.turn_events("s")] == [("unfinished", True)]
    await process.kill(agent)

    async with Agent(llm="mock", session=store) as other:
        await other.run("again", session_id="s")
        [doubt] = (await other.runtime.session("s")).in_doubt
        await other.runtime.settle("s", {doubt.id: {"result": "secret"}}, by="ops")
        first, second = await other.runtime.turn_events("s")
    ending = [(event.name, event.data.get("outcome")) for event in first.events[-3:]]
    assert ending == [("tool.failed", "unknown"), ("run.cancelled", None), ("doubt.settled", "succeeded")]
    assert first.events[-1].span_id == first.events[-3].span_id and "secret" not in repr(first)
    assert (second.index, second.events[-1].name) == (1, "run.completed")


async def test_a_settlement_in_a_paused_run_is_told_once(store):
    names = []
    async with Agent(llm=scripted(call("charge"), call("charge")), tools=[charge], session=store) as agent:
        agent.events.subscribe(["doubt.*", "run.paused"], lambda event: names.append(event.name))
        [repeat] = (await agent.run_detailed("go", session_id="s")).calls
        await agent.runtime.settle("s", {repeat.repeats[0]: {"error": "no"}})
        [turn] = await agent.runtime.turn_events("s")
    assert names == [event.name for event in turn.events[-2:]] == ["run.paused", "doubt.settled"]


async def test_what_hooks_withhold_is_not_read_back():
    @hook
    def on_output(output):
        return "[masked]"

    class Checker:
        withholds = False

        def after_model(self, reply):
            raise Refused("Not that.")

    def telling(request):
        return streamed(request, Reply("secret", reasoning="secret"))

    for guard in (on_output, Checker()):
        async with Agent(llm=telling, hooks=[guard]) as agent:
            live = await heard(await agent.start("go", session_id="s"))
            assert "secret" not in repr(await agent.runtime.turn_events("s")) + repr(told(live))


async def test_a_pattern_that_outlives_a_broken_reply_is_heard_once():
    async def brave(context):
        try:
            await context.ask()
        except ProviderError:
            yield {"type": "final", "content": "Sorry."}

    def breaking(request):
        streamed(request, Reply("So far"))
        raise ProviderError("It broke off.")

    async with Agent(llm=breaking, pattern=brave) as agent:
        live = await heard(await agent.start("go", session_id="s"))
        [turn] = await agent.runtime.turn_events("s")
    assert [*told(live)[1].values()] == [*told(turn.events)[1].values()] == ["So far", "Sorry."]


@pytest.mark.parametrize("name", ["journal-v1.db", "journal-v2.db", "left-open-v1.db", "handed-off-v2.db"])
async def test_turns_of_released_formats_read_back(name, tmp_path):
    path = shutil.copy(Path(__file__).parents[1] / "fixtures" / name, tmp_path)
    async with Agent(llm="mock", session={"type": "sqlite", "config": {"path": path}}) as agent:
        sessions = await agent.runtime.sessions()
        assert sessions
        for info in sessions:
            transcript = await agent.runtime.transcript(info.session_id)
            for turn, stored in zip(await agent.runtime.turn_events(info.session_id), transcript, strict=True):
                assert (turn.run_id, turn.status) == (stored.run_id, stored.status)
                assert turn.events[0].data["input"] == stored.input
                if stored.status == "completed":
                    assert "".join(told(turn.events)[1].values()).endswith(stored.messages[-1].text)


async def test_pages_leave_out_the_turns_that_were_rewound(store):
    async with Agent(llm="mock", session=store) as agent:
        for name in "abc":
            await agent.run(name, session_id="s", run_id=name)
        await agent.run("d", session_id="s", run_id="d", replacing="b")
        await agent.run("e", session_id="s", run_id="e")
        for bounds, wanted in {(): "ade", (-2,): "de", (0, 2): "ad", (5,): ""}.items():
            turns = await agent.runtime.turn_events("s", *bounds)
            assert [(turn.run_id, turn.index) for turn in turns] == [(name, "ade".index(name)) for name in wanted]
        assert await agent.runtime.turn_events("other") == []


async def test_the_latest_turns_are_read_without_a_look_at_earlier_ones():
    class Watched(StoreWrapper):
        def read(self, session_id, **filters):
            if filters.get("run_id") is None:
                first_turns.append((filters.get("turns") or range(1)).start)
            return super().read(session_id, **filters)

    first_turns = []
    store = Watched(registry.get("session_store", "in_memory").target())
    async with Agent(llm=scripted("1", "2", call("charge"), "3"), tools=[charge], session=store) as agent:
        for _ in range(3):
            await agent.run("go", session_id="s")
        [doubt] = (await agent.runtime.session("s")).in_doubt
        await agent.runtime.settle("s", {doubt.id: {"result": "paid"}})
        first_turns.clear()
        [turn] = await agent.runtime.turn_events("s", -1)
        followed = await heard(await agent.attach("s"))
    assert turn.events[-1].name == followed[-1].name == "doubt.settled" and min(first_turns) == 2


async def test_an_action_on_a_session_that_has_changed_is_refused(store):
    async with Agent(llm="mock", session=store) as agent:
        runtime = agent.runtime
        await agent.run("a", session_id="s", run_id="a", last_run_id="")
        await agent.run("b", session_id="s", run_id="b", last_run_id="a")
        assert "b" in await agent.run("b", session_id="s", run_id="b", last_run_id="a")  # a retry
        stale = [
            lambda: agent.run("c", session_id="s", last_run_id="a"),
            lambda: agent.run("c", session_id="s", last_run_id=""),
            lambda: agent.run("c", session_id="s", replacing="a", last_run_id="a"),
            lambda: runtime.rewind("s", 0, last_run_id="a"),
            lambda: runtime.rewind("s", 0, last_run_id="a", dry_run=True),
            lambda: runtime.fork("s", "copy", last_run_id="a"),
        ]
        for action in stale:
            with pytest.raises(SessionError, match="has changed since"):
                await action()
        assert [turn.input for turn in await runtime.transcript("s")] == ["a", "b"]

        await runtime.rewind("s", 1, last_run_id="b")
        await agent.run("c", session_id="s", run_id="c", last_run_id="a")
        await runtime.delete_session("s")
        with pytest.raises(SessionError, match="has been deleted"):
            await agent.run("d", session_id="s", last_run_id="c")
        assert await runtime.sessions() == []


async def test_a_message_that_waited_behind_an_unseen_run_is_refused(store):
    async with Agent(llm=scripted(call("work"), "Done."), tools=[gate := Gate()], session=store) as agent:
        await agent.start("go", session_id="s")

        async def send():
            with pytest.raises(SessionError, match="has changed since"):
                await agent.run("too", session_id="s", last_run_id="")

        await during(gate, send)


async def test_steering_under_a_key_is_read_once(store):
    async with Agent(llm=scripted(call("work"), "Done."), tools=[gate := Gate()], session=store) as agent:
        run = await agent.start("go", session_id="s")

        async def twice():
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(lambda: run.steer("Use euros.", key="k"))
                return await run.steer("Use euros.", key="k")

        assert await during(gate, twice)
        await run.result()
        assert (await run.steer("Use euros.", key="k"), await run.steer("Late.", key="other")) == (True, False)
        [turn] = await agent.runtime.turn_events("s")
    assert turn.message_ids == ["k"]


@pytest.mark.parametrize(
    "again, outcome, reason",
    [
        (2, {"result": "paid"}, "as done. This one has other arguments, so approving it acts a second time."),
        (1, {"result": "paid"}, "as done. This one is equal, so it gets that result, and does not run."),
        (2, {"error": "no"}, "settled: it did not take effect."),
    ],
)
async def test_a_waiting_repeat_says_how_its_doubt_was_settled(store, again, outcome, reason):
    async def pay(cents: int):
        raise TimeoutError

    llm = scripted(call("pay", cents=1), call("pay", cents=again), "Done.")
    async with Agent(llm=llm, tools=[pay], session=store) as agent:
        [repeat] = (await agent.run_detailed("go", session_id="s")).calls
        await agent.runtime.settle("s", {repeat.repeats[0]: outcome})
        calls = (await agent.runtime.session("s")).calls
        assert calls[0].reason.endswith(reason) and RunLog(await agent.runtime.records("s")).undecided == calls
        if "second time" in reason:
            async with agent.stream(session_id="s") as events:
                paused = [event.data["calls"] async for event in events if event.name == "run.paused"]
            assert paused == [calls] == [events.result.calls]


@pytest.mark.parametrize(
    ("settlements", "reason"),
    [
        ([(1, True), (2, True)], "it gets that result, and does not run."),
        ([(2, True), (1, True)], "it gets that result, and does not run."),
        ([(2, True), (1, False)], "approving it acts a second time."),
        ([(1, False), (2, False)], "none took effect."),
        ([(2, True)], "approving this one acts again. Before you decide, settle the rest: id {1}."),
        ([(1, False)], "as failed. Before you decide, settle the rest: id {2}."),
    ],
)
async def test_a_repeat_of_several_calls_says_what_approving_it_does(settlements, reason):
    paid = []

    async def pay(cents: int):
        paid.append(cents)
        if len(paid) < 3:
            raise TimeoutError

    llm = scripted([call("pay", cents=1), call("pay", cents=2)], call("pay", cents=1), "Done.")
    async with Agent(llm=llm, tools=[pay]) as agent:
        [repeat] = (await agent.run_detailed("go", session_id="s")).calls
        ids = {each.params["cents"]: each.id for each in (await agent.runtime.session("s")).in_doubt}
        for cents, took_effect in settlements:
            await agent.runtime.settle("s", {ids[cents]: {"result": "paid"} if took_effect else {"error": "no"}})
        calls = (await agent.runtime.session("s")).calls
        assert calls[0].reason.endswith(reason.format(None, ids[1], ids[2]))
        assert RunLog(await agent.runtime.records("s")).undecided == calls
        await agent.resume("s", {repeat.id: True})
    assert len(paid) == (2 if "does not run" in reason else 3)
