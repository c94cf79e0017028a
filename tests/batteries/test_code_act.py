"""`code_act`, and `context.answer_with` beneath it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from openagents import Agent, ApprovalRequired, Final, ReplayError, Reply, ToolCall, ToolError, registry, tool
from openagents.testing import check_pattern

pytestmark = pytest.mark.anyio
EXAMPLE = Path(__file__).parents[2] / "examples" / "code_act" / "run.py"


def coder(scripts, tools=(), requests=None, limits=None, **options):
    """An agent whose model runs these scripts in turn, and answers with what it was told of each."""

    async def model(request):
        if requests is not None:
            requests.append(request)
        told = [message.text for message in request.messages if message.role == "tool"]
        if len(told) < len(scripts):
            return Reply(tool_calls=[ToolCall("run_code", {"code": scripts[len(told)]})])
        return Reply("\n=====\n".join(told))

    return Agent(llm=model, pattern={"type": "code_act", "config": limits or {}}, tools=list(tools), **options)


async def told(*args, **options):
    return (await coder(*args, **options).run("go")).split("\n=====\n")


async def finish(agent, decide=lambda call: True):
    attempt, pauses = agent.run("go", session_id="s"), []
    while True:
        try:
            return await attempt, pauses
        except ApprovalRequired as pause:
            pauses.append([call.params for call in pause.calls])
            attempt = agent.resume(session_id="s", decisions={call.id: decide(call) for call in pause.calls})


def payer(paid, **options):
    @tool(**options)
    async def pay(amount: float, memo: str = ""):
        """Pay it."""
        paid.append(amount)
        return amount

    return pay


async def test_calls_nest_under_their_script_and_variables_last():
    paid, requests = [], []
    scripts = ["total = await pay(1) + await pay(amount=2)\nprint('so far', total)", "total + pay(4)"]
    async with coder(scripts, [payer(paid)], requests).stream("go") as stream:
        started = [event async for event in stream if event.name == "tool.started"]
    assert stream.result.output == "so far 3.0\n=====\n7.0"
    assert [event.data["tool"] for event in started] == ["run_code", "pay", "pay", "run_code", "pay"]
    assert started[1].parent_span_id == started[0].span_id
    assert [call.tool for message in stream.result.messages for call in message.tool_calls] == ["run_code"] * 2
    [spec] = requests[0].tools
    assert 'async def pay(amount: float, memo: str = \'\'):\n    """Pay it.' in spec.description


async def test_an_error_names_its_line_and_the_calls_that_stand():
    first, second = await told(["x = await pay(1)\nawait pay('much')", "x"], [payer([])])
    assert "line 2" in first and "Invalid arguments" in first and 'pay({"amount": 1})' in first
    assert second == "1.0"


async def test_names_that_python_refuses_and_calls_never_awaited():
    paid = []
    tools = [{"impl": payer(paid), "id": name} for name in ("pay-now", "sum")]
    [text] = await told(["f = pay_now\nawait f(1)\nawait sum_(2)\nsum_(3)\nsum([4])"], tools)
    assert paid == [1, 2] and "never awaited" in text and text.endswith("4")


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("while True: pass", "time limit"),
        ("'a' * 10**10", "MemoryError"),
        ("def f(): return f()\nf()", "RecursionError"),
        ("open('notes.txt').read()", "PermissionError"),
        ("import socket", "ModuleNotFoundError"),
        ("import time\nwhile True: time.time()", "max_calls"),
        ("import time\ntime.sleep(1000)", "max_sleep_seconds"),
        ("x = ['a' * 100_000]\nfor _ in range(60): x = [x, x]\nx", "not shown"),
        pytest.param("x = [1]\nfor _ in range(60): x = [x, x]\nx", "not shown", marks=pytest.mark.real),
        ("print('x' * 30000)", "10001 more characters"),
        ("1 +", "SyntaxError"),
        (None, "not of type 'string'"),
    ],
)
async def test_a_runaway_script_is_an_error_for_the_model_and_the_next_one_runs(script, words):
    first, second = await told([script, "1 + 1"], limits={"max_seconds": 0.2, "max_calls": 50})
    assert words in first and second == "2"


async def test_a_pause_in_a_loop_keeps_variables_clock_and_random_numbers():
    paid = []
    scripts = [
        "import random, time, datetime\namounts = [random.random(), time.time()]\nawait pay(0)\n"
        "time.sleep(0.001)\namounts.append(datetime.datetime.now().microsecond + 1)",
        "[await pay(amount) for amount in amounts] == amounts",
    ]
    result, pauses = await finish(coder(scripts, [payer(paid, approval=True)]))
    assert result.endswith("true") and len(paid) == 4
    assert paid == [params["amount"] for [params] in pauses]


async def test_gathered_calls_share_a_pause_and_keep_their_order_if_sequential():
    paid = []
    script = "import asyncio\nawait asyncio.gather(*[pay(n) for n in range(6)])"
    _, pauses = await finish(coder([script], [payer(paid, approval=True, sequential=True)]))
    assert len(pauses) == 1 and paid == [0, 1, 2, 3, 4, 5]


async def test_gathered_calls_run_side_by_side():
    arrived = [anyio.Event(), anyio.Event()]

    @tool(timeout_ms=2000)
    async def meet(n: int):
        arrived[n].set()
        await arrived[1 - n].wait()
        return n

    assert await told(["import asyncio\nawait asyncio.gather(meet(0), meet(1))"], [meet]) == ["[0, 1]"]


async def test_a_denial_can_be_caught():
    scripts = ["try:\n  await pay(1)\nexcept RuntimeError as e:\n  print('caught', e)"]
    result, _ = await finish(coder(scripts, [payer([], approval=True)]), lambda call: "Too dear.")
    assert "caught The user denied" in result


@pytest.mark.parametrize("today", ["gone", "renamed"])
async def test_a_call_can_be_denied_after_its_tool_has_changed(today):
    async def pay(cents: int): ...

    paid, store = [], registry.get("session_store", "in_memory").target()
    scripts = ["try:\n  await pay(1)\nexcept RuntimeError as e:\n  print('caught', e)"]
    before = coder(scripts, [payer(paid, approval=True)], session=store)
    [waiting] = (await before.run_detailed("go", session_id="s")).calls
    after = coder(scripts, [pay] if today == "renamed" else [], session=store)
    with pytest.raises(ReplayError, match="deny the call"):
        await after.resume("s", {waiting.id: True})
    assert "caught The user denied" in await after.resume("s", {waiting.id: False}) and not paid


async def test_a_retry_after_an_unknown_outcome_waits_for_a_person_and_the_model_is_told():
    tries = []

    async def wire():
        tries.append(1)
        raise ToolError("The line went dead.", outcome="unknown")

    agent = coder(
        ["kept = 7\nfor _ in range(2):\n  try:\n    await wire()\n  except Exception:\n    pass", "kept"], [wire]
    )
    [repeat] = (await agent.run_detailed("go", session_id="s")).calls
    assert repeat.tool == "wire" and "in doubt" in repeat.reason
    first, second = (await agent.resume("s", {repeat.id: False})).split("\n=====\n")
    assert "may have taken effect: 1. They were: wire({})" in first and second == "7"
    assert tries == [1]


async def test_a_script_keeps_the_tools_of_its_request_through_a_resume(tmp_path):
    paid, store = [], {"type": "sqlite", "config": {"path": str(tmp_path / "s.db")}}
    pay, gone, new = payer(paid, approval=True), *({"impl": payer(paid), "id": name} for name in ("gone", "new"))
    scripts = ["await gone(1)\nawait pay(2)\nawait new(3)"]
    paused = await coder(scripts, [pay, gone], session=store).run_detailed("go", session_id="s")
    result = await coder(scripts, [pay, new], session=store).resume(
        session_id="s", decisions={paused.calls[0].id: True}
    )
    assert paid == [1, 2] and "name 'new' is not defined" in result


async def test_cancelling_the_run_kills_the_worker():
    def workers():
        lists = Path("/proc/self/task").glob("*/children")
        return {pid for children in lists for pid in children.read_text().split()}

    before = workers()
    with anyio.CancelScope() as scope:

        async def soon():
            scope.deadline = anyio.current_time() + 0.1

        await told(["soon()\nwhile True: pass"], [soon], limits={"max_seconds": 600})
    assert scope.cancelled_caught
    with anyio.fail_after(5):
        while workers() - before:
            await anyio.sleep(0.01)


@pytest.mark.parametrize("amounts", [[], [1, 5]])
async def test_a_finished_call_keeps_its_result_and_starts_nothing_new(amounts):
    paid, plans = [], iter([[1], amounts])

    async def steps(context):
        for amount in (plan := next(plans)):
            yield ToolCall("pay", {"amount": amount})
        yield Final(plan)

    async def own(context):
        result = yield context.answer_with(ToolCall("plan"), steps)
        yield ToolCall("gated", {"amount": 9})
        yield Final(result["result"])

    tools = [payer(paid), {"impl": payer(paid, approval=True), "id": "gated"}]
    result, _ = await finish(Agent(llm="mock", pattern=own, tools=tools))
    assert result == [1] and paid == [1, 9]


async def test_an_unfinished_call_that_stops_short_in_a_replay_can_be_resumed_again():
    paid, fails = [], iter([False, True, False])

    async def steps(context):
        if next(fails):
            raise ToolError("Out of time.")
        yield ToolCall("pay", {"amount": 1})
        yield Final("paid")

    async def own(context):
        yield Final((yield context.answer_with(ToolCall("plan"), steps))["result"])

    agent = Agent(llm="mock", pattern=own, tools=[payer(paid, approval=True)])
    decisions = {(await agent.run_detailed("go", session_id="s")).calls[0].id: True}
    with pytest.raises(ReplayError):
        await agent.resume(session_id="s", decisions=decisions)
    assert (await agent.resume(session_id="s", decisions=decisions)) == "paid" and paid == [1]


class Hide:
    def __init__(self, *names):
        self.names = names

    async def before_model(self, request):
        request.tools = [each for each in request.tools if each.name not in self.names]


@pytest.mark.parametrize(
    "script", ["await pay(1)", "pay(1)", "import asyncio\nawait asyncio.gather(pay(1), pay(2))", "await keep(1)"]
)
async def test_a_tool_that_a_hook_hides_is_neither_shown_nor_run(script):
    paid, requests, hook = [], [], Hide()

    async def hide():
        hook.names = ["pay"]

    _, text = await told(["keep = pay\nawait hide()", script], [payer(paid), hide], requests, hooks=[hook])
    assert 'Unknown tool "pay"' in text and not paid
    assert ["def pay(" in spec.description for request in requests for spec in request.tools] == [True, False, False]


@pytest.mark.parametrize(("before", "after", "expected"), [(["pay"], [], [1]), ([], ["pay"], [1, 2])])
async def test_a_resume_goes_by_what_the_hook_left_in_the_request(before, after, expected):
    paid, hook = [], Hide(*before)
    tools = [payer(paid), {"impl": payer(paid, approval=True), "id": "gated"}]
    agent = coder(["await gated(1)\nawait pay(2)"], tools, hooks=[hook])
    [call] = (await agent.run_detailed("go", session_id="s")).calls
    hook.names = after
    await agent.resume(session_id="s", decisions={call.id: True})
    assert paid == expected


async def test_a_tool_that_is_not_enabled_is_neither_shown_nor_run():
    paid, requests = [], []
    [text] = await told(["await pay(1)"], [payer(paid, enabled=lambda context: False)], requests)
    assert "pay" in text and not paid and "def pay(" not in requests[0].tools[0].description


async def test_a_hook_rewrites_what_the_model_reads_of_a_function():
    class Reword:
        async def before_model(self, request):
            request.tools[0].description = "Settle it."
            del request.tools[0].parameters["properties"]["amount"]

    await told([], [payer([])], requests := [], hooks=[Reword()])
    assert 'async def pay(*, memo: str = \'\'):\n    """Settle it.' in requests[0].tools[0].description


async def test_a_call_runs_with_the_arguments_that_its_approver_gave():
    paid = []
    agent = coder(["[await pay(n) for n in (100, 200)]"], [payer(paid, approval=True)])
    result, _ = await finish(agent, lambda call: {"approved": True, "params": {"amount": call.params["amount"] / 10}})
    assert paid == [10, 20] and result.splitlines()[-1] == "[10.0, 20.0]"
    assert result.count("The approver changed") == 2


async def test_a_script_goes_on_with_a_result_that_the_user_supplied():
    paid = []
    agent = coder(["await pay(1)\nawait pay(int(await ask_user('How much?')))"], [payer(paid), "ask_user"])
    result, pauses = await finish(agent, lambda call: {"result": "7"})
    assert paid == [1, 7] and result == "7.0" and len(pauses) == 1


async def test_a_transfer_takes_effect_once_its_script_has_ended():
    paid = []
    billing = Agent(llm=lambda request: "Billing here.", name="billing")
    scripts = ["await transfer_to_billing()\nawait pay(1)"]
    agent = coder(scripts, [payer(paid, approval=True)], handoffs=[billing])
    result, pauses = await finish(agent)
    assert result == "Billing here." and paid == [1] and len(pauses) == 1


@pytest.mark.real
def test_it_keeps_the_laws_of_patterns_while_it_calls_tools():
    reached = set()
    results = {name: lambda name=name, **_: reached.add(name) or "ok" for name in ("send", "lookup")}
    check_pattern("code_act", results=results, max_examples=5, seed=0)
    assert reached == {"send", "lookup"}


PAYEES = ["Acme", "Birch", "Cobalt", "Dune"]
KILLER = """
import os, runpy, signal, sys
from openagents.builtins.patterns.code_act.script import Script
answers, left = Script.answers, int(sys.argv.pop(1))
def answer_or_die(self, results):
    global left
    if (left := left - 1) < 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return answers(self, results)
Script.answers = answer_or_die
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""
# This one dies in the tool, after its payment and before its result is recorded.
MID_CALL = """
import os, runpy, signal, sys
payee = sys.argv.pop(1)
def watch(frame, event, value):
    if event == "return" and frame.f_code.co_name == "pay" and frame.f_locals.get("payee") == payee:
        os.kill(os.getpid(), signal.SIGKILL)
sys.setprofile(watch)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def example(folder, *prefix):
    env = os.environ | {"PYTHONPATH": str(EXAMPLE.parents[2])}
    done = subprocess.run([sys.executable, *prefix, EXAMPLE], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode in (0, -signal.SIGKILL), done.stderr
    return done


def ledger(folder):
    return [line.split()[0] for line in (folder / "ledger.txt").read_text().splitlines()]


@pytest.mark.real
def test_the_example_pauses_and_another_process_finishes_it(tmp_path):
    assert "awaits approval" in example(tmp_path).stdout and ledger(tmp_path) == PAYEES[:2]
    assert "Paid 4 invoices" in example(tmp_path).stdout and ledger(tmp_path) == PAYEES


@pytest.mark.real
@pytest.mark.parametrize("calls", range(5))
def test_a_script_that_is_killed_after_any_call_pays_each_once(tmp_path, calls):
    codes = [example(tmp_path, "-c", KILLER, str(calls)).returncode]
    if not codes[0]:
        codes.append(example(tmp_path, "-c", KILLER, str(calls)).returncode)
    assert codes[-1] == -signal.SIGKILL
    assert any("Paid 4 invoices" in example(tmp_path).stdout for _ in range(2))
    assert ledger(tmp_path) == PAYEES


@pytest.mark.real
@pytest.mark.parametrize("payee", PAYEES)
def test_a_script_that_is_killed_inside_any_payment_does_not_repeat_it(tmp_path, payee):
    assert any(example(tmp_path, "-c", MID_CALL, payee).returncode for _ in range(2))
    assert "its outcome is unknown" in example(tmp_path).stdout
    assert ledger(tmp_path) == PAYEES[: PAYEES.index(payee) + 1]
