"""Runs a job of `jobs.py` in a child process.

A regular expression, a query or a hostile page can keep one C call busy for hours or take all the memory.
A thread cannot be stopped there; a process is killed when its tool times out.
"""

import json
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

import anyio
from anyio.lowlevel import RunVar

from openagents import ToolError

MAX_CHILDREN = 8
"""Child processes at once for regular expressions, SQL, JMESPath and HTML, and as many for documents."""
_children = RunVar[anyio.Semaphore]("confined_children")
_blocking_children = threading.Semaphore(MAX_CHILDREN)


async def confined(job: str, **arguments: Any) -> Any:
    if _children.get(None) is None:
        _children.set(anyio.Semaphore(MAX_CHILDREN))
    async with _children.get():
        child = await anyio.run_process(_command(job), input=json.dumps(arguments).encode(), check=False)
    return _result(child)


def confined_blocking(job: str, seconds: float, **arguments: Any) -> Any:
    """For a tool that runs in a thread. Nothing cancels it there, so it has a time limit of its own."""
    try:
        with _blocking_children:
            given = json.dumps(arguments).encode()
            return _result(subprocess.run(_command(job), input=given, capture_output=True, timeout=seconds))
    except subprocess.TimeoutExpired:
        raise ToolError(f"The work took too long: the limit is {seconds} seconds.") from None


def _command(job: str) -> list[str]:
    # As a script it starts without importing this package, and -P keeps its neighbours off the import path.
    return [sys.executable, "-P", str(Path(__file__).with_name("jobs.py")), job]


def _result(child: "subprocess.CompletedProcess[bytes]") -> Any:
    if child.returncode:
        last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ToolError(f"The work stopped with exit code {child.returncode}. {last_words:.300}")
    answer = json.loads(child.stdout)
    if "error" in answer:
        raise ToolError(answer["error"])
    return answer["result"]
