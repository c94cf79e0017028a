"""Confines a command to one folder, with bubblewrap."""

import os
import secrets
import shutil
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO, NamedTuple

import anyio

from openagents import ConfigError, Host
from openagents.builtins.tools.fence import Fence
from openagents.builtins.tools.own_code import CACHE_FOLDER, OwnCode

# Not all of /usr: container images keep the application, and its keys, in /usr/src.
PROGRAMS = [
    f"{prefix}/{name}"
    for prefix in ("", "/usr", "/usr/local")
    for name in ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")
]
SETTINGS = ["/etc/alternatives", "/etc/ld.so.cache", "/etc/localtime", "/etc/ssl/certs", "/etc/pki/ca-trust"]
NETWORK_SETTINGS = ["/etc/hosts", "/etc/resolv.conf", "/etc/nsswitch.conf"]
# Without --cap-drop, a command that root starts could unmount what hides the private files.
ISOLATION = ["--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
OWN_FOLDERS = ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
OWN_VARIABLES = {"HOME": "/tmp", "TMPDIR": "/tmp", "TEMP": "/tmp"}


class Launch(NamedTuple):
    """What goes before a command, and the file that bubblewrap reports to.

    Once the command has ended, `set_aside` names the files that it made and that this program would have imported.
    """

    prefix: list[str]
    status: BinaryIO
    set_aside: list[str]

    def has_run(self) -> bool:
        """Bubblewrap's own failures exit with 1, like a command's. It reports a code only for a command that ran."""
        self.status.seek(0)
        return b'"exit-code"' in self.status.read()


class Bubblewrap:
    def __init__(self, host: Host, root: Path, deny: Sequence[str], network: bool, readable: Sequence[Path]) -> None:
        if not (program := shutil.which("bwrap")):
            raise ConfigError(
                "sandbox: bubblewrap's program, bwrap, is not on PATH. "
                "It needs Linux. Install it, as with: apt install bubblewrap"
            )
        if missing := [path for path in readable if not path.exists()]:
            raise ConfigError(*(f"readable: {path} does not exist. Correct the path." for path in missing))
        self.program, self.host, self.root, self.deny = os.path.abspath(program), host, root, deny
        self.network, self.readable = network, readable

    @asynccontextmanager
    async def launch(self) -> AsyncIterator[Launch]:
        with TemporaryDirectory() as folder, open(Path(folder, "status"), "w+b") as status:
            empty, hosts = Path(folder, "empty"), Path(folder, "hosts")
            empty.touch()
            hosts.write_text("127.0.0.1 localhost\n::1 localhost\n")
            network = ["--share-net"] if self.network else ["--ro-bind", str(hosts), "/etc/hosts"]
            own_code = await anyio.to_thread.run_sync(OwnCode, self.root, self.host)
            kept = await anyio.to_thread.run_sync(own_code.in_root)
            links = {path: path.readlink() for path in kept if path.is_symlink()}
            mounts = await anyio.to_thread.run_sync(self._mounts, str(empty), kept)
            reporting = ["--json-status-fd", str(status.fileno())]
            launch = Launch([self.program, *ISOLATION, *reporting, *OWN_FOLDERS, *network, *mounts, "--"], status, [])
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

    def _mounts(self, empty: str, own_code: set[Path]) -> list[str]:
        """A later mount covers an earlier one. The root keeps its path, which virtual environments rely on."""
        fence = Fence(self.root, self.host, self.deny)
        root = fence.resolve(".")
        system = [*PROGRAMS, *SETTINGS, *(NETWORK_SETTINGS if self.network else ())]
        shown = [Path(os.path.abspath(path)) for path in (*system, *self.readable) if os.path.exists(path)]
        mounts = [word for path in shown for word in ("--ro-bind", str(path), str(path))]
        for path in shown:
            for private in _inside(path.resolve(), fence.private_paths):
                mounts += _hiding(private, path / private.relative_to(path.resolve()), empty)
        mounts += ["--bind", str(root), str(root)]
        # A mount point cannot be renamed, so no command can move a private file to where the next one may read it.
        parents = {parent for path in (*_inside(root, fence.private_paths), *own_code) for parent in path.parents}
        for parent in sorted(parent for parent in parents if root in parent.parents):
            mounts += ["--bind", str(parent), str(parent)]
        for path in sorted(path for path in own_code if not path.is_symlink()):
            mounts += ["--ro-bind-try", str(path), str(path)]
        for path in fence.hidden():
            if path.name == ".git":  # readable for `git diff`; but its hooks run outside, and its config holds tokens
                mounts += ["--ro-bind", str(path), str(path)]
                configs = [*path.glob("config"), *path.glob("modules/**/config")]
                for private in {*filter(Path.is_file, configs), *_inside(path, fence.private_paths)}:
                    mounts += _hiding(private, private, empty)
            else:
                mounts += _hiding(path, path, empty)
        return [*mounts, "--remount-ro", "/", "--chdir", str(root)]


def _inside(folder: Path, paths: Sequence[str]) -> Iterator[Path]:
    return (Path(path) for path in paths if Path(path).is_relative_to(folder) and os.path.exists(path))


def _hiding(real: Path, shown_at: Path, empty: str) -> list[str]:
    place = str(shown_at)
    return ["--tmpfs", place, "--remount-ro", place] if real.is_dir() else ["--ro-bind", empty, place]
