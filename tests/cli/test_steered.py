"""What observers show of a run that was steered, recovered and rewound."""

import json

import anyio
import pytest

from openagents import Runtime
from openagents.display import trace_page


@pytest.mark.real
@pytest.mark.anyio
async def test_steering_recovery_and_a_rewind_are_shown(tmp_path, capsys):
    entered, gate = [anyio.Event(), anyio.Event()], anyio.Event()

    async def wait() -> str:
        next(each for each in entered if not each.is_set()).set()
        await gate.wait()
        return "waited"

    config = {
        "llm": "mock",
        "tools": [{"impl": wait, "idempotent": True}],
        "session": {"type": "sqlite", "config": {"path": tmp_path / "db"}},
        "subscribers": ["console", {"type": "audit_log", "config": {"path": tmp_path / "audit"}}],
    }
    first = Runtime(config)
    await first.start("/tool wait", session_id="s")
    await entered[0].wait()
    await first.aclose(0)
    async with Runtime(config) as runtime, anyio.create_task_group() as tasks:
        [run] = await runtime.recover()
        await entered[1].wait()
        tasks.start_soon(run.steer, "Use euros.")
        await anyio.sleep(0.2)
        gate.set()
        await run.result()
        await runtime.rewind("s", 0)
        page = trace_page(runtime._store.read("s"))
    assert all(text in page for text in ('data-kind="steer"', "Use euros.", 'data-kind="recovery"', "rewound"))
    console = capsys.readouterr().err
    assert "run.steered text='Use euros.'" in console and " resumed" in console
    lines = [*map(json.loads, (tmp_path / "audit").read_text().splitlines())]
    [steered] = [line for line in lines if line["name"] == "run.steered"]
    assert steered["data"] == {"text": "Use euros."} and "cursor" not in steered
