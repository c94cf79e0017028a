"""Runs a program. Without a sandbox, the program can do whatever this process's user can."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import anyio
from anyio.abc import ByteReceiveStream, Process
from pydantic import Field

from openagents import ConfigError, Host, ToolError, tool
from openagents.builtins.tools.fence import DENY
from openagents.builtins.tools.outcomes import CAUTION, timing_out_with
from openagents.builtins.tools.sandbox import OWN_VARIABLES, Bubblewrap

INHERITED = ("PATH", "HOME", "LANG", "LC_ALL", "TZ", "TMPDIR", "TEMP", "SYSTEMROOT", "PATHEXT")
UNBUFFERED = {"PYTHONUNBUFFERED": "1"}  # what a killed program still holds in its buffer is lost


class Commands:
    """Runs programs in one folder."""

    approval = True
    timeout_ms = 120_000

    def __init__(self, cwd: Path, env: dict[str, str] | None, max_output_bytes: int) -> None:
        self.cwd, self.env, self.max_output_bytes = cwd, env or {}, max_output_bytes
        self._sandbox: Bubblewrap | None = None
        self._reaches_outside = True

    def confine(
        self,
        host: Host | None,
        sandbox: str | None,
        network: bool | None,
        readable: Sequence[Path],
        deny: Sequence[str] = DENY,
    ) -> None:
        if sandbox and host:
            self._sandbox = Bubblewrap(host, self.cwd, deny, bool(network), readable)
            self._reaches_outside = bool(network)
            self.approval = self._reaches_outside
        elif sandbox:
            raise ConfigError('A sandbox must know the runtime\'s private files. Give the tool by "type" and "config".')
        elif network is not None or readable:
            raise ConfigError('"network" and "readable" do nothing without a sandbox. Add "sandbox": "bubblewrap".')

    async def run(self, command: list[str]) -> dict[str, Any]:
        if not self.cwd.is_dir():
            raise ToolError(f'The folder "{self.cwd.name}" does not exist. The config\'s "cwd" must be corrected.')
        if any("\0" in word for word in command):
            raise ToolError("A command cannot contain a NUL character.")
        env = {name: os.environ[name] for name in INHERITED if name in os.environ} | UNBUFFERED
        if self._sandbox is None:
            return await self._run(command, env | self.env)
        async with self._sandbox.launch() as launch:
            result = await self._run(launch.prefix + command, env | OWN_VARIABLES | self.env, launch.status.fileno())
            if result["exit_code"] < 0:  # bubblewrap itself, and the command with it
                raise self._cut_off("The sandbox was killed", result["stdout"], result["stderr"])
            if not launch.has_run():
                raise ToolError(f"The sandbox could not run the command. {result['stderr'].strip():.2000}")
        for name in launch.set_aside:
            result["stderr"] += f'\n["{name}" was renamed, since the program that runs this agent would import it.]'
        return result

    def _cut_off(self, what: str, stdout: str, stderr: str) -> ToolError:
        printed = f"What it had printed:\nstdout:\n{stdout}\nstderr:\n{stderr}"
        if self._reaches_outside:
            return ToolError(f"{what}. {CAUTION} {printed}", outcome="unknown")
        return ToolError(f"{what}, so its work may be half done. {printed}", outcome="failed")

    async def _run(self, command: list[str], env: dict[str, str], *pass_fds: int) -> dict[str, Any]:
        deadline = anyio.current_effective_deadline()
        try:
            with anyio.CancelScope(shield=True):  # once it has started, only the code below can end all of it
                process = await anyio.open_process(
                    command, stdin=subprocess.DEVNULL, cwd=self.cwd, env=env, start_new_session=True, pass_fds=pass_fds
                )
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise ToolError(f'Cannot run "{command[0]:.200}": {reason}. Give each argument as its own item.') from error
        stdout, stderr = Ends(self.max_output_bytes // 2), Ends(self.max_output_bytes // 2)
        timed_out = "The command timed out (timeout_ms) and was killed"
        with timing_out_with(deadline, lambda: self._cut_off(timed_out, stdout.text(), stderr.text())):
            await _finish(process, stdout, stderr)
        return {"exit_code": process.returncode, "stdout": stdout.text(), "stderr": stderr.text()}


@tool(name="execute_command", sequential=True)
class ExecuteCommand(Commands):
    """Run a program and get its exit code, stdout and stderr. There is no shell, so no pipes, globs or variables.

    Args:
        cwd: The folder that programs start in; by default the config's. A sandbox needs it.
        env: Variables to add to the minimal environment.
        max_output_bytes: How much of stdout, and of stderr, is kept: half from the start and half from the end.
        sandbox: Confines programs to `cwd`. They then need no approval, unless they have `network`.
        network: Whether a sandboxed program may use the network.
        readable: More folders that a sandboxed program may read, such as a toolchain's.
    """

    def __init__(
        self,
        cwd: Path | None = None,
        env: dict[str, str] | None = None,
        max_output_bytes: Annotated[int, Field(ge=2)] = 20_000,
        sandbox: Literal["bubblewrap"] | None = None,
        network: bool | None = None,
        readable: tuple[Path, ...] = (),
        host: Host | None = None,
    ) -> None:
        """A program's environment is `env`, with `PATH`, `HOME`, `LANG`, `LC_ALL`, `TZ`, `TMPDIR`, `TEMP`,
        `SYSTEMROOT`, `PATHEXT` and `PYTHONUNBUFFERED=1`. Its descendants and its process group are killed with it, but
        outside a sandbox a daemon can escape both. One that times out is in doubt, unless it had a sandbox with no
        network.
        """
        if sandbox and cwd is None:
            raise ConfigError(
                'A sandbox needs "cwd", the folder that commands may change. Add it, as in "cwd": "repo".'
            )
        super().__init__(cwd or (host.folder if host else Path(".")), env, max_output_bytes)
        self.confine(host, sandbox, network, readable)

    async def invoke(self, command: Annotated[list[str], Field(min_length=1)]) -> dict[str, Any]:
        """Run the program.

        Args:
            command: The program and its arguments, one item each, such as ["git", "log", "-n", "3"].
        """
        return await self.run(command)


class Ends:
    """The first and last `size` bytes of a stream."""

    def __init__(self, size: int) -> None:
        self.size, self.kept, self.dropped = size, bytearray(), 0
        self.reading = anyio.CancelScope(shield=True)  # a timeout must not lose what is still in the pipe

    async def drain(self, stream: ByteReceiveStream) -> None:
        with self.reading:
            async for chunk in stream:
                self.kept += chunk
                if (excess := len(self.kept) - 2 * self.size) > 0:
                    del self.kept[self.size : self.size + excess]
                    self.dropped += excess

    def text(self) -> str:
        gap = f"\n[truncated: {self.dropped} bytes are not shown]\n".encode() if self.dropped else b""
        return (self.kept[: self.size] + gap + self.kept[self.size :]).decode(errors="replace")


async def _finish(process: Process, stdout: Ends, stderr: Ends) -> None:
    async with process, anyio.create_task_group() as readers:
        assert process.stdout and process.stderr
        readers.start_soon(stdout.drain, process.stdout)
        readers.start_soon(stderr.drain, process.stderr)
        try:
            await process.wait()
        finally:
            _kill_tree(process)
            stdout.reading.deadline = stderr.reading.deadline = anyio.current_time() + 1  # a daemon may hold the pipes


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
