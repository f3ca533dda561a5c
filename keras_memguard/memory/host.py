"""The memory that this process uses, and may still use."""

import contextlib
import functools
import mmap
import os
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from keras_memguard.memory import cgroup

RAM = "of RAM"


class Limit(NamedTuple):
    name: str  # As it reads after a size.
    free: int
    total: int
    fatal: bool  # Passing it kills the process, where other limits make an allocation fail.


_by_pid = functools.lru_cache(maxsize=1)(psutil.Process)


def _process() -> psutil.Process:
    return _by_pid(os.getpid())


def resident() -> int:
    return _process().memory_info().rss


def private() -> int:
    """Resident memory without mapped files, which the system can take back at any time."""
    info = _process().memory_info()
    return info.rss - getattr(info, "shared", 0)


def mapped() -> int:
    return resident() - private()


def reserved() -> int:
    """What the process has taken, touched or not, where the system tells."""
    info = _process().memory_info()
    return getattr(info, "data", info.rss)


def workers() -> int:
    """The memory of child processes, such as loader workers, without the pages they share with us."""
    total = 0
    for child in _process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += child.memory_full_info().uss
    return total


@functools.cache
def _groups() -> list[cgroup.Group]:
    return list(cgroup.groups())


def limits() -> list[Limit]:
    """Every limit on this process's memory."""
    ram = psutil.virtual_memory()
    found = [Limit(RAM, ram.available, ram.total, True)]
    found += [
        Limit("that this container or job may use", *reading, True)
        for group in _groups()
        if (reading := group.read())
    ]
    return found + rlimits()


def rlimits() -> list[Limit]:
    found = []
    if hasattr(psutil, "RLIMIT_DATA"):
        process = _process()
        for which, field, flag in ((psutil.RLIMIT_DATA, "data", "-d"), (psutil.RLIMIT_AS, "vms", "-v")):
            total, name = process.rlimit(which)[0], f"that this process may use (`ulimit {flag}`)"
            if total != psutil.RLIM_INFINITY:
                found.append(Limit(name, max(total - getattr(process.memory_info(), field), 0), total, False))
    return found


def sparing() -> contextlib.AbstractContextManager[object]:
    """Within this, a tenth of what the rlimits leave is out of reach, so that Python has it afterwards."""
    spare = min((limit.free for limit in rlimits()), default=0) // 10
    return mmap.mmap(-1, spare, access=mmap.ACCESS_COPY) if spare > mmap.PAGESIZE else contextlib.nullcontext()


def tightest() -> Limit:
    return min(limits(), key=lambda limit: limit.free)


def swap(name: str) -> int:
    """What the system can still page out once the limit of this name has been reached."""
    return psutil.swap_memory().free if name == RAM else 0


def high_water() -> int:
    """The most that has been resident since the last reset. macOS has no such mark: there, the present."""
    if sys.platform == "linux":
        _, found, rest = Path("/proc/self/status").read_bytes().partition(b"VmHWM:")
        if found:
            return int(rest.split(None, 1)[0]) * 1024
    info = _process().memory_info()
    return getattr(info, "peak_wset", info.rss)


def reset_high_water() -> None:
    """Only Linux can, and not in every sandbox."""
    with contextlib.suppress(OSError), open("/proc/self/clear_refs", "r+b", buffering=0) as file:
        file.write(b"5")
