"""How much a script may hand to the host, and take from it."""

import subprocess
import sys
from pathlib import Path

import pytest

from openagents import tool
from tests.batteries.test_code_act import coder, finish, payer, told

pytestmark = [pytest.mark.anyio, pytest.mark.real]

CAPPED = """
import resource, sys
import anyio
from tests.batteries.test_code_act import payer, told

resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
anyio.run(told, ["1"])
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
paid = []
for script, words in zip(sys.argv[1::2], sys.argv[2::2]):
    first, second = anyio.run(told, [script, "1 + 1"], [payer(paid)])
    assert words in first and len(first) < 30_000 and second == "2" and not paid, (script, first[:300])
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // (2**20 if sys.platform == "darwin" else 2**10))
"""
HUGE = {
    "import asyncio\ns = 'a' * 4_000_000\nawait asyncio.gather(*[pay(1, s) for _ in range(100)])": "max_arguments_mb",
    "s = 'a' * 11_000_000\nwhile True:\n  try: await pay(1, s)\n  except TypeError: pass": "max_arguments_mb",
    "[10**4000] * 5000": "not shown",
    "await pay([10**4000] * 5000)": "10000000 characters",
    "print(1)\n10**5000": "4300 digits",
    "[ValueError('a' * 1_000_000)] * 20": "not shown",
    "from collections import deque\nx = ['a' * 100_000]\nfor _ in range(20): x = deque([x, x])\n[x] * 200": "not shown",
    "x = []\nfor _ in range(150): x = [x]\nx": "100 levels",
    "raise ValueError('a' * 4_000_000)": "[Cut to fit: characters 9900 to ",
    "for _ in range(10): print('a' * 4_000_000)": "more characters were printed",
}


def test_huge_values_are_refused_in_little_memory():
    command = [sys.executable, "-c", CAPPED, *(word for case in HUGE.items() for word in case)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) < 250


async def test_each_script_has_its_own_total_and_a_replay_stops_at_the_same_call():
    paid = []
    scripts = ["for n in range(5): await pay(n, 'a' * 400_000)", "await pay(9, 'a' * 400_000)"]
    result, _ = await finish(coder(scripts, [payer(paid, approval=True)], limits={"max_arguments_mb": 1}))
    assert "1 MB of arguments" in result and "effects stand: 2" in result and result.endswith("9.0")
    assert paid == [0, 1, 9]


async def test_results_have_a_total():
    pages = []

    @tool(read_only=True)
    async def page(number: int):
        """Read it."""
        pages.append(number)
        return {"lines": ["a" * 400_000]}

    scripts = ["for n in range(9): await page(n)", "len((await page(9))['lines'][0])"]
    first, second = await told(scripts, [page], limits={"max_results_mb": 1})
    assert "1 MB of results in all (max_results_mb)" in first and second == "400000"
    assert pages == [0, 1, 2, 9]


async def test_a_gathered_batch_stores_no_more_than_the_total_and_one_result():
    @tool(read_only=True)
    async def page(number: int):
        """Read it."""
        return "a" * 400_000

    script = "import asyncio\nawait asyncio.gather(*[page(n) for n in range(50)], pay(7))"
    agent = coder([script], [page, payer(paid := [], approval=True)], limits={"max_results_mb": 1})
    [pending] = (await agent.run_detailed("go", session_id="s")).calls
    result = await agent.resume("s", {pending.id: True})
    assert "1 MB of results in all (max_results_mb)" in str(result) and "effects stand: 51" in str(result)
    assert sum(len(record.data) for record in await agent.runtime.records("s")) < 1_400_000 and paid == [7]
