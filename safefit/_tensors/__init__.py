"""What needs torch and nothing else: the minimiser, chunked solves and moving models."""

from safefit._memory.reclaim import CYCLE_BREAKERS
from safefit._tensors.caches import free_orphaned_strategies

CYCLE_BREAKERS.append(free_orphaned_strategies)
