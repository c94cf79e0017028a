"""One contestant on one workload, in a process of its own: `client MODULE[:OPTION] WORKLOAD URL`."""

import asyncio
import json
import re
import sys
import time
from importlib import import_module
from pathlib import Path

from tests.benchmarks import task


async def measure(module, option, name, url, gather):
    run, stream = import_module(f"tests.benchmarks.contestants.{module}").build(url, option)
    workload = task.WORKLOADS[name]

    async def once(name=name):
        output = await (stream if name == "stream" else run)(name)
        assert output == task.answer(name), output

    if name == "start":
        await once()
        return {"cpu": time.process_time()}
    await once("stream" if name == "stream" else "short")  # imports and schemas are paid for once
    task.calls.clear()
    started = time.process_time()
    for _ in range(workload.runs // workload.together):
        await (once() if workload.together == 1 else gather(once, workload.together))
    spent = time.process_time() - started
    assert len(task.calls) == workload.runs * workload.tool_calls
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    return {"cpu": spent * 1000 / (workload.runs * (workload.tool_calls + 1)), "peak_mb": peak}


async def asyncio_gather(function, count):
    await asyncio.gather(*[function() for _ in range(count)])


async def trio_gather(function, count):
    async with import_module("trio").open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(function)


if __name__ == "__main__":
    module, _, option = sys.argv[1].partition(":")
    if option == "trio":
        print(json.dumps(import_module("trio").run(measure, module, option, *sys.argv[2:], trio_gather)))
    else:
        print(json.dumps(asyncio.run(measure(module, option, *sys.argv[2:], asyncio_gather))))
