"""The host's memory: what the process holds, what it may still take, and giving it back."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path

import psutil

from safefit._core.memory import siblings
from safefit._core.memory.cgroups import cgroup_headroom
from safefit._core.memory.sizes import MIB

# glibc keeps freed arrays below this size for reuse, in holes that later ones do not always fit.
POOLED_BELOW = 32 * MIB
# Resident bytes for each byte of arrays that come and go in those holes.
HOST_SLACK = 1.5
# For Python's own objects and the allocator's rounding.
HOST_MARGIN = 3 * MIB


class Host:
    """The Pool of the host's memory."""

    name = "cpu"
    ceiling: int | None = None  # The resident size at which `isolated` stops this process.

    def used(self) -> int:
        return int(_process(os.getpid()).memory_info().rss)

    def mapped(self) -> int:
        """Count the part of `used` that is pages of files, such as libraries and memmaps, where the system tells."""
        return int(getattr(_process(os.getpid()).memory_info(), "shared", 0))

    def high_water(self) -> int:
        # getrusage is no substitute on Linux: a child process starts with its parent's mark.
        try:
            status = Path("/proc/self/status").read_bytes()
            return int(status.partition(b"VmHWM:")[2].split(None, 1)[0]) * 1024
        except (OSError, IndexError):
            return int(getattr(_process(os.getpid()).memory_info(), "peak_wset", 0))

    def free(self) -> int:
        return max(0, min(self.headrooms().values()))

    def fair_share(self, free: int) -> int:
        return siblings.fair_share(free)

    def headrooms(self) -> dict[str, int]:
        """List what is left under each limit in force, by its source."""
        found = {"system memory": psutil.virtual_memory().available}
        if by_group := list(cgroup_headroom()):
            found["the cgroup's limit"] = min(by_group)
        process = _process(os.getpid())
        # psutil has the limit only on the systems that enforce it.
        if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            found["RLIMIT_AS"] = limit - process.memory_info().vms
        if self.ceiling is not None:
            found["the limit of safefit.isolated"] = self.ceiling - self.used()
        return found

    def trim(self) -> None:
        if (malloc_trim := _malloc_trim()) is not None:
            malloc_trim(ctypes.c_size_t(0))

    def is_healthy(self) -> bool:
        return True


HOST = Host()


@functools.lru_cache(maxsize=1)  # Keyed by pid, so that a forked child does not read its parent's figures.
def _process(pid: int) -> psutil.Process:
    return psutil.Process(pid)


@functools.cache
def _malloc_trim() -> Callable[[ctypes.c_size_t], int] | None:
    """Find glibc's call that hands freed memory back, which it keeps until it is asked.

    Other C libraries have no such call.
    """
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
