"""Runs a program. This is no sandbox: the program can do whatever this process's user can."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import anyio
from anyio.abc import ByteReceiveStream, Process
from pydantic import Field

from openagents import ToolError, tool

INHERITED = ("PATH", "HOME", "LANG", "LC_ALL", "TZ", "TMPDIR", "TEMP", "SYSTEMROOT", "PATHEXT")


@tool(name="execute_command")
class ExecuteCommand:
    """Run a program and get its exit code, stdout and stderr. There is no shell, so no pipes, globs or variables.

    Args:
        cwd: The folder that programs start in.
        env: Variables to add to the minimal environment.
        max_output_bytes: How much of stdout, and of stderr, is kept: half from the start and half from the end.
    """

    approval = True
    timeout_ms = 120_000

    def __init__(
        self,
        cwd: Path = Path("."),
        env: dict[str, str] | None = None,
        max_output_bytes: Annotated[int, Field(ge=2)] = 20_000,
    ) -> None:
        self.cwd, self.env, self.max_output_bytes = cwd, env or {}, max_output_bytes

    async def invoke(self, command: Annotated[list[str], Field(min_length=1)]) -> dict[str, Any]:
        """Run the program.

        Args:
            command: The program and its arguments, one item each, such as ["git", "log", "-n", "3"].
        """
        if not self.cwd.is_dir():
            raise ToolError(f'The folder "{self.cwd.name}" does not exist. The config\'s "cwd" must be corrected.')
        env = {name: os.environ[name] for name in INHERITED if name in os.environ} | self.env
        try:
            with anyio.CancelScope(shield=True):  # once it has started, only the code below can end all of it
                process = await anyio.open_process(
                    command, stdin=subprocess.DEVNULL, cwd=self.cwd, env=env, start_new_session=True
                )
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise ToolError(f'Cannot run "{command[0]:.200}": {reason}. Give each argument as its own item.') from error
        stdout, stderr = Ends(self.max_output_bytes // 2), Ends(self.max_output_bytes // 2)
        async with process, anyio.create_task_group() as readers:
            assert process.stdout and process.stderr
            readers.start_soon(stdout.drain, process.stdout)
            readers.start_soon(stderr.drain, process.stderr)
            try:
                await process.wait()
            finally:
                _kill_tree(process)
            readers.cancel_scope.deadline = anyio.current_time() + 1  # a daemon may still hold the pipes
        return {"exit_code": process.returncode, "stdout": stdout.text(), "stderr": stderr.text()}


class Ends:
    """The first and last `size` bytes of a stream."""

    def __init__(self, size: int) -> None:
        self.size, self.kept, self.dropped = size, bytearray(), 0

    async def drain(self, stream: ByteReceiveStream) -> None:
        async for chunk in stream:
            self.kept += chunk
            if (excess := len(self.kept) - 2 * self.size) > 0:
                del self.kept[self.size : self.size + excess]
                self.dropped += excess

    def text(self) -> str:
        gap = f"\n[truncated: {self.dropped} bytes are not shown]\n".encode() if self.dropped else b""
        return (self.kept[: self.size] + gap + self.kept[self.size :]).decode(errors="replace")


def _kill_tree(process: Process) -> None:
    """Descent finds the children that left the process group, and the group those whose parent has gone."""
    if process.returncode is None:
        import psutil

        with suppress(psutil.Error):
            leader = psutil.Process(process.pid)
            for member in (leader, *leader.children(recursive=True)):
                with suppress(psutil.Error):
                    member.kill()
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
