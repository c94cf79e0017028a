"""One contestant on one workload, in a process of its own: `client MODULE[:OPTION] WORKLOAD URL [SQLITE_FILE]`."""

import asyncio
import json
import os
import re
import sys
import time
from importlib import import_module
from pathlib import Path

from tests.benchmarks import task


def count_instructions(switch):
    if "UNDER_CALLGRIND" in os.environ:
        os.system(f"vgdb --pid={os.getpid()} instrumentation {switch} >/dev/null 2>&1")


async def measure(gather, module, option, name, url, database=None):
    contestant = import_module(f"tests.benchmarks.contestants.{module}")
    run, stream = contestant.build(url, option, database)
    workload, figures = task.WORKLOADS[name], {}

    async def once(name):
        output = await (stream if name == "stream" else run)(name)
        assert output == task.answer(name), output

    async def one_after_another():
        for _ in range(workload.runs // workload.together):
            await once(name)

    if name == "short":
        await once("start")
        figures["start"] = time.process_time()
    warm_up = "stream" if name == "stream" else "short"
    await once(warm_up)  # imports and schemas are paid for once
    task.calls.clear()
    count_instructions("on")
    started = time.process_time()
    await (one_after_another() if workload.together == 1 else gather(one_after_another, workload.together))
    figures[name] = (time.process_time() - started) * 1000 / (workload.runs * (workload.tool_calls + 1))
    count_instructions("off")
    assert len(task.calls) == workload.runs * workload.tool_calls
    if name == "short":
        figures["peak_mb"] = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    if database:
        connection = import_module("sqlite3").connect(database)
        [(sessions,)] = connection.execute(contestant.STORED_ANSWERS, [task.answer(name)])
        assert sessions == workload.runs + (task.answer(warm_up) == task.answer(name)), sessions
    print(json.dumps(figures), flush=True)
    os._exit(0)  # some contestants' threads would keep the process alive


async def asyncio_gather(function, count):
    await asyncio.gather(*[function() for _ in range(count)])


async def trio_gather(function, count):
    async with import_module("trio").open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(function)


if __name__ == "__main__":
    module, _, option = sys.argv[1].partition(":")
    if option == "trio":
        import_module("trio").run(measure, trio_gather, module, option, *sys.argv[2:])
    else:
        asyncio.run(measure(asyncio_gather, module, option, *sys.argv[2:]))
