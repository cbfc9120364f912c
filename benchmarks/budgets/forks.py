"""Making one call in a fork of this process, and measuring it there. Linux only."""

import ctypes
import mmap
import multiprocessing
import re
import time
import traceback
import warnings
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

import safefit
from benchmarks.budgets.job import Job
from benchmarks.harness import MIB, measured

MOST_MEMORY = 3072 * MIB


@dataclass
class Outcome:
    """`error` is anything but an answer or a refusal. `was_stopped` if it took too long or too much."""

    peak: int = 0
    seconds: float = 0.0
    answer: Any = None
    refusal: safefit.MemoryBudgetError | None = None
    error: str = ""
    was_stopped: bool = False
    is_approximate: bool = False

    def __str__(self) -> str:
        ending = (
            f", refused for {self.refusal.needed / MIB:.0f}" if self.refusal else ", fell back" * self.is_approximate
        )
        return (
            self.error.strip().rpartition("\n")[2][:200] or f"{self.peak / MIB:.0f} MiB, {self.seconds:.2f} s{ending}"
        )


def in_a_fork(job: Job, ours: bool, cpu_time: bool, timeout: float) -> Outcome:
    """Make safefit's call or upstream's. It is stopped after `timeout` seconds of CPU, or ten times that in all."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(job, ours, cpu_time, sender))
    child.start()
    sender.close()
    watched, deadline = psutil.Process(child.pid), time.monotonic() + 10 * timeout
    ceiling = psutil.Process().memory_info().rss + MOST_MEMORY + 1024 * MIB
    try:
        while not receiver.poll(0.05):
            if sum(watched.cpu_times()[:2]) > timeout or time.monotonic() > deadline:
                return Outcome(error=f"no answer in {timeout:g} s", was_stopped=True)
            if watched.memory_info().rss > ceiling:
                return Outcome(peak=MOST_MEMORY, error=f"took over {MOST_MEMORY // MIB:,} MiB", was_stopped=True)
        return receiver.recv()
    except EOFError:
        return Outcome(error="the process died")
    finally:
        child.kill()
        child.join()
        receiver.close()


def _serve(job: Job, ours: bool, cpu_time: bool, sender: Connection) -> None:
    outcome, result = Outcome(), None
    try:
        _map_libraries()
        with warnings.catch_warnings(record=True, action="ignore") as caught:
            warnings.simplefilter("always", safefit.FallbackWarning)
            prepared = job.prepare(ours)
            with measured() as cost:
                started = time.process_time()
                try:
                    result = (job.safefit if ours else job.upstream)(prepared)
                except safefit.MemoryBudgetError as refusal:
                    outcome.refusal = refusal
                spent = time.process_time() - started
            outcome.peak, outcome.seconds = cost.peak, spent if cpu_time else cost.seconds
            outcome.is_approximate = any(each.category is safefit.FallbackWarning for each in caught)
            if outcome.refusal is None:
                outcome.peak -= job.uncounted(result)
                outcome.answer = job.answer(prepared, result)
    except Exception:
        outcome.error = traceback.format_exc()
    sender.send(outcome)


def _map_libraries() -> None:
    """A fork starts with none of the pages of native code that its parent had, and they would count in its peak."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions, *_, path = line.split()
        if permissions.startswith("r") and re.search(r"\.so(\.|$)|/python[\d.]*$", path):
            start, stop = (int(address, 16) for address in span.split("-"))
            bytes(memoryview((ctypes.c_char * (stop - start)).from_address(start))[:: mmap.PAGESIZE])
