"""What an editor knows of a user's code."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.real

USER_CODE = """
from dataclasses import dataclass
from typing import assert_type

from openagents import Agent, Runtime, tool


@dataclass
class Order:
    id: int


@tool
def bare(order_id: int) -> str:
    return ""


@tool(approval=True)
async def gated(amount: float) -> Order:
    return Order(1)


async def main(agent: Agent, runtime: Runtime) -> None:
    assert_type(bare(order_id=7), str)
    assert_type(await gated(1.5), Order)
    assert_type(await agent.run("hi", output_type=Order), Order)
    assert_type(await agent.run("hi", output_type=list[Order], session_id="s"), list[Order])
    assert_type(agent.run_sync("hi", output_type=int), int)
    assert_type((await agent.run_detailed("hi", output_type=Order)).output, Order)
    assert_type(await runtime.run(input_text="hi", output_type=Order), Order)
    bare("seven")  # wrong
    await gated()  # wrong
    (await agent.run("hi", output_type=Order)).total  # wrong
"""


@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_tools_keep_their_types_and_outputs_get_theirs(checker, tmp_path):
    if checker == "mypy":
        pytest.importorskip("mypy")
        command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", f"--cache-dir={tmp_path}"]
    else:
        command = [shutil.which("pyright") or pytest.skip("pyright is not on PATH"), "--pythonpath", sys.executable]
    (path := tmp_path / "user.py").write_text(USER_CODE)
    report = subprocess.run([*command, path], cwd=Path(__file__).parents[2], capture_output=True, text=True).stdout
    flagged = {int(line.partition("user.py:")[2].split(":")[0]) for line in report.splitlines() if " error: " in line}
    assert flagged == {n for n, line in enumerate(USER_CODE.splitlines(), 1) if line.endswith("# wrong")}, report
