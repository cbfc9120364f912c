"""Recognising an out-of-memory error, and trying again with less."""

import sys
from collections.abc import Callable
from typing import TypeVar

from safefit._memory.errors import MemoryBudgetError
from safefit._memory.host import HOST
from safefit._memory.pool import Pool
from safefit._memory.reclaim import reclaim_everything
from safefit._memory.tracebacks import unpin

T = TypeVar("T")

# An allow-list: asserts, illegal accesses and launch failures poison a CUDA context, and must never be retried.
_SIGNS = (
    "out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUSOLVER_STATUS_ALLOC_FAILED",
    "can't allocate memory",
    "not enough memory",
    "Invalid buffer size",
    "bad_alloc",
    "bad_malloc",
    "Memory allocation error",
    "[KeOps] Cuda error",  # KeOps says this of every failure. The check of the device sorts them.
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return not isinstance(error, MemoryBudgetError)
    return isinstance(error, RuntimeError | ValueError) and any(sign in str(error) for sign in _SIGNS)


def with_backoff(attempt: Callable[[], T], shrink: Callable[[], None], pool: Pool) -> T:
    """Repeat `attempt` until it has memory enough. `shrink` plans a leaner one, or raises MemoryBudgetError."""
    already_handling = sys.exception()
    while True:
        try:
            return attempt()
        except Exception as error:
            if not (is_out_of_memory(error) and pool.is_healthy()):
                raise
            unpin(error, already_handling)
        # Outside the `except` block, where nothing refers to the failed attempt's tensors.
        reclaim_everything([] if pool is HOST else [pool])
        shrink()
