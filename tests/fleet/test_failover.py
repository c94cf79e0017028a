"""Workers and servers that die, stall or drain in mid-run."""

import random
import signal
from collections import Counter
from contextlib import AsyncExitStack
from functools import partial

import anyio
import pytest

from openagents import Runtime
from tests.fleet.plugins import ask, eventually, notes, temporal_config
from tests.fleet.servers import Workers, free_port, temporal_server

pytestmark = [pytest.mark.real, pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["trio"])]


async def test_100_sessions_of_3_turns_complete_in_order_while_workers_are_killed(dsn, temporal, tmp_path):
    log, outputs, chance = tmp_path / "log", {}, random.Random(0)
    sessions = [f"s{number}" for number in range(100)]

    async def turn(session_id, label):
        outputs[label] = await runtime.run(ask("charge", log=log, label=label, seconds=0.5), session_id=session_id)

    with Workers(temporal_config(dsn, temporal, options={"max_concurrent_runs": 20}), tmp_path) as workers:
        alive = {process.pid: process for process in (workers.start() for _ in range(3))}
        with anyio.fail_after(240):
            async with Runtime.from_config(workers.path) as runtime, anyio.create_task_group() as tasks:
                for number in range(3):  # all three turns are sent at once, so their order is not the test's doing
                    for session_id in sessions:
                        tasks.start_soon(turn, session_id, f"{session_id}.{number}")
                    await anyio.wait_all_tasks_blocked()
                for calls in sorted(chance.sample(range(10, 240), 6)):
                    # The victim has just begun a call, so it dies with work in hand.
                    await eventually(lambda calls=calls: len(notes(log)) >= calls and notes(log)[-1]["pid"] in alive)
                    alive.pop(next(line["pid"] for line in reversed(notes(log)) if line["pid"] in alive)).kill()
                    replacement = workers.start()
                    alive[replacement.pid] = replacement

    labels = {session_id: [f"{session_id}.{number}" for number in range(3)] for session_id in sessions}
    charged = [line["label"] for line in notes(log) if line["label"] != "cancelled"]
    assert max(Counter(charged).values()) == 1
    interrupted = {label for label, output in outputs.items() if "outcome is unknown" in output}
    assert interrupted, "no worker died inside a call"
    async with Runtime.from_config(workers.path) as runtime:
        for session_id, own in labels.items():
            turns = await runtime.transcript(session_id)
            assert [(t.input, t.output, t.status) for t in turns] == [
                (ask("charge", log=log, label=label, seconds=0.5), outputs[label], "completed") for label in own
            ]
            assert [label for label in charged if label in own] == [label for label in own if label in charged]
            for label in set(own) - interrupted:
                assert outputs[label] == f"charged {label}" and label in charged


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP])
async def test_another_worker_repeats_only_an_idempotent_call(dsn, temporal, tmp_path, ending):
    log, gate, outputs = tmp_path / "log", tmp_path / "gate", {}

    async def run(tool):
        outputs[tool] = await runtime.run(ask(tool, log=log, label=tool, until=gate))

    with Workers(temporal_config(dsn, temporal, store={"lease_ms": 4000}), tmp_path) as workers, anyio.fail_after(90):
        first = workers.start()
        async with Runtime.from_config(workers.path) as runtime, anyio.create_task_group() as tasks:
            tasks.start_soon(run, "charge")
            tasks.start_soon(run, "lookup")
            await eventually(lambda: len(notes(log)) == 2)
            first.send_signal(ending)
            gate.touch()
            workers.start()
        if ending == signal.SIGSTOP:  # it wakes with its runs half done, and with the retries that it was sent
            first.send_signal(signal.SIGCONT)
            await anyio.sleep(2)
            first.terminate()
            assert await anyio.to_thread.run_sync(partial(first.wait, 60)) == 0
    assert "outcome is unknown" in outputs["charge"] and outputs["lookup"] == "charged lookup"
    calls = [line for line in notes(log) if line["label"] != "cancelled"]
    assert sorted(Counter((line["label"], line["key"]) for line in calls).values()) == [1, 2]


async def test_a_run_cancelled_before_any_worker_exists_never_runs_and_sigterm_drains(dsn, temporal, tmp_path):
    log, gate = tmp_path / "log", tmp_path / "gate"
    with Workers(temporal_config(dsn, temporal), tmp_path) as workers, anyio.fail_after(90):
        async with Runtime.from_config(workers.path) as runtime:
            with anyio.move_on_after(3):
                await runtime.run(ask("charge", log=log, label="unwanted"), session_id="s")
            worker = workers.start()
            async with runtime.stream(ask("charge", log=log, label="wanted", until=gate), session_id="s") as stream:
                await eventually(lambda: notes(log))
                worker.terminate()
                await anyio.sleep(1)
                gate.touch()
                assert [event.name async for event in stream][-1] == "run.completed"
        assert stream.result.output == "charged wanted"
        assert await anyio.to_thread.run_sync(partial(worker.wait, 60)) == 0
    assert [line["label"] for line in notes(log)] == ["wanted"]


@pytest.mark.usefixtures("temporal")
async def test_a_run_outlives_temporal_losing_all_it_knew(dsn, tmp_path):
    log, gate, port = tmp_path / "log", tmp_path / "gate", free_port()
    with Workers(temporal_config(dsn, f"127.0.0.1:{port}"), tmp_path) as workers, anyio.fail_after(120):
        async with (
            Runtime.from_config(workers.path) as runtime,
            AsyncExitStack() as stack,
        ):
            with temporal_server(port):
                workers.start()
                stream = await stack.enter_async_context(runtime.stream(ask("charge", log=log, until=gate)))
                await eventually(lambda: notes(log))
            gate.touch()
            with temporal_server(port):
                assert [event.name async for event in stream][-1] == "run.completed"
    assert (stream.result.output, len(notes(log))) == ("charged", 1)
