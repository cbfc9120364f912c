"""Measuring time and memory in a fresh process, independently of safefit's own meter. Linux only."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MIB = 2**20
Rows = Iterator[tuple[str, str, str]]


def fresh(function: Callable[..., Any], *args: Any) -> Any:
    with fresh_process() as call:
        return call(function, *args)


@contextlib.contextmanager
def fresh_process() -> Iterator[Callable[..., Any]]:
    os.environ["KEOPS_VERBOSE"] = "0"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _keep_quiet) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


def _keep_quiet() -> None:
    warnings.simplefilter("ignore")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def resident(field: str = "VmRSS") -> int:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def settled() -> int:
    """Resident memory, once all that is free has been given back."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return resident()


@dataclass
class Cost:
    seconds: float = 0.0
    peak: int = 0

    def __str__(self) -> str:
        return f"{self.seconds:.3g} s, {self.peak / MIB:,.0f} MiB"


@contextlib.contextmanager
def measured() -> Iterator[Cost]:
    """Wall time, and the kernel's own record of the peak resident memory above the start."""
    cost, start = Cost(), settled()
    Path("/proc/self/clear_refs").write_text("5")
    started = time.perf_counter()
    yield cost
    cost.seconds, cost.peak = time.perf_counter() - started, resident("VmHWM") - start


def compared(ours: Cost, theirs: Cost) -> str:
    return (
        f"{ours}: {theirs.seconds / ours.seconds:.1f} times as fast, in 1/{theirs.peak / ours.peak:.1f} of the memory"
    )
