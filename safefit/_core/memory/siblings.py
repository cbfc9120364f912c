"""Sharing free memory among workers of joblib, multiprocessing or Dask, which all see the same and want all of it."""

import contextlib
import functools
import multiprocessing
import os
import sys
import threading
import time
from typing import Any

import psutil

from safefit._core.memory.host import HOST


def fair_share(free: int, threads_share: bool = True) -> int:
    """Compute this thread's part of `free` bytes. What the other workers hold already counts toward their parts.

    Args:
        threads_share: False for work that has all the threads of a Dask worker to itself.
    """
    others, own = _other_workers(), HOST.used()
    count = len(others) + 1
    share = max(free // count, min(free, (free + own + sum(others)) // count - own))
    if (worker := dask_worker()) is None:
        return share // pool_threads()
    limit = worker.memory_manager.memory_limit
    return int(max(0, min(share, limit - own) if limit else share) // (worker.state.nthreads if threads_share else 1))


def _other_workers() -> list[int]:
    """Measure the resident memory of each of the other workers."""
    if multiprocessing.current_process().name == "MainProcess":
        return []
    sizes = []
    for process in processes_of_pool(os.getpid(), int(time.monotonic())):
        with contextlib.suppress(psutil.Error):
            sizes.append(process.memory_info().rss)
    return sizes


@functools.lru_cache(maxsize=1)  # Listing the processes takes milliseconds, which a small fit would notice.
def processes_of_pool(pid: int, second: int) -> list[psutil.Process]:
    found, this = [], psutil.Process(pid)
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(this.ppid()).children():
            with contextlib.suppress(psutil.Error):
                is_helper = "resource_tracker" in " ".join(process.cmdline())
                if process != this and process.exe() == this.exe() and not is_helper:
                    found.append(process)
    return found


def pool_threads() -> int:
    def pool_of(thread: threading.Thread) -> str | None:
        if type(thread).__name__ == "DummyProcess":  # joblib's threading backend.
            return "multiprocessing"
        return thread.name.rpartition("_")[0] if thread.name.startswith("ThreadPoolExecutor") else None

    pool = pool_of(threading.current_thread())
    return 1 if pool is None else sum(pool_of(thread) == pool for thread in threading.enumerate())


def dask_worker() -> Any:
    try:
        return sys.modules["distributed"].get_worker()
    except (KeyError, ValueError):
        return None
