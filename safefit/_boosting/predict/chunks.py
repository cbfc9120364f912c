"""`safefit.predict` for trees, and the loop that fills a result chunk by chunk."""

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import xgboost

from safefit._boosting.predict.inputs import Chunked, from_batches, from_matrix, from_table
from safefit._boosting.predict.predictor import Predictor
from safefit._core.backoff import with_backoff
from safefit._core.errors import MemoryBudgetError
from safefit._core.memory.host import HOST
from safefit._core.memory.pool import budget_in
from safefit._core.memory.sizes import Limit, parse_limit
from safefit._core.reporting.progress import Progress
from safefit._tables.arrays import forget_pages, is_batches, is_dask, is_scan, require_pyarrow, rows_of
from safefit._tables.pipelines import Transformers, taken_apart
from safefit._tables.slicing import Allowance, length_of

_THREAD = threading.local()


def predict_in_chunks(
    model: Any, X: Any, method: str | None, out: Any, limit: Limit, progress: bool | str = False
) -> np.ndarray:
    """Predict inside the limit, with an estimator, a Booster, or a Pipeline or search that ends in one."""
    transformers, final = taken_apart(model)
    # An estimator's own limit was chosen for its fit, and is no reason to refuse.
    own = limit if limit.given else parse_limit(getattr(final, "memory_limit", None))
    allowance = Allowance(budget_in(HOST, own), strict=limit.given or not own.given)
    predictor, bar = Predictor(final, method or "predict", budget=allowance.budget), Progress(progress)
    if out is not None and not (isinstance(out, np.ndarray) and out.flags.writeable and out.dtype.kind in "biuf"):
        raise TypeError(
            "out must be a NumPy array of numbers that can be written to, or a memmap in mode 'r+' or 'w+'."
        )
    if is_dask(X):
        from safefit._boosting.dask.prediction import fetched, mapped

        each = functools.partial(predict_in_chunks, method=method, out=None, limit=limit)
        lazy = mapped(copy.deepcopy(model), each, X, None, predictor.empty())
        return lazy if out is None else _filled(*fetched(X, lazy), predictor, out, bar)
    steps = Transformers(transformers, allowance.budget) if transformers else None
    return predicted(chunked(X, predictor, steps, allowance), predictor, out, bar)


def chunked(
    X: Any, predictor: Predictor, steps: Transformers | None, allowance: Allowance, base_margin: Any = None
) -> Chunked:
    """Cut any input into chunks, with its columns matched by name."""
    if is_scan(X):
        require_pyarrow()
        from safefit._boosting.predict.scans import from_scan

        return from_scan(X, predictor, steps, allowance, base_margin)
    if base_margin is not None:
        raise TypeError("base_margin goes with one table or file. Call predict on each batch.")
    if isinstance(X, xgboost.DMatrix) and isinstance(predictor.model, xgboost.Booster):
        return from_matrix(X, predictor, allowance)
    has_batches = is_batches(X) and not (isinstance(X, list | tuple) and not X)
    return (from_batches if has_batches else from_table)(X, predictor, steps, allowance)


def predicted(source: Chunked, predictor: Predictor, out: Any = None, bar: Progress | None = None) -> np.ndarray:
    with passing_thread() as call:

        def predict(X: Any, margin: Any = None) -> np.ndarray:
            return call(predictor, predictor.prepared(X), margin)

        parts = (part for X, margin in source.chunks for part in _halving(predict, X, margin))
        try:
            return _filled(source.rows, parts, predictor, out, bar or Progress(False))
        finally:
            parts.close()
            HOST.trim()


@contextlib.contextmanager
def passing_thread() -> Iterator[Callable[..., np.ndarray]]:
    """Give a function that calls another on a thread which then ends.

    A booster keeps its last result for each thread. `Booster.reset` would free that too, but is not safe beside
    other threads.
    """
    config = xgboost.get_config()  # It belongs to the thread, too.

    def prepare() -> None:
        xgboost.set_config(**config)
        _THREAD.is_passing = True

    with ThreadPoolExecutor(1, "safefit-predict", prepare) as thread:
        yield lambda *call: thread.submit(*call).result()


def is_on_passing_thread() -> bool:
    return hasattr(_THREAD, "is_passing")


def _halving(predict: Callable[..., np.ndarray], X: Any, margin: Any) -> Iterator[np.ndarray]:
    """Predict a chunk, in smaller parts if less memory is free than the plan was told."""
    if isinstance(X, xgboost.DMatrix):
        yield predict(X)
        return
    start, size = 0, (rows := length_of(X))

    def attempt() -> np.ndarray:
        given = (each if each is None or size == rows else rows_of(each, start, start + size) for each in (X, margin))
        return predict(*given)

    def halve() -> None:
        nonlocal size
        if not (size := size // 2):
            raise MemoryBudgetError(used := HOST.used(), used, "Free some memory.")

    while start < rows:
        yield with_backoff(attempt, halve, HOST)
        start += size


def _filled(rows: int, parts: Iterator[np.ndarray], predictor: Predictor, out: Any, bar: Progress) -> np.ndarray:
    result, start, before, bar.rows = out, 0, HOST.used(), rows
    with contextlib.closing(bar):
        for part in parts if rows else [predictor.empty()]:
            if not start:
                shape = (rows, *part.shape[1:])
                if out is None:
                    result = part if len(part) == rows else np.empty(shape, part.dtype)
                elif out.shape != shape:
                    raise ValueError(f"out has shape {out.shape}, but the result has {shape}.")
            if (stop := start + len(part)) <= rows and result is not part:
                result[start:stop] = part
                if result.dtype.kind != "f" and result.dtype != part.dtype and (result[start:stop] != part).any():
                    raise ValueError(f"out holds {out.dtype}, which would change the result. Give it {part.dtype}.")
                forget_pages(out)
            bar.show(start := stop, None, lambda: HOST.used() - before)
    if start != rows:
        raise ValueError(f"X had {rows:,} rows, and {start:,} when it was read again. It must give the same each time.")
    return result
