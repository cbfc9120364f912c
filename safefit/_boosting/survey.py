"""What a plan needs to know about the data: from its shape alone, or from one pass over it."""

from typing import Any

import numpy as np
import scipy.sparse

from safefit._boosting import tables
from safefit._boosting.footprint import Shape
from safefit._boosting.sources import Source


def worst_case(source: Source, max_bin: int) -> Shape:
    """An upper bound that costs nothing, and that most fits are well inside."""
    return _shape(source, np.full(source.columns, source.rows), np.full(source.columns, max_bin), counted=False)


def counted(source: Source, max_bin: int, missing: Any, chunk_bytes: int) -> Shape:
    """Each column's values and bins."""
    counts = np.zeros(source.columns, np.int64)
    seen: dict[int | None, np.ndarray] = {}

    def meet(column: int | None, values: np.ndarray) -> None:
        known = seen.get(column, values[:0])
        if len(known) < max_bin:
            seen[column] = np.unique(np.concatenate([known, values]))[:max_bin].copy()

    def present(values: np.ndarray) -> np.ndarray:
        return ~np.isnan(values) & (values != np.float32(np.nan if missing is None else missing))

    for chunk in source.chunks(max(1, chunk_bytes * source.rows // max(1, source.size))):
        if scipy.sparse.issparse(chunk.X):
            kept = present(values := chunk.X.data.astype(np.float32))
            counts += np.bincount(chunk.X.indices[kept], minlength=source.columns)
            meet(None, values[kept])  # No column has more distinct values than the whole matrix.
            continue
        for column, values in enumerate(tables.columns_of(chunk.X)):
            counts[column] += len(values := values[present(values)])
            meet(column, values)
    distinct = len(seen[None]) if None in seen else [len(seen.get(column, ())) for column in range(source.columns)]
    return _shape(source, counts, np.maximum(1, np.minimum(counts, distinct)), counted=True)


def _shape(source: Source, counts: np.ndarray, bins: np.ndarray, counted: bool) -> Shape:
    levels = [len(known) for known in source.categories.values()]
    return Shape(
        rows=source.rows,
        counts=counts,
        bins=int(bins.sum()) + sum(levels),
        widest_column=max([int(bins.max(initial=1)), *levels]),
        counted=counted,
        size=source.size,
        whole_bytes=source.whole_bytes,
        held_bytes=source.held_bytes,
    )
