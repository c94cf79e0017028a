"""Another thread may parse Python while a tool does, as it will when it formats a traceback."""

import ast
import gc
import sys

import pytest

from openagents import Agent

pytestmark = pytest.mark.anyio


async def test_a_parse_that_another_interrupts_gives_its_result():
    def interrupt(phase, info):
        caller = sys._getframe().f_back
        if caller and caller.f_code is ast.parse.__code__ and caller.f_locals["source"] == expression and not parsed:
            parsed.append(ast.parse("1"))

    expression, parsed = "+".join(["(1+1+1+1+1+1+1+1)"] * 40), []
    agent = Agent(llm="mock", tools=["calc"])
    thresholds = gc.get_threshold()
    gc.callbacks.append(interrupt)
    gc.set_threshold(100)
    try:
        assert await agent.run(f"/tool calc {expression}") == "320"
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(interrupt)
