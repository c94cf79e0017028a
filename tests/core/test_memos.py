"""A hook's memo, and the other things that `Send` gives to a compaction or a limiter of the user's."""

from dataclasses import replace

import pytest

from openagents import Agent, Message, PluginError, ProviderError, Reply, Usage
from openagents.testing import call, scripted
from openagents.toolkit import estimate_tokens
from tests.batteries.test_window_and_summary import CountingStore
from tests.core.test_around_model import around, only_sends, pay
from tests.providers.helpers import listen, texts

pytestmark = pytest.mark.anyio
GATED = [{"impl": pay, "approval": True}]


def counting(seen, name="counter"):
    async def count(request, send):
        send.memo["asks"] = send.memo.get("asks", 0) + 1
        seen.append(send.memo["asks"])
        return await send(request)

    return around(count, name)


def memos_in(result):
    return [record for record in result.records if record.kind == "memo"]


async def test_a_memo_outlasts_a_pause_and_a_restart_and_is_its_sessions_own(tmp_path):
    seen = []

    def restarted(*lines):
        store = {"type": "sqlite", "config": {"path": tmp_path / "s.db"}}
        return Agent(llm=scripted(*lines), tools=GATED, hooks=[counting(seen)], session=store)

    async with restarted("ok", call("pay")) as agent:
        await agent.run("one", session_id="s")
        [pending] = (await agent.run_detailed("two", session_id="s")).calls
    async with restarted("Paid.", "ok", "ok") as agent:
        await agent.resume("s", {pending.id: True})
        await agent.run("three", session_id="s")
        await agent.run("one", session_id="other")
    assert seen == [1, 2, 3, 4, 1]


async def test_a_memo_goes_back_with_a_rewind_and_is_copied_by_a_fork():
    seen = []
    async with Agent(llm="mock", hooks=[counting(seen)]) as agent:
        for _ in range(3):
            await agent.run("go", session_id="s")
        await agent.runtime.fork("s", "copy", turn=2)
        await agent.runtime.rewind("s", 1)
        for session_id in ("s", "copy", "s"):
            await agent.run("go", session_id=session_id)
        await agent.runtime.rewind("s", 0)
        await agent.run("go", session_id="s")
    assert seen[3:] == [2, 3, 3, 1]


async def test_each_hook_and_each_sub_agent_has_its_own():
    first, second = [], []
    helper = Agent(id="helper", llm=scripted("found"))
    llm = scripted("ok", call("helper", task="dig"), "ok", "ok")
    agent = Agent(llm=llm, tools=[helper], hooks=[counting(first, "first"), counting(second, "second")])
    for _ in range(3):
        await agent.run("go", session_id="s")
    assert first == second == [1, 2, 1, 3, 4]


async def test_a_memo_is_stored_only_when_it_changes_even_if_the_ask_fails():
    seen = []

    async def note(request, send):
        seen.append(send.memo.get("last"))
        try:
            return await send(request)
        finally:
            send.memo["last"] = (request.messages[-1].text,)

    agent = Agent(llm=scripted("ok", "ok", ProviderError("down"), "ok"), hooks=[around(note)])
    assert [len(memos_in(await agent.run_detailed("same", session_id="s"))) for _ in range(2)] == [1, 0]
    with pytest.raises(ProviderError):
        await agent.run("other", session_id="s")
    await agent.run("next", session_id="s")
    assert seen == [None, ["same"], ["same"], ["other"]]


@pytest.mark.parametrize(
    ("value", "words"), [(set, "is not JSON"), (lambda: "x" * 10**7, "limit is 10,000,000")], ids=["set", "large"]
)
async def test_a_memo_that_cannot_be_stored_fails_the_run_and_keeps_what_it_had(value, words):
    seen = []

    async def note(request, send, context):
        seen.append({**send.memo})
        send.memo["value"] = value() if context.input_text == "bad" else 1
        return await send(request)

    agent = Agent(llm="mock", hooks=[around(note)])
    await agent.run("good", session_id="s")
    with pytest.raises(PluginError, match=f'memo of hook "note".*{words}'):
        await agent.run("bad", session_id="s")
    await agent.run("good", session_id="s")
    assert seen == [{}, {"value": 1}, {"value": 1}]


async def last_two_turns(request, send):
    turns = send.split(request).turns[-2:]
    send.keep_only(turns)
    return await send(replace(request, messages=[message for turn in turns for message in turn.messages]))


@pytest.mark.parametrize("name", ["window", "users"])
async def test_turns_that_a_hook_dropped_are_not_read_while_the_agent_has_it(name):
    store = CountingStore()
    model = scripted(*["ok"] * 9)
    agent = Agent(llm=model, session=store, hooks=[around(last_two_turns, name)])
    for number in range(8):
        store.turns_read = 0
        await agent.run(f"turn {number}", session_id="s")
    assert store.turns_read == 2
    assert [message.text for message in model.requests[-1].messages] == ["turn 6", "ok", "turn 7"]

    await Agent(llm=model, session=store).run("all", session_id="s")
    assert len(model.requests[-1].messages) == 17


async def test_the_builtin_window_reads_little_and_its_replacement_sees_everything():
    store = CountingStore()
    model = scripted(*["ok"] * 21)
    llm = {"provider": model, "context_window": 1000}
    agent = Agent(llm=llm, session=store)
    for number in range(20):
        store.turns_read = 0
        await agent.run(f"turn {number} " + "x" * 700, session_id="s")
    assert store.turns_read <= 5

    await Agent(llm=llm, session=store, hooks=[around(only_sends, "window")]).run("all", session_id="s")
    assert len(model.requests[-1].messages) == 41


async def test_an_estimate_follows_the_servers_count_and_a_preview_shows_what_hooks_add():
    estimates, passes = [], []

    async def limiter(request, send):
        estimates.append(send.estimate(await send.preview(request)))
        return await send(request)

    async def before_model(request):
        passes.append(1)
        request.messages.append(Message("user", "y" * 20_000))

    def model(request):
        return Reply("ok", usage=Usage(input_tokens=int(2 * estimate_tokens(request.messages))))

    agent = Agent(llm=model, hooks=[around(limiter), before_model])
    for _ in range(2):
        await agent.run("go", session_id="s")
    assert estimates == [pytest.approx(5000, abs=50), pytest.approx(10_000, abs=100)]
    assert len(passes) == 2


async def test_a_request_aside_is_reviewed_and_paid_for_but_never_heard():
    async def consult(request, send):
        advice = await send(replace(request, messages=[Message("user", "Advise.")]), aside=True)
        return await send(replace(request, messages=[Message("user", advice.text)]))

    def after_model(reply):
        reply.text = reply.text.replace("secret", "***")

    model = scripted("The secret.", "Done.")
    events = []
    await listen(Agent(llm=model, hooks=[around(consult), after_model]), events)
    assert model.requests[1].messages[0].text == "The ***."
    assert (texts(events), events[-1].data["usage"].model_calls) == (["Done."], 2)


async def test_another_hook_of_the_same_name_is_given_every_turn():
    store, model = CountingStore(), scripted(*["ok"] * 5)
    for hook in [*[last_two_turns] * 4, only_sends]:
        await Agent(llm=model, session=store, hooks=[around(hook, "window")]).run("go", session_id="s")
    assert len(model.requests[-1].messages) == 9


async def test_two_hooks_of_one_name_cannot_share_a_memo():
    with pytest.raises(PluginError, match=r'Two around_model hooks are named "counter".*name='):
        await Agent(llm="mock", hooks=[counting([]), counting([])]).run("go")


async def test_a_list_that_a_hook_holds_stays_part_of_its_memo():
    seen = []

    async def note(request, send):
        log = send.memo.setdefault("log", [])
        seen.append([*log])
        log.append(("asked", {1: 2}))
        reply = await send(request)
        log.append("answered")
        return reply

    agent = Agent(llm="mock", hooks=[around(note)])
    for _ in range(2):
        await agent.run("go", session_id="s")
    assert seen[1] == [["asked", {"1": 2}], "answered"]


async def test_the_order_of_a_memos_keys_is_stored():
    seen = []

    async def latest_last(request, send, context):
        seen.append("".join(send.memo))
        send.memo.pop(context.input_text, None)
        send.memo |= {context.input_text: 1}
        return await send(request)

    agent = Agent(llm="mock", hooks=[around(latest_last)])
    for text in "abaa":
        await agent.run(text, session_id="s")
    assert seen == ["", "a", "ab", "ba"]


async def test_a_memo_cannot_be_assigned():
    async def assign(request, send):
        send.memo = {}

    with pytest.raises(PluginError, match="Change it in place"):
        await Agent(llm="mock", hooks=[around(assign)]).run("go")
