"""Recognising an out-of-memory error, and trying again with less."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

from safefit._core.errors import MemoryBudgetError
from safefit._core.memory.host import HOST
from safefit._core.memory.pool import Pool
from safefit._core.memory.reclaim import reclaim_everything
from safefit._core.run import Run
from safefit._core.tracebacks import unpin

T = TypeVar("T")

# An allow-list: asserts, illegal accesses and launch failures poison a CUDA context, and must never be retried.
_SIGNS = (
    "out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUSOLVER_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    # A library's handle is made on first use, outside torch's pool, and its error does not say that memory ran out.
    "CUBLAS_STATUS_NOT_INITIALIZED when calling cublasCreate",
    "when calling cusolverDnCreate",
    "No GPU memory is left",
    "can't allocate memory",
    "not enough memory",
    "Invalid buffer size",
    "bad_alloc",
    "bad_malloc",
    "Memory allocation error",
    "[KeOps] Cuda error",  # KeOps says this of every failure. The check of the device sorts them.
)


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an error means that an allocation failed, so that a leaner attempt may succeed."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return not isinstance(error, MemoryBudgetError)
    return isinstance(error, RuntimeError | ValueError) and any(sign in str(error).replace("`", "") for sign in _SIGNS)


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


@contextlib.contextmanager
def as_budget_error(pool: Pool) -> Iterator[None]:
    """Raise MemoryBudgetError if memory runs out where nothing can be made leaner, as in an optimiser's step."""
    start = pool.used()
    try:
        yield
    except Exception as error:
        if not (is_out_of_memory(error) and pool.is_healthy()):
            raise
        reached = max(0, pool.used() - start)
        raise MemoryBudgetError(
            reached, reached, f"Free some memory on {pool.name}, or use a smaller model."
        ) from error


class Chunks:
    """Works through rows in chunks. One that runs out of memory is halved, and later ones keep the smaller size."""

    def __init__(self, run: Run, size: int, row_bytes: int) -> None:
        self._run, self._size = run, size
        if size < 1:
            raise MemoryBudgetError(row_bytes, run.budget or 0, "One row does not fit. Raise memory_limit.")

    def map(self, count: int, work: Callable[[int, int], T]) -> Iterator[tuple[int, T]]:
        """Yield the first row of each chunk, and `work(start, stop)`."""
        start, self._size = 0, min(self._size, count)
        self._run.count_rows(count)

        def attempt() -> T:
            return work(start, min(count, start + self._size))

        while start < count:
            yield start, with_backoff(attempt, self._halve, self._run.pool)
            self._run.steps = start = min(count, start + self._size)
            self._run.show_progress()

    def _halve(self) -> None:
        if self._size == 1:
            raise self._run.ran_out("Free some memory.")
        self._size //= 2
