"""A file with steering, a recovery and a rewind still opens, and its runs go on."""

import shutil
from pathlib import Path

import pytest

from openagents.testing import call, replay, scripted
from tests.runs.parts import Gate
from tests.runs.stored import build

pytestmark = pytest.mark.anyio


async def test_format_2(tmp_path):
    path = shutil.copy(Path(__file__).parents[1] / "fixtures" / "steered-v2.db", tmp_path)
    async with build(path, llm := scripted("Done.", call("pay"), "Three."), Gate()) as agent:
        assert {"steer", "recovery"} <= {record.kind for record in await agent.runtime.records("steered")}
        [run] = await agent.runtime.recover()
        result = await run.result()
        assert [message.text for message in result.messages] == ["go", "", "worked", "Use euros.", "Done."]
        assert replay(result, agent).output == "Done." and "worked" in result._repr_html_()

        assert await agent.run("two", session_id="rewound", run_id="two") == "Two."
        await agent.run("three", session_id="rewound")
        *_, asked, _, paid = llm.requests[-1].messages
        assert "already happened" in asked.text and paid.text == "2"
        assert [turn.output for turn in await agent.runtime.transcript("rewound")] == ["One.", "Three."]
