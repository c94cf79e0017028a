"""Has an agent fix a failing test in a copy of `repo`. Name a new folder as the argument to keep the copy."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import anyio

from openagents import Runtime

HERE = Path(__file__).parent


async def fix(copy: Path) -> None:
    shutil.copytree(HERE / "repo", copy)
    # The sandbox shows the system's programs alone, and this Python may be installed elsewhere.
    os.environ.update(CODER_REPO=str(copy), CODER_PYTHON=sys.base_prefix)
    async with Runtime.from_config(HERE / "agent.json") as runtime:
        if runtime.config.agents[0].llm.provider == "script":
            print("The model is scripted; the tools and the sandbox are real. Set CODER_LLM for a real model.")
        async with runtime.stream("A test fails. Fix the code.") as run:
            async for event in run:
                if event.name == "tool.started":
                    print(">", event.data["tool"], event.data["params"])
                elif event.name in ("tool.completed", "tool.failed"):
                    show(event.data.get("result", event.data.get("error")))
        print(run.result.output)


def show(result: object) -> None:
    if isinstance(result, dict) and "exit_code" in result:
        result = result["stdout"] + result["stderr"]
    for line in str(result).splitlines():
        print("   ", repr(line.expandtabs(4))[1:-1])  # a program's output may hold terminal codes


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        anyio.run(fix, Path(sys.argv[1] if len(sys.argv) > 1 else f"{scratch}/repo").absolute())
