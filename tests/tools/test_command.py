import anyio
import pytest

from openagents import Agent, ApprovalRequired
from openagents.testing import call, scripted
from tests.tools.helpers import Bench, eventually, is_alive

pytestmark = pytest.mark.anyio

# A plain child, an orphan, and a child in a session of its own.
FAMILY = """
sleep 60 & echo $! >> growing
(sleep 60 & echo $! >> growing)
perl -MPOSIX -e 'setsid; print "$$\\n"; close STDOUT; rename "growing", "pids"; sleep 60' >> growing &
wait
"""


def unattended(timeout_ms=None, **config):
    return Bench("execute_command", options={"approval": False, "timeout_ms": timeout_ms}, **config)


async def test_it_needs_approval(root):
    agent = Agent(llm=scripted(call("execute_command", command=["touch", "made"]), "ok"), tools=["execute_command"])
    with pytest.raises(ApprovalRequired) as pause:
        await agent.run("go", session_id="s")
    assert not (root / "made").exists()
    await agent.resume(session_id="s", decisions={pause.value.calls[0].id: True})
    assert (root / "made").exists()


async def test_arguments_stay_text_and_failures_are_results(root):
    run = unattended()
    assert (await run(command=["echo", "$HOME; 你好 *"]))["stdout"] == "$HOME; 你好 *\n"
    result = await run(command=["sh", "-c", r"cat; pwd; printf '\377' >&2; exit 3"])
    assert result == {"exit_code": 3, "stdout": f"{root}\n", "stderr": "\ufffd"}
    assert "own item" in await run.refusal(command=["echo hi"])
    assert "Invalid arguments" in await run.refusal(command="echo hi")
    assert '"cwd"' in await unattended(cwd="missing").refusal(command=["true"])


async def test_the_environment_is_minimal(root, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    printed = (await unattended(env={"MODE": "test"})(command=["env"]))["stdout"]
    assert "sk-secret" not in printed and "MODE=test" in printed and "PATH=" in printed


async def test_long_output_keeps_both_ends(root):
    printed = (await unattended(max_output_bytes=14)(command=["seq", "100000"]))["stdout"]
    assert printed == "1\n2\n3\n4\n[truncated: 588881 bytes are not shown]\n100000\n"


async def test_cancellation_kills_the_whole_tree(root):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: unattended()(command=["sh", "-c", FAMILY]))
        await eventually((root / "pids").exists)
        pids = [int(pid) for pid in (root / "pids").read_text().split()]
        assert len(pids) == 3 and all(map(is_alive, pids))
        tasks.cancel_scope.cancel()
    await eventually(lambda: not any(map(is_alive, pids)))


@pytest.mark.real
async def test_a_timeout_kills_a_child_that_ignores_polite_signals(root):
    script = "trap '' TERM INT; sleep 60 & echo $! > pid; wait"
    assert "timed out" in await unattended(timeout_ms=1500).refusal(command=["sh", "-c", script])
    await eventually(lambda: not is_alive(int((root / "pid").read_text())))


async def test_background_children_end_with_the_command(root):
    result = await unattended(timeout_ms=10_000)(command=["sh", "-c", "sleep 60 & echo $!"])
    await eventually(lambda: not is_alive(int(result["stdout"])))


@pytest.mark.real
async def test_a_command_that_is_cut_off_may_have_acted(root):
    assert await unattended(timeout_ms=500).outcome(command=["sh", "-c", "echo > paid; sleep 60"]) == "unknown"
    assert await unattended().outcome(command=["no-such-program"]) == "failed"
