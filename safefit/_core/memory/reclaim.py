"""Giving memory back, in the order that works: the collector first, then the caches that it has filled."""

import contextlib
import gc
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence

from safefit._core.memory.host import HOST
from safefit._core.memory.pool import Pool
from safefit._core.memory.sizes import MIB

# A full collection takes longer than a small fit, so it waits until the host or a device has grown by this much.
_WORTH_COLLECTING = 32 * MIB

# Each breaks cycles that run through native code, where the collector cannot see them, and says if it found any.
CYCLE_BREAKERS: list[Callable[[], bool]] = []

# By the name of the pool.
_lowest_since_collection: dict[str, int] = {}


def reclaim_everything(accelerators: Iterable[Pool] = ()) -> None:
    """Collect all garbage, and then hand back what the allocators have cached."""
    gc.collect()
    if sum(break_cycles() for break_cycles in CYCLE_BREAKERS):
        gc.collect()
    if (cupy := sys.modules.get("cupy")) is not None:
        with contextlib.suppress(RuntimeError):  # With no working driver, it holds nothing.
            cupy.get_default_memory_pool().free_all_blocks()
            cupy.get_default_pinned_memory_pool().free_all_blocks()
    _lowest_since_collection.clear()
    for pool in (*accelerators, HOST):
        pool.trim()
        _lowest_since_collection[pool.name] = pool.used() - _uncollectable(pool)


def reclaim_if_it_pays(used_on_entry: Mapping[str, int], accelerators: Sequence[Pool] = ()) -> None:
    """Trim the allocators, and collect first if a pool's growth over this call and the earlier ones pays for that."""
    HOST.trim()
    for pool in (*accelerators, HOST):
        used, name = pool.used(), pool.name
        entry, mapped = used_on_entry.get(name, used), _uncollectable(pool)
        used -= mapped
        lowest = min(used, entry - mapped, _lowest_since_collection.get(name, used))
        _lowest_since_collection[name] = lowest
        if used - lowest >= _WORTH_COLLECTING:
            return reclaim_everything(accelerators)
    for pool in accelerators:
        pool.trim()


def _uncollectable(pool: Pool) -> int:
    return HOST.mapped() if pool is HOST else 0
