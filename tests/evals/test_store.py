import json
import os
import signal
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import anyio
import pytest

from openagents import Agent, Final, Message, ProviderError, toolset
from openagents.evals import evaluate
from tests.evals.helpers import Model, answering, cases_of, exact

SOURCE = """
from openagents import Final
PROMPT, calls, log, STOCK = "p", 0, [], {"tea": [7]}
def helper(): return "h" * STOCK["tea"][0]
def look(word: str, seen=[]):
    global calls
    calls += 1
    log.append(word)
    seen.append(word)
    return helper()
def before_tool(call): return print(end="")
async def decide(context):
    await context.call_tool("look", {"word": PROMPT})
    return Final((await context.ask()).text)
class Shop:
    def __init__(self): self.sold = 0
    def sell(self):
        self.sold += 1
inner = Agent(id="inner", llm="mock", instructions="sub")
agent = Agent(
    llm={"provider": llm, "temperature": 0, "api_key": "k1"}, instructions="Be brief.", pattern=decide,
    tools=[look, toolset(Shop()), inner], hooks=[before_tool],
)
"""
CHANGES = [
    ("Be brief.", "Be long."),
    ('"temperature": 0', '"temperature": 1'),
    ('"p"', '"q"'),
    ('"h"', '"i"'),
    ("word: str", "word: object"),
    ('print(end="")', "None"),
    (").text", ").text.strip()"),
    ("+= 1\ninner", "+= 2\ninner"),
    ('"sub"', '"other"'),
    ("[7]", "[8]"),
]


@pytest.mark.real
@pytest.mark.anyio
async def test_a_variant_starts_afresh_only_when_it_has_changed(tmp_path):
    llm = Model()

    def build(source):
        exec(source, names := {"Agent": Agent, "toolset": toolset, "llm": llm, "__name__": "cell"})
        return names["agent"]

    async def is_asked(agent):
        llm.requests.clear()
        assert (await evaluate(agent, cases_of("a"), store=tmp_path / "e.db")).rows[0]["passed"]
        return bool(llm.requests)

    assert await is_asked(agent := build(SOURCE)) and not await is_asked(agent)
    assert not await is_asked(build("# moved\n" + SOURCE.replace("k1", "k2")))
    assert [change for change in CHANGES if not await is_asked(build(SOURCE.replace(*change)))] == []


@pytest.mark.anyio
async def test_a_prompt_that_is_edited_in_its_dict_gives_new_rows(tmp_path):
    prompts, llm = {"system": "one"}, Model()
    agent = Agent(llm=llm, instructions=lambda context: prompts["system"])
    for prompts["system"] in ("one", "two", "two"):
        await evaluate(agent, cases_of("a"), store=tmp_path / "e.db")
    assert [request.messages[0].text for request in llm.requests] == ["one", "two"]


def reading_agent(place, read, llm, paid):
    """An agent that pays, and then asks with what `read` gives in that place."""

    def pay() -> str:
        paid.append(1)
        return "paid"

    async def decide(context):
        await context.ask()
        await context.call_tool("pay")
        if place == "messages":
            context.messages.append(Message("user", read()))
        if place.startswith("sub-agent"):
            await context.call_tool("inner", {"task": "go"})
        if place == "tool":
            await context.call_tool("consult")
        async with anyio.create_task_group() as tasks:
            if place == "fork":
                tasks.start_soon(context.ask, "other")
                tasks.start_soon(context.ask, [Message("user", read())])
        return Final((await context.ask(read() if place == "ask" else None)).text)

    def before_model(request):
        if place == "hook" and len(request.messages) > 1:
            request.messages.append(Message("user", read()))

    async def consult(context):
        await context.ask("first")
        return (await context.ask(read())).text

    class Memory:
        async def inject(self, context):
            if place == "memory":
                await context.ask(read())

    def own_hook(request):
        request.messages.append(Message("user", read()))

    if place == "sub-agent's hook":
        inner = Agent(id="inner", llm=llm, hooks=[SimpleNamespace(before_model=own_hook)])
    else:
        inner = Agent(id="inner", llm=llm, instructions=lambda context: read())
    tools = [pay, inner, {"impl": consult, "read_only": True}]
    instructions = (lambda context: read()) if place == "instructions" else ""
    return Agent(
        llm=llm, instructions=instructions, pattern=decide, tools=tools, hooks=[before_model], memory=[Memory()]
    )


@pytest.mark.real
@pytest.mark.anyio
@pytest.mark.parametrize(
    "place", ["instructions", "ask", "messages", "hook", "sub-agent", "sub-agent's hook", "fork", "tool", "memory"]
)
async def test_rows_are_reused_only_while_their_requests_are_the_same(tmp_path, place):
    prompt, llm, paid, events = tmp_path / "prompt.txt", Model(), [], []
    agent = reading_agent(place, lambda: prompt.read_text(), llm, paid)
    agent.events.subscribe("run.started", events.append)
    reused = []
    for text in ("one", "one", "two", "two", "one"):
        prompt.write_text(text)
        llm.requests.clear()
        report = await evaluate(agent, [{"input": ["a", "b"]}], store=tmp_path / "e.db")
        assert report.rows[0]["passed"] and bool(llm.requests) != report.reused["assistant"]
        reused.append(report.reused["assistant"])
    await agent.aclose()
    assert reused == [0, 1, 0, 1, 1] and len(paid) == 4
    assert not any(event.data["resumed"] for event in events)


@pytest.mark.anyio
async def test_a_row_with_an_ask_that_cannot_be_made_again_is_not_reused(tmp_path, monkeypatch):
    async def consult(context):
        return (await context.ask([Message("user", context.deps["prompt"])])).text

    def prepare(job):
        job.deps = {"prompt": os.environ["PROMPT"]}

    for text in ("old", "new"):
        monkeypatch.setenv("PROMPT", text)
        agent = Agent(llm="mock", tools=[consult], prepare=prepare)
        report = await evaluate(agent, [{"input": "/tool consult"}], store=tmp_path / "e.db")
        assert text in report.rows[0]["output"]


@pytest.mark.anyio
async def test_a_row_is_compared_in_one_pass(tmp_path, capsys):
    async def decide(context):
        print(end="pass ")
        for number in range(5):
            await context.ask(str(number))
        return Final("done")

    for _ in range(2):
        report = await evaluate(Agent(llm="mock", pattern=decide), cases_of("a"), store=tmp_path / "e.db")
    assert report.reused["assistant"] == 1 and capsys.readouterr().out == "pass pass "


@pytest.mark.real
@pytest.mark.anyio
@pytest.mark.parametrize("compaction", ["clear", "summarize"])
async def test_a_row_that_was_made_to_fit_is_reused(tmp_path, compaction):
    llm = {"provider": (model := Model(lambda text: "fine")), "context_window": 2000}
    agent = Agent(llm=llm, runtime={"compaction": compaction})
    cases = [{"input": [f"{number} " + "word " * 300 for number in range(10)]}]
    reused = [(await evaluate(agent, cases, store=tmp_path / "e.db")).reused["assistant"] for _ in range(2)]
    assert reused == [0, 1] and len(model.requests[-1].messages) < 19


@pytest.mark.real
@pytest.mark.anyio
async def test_an_edit_of_a_long_list_gives_new_rows_and_a_count_in_it_does_not(tmp_path):
    rows = [{"price": number, "hits": 0} for number in range(2000)]

    def look() -> int:
        rows[7]["hits"] += 1
        return rows[7]["price"]

    agent, outcomes = Agent(llm="mock", tools=[look]), []
    for price in (1, 1, 2):
        rows[7]["price"] = price
        report = await evaluate(agent, [{"input": "/tool look"}], store=tmp_path / "e.db")
        outcomes.append((report.rows[0]["output"], report.reused["assistant"]))
    assert outcomes == [("1", 0), ("1", 1), ("2", 0)]


@pytest.mark.real
@pytest.mark.anyio
async def test_a_simulated_user_with_a_new_prompt_talks_afresh(tmp_path, monkeypatch):
    user = Agent(llm=lambda request: request.messages[0].text, instructions=lambda context: os.environ["PROMPT"])
    agent, cases = answering(), [{"input": "a", "user": user, "max_turns": 2}]
    for text, reused in (("one", 0), ("two", 0), ("two", 1)):
        monkeypatch.setenv("PROMPT", text)
        report = await evaluate(agent, cases, store=tmp_path / "e.db")
        assert report.rows[0]["output"] == text.upper() and report.reused["assistant"] == reused


@pytest.mark.anyio
async def test_a_failed_row_is_run_again_once_its_prompt_is_mended(tmp_path, monkeypatch):
    def model(request):
        if request.messages[0].text == "bad":
            raise ProviderError("no", status=400)
        return "fine"

    agent, passed = Agent(llm=model, instructions=lambda context: os.environ["PROMPT"]), []
    for text in ("bad", "good"):
        monkeypatch.setenv("PROMPT", text)
        passed.append((await evaluate(agent, cases_of("a"), store=tmp_path / "e.db")).rows[0]["passed"])
    assert passed == [False, True]


@pytest.mark.anyio
async def test_new_checks_cases_and_repeats_ask_only_for_what_is_new(tmp_path):
    agent, store = Agent(llm=(llm := Model())), tmp_path / "e.db"
    first = await evaluate(agent, [{"input": "a", "expected": "A"}], [exact], store=store)
    cases = [{"input": "b", "expected": "B"}, {"input": "a", "expected": "other"}]
    second = await evaluate(agent, cases, [exact], repeats=2, store=store)
    assert [row["passed"] for row in second.rows] == [True, True, False, False] and len(llm.requests) == 4
    assert [(row["output"], row["error"]) for row in second.rows[2:]] == [("A", None)] * 2
    assert [first.rows[0][name] for name in ("usage", "seconds")] == [second.rows[2][x] for x in ("usage", "seconds")]


@pytest.mark.anyio
async def test_a_failure_stands_and_an_outage_is_tried_again(tmp_path):
    errors = {"bad": ProviderError("no", status=400), "down": ProviderError("later", status=503, retryable=True)}

    def answer(text):
        if text in errors:
            raise errors[text]
        return text

    agent = Agent(llm={"provider": Model(answer), "max_retries": 0})
    first = await evaluate(agent, cases_of("bad", "down"), store=tmp_path / "e.db")
    errors.clear()
    second = await evaluate(agent, cases_of("bad", "down"), store=tmp_path / "e.db")
    assert [row["passed"] for row in first.rows + second.rows] == [False, False, False, True]
    assert second.rows[0] == first.rows[0]


@pytest.mark.anyio
async def test_a_cancelled_row_goes_on_without_repeating_its_call(tmp_path):
    scope, done = anyio.CancelScope(), []

    async def pay() -> str:
        done.append(1)
        return "paid"

    async def before_model(request):
        if done and not scope.cancel_called:
            scope.cancel()
            await anyio.sleep_forever()

    agent = Agent(llm="mock", tools=[pay], hooks=[before_model])
    with scope:
        await evaluate(agent, [{"input": "/tool pay"}], store=tmp_path / "e.db")
    [row] = (await evaluate(agent, [{"input": "/tool pay"}], store=tmp_path / "e.db")).rows
    assert scope.cancelled_caught and row["output"] == "paid" and done == [1]


@pytest.mark.anyio
async def test_without_a_store_nothing_is_remembered():
    agent = answering(lambda text, answers=iter("xy"): next(answers))  # noqa: B008
    assert [(await evaluate(agent, cases_of("a"))).rows[0]["output"] for _ in range(2)] == ["x", "y"]


EXPERIMENT = """
import gc, json, os, signal, sys, tracemalloc
import anyio
from openagents import Agent, Reply
from openagents.evals import evaluate

asked, sizes = 0, []

async def model(request):
    global asked
    asked += 1
    print(request.messages[-1].text, file=sys.stderr, flush=True)
    if asked == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
    if asked == 20 and sys.argv[2] == "0":
        tracemalloc.start()
    if asked in (60, 480):
        gc.collect()  # the 16 cases in flight count too, so the two counts are far apart
        sizes.append(tracemalloc.get_traced_memory()[0])
    if asked == 480:
        tracemalloc.stop()
    return Reply("ok", reasoning=os.urandom(10_000 if asked < 480 else 0).hex())

async def main():
    cases = [{"input": str(number)} for number in range(1000 if sys.argv[3] else 500)]
    report = await evaluate(Agent(llm=model), cases, concurrency=16, store=sys.argv[3] or None)
    print(json.dumps([sum(row["passed"] for row in report.rows), (sizes[1] - sizes[0]) / 420]))

anyio.run(main, backend=sys.argv[1])
"""


@pytest.mark.real
def test_a_killed_experiment_asks_again_only_for_what_was_in_flight(tmp_path):
    def run(*args):
        return subprocess.run([sys.executable, "-c", EXPERIMENT, *map(str, args)], capture_output=True, text=True)

    killed, resumed = run("asyncio", 500, tmp_path / "e.db"), run("trio", 0, tmp_path / "e.db")
    assert killed.returncode == -signal.SIGKILL and resumed.returncode == 0, resumed.stderr[-2000:]
    asked = Counter((killed.stderr + resumed.stderr).split())
    assert len(asked) == 1000 and 1 <= asked.total() - 1000 <= 16
    for finished, cases in ((resumed, 1000), (run("asyncio", 0, ""), 500)):
        passed, bytes_a_row = json.loads(finished.stdout)
        print(asked.total() - 1000, "asked again;", bytes_a_row, "bytes a row")
        assert passed == cases and bytes_a_row < 4000  # a row's journal has 40,000
