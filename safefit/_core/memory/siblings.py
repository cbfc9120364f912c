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


def fair_share(free: int, threads_share: bool = True) -> int:
    """Compute this thread's part of `free` bytes. What the other workers hold already counts toward their parts.

    Args:
        threads_share: False for work that has all the threads of a Dask worker to itself.
    """
    others, worker = _resident_sizes(other_workers()), dask_worker()
    if not others and worker is None:
        return free // worker_threads()
    own = psutil.Process().memory_info().rss
    count = len(others) + 1
    share = max(free // count, min(free, (free + own + sum(others)) // count - own))
    if worker is not None and (limit := worker.memory_manager.memory_limit):
        share = max(0, min(share, limit - own))
    return int(share // (worker_threads() if threads_share else 1))


def other_workers() -> list[psutil.Process]:
    """List the other processes of the pool that this one works in."""
    is_main = multiprocessing.current_process().name == "MainProcess"
    return [] if is_main else _processes_of_pool(os.getpid(), int(time.monotonic()))


def _resident_sizes(processes: list[psutil.Process]) -> list[int]:
    sizes = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            sizes.append(process.memory_info().rss)
    return sizes


@functools.lru_cache(maxsize=1)  # Listing the processes takes milliseconds, which a small fit would notice.
def _processes_of_pool(pid: int, second: int) -> list[psutil.Process]:
    found, this = [], psutil.Process(pid)
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(this.ppid()).children():
            with contextlib.suppress(psutil.Error):
                is_helper = "resource_tracker" in " ".join(process.cmdline())
                if process != this and process.exe() == this.exe() and not is_helper:
                    found.append(process)
    return found


def worker_threads() -> int:
    """Count the threads of the pool that this thread works in."""
    if (worker := dask_worker()) is not None:
        return int(worker.state.nthreads)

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
