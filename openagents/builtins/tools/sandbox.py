"""Confines a command to one folder, with bubblewrap."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import anyio

from openagents import ConfigError, Host, ToolError
from openagents.builtins.tools import repositories
from openagents.builtins.tools.fence import Fence
from openagents.builtins.tools.own_code import CACHE_FOLDER, OwnCode
from openagents.builtins.tools.private_finder import PrivateFinder
from openagents.builtins.tools.programs import SETTLING_S, shell
from openagents.builtins.tools.sandbox_limits import IN_MEMORY, SandboxLimits
from openagents.builtins.tools.snapshots.archive import all_archives

MAX_HIDDEN = 10_000
"""Files and folders under a sandbox's root that `deny` may name. A folder counts once."""
FEW_HIDDEN = 100  # bubblewrap hides these itself, which it may do on systems that let no other program
# Not all of /usr: container images keep the application, and its keys, in /usr/src.
PROGRAMS = [
    f"{prefix}/{name}"
    for prefix in ("", "/usr", "/usr/local")
    for name in ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")
]
SETTINGS = [
    *("/etc/alternatives", "/etc/ld.so.cache", "/etc/localtime", "/etc/ssl/certs", "/etc/pki/ca-trust"),
    *("/etc/os-release", "/etc/mime.types", "/etc/protocols", "/etc/services"),
]
NETWORK_SETTINGS = ["/etc/hosts", "/etc/resolv.conf", "/etc/nsswitch.conf"]
# Without --cap-drop, a command that root starts could unmount what hides the private files.
ISOLATION = ["--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL", "--as-pid-1"]
OWN_VARIABLES = {"HOME": "/tmp", "TMPDIR": "/tmp", "TEMP": "/tmp"}
# The sandbox's first process, with which all others end. Its stdin is a file that it reports to.
# Its first argument is the kernel's limit on processes. Only in a user namespace of its own, which maps one user, does
# that leave out the user's other processes.
# If the machine runs out of memory below the sandbox's limit, the score has the kernel kill the command, not the agent.
SUPERVISOR = f"""
read -r _ _ users < /proc/self/uid_map && [ "$users" = 1 ] && [ -n "$1" ] && ulimit -u "$1" 2> /dev/null
shift
command -v -- "$1" > /dev/null || {{ printf '%s was not found.' "$1" >&2; exit 127; }}
echo began >&0
exec 3>&2 2> /dev/null
echo 1000 > /proc/self/oom_score_adj
(exec "$@" < /dev/null 2>&3 3>&-)
code=$?
kill -0 -1 && command -p sleep {SETTLING_S} && kill -0 -1 && echo left_jobs >&0
exit $code
"""


@dataclass
class SandboxLaunch:
    """What goes before a command, its environment, and the file for its stdin.

    Once the command has ended, `set_aside` names the files that it made and that this program would have imported.
    """

    prefix: list[str]
    env: dict[str, str]
    report: BinaryIO
    set_aside: list[str] = field(default_factory=list)

    def has_run(self) -> bool:
        """Bubblewrap's own failures exit with 1, like a command's."""
        return self._reported(b"began")

    def left_jobs(self) -> bool:
        return self._reported(b"left_jobs")

    def _reported(self, word: bytes) -> bool:
        self.report.seek(0)
        return word in self.report.read(100)


class Mounts:
    """The arguments that lay out a sandbox. A later mount covers an earlier one. `folder` is for what is made up."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.words: list[str] = []
        self.launcher: list[str] = []
        self._numbers = count()

    def bind(self, option: str, path: Path) -> None:
        self.words += [option, str(path), str(path)]

    def show(self, content: bytes, at: Path | str) -> None:
        file = self.folder / str(next(self._numbers))
        file.write_bytes(content)
        self.words += ["--ro-bind", str(file), str(at)]

    def hide(self, real: Path, at: Path) -> None:
        if real.is_dir():
            self.words += ["--tmpfs", str(at), "--remount-ro", str(at)]
        else:
            self.show(b"", at)

    def hide_all(self, paths: Sequence[Path]) -> None:
        if len(paths) > MAX_HIDDEN:
            raise ToolError(
                f"No command can run: the root has {len(paths):,} private files, and a sandbox can hide "
                f'{MAX_HIDDEN:,}. The config\'s "deny" must name their folder, or fewer of them.'
            )
        if len(paths) <= FEW_HIDDEN:
            for path in paths:
                self.hide(path, path)
            return
        listing = self.folder / "hidden"
        listing.write_bytes(b"\0".join(map(os.fsencode, paths)))
        blanks = self.folder / "blanks"
        blanks.mkdir()
        script = Path(__file__).with_name("hiding.py")
        self.launcher = [sys.executable, "-I", "-S", str(script), str(listing), str(blanks)]


class Bubblewrap:
    def __init__(
        self,
        host: Host,
        root: Path,
        deny: Sequence[str],
        network: bool,
        readable: Sequence[Path],
        limits: SandboxLimits,
    ) -> None:
        if not (program := shutil.which("bwrap")):
            raise ConfigError(
                "sandbox: bubblewrap's program, bwrap, is not on PATH. "
                "It needs Linux. Install it, as with: apt install bubblewrap"
            )
        if missing := [path for path in readable if not path.exists()]:
            raise ConfigError(*(f"readable: {path} does not exist. Correct the path." for path in missing))
        self.program, self.host, self.root, self.deny = os.path.abspath(program), host, root, deny
        self.network, self.readable = network, readable
        self._limits = limits
        self._finder = PrivateFinder()
        self._indexes = repositories.Indexes()
        host.private_paths.add(all_archives())  # a home folder may be `readable`

    @asynccontextmanager
    async def launch(self, inherited: dict[str, str], given: dict[str, str]) -> AsyncIterator[SandboxLaunch]:
        user = _user_name()
        env = inherited | OWN_VARIABLES | {"USER": user, "LOGNAME": user} | given
        with TemporaryDirectory() as folder, open(Path(folder, "report"), "w+b", buffering=0) as report:
            own_code = await anyio.to_thread.run_sync(OwnCode, self.root, self.host)
            kept = await anyio.to_thread.run_sync(own_code.in_root)
            links = {path: path.readlink() for path in kept if path.is_symlink()}
            prefix = await anyio.to_thread.run_sync(self._prefix, Mounts(Path(folder)), kept, env)
            supervisor = [shell(), "-c", SUPERVISOR, "sandbox", str(self._limits.kernels_processes() or "")]
            launch = SandboxLaunch([*prefix, *supervisor], env, report)
            try:
                yield launch
            finally:
                with anyio.CancelScope(shield=True):
                    launch.set_aside.extend(await anyio.to_thread.run_sync(self._set_aside, own_code, kept, links))

    def _set_aside(self, own_code: OwnCode, kept: set[Path], links: dict[Path, Path]) -> list[str]:
        """No mount can hold a link or keep a file from being made, so those are put right afterwards."""
        lost = {link for link, target in links.items() if not link.is_symlink() or link.readlink() != target}
        names = []
        for path in sorted((own_code.in_root() - kept) | lost):
            with suppress(FileNotFoundError):
                if path.parent.name == CACHE_FOLDER and not path.is_dir():
                    path.unlink()
                else:
                    path.rename(path.with_name(f"{path.name}.{secrets.token_hex(4)}.refused"))
                    names.append(os.path.relpath(path, os.path.realpath(self.root)))
        for link in lost:
            link.symlink_to(links[link])
        return names

    def _prefix(self, mounts: Mounts, own_code: set[Path], env: dict[str, str]) -> list[str]:
        """The root keeps its path, which virtual environments rely on."""
        fence = Fence(self.root, self.host, self.deny)
        root = fence.resolve(".")
        self._mount_system(mounts, fence)
        mounts.bind("--bind", root)
        # A mount point cannot be renamed, so no command can move a private file to where the next one may read it.
        parents = {parent for path in (*_inside(root, fence.private_paths), *own_code) for parent in path.parents}
        for parent in sorted(parent for parent in parents if root in parent.parents):
            mounts.bind("--bind", parent)
        for path in sorted(path for path in own_code if not path.is_symlink()):
            mounts.bind("--ro-bind-try", path)

        private = self._finder.find(fence)
        hidden = [path for path in private if path.name != ".git"]
        dot_gits = [path for path in private if path.name == ".git"]
        mounts.hide_all(hidden)
        for dot_git in dot_gits:  # readable for `git diff`; but its hooks run outside, and its config holds tokens
            mounts.bind("--ro-bind", dot_git)
            for config, content in repositories.configs(dot_git):
                mounts.show(content, config)
            for path in _inside(dot_git, fence.private_paths):
                mounts.hide(path, path)

        own_folders = self._own_folders()

        def prefix(*options: str) -> list[str]:
            ending = ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", str(root), "--"]
            return [*mounts.launcher, self.program, *ISOLATION, *options, *own_folders, *mounts.words, *ending]

        for index, content in self._indexes.marked(dot_gits, hidden, prefix, env).items():
            mounts.show(content, index)
        return prefix("--share-net") if self.network else prefix()

    def _own_folders(self) -> list[str]:
        size = ["--size", str(self._limits.kernels_tmp_bytes())] if _takes_sizes(self.program) else []
        in_memory = [word for folder in IN_MEMORY for word in (*size, "--tmpfs", folder)]
        return ["--proc", "/proc", "--dev", "/dev", *in_memory]

    def _mount_system(self, mounts: Mounts, fence: Fence) -> None:
        system = [*PROGRAMS, *SETTINGS, *(NETWORK_SETTINGS if self.network else ())]
        if not self.network:
            mounts.show(f"127.0.0.1 localhost {socket.gethostname()}\n::1 localhost\n".encode(), "/etc/hosts")
        # The machine's other users are none of a command's business.
        user = _user_name()
        mounts.show(os.fsencode(f"{user}:x:{os.getuid()}:{os.getgid()}::/tmp:/bin/sh\n"), "/etc/passwd")
        mounts.show(os.fsencode(f"{user}:x:{os.getgid()}:\n"), "/etc/group")

        shown = [Path(os.path.abspath(path)) for path in (*system, *self.readable) if os.path.exists(path)]
        for path in shown:
            mounts.bind("--ro-bind", path)
        for path in shown:
            for private in _inside(path.resolve(), fence.private_paths):
                mounts.hide(private, path / private.relative_to(path.resolve()))


@cache
def _takes_sizes(program: str) -> bool:
    """Older releases, such as that of Ubuntu 22.04, do not."""
    with suppress(OSError):  # running a command reports that
        return b"--size " in subprocess.run([program, "--help"], capture_output=True).stdout
    return False


def _user_name() -> str:
    import pwd

    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # as in a container that is run under any number
        return "user"


def _inside(folder: Path, paths: Sequence[str]) -> Iterator[Path]:
    return (Path(path) for path in paths if Path(path).is_relative_to(folder) and os.path.exists(path))
