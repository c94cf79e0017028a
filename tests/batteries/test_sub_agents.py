import json
import subprocess
import sys

import anyio
import pytest

from openagents import Agent, ApprovalRequired, ConfigError, LimitExceeded, ProviderError, Reply, Runtime, Usage, tool
from openagents.testing import call, scripted
from tests.batteries.helpers import answer_text, assert_clean, events_of, shown

pytestmark = pytest.mark.anyio

GATED = [{"type": "charge", "approval": True}]


def uses(agent_id, **options):
    return {"id": f"ask_{agent_id}", "type": "agent", "config": {"agent_id": agent_id}, **options}


def team(boss, child, *, boss_fields=(), session=None, **child_fields):
    agents = [
        {"id": "boss", "llm": boss, "tools": [uses("child")], **dict(boss_fields)},
        {"id": "child", "llm": child, **child_fields},
    ]
    return Runtime.from_config({"agents": agents, "session": session})


def costing(tokens, line):
    reply = Reply(line) if isinstance(line, str) else Reply(tool_calls=[line])
    reply.usage = Usage(input_tokens=tokens)
    return reply


@pytest.fixture
def on_disk(tmp_path):
    return {"type": "sqlite", "config": {"path": tmp_path / "sessions.db"}}


@pytest.mark.parametrize(
    ("calls", "fault"),
    [
        ({"a": ["a"]}, "cycle: a -> a"),
        ({"top": ["a"], "a": ["b"], "b": ["c"], "c": ["a"]}, "cycle: a -> b -> c -> a"),
        ({"boss": ["reseacher"], "researcher": []}, r'agents\[0\].tools\[0\].*"reseacher".*Did you mean "researcher"'),
    ],
)
def test_cycles_and_unknown_ids_are_refused_at_load(calls, fault):
    with pytest.raises(ConfigError, match=fault):
        Runtime.from_config({"agents": [{"id": id, "tools": [*map(uses, to)]} for id, to in calls.items()]})


async def test_a_diamond_and_a_disabled_way_back_are_no_cycles():
    calls = {"a": [uses("b"), uses("c")], "b": [uses("d")], "c": [uses("d")], "d": [uses("a", enabled=False)]}
    runtime = Runtime.from_config({"agents": [{"id": id, "llm": "mock", "tools": to} for id, to in calls.items()]})
    assert await runtime.run("/tool ask_b /tool ask_d hi", agent_id="a") == "Echo: hi (history=0)"


async def test_a_child_gets_its_task_alone_and_leaves_only_its_answer():
    boss, child = scripted("Hello.", call("ask_child", task="Count"), "It is 3."), scripted('{"count": 3}')
    schema = {"type": "object", "properties": {"count": {"type": "integer"}}}
    runtime = team(boss, child, description="Counts things.", instructions="Be exact.", output_schema=schema)
    await runtime.run("My secret", agent_id="boss", session_id="s")
    result = await runtime.run_detailed("How many?", agent_id="boss", session_id="s")
    [offered] = boss.requests[0].tools
    assert (offered.description, [*offered.parameters["properties"]]) == ("Counts things.", ["task"])
    assert [message.role for message in child.requests[0].messages] == ["system", "user"]
    assert "Be exact." in shown(child.requests[0]) and "secret" not in shown(child.requests[0])
    assert [message.text for message in result.messages] == ["How many?", "", '{"count": 3}', "It is 3."]
    assert [info.session_id for info in await runtime.sessions()] == ["s"]


async def test_a_child_shares_deps_and_state():
    @tool
    async def note(context):
        context.state["who"] = context.deps

    @tool
    async def read(context):
        return context.state["who"]

    runtime = team("mock", "mock", tools=["note"], boss_fields={"tools": [uses("child"), "read"]})
    await runtime.run("/tool ask_child /tool note", agent_id="boss", session_id="s", deps="the caller")
    assert await runtime.run("/tool read", agent_id="boss", session_id="s") == "the caller"


async def test_events_nest_and_usage_adds_up(charges):
    boss = scripted(costing(1, call("ask_child", task="Pay")), costing(2, "Done."))
    child = scripted(costing(10, call("charge", amount=5)), costing(20, "Paid."))
    events = await events_of(team(boss, child, tools=["charge"]), "Go", agent_id="boss")
    by_name = {(event.agent_id, event.name): event for event in events}
    chain = [("child", "tool.started"), ("child", "run.started"), ("boss", "tool.started"), ("boss", "run.started")]
    assert [by_name[link].parent_span_id for link in chain] == [*(by_name[link].span_id for link in chain[1:]), None]
    inner, outer = (by_name[name, "run.completed"].data["usage"] for name in ("child", "boss"))
    assert (inner.total_tokens, outer.total_tokens, outer.model_calls, outer.tool_calls) == (30, 33, 4, 2)
    assert answer_text(events) == "Done."


@pytest.mark.parametrize(("limit", "value"), [("max_total_tokens", 25), ("max_tool_calls", 3)])
async def test_a_child_is_stopped_by_its_parents_budget(limit, value, charges):
    child = scripted(*(costing(10, call("charge", amount=amount)) for amount in range(9)))
    boss = scripted(call("ask_child", task="Pay"), "Never asked.")
    with pytest.raises(LimitExceeded) as failure:
        await team(boss, child, tools=["charge"], boss_fields={"runtime": {limit: value}}).run("Go", agent_id="boss")
    assert (failure.value.limit, charges, len(boss.requests)) == (limit, [0, 1], 1)


async def test_a_child_is_stopped_by_its_parents_cap_on_model_calls(charges):
    child = scripted(*(call("charge", amount=amount) for amount in range(9)), "Paid.")
    boss = scripted(call("ask_child", task="Pay"), "Done.")
    runtime = team(boss, child, tools=["charge"], boss_fields={"runtime": {"max_model_calls": 3}})
    with pytest.raises(LimitExceeded, match="max_model_calls"):
        await runtime.run("Go", agent_id="boss")
    assert len(child.requests) == 2


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        (ProviderError("down"), "ProviderError"),
        (Reply("Hal", finish_reason="length"), "OutputError"),
        (call("x"), "max_steps"),
    ],
)
async def test_a_childs_failure_goes_to_the_parents_model(line, fault):
    boss = scripted(call("ask_child", task="Try"), "It failed.")
    assert await team(boss, scripted(line), runtime={"max_steps": 1}).run("Go", agent_id="boss") == "It failed."
    result = boss.requests[-1].messages[-1]
    assert result.is_error and fault in result.text


async def test_a_failed_child_says_what_it_had_done(charges):
    boss = scripted(call("ask_child", task="Pay"), "It failed.")
    child = scripted(call("charge", amount=5), ProviderError("down"))
    await team(boss, child, tools=["charge"]).run("Go", agent_id="boss")
    assert charges == [5] and "charge" in boss.requests[-1].messages[-1].text


@pytest.mark.parametrize("pattern", ["react", "plan_execute", "reflexion"])
@pytest.mark.parametrize(("decision", "answer", "taken"), [(True, "receipt 1", [5]), ("Too much.", "Too much.", [])])
async def test_an_approval_in_a_child_survives_a_restart(pattern, decision, answer, taken, charges, on_disk):
    def start():
        return team("mock", "mock", tools=GATED, pattern=pattern, boss_fields={"pattern": pattern}, session=on_disk)

    async with start() as runtime:
        paused = await runtime.run_detailed("/tool ask_child /tool charge 5", agent_id="boss", session_id="s")
    [pending] = paused.calls
    assert (paused.status, pending.tool, pending.params, charges) == ("paused", "charge", {"amount": 5}, [])
    async with start() as runtime:
        assert (await runtime.session("s")).calls == [pending]
        for _ in range(2):
            result = await runtime.run_detailed(session_id="s", decisions={pending.id: decision})
            assert result.output.endswith(answer) and charges == taken
    assert result.usage.model_calls == {"react": 4, "plan_execute": 8 if taken else 10, "reflexion": 6}[pattern]


async def test_an_approval_two_agents_down_pauses_a_run_without_a_session(charges):
    grandchild = Agent(id="grandchild", llm="mock", tools=GATED)
    agent = Agent(llm="mock", tools=[Agent(id="child", llm="mock", tools=[grandchild])])
    with pytest.raises(ApprovalRequired) as paused:
        await agent.run("/tool child /tool grandchild /tool charge 5")
    assert await agent.resume(paused.value.session_id, {paused.value.calls[0].id: True}) == "receipt 1"


async def test_children_run_side_by_side():
    arrived, both = [], anyio.Event()

    @tool
    async def meet(name: str):
        arrived.append(name)
        if len(arrived) == 2:
            both.set()
        await both.wait()
        return name

    boss = scripted([call("ask_child", task=f"/tool meet {name}") for name in "ab"], "Done.")
    with anyio.fail_after(10):
        await team(boss, "mock", tools=["meet"]).run("Go", agent_id="boss")
    assert [message.text for message in boss.requests[-1].messages[-2:]] == ["a", "b"]


async def test_twin_children_are_approved_one_at_a_time(charges):
    twins = [call("ask_child", task="/tool charge 5"), call("ask_child", task="/tool charge 5")]
    boss = scripted([*twins, call("ask_child", task="hi")], "Done.")
    runtime = team(boss, "mock", tools=GATED)
    first, second = (await runtime.run_detailed("Go", agent_id="boss", session_id="s")).calls
    halfway = await runtime.run_detailed(session_id="s", decisions={second.id: True})
    assert (halfway.calls, charges) == ([first], [5])
    result = await runtime.run_detailed(session_id="s", decisions={first.id: True})
    assert (charges, result.usage.model_calls) == ([5, 5], 7)
    assert sorted(message.text for message in result.messages[2:5]) == [
        "Echo: hi (history=0)",
        "receipt 1",
        "receipt 2",
    ]


@pytest.mark.parametrize("then", ["resume", "move on"])
async def test_a_cancelled_child_repeats_nothing(then, charges):
    scope = anyio.CancelScope()

    @tool
    async def hang():
        scope.cancel()
        await anyio.sleep_forever()

    boss = scripted(call("ask_child", task="Pay"), "Done.")
    child = scripted(call("charge", amount=5), call("hang"), "Paid.")
    runtime = team(boss, child, tools=["charge", "hang"])
    with scope:
        await runtime.run("Go", agent_id="boss", session_id="s")
    if then == "resume":
        assert_clean((await runtime.run_detailed(session_id="s")).messages, "Go", "Done.")
        assert "outcome is unknown" in child.requests[-1].messages[-1].text
    else:
        await runtime.run("Well?", agent_id="boss", session_id="s")
        assert "outcome is unknown" in shown(boss.requests[-1])
    assert charges == [5]


async def test_a_child_that_timed_out_is_reported_and_stays_so_on_resume(charges):
    @tool
    async def hang():
        await anyio.sleep_forever()

    boss = scripted(call("ask_child", task="/tool hang"), call("charge", amount=5), "Done.")
    runtime = team(boss, "mock", tools=["hang"], boss_fields={"tools": [uses("child", timeout_ms=10), *GATED]})
    [pending] = (await runtime.run_detailed("Go", agent_id="boss", session_id="s")).calls
    assert await runtime.resume("s", {pending.id: True}) == "Done."
    assert "timed out" in shown(boss.requests[-1])


async def test_a_child_that_failed_is_not_run_again_by_a_resume(charges):
    boss = scripted(call("ask_child", task="Pay"), ProviderError("down"), "Done.")
    runtime = team(boss, scripted(call("charge", amount=5), ProviderError("down")), tools=["charge"])
    with pytest.raises(ProviderError):
        await runtime.run("Go", agent_id="boss", session_id="s")
    assert (await runtime.resume("s"), charges) == ("Done.", [5])


DYING = """
import os, sys
from openagents import Runtime, hook, tool

@tool
def charge(amount: int):
    print("charged", flush=True)
    if sys.argv[2] == "in the tool":
        os._exit(9)
    return "receipt 0"

@hook
def on_output(output):
    os._exit(9)

Runtime.from_config(sys.argv[1]).run_sync("/tool ask_child /tool charge 5", agent_id="boss", session_id="s")
"""


@pytest.mark.real
@pytest.mark.parametrize("pattern", ["react", "plan_execute", "reflexion"])
@pytest.mark.parametrize(("moment", "answer"), [("in the tool", "outcome is unknown"), ("at its answer", "receipt 0")])
async def test_a_process_that_dies_inside_a_child_is_resumed(pattern, moment, answer, charges, tmp_path):
    child = {"id": "child", "llm": "mock", "pattern": pattern, "tools": ["charge"]}
    boss = {"id": "boss", "llm": "mock", "pattern": pattern, "tools": [uses("child")]}
    path = tmp_path / "team.json"
    path.write_text(json.dumps({"session": "sqlite", "agents": [boss, child | {"hooks": ["on_output"]}]}))
    died = subprocess.run([sys.executable, "-c", DYING, path, moment], capture_output=True, text=True)
    assert (died.returncode, died.stdout) == (9, "charged\n"), died.stderr
    path.write_text(json.dumps({"session": "sqlite", "agents": [boss, child]}))
    async with Runtime.from_config(path) as runtime:
        assert answer in await runtime.resume("s")
    assert charges == []
