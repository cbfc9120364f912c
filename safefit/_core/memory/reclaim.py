"""Giving memory back, in the order that works: the collector first, then the caches that it has filled."""

import contextlib
import gc
import sys
from collections.abc import Callable, Iterable

from safefit._core.memory.host import HOST
from safefit._core.memory.pool import Pool
from safefit._core.memory.sizes import MIB

# A full collection takes longer than a small fit, so it waits until the process has grown by this much.
_WORTH_COLLECTING = 32 * MIB

# Each breaks cycles that run through native code, where the collector cannot see them, and says if it found any.
CYCLE_BREAKERS: list[Callable[[], bool]] = []

_lowest_since_collection: int | None = None


def reclaim_everything(accelerators: Iterable[Pool] = ()) -> None:
    """Collect all garbage, and then trim the caches of the accelerators and of the host."""
    global _lowest_since_collection
    gc.collect()
    if sum(break_cycles() for break_cycles in CYCLE_BREAKERS):
        gc.collect()
    for pool in accelerators:
        pool.trim()
    if (cupy := sys.modules.get("cupy")) is not None:
        with contextlib.suppress(RuntimeError):  # With no working driver, it holds nothing.
            cupy.get_default_memory_pool().free_all_blocks()
            cupy.get_default_pinned_memory_pool().free_all_blocks()
    HOST.trim()
    _lowest_since_collection = HOST.used()


def reclaim_host(used_on_entry: int) -> None:
    """Trim the allocator, and collect if the growth over this call and the earlier ones pays for it."""
    global _lowest_since_collection
    HOST.trim()
    used = HOST.used()
    _lowest_since_collection = min(used, used_on_entry, _lowest_since_collection or used)
    if used - _lowest_since_collection >= _WORTH_COLLECTING:
        reclaim_everything()
