"""Decisions that carry data, and tools whose results come from outside."""

import json

import anyio
import pytest

from openagents import Agent, Final, Refused, Runtime, SessionError, ToolCall, ToolSpec, tool
from openagents.testing import call, scripted

pytestmark = pytest.mark.anyio

EDIT = {"approved": True, "params": {"cents": 5}}
LOCATE = ToolSpec("locate", "Where the user is.", {"type": "object", "properties": {}})


def results(request):
    return " | ".join(message.text for message in request.messages if message.role == "tool")


def desk(*calls, place="agent", sequential=False, **fields):
    """An agent that makes these calls together, from the given place, and answers with their results."""
    ran = []

    @tool(approval=True, sequential=sequential)
    async def refund(cents: int, note: str = "none"):
        ran.append((cents, note))
        return f"refunded {cents}"

    async def answering(context):
        async def steps(inner):
            ended = yield [*calls]
            yield Final(" | ".join(each["error"] or str(each["result"]) for each in ended))

        yield Final((yield context.answer_with(ToolCall("script"), steps))["result"])

    fields |= {"tools": [refund, "ask_user"], "pattern": answering if place == "answered" else None}
    agent = Agent(id="clerk", llm=scripted([*calls], results), **fields)
    if place == "sub-agent":
        agent = Agent(llm=scripted(call("clerk", task="go"), results), tools=[agent])
    return agent, ran


async def pause(agent, **options):
    paused = await agent.run_detailed("go", session_id="s", **options)
    assert paused.status == "paused"
    return paused.calls


@pytest.mark.parametrize("place", ["agent", "sub-agent", "answered"])
@pytest.mark.parametrize(
    ("decision", "told", "runs", "other"),
    [
        ({"approved": True}, "refunded 900", [(900, "all")], EDIT),
        (EDIT, "refunded 5", [(5, "none")], {"approved": True, "params": {"cents": 6}}),
        ({"approved": False, "reason": "Too much."}, "did not run. Too much.", [], {"approved": False, "reason": "No"}),
        ({"result": {"by hand": 1}}, "by hand", [], True),
        ({"error": "The bank is shut."}, "The bank is shut.", [], False),
    ],
)
async def test_a_decision_is_used_once_and_only_its_equal_may_follow(place, decision, told, runs, other):
    agent, ran = desk(call("refund", cents=900, note="all"), place=place)
    [pending] = await pause(agent)
    assert (pending.agent_id, pending.external) == ("clerk", False)
    assert told in (answer := await agent.resume("s", {pending.id: decision | {"by": "ops"}}))
    records = await agent.runtime.records("s")
    assert [json.loads(record.data)["by"] for record in records if record.kind == "decision"] == ["ops"]
    assert await agent.resume("s", {pending.id: decision | {"by": "night shift"}}) == answer
    with pytest.raises(SessionError, match="Conflicting"):
        await agent.resume("s", {pending.id: other})
    assert (ran, await agent.runtime.records("s")) == (runs, records)


@pytest.mark.parametrize("place", ["agent", "sub-agent", "answered"])
@pytest.mark.parametrize("sequential", [False, True])
async def test_a_decision_that_cannot_be_carried_out_is_refused_with_all_beside_it(place, sequential):
    class Rules:
        async def before_tool(self, call):
            if call.params.get("cents") == 13:
                raise Refused("Not 13.")
            call.params |= {"cents": 1000} if call.params.get("cents") == 2000 else {}
            return call

    calls = call("refund", cents=1), call("ask_user", question="Sure?"), call("refund", cents=2)
    agent, ran = desk(*calls, place=place, sequential=sequential, hooks=[Rules()])
    first, question, last = await pause(agent)

    async def stored():
        """Entering a sub-agent again is a start, which changes nothing."""
        return [record for record in await agent.runtime.records("s") if record.kind != "start"]

    records = await stored()
    malformed = [None, 1, [], {}, {"by": "ops"}, {"approved": "yes"}, {"approved": True, "by": 7}, {"error": 7}]
    malformed += [{"result": 1, "error": "x"}, EDIT | {"approved": False}, EDIT | {"params": []}, EDIT | {"x": 1}]
    edits = [{"cents": "many"}, {}, {"cents": 1, "x": 1}, {"cents": 13}, {"cents": 2000}]
    refused = [(last, each) for each in [*malformed, *(EDIT | {"params": params} for params in edits)]]
    for target, decision in [*refused, *((question, each) for each in (True, "yes", {"approved": True}, EDIT))]:
        with pytest.raises(SessionError, match=target.id):
            await agent.resume("s", {first.id: True, target.id: decision})
        assert (ran, await stored()) == ([], records)
    answer = await agent.resume("s", {first.id: True, question.id: {"result": "Yes"}, last.id: EDIT})
    assert "Yes" in answer and sorted(ran) == [(1, "none"), (5, "none")]


async def test_an_edit_waits_its_turn_in_a_sequential_list():
    agent, ran = desk(call("refund", cents=1), call("refund", cents=2), sequential=True)
    first, second = await pause(agent)
    assert (await agent.run_detailed(session_id="s", decisions={second.id: EDIT})).calls == [first]
    assert ran == []
    assert 'changed the arguments to {"cents": 5}' in await agent.resume("s", {first.id: True})
    assert ran == [(1, "none"), (5, "none")]


async def test_an_interrupted_edit_is_reported_with_the_arguments_that_ran():
    @tool(approval=True)
    async def refund(cents: int):
        scope.cancel()
        await anyio.sleep_forever()

    agent = Agent(llm=scripted(call("refund", cents=900), results), tools=[refund])
    [pending] = await pause(agent)
    with anyio.CancelScope() as scope:
        await agent.resume("s", {pending.id: EDIT})
    told = await agent.resume("s")
    assert '{"cents": 5}' in told and "outcome is unknown" in told


async def test_a_given_result_passes_after_tool_and_a_given_error_on_tool_error():
    class Shout:
        async def after_tool(self, result):
            return f"<{result}>"

        async def on_tool_error(self, error):
            return error.upper()

    agent, _ = desk(*[call("ask_user", question=word) for word in "abc"], hooks=[Shout()])
    calls = await pause(agent)
    decisions = dict(zip([each.id for each in calls], [{"result": None}, {"error": "gone"}, False], strict=True))
    assert await agent.resume("s", decisions) == "<None> | GONE | The user denied this call, so it did not run."


async def test_a_callers_tool_is_stored_with_its_run_and_gone_from_the_next(tmp_path):
    config = {"llm": "mock", "session": {"type": "sqlite", "config": {"path": str(tmp_path / "s.db")}}}
    async with Runtime.from_config(config) as runtime:
        await runtime.run_detailed("/tool locate", session_id="s", tools=[LOCATE])
    async with Runtime.from_config(config) as runtime:
        [pending] = (await runtime.session("s")).calls
        assert (pending.tool, pending.external, pending.agent_id) == ("locate", True, "assistant")
        assert await runtime.resume("s", {pending.id: {"result": "上海"}}) == "上海"
        assert "Unknown tool" in await runtime.run("/tool locate", session_id="s")


async def test_a_config_can_make_any_tool_external():
    runtime = Runtime.from_config({"llm": "mock", "tools": [{"type": "calc", "external": True}]})
    [pending] = (await runtime.run_detailed("/tool calc 1+1", session_id="s")).calls
    assert await runtime.resume("s", {pending.id: {"result": 3}}) == "3"


async def test_on_tool_error_hides_a_secret_from_the_model_the_events_and_the_journal():
    @tool(idempotent=True, retries=1)
    async def query(hook_fails: bool):
        raise OSError("password=hunter2")

    class Hide:
        async def on_tool_error(self, error, exception, call):
            if call.params["hook_fails"]:
                raise KeyError("broken")
            return f"{error}: {exception}".partition("=")[0]

    llm = scripted([call("query", hook_fails=False), call("query", hook_fails=True)], results)
    async with Agent(llm=llm, tools=[query], hooks=[Hide()]).stream("go") as stream:
        events = [event async for event in stream]
    assert stream.result.output.startswith("OSError: password | The call failed, and its error was withheld.")
    assert "hunter2" not in str([events, stream.result.records, llm.requests])


async def test_a_script_gets_what_each_decision_gives():
    pytest.importorskip("pydantic_monty")

    async def refund(cents: int):
        return cents

    code = (
        "cents = await refund(900)\ntry:\n    await ask_user('A?')\nexcept RuntimeError as error:\n    print(error)\n"
    )
    llm = scripted(call("run_code", code=code + "[cents, await ask_user('B?')]"), results)
    async with Agent(llm=llm, pattern="code_act", tools=[{"impl": refund, "approval": True}, "ask_user"]) as agent:
        calls = await pause(agent)
        with pytest.raises(SessionError, match="decide again"):
            await agent.resume("s", {calls[0].id: EDIT | {"params": {}}})
        for decision in (EDIT, {"error": "No answer."}, {"result": "Yes"}):
            outcome = await agent.run_detailed(session_id="s", decisions={calls[0].id: decision})
            calls = outcome.calls
    assert all(part in outcome.output for part in ("No answer.", "[5, ", "Yes", 'from {"cents": 900} to {"cents": 5}'))
