"""Peak memory over a stretch of time, measured without resetting anybody's counters."""

import math
import threading
import time

from safefit._core.memory.pool import Pool
from safefit._core.memory.trace import Trace

_SAMPLE_SECONDS, _STEADY_SAMPLE_SECONDS = 0.01, 0.05


class Meter:
    """Watches a pool from construction until `stop`.

    The peak is exact when it sets a new record for the process. Below the record it is sampled, and a spike
    shorter than the sampling interval can be missed.

    Args:
        trim_before: Each time that a third of the way to this many bytes is gone, the pool is trimmed. The host's
            allocator leaves holes that count against a budget until they are handed back.
        steady: For work whose memory changes slowly, and whose threads each sample would hold up.
        watched: If False, sampling begins only at `watch`. A fit of a few milliseconds would notice the thread.
    """

    def __init__(self, pool: Pool, trim_before: int | None = None, steady: bool = False, watched: bool = True) -> None:
        self._longest_wait = _STEADY_SAMPLE_SECONDS if steady else _SAMPLE_SECONDS
        self._trim_before = math.inf if trim_before is None else trim_before
        self.pool = pool
        self.trace, self._started = Trace(max), time.perf_counter()
        self.start = self._highest = pool.used()
        self._record = pool.high_water()
        # Not an Event: the collector may call `stop` on the sampler's thread, while that holds the Event's own lock.
        self._running = threading.Lock()
        self._running.acquire()
        self._sampler: threading.Thread | None = None
        if watched:
            self.watch()

    def watch(self) -> None:
        """Begin to sample, unless that has begun."""
        if self._sampler is None:
            sampler = threading.Thread(target=self._watch, name="safefit-meter", daemon=True)
            sampler.start()
            self._sampler = sampler

    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def held(self) -> int:
        """Measure the bytes held now, above the start."""
        used = self.pool.used()
        self._highest = max(self._highest, used)
        return used - self.start

    def stop(self) -> int:
        """Stop watching, and return the peak above the start."""
        self._running.release()
        # The cyclic collector can finish an abandoned loop on any thread, this one's own included.
        if self._sampler is not None and threading.current_thread() is not self._sampler:
            self._sampler.join()
        return self.peak()

    def peak(self) -> int:
        self.held()
        record = self.pool.high_water()
        return max(self._highest, record if record > self._record else 0) - self.start

    def _watch(self) -> None:
        after_trim, wait = self._trim_before / 2, _SAMPLE_SECONDS
        while not self._running.acquire(timeout=wait):
            wait = min(2 * wait, self._longest_wait)
            self.trace.add(self.seconds(), max(0, held := self.held()))
            if held > (2 * after_trim + max(self._trim_before, 1.1 * after_trim)) / 3:
                self.pool.trim()
                after_trim = max(self.held(), self._trim_before / 2)
