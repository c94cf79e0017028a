"""Runs a program. Without a sandbox, the program can do whatever this process's user can."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any, Literal

import anyio
from anyio.lowlevel import checkpoint_if_cancelled
from pydantic import Field, PositiveInt
from pydantic_core import MISSING

from openagents import ConfigError, Context, Host, ToolError, tool
from openagents.builtins.tools.fence import DENY
from openagents.builtins.tools.outcomes import CAUTION, timing_out_with
from openagents.builtins.tools.printed import SAVED_AS, Printed
from openagents.builtins.tools.programs import Program
from openagents.builtins.tools.sandbox import Bubblewrap
from openagents.builtins.tools.sandbox_limits import DEFAULT_LIMITS, LimitWatch, SandboxLimits
from openagents.builtins.tools.seen import note_command

INHERITED = ("PATH", "HOME", "LANG", "LC_ALL", "TZ", "TMPDIR", "TEMP", "SYSTEMROOT", "PATHEXT")
INHERITED_ON_WINDOWS = (
    *("USERPROFILE", "USERNAME", "HOMEDRIVE", "HOMEPATH", "APPDATA", "LOCALAPPDATA", "TMP", "COMSPEC", "WINDIR"),
    *("SYSTEMDRIVE", "PROGRAMDATA", "PROGRAMFILES", "PROGRAMFILES(X86)", "PROCESSOR_ARCHITECTURE"),
)
UNBUFFERED = {"PYTHONUNBUFFERED": "1"}  # what a killed program still holds in its buffer is lost
LEFT_JOBS = "Processes that the command left in the background were killed. Start and use them in one command."

Seconds = Annotated[float, Field(gt=0, description="Seconds after which it is killed, up to the tool's own limit.")]
# With a default of None, a call that has waited for approval since before this argument existed would be stranded.
NOT_GIVEN: Any = MISSING


class Commands:
    """Runs programs in one folder."""

    approval = True
    timeout_ms = 120_000

    def __init__(self, cwd: Path, env: dict[str, str] | None, max_output_bytes: int) -> None:
        self.cwd, self.env, self.max_output_bytes = cwd, env or {}, max_output_bytes
        self._sandbox: Bubblewrap | None = None
        self._limits = DEFAULT_LIMITS
        self.reaches_outside = True

    def confine(
        self,
        host: Host | None,
        sandbox: str | None,
        network: bool | None,
        readable: Sequence[Path],
        limits: SandboxLimits,
        deny: Sequence[str] = DENY,
    ) -> None:
        if sandbox and host:
            self._sandbox = Bubblewrap(host, self.cwd, deny, bool(network), readable, limits)
            self._limits = limits
            self.reaches_outside = bool(network)
            self.approval = self.reaches_outside
        elif sandbox:
            raise ConfigError('A sandbox must know the runtime\'s private files. Give the tool by "type" and "config".')
        elif network is not None or readable:
            raise ConfigError('"network" and "readable" do nothing without a sandbox. Add "sandbox": "bubblewrap".')
        elif limits != DEFAULT_LIMITS:
            raise ConfigError(
                '"max_processes", "max_memory_mb" and "max_tmp_mb" do nothing without a sandbox. '
                'Add "sandbox": "bubblewrap".'
            )

    @property
    def description(self) -> str:
        """With what the model could otherwise learn only by being misled."""
        purpose = (type(self).__doc__ or "").partition("\n")[0]
        sentences = [purpose, "Nothing that it starts outlives it."]
        if self._sandbox:
            network = "" if self._sandbox.network else " with no network"
            sentences += [
                f"It runs in a sandbox{network}, and can change only its folder and a /tmp that lasts for one call.",
                "Private files, such as .env, look empty, and .git is read-only.",
            ]
        return " ".join(sentences)

    async def run(self, command: list[str], timeout_s: float, context: Context | None) -> dict[str, Any]:
        if not self.cwd.is_dir():
            raise ToolError(f'The folder "{self.cwd.name}" does not exist. The config\'s "cwd" must be corrected.')
        if any("\0" in word for word in command):
            raise ToolError("A command cannot contain a NUL character.")
        if context:
            note_command(context)
        # No hook sees what a call saves, so it could not keep a secret in the middle from the journal or the model.
        keeps_middles = context and "read_result" in context.tools and not context.screens_results
        middles: dict[str, str] | None = {} if keeps_middles else None
        stdout = Printed(self.max_output_bytes, middles)
        stderr = Printed(self.max_output_bytes, middles)
        try:
            exit_code, notes = await self._run(command, None if timeout_s is NOT_GIVEN else timeout_s, stdout, stderr)
            return {
                "exit_code": exit_code,
                "stdout": stdout.text(),
                "stderr": stderr.text() + "".join(f"\n[{note}]" for note in notes),
            }
        finally:
            if context and middles:
                with anyio.CancelScope(shield=True):  # the error of a timeout has the output too
                    await context.save({SAVED_AS: middles})

    async def _run(
        self, command: list[str], timeout_s: float | None, stdout: Printed, stderr: Printed
    ) -> tuple[int, list[str]]:
        """Its exit code, and what else the model should know."""
        names = INHERITED + (INHERITED_ON_WINDOWS if sys.platform == "win32" else ())
        env = {name: os.environ[name] for name in names if name in os.environ} | UNBUFFERED
        if self._sandbox is None:
            program = await self._finished(command, env | self.env, subprocess.DEVNULL, timeout_s, stdout, stderr)
            return program.process.returncode, [LEFT_JOBS] if program.left_jobs else []

        async with self._sandbox.launch(env, self.env) as launch:
            stdin = launch.report.fileno()
            program = await self._finished(launch.prefix + command, launch.env, stdin, timeout_s, stdout, stderr)
            if program.process.returncode < 0:  # bubblewrap itself, and the command with it
                raise self._cut_off("The sandbox was killed", stdout, stderr)
            if not launch.has_run():
                raise ToolError(f"The sandbox could not run the command. {stderr.text().strip():.2000}")
            notes = [LEFT_JOBS] if launch.left_jobs() else []
        for name in launch.set_aside:
            notes.append(f'"{name}" was renamed, since the program that runs this agent would import it.')
        return program.process.returncode, notes

    def _cut_off(self, what: str, stdout: Printed, stderr: Printed) -> ToolError:
        printed = f"What it had printed:\nstdout:\n{stdout.text()}\nstderr:\n{stderr.text()}"
        if self.reaches_outside:
            return ToolError(f"{what}. {CAUTION} {printed}", outcome="unknown")
        return ToolError(f"{what}, so its work may be half done. {printed}", outcome="failed")

    async def _finished(
        self,
        command: list[str],
        env: dict[str, str],
        stdin: int,
        timeout_s: float | None,
        stdout: Printed,
        stderr: Printed,
    ) -> Program:
        await checkpoint_if_cancelled()
        try:
            program = Program(command, self.cwd, env, stdout, stderr, stdin)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise ToolError(f'Cannot run "{command[0]:.200}": {reason}. Give each argument as its own item.') from error

        watch = LimitWatch(self._limits)
        at_limit = "The command timed out at the tool's own limit (timeout_ms) and was killed"
        with (
            timing_out_with(anyio.current_effective_deadline(), lambda: self._cut_off(at_limit, stdout, stderr)),
            anyio.move_on_after(timeout_s),
            watch.over(program.process.pid) if self._sandbox else nullcontext(),
        ):
            await program.finish(is_sandbox=bool(self._sandbox))
            if watch.struck:
                raise self._cut_off(f"The command went over its limit of {watch.struck} and was killed", stdout, stderr)
            return program
        raise self._cut_off(f"The command timed out after {timeout_s:g} s (timeout_s) and was killed", stdout, stderr)


@tool(name="execute_command", sequential=True)
class ExecuteCommand(Commands):
    """Run a program and get its exit code, stdout and stderr. There is no shell, so no pipes, globs or variables.

    Args:
        cwd: The folder that programs start in; by default the config's. A sandbox needs it.
        env: Variables to add to the minimal environment.
        max_output_bytes: How much of stdout, and of stderr, is shown: half from the start and half from the end.
        sandbox: Confines programs to `cwd`. They then need no approval, unless they have `network`.
        network: Whether a sandboxed program may use the network.
        readable: More folders that a sandboxed program may read, such as a toolchain's.
        max_processes: How many processes and threads a sandboxed command may have at once.
        max_memory_mb: How much memory they may use together. What they only reserve does not count.
        max_tmp_mb: How much they may keep in `/tmp` and `/dev/shm`, which are in memory too.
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
        max_processes: PositiveInt = DEFAULT_LIMITS.processes,
        max_memory_mb: PositiveInt = DEFAULT_LIMITS.memory_mb,
        max_tmp_mb: PositiveInt = DEFAULT_LIMITS.tmp_mb,
    ) -> None:
        """A program's environment is `env`, with `PATH`, `HOME`, `LANG`, `LC_ALL`, `TZ`, `TMPDIR`, `TEMP`,
        `SYSTEMROOT`, `PATHEXT` and `PYTHONUNBUFFERED=1`. Its descendants and its process group are killed with it, but
        outside a sandbox a daemon can escape both. One that times out is in doubt, unless it had a sandbox with no
        network. On Windows it also gets the variables that programs need there, such as `USERPROFILE`, `APPDATA` and
        `COMSPEC`.

        If the agent has `read_result`, the journal keeps the middle of a long output for it. It does not if the agent
        has an `after_tool` hook, which would not see it.
        """
        if sandbox and cwd is None:
            raise ConfigError(
                'A sandbox needs "cwd", the folder that commands may change. Add it, as in "cwd": "repo".'
            )
        super().__init__(cwd or (host.folder if host else Path(".")), env, max_output_bytes)
        self.confine(host, sandbox, network, readable, SandboxLimits(max_processes, max_memory_mb, max_tmp_mb))

    async def invoke(
        self,
        command: Annotated[list[str], Field(min_length=1)],
        timeout_s: Seconds = NOT_GIVEN,
        context: Context | None = None,
    ) -> dict[str, Any]:
        """Run the program.

        Args:
            command: The program and its arguments, one item each, such as ["git", "log", "-n", "3"].
        """
        return await self.run(command, timeout_s, context)
