"""How time, memory and storage grow with a session and with a run, with the default memory, over HTTP.

uv run python -m tests.benchmarks.growth [PROBE ...]
"""

import asyncio
import multiprocessing
import random
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import mean

from openagents import Agent, Attachment, Context, Final, Reply, ToolCall
from tests.benchmarks import bill_server
from tests.benchmarks.bill_server import INSTRUCTIONS, Workload, answer, question

RESULT_CHARS = 2000
STEPS = 500, 2000
UNLIMITED = {"max_steps": 10_000, "max_model_calls": 10_000}


async def read_page(number: int) -> str:
    """Read a page of the book."""
    return bill_server.page(number, RESULT_CHARS)


def agent_on(url, store, folder):
    session = {"type": "sqlite", "config": {"path": f"{folder}/sessions.db"}} if store == "SQLite" else None
    llm = {"provider": "openai_compatible", "model": "bench", "api_base": url}
    return Agent(llm=llm, instructions=INSTRUCTIONS, tools=[read_page], session=session, runtime=UNLIMITED)


def image(number):
    return Attachment.from_bytes(b"\x89PNG\r\n\x1a\n" + random.Random(number).randbytes(10**6), "image/png")


async def times_of_turns(agent, count):
    spent = []
    for turn in range(count):
        started = time.process_time()
        assert await agent.run(question(turn), session_id="s") == answer(turn)
        spent.append((time.process_time() - started) * 1000)
    return spent


async def full_window(agent):
    """Means of 200 turns, since a turn's cost rises and falls between compactions."""
    spent = await times_of_turns(agent, 2100)
    return f"CPU for a turn at turns 200 and 2,000: {mean(spent[100:300]):.1f} and {mean(spent[1900:]):.1f} ms"


async def roomy_window(agent):
    spent = await times_of_turns(agent, 220)
    return f"CPU for turn 200 of a session that fits the window: {mean(spent[180:]):.1f} ms"


async def image_peaks(agent):
    peaks = []
    for turn in range(150):
        assert await agent.run(question(turn), attachments=[image(turn)], session_id="s") == answer(turn)
        peaks.append(int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024)
    return f"peak memory after 50 and 150 turns with a 1 MB image each: {peaks[49]:.0f} and {peaks[149]:.0f} MB"


async def image_bytes(agent):
    result = await agent.run_detailed(question(0), attachments=[image(0)], session_id="s")
    return f"stored for a 1 MB image: {sum(len(record.data) for record in result.records) / 10**6:.2f} MB"


async def time_of_run(agent):
    started = time.process_time()
    await agent.run(question(0), session_id="s")
    return time.process_time() - started


async def own_react(context):
    while (reply := await context.ask()).tool_calls:
        yield reply.tool_calls
    yield Final(reply.text)


async def editing_react(context):
    while (reply := await context.ask()).tool_calls:
        context.messages[-2].text = "[read]"
        yield reply.tool_calls
    yield Final(reply.text)


class OwnMemory:
    async def inject(self, context):
        context.memory_view["history"] = context.history


class ContextHook:
    async def before_tool(self, call, context):
        pass


class RequestHook:
    async def before_model(self, request):
        pass


class EditingHook:
    async def before_model(self, request):
        request.messages[-1].text += " Be brief."


async def read_with_context(number: int, context: Context) -> str:
    """Read a page of the book."""
    assert context.messages
    return await read_page(number)


OWN_PLUGINS = {
    "a pattern": {"pattern": own_react},
    "a memory": {"memory": OwnMemory()},
    "a hook that takes context": {"hooks": [ContextHook()]},
    "a hook that takes request": {"hooks": [RequestHook()]},
    "a tool that reads messages": {"reader": read_with_context},
    "a hook that edits each request": {"hooks": [EditingHook()]},
    "a pattern that edits a message at each step": {"pattern": editing_react},
}


async def time_of_scripted_run(steps, reader=read_page, **options):
    """Live and in a resume, with a model that costs nothing."""
    replies = iter([*(ToolCall(reader.__name__, {"number": number}) for number in range(steps)), ToolCall("pay")])

    async def model(request):
        call = next(replies, None)
        return Reply(tool_calls=[call]) if call else Reply("Done.")

    async def pay() -> None:
        """Pay."""

    tools = [reader, {"impl": pay, "approval": True}]
    async with Agent(llm=model, tools=tools, runtime=UNLIMITED, **options) as agent:
        started = time.process_time()
        paused = await agent.run_detailed(question(0), session_id="s")
        live = time.process_time() - started
        await agent.resume("s", decisions={paused.calls[0].id: True})
        return live, time.process_time() - started - live


def client(probe, url, store):
    async def main(folder):
        async with agent_on(url, store, folder) as agent:
            return await probe(agent)

    with tempfile.TemporaryDirectory() as folder:
        return asyncio.run(main(folder))


def measure(probe, store, calls_per_turn):
    """The client has a new process, so that neither the server nor an earlier probe is counted."""
    model = bill_server.Model(Workload(turns=0, calls_per_turn=calls_per_turn, result_chars=RESULT_CHARS))
    if probe is roomy_window:
        model.window = 10**6
    with bill_server.serving(model) as url, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(client, probe, url, store).result()


def in_each_store(probe, calls_per_turn):
    for store in ("SQLite", "in memory"):
        print(f"{store}, {measure(probe, store, calls_per_turn)}", flush=True)


def long_runs():
    asyncio.run(time_of_scripted_run(1))
    live, resumed = zip(*(asyncio.run(time_of_scripted_run(steps)) for steps in STEPS), strict=True)
    compacted = [measure(time_of_run, "in memory", steps) for steps in STEPS]
    for name, (short, long) in (("scripted", live), ("its resume", resumed), ("compacted", compacted)):
        print(f"CPU for 500 and 2,000 steps, {name}: {short:.2f} and {long:.2f} s, {long / short:.1f} times")


def own_plugins():
    asyncio.run(time_of_scripted_run(1))
    for name, options in OWN_PLUGINS.items():
        short, long = (asyncio.run(time_of_scripted_run(steps, **options))[0] for steps in STEPS)
        print(f"CPU for 500 and 2,000 steps, with {name}: {short:.2f} and {long:.2f} s, {long / short:.1f} times")


PROBES = {
    "full_window": lambda: in_each_store(full_window, 1),
    "roomy_window": lambda: in_each_store(roomy_window, 1),
    "image_peaks": lambda: in_each_store(image_peaks, 0),
    "image_bytes": lambda: in_each_store(image_bytes, 0),
    "long_runs": long_runs,
    "own_plugins": own_plugins,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or PROBES:
        PROBES[name]()
