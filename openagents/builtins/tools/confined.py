"""Runs a job of `jobs.py` in a child process.

A regular expression, a query or a hostile page can keep one C call busy for hours or take all the memory.
A thread cannot be stopped there; a process is killed when its tool times out.
"""

import json
import sys
from pathlib import Path
from typing import Any

import anyio
from anyio.lowlevel import RunVar

from openagents import ToolError

MAX_CHILDREN = 8
_children = RunVar[anyio.Semaphore]("confined_children")


async def confined(job: str, **arguments: Any) -> Any:
    if _children.get(None) is None:
        _children.set(anyio.Semaphore(MAX_CHILDREN))
    # As a script it starts without importing this package, and -P keeps its neighbours off the import path.
    command = [sys.executable, "-P", str(Path(__file__).with_name("jobs.py")), job]
    async with _children.get():
        child = await anyio.run_process(command, input=json.dumps(arguments).encode(), check=False)
    if child.returncode:
        last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ToolError(f"The work stopped with exit code {child.returncode}. {last_words:.300}")
    answer = json.loads(child.stdout)
    if "error" in answer:
        raise ToolError(answer["error"])
    return answer["result"]
