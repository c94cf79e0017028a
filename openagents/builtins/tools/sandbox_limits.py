"""Kills a sandbox that takes too much.

It is watched from outside, since the kernel's limits do not serve alone. That on processes spares root, that on memory
is for each process and counts what the JVM and node only reserve, and few programs may make a control group. Where the
kernel can hold a limit, it is set a little higher, so that the watch still sees which one was passed.
"""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

LOOK_EVERY_S = 0.05
"""Seconds between checks of a sandbox's limits. A command can overshoot by what it takes in that time."""
MB = 2**20
BYTES_PER_FILE = 1024  # what the kernel keeps for an empty one
IN_MEMORY = ("/tmp", "/dev/shm")
SPARE_PROCESSES = 16


@dataclass(frozen=True)
class SandboxLimits:
    processes: int = 4096
    memory_mb: int = 8192
    tmp_mb: int = 4096

    def kernels_processes(self) -> int | None:
        """None before Linux 5.14, which would count all the processes of the user."""
        release = [*map(int, re.findall(r"\d+", os.uname().release)[:2])]
        return self.processes + SPARE_PROCESSES if release >= [5, 14] else None

    def kernels_tmp_bytes(self) -> int:
        return (self.tmp_mb + 1) * MB


DEFAULT_LIMITS = SandboxLimits()


class LimitWatch:
    """`struck` names the limit for which the sandbox was killed."""

    def __init__(self, limits: SandboxLimits) -> None:
        self.struck: str | None = None
        self._limits = limits
        self._was_over_memory = False

    @contextmanager
    def over(self, bubblewrap_pid: int) -> Iterator[None]:
        ended = threading.Event()
        threading.Thread(target=self._watch, args=(bubblewrap_pid, ended), daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def _watch(self, bubblewrap_pid: int, ended: threading.Event) -> None:
        first: psutil.Process | None = None
        while not ended.wait(LOOK_EVERY_S):
            with suppress(OSError, psutil.Error):  # it may end at any moment
                first = first or next(iter(psutil.Process(bubblewrap_pid).children()), None)
                if first and (limit := self._limit_passed(first)):
                    self.struck = limit
                    first.kill()  # and the kernel kills the rest, however fast they fork
                    return

    def _limit_passed(self, first: psutil.Process) -> str | None:
        limits = self._limits
        members = _members(first)
        too_many = f"{limits.processes} processes and threads (max_processes)"
        if len(members) > limits.processes:
            return too_many
        statuses = [_figures(member / "status") for member in members]
        if sum(status.get(b"Threads", 0) for status in statuses) > limits.processes:
            return too_many
        if sum(_bytes_in(own) for folder in IN_MEMORY if (own := _own(first, folder))) > limits.tmp_mb * MB:
            return f"{limits.tmp_mb} MB of files in /tmp and /dev/shm (max_tmp_mb)"

        # Forks share pages, which only the second and slower count divides among them.
        is_over = (
            sum(map(_resident, statuses)) > limits.memory_mb * MB and sum(map(_share, members)) > limits.memory_mb * MB
        )
        # Once is not enough: for a moment, a process that is being spawned shows all of its parent's memory.
        was_over, self._was_over_memory = self._was_over_memory, is_over
        return f"{limits.memory_mb} MB of memory (max_memory_mb)" if is_over and was_over else None


def _own(first: psutil.Process, folder: str) -> Path | None:
    """The sandbox's own mount there. It has none while it is set up, or if the machine's folder is shown in it."""
    inside = Path(f"/proc/{first.pid}/root{folder}")
    with suppress(OSError):
        if inside.stat().st_dev not in (os.stat(folder).st_dev, inside.parent.stat().st_dev):
            return inside
    return None


def _members(first: psutil.Process) -> list[Path]:
    """Its own /proc lists them at once, while a search by descent reads every process of the machine."""
    if proc := _own(first, "/proc"):
        return [proc / name for name in os.listdir(proc) if name.isdigit()]
    return [Path(f"/proc/{member.pid}") for member in (first, *first.children(recursive=True))]


def _figures(file: Path) -> dict[bytes, int]:
    try:
        lines = [line.split() for line in file.read_bytes().splitlines()]
    except OSError:
        return {}
    return {words[0].rstrip(b":"): int(words[1]) for words in lines if len(words) > 1 and words[1].isdigit()}


def _resident(status: dict[bytes, int]) -> int:
    """Without mapped files, which the kernel can drop."""
    return 1024 * sum(status.get(name, 0) for name in (b"RssAnon", b"RssShmem", b"VmSwap"))


def _share(member: Path) -> int:
    shares = _figures(member / "smaps_rollup")
    if b"Pss_Anon" not in shares:  # an old kernel, or a process that keeps it private or has just ended
        return _resident(_figures(member / "status"))
    return 1024 * sum(shares.get(name, 0) for name in (b"Pss_Anon", b"Pss_Shmem", b"SwapPss"))


def _bytes_in(mount: Path) -> int:
    usage = os.statvfs(mount)
    return (usage.f_blocks - usage.f_bfree) * usage.f_frsize + (usage.f_files - usage.f_ffree) * BYTES_PER_FILE
