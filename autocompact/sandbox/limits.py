"""Limits on CPUs, memory and processes for bubblewrap and Apptainer, which have no daemon."""

import asyncio
import itertools
import os
import random
import re
import shutil
import signal
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cache
from pathlib import Path

from autocompact.config import SandboxConfig
from autocompact.sandbox.base import is_abandoned, owner

_POLL_SECONDS = 0.25
_MEMORY_WAIT_SECONDS = 120  # After this a sandbox starts anyway, as other programs may hold memory.
_LAUNCHER_THREADS = 64  # Apptainer's own threads count towards the group's limit too.
_PREFIX = "autocompact."
_numbers = itertools.count()


def host_memory(field: str = "MemTotal") -> int:
    """Return a figure of /proc/meminfo, in bytes."""
    return int(Path("/proc/meminfo").read_text().partition(f"{field}:")[2].split()[0]) << 10


async def wait_for_memory(wanted: int) -> None:
    """Hold back a new sandbox while the host is short of memory, so that others can end first."""
    for _ in range(_MEMORY_WAIT_SECONDS):
        if host_memory("MemAvailable") >= min(wanted, host_memory() // 10):
            return
        await asyncio.sleep(1)


@contextmanager
def some_cpus(count: int) -> Iterator[None]:
    """Confine the processes that this thread starts in the block to `count` random CPUs."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, random.SystemRandom().sample(sorted(allowed), min(count, len(allowed))))
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


@cache
def _our_group() -> Path | None:
    """Return our version 1 control group for process counts, if we may write to it.

    The groups that killed jobs have left in it are removed.
    """
    found = re.search(r"^\d+:pids:(.*)$", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
    if os.geteuid() or not found:
        return None
    group = Path(f"/sys/fs/cgroup/pids{found[1]}")
    for child in group.glob(f"{_PREFIX}*"):
        if is_abandoned(child.name.split(".")[1]):
            with suppress(OSError):
                child.rmdir()
    return group if os.access(group, os.W_OK) else None


@asynccontextmanager
async def process_group(processes: int) -> AsyncIterator[Path | None]:
    """Make a control group that limits the number of processes, or give None if we cannot.

    Only root needs one, because the kernel exempts root from `ulimit -u`.
    """
    if not (parent := _our_group()):
        yield None
        return
    group = parent / f"{_PREFIX}{owner()}.{next(_numbers)}"
    group.mkdir()
    try:
        (group / "pids.max").write_text(str(processes + _LAUNCHER_THREADS))
        yield group
    finally:
        for _ in range(500):  # Killed processes take a moment to leave.
            with suppress(OSError):
                group.rmdir()
                break
            await asyncio.sleep(0.01)


async def watch(launcher: int, config: SandboxConfig, files_in_memory: bool) -> None:
    """Kill the agent's processes whenever they exceed the limit on processes or on memory."""
    shell, stored = None, 0
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        with suppress(OSError):
            shell = shell or next(filter(_is_first, _descendants(launcher)), None)
            if not shell or not _read(shell, f"task/{shell}/children"):
                continue  # The sandbox is idle, which is the usual case and quick to see.
            processes = list(_descendants(shell))
            places = ("/", "/dev", "/dev/shm") if files_in_memory else ()
            paths = (f"/proc/{shell}/root{place}" for place in places)
            systems = {os.stat(path).st_dev: path for path in paths}
            before = stored
            stored = sum(shutil.disk_usage(path).used for path in systems.values())
            # A sandbox that is full of files must still be able to run the command that frees it.
            room = config.memory_bytes - stored
            room = room if stored > before else max(room, config.memory_bytes // 8)
            if _total(processes, "status", "Threads") > config.processes or (
                _total(processes, "status", "RssAnon") << 10 > room
                # Forked processes share pages, and only this slower count avoids counting twice.
                and _total(processes, "smaps_rollup", "Pss") << 10 > room
            ):
                _kill(processes, spared_group=os.getpgid(shell))


def _read(pid: int, name: str) -> str:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.readall().decode(errors="replace")
    except OSError:
        return ""  # The process has just ended.


def _descendants(pid: int) -> Iterator[int]:
    waiting = [pid]
    while waiting:
        parent = waiting.pop()
        with suppress(OSError):
            for thread in os.listdir(f"/proc/{parent}/task"):
                children = [*map(int, _read(parent, f"task/{thread}/children").split())]
                waiting += children
                yield from children


def _is_first(pid: int) -> bool:
    """Return whether this is process 1 of a PID namespace, and so the attached shell."""
    return bool(re.search(r"^NSpid:.*\d\t1$", _read(pid, "status"), re.MULTILINE))


def _total(processes: list[int], file: str, field: str) -> int:
    """Return the sum of one field of a /proc file over the processes."""
    found = (re.search(rf"^{field}:\s+(\d+)", _read(pid, file), re.MULTILINE) for pid in processes)
    return sum(int(match[1]) for match in found if match)


def _kill(processes: list[int], spared_group: int) -> None:
    for pid in processes:
        with suppress(OSError):
            if (group := os.getpgid(pid)) != spared_group:
                os.killpg(group, signal.SIGKILL)  # Killing one by one would lose to a fork bomb.
