"""Every program here is bounded, and passes only a limit that the test has made small."""

import shlex
import sys

import pytest

from openagents import ConfigError, ToolError
from tests.tools.helpers import Bench
from tests.tools.test_sandbox import needs_bubblewrap, shell

pytestmark = pytest.mark.anyio

SMALL = {"max_processes": 20, "max_memory_mb": 100, "max_tmp_mb": 2, "readable": [sys.prefix, sys.base_prefix]}


def python(code):
    return shlex.join([sys.executable, "-S", "-c", f"import mmap, os, threading, time\n{code}"])


@needs_bubblewrap
@pytest.mark.parametrize(
    ("command", "limit"),
    [
        ("for n in $(seq 30); do (setsid sleep 9 &); done", "20 processes and threads (max_processes)"),
        (python("for _ in range(30): threading.Thread(target=time.sleep, args=[9]).start()"), "max_processes"),
        (python("os.fork(); held = b'a' * 70_000_000; time.sleep(9)"), "100 MB of memory (max_memory_mb)"),
        ("head -c 3000000 /dev/zero > /tmp/big", "2 MB of files in /tmp and /dev/shm (max_tmp_mb)"),
        ("head -c 3000000 /dev/zero > /dev/shm/big", "max_tmp_mb"),
        ("cd /tmp; seq 3000 | xargs touch", "max_tmp_mb"),
    ],
    ids=["processes", "threads", "memory", "tmp", "shm", "empty files"],
)
async def test_a_command_that_passes_a_limit_is_killed_and_told_which(root, command, limit):
    (root / "repo").mkdir()
    run = shell(**SMALL)
    with pytest.raises(ToolError) as killed:
        await run(f"echo begun; {command}; sleep 9; touch survived")
    assert limit in str(killed.value) and "begun" in str(killed.value)
    assert not (root / "repo" / "survived").exists()
    assert (await run("echo next"))["stdout"] == "next\n"


@needs_bubblewrap
async def test_reserved_memory_shared_pages_and_files_in_the_root_do_not_count(root):
    (root / "repo").mkdir()
    forks = python("spare = mmap.mmap(-1, 2**30); held = b'a' * 50_000_000; os.fork(); os.fork(); time.sleep(0.5)")
    result = await shell(**SMALL)(f"head -c 3000000 /dev/zero > big; {forks}; cat /proc/self/oom_score_adj")
    assert (result["exit_code"], result["stdout"]) == (0, "1000\n")


@needs_bubblewrap
async def test_execute_command_has_the_limits_too(root):
    (root / "repo").mkdir()
    alone = Bench("execute_command", cwd="repo", sandbox="bubblewrap", max_processes=3)
    assert "max_processes" in await alone.refusal(command=["sh", "-c", "sleep 9 | sleep 9 | sleep 9"])


async def test_a_limit_without_a_sandbox_is_refused(root):
    with pytest.raises(ConfigError, match="do nothing without a sandbox"):
        await Bench("execute_command", max_memory_mb=100)(command=["true"])


@needs_bubblewrap
async def test_between_two_looks_the_kernel_holds_the_limits(root, monkeypatch):
    monkeypatch.setattr("openagents.builtins.tools.sandbox_limits.LOOK_EVERY_S", 60)
    (root / "repo").mkdir()
    fill = "for f in /tmp/big /dev/shm/big /dev/big; do head -c 9000000 /dev/zero > $f; wc -c < $f; done"
    result = await shell(**SMALL)(f"{fill}; ulimit -Hu")
    assert result["stdout"].split() == [str(3 * 2**20), str(3 * 2**20), "36"]
    assert "No space left" in result["stderr"] and "Read-only" in result["stderr"]
